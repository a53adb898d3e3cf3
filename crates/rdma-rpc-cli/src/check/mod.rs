//! `rdma-rpc check`: tests the path to a host that runs `serve`.

mod calls;
mod connections;
mod host;
mod pb;
mod rails;
mod report;
mod service;

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use clap::Args;
use rdma_rpc::{
    Address, Channel, Peer, Request,
    channel::{ChannelBuilder, ChannelState},
};
use serde_json::json;

pub(crate) use self::service::CheckService;
use self::{
    calls::STEP_LIMIT,
    pb::{DescribeRequest, Host, check_client::CheckClient},
    report::{Outcome, Report},
};
use crate::{options::Link, perf};

/// The longest that is worth waiting for a server to give up a silent client.
const MAX_KEEPALIVE: Duration = Duration::from_secs(40);

#[derive(Args)]
pub(crate) struct Check {
    /// A host that runs `rdma-rpc serve`, such as rdma://node1:7471
    #[arg(value_name = "ADDR")]
    address: Address,
    /// Print the report as one line of JSON
    #[arg(long)]
    json: bool,
}

impl Check {
    pub(crate) async fn run(self, link: &Link) -> Result<ExitCode> {
        let mut run = Run {
            builder: link.channel(&self.address)?,
            report: Report::start(&self.address.to_string(), self.json)?,
            stopped_by: None,
        };
        run.every_case(link.keepalive(), link.rails.is_some())
            .await?;
        Ok(ExitCode::from(u8::from(!run.report.finish()?)))
    }
}

struct Run {
    builder: ChannelBuilder,
    report: Report,
    /// A fault after which every case would only wait for its time limit.
    stopped_by: Option<&'static str>,
}

impl Run {
    async fn every_case(&mut self, keepalive: Duration, has_rails: bool) -> Result<()> {
        let builder = &self.builder.clone();
        let started = Instant::now();
        let met = meet(builder).await;
        let took = started.elapsed();
        let (peer, server) = match &met {
            Ok((peer, server)) => (Some(peer), Some(server)),
            Err(_) => (None, None),
        };
        let client = host::describe(peer, keepalive);
        self.report.host("client", &client)?;
        if let Some(server) = server {
            self.report.host("server", server)?;
        }
        let outcome = match &met {
            Ok((peer, _)) => {
                Outcome::Passed(format!("{} through {}", peer.address(), peer.device()))
            }
            Err(error) => Outcome::Fault(format!("{error:#}")),
        };
        if !self.report.result("connect", outcome, took)? {
            self.stopped_by = Some("there is no connection");
        }
        let mtus = mtus(&client, server);
        if !self
            .case("packet sizes", connections::packet_sizes(builder, &mtus))
            .await?
        {
            self.stopped_by.get_or_insert("packets do not get through");
        }

        let gives_up_after =
            server.map_or(keepalive, |it| Duration::from_millis(it.keepalive_millis));
        let silence = (self.stopped_by.is_none() && gives_up_after <= MAX_KEEPALIVE).then(|| {
            let silence = gives_up_after + gives_up_after / 4 + Duration::from_secs(1);
            (
                silence,
                connections::start_silence(builder.clone(), silence),
            )
        });

        self.on_a_channel("unary", calls::unary).await?;
        self.on_a_channel("client stream", calls::client_stream)
            .await?;
        self.on_a_channel("server stream", calls::server_stream)
            .await?;
        self.on_a_channel("both streams", calls::both_streams)
            .await?;
        let in_place = peer.is_some_and(|it| host::is_rdma(it) && !it.is_encrypted());
        self.on_a_channel("attachments", async |it| attachments(it, in_place).await)
            .await?;
        if has_rails {
            let mut rails = Vec::new();
            self.on_a_channel("rails", async |it| rails::try_each(it, &mut rails).await)
                .await?;
            self.report.rails(&rails)?;
        }
        self.on_a_channel("cancels", calls::cancels).await?;
        self.case("connections", connections::many(builder)).await?;
        let mut figures = json!(null);
        self.on_a_channel("speed", async |it| speed(it, &mut figures).await)
            .await?;
        self.report.speed(figures);

        let reconnect = async {
            let Some((silence, outcome)) = silence else {
                bail!(Skip(format!(
                    "the server waits {gives_up_after:?} for a silent client"
                )));
            };
            ensure!(
                outcome.await?,
                "the server kept a client that was silent for {silence:?}"
            );
            Ok(format!(
                "after {silence:.0?} of silence, which the server noticed"
            ))
        };
        self.case("reconnect", reconnect).await.map(drop)
    }

