//! The active side.

use std::{sync::Arc, time::Duration};

use tracing::Instrument;

use super::{
    Connecting, connect_limit, exchange, first_to_connect,
    handshake::{Prepared, established},
    lane, within,
};
use crate::{
    Address, Config, Error, ErrorKind, Peer, Scheme, ToAddress, fabric,
    link::Link,
    reactor::ReactorHandle,
    wire::{Side, Token, greeting::Greeting, private_data::PrivateData},
};

/// The reject itself clears the stale connection, so one more try is normally enough.
const STALE_RETRIES: usize = 3;
/// However many addresses share the connect timeout, each gets this much of it.
const MIN_SHARE: Duration = Duration::from_secs(2);

/// What a new connection is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Plain,
    /// To be the first of a session.
    Begin,
    /// To take a session over.
    Join,
}

/// Makes connections, each with a new CM id and queue pair.
#[derive(Clone, Debug)]
pub struct Connector {
    config: Arc<Config>,
}

impl Connector {
    /// A connector with these settings.
    pub fn new(config: Config) -> Self {
        let config = Arc::new(config);
        Self { config }
    }

    /// Looks the name up afresh, and tries each of its addresses in turn.
    ///
    /// A process makes at most 16 RDMA attempts on one peer at once. A further one first waits
    /// for its turn, for up to another connect timeout.
    pub fn connect(&self, address: impl ToAddress) -> Connecting {
        let address = address.to_address();
        self.connect_resolved(async move { address?.lookup().await })
    }

    /// Like [`connect`](Self::connect), with a look-up of your own. It has the connect timeout to
    /// give numeric addresses, such as those from [`Address::lookup`].
    pub fn connect_resolved(
        &self,
        lookup: impl Future<Output = Result<Vec<Address>, Error>> + Send + 'static,
    ) -> Connecting {
        let dial = self.dial(lookup, Purpose::Plain);
        Connecting {
            link: Box::pin(async { Ok(dial.await?.0) }),
            close_timeout: self.config.handshake_timeout,
        }
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    /// Also gives whether the server allows the session that was asked for.
    pub(crate) fn dial<L: Future<Output = Result<Vec<Address>, Error>>>(
        &self,
        lookup: L,
        purpose: Purpose,
    ) -> impl Future<Output = Result<(Link, bool), Error>> + use<L> {
        let config = self.config.clone();
        async move {
            config.validate_for(Side::Active)?;
            let limit = config.connect_timeout;
            let addresses = within(limit, "the name look-up gave no answer", lookup).await?;
            let share = (limit / addresses.len().max(1) as u32).max(MIN_SHARE.min(limit));
            let config = &config;
            let attempt = |address: Address| async move {
                let span = tracing::info_span!("connection", side = "client", peer = %address);
                let attempt = connect_past_stale(&address, config, purpose, share);
                let outcome = attempt.instrument(span).await;
                outcome.map_err(|error| error.context(format_args!("cannot connect to {address}")))
            };
            first_to_connect(addresses, share, attempt).await
        }
    }
}

async fn connect_past_stale(
    address: &Address,
    config: &Arc<Config>,
    purpose: Purpose,
    limit: Duration,
) -> Result<(Link, bool), Error> {
    // The attempt has its whole time after this wait, or the last in line would be wasted.
    let _permit = match address.scheme() {
        Scheme::Rdma | Scheme::Ib => {
            let complaint = "this process's other attempts on it are still under way";
            let permit = async { Ok(connect_limit::acquire(address).await) };
            Some(within(limit, complaint, permit).await?)
        }
        Scheme::Tcp | Scheme::Mem | Scheme::Grpc => None,
    };
    let mut retries = STALE_RETRIES;
    loop {
        match connect(address, config, purpose, limit).await {
            Err(error) if error.kind() == ErrorKind::Stale && retries > 0 => {
                tracing::info!(%error, "trying again with a new id");
                retries -= 1;
            }
            outcome => return outcome,
        }
    }
}

async fn connect(
    address: &Address,
    config: &Arc<Config>,
    purpose: Purpose,
    limit: Duration,
) -> Result<(Link, bool), Error> {
    let reach = async {
        let mut endpoint = fabric::resolve(address, config).await?;
        let reactor = ReactorHandle::new(&*endpoint, config)?;
        let (device, config) = (endpoint.device().clone(), config.clone());
        let prepare =
            move || Prepared::new(&mut *endpoint, reactor, &config).map(|it| (endpoint, it));
        let (endpoint, prepared) = device.set_up(prepare).await??;
        let request = match purpose {
            Purpose::Join => PrivateData::Join(prepared.receives),
            Purpose::Plain | Purpose::Begin => PrivateData::Queue(prepared.receives),
        };
        let (queue, answer) =
            established(endpoint.connect(request.encode()).await?, Side::Active).await?;
        let PrivateData::Queue(peer) = PrivateData::decode(&answer)? else {
            return Err(Error::protocol(
                "it accepted with the wrong kind of handshake",
            ));
        };
        if prepared.receives.tls && !peer.tls {
            let text = "the server does not use TLS: it is not set up for that";
            return Err(Error::new(ErrorKind::Tls, text));
        }
        Ok(prepared.establish(queue, peer))
    };
    let complaint = "no answer; check that the host is up and that the fabric reaches it";
    let parts = within(limit, complaint, reach).await?;
    let device = parts.queue.endpoint.device().clone();
    let peer = Peer::of(&*parts.queue.endpoint, address.clone());
    let site = lane::Site::of(&parts);
    let mut link = Link::new(parts, peer, config);
    if let Some(tls) = &config.tls_client {
        let complaint = "the server did not finish the TLS handshake";
        let handshake = Box::pin(tls.handshake(&mut link));
        within(config.handshake_timeout, complaint, handshake).await?;
    }
    let mut own = Greeting {
        bulk: device.limits.segments.is_some() && !config.has_tls(),
        rails: config.rails.is_some(),
        probe: (config.proves_path || purpose == Purpose::Join) && address.scheme() != Scheme::Tcp,
        resume: purpose != Purpose::Plain,
        token: Token::default(),
        application: config.greeting.clone(),
    };
    let complaint = "the server accepted, but did not answer our greeting";
    let greeting = exchange::greet(&mut link, Side::Active, &mut own);
    let theirs = within(config.handshake_timeout, complaint, greeting).await?;
    let has_session = own.resume && theirs.resume;
    if own.probe && (has_session || purpose != Purpose::Join) {
        exchange::prove_path(&mut link, config.handshake_timeout).await?;
    }
    if own.bulk && theirs.bulk {
        let supply = lane::supply(
            (link.peer(), device),
            config,
            (site, own.rails),
            theirs.token,
        );
        link.allow_lanes(supply, has_session);
    }
    Ok((link, has_session))
}
