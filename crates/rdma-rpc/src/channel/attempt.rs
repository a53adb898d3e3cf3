//! One try of a call, on one connection, and what it shows of the server.

use std::{
    mem,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;

use super::picker::Picker;
use crate::{
    Body, Response,
    conn::{Connection, RecvStream},
    method::Replies,
    origin::Origin,
    proto::{Failure, Retry},
    remote::{Evidence, Stopwatch},
};

/// Dropping it cancels the call on that connection.
pub(super) struct Attempt {
    pub(super) reader: RecvStream,
}

impl Attempt {
    #[inline(always)]
    pub(super) fn new(mut reader: RecvStream, ejects: bool, is_timed: bool) -> Self {
        reader.stopwatch = Self::stopwatch(reader.connection(), ejects, is_timed);
        Self { reader }
    }

    #[inline(always)]
    pub(super) fn stopwatch(connection: &Connection, ejects: bool, is_timed: bool) -> Stopwatch {
        match &connection.remote {
            Some(remote) if ejects => remote.start_stopwatch(is_timed),
            _ => Stopwatch::default(),
        }
    }

    /// The reply to a small call, which ends the attempt, or `None` if the call has grown.
    #[inline(always)]
    pub(super) fn poll_small_reply(
        &mut self,
        cx: &mut Context<'_>,
        picker: &Picker,
    ) -> Poll<Option<(Bytes, Option<Arc<Connection>>)>> {
        let Some(reply) = ready!(self.reader.poll_small_reply(cx)) else {
            return Poll::Ready(None);
        };
        self.end(picker, None);
        Poll::Ready(Some((reply, self.reader.take_connection())))
    }

    /// Waits for a response's headers if it is `streaming`, and otherwise for all of it.
    #[inline(never)]
    pub(super) fn poll_full_response(
        &mut self,
        cx: &mut Context<'_>,
        picker: &Picker,
        replies: Replies,
        origin: &Origin,
    ) -> Poll<Result<Response<Body>, Failure>> {
        let outcome = ready!(self.reader.poll_full_response(cx, replies, origin));
        self.end(picker, outcome.as_ref().err());
        Poll::Ready(match outcome {
            Ok(mut response) => {
                response.connection = self.reader.take_connection();
                Ok(response)
            }
            Err(Failure { status, retry }) => {
                let status = status.at_server(self.reader.connection().server());
                Err(Failure { status, retry })
            }
        })
    }

    #[inline(always)]
    fn end(&mut self, picker: &Picker, failure: Option<&Failure>) {
        if self.reader.stopwatch.is_running() {
            self.report(picker, failure);
        }
    }

    #[inline(never)]
    fn report(&mut self, picker: &Picker, failure: Option<&Failure>) {
        let evidence = |time: Option<_>| match failure {
            None => Some(time.map_or(Evidence::Answered, Evidence::Served)),
            Some(failure) if failure.retry != Retry::Never => None,
            Some(failure) => Evidence::of_failure(&failure.status, time),
        };
        let watch = mem::take(&mut self.reader.stopwatch);
        if (self.reader.connection().remote.as_ref()).is_some_and(|it| it.on_end(watch, evidence)) {
            picker.review();
        }
    }
}
