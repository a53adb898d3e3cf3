//! Which threads serve, and what a blocked one costs the others.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

use bytes::Bytes;
use rdma_rpc::{
    Address, Channel, Code, ErrorKind, Request, Response, Server, Status, raw,
    server::{Cores, ServerHandle},
};
use rdma_rpc_tests::assert_fails;
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, eventually},
};
use tokio::{runtime::Builder, task::JoinHandle, time::sleep};

on_every_fabric!(
    connections_are_spread_over_the_cores,
    a_handler_that_blocks_costs_no_other_connection_its_calls,
);

/// Lets every blocked handler go on when it is dropped.
type Gate = mpsc::Sender<()>;

/// Replies with its thread's name and the cores that it may use, after blocking if it is told to.
fn server(server: Server) -> (Server, Gate, Arc<Mutex<mpsc::Receiver<()>>>) {
    let (gate, opened) = mpsc::channel();
    let opened = Arc::new(Mutex::new(opened));
    let blocked = opened.clone();
    let service = tower::service_fn(move |request: Request<Bytes>| {
        let opened = opened.clone();
        async move {
            if request.method().name() == "Block" {
                let _ = opened.lock().unwrap().recv();
            }
            let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
            let cores = status.split("Cpus_allowed_list:").nth(1).unwrap();
            let cores = cores.split_whitespace().next().unwrap();
            let place = format!("{} {cores}", thread::current().name().unwrap());
            Ok::<_, Status>(Response::new(Bytes::from(place)))
        }
    });
    (
        server.add_named_service("t.T", raw::Unary::new(service)),
        gate,
        blocked,
    )
}

async fn start(server: Server, address: Address) -> (Address, ServerHandle, JoinHandle<()>) {
    let server = server.bind(address).await.unwrap();
    let (address, handle) = (server.local_address().clone(), server.handle());
    (
        address,
        handle,
        tokio::spawn(async { server.serve().await.unwrap() }),
    )
}

async fn place(channel: &Channel, method: &'static str) -> Result<String, Status> {
    let reply = raw::Client::new(channel.clone())
        .unary(method, Bytes::new())
        .await?;
    Ok(String::from_utf8(reply.into_inner().into()).unwrap())
}

async fn connections_are_spread_over_the_cores(fabric: Fabric) {
    let (builder, ..) = server(Server::builder().thread_per_core(Cores::count(3)));
    let (address, handle, serving) = start(builder, fabric.address()).await;
    let mut threads = BTreeMap::<_, Vec<_>>::new();
    for _ in 0..6 {
        let channel = Channel::connect(&address).await.unwrap();
        let thread = place(&channel, "/t.T/Where").await.unwrap();
        assert_eq!(place(&channel, "/t.T/Where").await.unwrap(), thread);
        threads.entry(thread).or_default().push(channel);
    }
    assert_eq!(Vec::from_iter(threads.values().map(Vec::len)), [2, 2, 2]);

    let (emptied, channels) = threads.pop_last().unwrap();
    drop(channels);
    eventually("two have closed", || handle.stats().connections.len() == 4).await;
    let channel = Channel::connect(&address).await.unwrap();
    assert_eq!(place(&channel, "/t.T/Where").await.unwrap(), emptied);
    handle.shutdown();
    serving.await.unwrap();
}

#[tokio::test]
async fn pinned_threads_have_a_core_each_and_end_with_the_server() {
    let (builder, _gate, service) =
        server(Server::builder().thread_per_core(Cores::all().pinned()));
    let (address, _, serving) = start(builder, Fabric::Tcp.address()).await;
    let mut cores = BTreeMap::new();
    for _ in 0..thread::available_parallelism().unwrap().get() {
        let channel = Channel::builder(&address)
            .fail_fast()
            .connect()
            .await
            .unwrap();
        let place = place(&channel, "/t.T/Where").await.unwrap();
        let core: usize = place.split_once(' ').unwrap().1.parse().expect("one core");
        assert!(cores.insert(core, channel).is_none());
    }
    serving.abort();
    eventually("the service is gone", || Arc::strong_count(&service) == 1).await;
    for channel in cores.values() {
        assert_fails(place(channel, "/t.T/Where").await, Code::Unavailable, "");
    }
}

#[tokio::test]
async fn an_impossible_number_of_cores_is_named() {
    for (cores, text) in [
        (Cores::count(0), "the number of cores is 0"),
        (Cores::count(usize::MAX), "from 1 to 4096"),
        (
            Cores::count(4096).pinned(),
            "the number of pinned cores is 4096",
        ),
    ] {
        let bound = Server::builder()
            .thread_per_core(cores)
            .bind("mem://cores")
            .await;
        let error = bound.map(drop).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(text), "{error}");
    }
}

async fn a_handler_that_blocks_costs_no_other_connection_its_calls(fabric: Fabric) {
    let own = Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .unwrap();
    let (builder, gate, blocked) = server(Server::builder());
    let (address, ..) = own.spawn(start(builder, fabric.address())).await.unwrap();
    let connect = || {
        let second = Duration::from_secs(1);
        Channel::builder(&address)
            .keepalive(second / 5, 2 * second)
            .connect()
    };
    let (blocker, other) = (connect().await.unwrap(), connect().await.unwrap());
    // On a quiet runtime, the worker that reads the sockets is the one that comes to block.
    sleep(Duration::from_millis(50)).await;
    let call = tokio::spawn(async move { place(&blocker, "/t.T/Block").await });
    eventually("the handler blocks", || blocked.try_lock().is_err()).await;
    for _ in 0..3 {
        place(&other, "/t.T/Where").await.unwrap();
        sleep(Duration::from_secs(1)).await;
    }
    assert_eq!(other.stats().connections_made, 1);
    drop(gate);
    // Its own connection lives too.
    call.await.unwrap().unwrap();
    own.shutdown_background();
}
