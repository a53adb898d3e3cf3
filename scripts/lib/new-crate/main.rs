//! The crate that scripts/check-install makes: one call to itself, at the address it is given.

use pb::{HelloReply, HelloRequest, greeter_client::GreeterClient, greeter_server};
use rdma_rpc::{Request, Response, Server, Status};

mod pb {
    rdma_rpc::include_proto!("greeter.v1");
}

struct Hello;

impl greeter_server::Greeter for Hello {
    async fn say_hello(
        &self,
        request: Request<HelloRequest>,
    ) -> Result<Response<HelloReply>, Status> {
        let message = format!("Hello, {}!", request.into_inner().name);
        Ok(Response::new(HelloReply { message }))
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let server = Server::builder()
        .add_service(greeter_server::GreeterServer::new(Hello))
        .bind(std::env::args().nth(1).ok_or("give an address")?)
        .await?;
    let address = server.local_address().clone();
    tokio::spawn(server.serve());

    let client = GreeterClient::connect(&address).await?;
    let reply = client.say_hello(HelloRequest { name: "x".into() }).await?;
    assert_eq!(reply.get_ref().message, "Hello, x!");
    println!("a call completed on {address}");
    Ok(())
}
