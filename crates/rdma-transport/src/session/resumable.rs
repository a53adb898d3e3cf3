//! A link's part in its session: losing a connection, waiting, and taking the next one over.
//!
//! ```text
//! Live ── the connection fails, or a successor comes ──▶ Suspended ── time is up, or `stop` ──▶ ended
//!  ▲                                                      │     ▲
//!  │                                            successor ▼     │ that one fails too
//!  └───────────── both sides have said RESUME ────────── Rejoining
//! ```

use std::{
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Context,
    time::Duration,
};

use tokio::{
    sync::oneshot,
    time::{Instant, Sleep, sleep},
};
use tracing::Span;

use super::{Session, SessionState, Successor, registry::Entry, stream::Stream};
use crate::{Error, ErrorKind, Peer, packet::send::Outbox, stats::Counters, wake_flag::WakeFlag};

/// A session gives up after this many links in a row have each failed within [`BRIEF`], with
/// nothing delivered. Its time limit would never end that, since each resumption starts it afresh.
const MAX_FRUITLESS: u32 = 32;
const BRIEF: Duration = Duration::from_secs(60);

pub(crate) struct Resumable {
    pub(crate) session: Session,
    pub(crate) stream: Stream,
    /// From the loss of a connection until the session is live again.
    outage: Option<Outage>,
    /// How long its connections had been silent before they were given up.
    pub(crate) unnoticed: Duration,
    keep: Duration,
    /// The stream's progress when the last link was lost, and how many in a row have added none.
    standstill: (u64, u32),
    /// On a server.
    entry: Option<Entry>,
    flag: WakeFlag,
    counters: Arc<Counters>,
    span: Span,
}

struct Outage {
    cause: Error,
    expiry: Pin<Box<Sleep>>,
    /// Tells a client's [`Session::resume`] how the link that it brought has fared.
    outcome: Option<oneshot::Sender<Result<(), Error>>>,
}

/// What the link has to do.
pub(crate) enum Order {
    Adopt(Box<Successor>),
    End(Error),
}

impl Resumable {
    pub(crate) fn new(
        session: Session,
        stream: Stream,
        keep: Duration,
        entry: Option<Entry>,
        counters: &Arc<Counters>,
        span: &Span,
    ) -> Self {
        Self {
            session,
            stream,
            outage: None,
            unnoticed: Duration::ZERO,
            keep,
            standstill: (0, 0),
            entry,
            flag: WakeFlag::new(),
            counters: counters.clone(),
            span: span.clone(),
        }
    }

    #[inline]
    pub(crate) fn poll_order(&mut self, cx: &Context<'_>, has_link: bool) -> Option<Order> {
        let waker = self.flag.take(cx)?;
        self.attend(&mut Context::from_waker(&waker), has_link)
    }

    #[cold]
    fn attend(&mut self, cx: &mut Context<'_>, has_link: bool) -> Option<Order> {
        let mut inner = self.session.lock();
        inner.link.clone_from(cx.waker());
        let (successor, stopped) = (inner.successor.take(), inner.stopped.clone());
        let last_failure = inner.last_failure.clone();
        drop(inner);
        if let Some(successor) = successor {
            self.flag.raise();
            return Some(Order::Adopt(successor));
        }
        let outage = self.outage.as_mut()?;
        let why = match stopped.filter(|_| !has_link) {
            Some(reason) => format!("it cannot be resumed: {reason}"),
            None if outage.expiry.as_mut().poll(cx).is_ready() => {
                let last = last_failure.map(|error| format!(": {error}"));
                format!(
                    "it was not resumed within {:?}{}",
                    self.keep,
                    last.unwrap_or_default()
                )
            }
            None => return None,
        };
        Some(Order::End(and(&outage.cause, &why)))
    }

