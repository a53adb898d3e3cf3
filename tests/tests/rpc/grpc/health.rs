//! The port that has health alone, in the clear.

use rdma_rpc::{
    Body, Code, ErrorKind, Request, Server, Status,
    health::health_reporter,
    tls::{Identity, ServerTlsConfig},
};
use rdma_rpc_test_certificates::read;
use rdma_rpc_tests::{
    Probe, order,
    pb::{Order, probe_server::ProbeServer},
};

use super::{ADDRESS, client::Client};

#[tokio::test]
async fn a_probe_gets_health_and_nothing_else_from_a_full_server_with_tls() {
    let identity = Identity::from_pem(read("server.pem"), read("server.key"));
    let (reporter, health) = health_reporter();
    let server = Server::builder()
        .tls_config(ServerTlsConfig::new().identity(identity))
        .unwrap()
        .layer(tower::layer::layer_fn(|_| {
            tower::service_fn(async |_: Request<Body>| {
                Err::<rdma_rpc::Response<Body>, _>(Status::unauthenticated("who?"))
            })
        }))
        .max_connections(1)
        .add_service(health)
        .add_service(ProbeServer::new(Probe::default()))
        .add_reflection()
        .health_in_the_clear(ADDRESS);
    let server = server.bind(ADDRESS).await.unwrap();
    let (address, handle) = (server.health_address().unwrap().clone(), server.handle());
    let _filling = super::client::socket(server.local_address()).await;
    let serving = tokio::spawn(server.serve());

    let (probe, other) = (
        Client::connect(&address).await,
        Client::connect(&address).await,
    );
    // The status is the reply's first field, as the id is an order's.
    let status = async |client: &Client| {
        let mut call = client
            .call("/grpc.health.v1.Health/Check", &[], &Order::default())
            .await;
        call.next().await.unwrap().id
    };
    assert_eq!(status(&probe).await, 1);
    reporter.shutdown();
    assert_eq!(status(&other).await, 2);
    for method in [
        "Run",
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    ] {
        let call = probe.call(method, &[], &order(1, 0)).await;
        call.ends_with(Code::Unimplemented, "no service").await;
    }
    handle.shutdown();
    serving.await.unwrap().unwrap();
    let _ = probe.task.await.unwrap();
}

#[tokio::test]
async fn it_needs_a_grpc_address_and_the_health_service() {
    let without = Server::builder().health_in_the_clear(ADDRESS);
    let error = without.bind(ADDRESS).await.unwrap_err();
    assert!(
        error
            .to_string()
            .contains("needs the service grpc.health.v1.Health"),
        "{error}"
    );
    let native = Server::builder()
        .add_service(health_reporter().1)
        .health_in_the_clear("tcp://127.0.0.1:0");
    assert_eq!(
        native.bind(ADDRESS).await.unwrap_err().kind(),
        ErrorKind::InvalidAddress
    );
}
