//! A reactor's completion queues.

use std::{
    sync::Mutex,
    task::{Context, Poll},
    time::Duration,
};

use rdma_core_rs::{CompletionGroup, QueueConfig, Routed};

use super::{domain::Domain, endpoint::QueuePair, errors::convert};
use crate::{Error, fabric::SharedCompletions, memory::Charge, sync::lock};

/// Several round trips on a card.
const SPIN: Duration = Duration::from_micros(50);
/// The same on rxe and siw.
const SOFTWARE_SPIN: Duration = Duration::from_millis(1);

pub(super) struct VerbsCompletions {
    group: CompletionGroup,
    is_software: bool,
    /// What the group's queues lock.
    charge: Mutex<Charge>,
}

impl VerbsCompletions {
    pub(super) fn new(domain: &Domain) -> Result<Self, Error> {
        let card = domain.protection.device();
        Ok(Self {
            group: CompletionGroup::new(card).map_err(convert)?,
            is_software: card.is_software(),
            charge: Mutex::new(domain.device.no_queues()),
        })
    }

    /// A queue pair in the group, and the charge for its own rings. This blocks.
    pub(super) fn create(
        &self,
        Domain { protection, device }: &Domain,
        config: &QueueConfig,
    ) -> Result<(QueuePair, Charge), Error> {
        let create = || QueuePair::in_group(protection, config, &self.group).map_err(convert);
        let created = device.queues(config.locked_bytes_in_group(protection.device()), create)?;
        // The group may have added a queue for it.
        let mut charge = lock(&self.charge);
        let missing = charge.lower_to(self.group.locked_bytes());
        if missing > 0 {
            charge.absorb(device.queues(missing, || Ok(()))?.1);
        }
        Ok(created)
    }
}

impl SharedCompletions for VerbsCompletions {
    fn spin_limit(&self) -> Duration {
        if self.is_software {
            SOFTWARE_SPIN
        } else {
            SPIN
        }
    }

    fn is_software(&self) -> bool {
        self.is_software
    }

    fn poll(&self, attempts: u32, routed: Option<&mut Vec<Routed>>) -> Result<usize, Error> {
        self.group.poll_routed(attempts, routed).map_err(convert)
    }

    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.group.poll_ready(cx).map_err(convert)
    }

    fn trim(&self) {
        // Whoever holds the lock may be blocked, and is bringing the charge up to date.
        if let Ok(mut charge) = self.charge.try_lock() {
            charge.lower_to(self.group.locked_bytes());
        }
    }

    fn close(&self) {
        self.group.close();
    }
}
