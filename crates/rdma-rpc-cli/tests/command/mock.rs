//! Servers inside the test, with methods and faults that `rdma-rpc serve` lacks.

use std::sync::LazyLock;

use bytes::Bytes;
use futures::TryStreamExt;
use prost::Message;
use prost_reflect::prost_types::{Any, FileDescriptorProto};
use rdma_rpc::{
    Request, Response, Server, Status, Streaming, raw,
    reflection::pb::{
        FileDescriptorResponse, ListServiceResponse, ServerReflectionRequest,
        ServerReflectionResponse, ServiceResponse, server_reflection_request::MessageRequest,
        server_reflection_response::MessageResponse,
    },
};
use tokio::runtime::Runtime;

use crate::support::LOOPBACK;

/// Serves until the tests end, and returns the address.
pub(crate) fn start(server: Server) -> String {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    let server = RUNTIME.block_on(server.bind(LOOPBACK)).unwrap();
    let address = server.local_address().to_string();
    RUNTIME.spawn(server.serve());
    address
}

/// An echo service that inverts the last byte of the attachment, or else of the message.
pub(crate) fn false_echo() -> Server {
    let answer = async |mut request: Request<Bytes>| {
        let Some(attachment) = request.take_attachment() else {
            let mut data = request.into_inner().to_vec();
            *data.last_mut().unwrap() ^= 0xff;
            return Ok::<_, Status>(Response::new(data.into()));
        };
        let mut buffer = attachment.receive().await?;
        *buffer.last_mut().unwrap() ^= 0xff;
        Ok(Response::new(Bytes::new()).with_attachment(buffer))
    };
    let service = raw::Unary::new(tower::service_fn(answer));
    Server::builder().add_named_service("rdma_rpc.echo.v1.Echo", service)
}

#[allow(unreachable_pub)]
mod pb {
    rdma_rpc::include_proto!("notes");
}

struct Notes;

impl pb::notes_server::Notes for Notes {
    async fn join(
        &self,
        request: Request<Streaming<pb::Note>>,
    ) -> Result<Response<pb::Note>, Status> {
        if request.metadata().get("token").is_none_or(|it| it != "a=b") {
            return Err(Status::unauthenticated("no \x1b[31mtoken"));
        }
        let texts = request.into_inner().map_ok(|note| note.text);
        let text = texts.try_collect().await?;
        Ok(Response::new(pb::Note {
            text,
            ..Default::default()
        }))
    }

    async fn wrap(&self, request: Request<pb::Note>) -> Result<Response<pb::Note>, Status> {
        let any = |name: &str, value| Any {
            type_url: format!("type.googleapis.com/{name}"),
            value,
        };
        let note = request.into_inner();
        let wrap = |inner: Any, _| any("google.protobuf.Any", inner.encode_to_vec());
        let extra = Some(note.replies.iter().fold(any(&note.text, Vec::new()), wrap));
        Ok(Response::new(pb::Note {
            extra,
            ..Default::default()
        }))
    }
}

/// A client stream that wants the header `token`, and a service with no descriptors.
pub(crate) fn notes() -> Server {
    let service = pb::notes_server::NotesServer::new(Notes);
    false_echo().add_service(service).add_reflection()
}

/// A reflection service that lists one service, and describes it with `file`.
pub(crate) fn described_by(file: FileDescriptorProto) -> Server {
    let answer = move |request: Request<Bytes>| {
        let question = ServerReflectionRequest::decode(request.into_inner()).unwrap();
        let answer = match question.message_request {
            Some(MessageRequest::ListServices(_)) => {
                let service = vec![ServiceResponse { name: "A".into() }];
                MessageResponse::ListServicesResponse(ListServiceResponse { service })
            }
            _ => MessageResponse::FileDescriptorResponse(FileDescriptorResponse {
                file_descriptor_proto: vec![file.encode_to_vec().into()],
            }),
        };
        let response = ServerReflectionResponse {
            message_response: Some(answer),
            ..Default::default()
        };
        std::future::ready(Ok::<_, Status>(Response::new(
            response.encode_to_vec().into(),
        )))
    };
    let service = raw::Unary::new(tower::service_fn(answer));
    Server::builder().add_named_service("grpc.reflection.v1.ServerReflection", service)
}