    /// Runs and reports a case. Returns whether it showed no fault.
    async fn case(
        &mut self,
        name: &str,
        case: impl Future<Output = Result<String>>,
    ) -> Result<bool> {
        let started = Instant::now();
        let outcome = match self.stopped_by {
            Some(reason) => Outcome::Skipped(reason.into()),
            None => match case.await {
                Ok(detail) => Outcome::Passed(detail),
                Err(error) if error.is::<Skip>() => Outcome::Skipped(error.to_string()),
                Err(error) => Outcome::Fault(format!("{error:#}")),
            },
        };
        self.report.result(name, outcome, started.elapsed())
    }

    /// Gives a case a new connection, which has to last through it.
    async fn on_a_channel(
        &mut self,
        name: &str,
        case: impl AsyncFnOnce(&Channel) -> Result<String>,
    ) -> Result<()> {
        let (builder, mut reached) = (self.builder.clone(), true);
        let case = async {
            let channel = builder.connect().await.inspect_err(|_| reached = false)?;
            let detail = case(&channel).await?;
            connections::never_broke(&channel)?;
            Ok(detail)
        };
        self.case(name, case).await?;
        if !reached {
            self.stopped_by = Some("there is no connection");
        }
        Ok(())
    }
}

/// Why a case could not be run, which is no fault.
#[derive(Debug)]
struct Skip(String);

impl std::fmt::Display for Skip {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// Connects, makes a small call, and has the server describe itself.
async fn meet(builder: &ChannelBuilder) -> Result<(Peer, Host)> {
    let channel = builder.clone().connect().await?;
    let first = tokio::time::timeout(STEP_LIMIT, calls::echo(&channel, 1)).await;
    let first = first
        .ok()
        .with_context(|| format!("no answer within {STEP_LIMIT:?}"));
    first
        .flatten()
        .context("the first call failed; is this `rdma-rpc serve`?")?;
    let request = Request::new(DescribeRequest {}).with_timeout(STEP_LIMIT);
    let server = CheckClient::new(channel.clone()).describe(request).await;
    let server = server
        .context("the server did not describe itself; is this `rdma-rpc serve`?")?
        .into_inner();
    match channel.state() {
        ChannelState::Ready(peer) => Ok((peer, server)),
        _ => bail!("the connection ended at once"),
    }
}

/// The RDMA MTUs, as a clause. Each is the largest power of two that fits its interface's.
fn mtus(client: &Host, server: Option<&Host>) -> String {
    let mtu = |host: &Host| host.device.as_ref().map(|device| device.mtu);
    match (mtu(client), server.and_then(mtu)) {
        (Some(here), Some(there)) if here == there => {
            format!(": both ends use {here} B, so look at the switches")
        }
        (Some(here), Some(there)) => format!(": this host uses {here} B, and the server {there} B"),
        (Some(here), None) => format!(": this host uses {here} B"),
        (None, _) => String::new(),
    }
}

async fn attachments(channel: &Channel, in_place: bool) -> Result<String> {
    let detail = calls::attachments(channel).await?;
    Ok(match channel.stats().transport.direct_bytes {
        _ if !in_place => detail,
        0 => format!("{detail}; all were copied, so check both ends' locked-memory limits"),
        bytes => format!("{detail}; {} moved with no copy", ByteSize(bytes)),
    })
}

async fn speed(channel: &Channel, figures: &mut serde_json::Value) -> Result<String> {
    const BLOCK: usize = 1 << 20;
    let (_, round_trip) = perf::sample(channel, 1, 64, false).await?;
    let (calls, _) = perf::sample(channel, 64, 64, false).await?;
    let (blocks, _) = perf::sample(channel, 2, BLOCK, true).await?;
    let bytes = (blocks * 2.0 * BLOCK as f64) as u64;
    *figures = json!({
        "round_trip_us": round_trip.as_nanos() as f64 / 1e3,
        "calls_per_sec": calls.round(),
        "bytes_per_sec": bytes,
    });
    Ok(format!(
        "64 B round trip {round_trip:.1?}; {calls:.0} calls/s with 64 in flight; attachments {}/s",
        ByteSize(bytes)
    ))
}
