//! Native stubs against tonic's own server, over HTTP/2.

#[path = "cases.rs"]
mod cases;

use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use rdma_rpc::{Code, Request, Status, raw};
use rdma_rpc_tonic::GrpcChannel;
use rdma_transport::testing::eventually;
use tokio::{io::copy_bidirectional, net::TcpListener, task::JoinSet};
use tonic::transport::{Channel, Endpoint, Server, server::TcpIncoming};

use crate::{
    handlers::Handlers,
    native_client::{binary, echo_request, unary_trailers},
    pb::{Ask, interop_client::InteropClient},
    rig::{ask, tonic_service},
};

struct Rig {
    channel: GrpcChannel<Channel>,
    handlers: Handlers,
    /// Carries the one connection, so that a test can cut it.
    relay: JoinSet<()>,
    _server: JoinSet<Result<(), tonic::transport::Error>>,
}

impl Rig {
    async fn start() -> Self {
        let (handlers, incoming) = (
            Handlers::default(),
            TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap(),
        );
        let (server, front) = (
            incoming.local_addr().unwrap(),
            TcpListener::bind("127.0.0.1:0").await.unwrap(),
        );
        let endpoint = Endpoint::from_shared(format!("http://{}", front.local_addr().unwrap()));
        let relay = async move {
            let mut near = front.accept().await.unwrap().0;
            let mut far = tokio::net::TcpStream::connect(server).await.unwrap();
            let _ = copy_bidirectional(&mut near, &mut far).await;
        };
        let serving =
            Server::builder().serve_with_incoming(tonic_service(handlers.clone()), incoming);
        Self {
            channel: GrpcChannel::new(endpoint.unwrap().connect_lazy()),
            handlers,
            relay: JoinSet::from_iter([relay]),
            _server: JoinSet::from_iter([serving]),
        }
    }
}

fn client(rig: &Rig) -> InteropClient<GrpcChannel<Channel>> {
    InteropClient::new(rig.channel.clone())
}

async fn call_path(rig: &Rig, path: &'static str) -> Result<(), Code> {
    let reply = raw::Client::new(rig.channel.clone())
        .unary(path, Bytes::new())
        .await;
    reply.map(drop).map_err(|status| status.code())
}

#[tokio::test]
async fn the_cases_pass_on_one_thread() {
    cases::every_case(&Rig::start().await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_cases_pass_on_two_workers() {
    cases::every_case(&Rig::start().await).await;
}

#[tokio::test]
async fn a_lost_connection_is_unavailable_and_says_whether_the_call_left() {
    let mut rig = Rig::start().await;
    let (client, sleepy) = (
        client(&rig),
        Ask {
            sleep_for_ever: true,
            ..Ask::default()
        },
    );
    let mut answers = client.download(sleepy).await.unwrap().into_inner();
    let (upload, ()) = tokio::join!(client.upload(stream::pending::<Ask>()), async {
        eventually("the upload began", || rig.handlers.readers() == 1).await;
        rig.relay.shutdown().await;
    });
    for lost in [upload.unwrap_err(), answers.message().await.unwrap_err()] {
        assert_eq!(
            (lost.code(), lost.may_have_run()),
            (Code::Unavailable, true),
            "{lost}"
        );
    }
    let refused = client.unary(Ask::default()).await.unwrap_err();
    assert_eq!(
        (refused.code(), refused.may_have_run()),
        (Code::Unavailable, false),
        "{refused}"
    );
    assert!(refused.message().contains("refused"), "{refused}");
}

#[tokio::test]
async fn an_upload_that_fails_gives_its_own_status_and_is_never_taken_as_whole() {
    let rig = Rig::start().await;
    let failure = stream::once(async {
        tokio::time::sleep(Duration::from_millis(50)).await;
        Err(Status::data_loss("the disk"))
    });
    let failed = client(&rig)
        .upload(stream::iter([Ok(ask(9, &[]))]).chain(failure))
        .await
        .unwrap_err();
    assert_eq!(
        (failed.code(), failed.message()),
        (Code::DataLoss, "the disk")
    );
    eventually("the handler stopped", || rig.handlers.readers() == 0).await;
    assert_eq!(rig.handlers.whole_uploads(), 0);
}

#[tokio::test]
async fn what_grpc_cannot_carry_and_a_reply_that_is_too_large_are_refused() {
    let rig = Rig::start().await;
    let small = InteropClient::new(rig.channel.clone().max_message(1000));
    for size in [1001, 3 << 20] {
        let status = small.unary(ask(0, &[size])).await.unwrap_err();
        assert!(
            status.code() == Code::ResourceExhausted && status.message().contains("max_message"),
            "{status}"
        );
    }
    small.unary(ask(0, &[900])).await.unwrap();
    let request = || Request::new(Ask::default());
    for (request, code) in [
        (
            request().with_attachment(Bytes::from("data")),
            Code::Unimplemented,
        ),
        (request().with_key("key"), Code::FailedPrecondition),
    ] {
        let status = small.unary(request).await.unwrap_err();
        assert_eq!((status.code(), status.may_have_run()), (code, false));
    }
}
