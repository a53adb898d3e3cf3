//! Measures recovery from an outage, and what idle connections cost: `lifecycle ADDRESS`.
//! Prints JSON.

use std::time::{Duration, Instant};

use rdma_rpc::{Address, Channel, memory};
use rdma_rpc_benches::{EchoService, Error, echo, runtime};
use tokio::time::sleep;

const OUTAGE: Duration = Duration::from_millis(100);
const OUTAGES: usize = 21;
const IDLE_PAIRS: usize = 50;
/// Long enough for the receives to have shrunk.
const SETTLING_TIME: Duration = Duration::from_secs(8);
const IDLE_TIME: Duration = Duration::from_secs(10);

/// The times from a server listening again to its first good call, sorted.
async fn recovery(address: &Address) -> Result<Vec<Duration>, Error> {
    let mut server = EchoService::start(address).await?;
    let (address, channel) = (
        server.address.clone(),
        Channel::connect(&server.address).await?,
    );
    echo(&channel, 64, 1, 1).await?;
    let mut times = Vec::new();
    for _ in 0..OUTAGES {
        server.kill().await;
        sleep(OUTAGE).await;
        server = EchoService::start(&address).await?;
        let listening = Instant::now();
        echo(&channel, 64, 1, 1).await?;
        times.push(listening.elapsed());
    }
    server.kill().await;
    times.sort();
    Ok(times)
}

/// The time that all threads of this process have spent on a CPU.
fn cpu_time() -> Result<Duration, Error> {
    let mut nanos = 0;
    for thread in std::fs::read_dir("/proc/self/task")? {
        let figures = std::fs::read_to_string(thread?.path().join("schedstat"))?;
        nanos += figures
            .split(' ')
            .next()
            .unwrap_or_default()
            .parse::<u64>()?;
    }
    Ok(Duration::from_nanos(nanos))
}

/// Registered bytes for each end, and the share of a CPU that all of them take, after traffic.
async fn idling(address: &Address) -> Result<(usize, f64), Error> {
    let server = EchoService::start(address).await?;
    let mut channels = Vec::new();
    for _ in 0..IDLE_PAIRS {
        let channel = Channel::connect(&server.address).await?;
        echo(&channel, 64, 8, 4).await?;
        channels.push(channel);
    }
    sleep(SETTLING_TIME).await;
    let before = cpu_time()?;
    sleep(IDLE_TIME).await;
    let busy = cpu_time()?.saturating_sub(before).as_secs_f64() / IDLE_TIME.as_secs_f64();
    Ok((memory::usage().registered_bytes / (2 * IDLE_PAIRS), busy))
}

fn main() -> Result<(), Error> {
    let address = std::env::args()
        .nth(1)
        .ok_or("usage: lifecycle ADDRESS")?
        .parse()?;
    let (bytes, busy) = runtime(1)?.block_on(idling(&address))?;
    let times = runtime(1)?.block_on(recovery(&address))?;
    let millis = |index: usize| times[index].as_secs_f64() * 1e3;
    println!(
        r#"{{"idle_bytes":{bytes},"idle_cpu_percent":{:.2},"recovery_p50_ms":{:.1},"recovery_max_ms":{:.1}}}"#,
        busy * 100.0,
        millis(OUTAGES / 2),
        millis(OUTAGES - 1),
    );
    Ok(())
}
