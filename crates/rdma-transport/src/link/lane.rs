//! The second queue pair, on which attachments move between the users' own buffers.
//!
//! It has no credits: the layer above sends a piece only after hearing that its receive is
//! posted. Receives match in order, so pieces must be queued in the order that was asked for.

use std::{
    collections::VecDeque,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures::future::BoxFuture;
use tokio::time::{Sleep, sleep};

use super::{lifecycle::Side, port::Port};
use crate::{
    Error, ErrorKind,
    fabric::{Completion, Depths, Payload},
    memory::{Buffer, Device, Key, Limits, Slot},
    stats::Counters,
};

/// The most receives that either side has posted on a lane.
pub const LANE_DEPTH: usize = 32;
/// The largest piece.
pub const MAX_PIECE: usize = 1 << 20;
/// The wire is shared with small calls, which wait behind whatever is in flight.
const MAX_BYTES_IN_FLIGHT: usize = 2 << 20;

pub(crate) fn depths(limits: &Limits) -> Depths {
    let depth = LANE_DEPTH
        .min(limits.max_queue_depth)
        .min(limits.max_completions / 2);
    Depths {
        send: depth,
        receive: depth,
    }
}

/// Whether pieces can move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneState {
    /// Not yet; [`Lane::open`] asks for it.
    Pending,
    /// They can.
    Open,
    /// Not on this connection.
    Unavailable,
}

/// Proof that some bytes are registered with the connection's device.
#[derive(Clone, Debug)]
pub struct LaneKey(Key);

/// How a lane comes about: the connector makes it, and the listener waits for it.
pub(crate) struct Origin {
    pub(crate) side: Side,
    pub(crate) port: BoxFuture<'static, Result<Port, Error>>,
    /// How long a listener that needs the lane waits for it.
    pub(crate) patience: Duration,
}

/// The second queue pair of a [`Link`](super::Link).
pub struct Lane {
    state: LaneState,
    origin: Option<Origin>,
    wanted: bool,
    give_up: Option<Pin<Box<Sleep>>>,
    pub(super) needs_attention: bool,
    /// The peer has to be told that there will be no lane.
    pub(super) failure_untold: bool,
    port: Option<Port>,
    depth: usize,
    queued: VecDeque<Payload>,
    batch: Vec<Payload>,
    sends_in_flight: usize,
    bytes_in_flight: usize,
    staged: Vec<Slot>,
    /// Receives that are staged or posted, and those that are filled and not yet reported.
    expected: usize,
    pub(super) landed: usize,
    device: Arc<Device>,
    counters: Arc<Counters>,
}

impl Lane {
    pub(super) fn new(device: Arc<Device>, counters: Arc<Counters>) -> Self {
        Self {
            state: LaneState::Unavailable,
            origin: None,
            wanted: false,
            give_up: None,
            needs_attention: false,
            failure_untold: false,
            port: None,
            depth: depths(&device.limits).receive,
            queued: VecDeque::new(),
            batch: Vec::new(),
            sends_in_flight: 0,
            bytes_in_flight: 0,
            staged: Vec::new(),
            expected: 0,
            landed: 0,
            device,
            counters,
        }
    }

    pub(super) fn offer(&mut self, origin: Origin) {
        self.state = LaneState::Pending;
        self.origin = Some(origin);
        self.needs_attention = true;
    }

    /// Whether pieces can move.
    pub fn state(&self) -> LaneState {
        self.state
    }

    /// Starts making the lane, unless that has begun. The task is woken when the state changes.
    pub fn open(&mut self) {
        self.needs_attention |= !self.wanted;
        self.wanted = true;
    }

    /// An offer has been made, which the peer may never take. A connector opens the lane now, for
    /// the listener that may come to wait for it; a listener has nothing to wait for yet.
    pub fn anticipate(&mut self) {
        if self
            .origin
            .as_ref()
            .is_some_and(|origin| origin.side == Side::Active)
        {
            self.open();
        }
    }

    /// The key for `bytes`, or `None` if they cannot be registered and so must be copied.
    pub fn poll_key(&self, cx: &Context<'_>, bytes: &[u8]) -> Poll<Option<LaneKey>> {
        let key = self.device.poll_key(cx, bytes, warn_of_copying);
        key.map(|key| key.map(LaneKey))
    }

    /// How many more receives can be posted now.
    pub fn receive_room(&self) -> usize {
        match self.state {
            LaneState::Open => self.depth - self.expected,
            _ => 0,
        }
    }

    /// Posts a receive, ahead of any frame of the same flush. The piece must fill `buffer`,
    /// which is dropped once it has, or once the queue pair is gone.
    pub fn receive(&mut self, buffer: Buffer, key: &LaneKey) {
        debug_assert!(self.receive_room() > 0 && buffer.len() <= MAX_PIECE);
        let key = key.0.clone();
        self.expected += 1;
        self.staged.push(Slot { buffer, key });
    }

