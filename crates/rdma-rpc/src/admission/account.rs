//! One response's part in the server's budget for replies. On a client it does nothing.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
};

use super::{CallReplies, ReplyShare};
use crate::{Method, Status};

pub(crate) struct ReplyAccount<'a, M> {
    share: Option<&'a Arc<ReplyShare>>,
    /// Gives `None` if the call is over, and otherwise its method if that is known.
    method: M,
    /// From its first large reply.
    held: Option<Arc<CallReplies>>,
    /// Its handler has only just been let in, so what it has ready is already in memory.
    is_new: bool,
    /// Its last message was counted. Once that has left, the next may take its place, so that a
    /// stream that is being read never waits for those that are not.
    has_place: bool,
    has_sent: bool,
    /// Its only message so far has an attachment. A unary caller takes that only after the end,
    /// which therefore must not wait for it.
    may_be_unary: bool,
}

impl<'a, M: Fn() -> Option<Option<Method>>> ReplyAccount<'a, M> {
    pub(crate) fn new(share: Option<&'a Arc<ReplyShare>>, method: M) -> Self {
        Self {
            share,
            method,
            held: None,
            is_new: true,
            has_place: false,
            has_sent: false,
            may_be_unary: false,
        }
    }

    /// Notes a message. Returns what to hold its bytes in, if it counts.
    pub(crate) fn on_message(
        &mut self,
        is_large: bool,
        has_attachment: bool,
    ) -> Option<&Arc<CallReplies>> {
        self.may_be_unary = !std::mem::replace(&mut self.has_sent, true) && has_attachment;
        self.has_place = is_large;
        is_large.then(|| self.open()).flatten()
    }

    #[inline(never)]
    fn open(&mut self) -> Option<&Arc<CallReplies>> {
        if let (Some(share), None) = (self.share, &self.held) {
            self.held = (self.method)().map(|method| share.open_account(method.as_ref()));
        }
        self.held.as_ref()
    }

    fn must_wait(&self, share: &ReplyShare) -> bool {
        match &self.held {
            Some(held) if self.may_be_unary && !held.is_empty() => false,
            Some(held) if held.is_full() => true,
            _ if !share.is_full() => false,
            Some(held) => !(self.has_place && held.is_empty()),
            None => (self.method)().is_some_and(|method| share.is_large(method.as_ref())),
        }
    }

    /// Whether a small message changes nothing here, so that the stream can be polled again at once.
    pub(crate) fn is_carefree(&self) -> bool {
        self.held.is_none() && self.share.is_none_or(|share| !share.is_full())
    }

    /// Waits for what `poll` gets from a stream, and does not poll while the budget has no room.
    pub(crate) async fn next<T>(
        &mut self,
        mut poll: impl FnMut(&mut Context<'_>, &mut Self) -> Poll<T>,
    ) -> Result<T, Status> {
        let mut is_new = std::mem::take(&mut self.is_new);
        loop {
            let polled = poll_fn(|cx| match self.share {
                Some(share) if !std::mem::take(&mut is_new) && self.must_wait(share) => {
                    Poll::Ready(Err(share))
                }
                _ => poll(cx, self).map(Ok),
            });
            match polled.await {
                Ok(found) => return Ok(found),
                Err(share) => Box::pin(share.wait_while(|| self.must_wait(share))).await?,
            }
        }
    }
}
