//! What a call costs as a user writes it: generated stubs, default settings, the system's
//! allocator, and a spawned task for each caller. Both ends are in this process. Prints JSON.

mod fetch;
mod gpu;
mod neighbours;
mod shapes;
mod stubs;

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use bytes::Bytes;
use clap::Parser;
use core_affinity::{CoreId, get_core_ids, set_for_current};
use futures::{
    FutureExt, StreamExt, TryStreamExt,
    future::{BoxFuture, OptionFuture, try_join_all},
    stream,
};
use rdma_rpc::{
    Address, Channel, Rails, Server, Wait,
    channel::{Endpoints, Hedge},
    memory,
};
use rdma_rpc_benches::{Error, runtime, status_kib};
use tokio::runtime::Handle;

use self::{
    fetch::{Pages, Way},
    shapes::Shape,
    stubs::{Bridged, Extras, Layered, Native, Raw, Sample, Stubs},
};

/// Connections that are being made at one time.
const CONNECTING: usize = 8;

#[derive(Parser)]
struct Load {
    /// Where to listen, such as rdma://192.0.2.1:0
    address: Address,
    /// Calls by each caller. A tenth as many go first, and are not timed
    #[arg(long)]
    calls: u64,
    /// Callers on each connection
    #[arg(long, default_value_t = 1)]
    in_flight: usize,
    /// Channels, each with one connection
    #[arg(long, default_value_t = 1)]
    connections: usize,
    /// The runtime's threads; 1 is the current-thread runtime
    #[arg(long, default_value_t = 1)]
    workers: usize,
    /// Give the server a core, a thread and a runtime of its own
    #[arg(long)]
    apart: bool,
    /// Use tonic's stubs, through the bridge
    #[arg(long)]
    bridge: bool,
    /// Bytes each way, from 64 up
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(64..))]
    size: u32,
    /// Send them as an attachment, of which only the ends are checked
    #[arg(long, conflicts_with = "bridge")]
    attachment: bool,
    /// Put a deadline on every call
    #[arg(long)]
    deadline: bool,
    /// Put two headers of 50 B on every call
    #[arg(long)]
    headers: bool,
    /// Make calls of another shape than the echo
    #[arg(long, conflicts_with_all = ["bridge", "attachment", "deadline", "headers", "layers"])]
    shape: Option<Shape>,
    /// Fetch pages of `--size` from an arena, as an attachment
    #[arg(long, value_name = "WAY", conflicts_with_all = ["bridge", "attachment", "shape", "layers"])]
    fetch: Option<Way>,
    /// The pages that each call fetches
    #[arg(long, default_value_t = 1, requires = "fetch", value_parser = clap::value_parser!(u32).range(1..))]
    pages: u32,
    /// Keep the client's pages on a modelled GPU, which has a dma-buf or a copy engine of this many Gb/s
    #[arg(long, value_name = "dma-buf|RATE", requires = "fetch")]
    client_gpu: Option<gpu::Path>,
    /// The same for the server's
    #[arg(long, value_name = "dma-buf|RATE", requires = "fetch")]
    server_gpu: Option<gpu::Path>,
    /// Listen on every card, and spread transfers over them all
    #[arg(long, conflicts_with_all = ["proxy", "servers"])]
    rails: bool,
    /// Put an interceptor, a timeout and a concurrency limit round both ends
    #[arg(long, conflicts_with_all = ["bridge", "attachment"])]
    layers: bool,
    /// Call through a proxy on the server's runtime
    #[arg(long)]
    proxy: bool,
    /// Use the `raw` client
    #[arg(long, conflicts_with_all = ["bridge", "attachment", "shape", "fetch", "layers"])]
    raw: bool,
    /// Balance over this many servers
    #[arg(long, conflicts_with_all = ["proxy", "attachment", "shape", "fetch"], value_parser = clap::value_parser!(u32).range(1..))]
    servers: Option<u32>,
    /// Give every call another key
    #[arg(long, requires = "servers")]
    key: bool,
    /// Hedge at the 99th percentile
    #[arg(long, requires = "servers", requires = "raw")]
    hedge: bool,
    /// Call from `main` itself, and not from spawned tasks
    #[arg(long)]
    from_main: bool,
    /// Never spin, so that a count of instructions does not depend on how long the connections take to open
    #[arg(long, conflicts_with_all = ["proxy", "servers"])]
    sleep: bool,
    /// Turn resumption on
    #[arg(long)]
    resume: bool,
    /// Use TLS, with the certificates that scripts/lib/make-certificates has put in this folder
    #[cfg(feature = "tls")]
    #[arg(long, value_name = "FOLDER")]
    tls: Option<std::path::PathBuf>,
    /// Report on a TCP echo and a 1 ms timer that share the callers' runtime, and not on the calls
    #[arg(long)]
    neighbours: bool,
    /// Then close the connections, and report the memory that is left after this many seconds
    #[arg(long, value_name = "SECONDS")]
    linger: Option<u64>,
}

