//! Making calls, on connections that come back by themselves.

mod backoff;
mod builder;
mod call;
mod keeper;
mod pool;
mod resolver;
mod supervisor;

use std::{
    fmt,
    future::poll_fn,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

pub use builder::ChannelBuilder;
pub use call::ResponseFuture;
use rdma_transport::internal::lock;
pub use resolver::{Dns, Endpoints, Resolver};
use tokio::task::AbortHandle;

use self::{pool::Pool, supervisor::Plan};
use crate::{Body, Error, Peer, Request, Response, Stats, Status, ToAddress};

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
#[derive(Clone)]
pub struct Channel(Arc<Shared>);

struct Shared {
    pool: Arc<Pool>,
    policy: Policy,
    task: Mutex<Task>,
}

enum Task {
    NotStarted(Box<Plan>),
    Running(AbortHandle),
    Stopped,
}

/// What becomes of calls while there is no connection.
#[derive(Clone, Copy, Debug)]
struct Policy {
    patience: Duration,
    max_waiting: usize,
    max_retries: u32,
    fail_fast: bool,
    ready_when_connected: bool,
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
}

impl Channel {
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
        self.0.pool.state()
    }

    /// Waits for a state that `wanted` accepts, or for `Closed`. A lazy channel starts connecting.
    pub async fn wait_for(&self, mut wanted: impl FnMut(&ChannelState) -> bool) -> ChannelState {
        self.0.wake_up();
        loop {
            let (version, state) = self.0.pool.versioned_state();
            if wanted(&state) || matches!(state, ChannelState::Closed(_)) {
                return state;
            }
            poll_fn(|cx| self.0.pool.poll_changed(cx, version)).await;
        }
    }

    /// What the channel has done, and its open connections.
    pub fn stats(&self) -> Stats {
        self.0.pool.ledger.snapshot()
    }

    /// Closes the channel for every clone. Calls on a connection go on to their end; those that
    /// wait for one, and all later ones, fail.
    pub fn close(&self) {
        self.0.stop();
    }

    #[inline]
    pub(crate) fn start(&self, request: Request<Body>) -> ResponseFuture {
        ResponseFuture::new(self.0.clone(), request)
    }
}

impl Shared {
    /// Starts connecting, unless that has begun.
    fn wake_up(&self) {
        let task = &mut *lock(&self.task);
        *task = match std::mem::replace(task, Task::Stopped) {
            Task::NotStarted(plan) => {
                let supervisor = supervisor::run(Arc::from(plan), self.pool.clone());
                Task::Running(tokio::spawn(supervisor).abort_handle())
            }
            other => other,
        };
    }

    fn stop(&self) {
        self.pool.close(Error::new(
            crate::ErrorKind::Closed,
            "the channel was closed",
        ));
        if let Task::Running(task) = std::mem::replace(&mut *lock(&self.task), Task::Stopped) {
            task.abort();
        }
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
        if !self.0.policy.ready_when_connected {
            return Poll::Ready(Ok(()));
        }
        loop {
            let (version, state) = self.0.pool.versioned_state();
            if let ChannelState::Ready(_) | ChannelState::Closed(_) = state {
                return Poll::Ready(Ok(()));
            }
            self.0.wake_up();
            std::task::ready!(self.0.pool.poll_changed(cx, version));
        }
    }

    #[inline]
    fn call(&mut self, request: Request<Body>) -> ResponseFuture {
        self.start(request)
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Channel").field(&self.state()).finish()
    }
}
