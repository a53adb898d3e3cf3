//! A connection with no task of its own, to build a protocol on.
//!
//! The links of a runtime share a task that polls the device and keeps time. Beyond that, a [`Link`]
//! does nothing unless its owner polls it, from one task, in a loop:
//!
//! 1. [`receive`](Link::receive) takes in what has happened. Read it with
//!    [`next_bulk_event`](Link::next_bulk_event) and [`next_frame`](Link::next_frame).
//! 2. [`reserve_frame`](Link::reserve_frame) and [`commit_frame`](Link::commit_frame) write a frame
//!    straight into registered memory, and [`flush`](Link::flush) posts what was written.
//! 3. [`poll_wait`](Link::poll_wait) waits until there may be more to do.
//!
//! ```
//! use std::{future::poll_fn, task::{Poll, ready}};
//!
//! use futures::{SinkExt, TryStreamExt};
//! use rdma_transport::{Config, Connector, Error, Listener, link::Link};
//!
//! /// Sends every frame back, until the link ends.
//! async fn echo(mut link: Link) -> Result<(), Error> {
//!     let mut unanswered = None;
//!     poll_fn(|cx| loop {
//!         link.receive(cx);
//!         loop {
//!             if unanswered.is_none() {
//!                 unanswered = link.next_frame()?;
//!             }
//!             let Some(frame) = &unanswered else { break };
//!             let Some(space) = link.reserve_frame(frame.len()) else {
//!                 // `next_frame` is not called while this waits, so look for the end here.
//!                 link.failure().cloned().map_or(Ok(()), Err)?;
//!                 break;
//!             };
//!             space[..frame.len()].copy_from_slice(frame);
//!             link.commit_frame(frame.len());
//!             unanswered = None;
//!         }
//!         link.flush();
//!         ready!(link.poll_wait(cx));
//!     })
//!     .await
//! }
//!
//! # #[tokio::main] async fn main() -> Result<(), Error> {
//! let mut listener = Listener::bind("mem://link", Config::new()).await?;
//! tokio::spawn(async move { echo(listener.accept().await.accept().link().await?).await });
//! let mut client = Connector::new(Config::new()).connect("mem://link").await?;
//! client.send("hello".into()).await?;
//! assert_eq!(client.try_next().await?.unwrap(), "hello");
//! # Ok(()) }
//! ```
//!
//! # Attaching
//!
//! A task for each link costs a wake-up for each packet, often across cores. A link can instead be
//! [attached](Link::attach) to a [`Driver`], which goes round the same loop whenever the shared task
//! has something for it. Between those turns, any thread that holds the driver's lock may
//! [`write_frame`](Link::write_frame), and then [`post`](Link::post) or
//! [`wake_driver`](Link::wake_driver). [`Connection`](crate::Connection) and `rdma-rpc` work so.
//!
//! # Bulk transfers
//!
//! A transfer moves bytes from the sender's [`Buffer`](crate::memory::Buffer)s into the receiver's, without a copy, on a
//! second queue pair. It goes in pieces, and a piece may be sent only once its receive is posted.
//! The link keeps the pieces in order. Your protocol carries the news between the two sides, in
//! frames of its own design, and names each transfer by an id of its choice:
//!
//! | Sender | Your frame | Receiver |
//! |---|---|---|
//! | [`prepare_send`](Link::prepare_send), then [`SendPrepared`](BulkEvent::SendPrepared) | its `sizes` → | [`receive_into`](Link::receive_into) |
//! | [`send_piece`](Link::send_piece) | ← the size of a piece | each [`Posted`](BulkEvent::Posted), in order |
//! | | | [`Received`](BulkEvent::Received) |
//! | [`cancel_send`](Link::cancel_send) | ← no more is wanted | [`cancel_receive`](Link::cancel_receive), then [`ReceiveCancelled`](BulkEvent::ReceiveCancelled) |
//!
//! A posted receive cannot be taken back, and receives are filled in order. So **every `Posted` must
//! reach the sender and be answered with `send_piece`**, in order, even for a cancelled transfer.
//! Otherwise the next transfer's bytes land in this one's buffers.
//!
//! Each of the sender's segments takes its own path: small or unregistered ones are copied through
//! registered memory, and the others are not touched. Either side may find that it cannot move pieces
//! at all, as on `tcp://`, with TLS or without locked memory. The data then has to go in frames.

