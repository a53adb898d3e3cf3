//! An established connection, driven by polling from one task.

mod alarm;
mod credits;
mod inbox;
mod keepalive;
pub(crate) mod lane;
pub(crate) mod lifecycle;
mod live;
pub(crate) mod outbox;
pub(crate) mod port;
mod spin;

use std::{
    fmt, mem,
    net::SocketAddr,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
pub use lane::{LANE_DEPTH, Lane, LaneKey, LaneState, MAX_PIECE};
pub use spin::defer;
use tracing::Span;

use self::{inbox::Inbox, live::Live, outbox::Bounds, port::Port};
use crate::{
    Address, Config, Error, ErrorKind,
    memory::Slot,
    stats::Counters,
    wire::packet::{self, FRAME_HEADER, HEADER, kind},
};

/// The other end of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub(crate) address: Address,
    pub(crate) socket: SocketAddr,
    pub(crate) device: Arc<str>,
}

impl Peer {
    /// Its numeric address, whose scheme shows the fabric in use.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Its IP address and port. A GID reads as an IPv6 address, and `mem://` as loopback.
    pub fn socket_addr(&self) -> SocketAddr {
        self.socket
    }

    /// The local device that reaches it, such as `mlx5_0`; or `tcp`, or `sim`.
    pub fn device(&self) -> &str {
        &self.device
    }
}

/// A queue pair that has seen ESTABLISHED. Nothing else can become a [`Link`], and nothing but
/// a link can send frames.
pub(crate) struct Established {
    /// May hold receives that completed ahead of the event.
    pub(crate) port: Port,
    pub(crate) send_slots: Vec<Slot>,
    pub(crate) own_receives: usize,
    pub(crate) peer_receives: usize,
    pub(crate) bounds: Bounds,
}

/// A connection with no task of its own. Its owner loops over:
///
/// 1. [`receive`](Self::receive), then [`next_frame`](Self::next_frame) until there is none;
/// 2. [`room`](Self::room) and [`commit`](Self::commit) for each frame, then [`flush`](Self::flush);
/// 3. [`poll_wait`](Self::poll_wait).
///
/// Any failure is reported by `next_frame`, after the frames that arrived before it.
pub struct Link {
    live: Option<Box<Live>>,
    failure: Option<Error>,
    inbox: Inbox,
    /// What had landed on the lane when the link failed.
    landed: usize,
    max_frame: usize,
    peer: Peer,
    pub(crate) greeting: Bytes,
    counters: Arc<Counters>,
    span: Span,
}

impl Link {
    pub(crate) fn new(parts: Established, peer: Peer, config: &Config) -> Self {
        let counters = Arc::<Counters>::default();
        Self {
            max_frame: parts.bounds.packet - HEADER - FRAME_HEADER,
            live: Some(Box::new(Live::new(parts, config, counters.clone()))),
            failure: None,
            inbox: Inbox::default(),
            landed: 0,
            peer,
            greeting: Bytes::new(),
            counters,
            span: Span::current(),
        }
    }

    /// The other end.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// What the peer set with [`Config::greeting`].
    pub fn greeting(&self) -> &Bytes {
        &self.greeting
    }

    /// The largest frame that can be sent.
    #[inline]
    pub fn max_frame(&self) -> usize {
        self.max_frame
    }

    /// This connection's counters.
    pub fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    /// The span of this connection.
    pub fn span(&self) -> &Span {
        &self.span
    }

    /// Declares that both sides always read, so a peer that stops returning credits is dead.
    pub fn require_reading(&mut self) {
        if let Some(live) = &mut self.live {
            live.peer_always_reads = true;
        }
    }

    /// The second queue pair, unless the link has failed.
    #[inline]
    pub fn lane(&mut self) -> Option<&mut Lane> {
        self.working().map(|live| &mut live.lane)
    }

    /// How many more receives on the lane have been filled, even if the link then failed.
    #[inline]
    pub fn take_landed(&mut self) -> usize {
        let live = self.live.as_mut().map(|live| &mut live.lane.landed);
        mem::take(&mut self.landed) + live.map_or(0, mem::take)
    }

    pub(crate) fn offer_lane(&mut self, origin: lane::Origin) {
        if let Some(lane) = self.lane() {
            lane.offer(origin);
        }
    }

    #[inline]
    fn working(&mut self) -> Option<&mut Live> {
        self.live.as_deref_mut().filter(|_| self.failure.is_none())
    }

    /// Takes in completions, events and timers.
    #[inline]
    pub fn receive(&mut self, cx: &Context<'_>) {
        if let (Some(live), None) = (&mut self.live, &self.failure)
            && let Err(error) = live.receive(cx, &mut self.inbox)
        {
            self.fail(error);
        }
    }

