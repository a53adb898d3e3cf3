//! Serving calls.

mod cores;
mod handle;
#[cfg(feature = "grpc")]
mod health_port;
mod listen;
mod listener;
mod native;
mod routes;
mod screening;
pub(crate) mod states;

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
pub use cores::Cores;
pub use handle::ServerHandle;
pub use listen::Listening;
pub use routes::{NamedService, Routes};
pub use states::{ListenerState, ListenerStatus};
use tower::{
    Layer,
    layer::util::{Identity, Stack},
};

use self::{listen::Acceptor, listener::Port, states::ListenerStates};
use crate::{
    Address, Error, Peer, RpcService, ToAddress,
    settings::{Settings, check_range, common_setters},
};

/// Builds a server: its settings, its layers and its services.
///
/// ```no_run
/// # use {rdma_rpc::{Server, server::NamedService, RpcService}, std::time::Duration};
/// # async fn run(greeter: impl RpcService + NamedService + Clone) -> Result<(), rdma_rpc::Error> {
/// Server::builder()
///     .layer(tower::timeout::TimeoutLayer::new(Duration::from_secs(1)))
///     .add_service(greeter)
///     .serve("rdma://0.0.0.0:7471")
///     .await
/// # }
/// ```
///
/// A handler runs on its connection's task until it first waits, and then in a task of its own. With several
/// workers, a slow method has its own from the start. A handler is dropped when its call is cancelled, passes
/// its deadline or loses its connection for good.
#[derive(Debug)]
#[must_use = "a server does nothing until it serves"]
pub struct Server<L = Identity> {
    layer: L,
    routes: Routes,
    reflection: bool,
    descriptors: Vec<Bytes>,
    #[cfg(feature = "grpc")]
    health_address: Option<Result<Address, Error>>,
    optional_addresses: Vec<Result<Address, Error>>,
    health_follows_listeners: bool,
    cores: Option<Cores>,
    settings: Settings,
    policy: Policy,
}

type Filter = dyn Fn(&Peer) -> bool + Send + Sync;

/// Who and how much a server admits.
#[derive(Clone)]
struct Policy {
    max_connections: usize,
    max_total_calls: usize,
    memory_budget: usize,
    max_resume_time: Duration,
    max_suspended_sessions: usize,
    max_suspended_bytes: usize,
    shutdown_grace: Duration,
    filter: Option<Arc<Filter>>,
}

impl Server {
    /// A server with default settings, and no service yet.
    pub fn builder() -> Self {
        Self {
            layer: Identity::new(),
            routes: Routes::default(),
            reflection: false,
            descriptors: Vec::new(),
            #[cfg(feature = "grpc")]
            health_address: None,
            optional_addresses: Vec::new(),
            health_follows_listeners: true,
            cores: None,
            settings: Settings::default(),
            policy: Policy {
                max_connections: 4096,
                max_total_calls: 16_384,
                memory_budget: 2 << 30,
                max_resume_time: Duration::from_secs(60),
                max_suspended_sessions: 4096,
                max_suspended_bytes: 1 << 30,
                shutdown_grace: Duration::from_secs(30),
                filter: None,
            },
        }
    }
}

impl<L> Server<L> {
    common_setters!();

    /// Wraps all services in a tower layer. The layer added first sees a call first.
    ///
    /// Each connection gets a clone of the layered service, and while that is not ready its
    /// calls wait. On `grpc://` each call gets one.
    /// Put `Buffer` in front of a layer that is not `Clone`, such as `RateLimit`.
    pub fn layer<N>(self, layer: N) -> Server<Stack<N, L>> {
        Server {
            layer: Stack::new(layer, self.layer),
            routes: self.routes,
            reflection: self.reflection,
            descriptors: self.descriptors,
            #[cfg(feature = "grpc")]
            health_address: self.health_address,
            optional_addresses: self.optional_addresses,
            health_follows_listeners: self.health_follows_listeners,
            cores: self.cores,
            settings: self.settings,
            policy: self.policy,
        }
    }

    /// Adds a generated server.
    pub fn add_service<S: RpcService + NamedService + Clone>(mut self, service: S) -> Self {
        self.routes
            .add(Some(S::NAME), S::FILE_DESCRIPTOR_SET, service);
        self
    }

    /// Adds any tower service, for the calls to `/name/...`.
    pub fn add_named_service(mut self, name: &str, service: impl RpcService + Clone) -> Self {
        self.routes.add(Some(name), &[], service);
        self
    }

