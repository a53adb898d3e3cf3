//! Measures how long a session waits for a reply when its device is removed. Prints JSON.
//!
//! `failover DEVICE LOST OTHER`: LOST is an address on DEVICE, which this removes, so it is for the
//! lab alone. OTHER is on a second device, or is `tcp://` and then serves as the fallback.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use rdma_rpc::{
    Channel, Scheme,
    channel::{ChannelState, Endpoints},
};
use rdma_rpc_benches::{Error, echo, echo_server, runtime};

async fn measure(device: &str, addresses: [&str; 2]) -> Result<Duration, Error> {
    let server = echo_server().bind_all(addresses).await?;
    let addresses = server.local_addresses().to_vec();
    tokio::spawn(server.serve());
    let builder = Channel::builder(&addresses[0]).resume(Duration::from_secs(60));
    let builder = match addresses[1].scheme() {
        Scheme::Tcp => builder.fallback(&addresses[1]),
        _ => builder.resolver(Endpoints::new(&addresses)?),
    };
    let channel = builder.connect().await?;
    let is_on = |index| matches!(channel.state(), ChannelState::Ready(peer) if Some(peer.address()) == addresses.get(index));
    // A busy machine can make the fallback win at first.
    while !is_on(0) {
        echo(&channel, 64, 1, 1).await?;
    }
    echo(&channel, 64, 1, 100).await?;

    // The loss comes after the last reply on the old path, so the longest call is an upper bound.
    let mut removal = Command::new("rdma").args(["link", "del", device]).spawn()?;
    let mut longest = Duration::ZERO;
    while !is_on(1) {
        let began = Instant::now();
        echo(&channel, 64, 1, 1).await?;
        longest = longest.max(began.elapsed());
    }
    tokio::task::spawn_blocking(move || removal.wait()).await??;
    match channel.stats().transport.resumptions {
        0 => Err("the session was not resumed".into()),
        _ => Ok(longest),
    }
}

fn main() -> Result<(), Error> {
    std::env::var("RDMA_TEST_DRIVER").map_err(|_| "only the lab's devices may be removed")?;
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [device, lost, other] = &arguments[..] else {
        return Err("usage: failover DEVICE LOST OTHER".into());
    };
    let longest = runtime(1)?.block_on(measure(device, [lost, other]))?;
    println!(r#"{{"longest_ms":{:.1}}}"#, longest.as_secs_f64() * 1e3);
    Ok(())
}
