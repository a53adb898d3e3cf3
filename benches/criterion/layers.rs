//! Each layer by itself, on the address in `RDMA_RPC_BENCH` (default `mem://bench`).

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use bytes::Bytes;
use criterion::{Criterion, Throughput};
use futures::{SinkExt, StreamExt, TryStreamExt};
use rdma_rpc::{Address, Channel, memory::BufferPool};
use rdma_rpc_benches::{EchoService, Error, echo, runtime};
use rdma_transport::{Config, Connection, Connector, Listener};
use tokio::runtime::Runtime;

/// Times `work` as a task, as users' calls are: `block_on`'s own future is polled less promptly.
fn timed<T: Send + 'static>(
    runtime: &Runtime,
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> (T, Duration) {
    let task = runtime.spawn(async {
        let started = Instant::now();
        (work.await.expect("the benchmark failed"), started.elapsed())
    });
    runtime.block_on(task).expect("the benchmark panicked")
}

/// Benchmarks a step that takes over some state, and hands it back.
fn with_state<S: Send + 'static, F: Future<Output = Result<S, Error>> + Send + 'static>(
    runtime: &Runtime,
    bencher: &mut criterion::Bencher<'_>,
    state: &mut Option<S>,
    repeat: impl Fn(S, u64) -> F,
) {
    bencher.iter_custom(|times| {
        let (back, elapsed) = timed(runtime, repeat(state.take().expect("it came back"), times));
        *state = Some(back);
        elapsed
    });
}

fn pool(criterion: &mut Criterion) {
    let pool = BufferPool::new(4 << 20);
    for size in [4096, 1 << 20] {
        criterion.bench_function(&format!("pool/get and drop {size} B"), |bencher| {
            bencher.iter(|| pool.get(black_box(size)).expect("memory"));
        });
        criterion.bench_function(&format!("pool/writer and drop {size} B"), |bencher| {
            bencher.iter(|| pool.writer(black_box(size)).expect("memory"));
        });
    }
}

async fn echoing_connection(address: &Address) -> Result<Connection, Error> {
    let mut listener = Listener::bind(address, Config::new()).await?;
    let client = Connector::new(Config::new()).connect(listener.local_address());
    let (client, server) =
        tokio::try_join!(client, async { listener.accept().await.accept().await })?;
    let (sink, stream) = server.split();
    tokio::spawn(stream.forward(sink));
    Ok(client)
}

/// With many frames to a SEND on `mem://`, what is left is the cost of framing.
fn transport(
    criterion: &mut Criterion,
    name: &str,
    address: &Address,
    batch: u64,
) -> Result<(), Error> {
    static FRAME: Bytes = Bytes::from_static(&[7; 64]);
    let runtime = runtime(1)?;
    let mut connection = Some(runtime.block_on(echoing_connection(address))?);
    let mut group = criterion.benchmark_group(name);
    group.throughput(Throughput::Elements(batch));
    group.bench_function(format!("{batch} x 64 B"), |bencher| {
        with_state(
            &runtime,
            bencher,
            &mut connection,
            |mut connection, times| async move {
                for _ in 0..times {
                    for _ in 0..batch {
                        connection.feed(FRAME.clone()).await?;
                    }
                    for _ in 0..batch {
                        connection
                            .try_next()
                            .await?
                            .filter(|frame| *frame == FRAME)
                            .ok_or("a wrong frame")?;
                    }
                }
                Ok(connection)
            },
        );
    });
    Ok(())
}

#[cfg(all(target_os = "linux", any(feature = "verbs", feature = "dlopen")))]
fn raw_verbs(criterion: &mut Criterion, address: &Address) -> Result<(), Error> {
    use rdma_rpc_benches::raw_verbs::PingPong;
    let runtime = runtime(1)?;
    let start = PingPong::start(address.host().parse()?, rdma_rpc::Wait::default());
    let mut pair = Some(runtime.block_on(start)?);
    criterion.bench_function("raw verbs/ping-pong 64 B", |bencher| {
        with_state(&runtime, bencher, &mut pair, |mut pair, times| async move {
            for _ in 0..times {
                pair.round_trip().await?;
            }
            Ok(pair)
        });
    });
    Ok(())
}

fn unary(criterion: &mut Criterion, address: &Address) -> Result<(), Error> {
    let runtime = runtime(1)?;
    let server = runtime.block_on(EchoService::start(address))?;
    let channel = runtime.block_on(Channel::connect(&server.address))?;
    let mut group = criterion.benchmark_group("unary echo");
    for (in_flight, size) in [(1, 64), (64, 64), (1, 1 << 20)] {
        group.throughput(Throughput::Elements(in_flight as u64));
        group.bench_function(format!("{in_flight} x {size} B"), |bencher| {
            bencher.iter_custom(|each| {
                let channel = channel.clone();
                timed(&runtime, async move {
                    echo(&channel, size, in_flight, each).await
                })
                .1
            });
        });
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    let address: Address = std::env::var("RDMA_RPC_BENCH")
        .as_deref()
        .unwrap_or("mem://bench")
        .parse()?;
    let criterion = &mut Criterion::default().configure_from_args();
    pool(criterion);
    transport(criterion, "framing", &"mem://framing".parse()?, 100)?;
    match address.scheme() {
        #[cfg(all(target_os = "linux", any(feature = "verbs", feature = "dlopen")))]
        rdma_rpc::Scheme::Rdma => raw_verbs(criterion, &address)?,
        _ => eprintln!("raw verbs: left out, since it needs RDMA_RPC_BENCH=rdma://IP:0"),
    }
    transport(criterion, "transport echo", &address, 1)?;
    unary(criterion, &address)?;
    criterion.final_summary();
    Ok(())
}
