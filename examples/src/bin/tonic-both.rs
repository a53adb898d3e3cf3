//! `tonic-both ADDRESS` serves one tonic service there and on ordinary gRPC, and calls both.

use grpc::{
    greeter_client::GreeterClient,
    greeter_server::{Greeter, GreeterServer},
};
use rdma_rpc_examples::{
    Outcome, address, hello,
    pb::{HelloReply, HelloRequest},
    run,
};
use tonic::{
    Request, Response, Status,
    transport::{Endpoint, server::TcpIncoming},
};

/// tonic's own generated code, unchanged.
#[allow(unreachable_pub)]
mod grpc {
    include!(concat!(env!("OUT_DIR"), "/tonic/greeter.v1.rs"));
}

struct Hello;

#[tonic::async_trait]
impl Greeter for Hello {
    async fn say_hello(
        &self,
        request: Request<HelloRequest>,
    ) -> Result<Response<HelloReply>, Status> {
        let way = match request.extensions().get::<rdma_rpc::Peer>() {
            Some(peer) => peer.device(),
            None => "HTTP/2",
        };
        let message = format!("Hello, {}, through {way}!", request.get_ref().name);
        Ok(Response::new(HelloReply { message }))
    }
}

async fn call() -> Outcome {
    let greeter = GreeterServer::new(Hello);

    let server = rdma_rpc_tonic::Server::builder()
        .add_service(rdma_rpc_tonic::service(greeter.clone()))
        .bind(address())
        .await?;
    let rdma_address = server.local_address().clone();
    tokio::spawn(server.serve());

    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?;
    let grpc_address = Endpoint::new(format!("http://{}", incoming.local_addr()?))?;
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(greeter, incoming));

    let mut near = GreeterClient::new(rdma_rpc_tonic::Channel::connect(rdma_address).await?);
    println!("{}", near.say_hello(hello("rack")).await?.get_ref().message);

    let mut far = GreeterClient::new(grpc_address.connect().await?);
    println!("{}", far.say_hello(hello("world")).await?.get_ref().message);
    Ok(())
}

fn main() -> std::process::ExitCode {
    run(call())
}
