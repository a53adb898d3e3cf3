//! The `rdma-rpc` command.

#![forbid(unsafe_code)]

mod call;
mod check;
mod doctor;
mod echo;
mod health;
mod list;
mod logging;
mod options;
mod output;
mod perf;
mod ping;
mod reflection;
mod serve;
mod signals;
mod target;
mod tls;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{ArgAction, CommandFactory, Parser, Subcommand, error::ErrorKind};
use tokio::runtime::Builder;

/// Serves, measures and calls rdma-rpc services.
///
/// Addresses are rdma://HOST:PORT, ib://[GID]:PORT or tcp://HOST:PORT, and serve also takes
/// grpc://HOST:PORT for ordinary gRPC clients. Durations are written 200ms or 5s, and sizes 64 or 1MiB. Exit status: 0 success, 1 failure, 2 wrong usage.
#[derive(Parser)]
#[command(name = "rdma-rpc", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    link: options::Link,
    /// Log more to stderr: -v for info, -vv for debug. RUST_LOG takes precedence
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = options::COMMON)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Serve echo, health and reflection until SIGINT or SIGTERM, then drain
    Serve(serve::Serve),
    /// Make echo calls on one channel, a line each, showing reconnects
    Ping(ping::Ping),
    /// Measure the rate and latency of echo calls, checking the replies
    Perf(perf::Perf),
    /// List a server's methods, through reflection
    List(list::List),
    /// Call any method with JSON, through reflection, and print each reply as a line of JSON
    Call(call::Call),
    /// Test the path to a host that runs serve, and print a report. Status 1 on any fault
    Check(check::Check),
    /// Ask a server's health service. Status 0 only for SERVING
    Health(health::Health),
    /// Check whether rdma:// can work on this host, with a remedy for each fault
    Doctor,
}

impl Arguments {
    fn validate(&self) -> Result<(), String> {
        let (serves, connects) = match &self.command {
            Command::Serve(_) => (true, false),
            Command::Perf(perf) => (perf.serve, true),
            Command::Doctor => (false, false),
            _ => (false, true),
        };
        self.link.tls.validate(serves, connects)?;
        match (&self.command, self.link.client_option()) {
            (Command::Perf(perf), _) => perf.validate(),
            (Command::Serve(_) | Command::Doctor, Some(option)) => {
                Err(format!("{option} is for commands that connect to a server"))
            }
            _ => Ok(()),
        }
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if let Err(text) = arguments.validate() {
        let mut command = Arguments::command();
        command.error(ErrorKind::ValueValidation, text).exit();
    }
    logging::start(arguments.verbose);
    // A connection may take a descriptor, and the usual soft limit is 1,024.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
    run(arguments).unwrap_or_else(|error| {
        output::failure(&error);
        ExitCode::FAILURE
    })
}

fn run(Arguments { command, link, .. }: Arguments) -> Result<ExitCode> {
    let threads = match &command {
        Command::Serve(serve) => serve.threads(),
        Command::Perf(perf) => perf.threads(),
        _ => 1,
    };
    let runtime = match threads {
        1 => Builder::new_current_thread().enable_all().build(),
        _ => Builder::new_multi_thread()
            .worker_threads(threads)
            .enable_all()
            .build(),
    };
    let runtime = runtime.context("cannot start the runtime")?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Serve(serve) => serve.run(&link).await,
            Command::Ping(ping) => ping.run(&link).await,
            Command::Perf(perf) => perf.run(&link).await,
            Command::List(list) => list.run(&link).await,
            Command::Call(call) => call.run(&link).await,
            Command::Check(check) => check.run(&link).await,
            Command::Health(health) => health.run(&link).await,
            Command::Doctor => doctor::run(&link).await,
        }
    });
    // A name look-up that was given up on must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
