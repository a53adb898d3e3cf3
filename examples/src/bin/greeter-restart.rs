//! `greeter-restart ADDRESS` greets across a restart of the server, all in one process.

use std::time::Instant;

use rdma_rpc::{Channel, Server, channel::ChannelState};
use rdma_rpc_examples::{
    Hello, Outcome, address, hello,
    pb::{greeter_client::GreeterClient, greeter_server::GreeterServer},
    run,
};

async fn greet() -> Outcome {
    let server = || Server::builder().add_service(GreeterServer::new(Hello));
    let first = server().bind(address()).await?;
    let address = first.local_address().clone();
    println!("listening on {address}");
    let mut serving = tokio::spawn(first.serve());

    let channel = Channel::connect(&address).await?;
    let client = GreeterClient::new(channel.clone());
    for call in 1..=6 {
        if call == 4 {
            println!("stopping the server dead, and starting another");
            serving.abort();
            let _ = serving.await;
            // Its connections end a moment later, each on its own task.
            channel
                .wait_for(|state| !matches!(state, ChannelState::Ready(_)))
                .await;
            serving = tokio::spawn(server().bind(&address).await?.serve());
        }
        let started = Instant::now();
        let reply = client.say_hello(hello(format!("caller {call}"))).await?;
        let (latency, connection) = (started.elapsed(), channel.stats().connections_made);
        println!(
            "{} in {latency:.1?} on connection {connection}",
            reply.get_ref().message
        );
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    run(greet())
}
