//! `rdma-rpc ping`

use std::{process::ExitCode, time::Duration};

use anyhow::{Result, bail};
use bytes::Bytes;
use clap::Args;
use rdma_rpc::{Address, Channel, Request, channel::ChannelState};
use tokio::time::{Instant, sleep_until};

use crate::{
    echo::{EchoClient, EchoMessage},
    options::{self, Link},
    output,
    signals::Signals,
};

#[derive(Args)]
pub(crate) struct Ping {
    /// The server, such as rdma://node1:7471
    #[arg(value_name = "ADDR")]
    address: Address,
    /// How many calls to make; 0 goes on until interrupted
    #[arg(short, long, value_name = "N", default_value_t = 4)]
    count: u64,
    /// The time from the start of one call to the start of the next
    #[arg(short, long, value_name = "D", default_value = "1s", value_parser = options::pause)]
    interval: Duration,
    /// The deadline of each call, which includes waiting for a connection
    #[arg(long, value_name = "D", default_value = "3s", value_parser = options::duration)]
    timeout: Duration,
}

#[derive(Default)]
struct Tally {
    ok: u64,
    failed: u64,
}

impl Ping {
    pub(crate) async fn run(self, link: &Link) -> Result<ExitCode> {
        let mut signals = Signals::catch()?;
        let channel = link.channel(&self.address)?.lazy();
        let mut tally = Tally::default();
        tokio::select! {
            biased;
            () = signals.next() => {}
            ended = show_changes(&channel) => ended?,
            ended = self.call(EchoClient::new(channel.clone()), &mut tally) => ended?,
        }
        output::line(format_args!("{} ok, {} failed", tally.ok, tally.failed))?;
        Ok(ExitCode::from(u8::from(tally.failed > 0 || tally.ok == 0)))
    }

    async fn call(&self, client: EchoClient, tally: &mut Tally) -> Result<()> {
        for number in 1u64.. {
            let payload = Bytes::copy_from_slice(&number.to_le_bytes());
            let message = EchoMessage { payload };
            let request = Request::new(message.clone()).with_timeout(self.timeout);
            let start = Instant::now();
            let outcome = match client.echo(request).await {
                Ok(reply) if *reply.get_ref() == message => Ok(start.elapsed()),
                Ok(_) => Err("the reply differs from the request".to_owned()),
                Err(status) => Err(output::verdict(&status)),
            };
            match outcome {
                Ok(time) => {
                    tally.ok += 1;
                    output::line(format_args!("call {number}: reply in {time:.1?}"))?;
                }
                Err(text) => {
                    tally.failed += 1;
                    output::line(format_args!("call {number}: {text}"))?;
                }
            }
            if number == self.count {
                break;
            }
            sleep_until(start + self.interval).await;
        }
        Ok(())
    }
}

/// Prints each new connection or link, and each reason for having none that differs from the last.
async fn show_changes(channel: &Channel) -> Result<()> {
    let (mut shown, mut last_error) = ((0, 0), None);
    // Counting shows even a connection that was replaced between two looks.
    let counts = || {
        let stats = channel.stats();
        (stats.connections_made, stats.transport.resumptions)
    };
    loop {
        let is_news = |state: &ChannelState| match state {
            ChannelState::Ready(_) => counts() != shown,
            _ => complaint(state).is_some_and(|text| Some(text) != last_error),
        };
        match channel.wait_for(is_news).await {
            ChannelState::Ready(peer) => {
                let what = match std::mem::replace(&mut shown, counts()) {
                    (0, _) => "connected to",
                    (_, resumptions) if resumptions < shown.1 => "resumed with",
                    _ => "reconnected to",
                };
                let (address, device) = (peer.address(), peer.device());
                output::line(format_args!("{what} {address} on {device}"))?;
                last_error = None;
            }
            ChannelState::Closed(error) => bail!(error),
            state => {
                last_error = complaint(&state);
                last_error
                    .iter()
                    .try_for_each(|text| output::line(format_args!("{text}")))?;
            }
        }
    }
}

fn complaint(state: &ChannelState) -> Option<String> {
    match state {
        ChannelState::BackingOff(error) => Some(format!("no connection: {error}")),
        ChannelState::Suspended(error) => Some(format!("suspended: {error}")),
        _ => None,
    }
}
