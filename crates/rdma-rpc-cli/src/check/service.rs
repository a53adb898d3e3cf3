//! The server's side of `rdma-rpc check`.

use std::{sync::Arc, time::Duration};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use rdma_rpc::{Request, Response, Status, Streaming};
use tokio::sync::Mutex;

use super::{
    host,
    pb::{DescribeRequest, Host, Piece, SplitRequest, Summary, check_server},
};

pub(crate) struct CheckService {
    keepalive: Duration,
    /// Describing makes a queue pair on a thread of its own, so callers take turns.
    describing: Arc<Mutex<()>>,
}

impl CheckService {
    pub(crate) fn server(keepalive: Duration) -> check_server::CheckServer<Self> {
        let describing = Arc::default();
        check_server::CheckServer::new(Self {
            keepalive,
            describing,
        })
    }
}

impl check_server::Check for CheckService {
    async fn describe(&self, request: Request<DescribeRequest>) -> Result<Response<Host>, Status> {
        let (peer, keepalive) = (request.peer().cloned(), self.keepalive);
        let turn = self.describing.clone().lock_owned().await;
        let describe = move || {
            let _turn = turn;
            host::describe(peer.as_ref(), keepalive)
        };
        let host = tokio::task::spawn_blocking(describe).await;
        Ok(Response::new(host.map_err(Status::from_error)?))
    }

    async fn digest(
        &self,
        request: Request<Streaming<Piece>>,
    ) -> Result<Response<Summary>, Status> {
        let (mut stream, mut pieces, mut sum) = (request.into_inner(), 0, crc32fast::Hasher::new());
        while let Some(piece) = stream.message().await? {
            pieces += 1;
            sum.update(&piece.payload);
        }
        let crc32 = sum.finalize();
        Ok(Response::new(Summary { pieces, crc32 }))
    }

    type SplitStream = BoxStream<'static, Piece>;

    async fn split(
        &self,
        request: Request<SplitRequest>,
    ) -> Result<Response<Self::SplitStream>, Status> {
        let SplitRequest {
            payload,
            piece_size,
        } = request.into_inner();
        if piece_size == 0 {
            return Err(Status::invalid_argument("piece_size must be at least 1"));
        }
        let (size, mut rest) = (piece_size as usize, payload);
        let next = move || {
            let payload = rest.split_to(size.min(rest.len()));
            (!payload.is_empty()).then_some(Piece { payload })
        };
        Ok(Response::new(
            stream::iter(std::iter::from_fn(next)).boxed(),
        ))
    }
}
