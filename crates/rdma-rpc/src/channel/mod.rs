//! Making calls, on connections that come back by themselves.

mod attempt;
mod backoff;
mod builder;
mod call;
mod dial;
mod health_watch;
mod hedge;
mod outliers;
mod picker;
mod probation;
mod resolve;
mod resume;
mod ring;
mod route;
mod runtime;
mod subchannel;
mod supervisor;
pub(crate) mod unary;

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

pub use builder::ChannelBuilder;
pub use call::ResponseFuture;
pub use hedge::Hedge;
pub use resolve::{Dns, Endpoints, Resolver};
pub use ring::Ring;
pub use route::Route;
use tokio::sync::futures::OwnedNotified;

use self::{hedge::Hedging, picker::Picker, runtime::Runner};
use crate::{Body, Error, Peer, Request, Response, Stats, Status, ToAddress, request::Head};

/// The way to a server, or to a set of servers. Clones share its connections.
///
/// It is a tower service, and generated clients take it as it is or inside any layers. When a
/// connection ends, the channel makes another, with backoff. Meanwhile calls wait, up to their
/// deadline or else the connect timeout, and then fail with the last connect error.
///
/// A call that never left, or that a draining server refused, goes out again unseen. One that
/// may have run is sent again only if its method is idempotent, and a request stream that has
/// been polled never is.
///
/// When the last clone is dropped, its connections close as soon as their calls have ended.
///
/// ```no_run
/// # async fn run() -> Result<(), rdma_rpc::Error> {
/// use rdma_rpc::Channel;
///
/// let eager = Channel::connect("rdma://node1:7471").await?;
/// let patient = Channel::builder("rdma://node1:7471").fallback("tcp://node1:7472").lazy();
/// # Ok(()) }
/// ```
pub struct Channel {
    shared: Arc<Shared>,
    /// What this clone's `poll_ready` waits for.
    change: Option<Pin<Box<OwnedNotified>>>,
}

struct Shared {
    picker: Arc<Picker>,
    policy: Policy,
    hedging: Option<Box<Hedging>>,
    runner: Runner,
}

/// The settings that calls look at.
#[derive(Clone, Copy, Debug)]
struct Policy {
    connect_timeout: Duration,
    max_waiting: usize,
    max_retries: u32,
    fail_fast: bool,
    ready_when_connected: bool,
    ejects: bool,
}

/// What a [`Channel`] is doing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ChannelState {
    /// An attempt is under way, or a lazy channel has yet to make one.
    Connecting,
    /// Calls go out at once. The peer's address shows whether a fallback is in use; with several
    /// connections, it is the first.
    Ready(Peer),
    /// The last attempt or connection failed with this error, and the next will come.
    BackingOff(Error),
    /// It was closed, or its address or settings are wrong.
    Closed(Error),
    /// The connection ended with this error, and is being [resumed](ChannelBuilder::resume). Its
    /// calls wait, and so do new ones.
    Suspended(Error),
}

impl Channel {
    fn new(shared: Arc<Shared>) -> Self {
        let change = None;
        Self { shared, change }
    }

    /// Connects with default settings; see [`ChannelBuilder::connect`].
    pub async fn connect(address: impl ToAddress) -> Result<Self, Error> {
        Self::builder(address).connect().await
    }

    /// Settings for a channel to `address`.
    pub fn builder(address: impl ToAddress) -> ChannelBuilder {
        ChannelBuilder::new(address.to_address())
    }

    /// What the channel is doing now.
    pub fn state(&self) -> ChannelState {
        self.shared.picker.state()
    }

    /// Waits for a state that `wanted` accepts, or for `Closed`. A lazy channel starts connecting.
    ///
    /// With no runtime to do that on, this gives `Closed`, though a later call from one would work.
    pub async fn wait_for(&self, mut wanted: impl FnMut(&ChannelState) -> bool) -> ChannelState {
        let is_final = |state: &ChannelState| matches!(state, ChannelState::Closed(_));
        let look = || match self.shared.wake_up() {
            Ok(()) => Some(self.state()).filter(|state| wanted(state) || is_final(state)),
            Err(error) => Some(ChannelState::Closed(error)),
        };
        self.shared.picker.until(look).await
    }

    /// Whether it was built to [`balance`](ChannelBuilder::balance).
    pub fn balances(&self) -> bool {
        self.shared.picker.balances
    }

    /// What the channel has done, and its open connections.
    pub fn stats(&self) -> Stats {
        self.shared.picker.registry.snapshot()
    }

    /// Closes the channel for every clone. Calls on a connection go on to their end; those that
    /// wait for one, and all later ones, fail.
    pub fn close(&self) {
        self.shared.stop();
    }

    #[inline(always)]
    pub(crate) fn start(&self, request: Request<Body>) -> ResponseFuture {
        ResponseFuture::new(&self.shared, request)
    }
}

impl Shared {
    /// For a request of one message.
    #[inline(always)]
    fn hedging_of(&self, head: &Head) -> Option<&Hedging> {
        let is_allowed = |_: &_| head.method.is_idempotent() && head.attachment().is_none();
        self.hedging.as_deref().filter(is_allowed)
    }

    /// Starts connecting, unless that has begun.
    fn wake_up(&self) -> Result<(), Error> {
        self.runner.start(&self.picker)
    }

    fn stop(&self) {
        let closed = Error::new(crate::ErrorKind::Closed, "the channel was closed");
        self.picker.close(closed);
        self.runner.stop();
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.stop();
    }
}

impl tower::Service<Request<Body>> for Channel {
    type Response = Response<Body>;
    type Error = Status;
    type Future = ResponseFuture;

    /// Reserves nothing and never fails: a call does its own waiting, where its deadline is known.
    /// See [`ChannelBuilder::ready_when_connected`].
    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        if !self.shared.policy.ready_when_connected {
            return Poll::Ready(Ok(()));
        }
        loop {
            let has_runtime = self.shared.wake_up().is_ok();
            let change = self.shared.picker.next_news_for_calls();
            if !has_runtime
                || matches!(
                    self.state(),
                    ChannelState::Ready(_) | ChannelState::Closed(_)
                )
            {
                self.change = None;
                return Poll::Ready(Ok(()));
            } else if !self.shared.picker.is_supervised() {
                continue;
            }
            std::task::ready!(self.change.insert(Box::pin(change)).as_mut().poll(cx));
        }
    }

    #[inline]
    fn call(&mut self, request: Request<Body>) -> ResponseFuture {
        self.start(request)
    }
}

impl Clone for Channel {
    fn clone(&self) -> Self {
        Self::new(self.shared.clone())
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Channel").field(&self.state()).finish()
    }
}
