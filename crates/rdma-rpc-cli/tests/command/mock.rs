//! Servers inside the test, with methods and faults that `rdma-rpc serve` lacks.

use std::sync::LazyLock;

use bytes::Bytes;
use futures::TryStreamExt;
use rdma_rpc::{Request, Response, Server, Status, Streaming, raw};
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
}

/// A client stream that wants the header `token`, and a service with no descriptors.
pub(crate) fn notes() -> Server {
    let service = pb::notes_server::NotesServer::new(Notes);
    false_echo().add_service(service).add_reflection()
}
