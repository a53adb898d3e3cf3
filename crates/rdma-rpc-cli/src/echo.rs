//! The echo service.

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use rdma_rpc::{Attached, Request, Response, Status, Streaming};

pub(crate) use self::pb::{EchoMessage, echo_client::EchoClient, echo_server::EchoServer};

#[allow(unreachable_pub)]
mod pb {
    rdma_rpc::include_proto!("rdma_rpc.echo.v1");
}

pub(crate) struct Echo;

impl pb::echo_server::Echo for Echo {
    async fn echo(
        &self,
        mut request: Request<EchoMessage>,
    ) -> Result<Response<EchoMessage>, Status> {
        let attachment = request.take_attachment();
        let response = Response::new(request.into_inner());
        Ok(match attachment {
            // Boxed, so that a call without an attachment has a small future.
            Some(attachment) => response.with_attachment(Box::pin(attachment.receive()).await?),
            None => response,
        })
    }

    type EchoStreamStream = BoxStream<'static, Result<Attached<EchoMessage>, Status>>;

    async fn echo_stream(
        &self,
        request: Request<Streaming<EchoMessage>>,
    ) -> Result<Response<Self::EchoStreamStream>, Status> {
        let next = async |mut messages: Streaming<EchoMessage>| {
            let Some(mut item) = messages.message_with_attachment().await? else {
                return Ok(None);
            };
            if let Some(attachment) = item.attachment.take() {
                item.attachment = Some(attachment.receive().await?.into());
            }
            Ok(Some((item, messages)))
        };
        let replies = stream::try_unfold(request.into_inner(), next);
        Ok(Response::new(replies.boxed()))
    }
}
