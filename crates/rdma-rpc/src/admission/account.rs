//! A ledger behind its lock, the handles to it, and the task that reviews it.
//!
//! A connection's lock may be held while this one is taken, and never the other way round.

use std::{
    collections::BTreeSet,
    future::poll_fn,
    mem,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{
    backlog::Backlog,
    ledger::{AccountId, Claim, ClaimId, Direction, Ledger, Signals, State, Verdict},
    review::{GRACE, STALL_TIME, Sample, Samples},
};
use crate::{Status, proto::Key, sync::lock, telemetry};

/// Between reviews while anyone waits or the ledger is over its limit, and otherwise.
const BRISK: Duration = Duration::from_millis(50);
const LEISURELY: Duration = Duration::from_secs(1);

/// A connection, as a review sees it.
pub(crate) trait Holder: Send + Sync {
    fn sample(&self, direction: Direction) -> Sample;

    /// Fails these calls with `why`, and lets go of what they hold.
    fn evict(&self, direction: Direction, calls: &BTreeSet<Key>, why: &Status);
}

pub(super) struct Pool {
    books: Mutex<Books>,
    is_swamped: AtomicBool,
    /// Told when the next review is due sooner than it was.
    hurry: Notify,
}

struct Books {
    ledger: Ledger,
    /// The pause that the reviewer is in.
    pause: Duration,
}

/// One connection's, in one direction.
pub(crate) struct Account {
    pool: Arc<Pool>,
    id: AccountId,
    signals: Arc<Signals>,
}

/// A claim, which waits or counts until this is dropped. That may wake a task, so drop it under no lock.
pub(crate) struct Held {
    account: Arc<Account>,
    id: ClaimId,
    /// Its stream's, with what it adds to that.
    pub(super) backlog: Option<(Arc<Backlog>, usize)>,
}

impl Books {
    fn due_pause(&self, is_pressed: bool) -> Duration {
        match &self.ledger {
            ledger if is_pressed || ledger.total > ledger.limit => BRISK,
            ledger if ledger.lines.is_empty() && ledger.waits.is_empty() => Duration::MAX,
            _ => LEISURELY,
        }
    }
}

impl Pool {
    pub(super) fn new(direction: Direction, limit: usize) -> Arc<Self> {
        // A quarter of the address space stands for any more, which could not be added up.
        let (ledger, pause) = (
            Ledger::new(direction, limit.min(usize::MAX / 4)),
            Duration::MAX,
        );
        Arc::new(Self {
            books: Mutex::new(Books { ledger, pause }),
            is_swamped: AtomicBool::new(false),
            hurry: Notify::new(),
        })
    }

    pub(super) fn open(self: &Arc<Self>) -> Arc<Account> {
        let (pool, signals) = (self.clone(), Arc::<Signals>::default());
        let id = (lock(&self.books).ledger).open(signals.clone(), Instant::now());
        Arc::new(Account { pool, id, signals })
    }

    fn change<T>(&self, change: impl FnOnce(&mut Books) -> T) -> T {
        let mut books = lock(&self.books);
        let result = change(&mut books);
        if self.is_swamped.load(Relaxed) != books.ledger.is_swamped() {
            self.is_swamped.store(books.ledger.is_swamped(), Relaxed);
        }
        let wakers = mem::take(&mut books.ledger.wakers);
        drop(books);
        for waker in wakers {
            waker.wake();
            rdma_transport::link::note_wake();
        }
        result
    }

    pub(super) async fn enforce(&self) {
        loop {
            let pause = lock(&self.books).pause;
            match pause {
                Duration::MAX => self.hurry.notified().await,
                pause if timeout(pause, self.hurry.notified()).await.is_err() => self.review(),
                _ => {}
            }
        }
    }

    fn review(&self) {
        let (direction, limit, holders) = {
            let ledger = &lock(&self.books).ledger;
            let active =
                (ledger.pages.iter()).filter(|(_, it)| it.bytes > 0 || !it.queue.is_empty());
            let holders = Vec::from_iter(active.map(|(id, page)| (id, page.holder.clone())));
            (ledger.direction, ledger.limit, holders)
        };
        let holders = holders
            .into_iter()
            .map(|(id, it)| (id, it.and_then(|it| it.upgrade())));
        let holders = Vec::from_iter(holders);
        let sample = |it: &Arc<dyn Holder>| it.sample(direction);
        let samples =
            (holders.iter()).map(|(id, it)| (*id, it.as_ref().map(sample).unwrap_or_default()));
        let samples = Samples::from_iter(samples);
        let (evictions, waits) = self.change(|books| {
            let evictions = books.ledger.review(&samples, Instant::now());
            let waits = mem::take(&mut books.ledger.waits);
            let has_waiters = books.ledger.pages.values().any(|it| !it.queue.is_empty());
            books.pause = books.due_pause(has_waiters);
            (evictions, waits)
        });
        for (time, is_granted) in waits {
            telemetry::memory_wait(direction, time, is_granted);
        }
        for (id, holder) in holders {
            if let (Some(holder), Some(calls)) = (holder, evictions.get(&id)) {
                telemetry::evicted(direction, calls.len());
                holder.evict(direction, calls, &evicted(direction, limit));
            }
        }
    }
}

fn evicted(direction: Direction, limit: usize) -> Status {
    let what = match direction {
        Direction::Requests => "request, which had stopped arriving",
        Direction::Replies => "reply, which had lain unread",
    };
    Status::resource_exhausted(format!(
        "the server's memory_budget limit of {limit} B was reached, so it dropped this call's {what} for \
         {GRACE:?} or more"
    ))
}

impl Account {
    pub(super) fn belongs_to(&self, holder: Weak<dyn Holder>) {
        lock(&self.pool.books).ledger.pages[self.id].holder = Some(holder);
    }

    pub(crate) fn bytes(&self) -> usize {
        lock(&self.pool.books).ledger.pages[self.id].bytes
    }

    /// False if any claim would be granted, as far as is known without the lock.
    #[inline]
    pub(crate) fn may_be_full(&self) -> bool {
        self.signals.is_full.load(Relaxed) || self.pool.is_swamped.load(Relaxed)
    }

    pub(super) fn is_half_full(&self) -> bool {
        self.signals.is_half_full.load(Relaxed) || self.pool.is_swamped.load(Relaxed)
    }

    /// The place of the first of `claims` that there is room for.
    pub(crate) fn first_with_room(&self, claims: impl IntoIterator<Item = Claim>) -> Option<usize> {
        let ledger = &lock(&self.pool.books).ledger;
        ledger.signal(self.id);
        let mut refused = None;
        claims.into_iter().position(|claim| {
            refused.replace(claim.method) != Some(claim.method)
                && ledger.verdict(self.id, &claim) == Verdict::Go
        })
    }

    /// Unless it is to [keep](super::Need::Keep) something, it may have to [wait](Held::granted).
    pub(crate) fn claim(self: &Arc<Self>, claim: Claim) -> Held {
        let (id, is_sooner) = self.pool.change(|books| {
            let id = books.ledger.add(self.id, claim, Instant::now());
            let due = books.due_pause(!books.ledger.pages[self.id].queue.is_empty());
            let is_sooner = due < books.pause;
            books.pause = books.pause.min(due);
            (id, is_sooner)
        });
        if is_sooner {
            self.pool.hurry.notify_one();
        }
        let (account, backlog) = (self.clone(), None);
        Held {
            account,
            id,
            backlog,
        }
    }

    #[inline]
    pub(crate) fn trace(&self, footprint: &mut rdma_transport::link::Footprint) {
        footprint.add(self);
        footprint.add(&*self.signals);
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        lock(&self.pool.books).ledger.pages.remove(self.id);
    }
}

impl Held {
    pub(crate) fn poll_granted(&self, cx: &Context<'_>) -> Poll<Result<(), Status>> {
        let mut waker = cx.waker().clone();
        let ledger = &mut lock(&self.account.pool.books).ledger;
        match &mut ledger.lines[self.id].state {
            State::Granted => Poll::Ready(Ok(())),
            State::Waiting(known) => {
                // The old one is dropped after the lock.
                mem::swap(known, &mut waker);
                Poll::Pending
            }
            &mut State::Refused(own) => Poll::Ready(Err(no_room(ledger, own))),
        }
    }

    pub(crate) async fn granted(self) -> Result<Self, Status> {
        poll_fn(|cx| self.poll_granted(cx)).await?;
        Ok(self)
    }

    #[cfg(feature = "grpc")]
    pub(crate) fn shrink_to(&mut self, len: usize) {
        (self.account.pool).change(|books| books.ledger.shrink(self.id, len, Instant::now()));
    }
}

#[cold]
fn no_room(ledger: &Ledger, own: usize) -> Status {
    let (limit, total) = (ledger.limit, ledger.total);
    let what = match ledger.direction {
        Direction::Requests => "requests that handlers hold",
        Direction::Replies => "unread replies",
    };
    Status::resource_exhausted(format!(
        "the server found no room within its memory_budget limit of {limit} B, and none came free for \
         {STALL_TIME:?}: it has {total} B of {what}, {own} B of them this connection's"
    ))
}

impl Drop for Held {
    fn drop(&mut self) {
        (self.account.pool).change(|books| books.ledger.remove(self.id, Instant::now()));
        if let Some((backlog, len)) = &self.backlog {
            backlog.remove(*len);
        }
    }
}
