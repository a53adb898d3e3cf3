//! The second queue pair: opening it when it is first needed, and posting pieces on it.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures::future::BoxFuture;
use tokio::time::{Sleep, sleep};

use super::{CopyReason, staging::Staging};
use crate::{
    Error, ErrorKind,
    fabric::{Completion, Depths, Payload},
    link::armed_queue::ArmedQueue,
    memory::{Buffer, Device, Key, Limits, Slot},
    stats::Counters,
    wire::Side,
};

/// The most receives that either side has posted.
pub(super) const MAX_DEPTH: usize = 32;
/// The wire is shared with small calls, which wait behind whatever is in flight.
const MAX_BYTES_IN_FLIGHT: usize = 2 << 20;
/// Pieces share a doorbell and a completion until they come to this much.
const BATCH_BYTES: usize = 128 << 10;

pub(crate) fn depths(limits: &Limits) -> Depths {
    let depth = MAX_DEPTH
        .min(limits.max_queue_depth)
        .min(limits.max_completions / 2);
    Depths {
        send: depth,
        receive: depth,
    }
}

/// Whether pieces can move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Not yet; [`BulkQueuePair::open`] asks for it.
    Pending,
    Open,
    /// Not on this connection.
    Unavailable,
}

/// What the peer has posted one receive for.
pub(crate) enum Piece {
    InPlace(Bytes, Key),
    /// With their total size. They are copied when their turn comes.
    Staged(Vec<Bytes>, usize),
}

/// How the queue pair comes about: the connector makes it, and the listener waits for it.
pub(crate) struct Opener {
    pub(crate) side: Side,
    pub(crate) queue: BoxFuture<'static, Result<ArmedQueue, Error>>,
    /// How long a listener that needs the queue pair waits for it.
    pub(crate) timeout: Duration,
}

pub(crate) struct BulkQueuePair {
    state: State,
    opener: Option<Opener>,
    wanted: bool,
    give_up: Option<Pin<Box<Sleep>>>,
    /// `poll_events` has to be called, though nothing has woken the task for it.
    pub(crate) needs_polling: bool,
    /// The peer has to be told that the queue pair did not open.
    pub(crate) failure_untold: bool,
    queue: Option<ArmedQueue>,
    depth: usize,
    queued: VecDeque<Piece>,
    staging: Staging,
    batch: Vec<Payload>,
    sends_in_flight: usize,
    bytes_in_flight: usize,
    unposted: Vec<Slot>,
    /// Receives that have yet to be filled, the unposted ones included.
    expected: usize,
    /// A piece was of the wrong size. Pieces are matched by order alone, so no later one may count.
    is_out_of_step: bool,
    device: Arc<Device>,
    pub(crate) counters: Arc<Counters>,
}

impl BulkQueuePair {
    pub(crate) fn new(device: Arc<Device>, counters: Arc<Counters>) -> Self {
        Self {
            state: State::Unavailable,
            opener: None,
            wanted: false,
            give_up: None,
            needs_polling: false,
            failure_untold: false,
            queue: None,
            depth: depths(&device.limits).receive,
            queued: VecDeque::new(),
            staging: Staging::default(),
            batch: Vec::new(),
            sends_in_flight: 0,
            bytes_in_flight: 0,
            unposted: Vec::new(),
            expected: 0,
            is_out_of_step: false,
            device,
            counters,
        }
    }

    pub(crate) fn allow(&mut self, opener: Opener) {
        self.state = State::Pending;
        self.opener = Some(opener);
        self.needs_polling = true;
    }

    pub(super) fn state(&self) -> State {
        self.state
    }

    /// Starts making the queue pair, unless that has begun. The task is woken when the state changes.
    pub(crate) fn open(&mut self) {
        self.needs_polling |= !self.wanted;
        self.wanted = true;
    }

    /// A transfer is prepared, which the peer may never take. A connector opens the queue pair now,
    /// for the listener that may come to wait for it; a listener has nothing to wait for yet.
    pub(crate) fn anticipate(&mut self) {
        if self
            .opener
            .as_ref()
            .is_some_and(|opener| opener.side == Side::Active)
        {
            self.open();
        }
    }

