//! The one interface between connections and what carries them: verbs, TCP or the simulation.
//!
//! It has the shape of a reliable connection made through the CM. A fabric knows nothing of
//! credits, frames or timeouts; the caller abandons a step by dropping it.

mod arena;
pub(crate) mod armed_queue;
pub(crate) mod lifecycle;
pub(crate) mod sim;
pub(crate) mod tcp;
#[cfg(has_verbs)]
mod verbs;

use std::{
    any::Any,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::future::BoxFuture;

use crate::{
    Address, Config, Error, ErrorKind, Scheme,
    memory::{
        Device, Slot,
        footprint::Footprint,
        layout::{Gather, Scatter},
    },
};

/// A CM event or a device event, already acknowledged. Those that need no action, such as
/// TIMEWAIT_EXIT, are logged and not reported.
#[derive(Debug)]
pub(crate) enum Event {
    /// The private data is the listener's, and may be padded. The passive side gets none.
    Established {
        private_data: Vec<u8>,
    },
    /// `error` decodes the status, for when the private data gives no reason of ours.
    Rejected {
        private_data: Vec<u8>,
        error: Error,
    },
    Disconnected,
    /// UNREACHABLE, CONNECT_ERROR, DEVICE_REMOVAL, a fatal device event, or a broken channel.
    Failed(Error),
}

/// The most work requests that will ever be outstanding. The completion queue holds both.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Depths {
    pub(crate) send: usize,
    pub(crate) receive: usize,
    /// The most segments of a SEND and of a receive, on a queue pair that carries pieces.
    pub(crate) segments: Option<(usize, usize)>,
}

/// The bytes of one SEND, owned by the queue pair until it completes.
pub(crate) enum Payload {
    /// The first `len` bytes of a slot.
    Slot {
        slot: Slot,
        len: usize,
    },
    Piece(Gather),
}

impl Payload {
    /// A packet's bytes. A piece has segments instead.
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Slot { slot, len } => &slot.buffer[..*len],
            Self::Piece(_) => &[],
        }
    }
}

/// The memory of one receive, owned by the queue pair until it completes.
pub(crate) enum Receive {
    Slot(Slot),
    Piece(Scatter),
}

impl Receive {
    fn into_completion(self, len: usize) -> Completion {
        match self {
            Self::Slot(slot) => Completion::Received { slot, len },
            Self::Piece(piece) => {
                piece.on_landed(len);
                Completion::Landed(len)
            }
        }
    }
}

/// A work request that succeeded. Each queue reports in the order of posting.
pub(crate) enum Completion {
    Received {
        slot: Slot,
        len: usize,
    },
    /// A piece of this length has arrived, and the queue pair has let go of its memory.
    Landed(usize),
    /// An unsignalled SEND is reported, at the latest, with the next signalled one.
    Sent(Payload),
    /// This many inline SENDs, which have no payload to give back.
    SentInline(usize),
}

#[cfg(has_verbs)]
pub(crate) use rdma_core_rs::Routed;

#[cfg(not(has_verbs))]
pub(crate) enum Routed {}

#[cfg(not(has_verbs))]
impl Routed {
    pub(crate) fn owner(&self) -> u32 {
        match *self {}
    }

    pub(crate) fn is_spent(&self) -> bool {
        match *self {}
    }
}

/// Completion queues that many queue pairs share. Their endpoints see a completion only once this
/// has been polled, and are woken by that.
pub(crate) trait SharedCompletions: Any + Send + Sync {
    /// How long it pays to spin for a completion.
    fn spin_limit(&self) -> Duration;

    /// Whether the device does its work on the host's CPUs.
    fn is_software(&self) -> bool;

    /// Polls up to `attempts` times, and returns how many completions it found. Those of endpoints
    /// that have been [routed](Endpoint::route_to) go to `routed`, if that is given.
    fn poll(&self, attempts: u32, routed: Option<&mut Vec<Routed>>) -> Result<usize, Error>;

    /// Sleeps until it has handed a completion out.
    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<Result<(), Error>>;

    /// Gives back to the budget what queues that are gone had locked.
    fn trim(&self);

    /// Fails the queue pairs, since nothing will poll for them any more.
    fn close(&self);
}

/// One CM id, bound to a device, and its queue pair.
///
/// Dropping it never blocks. It disconnects, destroys everything in order, and releases the
/// posted buffers only once the queue pair is gone.
pub(crate) trait Endpoint: Send {
    fn device(&self) -> &Arc<Device>;

    fn peer_addr(&self) -> SocketAddr;

    fn local_addr(&self) -> SocketAddr;

