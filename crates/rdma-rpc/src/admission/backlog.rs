//! How far a response runs ahead of its reader.
//!
//! This wait has no end of its own, like that for a window: it holds up only the stream that is not being read.
//! It cannot deadlock, since the client is told of it, and a stream whose reader then asks always goes on.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    task::Context,
};

use futures::task::AtomicWaker;

use super::{Account, Claim, Held, MethodTag, Need};
use crate::{Status, proto::Key};

/// As much as a link asks for ahead. Two items of any size are allowed too, so that one is made while one moves.
const AHEAD: usize = 8 << 20;

/// What one stream has given that has yet to leave.
#[derive(Default)]
pub(super) struct Backlog {
    bytes: AtomicUsize,
    items: AtomicUsize,
    was_read: AtomicBool,
    waker: AtomicWaker,
}

impl Backlog {
    pub(super) fn remove(&self, len: usize) {
        self.was_read.store(true, SeqCst);
        self.bytes.fetch_sub(len, SeqCst);
        self.items.fetch_sub(1, SeqCst);
        self.waker.wake();
    }
}

/// One response's part in the server's budget. On a client it does nothing.
pub(crate) struct ReplyStream<'a, M> {
    account: Option<&'a Arc<Account>>,
    call: Key,
    method: M,
    /// From its first counted item.
    counted: Option<(MethodTag, Arc<Backlog>)>,
    /// Its reader has asked for the next message.
    pub(crate) is_asked: bool,
}

impl<'a, M: Fn() -> MethodTag> ReplyStream<'a, M> {
    pub(crate) fn new(account: Option<&'a Arc<Account>>, call: Key, method: M) -> Self {
        Self {
            account,
            call,
            method,
            counted: None,
            is_asked: false,
        }
    }

    pub(crate) fn is_on_server(&self) -> bool {
        self.account.is_some()
    }

    /// Whether its source should not be polled. If so, `cx` is woken when an item of its own has left.
    #[inline]
    pub(crate) fn must_pause(&self, cx: &Context<'_>) -> bool {
        let Some(account) = self.account.filter(|_| !self.is_asked) else {
            return false;
        };
        let must_pause = || match self
            .counted
            .as_ref()
            .map(|(_, it)| (it, it.items.load(SeqCst)))
        {
            None | Some((_, 0)) => account.may_be_full() && self.has_no_room(account),
            Some((backlog, items)) => {
                account.is_half_full() || items > 1 && backlog.bytes.load(SeqCst) >= AHEAD
            }
        };
        must_pause() && {
            (self.counted.iter()).for_each(|(_, it)| it.waker.register(cx.waker()));
            must_pause()
        }
    }

    #[cold]
    fn has_no_room(&self, account: &Account) -> bool {
        let claim = Claim::new(self.call, (self.method)(), 0, Need::Start);
        account.first_with_room([claim]).is_none()
    }

    fn claim(&mut self, len: usize, need: Need) -> Option<(Held, &Arc<Backlog>)> {
        let account = self.account?;
        let (method, backlog) =
            (self.counted).get_or_insert_with(|| ((self.method)(), Arc::default()));
        let mut claim = Claim::new(self.call, *method, len, need);
        claim.is_awaited = self.is_asked || backlog.was_read.load(SeqCst);
        Some((account.claim(claim), backlog))
    }

    /// Waits for room to fetch or to encode `len` bytes. Drop what it gives only once they are [kept](Self::keep).
    pub(crate) async fn make_room(
        &mut self,
        len: usize,
        need: Need,
    ) -> Result<Option<Held>, Status> {
        if need == Need::Encode && self.account.is_some_and(|it| !it.may_be_full()) {
            return Ok(None);
        }
        match self.claim(len, need) {
            Some((held, _)) => held.granted().await.map(Some),
            None => Ok(None),
        }
    }

    /// Counts an item until what this gives is dropped.
    pub(crate) fn keep(&mut self, len: usize, address: Option<usize>) -> Option<Held> {
        let (mut held, backlog) = self.claim(len, Need::Keep { address })?;
        backlog.bytes.fetch_add(len, SeqCst);
        backlog.items.fetch_add(1, SeqCst);
        held.backlog = Some((backlog.clone(), len));
        Some(held)
    }
}