impl Load {
    /// Makes `calls` from each caller, and checks every reply.
    fn call<S: Stubs>(
        &self,
        channels: &[Channel],
        pages: Option<&Pages>,
        calls: u64,
    ) -> impl Future<Output = Result<(), Error>> + use<S> {
        let extras = Extras {
            timeout: self.deadline.then_some(Duration::from_secs(10)),
            headers: self.headers,
            key: self.key,
        };
        let caller = |(caller, channel): (usize, &Channel)| {
            if let Some(pages) = pages {
                return self.start(pages.clone().call(channel.clone(), caller, calls));
            }
            let data = Bytes::from(vec![caller as u8; self.size as usize]);
            match self.shape {
                Some(shape) => self.start(shape.call(channel.clone(), data, calls)),
                None if self.attachment => {
                    self.start(stubs::echo_attachments(channel.clone(), data, calls))
                }
                None => self.start(echo(S::client(channel.clone()), data, extras, calls)),
            }
        };
        let each = |channel| std::iter::repeat_n(channel, self.in_flight);
        let callers = try_join_all(channels.iter().flat_map(each).enumerate().map(caller));
        async { callers.await.map(drop) }
    }

    fn start(
        &self,
        caller: impl Future<Output = Result<(), Error>> + Send + 'static,
    ) -> BoxFuture<'static, Result<(), Error>> {
        match self.from_main {
            true => caller.boxed(),
            false => tokio::spawn(caller).map(|outcome| outcome?).boxed(),
        }
    }

    async fn pages(&self, gpu: Option<gpu::Path>) -> Result<Option<Pages>, Error> {
        let (size, count) = (self.size as usize, self.pages as usize);
        let callers = self.in_flight * self.connections;
        let pages = self
            .fetch
            .map(|way| Pages::new(way, size, count, callers, gpu));
        OptionFuture::from(pages).await.transpose()
    }

    async fn run<S: Stubs>(&self, server_runtime: Handle) -> Result<String, Error> {
        let wait = match self.sleep {
            true => Wait::Sleep,
            false => Wait::default(),
        };
        let server = Server::builder().max_connections(usize::MAX).wait(wait);
        let server = match self.pages(self.server_gpu).await? {
            Some(pages) => server.add_service(pages.into_service()),
            None if self.shape.is_some() => server.add_service(shapes::service()),
            None if self.attachment => stubs::add_attachment_mirror(server),
            None => S::add_service(server),
        };
        let pages = self.pages(self.client_gpu).await?;
        #[cfg(feature = "tls")]
        let (server, tls) = match self.tls.as_deref().map(tls_settings).transpose()? {
            Some((own, theirs)) => (server.tls_config(own)?, Some(theirs)),
            None => (server, None),
        };
        let serve = async |server: Server| {
            let own = match self.rails {
                true => "rdma://0.0.0.0:0".parse()?,
                false => self.address.clone(),
            };
            let server = server_runtime.spawn(server.bind(own)).await??;
            let mut address = server.local_address().clone();
            if self.rails {
                address = format!("rdma://{}:{}", self.address.host(), address.port()).parse()?;
            }
            server_runtime.spawn(server.serve());
            Ok::<_, Error>(address)
        };
        let mut address = serve(server).await?;
        if self.proxy {
            let backend = server_runtime.spawn(Channel::connect(address)).await??;
            address = serve(Server::builder().fallback_service(backend)).await?;
        }
        let mut builder = Channel::builder(&address).wait(wait);
        if let Some(count) = self.servers {
            let mut list = vec![address];
            for _ in 1..count {
                list.push(serve(S::add_service(Server::builder())).await?);
            }
            builder = Channel::balance(Endpoints::new(list)?);
        }
        if self.rails {
            builder = builder.rails(Rails::all());
        }
        if self.hedge {
            builder = builder.hedge(Hedge::at_percentile(99.0));
        }
        let builder = match self.resume {
            true => builder.resume(Duration::from_secs(60)),
            false => builder,
        };
        #[cfg(feature = "tls")]
        let builder = tls
            .into_iter()
            .try_fold(builder, |it, tls| it.tls_config(tls))?;
        let first = builder.clone().connect().await?;
        while first.stats().connections.len() < self.servers.unwrap_or(1) as usize {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let (idle_kib, idle_registered) = (status_kib("VmRSS")?, memory::usage().registered_bytes);

        let others = stream::iter(1..self.connections).map(|_| builder.clone().connect());
        let mut channels: Vec<_> = others.buffer_unordered(CONNECTING).try_collect().await?;
        channels.push(first);
        self.call::<S>(&channels, pages.as_ref(), self.calls / 10)
            .await?;
        let began = Instant::now();
        let calling = self.call::<S>(&channels, pages.as_ref(), self.calls);
        if self.neighbours {
            return tokio::select! {
                fields = neighbours::measure() => fields,
                ended = calling => ended.and(Err("the calls ended first: ask for more".into())),
            };
        }
        calling.await?;
        let calls = self.calls * (self.in_flight * self.connections) as u64;
        let rate = calls as f64 / began.elapsed().as_secs_f64();
        let risen_kib = status_kib("VmRSS")?.saturating_sub(idle_kib);
        let stats = channels[0].stats();
        let copied = stats.transport.copied_bytes / stats.calls.max(1);
        let mut fields = format!(
            r#""calls_per_sec":{rate:.0},"risen_kib":{risen_kib},"copied_per_call":{copied}"#
        );

        if let Some(seconds) = self.linger {
            channels.drain(..self.connections - 1);
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            let kept_kib = status_kib("VmRSS")?.saturating_sub(idle_kib);
            let registered = memory::usage().registered_bytes;
            fields += &format!(
                r#","kept_kib":{kept_kib},"registered_before":{idle_registered},"registered_after":{registered}"#
            );
        }
        Ok(fields)
    }
}

