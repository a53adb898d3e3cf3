//! A link as a `Sink` and a `Stream`, which its reactor keeps alive.

use std::{
    collections::VecDeque,
    fmt,
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use futures::{Sink, Stream};
use tracing::Instrument;

use crate::{
    Error, ErrorKind, Peer, Stats,
    foreign::drop_contained,
    link::{Driver, InStandstill, Link, Turn},
    stats::Counters,
    sync::lock,
    wire::packet::FRAME_HEADER,
};

/// Bytes of frames that wait on either side of the link before back-pressure sets in.
const BACKLOG: usize = 32 << 10;

/// An established connection: a [`Sink`] and a [`Stream`] of frames, in order.
///
/// - Frames fed before a flush share SENDs. A flush ends when they are all posted.
/// - A frame above [`max_frame_size`](Self::max_frame_size) is refused, and the connection goes on.
/// - The stream ends with `None` only after an orderly close by either side. Any other end is an
///   error, which comes once, after the frames that arrived before it.
/// - Closing the sink closes both directions. Dropping the connection does so in the background.
/// - Cancelling a `send` or a `next` never loses or tears a frame that was accepted.
///
/// A reader may pause for any length of time: its side keeps pinging while it holds the peer up.
pub struct Connection {
    shared: Arc<Mutex<Shared>>,
    peer: Peer,
    greeting: Bytes,
    max_frame: usize,
    counters: Arc<Counters>,
    stream_ended: bool,
}

#[derive(Default)]
struct Backlog {
    frames: VecDeque<Bytes>,
    bytes: usize,
}

#[derive(Default)]
struct Shared {
    /// Until the closing task takes it.
    link: Option<Link>,
    outgoing: Backlog,
    incoming: Backlog,
    closing: bool,
    /// Why no more frames move.
    end: Option<Error>,
    closed: Option<Result<(), Error>>,
    is_detached: bool,
    closer: Option<Waker>,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl Backlog {
    fn push(&mut self, frame: Bytes) {
        self.bytes += FRAME_HEADER + frame.len();
        self.frames.push_back(frame);
    }

    fn pop(&mut self) -> Option<Bytes> {
        let frame = self.frames.pop_front()?;
        self.bytes -= FRAME_HEADER + frame.len();
        Some(frame)
    }

    fn is_full(&self) -> bool {
        self.bytes >= BACKLOG
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.frames.drain(..).for_each(drop_contained);
    }
}

fn wake(waker: &mut Option<Waker>) {
    waker.take().into_iter().for_each(Waker::wake);
}

fn wait<T>(waker: &mut Option<Waker>, cx: &Context<'_>) -> Poll<T> {
    *waker = Some(cx.waker().clone());
    Poll::Pending
}

impl Connection {
    pub(crate) fn spawn(mut link: Link, close_timeout: Duration) -> Self {
        let connection = Self {
            shared: Arc::default(),
            peer: link.peer().clone(),
            greeting: link.peer_greeting().clone(),
            max_frame: link.max_frame_size(),
            counters: link.counters().clone(),
            stream_ended: false,
        };
        let span = link.span().clone();
        let mut shared = lock(&connection.shared);
        let attached = link.attach(connection.shared.clone(), InStandstill::FallSilent);
        (shared.link, shared.end) = (Some(link), attached.err());
        drop(shared);
        let closer = Closer(connection.shared.clone());
        tokio::spawn(closer.run(close_timeout).instrument(span));
        connection
    }

    /// The other end.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// What the peer set with [`Config::greeting`](crate::Config::greeting).
    pub fn peer_greeting(&self) -> &Bytes {
        &self.greeting
    }

    /// The largest frame that can be sent: 8 B less than the smaller of the two sides' slots.
    pub fn max_frame_size(&self) -> usize {
        self.max_frame
    }

    /// What this side has done so far.
    pub fn stats(&self) -> Stats {
        self.counters.snapshot()
    }
}

impl Stream for Connection {
    type Item = Result<Bytes, Error>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let shared = &mut *lock(&this.shared);
        let was_full = shared.incoming.is_full();
        if let Some(frame) = shared.incoming.pop() {
            if was_full && !shared.incoming.is_full() {
                shared.wake_driver();
            }
            return Poll::Ready(Some(Ok(frame)));
        }
        let Some(end) = &shared.end else {
            return wait(&mut shared.reader, cx);
        };
        let report = end.kind() != ErrorKind::Closed && !this.stream_ended;
        this.stream_ended = true;
        Poll::Ready(report.then(|| Err(end.clone())))
    }
}

impl Sink<Bytes> for Connection {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let shared = &mut *lock(&self.shared);
        match &shared.end {
            Some(end) => Poll::Ready(Err(end.clone())),
            None if shared.outgoing.is_full() => wait(&mut shared.writer, cx),
            None => Poll::Ready(Ok(())),
        }
    }

    fn start_send(self: Pin<&mut Self>, frame: Bytes) -> Result<(), Error> {
        let (len, max) = (frame.len(), self.max_frame);
        if len > max {
            let text = format!("a frame of {len} B is over this connection's limit of {max} B");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let shared = &mut *lock(&self.shared);
        if let Some(end) = &shared.end {
            return Err(end.clone());
        }
        shared.outgoing.push(frame);
        shared.wake_driver();
        Ok(())
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let shared = &mut *lock(&self.shared);
        match &shared.end {
            _ if shared.outgoing.frames.is_empty() => Poll::Ready(Ok(())),
            Some(end) => Poll::Ready(Err(end.clone())),
            None => wait(&mut shared.writer, cx),
        }
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        std::task::ready!(self.as_mut().poll_flush(cx))?;
        let shared = &mut *lock(&self.shared);
        shared.begin_close();
        match shared.closed.clone() {
            Some(outcome) => Poll::Ready(outcome),
            None => wait(&mut shared.writer, cx),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        lock(&self.shared).begin_close();
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.peer).finish()
    }
}

impl Shared {
    fn wake_driver(&self) {
        self.link.iter().for_each(Link::wake_driver);
    }

    fn begin_close(&mut self) {
        self.closing = true;
        self.wake_driver();
        wake(&mut self.closer);
    }

    fn end(&mut self, cause: Error) {
        self.end.get_or_insert(cause);
        let wakers = [&mut self.reader, &mut self.writer, &mut self.closer];
        wakers.into_iter().for_each(wake);
    }
}

impl Driver for Mutex<Shared> {
    fn drive(&self, turn: &mut Turn<'_>) {
        let shared = &mut *lock(self);
        let Some(link) = &mut shared.link else { return };
        if !link.take_turn(turn) {
            return;
        }
        let unread = shared.incoming.frames.len();
        while !shared.incoming.is_full()
            && let Ok(Some(frame)) = link.next_frame()
        {
            shared.incoming.push(frame);
        }
        // It has no use for transfers, of which a peer can still speak.
        while link.next_transfer_event().is_some() {}
        let mut written = Backlog::default();
        while let Some(frame) = shared.outgoing.frames.front()
            && link.write_frame(&[frame])
        {
            written.frames.extend(shared.outgoing.pop());
        }
        let has_written = !written.frames.is_empty();
        if has_written {
            turn.defer(|| drop(written));
        }
        let has_more = link.end_round(turn);
        let failure = link.failure().cloned();
        // What is left of a failed link is at most a slot for each credit.
        while failure.is_some()
            && let Ok(Some(frame)) = link.next_frame()
        {
            shared.incoming.push(frame);
        }
        shared.is_detached =
            failure.is_some() || shared.closing && shared.outgoing.frames.is_empty();
        if shared.is_detached {
            shared.end = shared.end.take().or(link.failure().cloned());
            link.detach();
        } else if has_more {
            link.wake_driver();
        }
        let has_read = shared.incoming.frames.len() > unread;
        for (waker, has_news) in [
            (&mut shared.reader, has_read),
            (&mut shared.writer, has_written),
            (&mut shared.closer, false),
        ] {
            let waker = waker.take_if(|_| has_news || shared.is_detached);
            waker.into_iter().for_each(|waker| turn.wake(waker));
        }
    }

    fn stop(&self, cause: Error) {
        lock(self).end(cause);
    }
}

/// The task that says goodbye. Until then it only waits.
struct Closer(Arc<Mutex<Shared>>);

impl Closer {
    async fn run(self, limit: Duration) {
        self.until(|shared| shared.closing || shared.end.is_some())
            .await;
        let flushed = self.until(|shared| shared.is_detached || shared.end.is_some());
        // Frames left over make the end an abrupt one, which the peer must not take for a close.
        let _ = tokio::time::timeout(limit, flushed).await;
        let Some(mut link) = self.take_link(|shared| shared.is_detached) else {
            return;
        };
        let failure = link.failure().map(Error::to_string);
        let outcome = link.close(&failure.unwrap_or_default(), limit).await;
        let shared = &mut *lock(&self.0);
        shared.closed = Some(outcome);
        shared.end = shared.end.take().or(link.failure().cloned());
    }

    async fn until(&self, holds: fn(&Shared) -> bool) {
        poll_fn(|cx| match &mut *lock(&self.0) {
            shared if holds(shared) => Poll::Ready(()),
            shared => wait(&mut shared.closer, cx),
        })
        .await;
    }

    fn take_link(&self, when: fn(&Shared) -> bool) -> Option<Link> {
        let shared = &mut *lock(&self.0);
        when(shared).then(|| shared.link.take())?
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        drop(self.take_link(|_| true));
        let stopped = Error::new(ErrorKind::Disconnected, "the connection's task was stopped");
        let shared = &mut *lock(&self.0);
        shared.closed.get_or_insert(Err(stopped.clone()));
        shared.end(stopped);
    }
}
