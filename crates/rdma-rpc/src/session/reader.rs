//! The handle through which a call's messages are read.

use std::{
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::{Stream, future::BoxFuture};
use tokio::time::Instant;

use super::{
    Session,
    call::{Grant, Key, Message},
    record::Record,
    room::Room,
    state::State,
};
use crate::{
    Body, Method, Response, Status,
    body::{Part, Payload},
    metadata::MetadataMap,
    server::budget::Reservation,
    wire::frame::Signal,
};

/// Whether a failed call may be sent again on another connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Retry {
    #[default]
    Never,
    IfIdempotent,
    Safe,
}

pub(crate) struct Failure {
    pub(crate) status: Status,
    pub(crate) retry: Retry,
}

/// Reads a response on a client, where dropping it cancels the call, or a request on a server.
pub(crate) struct Reader {
    session: Arc<Session>,
    key: Key,
    /// Whether dropping it has to let go of the call.
    holds_call: bool,
    reserving: Option<BoxFuture<'static, Result<Option<Room>, Status>>>,
}

enum Next {
    /// A large one comes with its room in the server's budget.
    Message(Message, Option<Arc<Reservation>>),
    End(Result<MetadataMap, Status>),
    /// A large message needs this much of the server's budget.
    Reserve(usize),
}

enum Answer {
    Whole(Message, Option<Box<(MetadataMap, MetadataMap)>>),
    Stream(MetadataMap),
    Failed(Failure),
}

impl Reader {
    /// Begins a client's call, unless the session takes no more.
    #[inline]
    pub(crate) fn start(
        session: Arc<Session>,
        method: Method,
        deadline: Option<Instant>,
        record: Record,
    ) -> Result<Self, Arc<Session>> {
        match session.with(|state| state.start(method, deadline, record)) {
            Some(key) => Ok(Self::new(session, key, true)),
            None => Err(session),
        }
    }

    #[inline]
    pub(super) fn new(session: Arc<Session>, key: Key, holds_call: bool) -> Self {
        Self {
            session,
            key,
            holds_call,
            reserving: None,
        }
    }

    /// The handle for sending the rest of a client's request.
    pub(crate) fn writer(&self) -> super::Writer {
        super::Writer::new(self.session.clone(), self.key)
    }

    /// Waits for a response's headers if it is `streaming`, and otherwise for all of it.
    /// A response that is still arriving takes over the call.
    #[inline]
    pub(crate) fn poll_response(
        &mut self,
        cx: &Context<'_>,
        streaming: bool,
    ) -> Poll<Result<Response<Body>, Failure>> {
        let key = self.key;
        let answer = ready!(
            self.session
                .with(|state| state.poll_answer(key, cx, streaming))
        );
        self.holds_call = false;
        Poll::Ready(match answer {
            Answer::Whole(message, metadata) => {
                let (payload, attachment) = message.open(&self.session, key);
                let mut response = Response::new(payload.into());
                if metadata.is_some() || attachment.is_some() {
                    let extras = response.extras_mut();
                    (extras.metadata, extras.trailers) = *metadata.unwrap_or_default();
                    extras.attachment = attachment;
                }
                Ok(response)
            }
            Answer::Stream(headers) => {
                let rest = Self::new(self.session.clone(), key, true);
                let mut response = Response::new(Body::from_stream(rest));
                *response.metadata_mut() = headers;
                Ok(response)
            }
            Answer::Failed(failure) => Err(failure),
        })
    }
}

impl Stream for Reader {
    type Item = Result<Part, Status>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self {
            session,
            key,
            reserving,
            ..
        } = self.get_mut();
        // A peer that keeps the inbox full must not keep other tasks from running.
        let turn = ready!(tokio::task::coop::poll_proceed(cx));
        let item = loop {
            match ready!(session.with(|state| state.poll_next(*key, cx))) {
                Next::Message(message, reservation) => {
                    let (payload, attachment) = message.open(session, *key);
                    let payload = reservation.into_iter().fold(payload, Payload::counted);
                    break Some(Ok(Part::Message(payload, attachment)));
                }
                Next::End(Ok(trailers)) if trailers.is_empty() => break None,
                Next::End(end) => break Some(end.map(Part::Trailers)),
                Next::Reserve(len) => {
                    let reserve = reserving
                        .get_or_insert_with(|| Box::pin(Room::reserve(session.clone(), *key, len)));
                    let reserved = ready!(reserve.as_mut().poll(cx));
                    *reserving = None;
                    match reserved {
                        Ok(room) => {
                            let reservation = room.map(|room| room.reservation);
                            session.with(|state| state.grant(*key, reservation));
                        }
                        Err(status) => break Some(Err(status)),
                    }
                }
            }
        };
        turn.made_progress();
        Poll::Ready(item)
    }
}

