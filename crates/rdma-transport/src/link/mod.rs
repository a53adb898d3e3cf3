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
mod ending;
mod reading;
mod resumption;
mod transfers;
mod writer;
mod writing;

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tracing::Span;

pub use self::reading::Reader;
use self::{active::ActiveLink, driven::Driven};
use crate::{
    Config, Error, Peer,
    fabric::{Routed, armed_queue::ArmedQueue},
    memory::Key,
    packet::{recv::Inbox, send::Bounds},
    reactor::{ReactorHandle, Running, member::Membership},
    session::resumable::Resumable,
    wire::packet::{self, FRAME_HEADER, HEADER},
};
pub use crate::{
    foreign::note_wake,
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
    pub fn span(&self) -> &Span {
        &self.span
    }

    /// Declares that your protocol reads every frame as it comes, on both sides. Keepalive then
    /// gives up a peer that answers pings but has stopped reading.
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

    /// Why the link has failed, if it has. Frames may still be waiting to be read.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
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
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link")
            .field("peer", &self.peer)
            .field("failure", &self.failure)
            .finish_non_exhaustive()
    }
}
