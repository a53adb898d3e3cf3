//! gRPC's standard reflection service, which lets a tool call a server without its `.proto` files.
//!
//! [`Server::add_reflection`](crate::Server::add_reflection) serves it, as `grpc.reflection.v1`
//! and as `grpc.reflection.v1alpha`. `rdma-rpc list` and `rdma-rpc call` use it.

mod index;

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};

use self::{
    index::Index,
    pb::{
        ErrorResponse, ServerReflectionRequest, ServerReflectionResponse,
        server_reflection_response::MessageResponse, server_reflection_server as v1,
    },
    pb_alpha::server_reflection_server as v1alpha,
};
use crate::{
    Error, Request, Response, Status, Streaming,
    server::{NamedService, Routes},
};

/// The messages, client and server of `grpc.reflection.v1`.
pub mod pb {
    include!("../generated/grpc.reflection.v1.rs");
}

/// Generated over the messages of [`pb`], which are the same on the wire.
mod pb_alpha {
    include!("../generated/grpc.reflection.v1alpha.rs");
}

type V1 = v1::ServerReflectionServer<Reflection>;
type V1Alpha = v1alpha::ServerReflectionServer<Reflection>;
type Answers = BoxStream<'static, Result<ServerReflectionResponse, Status>>;

/// Adds both versions, describing them and the services that `routes` has now. `sets` are the user's descriptors.
pub(crate) fn add_to(routes: &mut Routes, sets: &[Bytes]) -> Result<(), Error> {
    let own = [
        (V1::NAME, V1::FILE_DESCRIPTOR_SET),
        (V1Alpha::NAME, V1Alpha::FILE_DESCRIPTOR_SET),
    ];
    let index = Arc::new(Index::new(
        routes.services().chain(own),
        sets,
        routes.has_fallback(),
    )?);
    let [(name, files), (alpha_name, alpha_files)] = own;
    routes.add(Some(name), files, V1::new(Reflection(index.clone())));
    routes.add(
        Some(alpha_name),
        alpha_files,
        V1Alpha::new(Reflection(index)),
    );
    Ok(())
}

struct Reflection(Arc<Index>);

impl Reflection {
    fn answers(&self, requests: Streaming<ServerReflectionRequest>) -> Response<Answers> {
        let index = self.0.clone();
        let answer = move |request: ServerReflectionRequest| {
            let found = match &request.message_request {
                Some(question) => index.answer(question),
                None => Err(Status::invalid_argument("the request asks for nothing")),
            };
            let found = found.unwrap_or_else(|status| {
                MessageResponse::ErrorResponse(ErrorResponse {
                    error_code: status.code() as i32,
                    error_message: status.message().into(),
                })
            });
            ServerReflectionResponse {
                valid_host: request.host.clone(),
                original_request: Some(request),
                message_response: Some(found),
            }
        };
        Response::new(requests.map_ok(answer).boxed())
    }
}

impl v1::ServerReflection for Reflection {
    type ServerReflectionInfoStream = Answers;

    async fn server_reflection_info(
        &self,
        request: Request<Streaming<ServerReflectionRequest>>,
    ) -> Result<Response<Answers>, Status> {
        Ok(self.answers(request.into_inner()))
    }
}

impl v1alpha::ServerReflection for Reflection {
    type ServerReflectionInfoStream = Answers;

    async fn server_reflection_info(
        &self,
        request: Request<Streaming<ServerReflectionRequest>>,
    ) -> Result<Response<Answers>, Status> {
        Ok(self.answers(request.into_inner()))
    }
}
