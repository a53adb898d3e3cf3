//! A server's answer to a call, from its handler's outcome to its last record.

use std::ops::Deref;

use super::SendStream;
use crate::{
    Attachment, Body, Code, Response, Status,
    admission::{Claim, Need},
    body::Payload,
    conn::Connection,
    proto::Record,
    response::Extras,
    user_code,
    wire::brief::Brief,
};

impl<C: Deref<Target = Connection>> SendStream<C> {
    /// Sends a response that is all here. Anything else comes back, to be [`stream`](Self::stream)ed.
    #[inline]
    pub(crate) fn respond(
        &mut self,
        outcome: Result<Response<Body>, Status>,
    ) -> Option<Response<Body>> {
        // It is only lent, since each move of it costs as much as a lock.
        if let Ok(response) = &outcome
            && self.respond_briefly(response).is_some()
        {
            user_code::discard(outcome);
            return None;
        }
        self.respond_at_length(outcome)
    }

    #[inline(never)]
    fn respond_at_length(
        &mut self,
        outcome: Result<Response<Body>, Status>,
    ) -> Option<Response<Body>> {
        let outcome = match outcome {
            Ok(response)
                if response
                    .extras
                    .as_ref()
                    .is_some_and(|extras| Attachment::is_away(&extras.attachment)) =>
            {
                return Some(response);
            }
            Ok(Response {
                message, extras, ..
            }) => match message.into_single() {
                Ok(payload) if payload.needs_room() && !self.has_room_to_encode() => {
                    return Some(Response {
                        extras,
                        ..Response::new(payload.into())
                    });
                }
                Ok(payload) => self.respond_in_record(payload, extras),
                Err(message) => {
                    return Some(Response {
                        extras,
                        ..Response::new(message)
                    });
                }
            },
            Err(status) => Err(status),
        };
        if let Err(status) = outcome {
            self.fail(status);
        }
        None
    }

    #[inline(never)]
    fn has_room_to_encode(&self) -> bool {
        let claim = || {
            Claim::new(
                self.key,
                self.connection.method_of(self.key),
                0,
                Need::Encode,
            )
        };
        let account = self.connection.replies().filter(|it| it.may_be_full());
        account.is_none_or(|it| it.first_with_room([claim()]).is_some())
    }

    /// `None` if it is not a [`Brief`], and nothing was sent.
    #[inline(always)]
    fn respond_briefly(&mut self, response: &Response<Body>) -> Option<()> {
        let payload = response.message.as_single()?;
        let limit = self.connection.terms.limits.max_metadata;
        let metadata = match &response.extras {
            None => &[],
            Some(it) if it.attachment.is_none() && it.trailers.is_empty() => {
                it.metadata.encoded(limit).ok()?
            }
            Some(_) => return None,
        };
        if metadata.len() + payload.len() > self.connection.largest_brief {
            return None;
        }
        let finish =
            |message: Option<&[u8]>| self.finish_brief(Brief::new(metadata, message, true));
        if let Err(status) = Payload::with_encoded(Some(payload), finish) {
            self.fail(status);
        }
        Some(())
    }

    fn respond_in_record(
        &mut self,
        payload: Payload,
        extras: Option<Box<Extras>>,
    ) -> Result<(), Status> {
        let (terms, extras) = (
            &self.connection.terms,
            extras.map(|it| *it).unwrap_or_default(),
        );
        let room = payload.room();
        let mut record = Attachment::record(terms, payload, &extras.attachment)?;
        record.set_headers(terms, &extras.metadata)?;
        record.set_trailers(terms, extras.trailers)?;
        drop(extras.attachment);
        record.count(|len, address| {
            let (method, need) = (self.connection.method_of(self.key), Need::Keep { address });
            Some((self.connection.replies()?).claim(Claim::new(self.key, method, len, need)))
        });
        drop(room);
        self.finish(record, Code::Ok);
        Ok(())
    }

    /// Sends a response's headers, then its messages, then its end.
    pub(crate) async fn stream(mut self, response: Response<Body>) {
        let terms = &self.connection.terms;
        let send = async {
            let mut extras = response.extras.map(|it| *it).unwrap_or_default();
            let headers = extras.metadata.encoded(terms.limits.max_metadata)?;
            let headers = Brief::new(headers, None, false);
            self.connection.with(|state| state.on_answered(self.key));
            match headers.metadata.len() <= self.connection.largest_brief {
                true => self.push_bare(headers.metadata, false),
                false => self.push(headers.into()),
            };
            let body = response.message.with_attachment(extras.attachment);
            extras.trailers.merge(self.pump(body).await?);
            if extras.trailers.is_empty() {
                return Ok(None);
            }
            let mut end = Record::default();
            end.set_trailers(terms, extras.trailers)?;
            Ok(Some(end))
        };
        match self.unless_over(send).await {
            Some(Ok(None)) => self.finish_brief(Brief::new(&[], None, true)),
            Some(Ok(Some(end))) => self.finish(end, Code::Ok),
            Some(Err(status)) => self.fail(status),
            None => self.abandon(),
        }
    }

    /// Writes or queues the last record of a response, and releases the call.
    #[inline]
    fn finish_brief(&mut self, brief: Brief<'_>) {
        self.finished = true;
        self.connection.with(|state| {
            let Some(link) = &mut state.link else {
                return state.proto.release(self.key);
            };
            if state.proto.respond_brief(self.key, brief, link) {
                state.on_written(self.posts_at_once || state.proto.in_flight() == 0);
            }
        });
    }

    fn finish(&mut self, mut record: Record, code: Code) {
        record.set_end();
        self.finished = true;
        self.connection
            .with(|state| state.proto.respond(self.key, record, code));
    }

    #[cold]
    pub(super) fn fail(&mut self, status: Status) {
        tracing::debug!(%status, "the call failed");
        let record = Record::failure(&self.connection.terms, &status);
        self.finish(record, status.code());
    }

    /// Releases a server's call that is over.
    pub(crate) fn abandon(&mut self) {
        self.finished = true;
        self.connection.with(|state| state.proto.release(self.key));
    }
}
