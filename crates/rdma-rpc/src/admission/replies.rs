//! Large replies that a server holds until their peers take them.
//!
//! A reply's size is known only once it exists, so it is always counted, and what waits is the work
//! that would make more. Only methods that have given a large reply before wait, so that small calls
//! pass. A call counts for at most half of its connection's share, and a connection for at most its
//! share of the whole, so that no single one can stop the others.

use std::{
    collections::HashSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use rdma_transport::session::Session;
use tokio::sync::Notify;

use super::{MEMORY_WAIT, within_memory_wait};
use crate::{Method, Status, sync::lock};

/// Clients choose the names, so beyond this many, every method is taken for a large one.
const MAX_METHODS: usize = 1024;

pub(super) struct ReplyBudget {
    limit: usize,
    counted: AtomicUsize,
    /// Told when it is no longer full.
    freed: Notify,
    /// `None` stands for all.
    large_methods: Mutex<Option<HashSet<Box<str>>>>,
}

/// One connection's.
pub(crate) struct ReplyShare {
    budget: Arc<ReplyBudget>,
    limit: usize,
    books: Mutex<Books>,
    is_full: AtomicBool,
    /// Told whenever a reply leaves.
    freed: Notify,
    pub(super) session: Option<Session>,
}

#[derive(Default)]
struct Books {
    bytes: usize,
    counted: usize,
}

/// One call's.
pub(crate) struct CallReplies {
    share: Arc<ReplyShare>,
    /// Changed only under the share's lock.
    bytes: AtomicUsize,
}

/// Bytes that count until this is dropped.
pub(crate) struct Held(Arc<CallReplies>, usize);

impl ReplyBudget {
    pub(super) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            counted: AtomicUsize::new(0),
            freed: Notify::new(),
            large_methods: Mutex::new(Some(HashSet::new())),
        })
    }

    pub(super) fn share(self: &Arc<Self>, session: Option<Session>) -> Arc<ReplyShare> {
        Arc::new(ReplyShare {
            budget: self.clone(),
            limit: self.limit.div_ceil(4),
            session,
            books: Mutex::default(),
            is_full: AtomicBool::new(false),
            freed: Notify::new(),
        })
    }
}

impl ReplyShare {
    pub(crate) fn bytes(&self) -> usize {
        lock(&self.books).bytes
    }

    /// Whether the connection's share, or the whole budget, is used up.
    pub(crate) fn is_full(&self) -> bool {
        self.is_full.load(SeqCst) || self.budget.counted.load(SeqCst) >= self.budget.limit
    }

    /// `None` is a method whose name is not known.
    pub(crate) fn is_large(&self, method: Option<&Method>) -> bool {
        let known = lock(&self.budget.large_methods);
        let both = known.as_ref().zip(method);
        both.is_none_or(|(known, method)| known.contains(method.path()))
    }

    /// The account of a call that has a large reply.
    pub(crate) fn open_account(self: &Arc<Self>, method: Option<&Method>) -> Arc<CallReplies> {
        let mut large = lock(&self.budget.large_methods);
        match large.as_mut().zip(method) {
            Some((known, method)) if known.contains(method.path()) => {}
            Some((known, method)) if known.len() < MAX_METHODS => {
                known.insert(method.path().into());
            }
            _ => *large = None,
        }
        Arc::new(CallReplies {
            share: self.clone(),
            bytes: AtomicUsize::new(0),
        })
    }

    /// Waits while `must_wait`, for as long as this connection's replies keep leaving.
    pub(crate) async fn wait_while(&self, must_wait: impl Fn() -> bool) -> Result<(), Status> {
        loop {
            let (own, all) = (self.freed.notified(), self.budget.freed.notified());
            if !must_wait() {
                return Ok(());
            }
            let either = async {
                tokio::select! { biased; () = own => {}, () = all => {} }
            };
            within_memory_wait(self.session.as_ref(), either).await.ok_or_else(|| {
                Status::resource_exhausted(format!(
                    "the server's memory_budget limit of {} B, of which a connection can have a \
                     quarter, has been full of unread replies for {MEMORY_WAIT:?}; {} B are this \
                     connection's",
                    self.budget.limit,
                    self.bytes()
                ))
            })?;
        }
    }
}

impl CallReplies {
    pub(crate) fn hold(self: &Arc<Self>, bytes: usize) -> Held {
        self.change(|before| before + bytes);
        Held(self.clone(), bytes)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes.load(SeqCst) == 0
    }

    /// Whether it has a whole share's worth by itself.
    pub(crate) fn is_full(&self) -> bool {
        self.bytes.load(SeqCst) >= self.share.limit
    }

    fn change(&self, change: impl Fn(usize) -> usize) {
        let ReplyShare { budget, limit, .. } = &*self.share;
        let of_call = |bytes: usize| bytes.min(limit.div_ceil(2));
        let mut books = lock(&self.share.books);
        let before = self.bytes.load(SeqCst);
        self.bytes.store(change(before), SeqCst);
        books.counted = books.counted + of_call(change(before)) - of_call(before);
        self.share.is_full.store(books.counted >= *limit, SeqCst);
        let old = books.bytes.min(*limit);
        books.bytes = change(books.bytes);
        let growth = books.bytes.min(*limit).wrapping_sub(old);
        let total = budget.counted.fetch_add(growth, SeqCst);
        drop(books);
        if total >= budget.limit && total.wrapping_add(growth) < budget.limit {
            budget.freed.notify_waiters();
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.change(|before| before - self.1);
        self.0.share.freed.notify_waiters();
    }
}
