//! A link as a `Sink` and a `Stream`, with a task that keeps it alive.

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
    link::Link,
    stats::Counters,
    sync::lock,
    wire::packet::{FRAME_HEADER, kind},
};

/// Bytes of frames that wait on either side of the link before back-pressure sets in.
const BACKLOG: usize = 32 << 10;
/// Rounds of work after which the driver lets other tasks run.
const ROUNDS: usize = 16;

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
    outgoing: Backlog,
    incoming: Backlog,
    closing: bool,
    /// Why no more frames move.
    end: Option<Error>,
    closed: Option<Result<(), Error>>,
    driver: Option<Waker>,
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

fn wake(waker: &mut Option<Waker>) -> bool {
    waker.take().map(Waker::wake).is_some()
}

fn wait<T>(waker: &mut Option<Waker>, cx: &Context<'_>) -> Poll<T> {
    *waker = Some(cx.waker().clone());
    Poll::Pending
}

impl Connection {
    pub(crate) fn spawn(link: Link, close_timeout: Duration) -> Self {
        let connection = Self {
            shared: Arc::default(),
            peer: link.peer().clone(),
            greeting: link.peer_greeting().clone(),
            max_frame: link.max_frame_size(),
            counters: link.counters().clone(),
            stream_ended: false,
        };
        let span = link.span().clone();
        let driver = Driver {
            link,
            shared: connection.shared.clone(),
            written: Vec::new(),
        };
        tokio::spawn(driver.run(close_timeout).instrument(span));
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
                wake(&mut shared.driver);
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
        wake(&mut shared.driver);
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
        shared.closing = true;
        wake(&mut shared.driver);
        match shared.closed.clone() {
            Some(outcome) => Poll::Ready(outcome),
            None => wait(&mut shared.writer, cx),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let shared = &mut *lock(&self.shared);
        shared.closing = true;
        wake(&mut shared.driver);
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.peer).finish()
    }
}

struct Driver {
    link: Link,
    shared: Arc<Mutex<Shared>>,
    /// Frames to drop outside the lock, since their owners are the user's.
    written: Vec<Bytes>,
}

impl Driver {
    async fn run(mut self, close_timeout: Duration) {
        poll_fn(|cx| self.poll_until(cx, |shared| shared.closing)).await;
        let flushed = poll_fn(|cx| self.poll_until(cx, |shared| shared.outgoing.frames.is_empty()));
        // Frames left over make the end an abrupt one, which the peer must not take for a close.
        if tokio::time::timeout(close_timeout, flushed).await.is_ok() {
            let failure = self.link.failure().map(Error::to_string);
            let outcome = self
                .link
                .close(&failure.unwrap_or_default(), close_timeout)
                .await;
            lock(&self.shared).closed = Some(outcome);
        }
    }

    /// Moves frames both ways until `done`, or until the link fails.
    fn poll_until(&mut self, cx: &mut Context<'_>, done: fn(&Shared) -> bool) -> Poll<()> {
        for _ in 0..ROUNDS {
            self.link.receive(cx);
            let mut shared = lock(&self.shared);
            let mut woke = false;
            while !shared.incoming.is_full()
                && let Ok(Some(frame)) = self.link.next_frame()
            {
                shared.incoming.push(frame);
                woke |= wake(&mut shared.reader);
            }
            while let Some(frame) = shared.outgoing.frames.front()
                && self.link.write(kind::DATA, frame)
            {
                self.written.extend(shared.outgoing.pop());
                woke |= wake(&mut shared.writer);
            }
            let finished = done(&shared);
            shared.driver = Some(cx.waker().clone());
            drop(shared);
            self.link.flush();
            self.written.drain(..).for_each(drop_contained);
            if finished || self.link.failure().is_some() {
                self.publish_failure();
                return Poll::Ready(());
            }
            if woke {
                // Whoever was woken may have more to send, so sleeping would be premature.
                break;
            }
            std::task::ready!(self.link.poll_wait(cx));
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Hands over what is left of a failed link: at most a slot for each credit.
    fn publish_failure(&mut self) {
        if self.link.failure().is_none() {
            return;
        }
        let shared = &mut *lock(&self.shared);
        while let Ok(Some(frame)) = self.link.next_frame() {
            shared.incoming.push(frame);
        }
        shared.end(self.link.failure().cloned());
    }
}

impl Shared {
    fn end(&mut self, cause: Option<Error>) {
        self.end = self.end.take().or(cause);
        wake(&mut self.reader);
        wake(&mut self.writer);
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.publish_failure();
        let stopped = Error::new(ErrorKind::Disconnected, "the connection's task was stopped");
        let shared = &mut *lock(&self.shared);
        shared.closed.get_or_insert(Err(stopped.clone()));
        shared.end(Some(stopped));
    }
}
