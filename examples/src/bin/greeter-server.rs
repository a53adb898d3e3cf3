//! `greeter-server ADDRESS` serves the greeter until it is killed.

use rdma_rpc::{Request, Response, Server, Status};
use rdma_rpc_examples::{Outcome, address, run};

#[allow(unreachable_pub)]
mod pb {
    rdma_rpc::include_proto!("greeter.v1");
}

struct Hello;

impl pb::greeter_server::Greeter for Hello {
    async fn say_hello(
        &self,
        request: Request<pb::HelloRequest>,
    ) -> Result<Response<pb::HelloReply>, Status> {
        let message = format!("Hello, {}!", request.into_inner().name);
        Ok(Response::new(pb::HelloReply { message }))
    }
}

async fn serve() -> Outcome {
    let server = Server::builder()
        .add_service(pb::greeter_server::GreeterServer::new(Hello))
        .bind(address())
        .await?;
    println!("listening on {}", server.local_address());
    Ok(server.serve().await?)
}

fn main() -> std::process::ExitCode {
    run(serve())
}
