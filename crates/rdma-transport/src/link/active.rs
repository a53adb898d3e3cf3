//! The part of a link that holds device resources, and is dropped as soon as the link fails.
//!
//! Teardown never waits for the card to flush its queues, since requests posted after an error may
//! never complete. Dropping this destroys the queue pairs, and only then are the buffers that were
//! posted to them released. What had already arrived is first moved into the link's inbox, which
//! holds no device resource, so that its owner can still read it.

use std::{
    collections::VecDeque,
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep};

use super::{
    Established,
    armed_queue::ArmedQueue,
    spin::{Spinner, defer},
    wake_flag::WakeFlag,
};
use crate::{
    Config, Error, ErrorKind,
    bulk::{Bulk, BulkEvent},
    fabric::Completion,
    memory::Slot,
    packet::{
        keepalive::{Keepalive, Observed},
        recv::Inbox,
        send::Outbox,
    },
    stats::Counters,
    wire::packet::{self, Header, kind},
};

/// The shortest keepalive tick gives 400.
const MAX_PINGS_PER_SECOND: u32 = 1000;

pub(super) struct ActiveLink {
    queue: ArmedQueue,
    pub(super) outbox: Outbox,
    pub(super) bulk: Bulk,
    reposts: Vec<Slot>,
    flag: WakeFlag,
    spinner: Spinner,
    keepalive: Option<(Keepalive, Pin<Box<Sleep>>)>,
    heard: bool,
    pub(super) peer_always_reads: bool,
    pings: (Instant, u32),
    counters: Arc<Counters>,
}

impl ActiveLink {
    pub(super) fn new(parts: Established, config: &Config, counters: Arc<Counters>) -> Self {
        let device = parts.queue.endpoint.device().clone();
        let keepalive = config.keepalive.map(|(interval, timeout)| {
            let keepalive = Keepalive::new(interval, timeout);
            let timer = Box::pin(sleep(keepalive.tick));
            (keepalive, timer)
        });
        Self {
            queue: parts.queue,
            spinner: Spinner::new(config.wait, device.limits.spin),
            bulk: Bulk::new(device.clone(), counters.clone()),
            outbox: Outbox::new(
                parts.send_slots,
                (parts.own_receives, parts.peer_receives),
                parts.bounds,
                device,
                counters.clone(),
            ),
            reposts: Vec::new(),
            flag: WakeFlag::new(),
            keepalive,
            heard: false,
            peer_always_reads: false,
            pings: (Instant::now(), 0),
            counters,
        }
    }

    #[inline]
    pub(super) fn receive(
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
        }
        self.reap(inbox)?;
        if self.bulk.is_busy() {
            self.bulk.advance(cx, events)?;
        }
        match &rare_sources {
            Some(waker) => self.poll_keepalive(&mut Context::from_waker(waker), inbox),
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
        if !self.reposts.is_empty() {
            self.queue.endpoint.post_receives(&mut self.reposts)?;
        }
        Ok(())
    }

    /// Takes in what arrived before the end. It still counts, and may say why the end came.
    pub(super) fn salvage(&mut self, inbox: &mut Inbox) -> Result<(), Error> {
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
        self.counters
            .wakeups
            .add(mem::take(&mut self.queue.wakeups));
        for completion in completions.drain(..) {
            match completion {
                Completion::Sent(payload) => self.outbox.on_sent(payload),
                Completion::Received { slot, len } => {
                    self.on_packet(&slot.buffer[..len], inbox)?;
                    self.reposts.push(slot);
                }
            }
        }
        self.queue.completions = completions;
        Ok(())
    }

    #[inline]
    fn on_packet(&mut self, packet: &[u8], inbox: &mut Inbox) -> Result<(), Error> {
        let (header, frames) = Header::decode(packet)?;
        self.outbox.credits.on_packet(header.credits)?;
        self.heard = true;
        if header.flags != 0 {
            self.on_flags(header.flags, frames)?;
        }
        if frames.is_empty() {
            self.outbox.credits.release();
        } else {
            self.counters.copied_bytes.add(frames.len());
            inbox.push(frames);
        }
        if header.flags == 0 && (!frames.is_empty() || self.outbox.blocked) {
            self.spinner.on_traffic();
        }
        Ok(())
    }

