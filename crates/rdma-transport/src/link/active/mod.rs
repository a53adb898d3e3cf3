//! The part of a link that holds device resources, and is dropped as soon as the link fails.
//!
//! Teardown never waits for the card to flush its queues, since requests posted after an error may
//! never complete. Dropping this destroys the queue pairs, and only then are the buffers that were
//! posted to them released. What had already arrived is first moved into the link's inbox, which
//! holds no device resource, so that its owner can still read it.

mod goodbye;
mod idle;

use std::{
    collections::VecDeque,
    mem,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::Instant;

use super::{Established, armed_queue::ArmedQueue, confirmation::Confirmation};
use crate::{
    Config, Error, ErrorKind,
    bulk::{Bulk, BulkEvent},
    fabric::Completion,
    packet::{
        credits::Credits,
        keepalive::{Keepalive, LONGEST_TICK},
        recv::Inbox,
        ring::Ring,
        send::Outbox,
    },
    reactor::{Seat, ticker::Ticks},
    stats::Counters,
    wake_flag::WakeFlag,
    wire::packet::{self, Header, kind},
};

/// The shortest keepalive tick gives 400, and a shrinking ring up to 500 more.
const MAX_PINGS_PER_SECOND: u32 = 1000;

pub(crate) struct ActiveLink {
    queue: ArmedQueue,
    pub(crate) outbox: Outbox,
    pub(crate) bulk: Bulk,
    ring: Ring,
    flag: WakeFlag,
    keepalive: Option<Keepalive>,
    ticks: Ticks,
    /// It has asked to sleep through ticks, which holds only until a frame comes or goes.
    pub(crate) is_dozing: bool,
    heard: bool,
    /// The peer has ended the connection on purpose.
    pub(crate) heard_close: bool,
    confirmation: Confirmation,
    pub(in crate::link) peer_always_reads: bool,
    pings: (Instant, u32),
    counters: Arc<Counters>,
    /// Last, so that the reactor outlasts the queue pairs' use of it.
    seat: Seat,
}

impl ActiveLink {
    pub(in crate::link) fn new(
        parts: Established,
        config: &Config,
        counters: Arc<Counters>,
    ) -> Self {
        let device = parts.queue.endpoint.device().clone();
        let keepalive = config
            .keepalive
            .map(|(interval, timeout)| Keepalive::new(interval, timeout));
        let tick = keepalive.as_ref().map_or(LONGEST_TICK, |it| it.tick);
        Self {
            queue: parts.queue,
            bulk: Bulk::new(device, counters.clone()),
            outbox: Outbox::new(
                Credits::new(parts.own_receives, parts.peer_receives),
                parts.bounds,
                parts.seat.slots().clone(),
                counters.clone(),
            ),
            ring: Ring::new(parts.own_key, parts.own_receives),
            flag: WakeFlag::new(),
            keepalive,
            ticks: parts.seat.ticks(tick),
            is_dozing: false,
            heard: false,
            heard_close: false,
            confirmation: Confirmation::default(),
            peer_always_reads: false,
            pings: (Instant::now(), 0),
            counters,
            seat: parts.seat,
        }
    }

    /// Readies it to carry a session, whose counters go on from link to link.
    pub(in crate::link) fn enter_session(&mut self, counters: &Arc<Counters>) {
        self.counters = counters.clone();
        self.outbox.counters = counters.clone();
        self.bulk.queue_pair.counters = counters.clone();
        self.queue.endpoint.watch_path();
        self.flag.raise();
    }

    #[inline]
    pub(in crate::link) fn poll_confirmed(&mut self, cx: &Context<'_>) -> Poll<()> {
        let ping = || self.outbox.urgent = Some(packet::PING);
        self.confirmation.poll(cx, &self.seat, &self.ticks, ping)
    }

    #[inline]
    pub(in crate::link) fn receive(
        &mut self,
        cx: &Context<'_>,
        inbox: &mut Inbox,
        events: &mut VecDeque<BulkEvent>,
    ) -> Result<(), Error> {
        let rare_sources = self.flag.take(cx);
        if let Some(waker) = &rare_sources {
            let cx = &mut Context::from_waker(waker);
            if let Poll::Ready(error) = self.queue.poll_ended(cx) {
                return Err(error);
            }
            self.bulk.queue_pair.poll_events(cx)?;
            self.ticks.set_waker(waker);
        }
        self.reap(inbox)?;
        if self.bulk.is_busy() {
            self.bulk.advance(cx, events)?;
        }
        match rare_sources {
            Some(_) => self.on_ticks(inbox),
            None => Ok(()),
        }
    }

    #[inline]
    fn reap(&mut self, inbox: &mut Inbox) -> Result<(), Error> {
        let reaped = self.queue.reap();
        if !self.queue.completions.is_empty() {
            self.handle_completions(inbox)?;
        }
        reaped?;
        if !self.ring.reposts.is_empty() {
            self.queue.endpoint.post_receives(&mut self.ring.reposts)?;
        }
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
        self.counters.completions.add(completions.len());
        let wakeups = mem::take(&mut self.queue.wakeups);
        self.counters.wakeups.add(match self.seat.completions() {
            Some(_) => self.seat.take_notification().into(),
            None => wakeups,
        });
        for completion in completions.drain(..) {
            match completion {
                Completion::Sent(payload) => self.outbox.on_sent(payload),
                Completion::SentInline(count) => self.outbox.on_sent_inline(count),
                Completion::Received { slot, len } => {
                    match self.outbox.tls {
                        None => self.on_packet(&slot.buffer[..len], inbox)?,
                        Some(_) => self.on_record(&slot.buffer[..len], inbox)?,
                    }
                    self.ring.recycle(slot, &mut self.outbox.credits);
                    if self.keepalive.is_some() && self.ring.wants_ping(&self.outbox.credits) {
                        self.outbox.urgent = Some(packet::PING);
                    }
                }
            }
        }
        self.queue.completions = completions;
        if self.is_dozing && self.heard {
            self.on_heard_while_dozing(inbox);
        }
        Ok(())
    }

    #[inline(never)]
    fn on_record(&mut self, record: &[u8], inbox: &mut Inbox) -> Result<(), Error> {
        let mut tls = self.outbox.tls.take();
        let read = |packet: &[u8]| self.on_packet(packet, inbox);
        let outcome = tls.as_mut().map_or(Ok(()), |tls| tls.decrypt(record, read));
        self.outbox.tls = tls;
        outcome
    }

    #[inline(always)]
    fn on_packet(&mut self, packet: &[u8], inbox: &mut Inbox) -> Result<(), Error> {
        let (header, frames) = Header::decode(packet)?;
        self.outbox.credits.on_packet(header.credits)?;
        self.heard = true;
        self.confirmation.on_packet();
        let is_control = header.flags & !packet::SHORT != 0;
        if is_control {
            self.on_flags(header.flags, frames)?;
        }
        if frames.is_empty() {
            self.outbox.credits.release();
        } else {
            self.counters.copied_bytes.add(frames.len());
            inbox.push(frames);
            let is_short = header.flags & packet::SHORT != 0;
            self.ring
                .on_frames(is_short, &mut self.outbox.credits, self.seat.slots());
        }
        if !is_control && (!frames.is_empty() || self.outbox.blocked) {
            self.seat.on_received();
        }
        Ok(())
    }

    #[cold]
    fn on_flags(&mut self, flags: u16, content: &[u8]) -> Result<(), Error> {
        if flags & packet::CLOSE != 0 {
            self.heard_close = true;
            let text = "the peer closed the connection";
            let reason = String::from_utf8_lossy(&content[..content.len().min(512)]);
            return Err(match reason.is_empty() {
                true => Error::new(ErrorKind::Closed, text),
                false => Error::new(
                    ErrorKind::Disconnected,
                    format!("{text}, saying {reason:?}"),
                ),
            });
        }
        if flags & packet::PING != 0 {
            let (since, count) = &mut self.pings;
            if since.elapsed() >= Duration::from_secs(1) {
                (*since, *count) = (Instant::now(), 0);
            }
            *count += 1;
            if *count > MAX_PINGS_PER_SECOND {
                return Err(Error::protocol("a flood of pings"));
            }
            self.outbox.urgent.get_or_insert(0);
        }
        Ok(())
    }

    #[inline]
    pub(in crate::link) fn flush(&mut self) -> Result<(), Error> {
        if self.bulk.queue_pair.needs_polling || self.bulk.queue_pair.failure_untold {
            self.attend_to_bulk_queue_pair();
        }
        // A frame may tell the peer of a receive, so receives are posted first.
        let has_pieces = self.bulk.is_busy();
        if has_pieces {
            self.bulk.queue_pair.post_receives()?;
        }
        let has_frames = self.outbox.has_frames();
        self.outbox.flush(&mut *self.queue.endpoint)?;
        if has_frames {
            self.ring.run = 0;
            self.seat.on_sent();
        }
        if self.is_dozing && (has_frames || self.outbox.blocked) {
            self.plan_ticks(true);
        }
        if has_pieces {
            self.bulk.queue_pair.post_sends()?;
        }
        Ok(())
    }

    #[cold]
    fn attend_to_bulk_queue_pair(&mut self) {
        let queue_pair = &mut self.bulk.queue_pair;
        if mem::take(&mut queue_pair.needs_polling) {
            self.flag.raise();
        }
        if queue_pair.failure_untold && self.outbox.reserve_frame(0).is_some() {
            queue_pair.failure_untold = !self.outbox.commit_frame(kind::NO_BULK, 0);
        }
    }

    /// Ready when there are completions to handle.
    #[inline]
    pub(in crate::link) fn poll_wait(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if self.bulk.has_news() || self.outbox.poll_slot(cx).is_ready() {
            return Poll::Ready(Ok(()));
        }
        if self.bulk.is_busy() && self.bulk.queue_pair.poll_completions(cx)?.is_ready() {
            return Poll::Ready(Ok(()));
        }
        if self.queue.endpoint.is_quiet(cx) {
            return Poll::Pending;
        }
        self.queue.poll_completions(cx)
    }
}
