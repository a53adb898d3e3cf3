//! Links that outlive their connections.
//!
//! A [`Link`] that has a session does not fail when its connection breaks. It is *suspended*: it
//! gives no room for frames, and keeps those that the peer may not have. The client then dials again,
//! by any path to the same server, and both links go on where they stopped. Each frame arrives once
//! and in order, and bulk transfers go on from their last whole piece.
//!
//! A client begins with [`Session::connect`], and calls [`Session::resume`] whenever the session is
//! suspended. A server accepts through [`Sessions`]. Both keep driving the link as they would any
//! other. A close, a broken rule, or a suspension that lasts too long fails the link for good.

mod handshake;
mod log;
mod registry;
pub(crate) mod resumable;
mod stream;

use std::{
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

pub use self::registry::Sessions;
use crate::{
    Address, Connector, Error, ErrorKind, Peer,
    config::{TIMES, check_range},
    link::Link,
    setup::{Purpose, within},
    sync::lock,
    wire::{
        Token,
        session::{Counts, SessionFrame, Terms, out_of_turn},
    },
};

/// Watches and steers a link's session from any task. Get it from [`Link::session`].
#[derive(Clone)]
pub struct Session(Arc<Shared>);

// No user's code runs while its state is half changed. Released types that hold one were unwind-safe.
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
    pub(crate) link: Link,
    attempt: u64,
    /// On a client: what the server's RESUME said, and who waits to hear how this ends.
    counts: Option<Counts>,
    outcome: Option<oneshot::Sender<Result<(), Error>>>,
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
    fn new(secret: Token, link: &Link) -> Self {
        Self(Arc::new(Shared {
            secret,
            inner: Mutex::new(Inner {
                state: SessionState::Active,
                peer: link.peer().clone(),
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

    /// Like [`Connector::connect_resolved`], and asks for a session that may be suspended for up to
    /// `keep` at a time: 10 ms to 24 h. If the server allows none, the link is an ordinary one.
    pub async fn connect(
        connector: &Connector,
        lookup: impl Future<Output = Result<Vec<Address>, Error>> + Send + 'static,
        keep: Duration,
    ) -> Result<Link, Error> {
        check_range("the time to resume in", keep, TIMES)?;
        let config = connector.config();
        let (mut link, is_allowed) = connector.dial(lookup, Purpose::Begin).await?;
        if !is_allowed {
            tracing::warn!(parent: link.span(), "the server allows no resumption");
            return Ok(link);
        }
        // The server may learn of a loss sooner than this side does.
        let notice = config
            .keepalive
            .map(|(interval, timeout)| interval + timeout);
        let asked = Terms {
            max_frame: handshake::largest_frame(&link, config),
            hold: keep + notice.unwrap_or_default(),
        };
        let (terms, secret) = match ask(&mut link, SessionFrame::Begin(asked), connector).await? {
            SessionFrame::Begun(terms, secret) => (terms, secret),
            other => return Err(out_of_turn(other.kind())),
        };
        if terms.hold.as_millis() < keep.as_millis() {
            tracing::warn!(parent: link.span(), "the server holds a suspended session for only {:?}", terms.hold);
        }
        let max_frame = handshake::agree_on_frames(terms, &link, config)?;
        let session = Self::new(secret, &link);
        handshake::begin(&mut link, session, max_frame, keep, None, config);
        Ok(link)
    }

    /// On a client: connects to a numeric `address`, proves the path, and moves the session there.
    /// It returns when the session is active on the new connection.
    ///
    /// A session that is active can be moved too. Attempts may run side by side, and be dropped. One
    /// fails with [`SessionUnknown`](ErrorKind::SessionUnknown) if that server does not have the
    /// session. `connector` must have the slot size that the session began with.
    ///
    /// With TLS, the server must prove the name that it proved at first, whatever `address` is, and
    /// this side must show the certificate that it showed then.
    pub async fn resume(&self, connector: &Connector, address: &Address) -> Result<(), Error> {
        let outcome = self.try_to_resume(connector, address).await;
        outcome.inspect_err(|error| self.lock().last_failure = Some(error.clone()))
    }

    async fn try_to_resume(&self, connector: &Connector, address: &Address) -> Result<(), Error> {
        let unknown = || {
            let mut text = format!(
                "{address} does not have the session: it has restarted, has given the session up, or is another server"
            );
            if connector.config().has_tls() {
                text += "; or this side's certificate has changed";
            }
            Error::new(ErrorKind::SessionUnknown, text)
        };
        let known = self.peer();
        if known.is_encrypted() != connector.config().has_tls() {
            let text = "a session cannot move between TLS and clear text";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let named = address.clone().found_for(&known.address);
        let lookup = std::future::ready(Ok(vec![named]));
        let (mut link, true) = connector.dial(lookup, Purpose::Join).await? else {
            return Err(unknown());
        };
        let mut attempts = self.0.attempts.lock().await;
        *attempts += 1;
        let (attempt, secret) = (*attempts, self.0.secret);
        let _moving = Moving::begin(self);
        let counts = match ask(&mut link, SessionFrame::Join { attempt, secret }, connector).await?
        {
            SessionFrame::Resume(counts) => Some(counts),
            SessionFrame::Unknown => return Err(unknown()),
            other => return Err(out_of_turn(other.kind())),
        };
        let (sender, outcome) = oneshot::channel();
        let successor = Successor {
            link,
            attempt,
            counts,
            outcome: Some(sender),
        };
        drop(self.hand_over(Box::new(successor)));
        let ended = |_| Error::new(ErrorKind::Closed, "the session has ended");
        outcome.await.map_err(ended)?
    }

    /// Gives `successor` back if it comes too late.
    fn hand_over(&self, successor: Box<Successor>) -> Result<(), Box<Successor>> {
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
    pub fn downtime(&self) -> Duration {
        let inner = self.lock();
        match inner.state {
            SessionState::Suspended(_) => inner.downtime + inner.since.elapsed(),
            _ => inner.downtime,
        }
    }

    /// The bytes of frames and pieces that this side holds in case they have to be sent again.
    pub fn kept_bytes(&self) -> usize {
        self.0.kept_bytes.load(Relaxed)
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

/// Ends when a port, an address or an RDMA device of this host next comes or changes, which makes it
/// worth trying at once to resume.
pub fn next_network_change() -> impl Future<Output = ()> + Send {
    crate::fabric::next_network_change()
}

async fn ask(
    link: &mut Link,
    question: SessionFrame,
    connector: &Connector,
) -> Result<SessionFrame, Error> {
    let exchange = async {
        handshake::say(link, question).await?;
        handshake::hear(link).await
    };
    let complaint = "the server did not answer about the session";
    within(connector.config().handshake_timeout, complaint, exchange).await
}

/// Marks a JOIN that was begun while the session was active, until it is dropped.
struct Moving<'a>(&'a Session);

impl<'a> Moving<'a> {
    fn begin(session: &'a Session) -> Self {
        let mut inner = session.lock();
        inner.is_moving = matches!(inner.state, SessionState::Active);
        Self(session)
    }
}

impl Drop for Moving<'_> {
    fn drop(&mut self) {
        self.0.update(|inner| inner.is_moving = false);
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Session").field(&self.state()).finish()
    }
}