impl Drop for Reader {
    #[inline]
    fn drop(&mut self) {
        if self.holds_call {
            self.session.with(|state| state.release(self.key));
        }
    }
}

impl State {
    #[inline]
    fn poll_answer(&mut self, key: Key, cx: &Context<'_>, streaming: bool) -> Poll<Answer> {
        let call = self.calls.get(key).expect("a reader holds its call");
        let announced = matches!(call.incoming_large, Grant::Announced(_));
        let answer = match &mut call.end {
            Some(Ok(trailers)) if call.inbox.len() == 1 => {
                let headers = call.headers.take().unwrap_or_default();
                let any = !headers.is_empty() || !trailers.is_empty();
                let metadata = any.then(|| Box::new((headers, mem::take(trailers))));
                Answer::Whole(call.inbox.pop_front().expect("one message"), metadata)
            }
            Some(Err(status)) if !streaming || call.headers.is_none() => {
                let mut status = status.clone();
                status
                    .metadata_mut()
                    .merge(call.headers.take().unwrap_or_default());
                Answer::Failed(Failure {
                    status,
                    retry: call.retry,
                })
            }
            // A second message to a unary call could fill the window, so it too is handed over.
            end if end.is_some()
                || streaming && call.headers.is_some()
                || call.inbox.len() + usize::from(announced) > 1 =>
            {
                return Poll::Ready(Answer::Stream(
                    call.headers.replace(MetadataMap::new()).unwrap_or_default(),
                ));
            }
            _ => {
                call.reader = Some(cx.waker().clone());
                if announced {
                    self.grant(key, None);
                }
                return Poll::Pending;
            }
        };
        self.release(key);
        Poll::Ready(answer)
    }

    fn poll_next(&mut self, key: Key, cx: &Context<'_>) -> Poll<Next> {
        let Some(call) = self.calls.get(key) else {
            let over = || Status::cancelled("the call is over, so its request cannot be read");
            return Poll::Ready(Next::End(Err(self.closed.clone().unwrap_or_else(over))));
        };
        if let Some(message) = call.inbox.pop_front() {
            call.window_read += message.cost;
            let reservation = call.reservation.clone().filter(|_| message.cost == 0);
            if let (Some(id), None) = (call.id, &call.end)
                && call.window_read >= self.own.window / 2
            {
                let bytes = mem::take(&mut call.window_read);
                call.window_used -= bytes;
                self.signal(Signal::Window {
                    call: id,
                    bytes: bytes as u32,
                });
            }
            return Poll::Ready(Next::Message(message, reservation));
        }
        match &mut call.end {
            Some(Ok(trailers)) => return Poll::Ready(Next::End(Ok(mem::take(trailers)))),
            Some(Err(status)) => return Poll::Ready(Next::End(Err(status.clone()))),
            None => call.reader = Some(cx.waker().clone()),
        }
        match call.incoming_large {
            Grant::Announced(len) if self.share.is_some() => {
                return Poll::Ready(Next::Reserve(len as usize));
            }
            Grant::Announced(_) => self.grant(key, None),
            Grant::Granted(_) => {}
            // A stream that waits for its next message is done with the last. A unary call, which
            // waits for its end, still has the payload.
            Grant::None if call.assembly.is_none() => {
                call.reservation
                    .take_if(|room| Arc::strong_count(room) == 1);
            }
            Grant::None => {}
        }
        Poll::Pending
    }

    /// Lets the announced message come.
    fn grant(&mut self, key: Key, reservation: Option<Arc<Reservation>>) {
        if let Some(call) = self.calls.get(key).filter(|call| !call.aborted)
            && let (Some(id), Grant::Announced(len)) = (call.id, call.incoming_large)
        {
            (call.incoming_large, call.reservation) = (Grant::Granted(len), reservation);
            self.signal(Signal::Grant { call: id });
        }
    }
}
