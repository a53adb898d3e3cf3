//! Deadlines, and peers that stall.

use std::time::{Duration, Instant};

use super::Protocol;
use crate::{
    Status,
    proto::{Ending, call_state::CallState, deadline_passed, role::Role, timers::Timer},
    wire::frame::Verdict,
};

/// A server refuses a call whose first record gains less than `STALL_BYTES` in this time. Until
/// that record is whole, the call holds memory and has no handler to end it.
pub(super) const STALL_TIME: Duration = Duration::from_secs(30);
const STALL_BYTES: u64 = 4096;

impl Protocol {
    /// When to call [`handle_timeout`](Self::handle_timeout).
    #[inline]
    pub(crate) fn next_timeout(&self) -> Option<Instant> {
        self.timers.next()
    }

    /// `downtime` is how long the link has been suspended, in all.
    #[cold]
    pub(crate) fn handle_timeout(&mut self, now: Instant, downtime: Duration) {
        while let Some(timer) = self.timers.pop_due(now, &self.calls) {
            if self.timers.postpone_stall(timer, now, downtime) {
                continue;
            }
            match timer {
                Timer::Deadline(key) => self.abort(key, deadline_passed()),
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
