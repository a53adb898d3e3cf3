//! Making the queue pairs of lanes.

use std::{future::poll_fn, net::SocketAddr, sync::Arc, task::Poll};

use futures::FutureExt;
use tokio::runtime::Handle;

use super::{
    exchange::blame_mtu,
    group::{Claim, Issuer},
    handshake::established,
    rails, within,
};
use crate::{
    Address, Config, Error, ErrorKind, Peer,
    fabric::{self, Completion, Endpoint, Payload, SharedCompletions, armed_queue::ArmedQueue},
    link::Established,
    memory::{Device, Slot},
    reactor::ReactorHandle,
    transfer::{
        lane::{Opened, Opener, Opening, Role, depths},
        lanes::Supply,
    },
    wire::{Side, Token, private_data::PrivateData},
};

/// Each side's first SEND on a lane.
const HELLO: &[u8] = b"RRPCLANE";
/// On a link with rails, zeros make it this long. That is over any MTU, so it proves the path.
const PROVING_HELLO: usize = 8192;
const COMPLAINT: &str = "the second queue pair did not open";

/// Where a lane goes.
#[derive(Clone)]
pub(super) enum Site {
    /// Beside the link's own queue pair.
    Home {
        device: Arc<Device>,
        completions: Option<Arc<dyn SharedCompletions>>,
        has_rails: bool,
    },
    /// On any card, with a reactor on the link's runtime.
    Rail(Handle),
}

impl Site {
    pub(super) fn of(first: &Established) -> Self {
        Self::Home {
            device: first.queue.endpoint.device().clone(),
            completions: first.reactor.completions().cloned(),
            has_rails: false,
        }
    }

    fn with_rails(mut self, has: bool) -> Self {
        if let Self::Home { has_rails, .. } = &mut self {
            *has_rails = has;
        }
        self
    }

    fn hello_len(&self) -> usize {
        match self {
            Self::Home {
                has_rails: false, ..
            } => HELLO.len(),
            _ => PROVING_HELLO,
        }
    }
}

/// How a server comes by the lanes of one site.
#[derive(Clone)]
pub(super) struct Inviter {
    pub(super) issuer: Issuer,
    pub(super) config: Arc<Config>,
    pub(super) ack_exponent: Option<u8>,
    pub(super) site: Site,
    pub(super) client: SocketAddr,
}

impl Inviter {
    /// `None` once the listener has closed.
    pub(super) fn claim(&self) -> Option<Claim> {
        let is_home = matches!(self.site, Site::Home { .. });
        self.issuer.claim(is_home.then(|| self.client.ip()))
    }

    /// For a link on `device`, whose greeting had the token of `first`.
    pub(super) fn supply(
        mut self,
        device: Arc<Device>,
        first: Claim,
        rails_for: Option<&Peer>,
    ) -> Supply {
        self.site = self.site.with_rails(rails_for.is_some());
        let rails = rails_for.map(|peer| {
            let site = Site::Rail(Handle::current());
            let inviter = Self {
                site,
                ..self.clone()
            };
            Box::new(rails::server::Server::new(
                peer,
                self.issuer.clone(),
                inviter,
            )) as _
        });
        Supply {
            device,
            first: self.clone().accept(first),
            opener: self.opener(),
            rails,
        }
    }

    pub(super) fn opener(self) -> Opener {
        let config = self.config.clone();
        let invite = move || self.claim().map(|it| (it.token, self.clone().accept(it)));
        opener(Role::Invite(Box::new(invite)), &config)
    }

    fn accept(self, claim: Claim) -> Opening {
        Box::pin(async move {
            let (token, endpoint) = (claim.token, claim.request().await?);
            let open = async {
                let mut lane =
                    Prepared::new(endpoint, Side::Passive, self.site, &self.config).await?;
                (self.ack_exponent).map_or(Ok(()), |it| lane.endpoint.set_ack_timeout(it))?;
                // Not offloaded: this HELLO cannot be nudged, so on siw it must not race the accept.
                lane.endpoint.accept(&PrivateData::Bulk(token).encode())?;
                lane.exchange_hellos(Side::Passive, &self.config).await
            };
            Box::pin(open).await
        })
    }
}

/// How a client's link on `device` comes by lanes, the first of them with `token`.
pub(super) fn supply(
    (peer, device): (&Peer, Arc<Device>),
    config: &Arc<Config>,
    (site, has_rails): (Site, bool),
    token: Token,
) -> Supply {
    let rails = config.rails.clone().filter(|_| has_rails).map(|rails| {
        let site = Site::Rail(Handle::current());
        Box::new(rails::client::Client::new(
            peer,
            rails,
            config.clone(),
            site,
        )) as _
    });
    let shared = Arc::new((
        peer.address.clone(),
        config.clone(),
        site.with_rails(has_rails),
    ));
    let dial = move |token| {
        let shared = shared.clone();
        async move { connect((&shared.0, None), &shared.1, shared.2.clone(), token).await }.boxed()
    };
    Supply {
        device,
        first: dial(token),
        opener: opener(Role::Dial(Box::new(dial)), config),
        rails,
    }
}