    /// New completion queues for this device, if its queue pairs can share any.
    fn shared_completions(&self) -> Result<Option<Arc<dyn SharedCompletions>>, Error> {
        Ok(None)
    }

    /// Leaves the listener's runtime for the current one, if they differ.
    fn join_runtime(&mut self) -> Result<(), Error> {
        Ok(())
    }

    /// Sets how long the card waits for an acknowledgement, before a request is accepted.
    fn set_ack_timeout(&mut self, _exponent: u8) -> Result<(), Error> {
        Ok(())
    }

    /// Returns how many bytes can be sent inline. An error names the step that failed.
    ///
    /// This may block: call it within [`Device::set_up`].
    fn create_queue_pair(
        &mut self,
        depths: Depths,
        shared: Option<&dyn SharedCompletions>,
    ) -> Result<usize, Error>;

    /// Sends the connection request, with receiver-not-ready configured as an error. The outcome
    /// is an event, or an error here if the fabric knows it at once.
    fn connect(
        self: Box<Self>,
        private_data: Vec<u8>,
    ) -> BoxFuture<'static, Result<Box<dyn Endpoint>, Error>>;

    fn accept(&mut self, private_data: &[u8]) -> Result<(), Error>;

    fn reject(self: Box<Self>, private_data: &[u8]);

    /// Tells the CM that data has arrived, in case its last handshake packet was lost.
    fn notify_established(&mut self);

    /// From now on, a sign that the path is gone ends the connection at once. That is for one that
    /// can be replaced at no cost, since it might have recovered.
    fn watch_path(&mut self) {}

    /// Has a waker of its own, apart from that of [`poll_notified`](Self::poll_notified).
    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Event>;

    /// Posts and removes all of `slots`.
    fn post_receives(&mut self, slots: &mut Vec<Slot>) -> Result<(), Error>;

    /// The same for pieces, on a device that has [segments](crate::memory::Limits::segments).
    fn post_pieces(&mut self, _pieces: &mut Vec<Scatter>) -> Result<(), Error> {
        Err(Error::new(
            ErrorKind::Io,
            "the fabric cannot receive in place",
        ))
    }

    /// Posts and removes all of `payloads` with one doorbell. Only the last can be signalled.
    /// After an error any of them may have been sent.
    fn post_sends(&mut self, payloads: &mut Vec<Payload>, signal: bool) -> Result<(), Error>;

    fn post_inline(&mut self, bytes: &[u8], signal: bool) -> Result<(), Error>;

    /// Appends what has completed; if it appends nothing, the completion queue was empty.
    ///
    /// A failed completion is an error that keeps its status, returned after appending the
    /// successes before it. A mere flush reads as [`ErrorKind::Disconnected`].
    fn reap(&mut self, completions: &mut Vec<Completion>) -> Result<(), Error>;

    /// Has its completions come as [`Routed`] ones, marked with `owner`.
    fn route_to(&mut self, _owner: Option<u32>) {}

    /// Gives the packet of a routed completion to `read` and posts its slot again, if it is simply the
    /// next receive. Returns false if it has to be [`complete`](Self::complete)d instead.
    fn read_in_place(
        &mut self,
        _: &mut Routed,
        _read: &mut dyn FnMut(&[u8]),
    ) -> Result<bool, Error> {
        Ok(false)
    }

    /// Takes in a routed completion, for the next reap to report.
    fn complete(&mut self, _: &mut Routed) {}

    /// Adds what a small packet touches of it, each way.
    fn trace(&mut self, _: &mut Footprint) {}

    /// Whether any thread may post, between turns.
    fn posts_unattended(&self) -> bool {
        false
    }

    /// After such a post, whether a turn has to finish it or reap it, since nothing else will say so.
    fn needs_turn(&self) -> bool {
        false
    }

    /// Where a post takes microseconds, leaves what is posted from now on to the job that this gives,
    /// which needs no access to the endpoint. A turn has to follow the job.
    fn defer_posts(&mut self) -> Option<Box<dyn FnOnce() + Send>> {
        None
    }

    /// Has the next reap ask the socket or the card, and not go by what the runtime last heard from it.
    fn look_afresh(&mut self) {}

    /// Blocks until what was posted no longer needs this endpoint, and returns false if `limit` passes first.
    fn wait_for_sends(&mut self, _limit: Duration) -> bool {
        true
    }

    /// A short cut past arming and reaping: true if nothing has completed, and the next completion
    /// is sure to wake `cx`.
    fn is_quiet(&mut self, _cx: &mut Context<'_>) -> bool {
        false
    }

    /// Asks for one notification, of the next completion that is not already queued.
    fn arm(&mut self) -> Result<(), Error>;

    /// Consumes the notification. It may be spurious.
    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>>;
}

