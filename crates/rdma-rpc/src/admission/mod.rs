//! What all of a server's connections may use together, and each one's share of it.
//!
//! Requests and replies have a [ledger] each, so that a call which holds one kind of memory never waits for
//! the same kind to answer. A connection has an [`Account`] in both.

mod account;
mod backlog;
mod calls;
mod ledger;
mod review;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Weak};

use self::{account::Pool, calls::CallCount};
pub(crate) use self::{
    account::{Account, Held, Holder},
    backlog::ReplyStream,
    calls::CallQuota,
    ledger::{Claim, Direction, MethodTag, Need},
    review::Sample,
};

/// A reply's message counts against the budget if it is over this size.
pub(crate) const COUNTED_MESSAGE: usize = 32 << 10;

pub(crate) struct Budget {
    calls: Arc<CallCount>,
    requests: Arc<Pool>,
    replies: Arc<Pool>,
}

/// One connection's.
pub(crate) struct Accounts {
    pub(crate) requests: Arc<Account>,
    pub(crate) replies: Arc<Account>,
}

/// Bytes, and what keeps them counted until they are dropped.
pub(crate) struct Guarded<B, G>(pub(crate) B, pub(crate) G);

impl<B: AsRef<[u8]>, G> AsRef<[u8]> for Guarded<B, G> {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref()
    }
}

impl Budget {
    pub(crate) fn new(max_calls: usize, bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            calls: CallCount::new(max_calls),
            requests: Pool::new(Direction::Requests, bytes),
            replies: Pool::new(Direction::Replies, bytes),
        })
    }

    pub(crate) fn share(&self) -> (CallQuota, Accounts) {
        let accounts = Accounts {
            requests: self.requests.open(),
            replies: self.replies.open(),
        };
        (self.calls.quota(), accounts)
    }

    /// Evicts, and ends the waits that are in vain. It never returns.
    pub(crate) async fn enforce(self: Arc<Self>) {
        tokio::join!(biased; self.requests.enforce(), self.replies.enforce());
    }
}

impl Accounts {
    pub(crate) fn belong_to(&self, holder: Weak<dyn Holder>) {
        self.requests.belongs_to(holder.clone());
        self.replies.belongs_to(holder);
    }
}
