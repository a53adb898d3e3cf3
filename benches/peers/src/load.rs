//! The closed-loop load that every peer gets, and its figures.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use bytes::Bytes;
use clap::value_parser;
use hdrhistogram::Histogram;
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use crate::Result;

/// How long after the end of a phase its last calls may still answer.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// A client of one framework. Each call in flight has its own clone.
pub trait Client: Clone + Send + 'static {
    fn echo(&mut self, payload: Bytes) -> impl Future<Output = Result<Bytes>> + Send;
}

#[derive(clap::Args)]
#[command(next_help_heading = "Load")]
pub struct Load {
    /// An address of this machine; for RDMA, one on the device
    #[arg(long, global = true, value_name = "IP", default_value = "127.0.0.1")]
    host: IpAddr,
    /// Payload of each request and reply, up to 32 MiB
    #[arg(long, global = true, value_name = "BYTES", default_value_t = 64)]
    #[arg(value_parser = value_parser!(u32).range(..=32 << 20))]
    size: u32,
    /// Concurrent calls, all on one connection
    #[arg(long, global = true, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    in_flight: u16,
    /// Runtime threads; 1 is the current-thread runtime
    #[arg(long, global = true, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..=1024))]
    threads: u16,
    /// Time to measure for
    #[arg(long, global = true, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    duration: Duration,
    /// Time under the same load before measuring
    #[arg(long, global = true, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    warm_up: Duration,
}

fn seconds(text: &str) -> std::result::Result<Duration, &'static str> {
    match text.parse() {
        Ok(seconds @ 0.001..=86_400.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected a number of seconds from 0.001 to 86400"),
    }
}

impl Load {
    pub fn listen_address(&self) -> SocketAddr {
        SocketAddr::new(self.host, 0)
    }

    pub fn runtime(&self) -> std::io::Result<Runtime> {
        match self.threads {
            1 => Builder::new_current_thread().enable_all().build(),
            threads => Builder::new_multi_thread()
                .worker_threads(threads.into())
                .enable_all()
                .build(),
        }
    }

    pub async fn measure(&self, mut client: impl Client) -> Result<Report> {
        // Some peers connect on first use, which should not eat the warm-up.
        timeout(TIMEOUT, client.echo(self.payload(0)))
            .await
            .map_err(|_| "the first call was never answered")??;
        let warm_up = self.phase(&client, self.warm_up).await?;
        let mut report = self.phase(&client, self.duration).await?;
        report.errors += warm_up.errors;
        Ok(report)
    }

    /// Differs between callers, so that a reply given to the wrong one is noticed.
    fn payload(&self, caller: u16) -> Bytes {
        let tag = caller.to_le_bytes();
        (0..self.size as usize)
            .map(|at| tag[at % 2] ^ (at % 251) as u8)
            .collect()
    }

    async fn phase(&self, client: &impl Client, length: Duration) -> Result<Report> {
        let payloads: Vec<_> = (0..self.in_flight).map(|n| self.payload(n)).collect();
        let start = Instant::now();
        let end = start + length;
        let callers: Vec<_> = payloads
            .into_iter()
            .map(|payload| tokio::spawn(call_until(end, client.clone(), payload)))
            .collect();

        let mut total = Report::new();
        for caller in callers {
            let part = tokio::time::timeout_at((end + TIMEOUT).into(), caller)
                .await
                .map_err(|_| "a call was never answered")??;
            total.nanos.add(part.nanos)?;
            total.errors += part.errors;
            total.elapsed = total.elapsed.max(length + part.elapsed);
        }
        Ok(total)
    }
}

/// The report's `elapsed` is the time by which the last call overran `end`.
async fn call_until(end: Instant, mut client: impl Client, payload: Bytes) -> Report {
    let mut report = Report::new();
    let mut sent = Instant::now();
    while sent < end {
        let outcome = match client.echo(payload.clone()).await {
            Ok(reply) if reply == payload => Ok(()),
            Ok(_) => Err("the reply differs from the request".into()),
            Err(error) => Err(error),
        };
        let answered = Instant::now();
        if let Err(error) = outcome {
            // The run is void now, and a dead connection would fail in a tight loop.
            eprintln!("peers: {error}");
            report.errors = 1;
            break;
        }
        report.nanos += (answered - sent).as_nanos() as u64;
        sent = answered;
    }
    report.elapsed = sent.saturating_duration_since(end);
    report
}

pub struct Report {
    nanos: Histogram<u64>,
    errors: u64,
    elapsed: Duration,
}

impl Report {
    fn new() -> Self {
        Self {
            nanos: Histogram::new(3).expect("three digits are within the allowed range"),
            errors: 0,
            elapsed: Duration::ZERO,
        }
    }

    pub fn is_clean(&self) -> bool {
        self.errors == 0 && !self.nanos.is_empty()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let calls = self.nanos.len();
        let micros = |quantile| self.nanos.value_at_quantile(quantile) as f64 / 1e3;
        write!(
            f,
            r#"{{"calls":{calls},"errors":{},"calls_per_sec":{:.1},"p50_us":{:.1},"p99_us":{:.1}}}"#,
            self.errors,
            calls as f64 / self.elapsed.as_secs_f64(),
            micros(0.5),
            micros(0.99),
        )
    }
}
