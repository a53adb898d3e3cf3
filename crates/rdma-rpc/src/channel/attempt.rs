//! One try of a call, on one connection, and what it shows of the server.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::Instant;

use super::picker::Picker;
use crate::{
    Body, Response,
    conn::{Connection, RecvStream},
    origin::Origin,
    proto::{Failure, Retry},
    remote::{Evidence, Remote},
};

/// Dropping it cancels the call on that connection.
pub(super) struct Attempt {
    pub(super) reader: RecvStream,
    /// Until it ends, if the channel ejects servers.
    began: Option<Instant>,
    /// Not if the request is a stream, whose sender then decides how long it takes.
    is_timed: bool,
}

impl Attempt {
    #[inline(always)]
    pub(super) fn new(reader: RecvStream, ejects: bool, is_timed: bool) -> Self {
        Self {
            reader,
            began: ejects.then(Instant::now),
            is_timed,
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
        if self.began.is_some() {
            self.end(picker, None);
        }
        Poll::Ready(Some((reply, self.reader.take_connection())))
    }

    /// Waits for a response's headers if it is `streaming`, and otherwise for all of it.
    #[inline(never)]
    pub(super) fn poll_full_response(
        &mut self,
        cx: &mut Context<'_>,
        picker: &Picker,
        streaming: bool,
        origin: &Origin,
    ) -> Poll<Result<Response<Body>, Failure>> {
        let outcome = ready!(self.reader.poll_full_response(cx, streaming, origin));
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

    #[inline(never)]
    fn end(&mut self, picker: &Picker, failure: Option<&Failure>) {
        let evidence = |time: Option<_>| match failure {
            None => Some(time.map_or(Evidence::Answered, Evidence::Served)),
            Some(failure) if failure.retry != Retry::Never => None,
            Some(failure) => Evidence::of_failure(&failure.status, time),
        };
        if let Some(now) = self.report(evidence) {
            picker.review(now);
        }
    }

    /// Gives the time, if a review is due.
    #[inline(always)]
    fn report(
        &mut self,
        evidence: impl FnOnce(Option<Duration>) -> Option<Evidence>,
    ) -> Option<Instant> {
        let (began, now) = (self.began.take()?, Instant::now());
        let evidence = evidence(self.is_timed.then(|| now - began))?;
        let remote: &Remote = self.reader.connection().remote.as_ref()?;
        remote.note(evidence, now).then_some(now)
    }

    #[cold]
    fn give_up(&mut self) {
        self.report(|time| time.map(Evidence::Late));
    }
}

impl Drop for Attempt {
    #[inline(always)]
    fn drop(&mut self) {
        if self.began.is_some() {
            self.give_up();
        }
    }
}