    /// Adds gRPC's [reflection](crate::reflection) service, which describes the services of
    /// this server, whether added before or after. Its calls pass the layers like any others.
    ///
    /// One that `rdma-rpc-build` did not generate is listed only if it has [descriptors](Self::add_descriptors).
    pub fn add_reflection(mut self) -> Self {
        self.reflection = true;
        self
    }

    /// Gives reflection an encoded `FileDescriptorSet`, with its imports, for services that bring none: those
    /// behind the tonic bridge, raw ones, and those of the fallback service.
    pub fn add_descriptors(mut self, set: impl Into<Bytes>) -> Self {
        self.descriptors.push(set.into());
        self
    }

    /// Also serves the [health](crate::health) service, and nothing else, on a `grpc://` address with no TLS. That
    /// is for Kubernetes' probe, which cannot use any.
    ///
    /// Its calls pass no layer. It has small limits of its own, so it answers when the server is full, and cannot
    /// fill it. [`accept_filter`](Self::accept_filter) applies.
    #[cfg(feature = "grpc")]
    pub fn health_in_the_clear(mut self, address: impl ToAddress) -> Self {
        self.health_address = Some(address.to_address());
        self
    }

    /// Also listens on `address` if this host can, so that one program starts with a card and without. Until it
    /// can, the server tries again every 2 s. A port that is taken is still an error.
    ///
    /// While such an address is down, the [health](crate::health) service goes on saying that the server is serving.
    pub fn optional_address(mut self, address: impl ToAddress) -> Self {
        self.optional_addresses.push(address.to_address());
        self
    }

    /// Has the [health](crate::health) service say only what its reporter was told, even while an address is down.
    pub fn health_ignores_listeners(mut self) -> Self {
        self.health_follows_listeners = false;
        self
    }

    /// Adds a service for every call that no other service is named for.
    pub fn fallback_service(mut self, service: impl RpcService + Clone) -> Self {
        self.routes.add(None, &[], service);
        self
    }

    /// Serves on threads of its own, each with a current-thread runtime, and gives each new
    /// connection to the thread that has the fewest. A call then never moves between cores, which
    /// is the cheapest way to use many of them.
    ///
    /// One connection uses only one core, and a handler that blocks holds up every connection of
    /// its thread. Tasks that handlers spawn run on the same thread, and end with the server.
    ///
    /// ```
    /// use rdma_rpc::{Server, server::Cores};
    ///
    /// let server = Server::builder().thread_per_core(Cores::all().pinned());
    /// ```
    pub fn thread_per_core(mut self, cores: Cores) -> Self {
        self.cores = Some(cores);
        self
    }

    /// The most calls on one connection, default 1,024. Further ones wait in the client, until
    /// their deadline or else for as long as others keep ending.
    pub fn max_calls(mut self, calls: usize) -> Self {
        self.settings.options.limits.max_calls = calls;
        self
    }

    /// The most calls on all connections together, default 16,384. Further ones are refused
    /// with `ResourceExhausted`. One connection can have four fifths of what the others leave.
    pub fn max_total_calls(mut self, calls: usize) -> Self {
        self.policy.max_total_calls = calls;
        self
    }

    /// The memory for large messages and attachments, in each direction. Default 2 GiB. A connection
    /// can have two fifths of what the others leave, and an arena's memory does not count.
    ///
    /// Calls wait for room while anything moves, and fail with `ResourceExhausted` after 30 s in which
    /// nothing does. If running handlers overshoot, replies that have lain unread for 2 s are dropped,
    /// and their calls fail in the same way.
    pub fn memory_budget(mut self, bytes: usize) -> Self {
        self.policy.memory_budget = bytes;
        self
    }

