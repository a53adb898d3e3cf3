//! A client's rails: asking for enough of them, and dialling each on a pair of cards that its [`Plan`] wants.

use std::{
    future::poll_fn,
    mem,
    net::{IpAddr, SocketAddr},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures::FutureExt;
use tokio::time::{Instant, Sleep, sleep_until};

use super::{
    CardWatch, Rails,
    plan::{Pair, Plan},
};
use crate::{
    Address, Config, Error, ErrorKind, Peer,
    setup::{
        connect_limit,
        lane::{self, Site},
    },
    stats::Counters,
    sync::lock,
    transfer::{
        lane::{self as lanes, Opened, Opener, Role},
        lanes::RailSetup,
    },
    wire::{
        Token,
        transfer::{Port, TransferFrame},
    },
};

pub(in crate::setup) struct Client {
    dialler: Arc<Dialler>,
    rails: Rails,
    /// The link's own card, and the address that it has reached.
    home: (Arc<str>, SocketAddr),
    watch: CardWatch,
    /// `None` until the server has told them.
    ports: Option<Vec<Port>>,
    has_new_ports: bool,
    /// The named cards that were missing at the last look.
    missing: Vec<Arc<str>>,
    retry: Option<Pin<Box<Sleep>>>,
    asked: usize,
}

struct Dialler {
    address: Address,
    config: Arc<Config>,
    site: Site,
    shared: Mutex<Shared>,
}

struct Shared {
    plan: Plan,
    wanted: Vec<(Pair, usize)>,
    leased: Vec<(Pair, usize)>,
    /// `wanted` has to be worked out again, for which `waker` has been woken.
    is_stale: bool,
    waker: Waker,
    /// Those that the statistics have yet to count.
    failures: Vec<(Pair, Error)>,
}

struct Lease {
    dialler: Arc<Dialler>,
    place: (Pair, usize),
    opened_at: Option<Instant>,
    is_its_fault: bool,
}

impl Client {
    pub(in crate::setup) fn new(
        peer: &Peer,
        rails: Rails,
        config: Arc<Config>,
        site: Site,
    ) -> Self {
        let shared = Shared {
            plan: Plan::default(),
            wanted: Vec::new(),
            leased: Vec::new(),
            is_stale: false,
            waker: Waker::noop().clone(),
            failures: Vec::new(),
        };
        Self {
            dialler: Arc::new(Dialler {
                address: peer.address.clone(),
                config,
                site,
                shared: Mutex::new(shared),
            }),
            rails,
            home: (peer.device.clone(), peer.socket),
            watch: CardWatch::new(peer.address.clone()),
            ports: None,
            has_new_ports: false,
            missing: Vec::new(),
            retry: None,
            asked: 0,
        }
    }

    /// A named card may be down for now, so that is no reason to fail the connection.
    fn report_missing(&mut self, counters: &Counters) {
        let cards = self.watch.cards.as_deref().unwrap_or_default();
        let is_missing = |name: &&Arc<str>| cards.iter().all(|it| it.name != **name);
        let missing = self.rails.names.iter().flatten().filter(is_missing);
        let before = mem::replace(&mut self.missing, missing.cloned().collect());
        for name in self.missing.iter().filter(|it| !before.contains(it)) {
            let mut known = Vec::from_iter(cards.iter().map(|it| &*it.name));
            known.dedup();
            let known = known.join(", ");
            let text = format!("no card named {name} is up and has an address; these do: {known}");
            tracing::warn!("a rail is not used: {text}");
            (counters.rails).on_failure(name, None, &Error::new(ErrorKind::NoDevice, text));
        }
    }
}

impl RailSetup for Client {
    fn poll_news(&mut self, cx: &mut Context<'_>, counters: &Counters) -> Poll<TransferFrame> {
        let has_looked = self.watch.refresh(cx);
        if has_looked {
            self.report_missing(counters);
        }
        let shared = &mut *lock(&self.dialler.shared);
        shared.waker.clone_from(cx.waker());
        for (Pair { card, port }, error) in shared.failures.drain(..) {
            (counters.rails).on_failure(&card.name, Some((card.ip, port.socket.ip())), &error);
        }
        if has_looked | mem::take(&mut self.has_new_ports) {
            let cards = self.watch.cards.iter().flatten();
            let is_home =
                |it: &Pair| (&it.card.name, it.port.socket) == (&self.home.0, self.home.1);
            (shared.plan).set_cards(
                cards.filter(|it| self.rails.allows(&it.name)),
                self.ports.as_deref().unwrap_or_default(),
                is_home,
            );
            shared.is_stale = true;
        }
        while (self.retry.as_mut()).is_some_and(|it| it.poll_unpin(cx).is_ready())
            | mem::take(&mut shared.is_stale)
        {
            let now = Instant::now();
            shared.wanted = shared.plan.wanted(self.rails.queue_pairs, now);
            for (Pair { card, port }, _) in &shared.wanted {
                counters.rails.add(&card.name, card.ip, port.socket.ip());
            }
            if self.ports.is_some() && self.watch.cards.is_some() {
                counters.rails.on_planned();
            }
            self.retry = shared
                .plan
                .next_retry(now)
                .map(|at| Box::pin(sleep_until(at)));
        }
        if shared.wanted.len() <= self.asked {
            return Poll::Pending;
        }
        self.asked = shared.wanted.len();
        let count = self.asked as u32;
        Poll::Ready(TransferFrame::Rails { count })
    }

    fn on_addresses(&mut self, ports: Vec<Port>) -> bool {
        (self.ports, self.has_new_ports) = (Some(ports), true);
        true
    }

    fn opener(&self) -> Opener {
        let dialler = self.dialler.clone();
        let dial = move |token| dialler.clone().dial(token).boxed();
        lane::opener(Role::Dial(Box::new(dial)), &self.dialler.config)
    }

    fn avoids_first(&self) -> bool {
        !self.rails.allows(&self.home.0)
    }
}

impl Dialler {
    async fn dial(self: Arc<Self>, token: Token) -> Result<Opened, Error> {
        let mut lease = poll_fn(|_| self.take_lease().map_or(Poll::Pending, Poll::Ready)).await;
        let pair = lease.place.0.clone();
        let outcome = self.connect(pair.card.ip, pair.port.socket, token).await;
        self.change(|shared| match &outcome {
            Ok(_) => shared.plan.on_opened(&pair),
            Err(error) => shared.failures.push((pair.clone(), error.clone())),
        });
        let mut opened = outcome.map_err(|it| {
            it.context(format_args!(
                "from {} to {}",
                pair.card.name, pair.port.socket
            ))
        })?;
        (lease.opened_at, lease.is_its_fault) = (Some(Instant::now()), false);
        opened.lease = Some(Box::new(lease));
        Ok(opened)
    }

    async fn connect(&self, from: IpAddr, to: SocketAddr, token: Token) -> Result<Opened, Error> {
        let mut config = Config::clone(&self.config).source(from);
        config.device = None;
        let _permit = connect_limit::acquire(&self.address.at(to)).await;
        lane::connect((&self.address, Some(to)), &config, self.site.clone(), token).await
    }

    fn take_lease(self: &Arc<Self>) -> Option<Lease> {
        let shared = &mut *lock(&self.shared);
        let is_free = |it: &&(Pair, usize)| !shared.is_stale && !shared.leased.contains(it);
        let place = shared.wanted.iter().find(is_free)?.clone();
        shared.leased.push(place.clone());
        Some(Lease {
            dialler: self.clone(),
            place,
            opened_at: None,
            is_its_fault: true,
        })
    }

    fn change(&self, change: impl FnOnce(&mut Shared)) {
        let mut shared = lock(&self.shared);
        change(&mut shared);
        shared.is_stale = true;
        let waker = shared.waker.clone();
        drop(shared);
        waker.wake();
    }
}

impl lanes::Lease for Lease {
    fn is_revoked(&self) -> bool {
        let shared = lock(&self.dialler.shared);
        // A pair that is due another try, or pausing, may have a queue pair that still works.
        !shared.is_stale
            && shared.wanted.iter().all(|(pair, _)| *pair != self.place.0)
            && !shared.plan.has_failed(&self.place.0)
    }

    fn on_lost(&mut self, rests: bool) {
        self.is_its_fault |= rests;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (now, is_revoked) = (
            Instant::now(),
            self.opened_at.is_some() && lanes::Lease::is_revoked(self),
        );
        let life = self.opened_at.map_or(Duration::ZERO, |at| now - at);
        self.dialler.change(|shared| {
            shared.leased.retain(|it| *it != self.place);
            if !is_revoked {
                shared
                    .plan
                    .on_lost(&self.place.0, life, self.is_its_fault, now);
            }
        });
    }
}
