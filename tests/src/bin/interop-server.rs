//! gRPC's interoperability service on native stubs: `interop-server ADDR [CERTIFICATE]`.
//!
//! With the name of one of the tests' certificates, it requires mutual TLS.

use std::{env, error::Error};

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use rdma_rpc::{Code, Request, Response, Server, Status, Streaming};

use self::pb::{test_service_server::*, *};

#[allow(unreachable_pub, dead_code)]
mod pb {
    rdma_rpc::include_proto!("grpc.testing");
}

const INITIAL: &str = "x-grpc-test-echo-initial";
const TRAILING: &str = "x-grpc-test-echo-trailing-bin";

type Replies = BoxStream<'static, Result<StreamingOutputCallResponse, Status>>;

struct Handlers;

fn zeros(size: i32) -> Option<Payload> {
    let body = vec![0; size.clamp(0, 16 << 20) as usize].into();
    Some(Payload { body })
}

fn fail_as_asked(status: Option<EchoStatus>) -> Result<(), Status> {
    match status.filter(|status| status.code != 0) {
        Some(status) => Err(Status::new(Code::from_i32(status.code), status.message)),
        None => Ok(()),
    }
}

fn replies_to(request: StreamingOutputCallRequest) -> Result<Replies, Status> {
    fail_as_asked(request.response_status)?;
    let reply = |wanted: ResponseParameters| {
        Ok(StreamingOutputCallResponse {
            payload: zeros(wanted.size),
        })
    };
    Ok(stream::iter(request.response_parameters).map(reply).boxed())
}

fn with_echoed_metadata<T>(request: &Request<()>, message: T) -> Response<T> {
    let mut response = Response::new(message);
    for value in request.metadata().get_all(INITIAL) {
        response.metadata_mut().append(INITIAL, value.clone());
    }
    for value in request.metadata().get_all(TRAILING) {
        response.trailers_mut().append(TRAILING, value.clone());
    }
    response
}

impl TestService for Handlers {
    type StreamingOutputCallStream = Replies;
    type FullDuplexCallStream = Replies;

    async fn empty_call(&self, _: Request<Empty>) -> Result<Response<Empty>, Status> {
        Ok(Empty {}.into())
    }

    async fn unary_call(
        &self,
        request: Request<SimpleRequest>,
    ) -> Result<Response<SimpleResponse>, Status> {
        let (message, head) = request.split();
        fail_as_asked(message.response_status)?;
        let payload = zeros(message.response_size);
        Ok(with_echoed_metadata(&head, SimpleResponse { payload }))
    }

    async fn streaming_output_call(
        &self,
        request: Request<StreamingOutputCallRequest>,
    ) -> Result<Response<Replies>, Status> {
        replies_to(request.into_inner()).map(Response::new)
    }

    async fn streaming_input_call(
        &self,
        request: Request<Streaming<StreamingInputCallRequest>>,
    ) -> Result<Response<StreamingInputCallResponse>, Status> {
        let (mut messages, mut total) =
            (request.into_inner(), StreamingInputCallResponse::default());
        while let Some(message) = messages.message().await? {
            total.aggregated_payload_size += message.payload.unwrap_or_default().body.len() as i32;
        }
        Ok(total.into())
    }

    async fn full_duplex_call(
        &self,
        request: Request<Streaming<StreamingOutputCallRequest>>,
    ) -> Result<Response<Replies>, Status> {
        let (messages, head) = request.split();
        let replies = messages.map(|message| replies_to(message?)).try_flatten();
        Ok(with_echoed_metadata(&head, replies.boxed()))
    }
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<(), Box<dyn Error>> {
    let address = env::args()
        .nth(1)
        .ok_or("usage: interop-server ADDR [CERTIFICATE]")?;
    let mut server = Server::builder().add_service(TestServiceServer::new(Handlers));
    if let Some(name) = env::args().nth(2) {
        server = server.tls_config(rdma_rpc_tests::tls::server(&name))?;
    }
    let server = server.bind(address).await?;
    println!("certificates in {}", rdma_rpc_test_certificates::path(""));
    println!("listening on {}", server.local_address());
    Ok(server.serve().await?)
}
