//! What a server's memory budget asks of a connection.

use std::collections::BTreeSet;

use super::Protocol;
use crate::{
    Status,
    proto::{Ending, Key},
};

impl Protocol {
    /// This side's offers that the budget counts, with their calls.
    pub(crate) fn counted_offers(&self) -> impl Iterator<Item = (u32, Key)> {
        self.outgoing.counted()
    }

    /// The calls for which something has been asked for, and has yet to land.
    pub(crate) fn calls_fetching(&self) -> impl Iterator<Item = Key> {
        self.incoming.moving().map(|(_, call)| call)
    }

    /// A call that has ended may still have offers.
    pub(crate) fn evict_replies(&mut self, calls: &BTreeSet<Key>, why: &Status) {
        let offers = self.counted_offers().filter(|(_, it)| calls.contains(it));
        for (id, _) in Vec::from_iter(offers) {
            (self.outgoing).withdraw(id, Ending::Evicted, &mut self.output);
        }
        calls.iter().for_each(|key| self.abort(*key, why.clone()));
    }

    pub(crate) fn evict_requests(&mut self, calls: &BTreeSet<Key>, why: &Status) {
        let offers = self.incoming.moving().filter(|(_, it)| calls.contains(it));
        for (id, _) in Vec::from_iter(offers) {
            self.fail_offer(id, Ending::Evicted, why.clone());
        }
    }
}
