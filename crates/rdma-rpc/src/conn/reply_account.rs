//! One response's part in the server's budget for replies. On a client it does nothing.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, ready},
};

use futures::StreamExt;

use super::Connection;
use crate::{
    Body, Status,
    admission::{CallReplies, ReplyShare},
    body::Part,
    proto::{Key, Record},
};

pub(super) struct ReplyAccount<'a> {
    connection: &'a Connection,
    call: Key,
    /// From its first large reply.
    held: Option<Arc<CallReplies>>,
    /// Its handler has only just been let in, so what it has ready is already in memory.
    is_new: bool,
    /// Its last message was counted. Once that has left, the next may take its place, so that a
    /// stream that is being read never waits for those that are not.
    has_place: bool,
}

impl<'a> ReplyAccount<'a> {
    #[inline]
    pub(super) fn new(connection: &'a Connection, call: Key) -> Self {
        Self {
            connection,
            call,
            held: None,
            is_new: true,
            has_place: false,
        }
    }

    /// Counts what is large in `record`, until that has left.
    #[inline]
    pub(super) fn count(&mut self, record: &mut Record) -> Result<(), Status> {
        self.has_place = record.is_large();
        match self.has_place {
            true => self.count_large(record),
            false => Ok(()),
        }
    }

    #[inline(never)]
    fn count_large(&mut self, record: &mut Record) -> Result<(), Status> {
        if let (Some(share), None) = (self.connection.replies(), &self.held) {
            let method = self.connection.with(|state| state.proto.method(self.call));
            self.held = method.map(|method| share.open_account(method.as_ref()));
        }
        match &self.held {
            Some(held) => record.guard(|bytes| held.hold(bytes)),
            None => Ok(()),
        }
    }

    fn must_wait(&self, share: &ReplyShare) -> bool {
        match &self.held {
            Some(held) if held.is_full() => true,
            _ if !share.is_full() => false,
            Some(held) => !(self.has_place && held.is_empty()),
            None => {
                let method = self.connection.with(|state| state.proto.method(self.call));
                method.is_some_and(|method| share.is_large(method.as_ref()))
            }
        }
    }

    /// The next part of a stream, which is not polled while the budget has no room for it.
    pub(super) async fn next(&mut self, body: &mut Body) -> Result<Option<Part>, Status> {
        let mut is_new = std::mem::take(&mut self.is_new);
        let Some(share) = self.connection.replies() else {
            return body.next().await.transpose();
        };
        loop {
            let part = poll_fn(
                |cx| match !std::mem::take(&mut is_new) && self.must_wait(share) {
                    true => Poll::Ready(None),
                    false => Poll::Ready(Some(ready!(body.poll_next_unpin(cx)))),
                },
            );
            match part.await {
                Some(part) => return part.transpose(),
                None => Box::pin(share.wait_while(|| self.must_wait(share))).await?,
            }
        }
    }
}