/// A connection request, to be accepted or rejected.
pub(crate) struct Request {
    pub(crate) endpoint: Box<dyn Endpoint>,
    pub(crate) private_data: Vec<u8>,
}

/// A listening CM id. Dropping it frees the address at once.
pub(crate) trait Acceptor: Send {
    fn local_addr(&self) -> SocketAddr;

    /// Ready with why no request can come for now, or with `None` if one can. It may repeat itself.
    fn poll_outage(&mut self, _cx: &mut Context<'_>) -> Poll<Option<Error>> {
        Poll::Pending
    }

    /// An error is the end of this acceptor, as after device removal; the caller listens afresh.
    /// A fault with one request is logged, and the request rejected.
    fn poll_request(&mut self, cx: &mut Context<'_>) -> Poll<Result<Request, Error>>;
}

/// Finds the device and the route to a numeric address.
pub(crate) async fn resolve(peer: &Address, config: &Config) -> Result<Box<dyn Endpoint>, Error> {
    match peer.scheme() {
        Scheme::Mem => sim::resolve(peer.host(), None, config).await,
        Scheme::Tcp => tcp::resolve(socket(peer)?, config).await,
        Scheme::Grpc => Err(Error::new(
            ErrorKind::InvalidAddress,
            "grpc:// is for ordinary gRPC clients; use the server's rdma:// or tcp:// address",
        )),
        #[cfg(has_verbs)]
        scheme => verbs::resolve(scheme, socket(peer)?, config).await,
        #[cfg(not(has_verbs))]
        _ => Err(no_verbs()),
    }
}

/// The same for another `port` on the fabric of `peer`.
pub(crate) async fn resolve_beside(
    peer: &Address,
    port: SocketAddr,
    config: &Config,
) -> Result<Box<dyn Endpoint>, Error> {
    match peer.scheme() {
        Scheme::Mem => sim::resolve(peer.host(), Some(port.ip()), config).await,
        _ => resolve(&peer.at(port), config).await,
    }
}

/// One address of a card that is up.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Card {
    pub(crate) name: Arc<str>,
    pub(crate) ip: IpAddr,
}

/// This host's cards on the fabric of `address`, in order.
pub(crate) async fn cards(address: &Address) -> Vec<Card> {
    match address.scheme() {
        Scheme::Mem => sim::cards(address.host()),
        #[cfg(has_verbs)]
        scheme @ (Scheme::Rdma | Scheme::Ib) => verbs::cards(scheme).await,
        _ => Vec::new(),
    }
}

/// Listens on a numeric address.
pub(crate) async fn listen(local: &Address, config: &Config) -> Result<Box<dyn Acceptor>, Error> {
    match local.scheme() {
        Scheme::Mem => sim::listen(local.host()),
        Scheme::Tcp => tcp::listen(socket(local)?, config),
        Scheme::Grpc => Err(Error::new(
            ErrorKind::InvalidAddress,
            "grpc:// needs rdma-rpc's server, built with the `grpc` feature",
        )),
        #[cfg(has_verbs)]
        scheme => verbs::listen(scheme, socket(local)?, config).await,
        #[cfg(not(has_verbs))]
        _ => Err(no_verbs()),
    }
}

/// Every RDMA device that can be used. There is none without the libraries or the kernel's support.
pub(crate) async fn devices() -> Result<Vec<Arc<Device>>, Error> {
    #[cfg(has_verbs)]
    return verbs::devices().await;
    #[cfg(not(has_verbs))]
    Ok(Vec::new())
}

/// Each of these, once.
pub(crate) async fn devices_named(mut names: Vec<String>) -> Result<Vec<Arc<Device>>, Error> {
    names.sort();
    names.dedup();
    #[cfg(has_verbs)]
    return verbs::devices_named(names).await;
    #[cfg(not(has_verbs))]
    names.first().map_or(Ok(Vec::new()), |_| Err(no_verbs()))
}

pub(crate) fn next_network_change() -> impl Future<Output = ()> + Send {
    #[cfg(has_verbs)]
    return rdma_core_rs::next_network_change();
    #[cfg(not(has_verbs))]
    std::future::pending()
}

pub(crate) fn socket(address: &Address) -> Result<SocketAddr, Error> {
    address
        .socket()
        .ok_or_else(|| Error::new(ErrorKind::InvalidAddress, "the host is not numeric"))
}

#[cfg(not(has_verbs))]
fn no_verbs() -> Error {
    let text = "this build has no RDMA, which needs Linux and the `verbs` or `dlopen` feature; \
                tcp:// and mem:// work without";
    Error::new(ErrorKind::NoDevice, text)
}
