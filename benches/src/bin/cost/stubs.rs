//! The same echo through native stubs, and through tonic's over the bridge.

use std::time::Duration;

use rdma_rpc::{Channel, Request, Response, Server, Status};
use rdma_rpc_benches::Error;

pub(crate) use self::native::Sample;

#[allow(unreachable_pub)]
pub(crate) mod native {
    rdma_rpc::include_proto!("cost.v1");
}

#[allow(unreachable_pub)]
mod bridged {
    include!(concat!(env!("OUT_DIR"), "/tonic/cost.v1.rs"));
}

/// One kind of stub.
pub(crate) trait Stubs: Send + 'static {
    fn add_service(server: Server) -> Server;

    fn client(channel: Channel) -> Self;

    fn call(
        &mut self,
        sample: Sample,
        timeout: Option<Duration>,
    ) -> impl Future<Output = Result<Sample, Error>> + Send;
}

struct Mirror;

impl native::mirror_server::Mirror for Mirror {
    async fn reflect(&self, request: Request<Sample>) -> Result<Response<Sample>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}

#[tonic::async_trait]
impl bridged::mirror_server::Mirror for Mirror {
    async fn reflect(
        &self,
        request: tonic::Request<Sample>,
    ) -> Result<tonic::Response<Sample>, tonic::Status> {
        Ok(tonic::Response::new(request.into_inner()))
    }
}

pub(crate) type Native = native::mirror_client::MirrorClient;
pub(crate) type Bridged = bridged::mirror_client::MirrorClient<rdma_rpc_tonic::Channel>;

impl Stubs for Native {
    fn add_service(server: Server) -> Server {
        server.add_service(native::mirror_server::MirrorServer::new(Mirror))
    }

    fn client(channel: Channel) -> Self {
        Self::new(channel)
    }

    async fn call(&mut self, sample: Sample, timeout: Option<Duration>) -> Result<Sample, Error> {
        let mut request = Request::new(sample);
        if let Some(timeout) = timeout {
            request.set_timeout(timeout);
        }
        Ok(self.reflect(request).await?.into_inner())
    }
}

impl Stubs for Bridged {
    fn add_service(server: Server) -> Server {
        let service = bridged::mirror_server::MirrorServer::new(Mirror);
        server.add_service(rdma_rpc_tonic::service(service))
    }

    fn client(channel: Channel) -> Self {
        Self::new(rdma_rpc_tonic::Channel::new(channel))
    }

    async fn call(&mut self, sample: Sample, timeout: Option<Duration>) -> Result<Sample, Error> {
        let mut request = tonic::Request::new(sample);
        if let Some(timeout) = timeout {
            request.set_timeout(timeout);
        }
        Ok(self.reflect(request).await?.into_inner())
    }
}
