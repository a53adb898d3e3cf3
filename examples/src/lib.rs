//! What several examples share: the greeter, and reading arguments.

use std::process::{ExitCode, exit};

use pb::{HelloReply, HelloRequest};
use rdma_rpc::{Request, Response, Status};

/// The generated code of `greeter.proto`.
#[allow(missing_docs)]
pub mod pb {
    rdma_rpc::include_proto!("greeter.v1");
}

/// What an example's work ends with.
pub type Outcome = Result<(), Box<dyn std::error::Error>>;

/// The greeter, for the examples that are about something else.
#[derive(Debug)]
pub struct Hello;

impl pb::greeter_server::Greeter for Hello {
    async fn say_hello(
        &self,
        request: Request<HelloRequest>,
    ) -> Result<Response<HelloReply>, Status> {
        let message = format!("Hello, {}!", request.into_inner().name);
        Ok(Response::new(HelloReply { message }))
    }
}

/// A request to greet `name`.
pub fn hello(name: impl Into<String>) -> HelloRequest {
    HelloRequest { name: name.into() }
}

/// The argument at `position`. Without it, the program says that `name` is missing and exits.
pub fn argument(position: usize, name: &str) -> String {
    std::env::args().nth(position).unwrap_or_else(|| {
        eprintln!("argument {position} must be {name}");
        exit(2)
    })
}

/// The first argument.
pub fn address() -> String {
    argument(1, "an address, such as rdma://node1:7471 or mem://demo")
}

/// Runs `work`, and prints its error as a sentence.
#[tokio::main]
pub async fn run(work: impl Future<Output = Outcome>) -> ExitCode {
    let failure = work.await.inspect_err(|error| eprintln!("error: {error}"));
    ExitCode::from(u8::from(failure.is_err()))
}
