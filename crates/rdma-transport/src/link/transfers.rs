//! A link's methods for transfers.

use std::task::Context;

use super::{Accept, Link, Offer, TransferEvent, writer::Writer};
#[cfg(feature = "testing")]
use crate::transfer::losses;
use crate::{
    Error,
    fabric::Routed,
    memory::{Source, Target},
    transfer::{Transfers, lanes::Supply},
};

/// [Transfers](super#transfers). Each side's have ids of their own. Once the link has failed, these drop
/// what they are given.
impl Link {
    /// Gets `source` ready to be sent, and answers with [`TransferEvent::Prepared`]. If the peer has said
    /// that it [expects](Self::expect) this transfer under a `tag`, its first bytes leave at once.
    ///
    /// It fails if `id` is in use.
    pub fn prepare(&mut self, id: u32, source: Source, tag: Option<u32>) -> Result<(), Error> {
        self.live_transfers()
            .map_or(Ok(()), |it| it.prepare(id, source, tag))
    }

    /// Drops a transfer whose offer the peer will never see. No further event comes for it.
    pub fn discard(&mut self, id: u32) {
        self.live_transfers()
            .into_iter()
            .for_each(|it| it.discard(id));
    }

    /// Gives up a transfer that has been offered. [`TransferEvent::Sent`] follows, and the link lets go of
    /// its source within a second, even if the peer is silent. The `reason` is yours to define, and the peer is
    /// [told](TransferEvent::Withdrawn) it.
    pub fn withdraw(&mut self, id: u32, reason: u8) {
        self.live_transfers()
            .into_iter()
            .for_each(|it| it.withdraw(id, reason));
    }

    /// The same with reason 0, but only if nothing of it has moved since it was prepared or this was last called, and the
    /// link has been up meanwhile.
    pub fn withdraw_if_idle(&mut self, id: u32) {
        self.live_transfers()
            .into_iter()
            .for_each(|it| it.withdraw_if_idle(id));
    }

    /// Whether the peer has asked for any of a transfer that is still on offer.
    pub fn is_asked_for(&self, id: u32) -> bool {
        self.transfers.is_asked_for(id)
    }

    /// Receives a transfer into the front of `target`, and answers with [`TransferEvent::Received`].
    ///
    /// It fails if the target is too small, or if the offer's id is in use.
    pub fn accept(&mut self, offer: Offer, target: Target, how: Accept) -> Result<(), Error> {
        self.live_transfers()
            .map_or(Ok(()), |it| it.accept(offer, Some(target), how))
    }

    /// Refuses a transfer, or the rest of one that was accepted. No further event comes for it, and the link
    /// lets go of its target within a second, even if the peer is silent.
    pub fn decline(&mut self, id: u32) {
        self.live_transfers()
            .into_iter()
            .for_each(|it| it.decline(id));
    }

    /// Posts receives for a transfer that the peer has yet to offer, which saves a round trip. Tell the peer
    /// the `tag`, which must differ from all that are in use, in the same flush.
    ///
    /// This is only a hint: the link drops the target if it would gain nothing, so [lend](Target::lend) it.
    /// Follow it with [`accept_expected`](Self::accept_expected) or [`forget`](Self::forget). Any of its first
    /// 2 MiB may be written, however short the transfer is.
    pub fn expect(&mut self, tag: u32, target: Target) {
        if let Some(transfers) = self.live_transfers() {
            transfers.expect(tag, target);
        }
    }

    /// [`accept`](Self::accept) for an offer that is [expected as](Offer::expected_as) one of our tags.
    ///
    /// It fails with [`Protocol`](crate::ErrorKind::Protocol) if that tag has no target, or one too small.
    pub fn accept_expected(&mut self, offer: Offer) -> Result<(), Error> {
        self.live_transfers()
            .map_or(Ok(()), |it| it.accept(offer, None, Accept::Anyhow))
    }

    /// Drops the target of a `tag`, within a second.
    pub fn forget(&mut self, tag: u32) {
        self.live_transfers()
            .into_iter()
            .for_each(|it| it.forget(tag));
    }

    /// The next thing that has happened to a transfer. Reading a frame can add to these, and one may have
    /// happened just before the link failed, so read them after frames too.
    #[inline]
    pub fn next_transfer_event(&mut self) -> Option<TransferEvent> {
        self.transfers.next_event()
    }

    /// Whether every event has been read, and the peer has been sent all news of transfers, so that closing
    /// would cut none of that off.
    pub fn are_transfers_settled(&self) -> bool {
        let is_up = self.active.is_some() && self.failure.is_none();
        let is_replaying = self
            .session
            .as_ref()
            .is_some_and(|it| it.stream.is_replaying());
        !is_up || self.transfers.is_settled() && !is_replaying
    }

    fn live_transfers(&mut self) -> Option<&mut Transfers> {
        self.failure.is_none().then(|| self.transfers.stir())
    }

    pub(crate) fn allow_lanes(&mut self, supply: Supply, awaits_session: bool) {
        self.transfers.allow_lanes(supply, awaits_session);
    }

    #[inline(always)]
    pub(super) fn receive_transfers(&mut self, cx: &Context<'_>, routed: &mut [Routed]) {
        if self.transfers.wants_turn(cx, !routed.is_empty()) {
            self.take_in_transfers(routed);
        }
    }

    #[inline(never)]
    fn take_in_transfers(&mut self, routed: &mut [Routed]) {
        if self.failure.is_some() {
            return;
        }
        let place = self.membership.as_ref().map(|it| it.place());
        let received = self.transfers.receive(routed, place);
        #[cfg(feature = "testing")]
        let received = match self.active {
            Some(_) => received.and_then(|it| losses::count_link_step().map(|()| it)),
            None => received,
        };
        match (received, &self.active) {
            (Ok(true), Some(active)) => active.on_pieces(),
            (Ok(_), _) => {}
            (Err(error), _) => self.fail(error),
        }
    }

    /// The link has taken in what has come, and its owner is about to write.
    #[inline(never)]
    pub(super) fn write_overdue_transfers(&mut self) {
        let writer = Writer::of(&mut self.active, &mut self.session, self.max_frame);
        self.transfers
            .write_overdue(writer.filter(|_| self.failure.is_none()));
    }

    #[inline(never)]
    pub(super) fn flush_transfers(&mut self) {
        if self.failure.is_none() {
            let writer = Writer::of(&mut self.active, &mut self.session, self.max_frame);
            self.transfers.flush(writer);
        }
    }
}
