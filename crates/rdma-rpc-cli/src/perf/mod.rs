//! `rdma-rpc perf`: a closed loop of echo calls.

mod caller;
mod phase;
mod report;
mod stamps;

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use futures::{StreamExt, TryStreamExt, stream};
use rdma_rpc::{Address, Channel, channel::ChannelState, memory, server::ServerHandle};

use self::{
    caller::Caller,
    phase::Phase,
    report::{Counters, Report},
};
use crate::{
    echo::{Echo, EchoClient, EchoServer},
    options::{self, Link, MAX_PAYLOAD},
    output,
};

/// The most that the payloads of all calls in flight may add up to.
const MAX_BYTES_IN_FLIGHT: u64 = 1 << 30;
/// Few enough for any listen backlog.
const CONNECTING_AT_ONCE: usize = 16;

#[derive(Args)]
pub(crate) struct Perf {
    /// The server, such as rdma://node1:7471; with --serve, the address to listen on
    #[arg(value_name = "ADDR")]
    address: Address,
    /// The payload of each request and reply
    #[arg(long, value_name = "S", default_value = "64", value_parser = options::size)]
    size: usize,
    /// Concurrent calls in all; each connection gets at least one
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    in_flight: u16,
    /// Separate channels to spread the calls over
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    connections: u16,
    /// Measure this many calls
    #[arg(long, value_name = "N", conflicts_with = "duration")]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    calls: Option<u64>,
    /// Measure for this long
    #[arg(long, value_name = "D", default_value = "5s", value_parser = options::duration)]
    duration: Duration,
    /// Time under the same load before measuring; with --calls, at most a tenth as many calls
    #[arg(long, value_name = "D", default_value = "1s", value_parser = options::pause)]
    warm_up: Duration,
    /// Runtime threads; 1 is the current-thread runtime
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..=1024))]
    threads: u16,
    /// Send the payload as an attachment, from pool buffers
    ///
    /// Every byte of a reply is checked in the warm-up, and afterwards a stamp in each 4 KiB and
    /// at the end. Stamps differ for each call and position.
    #[arg(long)]
    attachment: bool,
    /// Make each attachment a list of this many scattered pages of --size bytes
    #[arg(long, value_name = "N", requires = "attachment")]
    #[arg(value_parser = value_parser!(u32).range(1..=1 << 20))]
    pages: Option<u32>,
    /// Run the server in this process, on the same threads. Port 0 picks a free one
    #[arg(long)]
    pub(crate) serve: bool,
    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,
}

impl Perf {
    pub(crate) fn threads(&self) -> usize {
        self.threads.into()
    }

    fn callers(&self) -> usize {
        self.in_flight.max(self.connections).into()
    }

    /// The bytes of each request and reply.
    fn payload(&self) -> u64 {
        (self.size as u64).saturating_mul(self.pages.unwrap_or(1).into())
    }

    /// Checks what no single option can.
    pub(crate) fn validate(&self) -> Result<(), String> {
        let (size, callers) = (self.payload(), self.callers());
        if size == 0 && self.pages.is_some() {
            return Err("--pages needs a --size above 0".into());
        }
        if size > MAX_PAYLOAD as u64 && !self.attachment {
            return Err("a --size above 32MiB needs --attachment".into());
        }
        if size.saturating_mul(callers as u64) > MAX_BYTES_IN_FLIGHT {
            return Err(format!(
                "{callers} calls of {size} B are over 1GiB in flight: lower --size, --pages or --in-flight"
            ));
        }
        Ok(())
    }

    pub(crate) async fn run(self, link: &Link) -> Result<ExitCode> {
        let (address, server) = match self.serve {
            true => self.start_server(link).await?,
            false => (self.address.clone(), None),
        };
        let channels = self.connect(link, &address).await?;
        let device = match channels[0].state() {
            ChannelState::Ready(peer) => Some(peer.device().to_owned()),
            _ => None,
        };
        let clients =
            (channels.iter().cycle().take(self.callers())).map(|it| EchoClient::new(it.clone()));
        let mut callers = match self.pages {
            Some(count) => Caller::with_pages(clients.collect(), self.size, count as usize).await?,
            None => clients
                .map(|it| Caller::new(it, self.size, self.attachment))
                .collect::<Result<_>>()?,
        };
        let counters = || {
            let client = Counters::sum(channels.iter().map(Channel::stats));
            let server = server.as_ref().map(|it| Counters::sum([it.stats()]));
            (client, server)
        };

        let warm_up = Phase::warm_up(self.warm_up, self.calls.map(|calls| calls / 10));
        let warm_up = warm_up.run(&mut callers).await?;
        let before = counters();
        let mut outcome = match warm_up.errors {
            0 => {
                let phase = Phase::measure(self.duration, self.calls);
                phase.run(&mut callers).await?
            }
            _ => warm_up.without_calls(),
        };
        let after = counters();

        let first_error = outcome.first_error.take();
        let report = Report {
            options: &self,
            address,
            device,
            outcome,
            client: after.0.since(&before.0),
            server: (after.1.zip(before.1)).map(|(after, before)| after.since(&before)),
            registered_bytes: memory::usage().registered_bytes,
        };
        match self.json {
            true => output::line(report.json())?,
            false => output::line(&report)?,
        }
        match first_error {
            Some(error) => Err(error.context("a call failed, so the figures are void")),
            None => Ok(ExitCode::SUCCESS),
        }
    }

    async fn start_server(&self, link: &Link) -> Result<(Address, Option<ServerHandle>)> {
        // Admission must not refuse the load that was asked for.
        let server = link
            .server()?
            .max_connections(self.connections.into())
            .max_total_calls(16_384.max(2 * self.callers()))
            .memory_budget(usize::try_from(8 * MAX_BYTES_IN_FLIGHT).unwrap_or(usize::MAX))
            .add_service(EchoServer::new(Echo))
            .bind(&self.address)
            .await?;
        let started = (server.local_address().clone(), Some(server.handle()));
        tokio::spawn(server.serve());
        Ok(started)
    }

    async fn connect(&self, link: &Link, address: &Address) -> Result<Vec<Channel>> {
        let connect = async |number| match (link.connect(address).await, number) {
            (outcome, 1) => outcome,
            (outcome, _) => outcome.with_context(|| format!("connection {number} failed")),
        };
        stream::iter(1..=self.connections)
            .map(connect)
            .buffered(CONNECTING_AT_ONCE)
            .try_collect()
            .await
    }
}

/// A second of load on one channel: its calls a second, and its median round trip.
pub(crate) async fn sample(
    channel: &Channel,
    in_flight: usize,
    size: usize,
    attached: bool,
) -> Result<(f64, Duration)> {
    let caller = |_| Caller::new(EchoClient::new(channel.clone()), size, attached);
    let mut callers = (0..in_flight).map(caller).collect::<Result<Vec<_>>>()?;
    let mut run = async |phase: Phase| {
        let mut outcome = phase.run(&mut callers).await?;
        outcome.first_error.take().map_or(Ok(outcome), Err)
    };
    run(Phase::warm_up(Duration::from_millis(200), None)).await?;
    let outcome = run(Phase::measure(Duration::from_secs(1), None)).await?;
    let median = Duration::from_nanos(outcome.nanos.value_at_quantile(0.5));
    Ok((
        outcome.nanos.len() as f64 / outcome.elapsed.as_secs_f64(),
        median,
    ))
}