    /// Outlives a connection that has failed, unless the session has to end with it. `pieces` counts what
    /// has ever moved beside the frames.
    #[cold]
    pub(crate) fn suspend(
        &mut self,
        error: Error,
        has_successor: bool,
        pieces: u64,
    ) -> Result<(), Error> {
        if matches!(error.kind(), ErrorKind::Protocol | ErrorKind::InvalidInput) {
            return Err(error);
        }
        if let Some(entry) = self.entry.as_mut().filter(|_| !has_successor) {
            let bytes = self.stream.kept_for_owner();
            entry.suspend(bytes).map_err(|why| and(&error, &why))?;
        }
        self.flag.raise();
        if let Some(outage) = &mut self.outage {
            if let Some(outcome) = outage.outcome.take() {
                let _ = outcome.send(Err(error));
            }
            return Ok(());
        }
        let (progress, age) = (
            self.stream.progress() + pieces,
            self.session.lock().since.elapsed(),
        );
        self.standstill = match self.standstill {
            (before, links) if before == progress && age < BRIEF => {
                (before, links + u32::from(!has_successor))
            }
            _ => (progress, 0),
        };
        if self.standstill.1 >= MAX_FRUITLESS {
            let why = format!("the last {MAX_FRUITLESS} connections delivered nothing");
            return Err(and(&error, &why));
        }
        self.counters.suspensions.add(1);
        let is_planned = self.session.update(|inner| {
            (inner.state, inner.last_failure) = (SessionState::Suspended(error.clone()), None);
            inner.since = Instant::now();
            inner.is_moving
        });
        match self.entry {
            None if is_planned => {}
            None => tracing::warn!(parent: &self.span, %error, "the session is suspended"),
            Some(_) => tracing::info!(parent: &self.span, %error, "the session is suspended"),
        }
        self.outage = Some(Outage {
            cause: error,
            expiry: Box::pin(sleep(self.keep)),
            outcome: None,
        });
        Ok(())
    }

    /// Moves a suspended session onto a new connection.
    pub(crate) fn attach(&mut self, peer: &Peer, successor: Successor) -> Result<(), Error> {
        self.stream.on_new_link();
        self.session.lock().peer = peer.clone();
        if let Some(outage) = &mut self.outage {
            outage.outcome = successor.outcome;
        }
        successor
            .count
            .map_or(Ok(()), |count| self.stream.on_resume(count))
    }

    #[inline]
    pub(crate) fn flush(&mut self, outbox: &mut Outbox, is_idle: bool) {
        if self.outage.is_some() && !self.rejoin(outbox) {
            return;
        }
        let was_replaying = self.stream.is_replaying();
        self.stream.flush(outbox);
        outbox.awaits_ack = self.stream.is_full();
        if was_replaying && !self.stream.is_replaying() {
            // The owner may be waiting for this to close.
            self.flag.raise();
        }
        if is_idle {
            self.stream.shrink();
        }
        self.session
            .0
            .kept_bytes
            .store(self.stream.kept_bytes(), Relaxed);
    }

    /// Returns whether the session is live again.
    #[cold]
    fn rejoin(&mut self, outbox: &mut Outbox) -> bool {
        self.stream.tell_of_resumption(outbox);
        let Some(outage) = self.outage.take_if(|_| self.stream.is_joined()) else {
            return false;
        };
        self.entry.iter_mut().for_each(Entry::resume);
        self.counters.resumptions.add(1);
        let peer = self.session.update(|inner| {
            inner.downtime += inner.since.elapsed();
            (inner.state, inner.since) = (SessionState::Active, Instant::now());
            inner.peer.clone()
        });
        let (to, device) = (peer.address(), peer.device());
        tracing::info!(parent: &self.span, %to, device, "the session has resumed");
        if let Some(outcome) = outage.outcome {
            let _ = outcome.send(Ok(()));
        }
        // The owner's frames were turned away in this turn.
        self.flag.raise();
        true
    }

    /// Whether the peer may lack frames that are not on their way to it.
    pub(crate) fn is_interrupted(&self) -> bool {
        self.outage.is_some() || self.stream.is_replaying()
    }

    /// Releases all that the session holds, and its secret.
    pub(crate) fn end(&mut self) {
        (self.outage, self.entry) = (None, None);
        self.session.0.kept_bytes.store(0, Relaxed);
        self.session.update(|inner| {
            inner.state = SessionState::Ended;
            inner.successor.take()
        });
    }
}

impl Drop for Resumable {
    fn drop(&mut self) {
        self.end();
    }
}

/// The error that the connection would have ended with by itself, and why that stands.
fn and(cause: &Error, why: &str) -> Error {
    Error::new(cause.kind(), format!("{cause}; and {why}"))
}
