//! A connection with no task of its own, to build a protocol on.
//!
//! The links of a runtime share a task that polls the device and keeps time. Beyond that, a [`Link`]
//! does nothing unless its owner polls it, from one task, in a loop:
//!
//! 1. [`receive`](Link::receive) takes in what has happened. Read it with
//!    [`next_frame`](Link::next_frame) and [`next_transfer_event`](Link::next_transfer_event).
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
//! # Transfers
//!
//! A transfer moves bytes from the sender's [`Source`](crate::memory::Source) into the receiver's
//! [`Target`](crate::memory::Target). Your protocol carries the [`Offer`] in a frame of its own, and the
//! receiver accepts or declines it. The two links do the rest:
//!
//! | Sender | | Receiver |
//! |---|---|---|
//! | [`prepare`](Link::prepare), then [`Prepared`](TransferEvent::Prepared) | your frame → | [`accept`](Link::accept) or [`decline`](Link::decline) |
//! | [`Sent`](TransferEvent::Sent) | | [`Received`](TransferEvent::Received) |
//! | [`withdraw`](Link::withdraw) | | [`Withdrawn`](TransferEvent::Withdrawn), then `decline` |
//!
//! The bytes move in place on a second queue pair where they can. Small or unregistered segments of a
//! source are copied on the way, and the others are not touched. With no second queue pair, as on `tcp://`
//! or with TLS, or with a target that cannot be registered, they go in frames. A transfer that has been
//! accepted completes by one way or the other, unless it is given up or the link fails.
//!
//! Its own frames come among yours, so both sides have to keep reading.

pub(crate) mod active;
mod attached;
mod confirmation;
mod driven;
mod resumption;
mod transfers;
mod writer;

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use tracing::Span;

use self::{active::ActiveLink, driven::Driven, writer::Writer};
use crate::{
    Config, Error, ErrorKind, Peer,
    fabric::{Routed, armed_queue::ArmedQueue},
    memory::Key,
    packet::{recv::Inbox, send::Bounds},
    reactor::{ReactorHandle, Running, member::Membership},
    session::resumable::Resumable,
    transfer::FrameSink,
    wire::{
        packet::{self, FRAME_HEADER, HEADER, kind},
        session::out_of_turn,
    },
};
pub use crate::{
    id_map::IdMap,
    memory::{copy_reason::CopyReason, footprint::Footprint},
    reactor::{
        member::{CallerSpin, InStandstill},
        turn::{Driver, Serving, Turn},
    },
    stats::Counters,
    transfer::{Accept, SendOutcome, TransferEvent},
    wire::transfer::Offer,
};

/// No orderly close, since neither side may take what has arrived for all that was committed.
const CUT_SHORT: &str = "it was closed before its session had been resumed in full";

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

/// Takes what a link has received: see [`Link::read_all`].
pub trait Reader {
    /// As from [`Link::next_frame`].
    fn on_frame(&mut self, frame: Bytes) -> Result<(), Error>;

    /// As from [`Link::next_transfer_event`].
    fn on_transfer_event(&mut self, event: TransferEvent);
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
    transfers: Driven,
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
            transfers: Driven::new(counters.clone()),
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

    /// Takes in completions, events and timers, and moves transfers on.
    #[inline]
    pub fn receive(&mut self, cx: &Context<'_>) {
        self.receive_routed(cx, &mut []);
    }

    #[inline]
    fn receive_routed(&mut self, cx: &Context<'_>, routed: &mut [Routed]) {
        if self.session.is_some() {
            self.take_orders(cx);
        }
        self.receive_transfers(cx, routed);
        if let (Some(active), None) = (&mut self.active, &self.failure)
            && let Err(error) = active.receive(cx, routed, &mut self.inbox)
        {
            self.fail(error);
        }
        if self.transfers.is_overdue {
            self.write_overdue_transfers();
        }
    }

    /// The next frame that has arrived. While frames are left unread, the peer is held up.
    ///
    /// The link's failure is reported here, after the frames that arrived before it. An orderly
    /// close has the kind [`Closed`](ErrorKind::Closed).
    #[inline(always)]
    pub fn next_frame(&mut self) -> Result<Option<Bytes>, Error> {
        match self.begin_frame() {
            Some(len) => Ok(Some(packet::take_content(&mut self.inbox.current, len))),
            None if self.is_read_out() => Ok(None),
            None => self.find_frame(),
        }
    }

    /// Gives `reader` every frame and event that there is, in their order. It ends early with the reader's
    /// error, or after them all with the link's failure.
    #[inline(always)]
    pub fn read_all(&mut self, reader: &mut impl Reader) -> Result<(), Error> {
        #[inline(never)]
        fn read_one(link: &mut Link, reader: &mut impl Reader) -> Result<(), Error> {
            let frame = link.find_frame();
            while let Some(event) = link.next_transfer_event() {
                reader.on_transfer_event(event);
            }
            frame?.map_or(Ok(()), |frame| reader.on_frame(frame))
        }
        loop {
            match self.begin_frame() {
                Some(len) => reader.on_frame(packet::take_content(&mut self.inbox.current, len))?,
                None if self.is_read_out() && !self.transfers.has_events() => return Ok(()),
                None => read_one(self, reader)?,
            }
        }
    }

