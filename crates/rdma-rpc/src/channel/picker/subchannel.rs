//! How each of a channel's connections is doing.

use std::sync::Arc;

use super::{Inner, Member, Picker, Tier};
use crate::{Error, conn::Connection, sync::lock};

/// One connection after another, to one address. Dropping it drains the last.
pub(in crate::channel) struct Subchannel {
    pub(in crate::channel) picker: Arc<Picker>,
    pub(in crate::channel) tier: Tier,
    pub(in crate::channel) member: Option<Arc<Member>>,
    pub(super) number: u64,
}

pub(super) struct Health {
    pub(super) tier: Tier,
    /// Why the last attempt failed, until one succeeds.
    pub(super) error: Option<Error>,
    /// Whether the next attempt will most likely fail in the same way.
    pub(super) lasting: bool,
    backing_off: bool,
    /// Its connection, while that waits to be resumed, and what ended the link.
    pub(super) suspended: Option<(Arc<Connection>, Error)>,
}

/// Of subchannels, so that nothing has to look at each.
#[derive(Default)]
pub(super) struct Counts {
    pub(super) failed: usize,
    pub(super) failed_lastingly: usize,
    pub(super) backing_off: usize,
    pub(super) suspended: usize,
    pub(super) fallbacks: usize,
}

impl Picker {
    /// Subchannels for `count` connections to one address, with numbers in a row.
    pub(in crate::channel) fn join(self: &Arc<Self>, tier: Tier, count: usize) -> Vec<Subchannel> {
        let add = |inner: &mut Inner| {
            inner.last_number += 1;
            let health = Health {
                tier,
                error: None,
                lasting: false,
                backing_off: false,
                suspended: None,
            };
            inner.counts.count(&health, 1);
            inner.subchannels.insert(inner.last_number, health);
            Subchannel {
                picker: self.clone(),
                tier,
                member: None,
                number: inner.last_number,
            }
        };
        self.update(|inner| (0..count).map(|_| add(inner)).collect())
    }
}

impl Inner {
    /// Returns the connection that the subchannel had.
    fn replace_connection(
        &mut self,
        subchannel: &Subchannel,
        connection: Option<Arc<Connection>>,
    ) -> Option<Arc<Connection>> {
        let up = &mut self.up[subchannel.tier as usize];
        let place = up.partition_point(|(number, _)| *number < subchannel.number);
        let had_one = up
            .get(place)
            .is_some_and(|(own, _)| *own == subchannel.number);
        let old = had_one.then(|| up.remove(place).1);
        if let Some(connection) = connection {
            up.insert(place, (subchannel.number, connection));
        }
        old
    }
}

impl Counts {
    fn count(&mut self, health: &Health, step: isize) {
        for (count, holds) in [
            (&mut self.failed, health.error.is_some()),
            (
                &mut self.failed_lastingly,
                health.error.is_some() && health.lasting,
            ),
            (&mut self.backing_off, health.backing_off),
            (&mut self.suspended, health.suspended.is_some()),
            (&mut self.fallbacks, health.tier == Tier::Fallback),
        ] {
            *count = count.wrapping_add_signed(step * isize::from(holds));
        }
    }
}

impl Health {
    pub(super) fn suspension(&self) -> Option<Error> {
        self.suspended.as_ref().map(|(_, cause)| cause.clone())
    }
}

impl Subchannel {
    fn set(&self, connection: Option<Arc<Connection>>, change: impl FnOnce(&mut Health, &mut u64)) {
        // The old connections are returned, so that they are dropped outside the lock.
        let change = |inner: &mut Inner| {
            let (mut suspended, mut is_known) = (None, connection.is_some());
            if let Some(health) = inner.subchannels.get_mut(&self.number) {
                inner.counts.count(health, -1);
                suspended = health.suspended.take();
                change(health, &mut inner.failures);
                inner.counts.count(health, 1);
                is_known |= health.error.is_some();
            }
            if let (Some(member), true) = (&self.member, is_known) {
                member.end_head_start();
            }
            (suspended, inner.replace_connection(self, connection))
        };
        match &self.member {
            Some(member) => self.picker.update_member(member, change),
            None => self.picker.update(change),
        };
    }

    pub(in crate::channel) fn connecting(&self) {
        self.set(None, |health, _| health.backing_off = false);
    }

    /// Its connection has ended, and the next attempt begins with no pause.
    pub(in crate::channel) fn lost(&self, cause: Error) {
        lock(&self.picker.inner).last_loss = Some(cause);
    }

    pub(in crate::channel) fn ready(&self, connection: Arc<Connection>) {
        self.set(Some(connection), |health, _| health.error = None);
    }

    pub(in crate::channel) fn suspended(&self, connection: Arc<Connection>, cause: Error) {
        self.set(None, |health, _| {
            health.suspended = Some((connection, cause))
        });
    }

    pub(in crate::channel) fn failed(&self, error: Error, lasting: bool) {
        self.set(None, |health, failures| {
            (health.error, health.lasting) = (Some(error), lasting);
            health.backing_off = true;
            *failures += u64::from(self.tier == Tier::Main);
        });
    }
}

impl Drop for Subchannel {
    fn drop(&mut self) {
        let last = self.picker.update(|inner| {
            let health = inner.subchannels.remove(&self.number);
            health.iter().for_each(|it| inner.counts.count(it, -1));
            let suspended = health
                .and_then(|it| it.suspended)
                .map(|(connection, _)| connection);
            inner.replace_connection(self, None).or(suspended)
        });
        if let Some(connection) = last {
            connection.drain();
        }
    }
}
