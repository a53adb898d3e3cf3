//! Making sure, after a pause, that a link is still there before it is given new work.
//!
//! A runtime that has not been driven, or a process that was stopped, may run the link's owner ahead
//! of reading the news that the connection has ended. The link cannot tell such a pause from being
//! idle, so after either it lets the runtime look at its sockets first. If the keepalive's timer
//! shows a long pause, the peer may have given up without our hearing, and has to answer a ping.

use std::{
    pin::pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    reactor::{Seat, ticker::Ticks},
    wake_flag::WakeFlag,
};

/// One for the runtime to wake the reactor, one for that to hand out completions, and one spare.
const YIELDS: u8 = 3;
/// For this long a link that has been confirmed looks at nothing but the clock.
const VALIDITY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Confirmation {
    /// How many times the task has still to come back, and what shows that it has.
    yielding: Option<(u8, WakeFlag)>,
    awaits_answer: bool,
    holds_until: Option<Instant>,
}

impl Confirmation {
    #[inline]
    pub(super) fn on_packet(&mut self) {
        self.awaits_answer = false;
    }

    #[inline]
    pub(super) fn poll(
        &mut self,
        cx: &Context<'_>,
        seat: &Seat,
        ticks: &Ticks,
        ping: impl FnOnce(),
    ) -> Poll<()> {
        let now = Instant::now();
        match self.holds_until {
            Some(until) if now < until => Poll::Ready(()),
            _ => self.renew(cx, now, seat, ticks, ping),
        }
    }

    #[inline(never)]
    fn renew(
        &mut self,
        cx: &Context<'_>,
        now: Instant,
        seat: &Seat,
        ticks: &Ticks,
        ping: impl FnOnce(),
    ) -> Poll<()> {
        if self.awaits_answer {
            return Poll::Pending;
        } else if self.yielding.is_some() || ticks.was_late() || !seat.was_busy(now) {
            ready!(self.poll_yields(cx));
            // Only now, so that no packet from before the pause passes for the answer.
            self.awaits_answer = ticks.take_lateness();
        }
        seat.mark_busy(now);
        if self.awaits_answer {
            ping();
            return Poll::Pending;
        }
        self.holds_until = Some(now + VALIDITY);
        Poll::Ready(())
    }

    #[cold]
    fn poll_yields(&mut self, cx: &Context<'_>) -> Poll<()> {
        let (left, flag) = self
            .yielding
            .get_or_insert_with(|| (YIELDS, WakeFlag::new()));
        let Some(waker) = flag.take(cx) else {
            return Poll::Pending;
        };
        if *left == 0 {
            self.yielding = None;
            return Poll::Ready(());
        }
        *left -= 1;
        pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(&waker))
    }
}