    pub(super) fn poll_key(&self, cx: &Context<'_>, bytes: &[u8]) -> Poll<Result<Key, CopyReason>> {
        poll_key(&self.device, cx, bytes)
    }

    pub(super) fn poll_staging(&mut self, cx: &Context<'_>) -> Poll<Result<(), CopyReason>> {
        self.staging.poll_ready(cx, &self.device)
    }

    /// Gives the staging memory back to its pool, unless a piece may still need it.
    pub(super) fn release_staging(&mut self) {
        if self.sends_in_flight == 0 && self.queued.is_empty() {
            self.staging = Staging::None;
        }
    }

    /// The most receives that can be posted.
    pub(super) fn depth(&self) -> usize {
        self.depth
    }

    /// Posts a receive, ahead of any frame of the same flush. The piece must fill `buffer`,
    /// which is dropped once it has, or once the queue pair is gone.
    pub(super) fn receive(&mut self, buffer: Buffer, key: Key) {
        self.expected += 1;
        self.unposted.push(Slot::new(buffer, key));
    }

    /// Queues a piece that the peer has posted a receive for.
    pub(crate) fn send(&mut self, piece: Piece) -> Result<(), Error> {
        if self.queued.len() >= MAX_DEPTH {
            return Err(Error::protocol(
                "it asked for more pieces than it can have receives for",
            ));
        }
        if self.state == State::Unavailable && self.opener.is_some() {
            // We had given up, but the peer has its side, so ours is about to open.
            (self.state, self.give_up, self.wanted) = (State::Pending, None, false);
        }
        self.open();
        self.queued.push_back(piece);
        Ok(())
    }

    /// Whether no piece is on its way in either direction.
    pub(crate) fn is_idle(&self) -> bool {
        self.sends_in_flight == 0 && self.queued.is_empty() && self.expected == 0
    }

    pub(crate) fn on_peer_failure(&mut self) {
        if self.state == State::Pending {
            self.state = State::Unavailable;
        }
    }

    /// Drives the opening, and watches for the end.
    pub(crate) fn poll_events(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        if let Some(opener) = &mut self.opener
            && (self.wanted || opener.side == Side::Passive)
        {
            match opener.queue.as_mut().poll(cx) {
                Poll::Ready(outcome) => {
                    let active = opener.side == Side::Active;
                    (self.opener, self.give_up) = (None, None);
                    self.on_opened(outcome);
                    self.failure_untold = active && self.queue.is_none();
                }
                Poll::Pending if self.wanted && self.state == State::Pending => {
                    let timer = self
                        .give_up
                        .get_or_insert_with(|| Box::pin(sleep(opener.timeout)));
                    if opener.side == Side::Passive && timer.as_mut().poll(cx).is_ready() {
                        self.state = State::Unavailable;
                    }
                }
                Poll::Pending => {}
            }
        }
        match self.queue.as_mut().map(|queue| queue.poll_ended(cx)) {
            Some(Poll::Ready(error)) => Err(in_context(error)),
            _ => Ok(()),
        }
    }

    fn on_opened(&mut self, outcome: Result<ArmedQueue, Error>) {
        match outcome {
            Ok(queue) => {
                tracing::debug!("the second queue pair is open");
                self.queue = Some(queue);
                self.state = State::Open;
            }
            Err(error) => {
                // A listener that closes fails every queue pair that it had promised, needed or not.
                if self.wanted {
                    tracing::warn!(%error, "no second queue pair; attachments will be copied");
                }
                self.state = State::Unavailable;
            }
        }
    }

