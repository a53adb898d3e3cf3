//! Asking a server what it serves.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use futures::TryStreamExt;
use prost::Message;
use prost_reflect::{DescriptorPool, ServiceDescriptor, prost_types::FileDescriptorProto};
use rdma_rpc::{
    Body, Channel, Code, Method, Request, Status,
    body::Part,
    metadata::MetadataMap,
    raw,
    reflection::pb::{
        ServerReflectionRequest, ServerReflectionResponse,
        server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
    },
};

const V1: &str = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
const V1_ALPHA: &str = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";

/// The most bytes of descriptors that are taken for one service.
const MAX_DESCRIPTORS: usize = 32 << 20;
const MAX_FILES: usize = 4096;
const MAX_IMPORT_DEPTH: usize = 100;

pub(crate) struct Reflection {
    pub(crate) client: raw::Client<Channel>,
    pub(crate) metadata: MetadataMap,
    /// For each question.
    pub(crate) timeout: Duration,
}

impl Reflection {
    /// The names of all services, sorted.
    pub(crate) async fn services(&self) -> Result<Vec<String>> {
        let answer = self.ask(MessageRequest::ListServices("*".into())).await?;
        let Some(MessageResponse::ListServicesResponse(list)) = answer else {
            bail!("the server's reflection gave no list of services");
        };
        let mut names = Vec::from_iter(list.service.into_iter().map(|service| service.name));
        names.sort();
        Ok(names)
    }

    /// `None` if the server has no descriptors for `name`.
    pub(crate) async fn service(&self, name: &str) -> Result<Option<ServiceDescriptor>> {
        let mut pool = DescriptorPool::new();
        self.learn(name, &mut pool).await?;
        Ok(pool.get_service_by_name(name))
    }

    /// Adds the file that defines `name`, and its imports, if the server has them.
    pub(crate) async fn learn(&self, name: &str, pool: &mut DescriptorPool) -> Result<()> {
        let (mut files, mut bytes) = (BTreeMap::new(), 0);
        let mut question = MessageRequest::FileContainingSymbol(name.into());
        // Some servers send a file's imports along, and others wait to be asked.
        loop {
            let known = files.len();
            if let Some(MessageResponse::FileDescriptorResponse(found)) =
                self.ask(question.clone()).await?
            {
                for encoded in found.file_descriptor_proto {
                    bytes += encoded.len();
                    ensure!(
                        bytes <= MAX_DESCRIPTORS && files.len() < MAX_FILES,
                        "the descriptors of {name} are over 32 MiB or {MAX_FILES} files"
                    );
                    let file = FileDescriptorProto::decode(encoded)
                        .with_context(|| format!("a descriptor of {name} is invalid"))?;
                    files.insert(file.name().to_owned(), file);
                }
            }
            match question {
                _ if files.len() > known => {}
                MessageRequest::FileByFilename(file) => {
                    bail!("the server lacks {file}, which {name} needs")
                }
                _ => return Ok(()),
            }
            let mut imports = files.values().flat_map(|file| &file.dependency);
            match imports.find(|import| !files.contains_key(*import)) {
                Some(import) => question = MessageRequest::FileByFilename(import.clone()),
                None => break,
            }
        }
        check(&files)
            .and_then(|()| Ok(pool.add_file_descriptor_protos(files.into_values())?))
            .with_context(|| format!("cannot use the descriptors of {name}"))
    }

    /// `None` if the server knows no such thing.
    async fn ask(&self, question: MessageRequest) -> Result<Option<MessageResponse>> {
        let unimplemented = |status: &Status| status.code() == Code::Unimplemented;
        let answer = match self.ask_at(V1, question.clone()).await {
            Err(status) if unimplemented(&status) => self.ask_at(V1_ALPHA, question).await,
            answer => answer,
        };
        match answer {
            Ok(answer) => Ok(Some(answer)),
            Err(status) if status.code() == Code::NotFound => Ok(None),
            Err(status) if unimplemented(&status) => {
                bail!("the server has no reflection service: add one with `add_reflection()`")
            }
            Err(status) => Err(status).context("reflection failed"),
        }
    }

    async fn ask_at(
        &self,
        path: &'static str,
        question: MessageRequest,
    ) -> Result<MessageResponse, Status> {
        let message = ServerReflectionRequest {
            host: String::new(),
            message_request: Some(question),
        };
        let mut request = Request::new(Body::from_message(message))
            .with_method(Method::from_static(path).server_streaming())
            .with_timeout(self.timeout);
        *request.metadata_mut() = self.metadata.clone();
        let mut body = self.client.call(request).await?.into_inner();
        let silent = || Status::internal("the server gave no answer");
        let Some(Part::Message(payload, _)) = body.try_next().await? else {
            return Err(silent());
        };
        let response = ServerReflectionResponse::decode(payload.into_bytes())
            .map_err(|error| Status::internal(error.to_string()))?;
        match response.message_response.ok_or_else(silent)? {
            MessageResponse::ErrorResponse(error) => Err(Status::new(
                Code::from_i32(error.error_code),
                error.error_message,
            )),
            answer => Ok(answer),
        }
    }
}

/// Refuses what would make prost-reflect panic or overflow its stack.
fn check(files: &BTreeMap<String, FileDescriptorProto>) -> Result<()> {
    for (name, file) in files {
        let syntax = file.syntax.as_deref().unwrap_or("proto2");
        ensure!(
            matches!(syntax, "proto2" | "proto3"),
            "{name} has the syntax {syntax:?}, and only proto2 and proto3 can be read"
        );
    }
    // Each round takes away the files whose imports have all gone.
    let mut left = BTreeSet::from_iter(files.keys());
    for _ in 0..MAX_IMPORT_DEPTH {
        let before = left.clone();
        left.retain(|name| files[*name].dependency.iter().any(|it| before.contains(it)));
    }
    match left.first() {
        Some(name) => {
            bail!("the imports of {name} form a cycle, or go over {MAX_IMPORT_DEPTH} deep")
        }
        None => Ok(()),
    }
}
