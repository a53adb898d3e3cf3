//! `call-shapes ADDRESS` makes one call of each shape.

use futures::{
    StreamExt, TryStreamExt,
    channel::mpsc,
    stream::{self, BoxStream},
};
use pb::{Number, numbers_client::NumbersClient, numbers_server};
use rdma_rpc::{Request, Response, Server, Status, Streaming};
use rdma_rpc_examples::{Outcome, address, run};

#[allow(unreachable_pub)]
mod pb {
    rdma_rpc::include_proto!("numbers.v1");
}

type Numbers = BoxStream<'static, Result<Number, Status>>;

fn number(value: u64) -> Number {
    Number { value }
}

fn checked(value: Option<u64>) -> Result<Number, Status> {
    value
        .map(number)
        .ok_or_else(|| Status::out_of_range("the result needs over 64 bits"))
}

struct Calculator;

impl numbers_server::Numbers for Calculator {
    type CountStream = Numbers;
    type DoubleStream = Numbers;

    async fn square(&self, request: Request<Number>) -> Result<Response<Number>, Status> {
        checked(request.get_ref().value.checked_pow(2)).map(Response::new)
    }

    async fn sum(&self, request: Request<Streaming<Number>>) -> Result<Response<Number>, Status> {
        let (mut terms, mut sum) = (request.into_inner(), number(0));
        while let Some(term) = terms.message().await? {
            sum = checked(sum.value.checked_add(term.value))?;
        }
        Ok(Response::new(sum))
    }

    async fn count(&self, request: Request<Number>) -> Result<Response<Numbers>, Status> {
        // The stream is polled only as fast as the client reads.
        let numbers = stream::iter(1..=request.get_ref().value)
            .map(number)
            .map(Ok);
        Ok(Response::new(numbers.boxed()))
    }

    async fn double(
        &self,
        request: Request<Streaming<Number>>,
    ) -> Result<Response<Numbers>, Status> {
        let doubled = request
            .into_inner()
            .map(|each| checked(each?.value.checked_mul(2)));
        Ok(Response::new(doubled.boxed()))
    }
}

async fn call() -> Outcome {
    let server = Server::builder()
        .add_service(numbers_server::NumbersServer::new(Calculator))
        .bind(address())
        .await?;
    let address = server.local_address().clone();
    tokio::spawn(server.serve());
    let client = NumbersClient::connect(address).await?;

    let square = client.square(number(12)).await?.into_inner();
    println!("unary: 12 squared is {}", square.value);

    let sum = client
        .sum(stream::iter(1..=100).map(number))
        .await?
        .into_inner();
    println!("client streaming: 1 to 100 add up to {}", sum.value);

    let counted = client.count(number(5)).await?.into_inner();
    let counted: Vec<_> = counted.map_ok(|each| each.value).try_collect().await?;
    println!("server streaming: {counted:?}");

    // Each request depends on the last reply. Closing the sender ends the request stream.
    let (requests, receiver) = mpsc::unbounded::<Number>();
    let mut replies = client.double(receiver).await?.into_inner();
    requests.unbounded_send(number(1))?;
    while let Some(reply) = replies.message().await? {
        println!("bidirectional: {}", reply.value);
        match reply.value {
            ..8 => requests.unbounded_send(reply)?,
            _ => requests.close_channel(),
        }
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    run(call())
}