    /// Queues a piece that the peer has posted a receive for.
    pub fn send(&mut self, bytes: Bytes, key: &LaneKey) -> Result<(), Error> {
        if self.queued.len() >= LANE_DEPTH {
            return Err(Error::protocol(
                "it asked for more pieces than it can have receives for",
            ));
        }
        if self.state == LaneState::Unavailable && self.origin.is_some() {
            // We had given up, but the peer has the lane, so our side of it is about to open.
            (self.state, self.give_up, self.wanted) = (LaneState::Pending, None, false);
        }
        self.open();
        let key = key.0.clone();
        self.queued.push_back(Payload::Shared { bytes, key });
        Ok(())
    }

    /// Whether no piece is on its way in either direction.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.sends_in_flight == 0 && self.queued.is_empty() && self.expected == 0
    }

    pub(super) fn on_peer_failure(&mut self) {
        if self.state == LaneState::Pending {
            self.state = LaneState::Unavailable;
        }
    }

    /// Drives the opening, and watches for the end.
    pub(super) fn poll_events(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        if let Some(origin) = &mut self.origin
            && (self.wanted || origin.side == Side::Passive)
        {
            match origin.port.as_mut().poll(cx) {
                Poll::Ready(outcome) => {
                    let active = origin.side == Side::Active;
                    (self.origin, self.give_up) = (None, None);
                    self.on_opened(outcome);
                    self.failure_untold = active && self.port.is_none();
                }
                Poll::Pending if self.wanted && self.state == LaneState::Pending => {
                    let timer = self
                        .give_up
                        .get_or_insert_with(|| Box::pin(sleep(origin.patience)));
                    if origin.side == Side::Passive && timer.as_mut().poll(cx).is_ready() {
                        self.state = LaneState::Unavailable;
                    }
                }
                Poll::Pending => {}
            }
        }
        match self.port.as_mut().map(|port| port.poll_ended(cx)) {
            Some(Poll::Ready(error)) => Err(on_lane(error)),
            _ => Ok(()),
        }
    }

    fn on_opened(&mut self, outcome: Result<Port, Error>) {
        match outcome {
            Ok(port) => {
                tracing::debug!("the second queue pair is open");
                self.port = Some(port);
                self.state = LaneState::Open;
            }
            Err(error) => {
                // A listener that closes fails every lane that it had promised, needed or not.
                if self.wanted {
                    tracing::warn!(%error, "no second queue pair; attachments will be copied");
                }
                self.state = LaneState::Unavailable;
            }
        }
    }

    pub(super) fn reap(&mut self) -> Result<(), Error> {
        let Some(port) = &mut self.port else {
            return Ok(());
        };
        let reaped = port.reap().map_err(on_lane);
        self.counters.completions.add(port.completions.len());
        self.counters.wakeups.add(std::mem::take(&mut port.wakeups));
        for completion in port.completions.drain(..) {
            match completion {
                Completion::Received { slot, len } if len != slot.buffer.len() => {
                    return Err(Error::protocol(format_args!(
                        "it sent a piece of {len} B where {} B were asked for",
                        slot.buffer.len()
                    )));
                }
                Completion::Received { len, .. } => {
                    self.counters.direct_bytes.add(len);
                    self.expected -= 1;
                    self.landed += 1;
                }
                Completion::Sent(payload) => {
                    let len = payload.map_or(0, |payload| payload.bytes().len());
                    self.counters.direct_bytes.add(len);
                    self.bytes_in_flight -= len;
                    self.sends_in_flight -= 1;
                }
            }
        }
        reaped
    }

    pub(super) fn post_receives(&mut self) -> Result<(), Error> {
        match &mut self.port {
            Some(port) if !self.staged.is_empty() => port
                .endpoint
                .post_receives(&mut self.staged)
                .map_err(on_lane),
            _ => Ok(()),
        }
    }

    pub(super) fn post_sends(&mut self) -> Result<(), Error> {
        let Some(port) = &mut self.port else {
            if self.state == LaneState::Unavailable && !self.queued.is_empty() {
                let text = "the peer waits for an attachment on a queue pair that did not open";
                return Err(Error::new(ErrorKind::Disconnected, text));
            }
            return Ok(());
        };
        while self.sends_in_flight < self.depth
            && self.bytes_in_flight < MAX_BYTES_IN_FLIGHT
            && let Some(piece) = self.queued.pop_front()
        {
            self.sends_in_flight += 1;
            self.bytes_in_flight += piece.bytes().len();
            // Each is signalled: the memory is the caller's, who may be waiting for it.
            self.batch.push(piece);
            self.counters.sends.add(1);
            self.counters.doorbells.add(1);
            port.endpoint
                .post_sends(&mut self.batch, true)
                .map_err(on_lane)?;
        }
        Ok(())
    }

    pub(super) fn poll_completions(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        match &mut self.port {
            Some(port) => port.poll_completions(cx).map_err(on_lane),
            None => Poll::Pending,
        }
    }
}

/// Warns once: under a tight limit this happens with every large buffer.
fn warn_of_copying(device: &str, error: &Error) {
    static FIRST: std::sync::Once = std::sync::Once::new();
    FIRST.call_once(|| tracing::warn!(device, %error, "unregistered buffers will be copied"));
    tracing::debug!(device, %error, "a buffer could not be registered");
}

fn on_lane(error: Error) -> Error {
    error.context("on the second queue pair")
}

impl fmt::Debug for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lane").field(&self.state).finish()
    }
}
