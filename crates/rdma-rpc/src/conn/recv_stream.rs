//! The handle through which a call's messages are read.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use futures::{Stream, future::BoxFuture};

use super::{Connection, SendStream, offered, permit::MemoryPermit, watchdog::Watchdog};
use crate::{
    Body, Method, Response, Status,
    body::{Part, Payload},
    proto::{Answer, Failure, Key, Read, Record},
};

/// Reads a response on a client, where dropping it cancels the call, or a request on a server.
pub(crate) struct RecvStream {
    connection: Arc<Connection>,
    key: Key,
    /// Whether dropping it has to release the call.
    owns_call: bool,
    /// Few calls need it, and the others stay cheap to move.
    waits: Option<Box<Waits>>,
}

#[derive(Default)]
struct Waits {
    permit: Option<BoxFuture<'static, Result<Option<MemoryPermit>, Status>>>,
    watchdog: Watchdog,
}

impl RecvStream {
    /// Begins a client's call, unless the connection takes no more.
    #[inline]
    pub(crate) fn start(
        connection: Arc<Connection>,
        method: Method,
        deadline: Option<Instant>,
        record: Record,
    ) -> Result<Self, Arc<Connection>> {
        match connection.with(|state| state.proto.start(method, deadline, record)) {
            Some(key) => Ok(Self::new(connection, key, true)),
            None => Err(connection),
        }
    }

    #[inline]
    pub(super) fn new(connection: Arc<Connection>, key: Key, owns_call: bool) -> Self {
        Self {
            connection,
            key,
            owns_call,
            waits: None,
        }
    }

    /// The handle for sending the rest of a client's request.
    pub(crate) fn sender(&self) -> SendStream {
        SendStream::new(self.connection.clone(), self.key)
    }

    /// Waits for a response's headers if it is `streaming`, and otherwise for all of it.
    /// A response that is still arriving takes over the call.
    #[inline]
    pub(crate) fn poll_response(
        &mut self,
        cx: &mut Context<'_>,
        streaming: bool,
    ) -> Poll<Result<Response<Body>, Failure>> {
        let key = self.key;
        let answer = self.connection.with(|state| {
            let answer = state.proto.answer(key, streaming);
            if answer.is_none() {
                state.wait_to_read(key, cx);
            }
            answer
        });
        let Some(answer) = answer else {
            return self.wait(cx);
        };
        self.owns_call = false;
        Poll::Ready(match answer {
            Answer::Whole(message, metadata) => {
                let (payload, attachment) = offered::open(message, &self.connection, key);
                let mut response = Response::new(payload.into());
                if metadata.is_some() || attachment.is_some() {
                    let extras = response.extras_mut();
                    (extras.metadata, extras.trailers) = *metadata.unwrap_or_default();
                    extras.attachment = attachment;
                }
                Ok(response)
            }
            Answer::Stream(headers) => {
                let rest = Self::new(self.connection.clone(), key, true);
                let mut response = Response::new(Body::from_stream(rest));
                *response.metadata_mut() = headers;
                Ok(response)
            }
            Answer::Failed(failure) => Err(failure),
        })
    }

    /// The task has been registered as the call's reader, so failing the call wakes it.
    #[inline]
    fn wait<T>(&mut self, cx: &mut Context<'_>) -> Poll<T> {
        if Watchdog::is_needed(&self.connection) {
            self.poll_watchdog(cx);
        }
        Poll::Pending
    }

    #[cold]
    fn poll_watchdog(&mut self, cx: &mut Context<'_>) {
        let (connection, key) = (&self.connection, self.key);
        let deadline = connection.with(|state| state.proto.deadline(key));
        let watchdog = &mut self.waits.get_or_insert_default().watchdog;
        if let Poll::Ready(status) = watchdog.poll(cx, connection, deadline) {
            connection.with(|state| state.proto.abort(key, status));
        }
    }

    /// Grants an announced message, on a server once the budget has room for it.
    fn poll_grant(&mut self, cx: &mut Context<'_>, len: usize) -> Poll<Result<(), Status>> {
        let (connection, key) = (&self.connection, self.key);
        let waiting = &mut self.waits.get_or_insert_default().permit;
        let acquire = || Box::pin(MemoryPermit::acquire(connection.clone(), key, len)) as _;
        let permit = ready!(waiting.get_or_insert_with(acquire).as_mut().poll(cx));
        *waiting = None;
        match permit? {
            Some(permit) => permit.grant(),
            None => _ = connection.with(|state| state.proto.grant(key)),
        }
        Poll::Ready(Ok(()))
    }
}

impl Stream for RecvStream {
    type Item = Result<Part, Status>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let key = this.key;
        // A peer that keeps the inbox full must not keep other tasks from running.
        let turn = ready!(tokio::task::coop::poll_proceed(cx));
        let item = loop {
            let mut reservation = None;
            let read = this.connection.with(|state| {
                let read = state.proto.read(key);
                match &read {
                    Read::Message(message) if message.was_granted() => {
                        reservation = state.reservation(key);
                    }
                    Read::Message(_) | Read::End(_) => {}
                    Read::Announced(_) | Read::Arriving => state.wait_to_read(key, cx),
                    Read::Nothing => {
                        state.wait_to_read(key, cx);
                        state.release_unshared_reservation(key);
                    }
                }
                read
            });
            match read {
                Read::Message(message) => {
                    let (payload, attachment) = offered::open(message, &this.connection, key);
                    let payload = reservation.into_iter().fold(payload, Payload::counted);
                    break Some(Ok(Part::Message(payload, attachment)));
                }
                Read::End(Ok(trailers)) if trailers.is_empty() => break None,
                Read::End(end) => break Some(end.map(Part::Trailers)),
                Read::Announced(len) => match this.poll_grant(cx, len) {
                    Poll::Ready(Ok(())) => {}
                    Poll::Ready(Err(status)) => break Some(Err(status)),
                    Poll::Pending => return this.wait(cx),
                },
                Read::Arriving | Read::Nothing => return this.wait(cx),
            }
        };
        turn.made_progress();
        Poll::Ready(item)
    }
}

impl Drop for RecvStream {
    #[inline]
    fn drop(&mut self) {
        if self.owns_call {
            self.connection.with(|state| state.proto.release(self.key));
        }
    }
}
