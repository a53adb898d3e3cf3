//! `greeter-client ADDRESS [CALLS]` greets five times a second.
//!
//! Kill the server and start it again: the channel reconnects, with no code here for that.

use std::time::{Duration, Instant};

use rdma_rpc::{Channel, Request, channel::ChannelState};
use rdma_rpc_examples::{Outcome, address, hello, pb::greeter_client::GreeterClient, run};

async fn greet() -> Outcome {
    let calls = std::env::args().nth(2).unwrap_or("1".into());
    let calls: u32 = calls
        .parse()
        .map_err(|_| format!("{calls:?} is not a number of calls"))?;

    let channel = Channel::connect(address()).await?;
    if let ChannelState::Ready(peer) = channel.state() {
        println!("connected to {} through {}", peer.address(), peer.device());
    }
    let client = GreeterClient::new(channel.clone());
    for call in 1..=calls {
        let request = Request::new(hello(format!("caller {call}")));
        let started = Instant::now();
        let reply = client
            .say_hello(request.with_timeout(Duration::from_secs(30)))
            .await?;
        let (latency, connection) = (started.elapsed(), channel.stats().connections_made);
        println!(
            "{} in {latency:.1?} on connection {connection}",
            reply.get_ref().message
        );
        if call < calls {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    run(greet())
}
