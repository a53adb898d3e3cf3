//! Leaving [outliers](crate::channel::outliers) out, and taking them back.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed};

use tokio::time::Instant;

use super::{Inner, Picker, Tier};
use crate::{
    Address,
    channel::outliers::{self, Candidate, Ejection, Fault},
    remote::Tally,
    sync::lock,
    telemetry,
};

/// What one review leaves for the next.
#[derive(Default)]
pub(super) struct Reviews {
    last: Option<Instant>,
    /// Of the servers that are ejected, or on trial after it.
    ejections: BTreeMap<Address, Ejection>,
}

impl Picker {
    #[cold]
    pub(in crate::channel) fn review(&self) {
        let ejected = lock(&self.inner).review(Instant::now());
        for (server, fault, Ejection { penalty, .. }) in ejected {
            let reason = fault.name();
            tracing::warn!(%server, reason, ?penalty, "leaving a server out");
            self.registry.note(|stats| stats.ejections += 1);
            telemetry::ejection(reason);
        }
    }
}

impl Inner {
    /// Returns the new ejections.
    fn review(&mut self, now: Instant) -> Vec<(Address, Fault, Ejection)> {
        let mut reviews = std::mem::take(&mut self.members.reviews);
        let elapsed = now - reviews.last.replace(now).unwrap_or(now);
        let mut earlier = std::mem::take(&mut reviews.ejections);
        let (mut remotes, mut candidates, mut has_changed) = (Vec::new(), Vec::new(), false);
        // A review takes a step for each server, so as many failures pay for one that comes early.
        let failures = self.members.list.len().max(outliers::ENOUGH);
        for member in &self.members.list {
            let (remote, Some(record)) = (&member.remote, &member.remote.record) else {
                continue;
            };
            let record = &mut *lock(record);
            remote.on_review(record, now, failures);
            let mut ejection = earlier.remove(&remote.address);
            if remote.is_ejected() && ejection.is_none_or(|it| it.is_over(now)) {
                remote.is_ejected.store(false, Relaxed);
                (record.tally, has_changed) = (Tally::default(), true);
            }
            if !remote.is_ejected() && !self.connections_of(member).is_empty() {
                let (tally, is_on_trial) = (record.tally, ejection.is_some());
                remotes.push(remote);
                candidates.push(Candidate { tally, is_on_trial });
            }
            ejection.take_if(|it| it.is_forgiven(&record.tally, now));
            (reviews.ejections).extend(ejection.map(|it| (remote.address.clone(), it)));
            outliers::fade(&mut record.tally, elapsed);
        }
        let mut ejected = Vec::new();
        for (remote, fault) in remotes.into_iter().zip(outliers::judge(&candidates)) {
            if let (Some(fault), address) = (fault, &remote.address) {
                let ejection = Ejection::after(reviews.ejections.get(address).copied(), now);
                reviews.ejections.insert(address.clone(), ejection);
                remote.is_ejected.store(true, Relaxed);
                ejected.push((address.clone(), fault, ejection));
            }
        }
        self.members.reviews = reviews;
        if has_changed || !ejected.is_empty() {
            self.find_those_in_service();
        }
        ejected
    }

    /// Whoever has taken a connection out of `up` still holds it, so this drops none under the lock.
    pub(super) fn find_those_in_service(&mut self) {
        self.in_service.clear();
        if !self.members.reviews.ejections.is_empty() {
            let up = self.up[Tier::Main as usize].iter();
            (self.in_service).extend(up.filter(|(_, it)| !it.is_ejected()).cloned());
        }
    }
}
