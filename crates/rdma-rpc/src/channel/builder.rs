//! The settings of a channel.

use std::{any::Any, fmt, net::IpAddr, sync::Arc, time::Duration};

use rdma_transport::{Config, Connector};
use tokio::runtime::Handle;

use super::{
    Channel, ChannelState, Dns, Endpoints, Hedge, Policy, Resolver, Shared, backoff::Backoff,
    hedge::Hedging, picker::Picker, resolve::AnyResolver, runtime::Runner, supervisor::Plan,
};
use crate::{
    Address, Error, ErrorKind, ToAddress,
    settings::{Settings, check_range, common_setters},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Settings for a [`Channel`], from [`Channel::builder`].
#[derive(Clone)]
#[must_use = "a builder does nothing until `connect` or `lazy`"]
pub struct ChannelBuilder {
    target: Result<Address, Error>,
    fallback: Option<Result<Address, Error>>,
    resolver: Arc<dyn AnyResolver>,
    endpoints: Option<Endpoints>,
    source: Option<IpAddr>,
    device: Option<String>,
    resume: Option<Duration>,
    balance: bool,
    ejects: bool,
    health: Option<String>,
    hedge: Option<Hedge>,
    refresh: Duration,
    connections: usize,
    backoff: Backoff,
    settings: Settings,
    policy: Policy,
    runtime: Option<Handle>,
}

impl ChannelBuilder {
    pub(super) fn new(target: Result<Address, Error>) -> Self {
        let mut settings = Settings::default();
        // 20 µs at 400 Gb/s.
        settings.options.limits.wide_window = 1 << 20;
        settings.transport = settings.transport.connect_timeout(CONNECT_TIMEOUT);
        Self {
            target,
            fallback: None,
            resolver: Arc::new(Dns),
            endpoints: None,
            source: None,
            device: None,
            resume: None,
            balance: false,
            ejects: true,
            health: None,
            hedge: None,
            refresh: Duration::from_secs(30),
            connections: 1,
            backoff: Backoff::new(Duration::from_millis(20), Duration::from_secs(5)),
            policy: Policy {
                connect_timeout: CONNECT_TIMEOUT,
                max_waiting: 16_384,
                max_retries: 3,
                fail_fast: false,
                ready_when_connected: false,
                ejects: false,
            },
            settings,
            runtime: None,
        }
    }

    common_setters!();

    /// The time allowed for a name look-up, and again for reaching a server, which a name's
    /// addresses share, with at least 2 s each. It is also how long a call with no deadline waits
    /// for a connection. Default 10 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.transport = self.settings.transport.connect_timeout(timeout);
        self.policy.connect_timeout = timeout;
        self
    }

    /// The local address to connect from, which chooses the card. For `ib://`, a GID.
    /// It does not bind the fallback, which is for when that card is out of service.
    pub fn source(mut self, address: IpAddr) -> Self {
        self.source = Some(address);
        self
    }

    /// The card to connect from, by a name such as `mlx5_2`. Like [`source`](Self::source), it does not bind
    /// the fallback. `tcp://` and `mem://` have no card, and ignore it.
    pub fn device(mut self, name: impl Into<String>) -> Self {
        self.device = Some(name.into());
        self
    }

    /// Spreads each attachment and large message, in both directions, over several cards. It is off by default.
    ///
    /// The server needs no setting, but has to listen on each of its cards, as `rdma://0.0.0.0` does. `tcp://` ignores
    /// it, and with TLS it is an error.
    pub fn rails(mut self, rails: crate::Rails) -> Self {
        self.settings.transport = self.settings.transport.rails(rails);
        self
    }

    /// The index of the interface that a link-local [`source`](Self::source) is on. By default it
    /// is the interface in the server's address, as in `rdma://[fe80::1%eth0]:7471`.
    pub fn source_scope(mut self, interface: u32) -> Self {
        self.settings.transport = self.settings.transport.source_scope(interface);
        self
    }

    /// The first and the longest wait between attempts. Defaults 20 ms and 5 s.
    pub fn backoff(mut self, min: Duration, max: Duration) -> Self {
        self.backoff = Backoff::new(min, max);
        self
    }

    /// An address to use while the main one is unavailable, usually `tcp://`.
    ///
    /// The channel turns to it when the main address fails or takes over a second, keeps trying
    /// the main one, and returns once that has carried a full-size packet each way.
    /// [`Channel::state`] shows which is in use.
    pub fn fallback(mut self, address: impl ToAddress) -> Self {
        self.fallback = Some(address.to_address());
        self
    }

    /// Keeps calls alive when a connection is lost, and tries for up to `time` to go on with them
    /// over a new one: 10 ms to 24 h. Off by default.
    ///
    /// The new connection may be to any of the server's addresses, or to the
    /// [`fallback`](Self::fallback). Each handler runs once, and each message arrives once and in
    /// order. Deadlines and cancels hold meanwhile. If the time runs out, or the server has restarted
    /// or [does not allow it](crate::Server::max_resume_time), calls fail as they would without this.
    pub fn resume(mut self, time: Duration) -> Self {
        self.resume = Some(time);
        self
    }

    /// Uses [TLS](crate::tls) with every server, the fallback included, and refuses one that does not.
    ///
    /// It fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if a certificate or a key cannot be used.
    #[cfg(feature = "tls")]
    pub fn tls_config(mut self, config: crate::tls::ClientTlsConfig) -> Result<Self, Error> {
        self.settings.transport = self.settings.transport.client_tls(config)?;
        Ok(self)
    }

    /// Finds the servers some other way than through the DNS.
    pub fn resolver(mut self, resolver: impl Resolver) -> Self {
        self.endpoints = (&resolver as &dyn Any).downcast_ref().cloned();
        self.resolver = Arc::new(resolver);
        self
    }

    /// Connects to every server that the resolver gives, and not only to the first that works.
    /// Each call goes to the less busy of two connections drawn from those that are up, unless it has a
    /// [`Route`](super::Route).
    ///
    /// A server is *ejected* if it fails far more calls as `Unavailable` than the others, or is eight times
    /// slower. It then gets only the calls that no other may take, for 2 s at first and up to 30 s.
    pub fn balance(mut self) -> Self {
        self.balance = true;
        self
    }

    /// Has a balancing channel eject no server.
    pub fn no_ejection(mut self) -> Self {
        self.ejects = false;
        self
    }

    /// Uses a connection only while its server's [health service](crate::health) says that `service` is serving.
    /// The empty name stands for the whole server, and a server with no health service counts as serving.
    ///
    /// Each connection has one more call, to `Watch`, which does not pass the layers round the channel.
    pub fn follow_health(mut self, service: impl Into<String>) -> Self {
        self.health = Some(service.into());
        self
    }

    /// Has a balancing channel send a slow call of an idempotent method to a second server too. Off by default.
    pub fn hedge(mut self, hedge: Hedge) -> Self {
        self.hedge = Some(hedge);
        self
    }

    /// How often a balancing channel asks its resolver while all is well. Default 30 s.
    pub fn refresh_interval(mut self, interval: Duration) -> Self {
        self.refresh = interval;
        self
    }

    /// How many connections to keep to each server, default 1.
    pub fn connections(mut self, count: usize) -> Self {
        self.connections = count;
        self
    }

    /// The runtime for the channel's connections. It can then be called from any thread, with or
    /// without tokio. By default, and if this one ends, they are on the runtime of the call that
    /// next needs them.
    pub fn runtime(mut self, runtime: Handle) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// Lets the server give the connection up while this side's runtime stands still, as suits a
    /// client that holds a lock or a lease through a stream. By default a thread keeps it alive.
    ///
    /// A call from another runtime then ends at its deadline, or with `Unavailable` after 15 s.
    pub fn silent_in_standstill(mut self) -> Self {
        self.settings.options.silent_in_standstill = true;
        self
    }

    /// Fails calls at once while the last attempt to connect has failed.
    pub fn fail_fast(mut self) -> Self {
        self.policy.fail_fast = true;
        self
    }

    /// Makes `poll_ready` pending while there is no connection, as tower's `Balance` needs.
    pub fn ready_when_connected(mut self) -> Self {
        self.policy.ready_when_connected = true;
        self
    }

    /// The most calls that wait for a connection, default 16,384. Further ones fail at once
    /// with `ResourceExhausted`. A call that a connection had taken is never failed by this.
    pub fn max_waiting_calls(mut self, calls: usize) -> Self {
        self.policy.max_waiting = calls;
        self
    }

    /// How often an idempotent call is sent again after its connection was lost. Default 3.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.policy.max_retries = retries;
        self
    }

    /// Connects now, and fails if the first attempt on every address does.
    pub async fn connect(self) -> Result<Channel, Error> {
        let channel = self.lazy();
        let picker = &channel.shared.picker;
        let outcome = || match channel.shared.wake_up().map(|()| picker.state()) {
            Ok(ChannelState::Ready(_)) => Some(Ok(())),
            Err(error) => Some(Err(error)),
            _ => picker.failure().map(Err),
        };
        picker.until(outcome).await?;
        Ok(channel)
    }

    /// Returns at once, and connects at the first call.
    ///
    /// With a malformed address or setting, the channel is closed and each call says why.
    pub fn lazy(self) -> Channel {
        let picker = Arc::new(Picker::new(self.fallback.is_some(), self.balance));
        let (mut policy, runtime, hedge) = (self.policy, self.runtime.clone(), self.hedge);
        policy.ejects = self.balance && self.ejects;
        let plan = self.plan().map_err(|error| {
            // It may be the setting that is out of range, and no call will wait anyway.
            policy.connect_timeout = Duration::ZERO;
            picker.close(error);
        });
        Channel::new(Arc::new(Shared {
            picker,
            policy,
            hedging: hedge
                .filter(|_| plan.is_ok())
                .map(|it| Box::new(Hedging::new(it))),
            runner: Runner::new(plan.ok(), runtime),
        }))
    }

    fn plan(self) -> Result<Plan, Error> {
        let (shortest, longest) = (Duration::from_millis(1), Duration::from_secs(86_400));
        check_range("connections", self.connections, 1..=4096)?;
        check_range("the longest backoff", self.backoff.max, shortest..=longest)?;
        check_range(
            "the first backoff",
            self.backoff.min,
            shortest..=self.backoff.max,
        )?;
        check_range("refresh_interval", self.refresh, shortest..=longest)?;
        let config = self.settings.transport_config()?;
        if let Some(time) = self.resume {
            check_range("resume", time, Duration::from_millis(10)..=longest)?;
        }
        if let Some(hedge) = self.hedge {
            hedge.validate()?;
            if !self.balance {
                let text = "hedge needs a second server to ask: use Channel::balance, or balance()";
                return Err(Error::new(ErrorKind::InvalidInput, text));
            }
        }
        let has_source = self.source.is_some() || self.device.is_some();
        let main = self.source.into_iter().fold(config.clone(), Config::source);
        let mut main = self.device.into_iter().fold(main, Config::device);
        if self.fallback.is_some() {
            main = main.prove_path();
        }
        Ok(Plan {
            connector: Connector::new(main),
            resume: self.resume,
            plain_connector: Connector::new(config),
            has_source,
            options: self.settings.options,
            target: self.target?,
            fallback: self.fallback.transpose()?,
            resolver: self.resolver,
            resolve_timeout: self.policy.connect_timeout,
            refresh: self.balance.then_some(self.refresh),
            endpoints: self.endpoints,
            ejects: self.ejects,
            health: self.health,
            connections: self.connections,
            backoff: self.backoff,
        })
    }
}

impl fmt::Debug for ChannelBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChannelBuilder")
            .field("target", &self.target)
            .finish_non_exhaustive()
    }
}
