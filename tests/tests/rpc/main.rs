//! Whole clients and servers, through generated code.

mod attachment_faults;
mod attachments;
mod blocking;
mod broken_peers;
mod bystanders;
mod clusters;
mod conformance;
mod deadlines;
#[cfg(target_os = "linux")]
mod device_memory;
mod ejection;
mod extremes;
mod generated;
#[cfg(feature = "grpc")]
mod grpc;
mod health;
mod hedging;
mod large_messages;
mod layers;
mod leaks;
#[cfg(target_os = "linux")]
mod mappings;
mod overload;
mod pages;
mod paths;
mod pauses;
mod proxies;
#[cfg(target_os = "linux")]
mod rails;
mod receipts;
mod reconnect;
mod resumption;
mod routing;
mod runtimes;
mod segments;
mod sessions;
mod shutdown;
mod streams;
mod threads;
#[cfg(feature = "tls")]
mod tls;
mod trace;
mod unread_replies;
mod user_code;

use rdma_rpc::{Body, Request, Response, Server, Status};
use rdma_rpc_tests::{Probe, Rig, as_run};
use rdma_transport::testing::{Fabric, Sim, is_with_tls, with_tls};

/// Serves every method with `handler`.
async fn serve_with<F>(
    fabric: &Fabric,
    handler: impl Fn(Request<Body>) -> F + Clone + Send + Sync + 'static,
) -> Rig
where
    F: Future<Output = Result<Response<Body>, Status>> + Send + 'static,
{
    let server = as_run(Server::builder()).fallback_service(tower::service_fn(handler));
    Rig::serve(
        server.bind(fabric.address()).await.unwrap(),
        &Probe::default(),
    )
}

/// The same on a simulated network, with the settings of `server`.
async fn serve_on<F>(
    sim: &Sim,
    server: Server,
    handler: impl Fn(Request<Body>) -> F + Clone + Send + Sync + 'static,
) -> Rig
where
    F: Future<Output = Result<Response<Body>, Status>> + Send + 'static,
{
    let server = as_run(server).fallback_service(tower::service_fn(handler));
    Rig::serve(server.bind(sim.address()).await.unwrap(), &Probe::default())
}

/// An address for one more server, since a simulated network has room for only one.
fn another_address(fabric: &Fabric) -> rdma_rpc::Address {
    match fabric {
        Fabric::Sim(_) => Sim::new().address(),
        _ => fabric.address(),
    }
}

/// Runs `test` on a runtime with one thread, since the steps before a planted loss are counted for each thread.
async fn on_one_thread(test: impl AsyncFnOnce() + Send + 'static) {
    let has_tls = is_with_tls();
    let alone = move || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().build().unwrap();
        runtime.block_on(with_tls(has_tls, test()));
    };
    tokio::task::spawn_blocking(alone).await.unwrap();
}
