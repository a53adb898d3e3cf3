//! The part of a link that holds device resources, and is dropped as soon as the link fails.
//!
//! Teardown never waits for the card to flush its queues, since requests posted after an error may
//! never complete. Dropping this destroys the queue pair, and only then are the slots that were
//! posted to it released. What had already arrived is first moved into the link's inbox, which
//! holds no device resource, so that its owner can still read it.

mod goodbye;
mod idle;
mod inbound;

use std::{
    mem,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use self::inbound::Inbound;
use super::{
    Established, Turn,
    confirmation::{Confirmation, Step},
};
use crate::{
    Config, Error,
    fabric::{Completion, Routed, armed_queue::ArmedQueue},
    memory::footprint::Footprint,
    packet::{
        credits::Credits,
        keepalive::{Keepalive, LONGEST_TICK},
        recv::Inbox,
        ring::Ring,
        send::Outbox,
    },
    reactor::{ReactorHandle, ticker::Ticks},
    stats::Counters,
    wake_flag::WakeFlag,
    wire::packet,
};

pub(crate) struct ActiveLink {
    queue: ArmedQueue,
    pub(crate) outbox: Outbox,
    pub(crate) inbound: Inbound,
    flag: WakeFlag,
    /// The place on the reactor that its completions are routed to.
    route: Option<u32>,
    /// This turn is for routed completions. Anything else that happens brings a turn of its own.
    is_routed_turn: bool,
    posts_unattended: bool,
    /// What a post between turns has failed with, for the next turn to act on.
    post_failure: Option<Error>,
    keepalive: Option<Keepalive>,
    ticks: Ticks,
    /// It has asked to sleep through ticks, which holds only until a frame comes or goes.
    pub(crate) is_dozing: bool,
    pub(in crate::link) peer_always_reads: bool,
    counters: Arc<Counters>,
    /// Last, so that the reactor outlasts the queue pair's use of it.
    reactor: ReactorHandle,
}

impl ActiveLink {
    pub(in crate::link) fn new(
        parts: Established,
        config: &Config,
        counters: Arc<Counters>,
    ) -> Self {
        let keepalive = config
            .keepalive
            .map(|(interval, timeout)| Keepalive::new(interval, timeout));
        let tick = keepalive.as_ref().map_or(LONGEST_TICK, |it| it.tick);
        Self {
            posts_unattended: parts.queue.endpoint.posts_unattended(),
            queue: parts.queue,
            outbox: Outbox::new(
                Credits::new(parts.own_receives, parts.peer_receives),
                parts.bounds,
                parts.reactor.slots().clone(),
                counters.clone(),
            ),
            inbound: Inbound::new(Ring::new(parts.own_key, parts.own_receives)),
            is_routed_turn: false,
            flag: WakeFlag::new(),
            route: None,
            post_failure: None,
            keepalive,
            ticks: parts.reactor.ticks(tick),
            is_dozing: false,
            peer_always_reads: false,
            counters,
            reactor: parts.reactor,
        }
    }

    /// Readies it to carry a session, whose counters go on from link to link.
    pub(in crate::link) fn enter_session(&mut self, counters: &Arc<Counters>) {
        self.counters = counters.clone();
        self.outbox.counters = counters.clone();
        self.queue.endpoint.watch_path();
        self.flag.raise();
    }

    #[inline]
    pub(in crate::link) fn route_to(&mut self, place: Option<u32>) {
        if self.route != place {
            self.route = place;
            self.queue.endpoint.route_to(place);
        }
    }

    /// Frames that have gathered between turns show that other threads are writing. They should not
    /// wait for the link while a socket is written.
    #[inline]
    pub(in crate::link) fn defer_posts(&mut self) -> Option<Box<dyn FnOnce() + Send>> {
        let is_contended = self.outbox.has_frames() && self.reactor.has_other_workers();
        is_contended.then(|| self.queue.endpoint.defer_posts())?
    }

    /// A turn for routed completions takes in only those, so it confirms nothing.
    #[inline]
    pub(in crate::link) fn begin_turn(&mut self, place: u32, turn: &Turn<'_>) {
        self.route_to(Some(place));
        if turn.routed.is_empty()
            && (self.inbound.confirmation.on_turn() || turn.standstill().is_some())
        {
            self.queue.endpoint.look_afresh();
        }
    }

    pub(in crate::link) fn trace(&mut self, footprint: &mut Footprint) {
        self.queue.endpoint.trace(footprint);
        self.outbox.trace(footprint);
        self.ticks.trace(footprint);
        footprint.add(&*self.counters);
        footprint.add(self);
    }

    #[inline]
    pub(super) fn confirm(&mut self) -> Step {
        // Those frames were confirmed, and leave within moments.
        if self.outbox.has_frames()
            && matches!(self.inbound.confirmation, Confirmation::HoldsUntil(_))
        {
            return Step::None;
        }
        let step = self
            .inbound
            .confirmation
            .next_step(&self.reactor, &self.ticks);
        if let Step::Ping = step {
            self.outbox.urgent = Some(packet::PING);
        }
        step
    }

    #[inline]
    pub(in crate::link) fn receive(
        &mut self,
        cx: &Context<'_>,
        routed: &mut [Routed],
        inbox: &mut Inbox,
    ) -> Result<(), Error> {
        self.is_routed_turn = !routed.is_empty();
        if !self.is_routed_turn {
            return self.receive_anything(cx, inbox);
        }
        for completion in routed {
            if !completion.is_spent() && !self.read_in_place(completion, inbox)? {
                self.queue.endpoint.complete(completion);
                self.reap(inbox)?;
            }
        }
        self.post_receives()
    }

    /// Returns false if the completion is not simply the next packet, in a slot that stays.
    #[inline]
    fn read_in_place(&mut self, routed: &mut Routed, inbox: &mut Inbox) -> Result<bool, Error> {
        let Self {
            queue,
            inbound,
            outbox,
            reactor,
            ..
        } = self;
        if !queue.completions.is_empty() || inbound.ring.may_shrink(&outbox.credits) {
            return Ok(false);
        }
        let mut failure = None;
        let mut read = |bytes: &[u8]| {
            if let Err(error) = inbound.on_received(bytes, outbox, reactor, inbox) {
                failure = Some(error);
            }
        };
        let was_read = queue.endpoint.read_in_place(routed, &mut read);
        if let Some(error) = failure {
            return Err(error);
        }
        if let Ok(true) = was_read {
            inbound.ring.on_answer();
            self.on_completions(1, inbox);
        }
        was_read
    }

    #[inline(never)]
    fn receive_anything(&mut self, cx: &Context<'_>, inbox: &mut Inbox) -> Result<(), Error> {
        let rare_sources = self.flag.take(cx);
        if let Some(waker) = &rare_sources {
            self.poll_events(waker)?;
        }
        self.reap(inbox)?;
        self.post_receives()?;
        match rare_sources {
            Some(_) => self.on_ticks(inbox),
            None => Ok(()),
        }
    }

    #[inline(never)]
    fn reap(&mut self, inbox: &mut Inbox) -> Result<(), Error> {
        let reaped = self.queue.reap();
        if !self.queue.completions.is_empty() {
            self.handle_completions(inbox)?;
        }
        reaped
    }

    #[inline]
    fn post_receives(&mut self) -> Result<(), Error> {
        match &mut self.inbound.ring.reposts {
            none if none.is_empty() => Ok(()),
            slots => self.queue.endpoint.post_receives(slots),
        }
    }

    #[cold]
    fn poll_events(&mut self, waker: &Waker) -> Result<(), Error> {
        let cx = &mut Context::from_waker(waker);
        if let Poll::Ready(error) = self.queue.poll_ended(cx) {
            return Err(error);
        }
        self.post_failure.take().map_or(Ok(()), Err)?;
        self.ticks.set_waker(waker);
        Ok(())
    }

    /// Takes in what arrived before the end. It still counts, and may say why the end came.
    pub(in crate::link) fn salvage(&mut self, inbox: &mut Inbox) -> Result<(), Error> {
        loop {
            let reaped = self.queue.reap();
            let drained = reaped.is_err() || self.queue.completions.is_empty();
            self.handle_completions(inbox)?;
            if drained {
                return Ok(());
            }
        }
    }

    fn handle_completions(&mut self, inbox: &mut Inbox) -> Result<(), Error> {
        let mut completions = mem::take(&mut self.queue.completions);
        let count = completions.len();
        for completion in completions.drain(..) {
            match completion {
                Completion::Sent(payload) => self.outbox.on_sent(payload),
                Completion::SentInline(count) => self.outbox.on_sent_inline(count),
                Completion::Landed(_) => unreachable!("it posts only slots"),
                Completion::Received { slot, len } => {
                    let bytes = &slot.buffer[..len];
                    self.inbound
                        .on_received(bytes, &mut self.outbox, &self.reactor, inbox)?;
                    self.inbound.ring.recycle(slot, &mut self.outbox.credits);
                    if self.keepalive.is_some()
                        && self.inbound.ring.wants_ping(&self.outbox.credits)
                    {
                        self.outbox.urgent = Some(packet::PING);
                    }
                }
            }
        }
        self.queue.completions = completions;
        self.on_completions(count, inbox);
        Ok(())
    }

    #[inline]
    fn on_completions(&mut self, count: usize, inbox: &Inbox) {
        self.counters.completions.add(count);
        let own_wakeups = mem::take(&mut self.queue.wakeups);
        if self.reactor.take_notification() {
            self.counters.wakeups.add(1);
        } else if own_wakeups > 0 && self.reactor.completions().is_none() {
            self.counters.wakeups.add(own_wakeups);
        }
        if self.is_dozing && self.inbound.heard {
            self.on_heard_while_dozing(inbox);
        }
    }

    #[inline(always)]
    pub(in crate::link) fn flush(&mut self) -> Result<(), Error> {
        self.inbound.confirmation.on_turn_ended();
        match self.outbox.has_news() {
            true => self.flush_frames(),
            false => Ok(()),
        }
    }

    /// Pieces have moved, so more are worth spinning for.
    pub(in crate::link) fn on_pieces(&self) {
        self.reactor.on_sent();
    }

    #[inline(never)]
    fn flush_frames(&mut self) -> Result<(), Error> {
        let has_frames = self.outbox.has_frames();
        self.inbound.ring.on_flush(has_frames, &self.outbox.credits);
        self.outbox.flush(&mut *self.queue.endpoint)?;
        if has_frames {
            self.reactor.on_sent();
        }
        if self.is_dozing && (has_frames || self.outbox.blocked) {
            self.plan_ticks(true);
        }
        Ok(())
    }

    /// Posts between turns, when no user's buffer may be dropped and so the link cannot fail. Returns
    /// false if a turn is needed.
    #[inline]
    pub(in crate::link) fn post(&mut self) -> bool {
        if !self.posts_unattended || self.post_failure.is_some() {
            return false;
        }
        if let Err(error) = self.flush_frames() {
            self.post_failure = Some(error);
            self.flag.raise();
        }
        !self.outbox.waits_for_slot() && !self.queue.endpoint.needs_turn()
    }

    /// Ready when there are completions to handle.
    #[inline]
    pub(in crate::link) fn poll_wait(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if self.outbox.poll_slot(cx).is_ready() {
            return Poll::Ready(Ok(()));
        }
        if self.is_routed_turn || self.queue.endpoint.is_quiet(cx) {
            return Poll::Pending;
        }
        self.queue.poll_completions(cx)
    }
}