    /// The next frame that has arrived.
    #[inline]
    pub fn next_frame(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            match self.next_of_any_kind()? {
                None => return Ok(None),
                Some((kind::DATA, content)) => return Ok(Some(content)),
                Some((kind::NO_LANE, _)) => self.lane().into_iter().for_each(Lane::on_peer_failure),
                Some((kind::FIRST_OPTIONAL.., _)) => {}
                Some((kind, _)) => self.abort(Error::protocol(format_args!(
                    "a transport frame of kind {kind}"
                ))),
            }
        }
    }

    #[inline]
    pub(crate) fn next_of_any_kind(&mut self) -> Result<Option<(u8, Bytes)>, Error> {
        if self.inbox.current.is_empty() {
            let Some(packet) = self.inbox.packets.pop_front() else {
                return self.failure.clone().map_or(Ok(None), Err);
            };
            self.inbox.current = packet;
            if let Some(live) = &mut self.live {
                live.outbox.credits.release();
            }
        }
        let frame = packet::split_frame(&mut self.inbox.current);
        frame
            .map(Some)
            .inspect_err(|error| self.abort(error.clone()))
    }

    /// Why the link has failed, if it has. Frames may still be waiting.
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Registered memory to write one frame into, of at least `min` bytes, if a slot and a
    /// credit are in hand. `min` must not exceed [`max_frame`](Self::max_frame).
    #[inline]
    pub fn room(&mut self, min: usize) -> Option<&mut [u8]> {
        debug_assert!(min <= self.max_frame);
        self.working()?.outbox.room(min)
    }

    /// Makes a frame of the first `len` bytes of the last [`room`](Self::room).
    #[inline]
    pub fn commit(&mut self, len: usize) {
        self.commit_as(kind::DATA, len);
    }

    #[inline]
    pub(crate) fn commit_as(&mut self, kind: u8, len: usize) {
        if let Some(live) = &mut self.live {
            live.outbox.commit(kind, len);
        }
    }

    /// Copies a whole frame in. Returns false if it has to wait.
    pub(crate) fn write(&mut self, kind: u8, content: &[u8]) -> bool {
        let Some(room) = self.room(content.len()) else {
            return false;
        };
        room[..content.len()].copy_from_slice(content);
        self.commit_as(kind, content.len());
        true
    }

    /// Has the next flush send a packet that asks for one in return.
    pub(crate) fn ping(&mut self) {
        if let Some(live) = self.working() {
            live.outbox.urgent = Some(packet::PING);
        }
    }

    /// Posts the committed frames, and whatever credits and pings are due.
    #[inline]
    pub fn flush(&mut self) {
        if let Some(Err(error)) = self.working().map(Live::flush) {
            self.fail(error);
        }
    }

    /// Spins or sleeps. Ready means that the loop should go round again at once.
    #[inline]
    pub fn poll_wait(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(live) = self.working()
            && let Err(error) = ready!(live.poll_wait(cx))
        {
            self.fail(error);
        }
        Poll::Ready(())
    }

    /// Fails the link and discards what is unread, which can no longer be trusted.
    #[cold]
    fn abort(&mut self, error: Error) {
        self.inbox = Inbox::default();
        self.failure = Some(error);
    }

    #[cold]
    fn fail(&mut self, mut error: Error) {
        if let Some(mut live) = self.live.take() {
            if !matches!(error.kind(), ErrorKind::Protocol | ErrorKind::Closed) {
                error = live.salvage(&mut self.inbox).err().unwrap_or(error);
            }
            let _ = live.lane.reap();
            self.landed = mem::take(&mut live.lane.landed);
            // A peer at fault is still there, and can be told why.
            self.live = (error.kind() == ErrorKind::Protocol).then_some(live);
        }
        tracing::debug!(parent: &self.span, %error, "the connection ended");
        self.failure = Some(error);
    }

    /// Tells the peer why the connection ends, after the committed frames, and waits for up to
    /// `limit` for it to have heard.
    pub async fn close(&mut self, reason: &str, limit: Duration) -> Result<(), Error> {
        let closed = || Error::new(ErrorKind::Closed, "the connection was closed on this side");
        let failure = self.failure.get_or_insert_with(closed);
        let Some(mut live) = self.live.take() else {
            return match failure.kind() {
                ErrorKind::Closed => Ok(()),
                _ => Err(failure.clone()),
            };
        };
        let outcome = tokio::time::timeout(limit, live.say_goodbye(reason)).await;
        outcome.unwrap_or_else(|_| {
            let text = format!("the peer did not confirm the close within {limit:?}");
            Err(Error::new(ErrorKind::TimedOut, text))
        })
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link")
            .field("peer", &self.peer)
            .field("failure", &self.failure)
            .finish_non_exhaustive()
    }
}
