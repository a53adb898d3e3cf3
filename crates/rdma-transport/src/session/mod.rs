//! Links that outlive their connections.
//!
//! A [`Link`](crate::link::Link) that has a session does not fail when its connection breaks. It is *suspended*: it
//! gives no room for frames, and keeps those that the peer may not have. The client then dials again,
//! by any path to the same server, and both links go on where they stopped. Each frame arrives once
//! and in order, and transfers go on from their last whole piece.
//!
//! A client begins with [`Session::connect`], and calls [`Session::resume`] whenever the session is
//! suspended. A server accepts through [`Sessions`]. Both must read every frame as it comes, even
//! while they have no room to write, since the session's own frames come among them. They drop the
//! link once it fails. A close, a broken rule, or a suspension that lasts too long fails the link for good.

mod log;
mod registry;
pub(crate) mod resumable;
pub(crate) mod stream;

use std::{
    any::Any,
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::Waker,
    time::Duration,
};

use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

pub(crate) use self::registry::Entry;
pub use self::registry::Sessions;
use crate::{Error, Peer, sync::lock, wire::Token};

/// Watches and steers a link's session from any task. Get it from [`Link::session`](crate::link::Link::session).
#[derive(Clone)]
pub struct Session(Arc<Shared>);

// No user's code runs while its state is half changed. This keeps the types that hold one unwind-safe.
impl UnwindSafe for Session {}
impl RefUnwindSafe for Session {}

struct Shared {
    secret: Token,
    inner: Mutex<Inner>,
    changes: Arc<Notify>,
    kept_bytes: AtomicUsize,
    /// A client's count of its JOINs. It is held through each, since the next would cut it off.
    attempts: tokio::sync::Mutex<u64>,
}

struct Inner {
    state: SessionState,
    peer: Peer,
    /// When the state last changed, and the length of the suspensions before that.
    since: Instant,
    downtime: Duration,
    /// The attempt that brought the latest link.
    attempt: u64,
    successor: Option<Box<Successor>>,
    /// Has the link look at `successor` and `stopped`.
    link: Waker,
    stopped: Option<Error>,
    /// Why the last attempt in this suspension failed.
    last_failure: Option<Error>,
    /// The client is leaving a link that works, so the suspension in between is no news.
    is_moving: bool,
}

/// A new link that has joined a session, on its way to the task that drives the old one.
pub(crate) struct Successor {
    /// The `Link`, which lies above this folder.
    pub(crate) link: Box<dyn Any + Send>,
    pub(crate) attempt: u64,
    /// On a client: what the server's RESUME said, and who waits to hear how this ends.
    pub(crate) count: Option<u64>,
    pub(crate) outcome: Option<oneshot::Sender<Result<(), Error>>>,
}

impl Successor {
    pub(crate) fn refuse(self, error: Error) {
        let _ = self.outcome.map(|outcome| outcome.send(Err(error)));
    }
}

/// What a [`Session`] is doing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum SessionState {
    /// It has a connection.
    Active,
    /// Its connection ended with this error, and it waits for another.
    Suspended(Error),
    /// Its link has failed for good, or is gone.
    Ended,
}

impl Session {
    pub(crate) fn new(secret: Token, peer: &Peer) -> Self {
        Self(Arc::new(Shared {
            secret,
            inner: Mutex::new(Inner {
                state: SessionState::Active,
                peer: peer.clone(),
                since: Instant::now(),
                downtime: Duration::ZERO,
                attempt: 0,
                successor: None,
                link: Waker::noop().clone(),
                stopped: None,
                last_failure: None,
                is_moving: false,
            }),
            changes: Arc::default(),
            kept_bytes: AtomicUsize::new(0),
            attempts: tokio::sync::Mutex::new(0),
        }))
    }

    /// Gives `successor` back if it comes too late.
    pub(crate) fn hand_over(&self, successor: Box<Successor>) -> Result<(), Box<Successor>> {
        let mut inner = self.lock();
        if successor.attempt <= inner.attempt || matches!(inner.state, SessionState::Ended) {
            return Err(successor);
        }
        inner.attempt = successor.attempt;
        let (overtaken, link) = (inner.successor.replace(successor), inner.link.clone());
        drop(inner);
        drop(overtaken);
        link.wake();
        Ok(())
    }

    /// Waits for no further connection: the link fails now if it is suspended, and otherwise when
    /// its connection does. Its error gives `reason`.
    pub fn stop(&self, reason: Error) {
        let mut inner = self.lock();
        inner.stopped.get_or_insert(reason);
        let link = inner.link.clone();
        drop(inner);
        link.wake();
    }

    /// What it is doing now.
    pub fn state(&self) -> SessionState {
        let inner = self.lock();
        match &inner.state {
            SessionState::Suspended(_) if inner.is_moving => SessionState::Active,
            state => state.clone(),
        }
    }

    /// Ends at the first change of state or peer after this call, so call it before looking.
    pub fn next_change(&self) -> impl Future<Output = ()> + Send + use<> {
        self.0.changes.clone().notified_owned()
    }

    /// The other end of its latest connection.
    pub fn peer(&self) -> Peer {
        self.lock().peer.clone()
    }

    /// How long it has been suspended, in all.
    pub(crate) fn downtime(&self) -> Duration {
        let inner = self.lock();
        match inner.state {
            SessionState::Suspended(_) => inner.downtime + inner.since.elapsed(),
            _ => inner.downtime,
        }
    }

    /// The bytes of frames that this side holds in case they have to be sent again.
    pub fn kept_bytes(&self) -> usize {
        self.0.kept_bytes.load(Relaxed)
    }

    pub(crate) fn secret(&self) -> Token {
        self.0.secret
    }

    pub(crate) fn on_failed_attempt(&self, error: &Error) {
        self.lock().last_failure = Some(error.clone());
    }

    /// Waits for a client's last JOIN to end, and begins the next.
    pub(crate) async fn begin_join(&self) -> Join<'_> {
        let mut attempts = self.0.attempts.lock().await;
        *attempts += 1;
        let mut inner = self.lock();
        inner.is_moving = matches!(inner.state, SessionState::Active);
        Join {
            session: self,
            attempt: attempts,
        }
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        lock(&self.0.inner)
    }

    fn update<T>(&self, change: impl FnOnce(&mut Inner) -> T) -> T {
        let result = change(&mut self.lock());
        self.0.changes.notify_waiters();
        result
    }
}

/// A client's JOIN, until it is dropped.
pub(crate) struct Join<'a> {
    session: &'a Session,
    pub(crate) attempt: tokio::sync::MutexGuard<'a, u64>,
}

impl Drop for Join<'_> {
    fn drop(&mut self) {
        self.session.update(|inner| inner.is_moving = false);
    }
}

/// Ends when a port, an address or an RDMA device of this host next comes or changes, which makes it
/// worth trying at once to resume.
pub fn next_network_change() -> impl Future<Output = ()> + Send {
    crate::fabric::next_network_change()
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Session").field(&self.state()).finish()
    }
}