    /// The short way, for a frame of the owner's that is at hand: its length. It then has to be taken.
    #[inline(always)]
    fn begin_frame(&mut self) -> Option<usize> {
        let (kind::DATA, len) = packet::peek_frame(&self.inbox.current)? else {
            return None;
        };
        let is_sound = FRAME_HEADER + len <= self.inbox.current.len()
            && (self.session.as_mut()).is_none_or(|it| it.stream.on_read(kind::DATA, len).is_ok());
        is_sound.then_some(len)
    }

    #[inline(always)]
    fn is_read_out(&self) -> bool {
        !self.inbox.has_frames() && self.failure.is_none()
    }

    #[inline(never)]
    fn find_frame(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            let next = self.next_of_any_kind();
            let Some((kind, content)) = next.inspect_err(|_| self.transfers.stir().clear())? else {
                return Ok(None);
            };
            let has_link = self.active.is_some();
            let outcome = match (kind, self.session.as_mut().map(|it| &mut it.stream)) {
                (kind::DATA | kind::INVITE..=kind::BYTES, stream) => {
                    match stream.map_or(Ok(()), |it| it.on_read(kind, content.len())) {
                        Ok(()) if kind == kind::DATA => return Ok(Some(content)),
                        Ok(()) => self.transfers.stir().on_frame(kind, &content),
                        unlawful => unlawful,
                    }
                }
                (kind::BEGIN..=kind::ACK, Some(stream)) => {
                    stream.on_frame(kind, &content, has_link)
                }
                (kind::FIRST_OPTIONAL.., _) => Ok(()),
                _ => Err(out_of_turn(kind)),
            };
            outcome.unwrap_or_else(|error| self.abort(error));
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
        self.writer()?.into_room(min)
    }

    #[inline]
    fn writer(&mut self) -> Option<Writer<'_>> {
        Writer::of(&mut self.active, &mut self.session, self.max_frame)
            .filter(|_| self.failure.is_none())
    }

    /// Makes a frame of the first `len` reserved bytes. Committing more than was reserved fails
    /// the link.
    pub fn commit_frame(&mut self, len: usize) {
        // A packet may be open although nothing was reserved.
        if let Some(active) = self.working() {
            active.outbox.zero_room();
        }
        self.commit_as(kind::DATA, len);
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
        if let Some(active) = self.working()
            && let Some(space) = active.outbox.append_frame(kind::DATA, len)
        {
            gather(parts, space);
            return true;
        }
        false
    }

    #[inline(never)]
    fn write_in_session(&mut self, parts: &[&[u8]], len: usize) -> bool {
        self.writer().is_some_and(|mut writer| {
            let is_reserved = writer
                .reserve(len)
                .map(|space| gather(parts, space))
                .is_some();
            is_reserved && writer.try_commit(kind::DATA, len)
        })
    }

    fn commit_as(&mut self, kind: u8, len: usize) {
        if self
            .writer()
            .is_some_and(|mut it| !it.try_commit(kind, len))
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
        if self.transfers.is_active {
            self.flush_transfers();
        }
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
        if self.failure.is_none()
            && !(self.transfers.is_active && self.transfers.poll_wait(cx).is_ready())
        {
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
            self.transfers.detach();
            if let Some(session) = self
                .session
                .as_mut()
                .filter(|_| !active.inbound.heard_close)
            {
                session.unnoticed += active.suspect_silence();
                match session.suspend(error, has_successor, self.transfers.pieces()) {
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
        Box::pin(self.close_connection(CUT_SHORT, limit)).await?;
        Err(Error::new(ErrorKind::Disconnected, CUT_SHORT))
    }

    /// Closes where nothing can be awaited, as when the runtime is ending, or finishes a [`close`](Self::close) that was
    /// cancelled. The peer may not hear of it, and then takes it for a broken connection. On a card this blocks for up to 250 ms.
    pub fn hang_up(mut self) {
        self.detach();
        let is_interrupted = self.session.as_ref().is_some_and(|it| it.is_interrupted());
        if let Some(active) = self.working() {
            let _ = active.hang_up(if is_interrupted { CUT_SHORT } else { "" });
        }
        self.active.iter_mut().for_each(|it| it.linger());
    }

    async fn close_connection(&mut self, reason: &str, limit: Duration) -> Result<(), Error> {
        let closed = || Error::new(ErrorKind::Closed, "the connection was closed on this side");
        let failure = self.failure.get_or_insert_with(closed);
        self.transfers.stir().clear();
        self.session.iter_mut().for_each(|session| session.end());
        let Some(active) = &mut self.active else {
            return match failure.kind() {
                ErrorKind::Closed => Ok(()),
                _ => Err(failure.clone()),
            };
        };
        let outcome = tokio::time::timeout(limit, active.say_goodbye(reason)).await;
        self.active = None;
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
