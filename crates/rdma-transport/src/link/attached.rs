//! A link's methods for being driven by its reactor.

use std::{sync::Arc, task::Context};

use super::{CallerSpin, Driver, Footprint, InStandstill, Link, Turn, confirmation::Step};
use crate::{Error, reactor::member::Membership};

/// [Attaching](super#attaching).
impl Link {
    /// Has the reactor call `driver` whenever the link may have something to do, and once at the start.
    /// The reactor keeps the driver until the link is detached or dropped.
    ///
    /// It fails if the runtime that the link was made on has shut down.
    pub fn attach(&mut self, driver: Arc<dyn Driver>, mode: InStandstill) -> Result<(), Error> {
        self.detach();
        self.membership = Some(Membership::new(&self.reactor, driver, mode)?);
        Ok(())
    }

    /// Ends the turns, so that a task can drive or [close](Self::close) the link. Do it during a turn,
    /// since at any other time the reactor may have a completion for it in hand.
    pub fn detach(&mut self) {
        if let Some(active) = &mut self.active {
            active.route_to(None);
        }
        self.transfers.route_to(None);
        self.membership = None;
    }

    /// [`receive`](Self::receive), for a driver. If it returns false, the link has been detached or has
    /// moved to another reactor, and the turn is void.
    #[inline]
    pub fn take_turn(&mut self, turn: &mut Turn<'_>) -> bool {
        let Some(membership) = self.membership.as_ref().filter(|it| it.owns(turn)) else {
            return false;
        };
        if let Some(active) = &mut self.active {
            active.begin_turn(membership.place(), turn);
            if let Some(post) = active.defer_posts() {
                turn.defer_and_return(post);
            }
        }
        self.transfers.must_look |= turn.standstill().is_some();
        self.receive_routed(&Context::from_waker(turn.waker()), turn.routed);
        true
    }

    /// [`flush`](Self::flush) and [`poll_wait`](Self::poll_wait), for a driver. If it returns true, go
    /// round again with [`receive`](Self::receive), or ask for another turn.
    #[inline(always)]
    pub fn end_round(&mut self, turn: &mut Turn<'_>) -> bool {
        self.flush();
        let copied = self.counters.copied_bytes.get();
        turn.count_bytes(copied - std::mem::replace(&mut self.copied_before, copied));
        self.poll_wait(&mut Context::from_waker(turn.waker()))
            .is_ready()
    }

    /// Adds what a small packet touches behind the link's pointers: see [`Driver::trace`].
    pub fn trace(&mut self, footprint: &mut Footprint) {
        self.active.iter_mut().for_each(|it| it.trace(footprint));
    }

    /// Asks for a turn.
    pub fn wake_driver(&self) {
        if let Some(membership) = &self.membership {
            membership.wake();
        }
    }

    /// Posts the frames that were written between turns, from any thread. Where that needs a turn, it
    /// asks for one.
    #[inline]
    pub fn post(&mut self) {
        if !self.working().is_some_and(|active| active.post()) {
            self.wake_driver();
        }
    }

    /// Whether what has been written fills a packet, which nothing is gained by holding back.
    #[inline]
    pub fn has_full_packet(&self) -> bool {
        self.active
            .as_ref()
            .is_some_and(|it| it.outbox.has_sealed())
    }

    /// False while the link makes sure that it has not ended during a pause of this process or its
    /// runtime, after which it gets a turn. Ask before writing what could still go elsewhere.
    #[inline]
    pub fn is_confirmed(&mut self) -> bool {
        match self.working().map_or(Step::None, |it| it.confirm()) {
            Step::None => return true,
            Step::Turn | Step::Ping => self.wake_driver(),
            Step::Wait => {}
        }
        false
    }

    /// A way for the present thread to wait for this link, if it is not running one of tokio's tasks
    /// and spinning pays on this device.
    #[inline]
    pub fn caller_spin(&self) -> Option<CallerSpin> {
        self.membership.as_ref()?.spinner()
    }
}
