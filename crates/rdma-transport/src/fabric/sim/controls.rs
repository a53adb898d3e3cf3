//! The controls of one simulated network.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use super::{
    Network,
    faults::{Faults, Hardware, Incident},
    table::Id,
};
use crate::{Address, sync::lock, wire::Side};

/// A `mem://` network under a test's control.
#[derive(Clone)]
pub struct Sim {
    network: Arc<Network>,
    address: Address,
}

/// What is allocated on a simulated network, to compare with an earlier baseline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    /// CM ids, a listener's included.
    pub ids: usize,
    /// Queue pairs, each with its completion queue.
    pub queue_pairs: usize,
    /// Blocks of slots that are out of the pool.
    pub slot_blocks: usize,
}

impl Sim {
    /// A network with a name that no other has.
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        Self::named(&format!("sim-{}", SERIAL.fetch_add(1, Ordering::Relaxed)))
    }

    /// For a test whose course depends on the name, as where keys go does.
    pub fn named(name: &str) -> Self {
        Self {
            network: Network::named(name),
            address: format!("mem://{name}").parse().expect("the name is valid"),
        }
    }

    /// The address to listen on and connect to.
    pub fn address(&self) -> Address {
        self.address.clone()
    }

    /// Changes the faults, and delivers whatever they no longer hold back.
    pub fn faults<T>(&self, change: impl FnOnce(&mut Faults) -> T) -> T {
        let state = &mut *lock(&self.network.state);
        let result = change(&mut state.faults);
        state.deliver_all();
        result
    }

    /// Changes the device's limits, before anything connects.
    pub fn hardware(&self, change: impl FnOnce(&mut Hardware)) {
        change(&mut lock(&self.network.state).hardware);
    }

    /// Has `meddler` see, and perhaps change, every SEND and the private data of every connect and
    /// accept.
    pub fn meddle(&self, meddler: impl FnMut(&mut [u8]) + Send + 'static) {
        lock(&self.network.state).meddler = Some(Box::new(meddler));
    }

    /// Sets the locked-memory limit, which both sides share.
    pub fn limit_locked_memory(&self, bytes: usize) {
        self.network.budget.set_limit(bytes);
    }

    /// The ids that `side` has now, oldest first.
    pub fn ids(&self, side: Side) -> Vec<Id> {
        lock(&self.network.state).ends.ids(|end| end.side == side)
    }

    /// Makes something happen to one id, unless it has been destroyed.
    pub fn inflict_on(&self, id: Id, incident: Incident) {
        lock(&self.network.state).inflict(id, incident);
    }

    /// Makes something happen to every id of `side`.
    pub fn inflict(&self, side: Side, incident: Incident) {
        for id in self.ids(side) {
            self.inflict_on(id, incident);
        }
    }

    /// Removes the first card.
    pub fn unplug(&self) {
        self.unplug_card(0);
    }

    /// Removes a card.
    pub fn unplug_card(&self, card: usize) {
        let device = lock(&self.network.state).unplug(card);
        device.inspect(|device| device.retire());
    }

    /// Brings every card back.
    pub fn plug_in(&self) {
        (lock(&self.network.state).cards.iter_mut()).for_each(|it| it.is_unplugged = false);
    }

    /// How many times a connector has begun to resolve this address.
    pub fn attempts(&self) -> usize {
        lock(&self.network.state).attempts
    }

    /// Bytes registered with the device, or with one that was removed.
    pub fn registered_bytes(&self) -> usize {
        self.network.budget.usage().registered_bytes
    }

    /// What is allocated now.
    pub fn resources(&self) -> Resources {
        let state = lock(&self.network.state);
        let with_queue_pair = state.ends.ids(|end| end.depths.is_some());
        let devices = state.cards.iter().flat_map(|it| &it.device);
        Resources {
            ids: state.ends.ids(|_| true).len() + usize::from(state.listener.is_some()),
            queue_pairs: with_queue_pair.len(),
            slot_blocks: devices.map(|it| it.slot_stats().buffers_in_use).sum(),
        }
    }

    /// Panics if any rule of the fabric was broken.
    #[track_caller]
    pub fn assert_lawful(&self) {
        let violations = lock(&self.network.state).violations.clone();
        assert!(violations.is_empty(), "the fabric saw {violations:?}");
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sim").field(&self.address).finish()
    }
}
