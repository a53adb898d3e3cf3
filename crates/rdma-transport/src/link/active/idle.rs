//! Keepalive ticks, and dozing through them while nothing moves.

use std::{mem, time::Duration};

use super::ActiveLink;
use crate::{
    Error,
    packet::{
        credits::MIN_RECEIVES,
        keepalive::{Keepalive, LONGEST_TICK, Observed},
        recv::Inbox,
    },
    wire::packet,
};

impl ActiveLink {
    #[cold]
    pub(super) fn on_ticks(&mut self, inbox: &Inbox) -> Result<(), Error> {
        let ticks = self.ticks.take();
        if ticks == 0 {
            return Ok(());
        }
        let tick = self.keepalive.as_ref().map_or(LONGEST_TICK, |it| it.tick);
        let had_frames = self.inbound.ring.on_tick(tick * ticks);
        let moved = mem::take(&mut self.outbox.moved);
        let observed = Observed {
            heard: mem::take(&mut self.inbound.heard),
            peer_is_starved: !inbox.runs.is_empty()
                && !self.peer_always_reads
                && self.outbox.credits.peer_is_starved(),
            stalled: self.peer_always_reads && self.outbox.is_stuck() && !moved,
        };
        if let Some(keepalive) = &mut self.keepalive {
            // Further ticks passed while this link's task was held up, which is not the peer's fault.
            for _ in 1..ticks.min(keepalive.ticks_until_due()) {
                keepalive.on_tick(Observed::default())?;
            }
            if keepalive.on_tick(observed)? || self.inbound.ring.wants_ping(&self.outbox.credits) {
                self.outbox.urgent = Some(packet::PING);
            }
        }
        self.plan_ticks(had_frames || moved || inbox.has_frames());
        Ok(())
    }

    pub(crate) fn suspect_silence(&self) -> Duration {
        (self.keepalive.as_ref()).map_or(Duration::ZERO, Keepalive::suspect_silence)
    }

    /// Keeps an idle link dozing through its peer's pings.
    #[cold]
    pub(super) fn on_heard_while_dozing(&mut self, inbox: &Inbox) {
        self.inbound.heard = false;
        self.ticks.take();
        if let Some(keepalive) = &mut self.keepalive {
            keepalive.on_heard();
        }
        self.plan_ticks(inbox.has_frames());
    }

    pub(super) fn plan_ticks(&mut self, is_busy: bool) {
        let may_shrink = self.outbox.credits.posted() > MIN_RECEIVES;
        self.is_dozing = !is_busy && !may_shrink && !self.outbox.is_stuck();
        self.ticks.wake_after(match &self.keepalive {
            _ if !self.is_dozing => 1,
            Some(keepalive) => keepalive.ticks_until_due(),
            None => u32::MAX,
        });
    }
}
