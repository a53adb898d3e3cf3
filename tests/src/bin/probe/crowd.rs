//! `probe crowd`: many channels, each with a connection of its own.

use std::time::Duration;

use futures::future::try_join_all;
use rdma_rpc::{Channel, channel::ChannelState};
use rdma_rpc_tests::Client;

use crate::{
    Options, Outcome,
    calls::{Call, Shape},
    options::commands,
    report,
};

pub(crate) async fn run(mut options: Options) -> Outcome {
    let builder = Channel::builder(options.address()?);
    let count: usize = options.required("--channels")?;
    options.finish()?;

    let channels: Vec<_> = (0..count).map(|_| builder.clone().lazy()).collect();
    let (mut commands, mut schedule, mut ok) = (commands(), report::schedule(), 0);
    loop {
        tokio::select! {
            command = commands.recv() => match command {
                Some(_) => ok += call_on_each(&channels, ok).await?,
                None => return Ok(()),
            },
            _ = schedule.tick() => {
                let is_ready = |each: &&Channel| matches!(each.state(), ChannelState::Ready(_));
                report::print([("ok", ok), ("ready", channels.iter().filter(is_ready).count())]);
            }
        }
    }
}

async fn call_on_each(channels: &[Channel], last_id: usize) -> Outcome<usize> {
    let calls = channels.iter().zip(last_id + 1..).map(async |(each, id)| {
        let call = Call {
            // The last channel waits for all the others to connect.
            timeout: Duration::from_secs(900),
            ..Call::patient(Shape::Unary, id as u64, id % 1000)
        };
        call.make(&Client::new(each.clone())).await
    });
    Ok(try_join_all(calls).await?.len())
}
