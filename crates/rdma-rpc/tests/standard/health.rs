use std::time::Duration;

use rdma_rpc::{
    Code, Server, Streaming,
    health::{
        HealthReporter, ServingStatus, health_reporter,
        pb::{
            HealthCheckRequest, HealthCheckResponse, HealthListRequest,
            health_check_response::ServingStatus as Wire, health_client::HealthClient,
            health_server::HealthServer,
        },
    },
};

async fn start(address: &str) -> (HealthReporter, HealthClient) {
    let (reporter, service) = health_reporter();
    let server = Server::builder().add_service(service).bind(address);
    tokio::spawn(server.await.unwrap().serve());
    (reporter, HealthClient::connect(address).await.unwrap())
}

fn about(service: &str) -> HealthCheckRequest {
    let service = service.into();
    HealthCheckRequest { service }
}

async fn next(watch: &mut Streaming<HealthCheckResponse>) -> Option<Wire> {
    let reply = tokio::time::timeout(Duration::from_secs(30), watch.message()).await;
    reply.unwrap().unwrap().map(|reply| reply.status())
}

#[tokio::test]
async fn check_and_list_follow_the_reporter() {
    const NAME: &str = "grpc.health.v1.Health";
    let (reporter, client) = start("mem://health-check").await;
    let check = async |name| {
        let reply = client.check(about(name)).await;
        reply
            .map(|it| it.get_ref().status())
            .map_err(|it| it.code())
    };
    assert_eq!(check("").await, Ok(Wire::Serving));
    assert_eq!(check(NAME).await, Err(Code::NotFound));
    reporter.set_serving::<HealthServer<()>>();
    assert_eq!(check(NAME).await, Ok(Wire::Serving));
    reporter.set_not_serving::<HealthServer<()>>();
    let list = client.list(HealthListRequest {}).await.unwrap();
    let statuses = list.into_inner().statuses;
    assert_eq!(statuses.len(), 2);
    assert_eq!(statuses[NAME].status(), Wire::NotServing);
    reporter.clear_service_status(NAME);
    assert_eq!(check(NAME).await, Err(Code::NotFound));
}

#[tokio::test]
async fn a_watch_sees_each_change_and_ends_at_shutdown() {
    let (reporter, client) = start("mem://health-watch").await;
    let mut watch = client.watch(about("a")).await.unwrap().into_inner();
    assert_eq!(next(&mut watch).await, Some(Wire::ServiceUnknown));
    reporter.set_service_status("other", ServingStatus::NotServing);
    client.check(about("other")).await.unwrap();
    reporter.set_service_status("a", ServingStatus::Serving);
    assert_eq!(next(&mut watch).await, Some(Wire::Serving));
    reporter.shutdown();
    reporter.set_service_status("a", ServingStatus::Serving);
    assert_eq!(next(&mut watch).await, Some(Wire::NotServing));
    assert_eq!(next(&mut watch).await, None);
}
