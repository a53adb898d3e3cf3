//! Counters of one connection.

use std::{
    net::IpAddr,
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{self, Relaxed},
        },
    },
};

use crate::{Error, sync::lock};

/// A counter that only the connection's driver writes, so adding needs no locked instruction.
#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(crate) fn add(&self, amount: usize) {
        self.0.store(self.0.load(Relaxed) + amount as u64, Relaxed);
    }
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What one side of a connection has done so far.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $($(#[$doc])* pub $name: u64,)*
        }

        /// The counters behind [`Stats`], which any thread can read while the link runs.
        #[derive(Debug, Default)]
        pub struct Counters {
            $(pub(crate) $name: Counter,)*
            pub(crate) rails: RailBook,
        }

        impl Counters {
            /// The current values.
            pub fn snapshot(&self) -> Stats {
                Stats { $($name: self.$name.0.load(Relaxed),)* }
            }
        }

        impl std::ops::AddAssign for Stats {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

counters! {
    /// SEND work requests posted, on all of its queue pairs.
    sends,
    /// Calls that posted one or more SENDs.
    doorbells,
    /// Sends and receives that completed.
    completions,
    /// Times that the completion channel ended a sleep.
    wakeups,
    /// Times that frames had to wait for the peer to return credits.
    credit_stalls,
    /// Bytes written into send slots, staged for the second queue pair, or copied out of receive slots.
    copied_bytes,
    /// Bytes sent or received on the second queue pair or a rail, that this side did not copy.
    direct_bytes,
    /// Times that a session has lost its link, or left it for a better one.
    suspensions,
    /// Times that it has gone on over a new link.
    resumptions,
}

/// One pair of cards that a connection with [rails](crate::Rails) uses, has used or has tried.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RailStats {
    /// This side's card, such as `mlx5_1`.
    pub device: Arc<str>,
    /// Its address, and the peer's. A card that was asked for by name and has no address has neither.
    pub addresses: Option<(IpAddr, IpAddr)>,
    /// How many queue pairs it has now. With none, it is not in use; with no failure either, it is being tried.
    pub queue_pairs: usize,
    /// Bytes of transfers that have been sent on it.
    pub sent_bytes: u64,
    /// The same for those received.
    pub received_bytes: u64,
    /// How often a queue pair of it has failed, or has failed to open.
    pub failures: u64,
    /// Why the last did.
    pub last_error: Option<Error>,
}

#[derive(Debug, Default)]
pub(crate) struct RailBook {
    entries: Mutex<Vec<Arc<RailEntry>>>,
    is_planned: AtomicBool,
}

#[derive(Debug)]
struct RailEntry {
    device: Arc<str>,
    addresses: Option<(IpAddr, IpAddr)>,
    sent: Counter,
    received: Counter,
    failures: Mutex<(u64, Option<Error>)>,
}

/// Counts as one queue pair of its rail.
pub(crate) struct RailGauge(Arc<RailEntry>);

impl RailBook {
    /// More than these are not remembered once they are out of use, since a peer chooses the addresses.
    const KEPT: usize = 64;

    fn with<T>(
        &self,
        device: &Arc<str>,
        addresses: Option<(IpAddr, IpAddr)>,
        act: impl FnOnce(&Arc<RailEntry>) -> T,
    ) -> T {
        let mut all = lock(&self.entries);
        if let Some(known) = all
            .iter()
            .find(|it| (&it.device, it.addresses) == (device, addresses))
        {
            return act(known);
        }
        let unused = all.iter().position(|it| Arc::strong_count(it) == 1);
        if let Some(oldest) = unused.filter(|_| all.len() >= Self::KEPT) {
            all.remove(oldest);
        }
        all.push(Arc::new(RailEntry {
            device: device.clone(),
            addresses,
            sent: Counter::default(),
            received: Counter::default(),
            failures: Mutex::default(),
        }));
        act(&all[all.len() - 1])
    }

    /// Lists a pair that is about to be tried.
    pub(crate) fn add(&self, device: &Arc<str>, local: IpAddr, peer: IpAddr) {
        self.with(device, Some((local, peer)), |_| ());
    }

    /// Every pair that is worth a try has been [added](Self::add).
    pub(crate) fn on_planned(&self) {
        self.is_planned.store(true, Ordering::Release);
    }

    pub(crate) fn open(&self, device: &Arc<str>, local: IpAddr, peer: IpAddr) -> RailGauge {
        self.with(device, Some((local, peer)), |it| RailGauge(it.clone()))
    }

    pub(crate) fn on_failure(
        &self,
        device: &Arc<str>,
        addresses: Option<(IpAddr, IpAddr)>,
        error: &Error,
    ) {
        self.with(device, addresses, |it| it.on_failure(error));
    }
}

impl RailEntry {
    fn on_failure(&self, error: &Error) {
        let mut failures = lock(&self.failures);
        *failures = (failures.0 + 1, Some(error.clone()));
    }
}

impl RailGauge {
    pub(crate) fn add(&self, sent: usize, received: usize) {
        self.0.sent.add(sent);
        self.0.received.add(received);
    }

    pub(crate) fn on_failure(&self, error: &Error) {
        self.0.on_failure(error);
    }
}

impl Counters {
    /// Each pair of cards, the connection's own among them. It is empty without [rails](crate::Rails).
    pub fn rails(&self) -> Vec<RailStats> {
        let read = |entry: &Arc<RailEntry>| {
            let (failures, last_error) = lock(&entry.failures).clone();
            RailStats {
                device: entry.device.clone(),
                addresses: entry.addresses,
                queue_pairs: Arc::strong_count(entry) - 1,
                sent_bytes: entry.sent.get(),
                received_bytes: entry.received.get(),
                failures,
                last_error,
            }
        };
        lock(&self.rails.entries).iter().map(read).collect()
    }

    /// Whether this client has heard of the server's addresses, and has listed the further [rails](Self::rails) that it will try.
    pub fn are_rails_listed(&self) -> bool {
        self.rails.is_planned.load(Ordering::Acquire)
    }
}