async fn echo(
    mut client: impl Stubs,
    data: Bytes,
    extras: Extras,
    calls: u64,
) -> Result<(), Error> {
    for number in 0..calls {
        let sample = Sample {
            number,
            data: data.clone(),
        };
        let reply = client.call(sample, extras).await?;
        if reply.number != number || reply.data != data {
            return Err(Error::from("the reply differs from the request"));
        }
    }
    Ok(())
}

#[cfg(feature = "tls")]
fn tls_settings(
    folder: &std::path::Path,
) -> Result<
    (
        rdma_rpc::tls::ServerTlsConfig,
        rdma_rpc::tls::ClientTlsConfig,
    ),
    Error,
> {
    use rdma_rpc::tls::*;
    let [authority, cert, key] = rdma_rpc_benches::read_certificates(folder)?;
    let server = ServerTlsConfig::new().identity(Identity::from_pem(cert, key));
    Ok((
        server,
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority)),
    ))
}

/// Read before any thread has been kept to one.
static CORES: LazyLock<Vec<CoreId>> = LazyLock::new(|| get_core_ids().unwrap_or_default());

/// Linux may otherwise leave two threads that wake each other on the same core.
fn keep_to_core(index: usize) {
    CORES.get(index).copied().map(set_for_current);
}

fn main() -> Result<(), Error> {
    let load = Load::parse();
    let callers = runtime(load.workers)?;
    let mut server = callers.handle().clone();
    if load.apart || load.neighbours {
        keep_to_core(0);
    }
    if load.apart {
        let own = runtime(1)?;
        server = own.handle().clone();
        std::thread::spawn(move || {
            keep_to_core(1);
            own.block_on(std::future::pending::<()>())
        });
    }
    let fields = match load.bridge {
        true => callers.block_on(load.run::<Bridged>(server)),
        false if load.raw => callers.block_on(load.run::<Raw>(server)),
        false if load.layers => callers.block_on(load.run::<Layered>(server)),
        false => callers.block_on(load.run::<Native>(server)),
    }?;
    println!("{{{fields}}}");
    // Teardown is not measured.
    std::process::exit(0)
}