/// Dials `address`, or another `port` on its fabric.
pub(super) async fn connect(
    (address, port): (&Address, Option<SocketAddr>),
    config: &Config,
    site: Site,
    token: Token,
) -> Result<Opened, Error> {
    let reach = async {
        let endpoint = match port {
            Some(port) => fabric::resolve_beside(address, port, config).await?,
            None => fabric::resolve(address, config).await?,
        };
        let mut lane = Prepared::new(endpoint, Side::Active, site, config).await?;
        lane.endpoint = lane
            .endpoint
            .connect(PrivateData::Bulk(token).encode())
            .await?;
        Ok(lane)
    };
    let open = async {
        let lane = within(config.connect_timeout, COMPLAINT, reach).await?;
        lane.exchange_hellos(Side::Active, config).await
    };
    // Boxed, so that a connection which never needs it stays small.
    Box::pin(open).await
}

pub(super) fn opener(role: Role, config: &Config) -> Opener {
    let patience = config.connect_timeout + config.handshake_timeout;
    Opener { role, patience }
}

/// A queue pair with the receive for the peer's HELLO posted.
struct Prepared {
    endpoint: Box<dyn Endpoint>,
    hello: Slot,
    reactor: Option<ReactorHandle>,
}

impl Prepared {
    async fn new(
        mut endpoint: Box<dyn Endpoint>,
        side: Side,
        site: Site,
        config: &Config,
    ) -> Result<Self, Error> {
        let (device, len) = (endpoint.device().clone(), site.hello_len());
        let (reactor, completions) = match site {
            // The route may have changed since the first queue pair.
            Site::Home { device: home, .. } if !Arc::ptr_eq(&home, &device) => {
                let text = "the second queue pair would be on another device";
                return Err(Error::new(ErrorKind::Unreachable, text));
            }
            Site::Home { completions, .. } => (None, completions),
            Site::Rail(runtime) => {
                let _entered = runtime.enter();
                if side == Side::Passive {
                    endpoint.join_runtime()?;
                }
                let reactor = ReactorHandle::new(&*endpoint, config)?;
                let completions = reactor.completions().cloned();
                (Some(reactor), completions)
            }
        };
        let depths = depths(&device);
        let step = move || {
            let mut slots = endpoint.device().slots(2, len)?;
            let mut hello = slots.swap_remove(0);
            hello.buffer.fill(0);
            hello.buffer[..HELLO.len()].copy_from_slice(HELLO);
            endpoint.create_queue_pair(depths, completions.as_deref())?;
            endpoint.post_receives(&mut slots)?;
            Ok(Self {
                endpoint,
                hello,
                reactor,
            })
        };
        device.set_up(step).await?
    }

    async fn exchange_hellos(self, side: Side, config: &Config) -> Result<Opened, Error> {
        let (limit, slot) = (config.handshake_timeout, self.hello);
        let (mut queue, _) = within(limit, COMPLAINT, established(self.endpoint, side)).await?;
        let len = slot.buffer.len();
        let exchange = async {
            if side == Side::Passive {
                completions(&mut queue, 1).await?;
            }
            (queue.endpoint).post_sends(&mut vec![Payload::Slot { slot, len }], true)?;
            completions(&mut queue, 2).await
        };
        let outcome = within(limit, COMPLAINT, exchange).await;
        outcome.map_err(|error| match len {
            PROVING_HELLO => blame_mtu(error, len),
            _ => error,
        })?;
        let greeted = queue.completions.drain(..).any(|done| match done {
            Completion::Received { slot, len: own } => own == len && slot.buffer.starts_with(HELLO),
            Completion::Sent(_) | Completion::SentInline(_) | Completion::Landed(_) => false,
        });
        let (lease, reactor) = (None, self.reactor);
        match greeted {
            true => Ok(Opened {
                queue,
                lease,
                reactor,
            }),
            false => Err(Error::protocol("a wrong HELLO on the second queue pair")),
        }
    }
}

async fn completions(queue: &mut ArmedQueue, count: usize) -> Result<(), Error> {
    poll_fn(|cx| {
        while queue.completions.len() < count {
            if queue.poll_completions(cx)?.is_pending() {
                return queue.poll_ended(cx).map(Err);
            }
        }
        Poll::Ready(Ok(()))
    })
    .await
}