pub(crate) mod active;
pub(crate) mod armed_queue;
mod attached;
mod confirmation;
pub(crate) mod lifecycle;
mod resumption;
mod transfers;

use std::{
    collections::VecDeque,
    fmt,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use tracing::Span;

use self::{active::ActiveLink, armed_queue::ArmedQueue};
use crate::{
    Config, Error, ErrorKind, Peer,
    bulk::queue_pair::Opener,
    fabric::Routed,
    memory::Key,
    packet::{recv::Inbox, send::Bounds},
    reactor::{ReactorHandle, Running, member::Membership},
    session::resumable::Resumable,
    wire::{
        packet::{self, FRAME_HEADER, HEADER, kind},
        session::out_of_turn,
    },
};
pub use crate::{
    bulk::{BulkEvent, CopyReason},
    memory::footprint::Footprint,
    reactor::{
        member::{CallerSpin, InStandstill},
        turn::{Driver, Serving, Turn},
    },
    stats::Counters,
};

/// A queue pair that has seen ESTABLISHED. Nothing else can become a [`Link`], and nothing but
/// a link can send frames.
pub(crate) struct Established {
    /// May hold receives that completed ahead of the event.
    pub(crate) queue: ArmedQueue,
    pub(crate) reactor: ReactorHandle,
    /// The key of the receive slots that the link keeps for good.
    pub(crate) own_key: Key,
    /// The most receives that each side posts.
    pub(crate) own_receives: usize,
    pub(crate) peer_receives: usize,
    pub(crate) bounds: Bounds,
}

/// An established connection that its owner drives, as the [module](self) describes.
///
/// Get one from [`Connecting::link`](crate::Connecting::link). Dropping it disconnects at once,
/// without blocking, and its buffers are released when the card has finished with them.
pub struct Link {
    /// Gone while the link is suspended, and once it has failed unless the peer can still be told why.
    active: Option<Box<ActiveLink>>,
    session: Option<Box<Resumable>>,
    failure: Option<Error>,
    inbox: Inbox,
    bulk_events: VecDeque<BulkEvent>,
    max_frame: usize,
    peer_always_reads: bool,
    peer: Peer,
    pub(crate) greeting: Bytes,
    counters: Arc<Counters>,
    span: Span,
    /// The count of copied bytes at the end of the last turn.
    copied_before: u64,
    membership: Option<Membership>,
    /// That of its present or last connection.
    reactor: Arc<Running>,
}

impl Link {
    pub(crate) fn new(parts: Established, peer: Peer, config: &Config) -> Self {
        let counters = Arc::<Counters>::default();
        Self {
            max_frame: parts.bounds.packet - HEADER - FRAME_HEADER,
            copied_before: 0,
            membership: None,
            reactor: parts.reactor.running().clone(),
            active: Some(Box::new(ActiveLink::new(parts, config, counters.clone()))),
            session: None,
            failure: None,
            inbox: Inbox::default(),
            bulk_events: VecDeque::new(),
            peer_always_reads: false,
            peer,
            greeting: Bytes::new(),
            counters,
            span: Span::current(),
        }
    }

    /// The other end. In a session, it changes with the connection.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// What the peer set with [`Config::greeting`].
    pub fn peer_greeting(&self) -> &Bytes {
        &self.greeting
    }

    /// The largest frame that can be sent. It never changes.
    #[inline]
    pub fn max_frame_size(&self) -> usize {
        self.max_frame
    }

    /// This connection's counters, which outlive it.
    pub fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    /// The span that this connection's events are logged in.
    #[doc(hidden)]
    pub fn span(&self) -> &Span {
        &self.span
    }

    /// Declares that your protocol reads every frame as it comes, on both sides. Keepalive then
    /// gives up a peer that answers pings but has stopped reading.
    #[doc(hidden)]
    pub fn require_reading(&mut self) {
        self.peer_always_reads = true;
        if let Some(active) = &mut self.active {
            active.peer_always_reads = true;
        }
    }

    pub(crate) fn allow_bulk(&mut self, opener: Opener) {
        if let Some(active) = self.working() {
            active.bulk.queue_pair.allow(opener);
        }
    }

    /// Ends a TLS handshake. A frame that is still unread came in the clear, so anyone may have sent it.
    #[cfg(feature = "tls")]
    pub(crate) fn begin_tls(&mut self, records: crate::tls::Records) -> Result<(), Error> {
        if self.next_of_any_kind()?.is_some() {
            return Err(Error::protocol("clear text follows its TLS handshake"));
        }
        self.peer.chain = Some(records.peer_chain());
        if let Some(active) = &mut self.active {
            active.outbox.tls = Some(Box::new(records));
        }
        Ok(())
    }

    #[inline]
    fn working(&mut self) -> Option<&mut ActiveLink> {
        self.active
            .as_deref_mut()
            .filter(|_| self.failure.is_none())
    }

    /// Takes in completions, events and timers, and moves bulk transfers on.
    #[inline]
    pub fn receive(&mut self, cx: &Context<'_>) {
        self.receive_routed(cx, &mut []);
    }

    #[inline]
    fn receive_routed(&mut self, cx: &Context<'_>, routed: &mut [Routed]) {
        match self.session {
            Some(_) => self.receive_in_session(cx, routed),
            None => self.receive_on_connection(cx, routed),
        }
    }

    #[inline]
    fn receive_on_connection(&mut self, cx: &Context<'_>, routed: &mut [Routed]) {
        if let (Some(active), None) = (&mut self.active, &self.failure)
            && let Err(error) = active.receive(cx, routed, &mut self.inbox, &mut self.bulk_events)
        {
            self.fail(error);
        }
    }

    /// The next frame that has arrived. While frames are left unread, the peer is held up.
    ///
    /// The link's failure is reported here, after the frames that arrived before it. An orderly
    /// close has the kind [`Closed`](ErrorKind::Closed).
    #[inline(always)]
    pub fn next_frame(&mut self) -> Result<Option<Bytes>, Error> {
        match packet::peek_frame(&self.inbox.current) {
            Some((kind::DATA, len))
                if FRAME_HEADER + len <= self.inbox.current.len()
                    && (self.session.as_mut()).is_none_or(|it| it.stream.on_data(len).is_ok()) =>
            {
                Ok(Some(packet::take_content(&mut self.inbox.current, len)))
            }
            _ if !self.inbox.has_frames() && self.failure.is_none() => Ok(None),
            _ => self.find_frame(),
        }
    }

    #[inline(never)]
    fn find_frame(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            match self.next_of_any_kind()? {
                None => return Ok(None),
                Some((kind::DATA, content)) => {
                    let counted = self
                        .session
                        .as_mut()
                        .map(|it| it.stream.on_data(content.len()));
                    match counted {
                        Some(Err(error)) => self.abort(error),
                        _ => return Ok(Some(content)),
                    }
                }
                Some((kind::NO_BULK, _)) => {
                    if let Some(active) = self.working() {
                        active.bulk.on_peer_failure();
                    }
                }
                Some((kind::FIRST_OPTIONAL.., _)) => {}
                Some((kind @ kind::BEGIN..=kind::PIECE, content)) if self.session.is_some() => {
                    self.on_session_frame(kind, &content);
                }
                Some((kind, _)) => self.abort(out_of_turn(kind)),
            }
        }
    }

    #[inline(always)]
    pub(crate) fn next_of_any_kind(&mut self) -> Result<Option<(u8, Bytes)>, Error> {
        if self.inbox.current.is_empty() {
            let Some(run) = self.inbox.runs.pop_front() else {
                return self.failure.clone().map_or(Ok(None), Err);
            };
            self.inbox.current = run.frames;
            if let Some(active) = self.active.as_mut().filter(|_| run.has_credit) {
                active.outbox.credits.release();
            }
        }
        let frame = packet::split_frame(&mut self.inbox.current);
        frame
            .map(Some)
            .inspect_err(|error| self.abort(error.clone()))
    }

    /// Why the link has failed, if it has. Frames may still be waiting to be read.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Space to write one frame into: at least `min` bytes, or the largest frame if that is less.
    ///
    /// `None` means that the link has failed or is suspended, or that it has no room until after a
    /// flush and a wait. Until the next commit or flush, the same `min` gives the same bytes again.
    ///
    /// The memory is shared with other connections, so it is zeroed for each packet.
    pub fn reserve_frame(&mut self, min: usize) -> Option<&mut [u8]> {
        let len = self.reserve(min)?.len();
        Some(&mut self.working()?.outbox.zero_room()[..len])
    }

    /// The same with the leftovers of any connection's frames.
    fn reserve(&mut self, min: usize) -> Option<&mut [u8]> {
        let min = min.min(self.max_frame);
        if self.session.is_some() {
            return self.reserve_in_session(min);
        }
        self.working()?.outbox.reserve_frame(min)
    }

    /// Makes a frame of the first `len` reserved bytes. Committing more than was reserved fails
    /// the link.
    pub fn commit_frame(&mut self, len: usize) {
        // A packet may be open although nothing was reserved.
        if let Some(active) = self.working() {
            active.outbox.zero_room();
        }
        match self.session {
            Some(_) => self.commit_in_session(len),
            None => self.commit_as(kind::DATA, len),
        }
    }

    /// How large a frame can be written now, if that is at least `min`. It is for cutting long data to
    /// fit, and `None` means what it does for [`reserve_frame`](Self::reserve_frame).
    pub fn frame_room(&mut self, min: usize) -> Option<usize> {
        self.reserve(min).map(|space| space.len())
    }

    /// Copies `parts` into one frame, which needs no zeroing first. Returns false if there is no room,
    /// as there never is for more than the largest frame.
    #[inline(always)]
    pub fn write_frame(&mut self, parts: &[&[u8]]) -> bool {
        let len = parts.iter().map(|part| part.len()).sum();
        if len > self.max_frame {
            return false;
        } else if self.session.is_some() {
            return self.write_in_session(parts, len);
        }
        let space = self
            .working()
            .and_then(|it| it.outbox.append_frame(kind::DATA, len));
        space.map(|space| gather(parts, space)).is_some()
    }

    #[inline(never)]
    fn write_in_session(&mut self, parts: &[&[u8]], len: usize) -> bool {
        let is_written = self
            .reserve_in_session(len)
            .map(|space| gather(parts, space))
            .is_some();
        if is_written {
            self.commit_in_session(len);
        }
        is_written
    }

    fn commit_as(&mut self, kind: u8, len: usize) {
        if let Some(active) = self.working()
            && !active.outbox.commit_frame(kind, len)
        {
            self.fail_overcommitted(len);
        }
    }

    #[cold]
    fn fail_overcommitted(&mut self, len: usize) {
        let text = format!("a frame of {len} B was committed, and less was reserved");
        self.fail(Error::new(ErrorKind::InvalidInput, text));
    }

    /// Copies a whole frame in. Returns false if it has to wait.
    pub(crate) fn write(&mut self, kind: u8, content: &[u8]) -> bool {
        let Some(space) = self.reserve(content.len()) else {
            return false;
        };
        space[..content.len()].copy_from_slice(content);
        self.commit_as(kind, content.len());
        true
    }

    /// Has the next flush send a packet that asks for one in return.
    pub(crate) fn ping(&mut self) {
        if let Some(active) = self.working() {
            active.outbox.urgent = Some(packet::PING);
        }
    }

    pub(crate) fn has_delivered_slots(&mut self) -> bool {
        self.working()
            .is_some_and(|it| it.outbox.has_delivered_slots())
    }

    /// Posts the committed frames, and whatever credits and pings are due.
    #[inline(always)]
    pub fn flush(&mut self) {
        if self.session.is_some() {
            self.flush_session();
        }
        if let Some(active) = self.working()
            && let Err(error) = active.flush()
        {
            self.fail(error);
        }
    }

    /// Waits for something to happen. Ready means that the loop should go round again
    /// at once, as it always does once the link has failed.
    #[inline(always)]
    pub fn poll_wait(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.bulk_events.is_empty() && self.failure.is_none() {
            // A suspended link is woken by its session.
            let waited = self
                .active
                .as_mut()
                .map_or(Poll::Pending, |it| it.poll_wait(cx));
            if let Err(error) = ready!(waited) {
                self.fail(error);
            }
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
    fn fail(&mut self, error: Error) {
        self.lose_connection(error, false);
    }

    /// Suspends the link if its session allows that, and otherwise fails it.
    #[cold]
    fn lose_connection(&mut self, mut error: Error, has_successor: bool) {
        if let Some(mut active) = self.active.take() {
            if !matches!(error.kind(), ErrorKind::Protocol | ErrorKind::Closed) {
                error = active.salvage(&mut self.inbox).err().unwrap_or(error);
            }
            // A transfer that was complete before the end still counts.
            let _ = active.bulk.reap(&mut self.bulk_events);
            if let Some(session) = &mut self.session {
                match session.suspend(error, has_successor, &mut active, &mut self.bulk_events) {
                    // These would follow a RESUME that is now never read.
                    Ok(()) if session.stream.awaits_resume() => {
                        return self.inbox = Inbox::default();
                    }
                    Ok(()) => return,
                    Err(lasting) => error = lasting,
                }
            }
            // A peer at fault is still there, and can be told why.
            self.active = (error.kind() == ErrorKind::Protocol).then_some(active);
        }
        tracing::debug!(parent: &self.span, %error, "the connection ended");
        self.failure = Some(error);
        self.session.iter_mut().for_each(|session| session.end());
    }

    /// Tells the peer why the connection ends, after the committed frames, and waits for up to
    /// `limit` for it to have heard. An empty `reason` makes it an orderly close.
    pub async fn close(&mut self, reason: &str, limit: Duration) -> Result<(), Error> {
        if !reason.is_empty() || !self.session.as_ref().is_some_and(|it| it.is_interrupted()) {
            return self.close_connection(reason, limit).await;
        }
        // Neither side may take what has arrived for all that was committed.
        let reason = "it was closed before its session had been resumed in full";
        Box::pin(self.close_connection(reason, limit)).await?;
        Err(Error::new(ErrorKind::Disconnected, reason))
    }

    async fn close_connection(&mut self, reason: &str, limit: Duration) -> Result<(), Error> {
        let closed = || Error::new(ErrorKind::Closed, "the connection was closed on this side");
        let failure = self.failure.get_or_insert_with(closed);
        self.session.iter_mut().for_each(|session| session.end());
        let Some(mut active) = self.active.take() else {
            return match failure.kind() {
                ErrorKind::Closed => Ok(()),
                _ => Err(failure.clone()),
            };
        };
        let outcome = tokio::time::timeout(limit, active.say_goodbye(reason)).await;
        outcome.unwrap_or_else(|_| {
            let text = format!("the peer did not confirm the close within {limit:?}");
            Err(Error::new(ErrorKind::TimedOut, text))
        })
    }
}

#[inline(always)]
fn gather(parts: &[&[u8]], mut space: &mut [u8]) {
    for part in parts {
        let (front, back) = space.split_at_mut(part.len());
        front.copy_from_slice(part);
        space = back;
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
