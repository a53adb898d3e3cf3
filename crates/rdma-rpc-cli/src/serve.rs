//! `rdma-rpc serve`

use std::{num::NonZero, process::ExitCode, thread::available_parallelism};

use anyhow::{Result, bail};
use clap::{Args, value_parser};
use rdma_rpc::{Address, Server, health::health_reporter, server::Cores};

use crate::{
    check::CheckService,
    echo::{Echo, EchoServer},
    options::Link,
    output,
    signals::Signals,
};

#[derive(Args)]
pub(crate) struct Serve {
    /// Where to listen, such as rdma://0.0.0.0:7471 or grpc://0.0.0.0:50051. Port 0 picks a free one
    #[arg(value_name = "ADDR", required = true)]
    addresses: Vec<Address>,
    /// An address to listen on too if this host can, now or later. Repeatable
    #[arg(long, value_name = "ADDR")]
    optional: Vec<Address>,
    /// Runtime threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Give each thread a runtime of its own, and keep each connection on one of them
    #[arg(long)]
    thread_per_core: bool,
    /// Also keep each of those threads on one core
    #[arg(long, requires = "thread_per_core")]
    pin: bool,
}

impl Serve {
    /// Those of the command's own runtime, which with `--thread-per-core` only accepts.
    pub(crate) fn threads(&self) -> usize {
        if self.thread_per_core {
            1
        } else {
            self.serving_threads()
        }
    }

    fn serving_threads(&self) -> usize {
        let cores = || available_parallelism().map_or(1, NonZero::get);
        self.threads.map_or_else(cores, usize::from)
    }

    pub(crate) async fn run(self, link: &Link) -> Result<ExitCode> {
        let mut signals = Signals::catch()?;
        let (health, health_service) = health_reporter();
        health.set_serving::<EchoServer<Echo>>();
        let mut server = link
            .server()?
            .add_service(EchoServer::new(Echo))
            .add_service(CheckService::server(link.keepalive()))
            .add_service(health_service)
            .add_reflection();
        server = self.optional.iter().fold(server, Server::optional_address);
        if self.thread_per_core {
            let cores = Cores::count(self.serving_threads());
            server = server.thread_per_core(if self.pin { cores.pinned() } else { cores });
        }
        let server = tokio::select! {
            bound = server.bind_all(&self.addresses) => bound?,
            () = signals.next() => bail!("stopped before listening"),
        };
        for address in server.local_addresses() {
            // A server is of use even if nobody reads this.
            let _ = output::line(format_args!("listening on {address}"));
        }
        let handle = server.handle();
        let stop = async {
            signals.next().await;
            output::note("draining; a second signal stops at once");
            handle.shutdown();
            signals.next().await;
        };
        tokio::select! {
            served = server.serve() => served?,
            () = stop => bail!("stopped before the running calls had ended"),
        }
        Ok(ExitCode::SUCCESS)
    }
}