    #[cold]
    fn on_flags(&mut self, flags: u16, content: &[u8]) -> Result<(), Error> {
        if flags & packet::CLOSE != 0 {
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

    fn poll_keepalive(&mut self, cx: &mut Context<'_>, inbox: &Inbox) -> Result<(), Error> {
        let Some((keepalive, timer)) = &mut self.keepalive else {
            return Ok(());
        };
        while timer.as_mut().poll(cx).is_ready() {
            timer.as_mut().reset(Instant::now() + keepalive.tick);
            let moved = mem::take(&mut self.outbox.moved);
            let observed = Observed {
                heard: mem::take(&mut self.heard),
                peer_is_starved: !inbox.packets.is_empty()
                    && !self.peer_always_reads
                    && self.outbox.credits.peer_is_starved(),
                stalled: self.peer_always_reads && self.outbox.is_stuck() && !moved,
            };
            if keepalive.on_tick(observed)? {
                self.outbox.urgent = Some(packet::PING);
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn flush(&mut self) -> Result<(), Error> {
        if self.bulk.queue_pair.needs_polling || self.bulk.queue_pair.failure_untold {
            self.attend_to_bulk_queue_pair();
        }
        // A frame may tell the peer of a receive, so receives are posted first.
        let has_pieces = self.bulk.is_busy();
        if has_pieces {
            self.bulk.queue_pair.post_receives()?;
        }
        let has_frames = self.outbox.has_frames();
        self.outbox.seal_pending();
        self.outbox.post(&mut *self.queue.endpoint)?;
        if has_frames {
            self.spinner.on_traffic();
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
    pub(super) fn poll_wait(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if self.bulk.has_news() {
            return Poll::Ready(Ok(()));
        }
        if self.spinner.should_spin() {
            // A software device does its work on the CPUs that we would be hogging.
            std::thread::yield_now();
            self.queue.reap()?;
            if !self.queue.completions.is_empty() {
                return Poll::Ready(Ok(()));
            }
            defer(cx);
            return Poll::Pending;
        }
        self.outbox.return_loan();
        if self.bulk.is_busy() && self.bulk.queue_pair.poll_completions(cx)?.is_ready() {
            return Poll::Ready(Ok(()));
        }
        self.queue.poll_completions(cx)
    }

    /// Sends the last packet, and waits for the peer to hang up, which shows that it arrived.
    pub(super) async fn say_goodbye(&mut self, reason: &str) -> Result<(), Error> {
        self.keepalive = None;
        // The last frames may ask for pieces whose receives no flush has posted.
        self.bulk.queue_pair.post_receives()?;
        let mut unread = Inbox::default();
        let mut said = false;
        let error = std::future::poll_fn(|cx| -> Poll<Result<(), Error>> {
            loop {
                // The goodbye goes first: a peer that broke the protocol may do so again.
                if !said {
                    self.outbox.seal_pending();
                    said = self.outbox.seal_close(reason);
                    self.outbox.post(&mut *self.queue.endpoint)?;
                }
                if let Poll::Ready(error) = self.queue.poll_ended(cx) {
                    return Poll::Ready(Err(error));
                }
                std::task::ready!(self.queue.poll_completions(cx))?;
                if said {
                    self.queue.completions.retain(is_close);
                }
                self.handle_completions(&mut unread)?;
                self.queue.endpoint.post_receives(&mut self.reposts)?;
                for _ in unread.packets.drain(..) {
                    self.outbox.credits.release();
                }
            }
        })
        .await;
        error.or_else(|error| match error.kind() {
            ErrorKind::Closed => Ok(()),
            ErrorKind::Disconnected if said => Ok(()),
            _ => Err(error),
        })
    }
}

fn is_close(completion: &Completion) -> bool {
    let Completion::Received { slot, len } = completion else {
        return false;
    };
    Header::decode(&slot.buffer[..*len]).is_ok_and(|(header, _)| header.flags & packet::CLOSE != 0)
}
