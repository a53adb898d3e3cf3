//! Making sure, after a pause, that a link is still there before it is given new work.
//!
//! A runtime that has not been driven, or a process that was stopped, may run a caller ahead of
//! reading the news that the connection has ended. The link cannot tell such a pause from being
//! idle, so after either it takes one turn that asks the card or the socket itself. If the keepalive's
//! ticks show a long pause, the peer may have given up without our hearing, and has to answer a ping.

use std::time::Duration;

use tokio::time::Instant;

use crate::reactor::{ReactorHandle, ticker::Ticks};

/// For this long a link that has been confirmed looks at nothing but the clock.
const VALIDITY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Default)]
pub(super) enum Confirmation {
    #[default]
    Lapsed,
    HoldsUntil(Instant),
    /// The next turn is to look afresh.
    Due,
    Looked,
    AwaitsAnswer,
}

/// What the link has to do before it takes new work.
pub(super) enum Step {
    None,
    Turn,
    Ping,
    Wait,
}

impl Confirmation {
    pub(super) fn on_packet(&mut self) {
        if let Self::AwaitsAnswer = self {
            *self = Self::Lapsed;
        }
    }

    /// A turn begins. Returns whether it has to look afresh.
    pub(super) fn on_turn(&mut self) -> bool {
        let is_due = matches!(self, Self::Due);
        if is_due {
            *self = Self::Looked;
        }
        is_due
    }

    /// A look that found no work to confirm says nothing of later work.
    pub(super) fn on_turn_ended(&mut self) {
        if let Self::Looked = self {
            *self = Self::Lapsed;
        }
    }

    #[inline]
    pub(super) fn next_step(&mut self, reactor: &ReactorHandle, ticks: &Ticks) -> Step {
        let now = Instant::now();
        match *self {
            Self::HoldsUntil(until) if now < until => Step::None,
            _ => self.renew(now, reactor, ticks),
        }
    }

    #[cold]
    fn renew(&mut self, now: Instant, reactor: &ReactorHandle, ticks: &Ticks) -> Step {
        match self {
            Self::Due | Self::AwaitsAnswer => return Step::Wait,
            Self::Looked => reactor.catch_up(now),
            _ if reactor.was_busy(now) && !ticks.was_late() => {}
            _ => {
                *self = Self::Due;
                return Step::Turn;
            }
        }
        reactor.mark_busy(now);
        // Only now, so that no packet from before the pause passes for the answer.
        if ticks.take_lateness() {
            *self = Self::AwaitsAnswer;
            return Step::Ping;
        }
        *self = Self::HoldsUntil(now + VALIDITY);
        Step::None
    }
}
