//! `token-auth ADDRESS` guards a server with a tower layer that checks a bearer token.
//!
//! Traffic is not encrypted, so a token is only as private as the fabric.

use std::{
    future::{Ready, ready},
    sync::Arc,
    task::{Context, Poll},
};

use futures::future::Either;
use rdma_rpc::{Body, Channel, Request, Response, Server, Status};
use rdma_rpc_examples::{
    Hello, Outcome, address, hello,
    pb::{greeter_client::GreeterClient, greeter_server::GreeterServer},
    run,
};
use tower::{Service, layer::layer_fn};

/// Refuses a call before its handler runs, and before any bulk data is taken from the client.
#[derive(Clone)]
struct RequireToken<S> {
    inner: S,
    expected: Arc<str>,
}

impl<S> Service<Request<Body>> for RequireToken<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Status>,
{
    type Response = Response<Body>;
    type Error = Status;
    type Future = Either<S::Future, Ready<Result<Response<Body>, Status>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let refusal = match request.metadata().get("authorization") {
            Some(shown) if same(shown.as_bytes(), self.expected.as_bytes()) => {
                return Either::Left(self.inner.call(request));
            }
            Some(_) => "the token is wrong",
            None => "a token is needed",
        };
        Either::Right(ready(Err(Status::unauthenticated(refusal))))
    }
}

/// Looks at every byte, so that the time taken does not tell how many were right.
fn same(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && a.iter().zip(b).fold(0, |differ, (a, b)| differ | (a ^ b)) == 0
}

async fn call() -> Outcome {
    let expected = Arc::<str>::from("Bearer sesame");
    let server = Server::builder()
        .layer(layer_fn(move |inner| RequireToken {
            inner,
            expected: expected.clone(),
        }))
        .add_service(GreeterServer::new(Hello))
        .bind(address())
        .await?;
    let address = server.local_address().clone();
    tokio::spawn(server.serve());
    let channel = Channel::connect(address).await?;

    for token in [None, Some("Bearer barley"), Some("Bearer sesame")] {
        let sign = move |mut request: Request<()>| {
            if let Some(token) = token {
                request.metadata_mut().insert("authorization", token.into());
            }
            Ok(request)
        };
        let client = GreeterClient::with_interceptor(channel.clone(), sign);
        match client.say_hello(hello("friend")).await {
            Ok(reply) => println!("{}", reply.get_ref().message),
            Err(status) => println!("{status}"),
        }
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    run(call())
}