    /// Calls `on_filled` for each receive that has been filled.
    pub(super) fn reap(&mut self, mut on_filled: impl FnMut()) -> Result<(), Error> {
        let (Some(queue), false) = (&mut self.queue, self.is_out_of_step) else {
            return Ok(());
        };
        let reaped = queue.reap().map_err(in_context);
        self.counters.completions.add(queue.completions.len());
        self.counters
            .wakeups
            .add(std::mem::take(&mut queue.wakeups));
        for completion in queue.completions.drain(..) {
            match completion {
                Completion::Received { slot, len } if len != slot.buffer.len() => {
                    self.is_out_of_step = true;
                    return Err(Error::protocol(format_args!(
                        "it sent a piece of {len} B where {} B were asked for",
                        slot.buffer.len()
                    )));
                }
                Completion::Received { slot, len } => {
                    // First, since it may be the last part of a buffer that is about to be handed over.
                    drop(slot);
                    self.counters.direct_bytes.add(len);
                    self.expected -= 1;
                    on_filled();
                }
                Completion::SentInline(count) => self.sends_in_flight -= count,
                Completion::Sent(payload) => {
                    let len = payload.bytes().len();
                    match payload {
                        Payload::Slot { slot, .. } => self.staging.put_back(slot),
                        Payload::Shared { .. } => self.counters.direct_bytes.add(len),
                    }
                    self.bytes_in_flight -= len;
                    self.sends_in_flight -= 1;
                }
            }
        }
        reaped
    }

    pub(crate) fn post_receives(&mut self) -> Result<(), Error> {
        match &mut self.queue {
            Some(queue) if !self.unposted.is_empty() => queue
                .endpoint
                .post_receives(&mut self.unposted)
                .map_err(in_context),
            _ => Ok(()),
        }
    }

    pub(crate) fn post_sends(&mut self) -> Result<(), Error> {
        if self.queued.is_empty() {
            return Ok(());
        } else if self.queue.is_none() && self.state == State::Unavailable {
            let text = "the peer waits for an attachment on a queue pair that did not open";
            return Err(Error::new(ErrorKind::Disconnected, text));
        }
        while self.queue.is_some() {
            let full_at = self.bytes_in_flight + BATCH_BYTES;
            while self.bytes_in_flight < full_at
                && let Some(payload) = self.next_payload()
            {
                self.sends_in_flight += 1;
                self.bytes_in_flight += payload.bytes().len();
                self.batch.push(payload);
            }
            let Some(queue) = self.queue.as_mut().filter(|_| !self.batch.is_empty()) else {
                break;
            };
            self.counters.sends.add(self.batch.len());
            self.counters.doorbells.add(1);
            // Always signalled: the memory is the caller's, who may be waiting for it.
            let posted = queue.endpoint.post_sends(&mut self.batch, true);
            posted.map_err(in_context)?;
        }
        Ok(())
    }

    /// The next piece, if there is room to send it.
    fn next_payload(&mut self) -> Option<Payload> {
        if self.sends_in_flight >= self.depth || self.bytes_in_flight >= MAX_BYTES_IN_FLIGHT {
            return None;
        }
        match self.queued.pop_front()? {
            Piece::InPlace(bytes, key) => Some(Payload::Shared { bytes, key }),
            Piece::Staged(parts, len) => {
                let Some(slot) = self.staging.fill(&parts) else {
                    self.queued.push_front(Piece::Staged(parts, len));
                    return None;
                };
                self.counters.copied_bytes.add(len);
                Some(Payload::Slot { slot, len })
            }
        }
    }

    pub(crate) fn poll_completions(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        match &mut self.queue {
            Some(queue) => queue.poll_completions(cx).map_err(in_context),
            None => Poll::Pending,
        }
    }
}

/// The key for `bytes`, or why they have to be copied.
pub(super) fn poll_key(
    device: &Arc<Device>,
    cx: &Context<'_>,
    bytes: &[u8],
) -> Poll<Result<Key, CopyReason>> {
    device.poll_key(cx, bytes, warn_of_copying)
}

/// Warns once: under a tight limit this happens with every large buffer.
fn warn_of_copying(device: &str, error: &Error) {
    static FIRST: std::sync::Once = std::sync::Once::new();
    FIRST.call_once(|| tracing::warn!(device, %error, "unregistered buffers will be copied"));
    tracing::debug!(device, %error, "a buffer could not be registered");
}

fn in_context(error: Error) -> Error {
    error.context("on the second queue pair")
}
