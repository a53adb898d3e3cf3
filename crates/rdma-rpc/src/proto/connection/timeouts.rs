//! Deadlines, and peers that stall.

use std::time::{Duration, Instant};

use super::Protocol;
use crate::{
    Status,
    proto::{
        Ending, Key,
        call_state::CallState,
        deadline_passed,
        role::Role,
        timers::{STALL_TIME, Timer},
    },
    wire::frame::Verdict,
};

/// A server refuses a call whose first record gains less than this in `STALL_TIME`. Until
/// that record is whole, the call holds memory and has no handler to end it.
const STALL_BYTES: u64 = 4096;

impl Protocol {
    /// When to call [`handle_timeout`](Self::handle_timeout).
    #[inline]
    pub(crate) fn next_timeout(&self) -> Option<Instant> {
        self.timers.next()
    }

    /// `downtime` is how long the link has been down, in all.
    #[cold]
    pub(crate) fn handle_timeout(&mut self, now: Instant, downtime: Duration) {
        while let Some(timer) = self.timers.pop_due(now, &self.calls) {
            if self.timers.postpone_stall(timer, now, downtime) {
                continue;
            }
            match timer {
                Timer::Deadline(key) => self.expire(key),
                Timer::OutgoingOffer(id) => {
                    self.outgoing
                        .withdraw(id, Ending::TimedOut, &mut self.output)
                }
                Timer::IncomingOffer(id) => {
                    self.on_offer_lapsed(id, Ending::TimedOut, deadline_passed())
                }
                Timer::OldOffers => self.expire_old_offers(now),
                Timer::StalledOffers => self.fail_stalled_offers(now),
                Timer::StalledCalls => self.refuse_stalled_calls(now),
                Timer::StalledIds => self.fail_calls_without_ids(now),
            }
        }
    }

    fn expire(&mut self, key: Key) {
        let limit = self.peer.max_calls;
        let status = match self.calls.get(key).map(|call| call.state) {
            Some(CallState::Waiting) => Status::deadline_exceeded(format!(
                "the deadline passed while the connection was at the server's max_calls limit of {limit}"
            )),
            _ => deadline_passed(),
        };
        self.abort(key, status);
    }

    pub(super) fn check_ids(&mut self, now: impl Fn() -> Instant) {
        if let Role::Client(client) = &mut self.role
            && client.ids.has_moved.is_none()
        {
            client.ids.has_moved = Some(false);
            (self.timers).set(Some(now() + STALL_TIME), Timer::StalledIds);
        }
    }

    /// The calls that have the ids may be waiting for these, as when a handler calls its own server.
    fn fail_calls_without_ids(&mut self, now: Instant) {
        let Role::Client(client) = &mut self.role else {
            return;
        };
        let (has_moved, limit) = (client.ids.has_moved.take(), self.peer.max_calls);
        for key in self.calls.keys_where(|state| state == CallState::Waiting) {
            if has_moved == Some(true) || self.calls.deadline(key).is_some() {
                self.check_ids(|| now);
            } else {
                let text = format!(
                    "the connection is at the server's max_calls limit of {limit}, and none of those calls \
                     has ended for {STALL_TIME:?}"
                );
                self.abort(key, Status::resource_exhausted(text));
            }
        }
    }

    /// One timer serves all of a connection's calls, so that a call does not pay for its own.
    pub(super) fn check_for_stalls(&mut self, now: impl Fn() -> Instant) {
        if let Role::Server(server) = &mut self.role
            && !std::mem::replace(&mut server.checks_for_stalls, true)
        {
            self.timers
                .set(Some(now() + STALL_TIME), Timer::StalledCalls);
        }
    }

    fn refuse_stalled_calls(&mut self, now: Instant) {
        if let Role::Server(server) = &mut self.role {
            server.checks_for_stalls = false;
        }
        let is_arriving = |state| matches!(state, CallState::Arriving { .. });
        for key in self.calls.keys_where(is_arriving) {
            let call = self.calls.get(key);
            if call.is_some_and(|call| call.recv.has_stalled(STALL_BYTES)) {
                let text =
                    format!("the request's first record stopped arriving for {STALL_TIME:?}");
                self.abort_as(key, Status::deadline_exceeded(text), Verdict::Refused);
            } else {
                self.check_for_stalls(|| now);
            }
        }
    }
}