    /// The most connections, suspended ones included; default 4,096. Further ones are rejected as busy,
    /// unless a suspended one has no call and can give way.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.policy.max_connections = connections;
        self
    }

    /// The longest that a connection which has lost its link waits for a client that asked to
    /// [resume](crate::channel::ChannelBuilder::resume). Default 60 s; zero allows no resumption.
    ///
    /// Its handlers go on meanwhile, and it counts against every other limit.
    pub fn max_resume_time(mut self, time: Duration) -> Self {
        self.policy.max_resume_time = time;
        self
    }

    /// The most connections that wait to be resumed, default 4,096. A further one ends with its link.
    pub fn max_suspended_sessions(mut self, sessions: usize) -> Self {
        self.policy.max_suspended_sessions = sessions;
        self
    }

    /// The most that those connections together keep to send again, apart from attachments and large
    /// messages. Default 1 GiB. One that would pass it ends with its link.
    pub fn max_suspended_bytes(mut self, bytes: usize) -> Self {
        self.policy.max_suspended_bytes = bytes;
        self
    }

    /// Rejects as not allowed each peer for which `allow` returns false, or panics. It is asked before
    /// any TLS handshake, so it sees no certificates. It is also asked about each further
    /// [rail](crate::Rails) of a connection, which goes on without those that it rejects.
    pub fn accept_filter(mut self, allow: impl Fn(&Peer) -> bool + Send + Sync + 'static) -> Self {
        self.policy.filter = Some(Arc::new(allow));
        self
    }

    /// Uses [TLS](crate::tls) on every address, and refuses clients that do not.
    ///
    /// It fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if a certificate or a key cannot be used.
    #[cfg(feature = "tls")]
    pub fn tls_config(mut self, config: crate::tls::ServerTlsConfig) -> Result<Self, Error> {
        self.settings.transport = self.settings.transport.server_tls(config)?;
        Ok(self)
    }

    /// How long running calls may go on after a shutdown begins. Default 30 s.
    pub fn shutdown_grace(mut self, grace: Duration) -> Self {
        // Thirty years stand for any longer time, which the clock could not add.
        self.policy.shutdown_grace = grace.min(Duration::from_secs(1 << 30));
        self
    }
}

impl<L: Layer<Routes, Service: RpcService + Clone>> Server<L> {
    /// Serves on `address` until the future is dropped. It fails only at the start: on a bad
    /// setting, or if it cannot listen.
    pub async fn serve(self, address: impl ToAddress) -> Result<(), Error> {
        self.bind(address).await?.serve().await
    }

    /// Serves on `address` until `signal`, and then shuts down gracefully.
    pub async fn serve_with_shutdown(
        self,
        address: impl ToAddress,
        signal: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        self.bind(address).await?.serve_with_shutdown(signal).await
    }

    /// Listens without serving yet, to learn the port or to take a [`ServerHandle`].
    pub async fn bind(self, address: impl ToAddress) -> Result<Listening<L::Service>, Error> {
        self.bind_all([address]).await
    }

    /// Listens on several addresses, such as `rdma://` and `tcp://`. All must work. A name stands for each of its
    /// addresses that this host has.
    ///
    /// With the `grpc` feature, a `grpc://` address serves ordinary gRPC clients.
    pub async fn bind_all(
        mut self,
        addresses: impl IntoIterator<Item: ToAddress>,
    ) -> Result<Listening<L::Service>, Error> {
        let required = addresses.into_iter().map(|it| (it.to_address(), false));
        let optional = self.optional_addresses.into_iter().map(|it| (it, true));
        let addresses = Vec::from_iter(required.chain(optional));
        let config = self.settings.transport_config()?;
        check_range(
            "max_connections",
            self.policy.max_connections,
            1..=usize::MAX,
        )?;
        check_range("max_total_calls", self.policy.max_total_calls, 1..=1 << 28)?;
        check_range("memory_budget", self.policy.memory_budget, 1..=usize::MAX)?;
        if self.reflection {
            crate::reflection::add_to(&mut self.routes, &self.descriptors)?;
        }
        self.routes.validate()?;
        let workers = match self.cores {
            Some(cores) => cores.start().await?,
            None => cores::Workers::default(),
        };
        let (mut ports, states) = (Vec::new(), ListenerStates::default());
        for (place, (address, is_optional)) in addresses.into_iter().enumerate() {
            let entries = states.entries(place, is_optional);
            ports.push(Port::bind(address?, config.clone(), entries).await?);
        }
        if self.health_follows_listeners {
            self.routes.tell_health_of(&states);
        }
        #[cfg(feature = "grpc")]
        let health = match self.health_address {
            Some(address) => {
                Some(health_port::bind(address?, config, &self.routes, &self.policy).await?)
            }
            None => None,
        };
        #[cfg(not(feature = "grpc"))]
        let health = None;
        let acceptor = Acceptor::new(ports, states, self.settings.options, self.policy, workers)?;
        Ok(Listening::new(
            self.layer.layer(self.routes),
            acceptor,
            health,
        ))
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Policy").finish_non_exhaustive()
    }
}
