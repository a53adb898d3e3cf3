//! Who holds how much of one direction's memory, and who waits for more. No lock, clock or I/O.
//!
//! A connection's *share* is two fifths of what the others leave, as a switch shares its buffers. It is never
//! less than an even part of the whole, and the [review](super::review) takes that back from those who have more.
//!
//! A connection that is over its share waits, but only for more of the same: a method that holds nothing on it
//! at this moment goes on. So small calls pass a hoard, and a handler can call another method of its own server.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    hash::{BuildHasher, Hash},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Waker,
    time::Duration,
};

use foldhash::fast::{FixedState, RandomState};
use slotmap::SlotMap;
use tokio::time::Instant;

use super::Holder;
use crate::{Method, proto::Key};

/// However small the budget, handlers that finish together may overshoot it by this much.
const LEAST_SLACK: usize = 64 << 20;

slotmap::new_key_type! {
    pub(super) struct AccountId;
    pub(super) struct ClaimId;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Requests,
    Replies,
}

/// Stands for a method. The default is for all whose names are no longer known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct MethodTag(u64);

impl MethodTag {
    pub(crate) fn of(method: &Method) -> Self {
        Self(FixedState::default().hash_one(method.path()))
    }

    /// Another, for the same method's messages once they are decompressed.
    #[cfg(feature = "grpc")]
    pub(crate) fn unpacked(self) -> Self {
        Self(!self.0)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub(crate) call: Key,
    pub(crate) method: MethodTag,
    pub(crate) len: usize,
    pub(crate) need: Need,
    /// Its reader is known to be waiting for it, so it is not held to its connection's share.
    pub(crate) is_awaited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// To start a handler, whose reply has no size yet. An account has one such turn at a time.
    Start,
    /// For bytes that are still with a peer.
    Fetch,
    /// For the encoded form of a message that is here.
    Encode,
    /// For a reply that exists, and so cannot wait. Those with the same address count once in the total.
    Keep { address: Option<usize> },
}

impl Claim {
    pub(crate) fn new(call: Key, method: MethodTag, len: usize, need: Need) -> Self {
        Self {
            call,
            method,
            len,
            need,
            is_awaited: false,
        }
    }

    pub(super) fn block(&self) -> Option<(usize, usize)> {
        match self.need {
            Need::Keep { address } => address.map(|address| (address, self.len)),
            _ => None,
        }
    }
}

pub(super) struct Line {
    pub(super) claim: Claim,
    pub(super) account: AccountId,
    pub(super) state: State,
    /// When it began to wait, or was granted.
    pub(super) since: Instant,
    /// What it adds to [`Ledger::moving`].
    pub(super) moving: usize,
    pub(super) is_evicted: bool,
}

pub(super) enum State {
    Waiting(Waker),
    Granted,
    /// With what its connection held then.
    Refused(usize),
}

/// What a connection can see of its account without the lock. It is brought up to date when its own holdings
/// change, and by each review.
#[derive(Default)]
pub(super) struct Signals {
    pub(super) is_full: AtomicBool,
    pub(super) is_half_full: AtomicBool,
}

pub(super) struct Page {
    pub(super) bytes: usize,
    /// The same, with no item counted as more than half of the largest share, so that none fills it alone.
    weight: usize,
    /// It may have lines that no longer wait.
    pub(super) queue: VecDeque<ClaimId>,
    is_starved: bool,
    is_starting: bool,
    /// It has had a reply evicted, and has taken none since. Till then it gets only room that is really free.
    pub(super) is_in_debt: bool,
    /// It has taken a reply, and had none evicted since. So a flood of clients that do not read leaves it one at a time.
    pub(super) has_read: bool,
    /// When it last freed anything, or moved any of what it holds.
    pub(super) progress_at: Instant,
    /// When it was last seen without a link.
    pub(super) suspended_at: Option<Instant>,
    pub(super) bytes_moved: u64,
    pub(super) holder: Option<Weak<dyn Holder>>,
    signals: Arc<Signals>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Go,
    /// It waits for its own connection to free something.
    OverShare,
    /// It waits for anyone to.
    Starved,
}

pub(super) struct Ledger {
    pub(super) direction: Direction,
    pub(super) limit: usize,
    pub(super) pages: SlotMap<AccountId, Page>,
    pub(super) lines: SlotMap<ClaimId, Line>,
    pub(super) total: usize,
    /// How much of the total its peers were taking at the last review.
    pub(super) moving: usize,
    holders: usize,
    /// One request at a time may go beyond the limit, so that one of any size gets its turn.
    overdraft: Option<(ClaimId, usize)>,
    pub(super) blocks: Tally<(usize, usize)>,
    methods: Tally<(Option<AccountId>, MethodTag)>,
    /// The accounts whose first waiter is [`Verdict::Starved`].
    starved: VecDeque<AccountId>,
    pub(super) progress_at: Option<Instant>,
    /// For after the lock.
    pub(super) wakers: Vec<Waker>,
    /// The waits that have ended since the last review, and whether each got its room.
    pub(super) waits: Vec<(Duration, bool)>,
}

impl Ledger {
    pub(super) fn new(direction: Direction, limit: usize) -> Self {
        Self {
            direction,
            limit,
            pages: SlotMap::default(),
            lines: SlotMap::default(),
            total: 0,
            moving: 0,
            holders: 0,
            overdraft: None,
            blocks: Tally(HashMap::default()),
            methods: Tally(HashMap::default()),
            starved: VecDeque::new(),
            progress_at: None,
            wakers: Vec::new(),
            waits: Vec::new(),
        }
    }

    pub(super) fn open(&mut self, signals: Arc<Signals>, now: Instant) -> AccountId {
        self.pages.insert(Page {
            bytes: 0,
            weight: 0,
            queue: VecDeque::new(),
            is_starved: false,
            is_starting: false,
            is_in_debt: false,
            has_read: false,
            progress_at: now,
            suspended_at: None,
            bytes_moved: 0,
            holder: None,
            signals,
        })
    }

    /// The even parts of all holders come to less than the whole.
    pub(super) fn even_part(&self) -> usize {
        self.limit / (self.holders + 2)
    }

    fn share(&self, page: &Page) -> usize {
        let others = self.total.saturating_sub(page.bytes);
        let share = (self.limit.saturating_sub(others) * 2).div_ceil(5);
        match page.is_in_debt {
            true => share,
            false => share.max(self.even_part()).max(1),
        }
    }

    fn weight(&self, len: usize) -> usize {
        len.min(self.limit.div_ceil(5))
    }

    /// The most that replies which nobody is taking may come to, before their methods wait on every connection.
    pub(super) fn ceiling(&self) -> usize {
        (self.limit).saturating_add(LEAST_SLACK.max(self.limit / 2))
    }

    pub(super) fn is_swamped(&self) -> bool {
        self.total.saturating_sub(self.moving) > self.ceiling()
    }

    pub(super) fn verdict(&self, account: AccountId, claim: &Claim) -> Verdict {
        let page = &self.pages[account];
        let holds_none = self.methods.get(&(Some(account), claim.method)) == 0;
        let is_first = claim.is_awaited || holds_none && !page.is_in_debt;
        if !is_first && page.weight >= self.share(page) {
            return Verdict::OverShare;
        }
        let is_first_of_all = self.methods.get(&(None, claim.method)) == 0;
        let fits = match self.direction {
            Direction::Replies => {
                !self.is_swamped() || is_first_of_all || page.has_read && page.bytes == 0
            }
            Direction::Requests => {
                // The holders of the rest may be waiting for a claim of another kind. So an eighth is kept for those
                // that are the first of their method on a connection, and another for the first on the server.
                let eighth = self.limit / 8;
                let kept = usize::from(!is_first) + usize::from(!is_first_of_all);
                let may_overdraw = self.overdraft.is_none() && (kept == 0 || claim.len > eighth);
                may_overdraw || self.has_room_for(claim.len + kept * eighth)
            }
        };
        if fits { Verdict::Go } else { Verdict::Starved }
    }

    fn has_room_for(&self, len: usize) -> bool {
        self.total - self.overdraft.map_or(0, |(_, len)| len) + len <= self.limit
    }

    /// Grants it, or else has it wait.
    pub(super) fn add(&mut self, account: AccountId, claim: Claim, now: Instant) -> ClaimId {
        let id = self.lines.insert(Line {
            claim,
            account,
            state: State::Granted,
            since: now,
            moving: 0,
            is_evicted: false,
        });
        if matches!(claim.need, Need::Keep { .. }) || self.may_go(account, &claim) {
            self.count(id);
        } else {
            self.lines[id].state = State::Waiting(Waker::noop().clone());
            self.pages[account].queue.push_back(id);
            self.serve(account, now);
        }
        id
    }

    fn may_go(&self, account: AccountId, claim: &Claim) -> bool {
        let is_its_turn = claim.need != Need::Start || !self.pages[account].is_starting;
        is_its_turn && self.verdict(account, claim) == Verdict::Go
    }

    fn count(&mut self, id: ClaimId) {
        let Line { account, claim, .. } = self.lines[id];
        if claim.need == Need::Start {
            self.pages[account].is_starting = true;
            return;
        } else if self.direction == Direction::Requests && !self.has_room_for(claim.len) {
            self.overdraft = Some((id, claim.len));
        }
        if claim.block().is_none_or(|block| self.blocks.add(block)) {
            self.total += claim.len;
        }
        if self.methods.add((Some(account), claim.method)) {
            self.methods.add((None, claim.method));
        }
        self.adjust(account, 0, claim.len);
    }

    /// One of an account's items changes its size.
    fn adjust(&mut self, account: AccountId, from: usize, to: usize) {
        let weights = (self.weight(from), self.weight(to));
        let page = &mut self.pages[account];
        self.holders -= usize::from(page.bytes > 0);
        page.bytes = page.bytes - from + to;
        page.weight = page.weight - weights.0 + weights.1;
        self.holders += usize::from(page.bytes > 0);
        self.signal(account);
    }

    pub(super) fn signal(&self, account: AccountId) {
        let page = &self.pages[account];
        let (share, signals) = (self.share(page), &page.signals);
        (signals.is_full).store(page.is_in_debt || page.weight >= share, Relaxed);
        signals.is_half_full.store(page.bytes >= share / 2, Relaxed);
    }

    /// A granted request has turned out smaller.
    #[cfg(feature = "grpc")]
    pub(super) fn shrink(&mut self, id: ClaimId, len: usize, now: Instant) {
        let line = &mut self.lines[id];
        let (account, old) = (line.account, line.claim.len);
        let len = len.min(old);
        line.claim.len = len;
        self.total -= old - len;
        if let Some((_, overdrawn)) = self.overdraft.as_mut().filter(|it| it.0 == id) {
            *overdrawn = len;
        }
        self.adjust(account, old, len);
        self.pass_on(account, now);
    }

    pub(super) fn remove(&mut self, id: ClaimId, now: Instant) {
        let line = self.lines.remove(id).expect("a claim is removed once");
        let Line { account, claim, .. } = line;
        let page = &mut self.pages[account];
        match line.state {
            State::Waiting(waker) => self.wakers.push(waker),
            State::Refused(_) => {}
            State::Granted if claim.need == Need::Start => page.is_starting = false,
            State::Granted => {
                self.progress_at = Some(now);
                if !line.is_evicted {
                    page.progress_at = now;
                    if matches!(claim.need, Need::Keep { .. }) {
                        (page.is_in_debt, page.has_read) = (false, true);
                    }
                }
                if claim.block().is_none_or(|block| self.blocks.remove(block)) {
                    self.total -= claim.len;
                }
                if self.methods.remove((Some(account), claim.method)) {
                    self.methods.remove((None, claim.method));
                }
                self.moving -= line.moving;
                self.overdraft.take_if(|it| it.0 == id);
                self.adjust(account, claim.len, 0);
            }
        }
        self.pass_on(account, now);
    }

    /// Gives freed room to those who are next, and looks at no others. The review does that.
    fn pass_on(&mut self, account: AccountId, now: Instant) {
        while let Some(next) = self.starved.pop_front() {
            let Some(page) = self.pages.get_mut(next) else {
                continue;
            };
            page.is_starved = false;
            let has_begun = self.serve_one(next, now);
            if !has_begun && self.first_verdict(next) == Some(Verdict::Starved) {
                self.pages[next].is_starved = true;
                self.starved.push_front(next);
                break;
            }
            self.note_starving(next);
            // A start takes no room, so the next waits until this one has been used.
            if has_begun && self.pages[next].is_starting {
                break;
            }
        }
        self.serve(account, now);
    }

    fn serve(&mut self, account: AccountId, now: Instant) {
        while self.serve_one(account, now) {}
        self.note_starving(account);
    }

    fn first_waiter(&mut self, account: AccountId) -> Option<ClaimId> {
        let (queue, lines) = (&mut self.pages[account].queue, &self.lines);
        while queue.pop_front_if(|id| !is_waiting(lines, *id)).is_some() {}
        queue.front().copied()
    }

    fn first_verdict(&mut self, account: AccountId) -> Option<Verdict> {
        let id = self.first_waiter(account)?;
        Some(self.verdict(account, &self.lines[id].claim))
    }

    fn serve_one(&mut self, account: AccountId, now: Instant) -> bool {
        (self.first_waiter(account)).is_some_and(|id| self.try_to_grant(id, now))
    }

    pub(super) fn note_starving(&mut self, account: AccountId) {
        if self.first_verdict(account) == Some(Verdict::Starved)
            && !std::mem::replace(&mut self.pages[account].is_starved, true)
        {
            match self.direction {
                Direction::Requests => self.starved.push_back(account),
                // Only a flood of clients that do not read gets here, and a latecomer is least likely one of them.
                Direction::Replies => self.starved.push_front(account),
            }
        }
    }

    pub(super) fn try_to_grant(&mut self, id: ClaimId, now: Instant) -> bool {
        let Line { account, claim, .. } = self.lines[id];
        let may_go = self.may_go(account, &claim);
        if may_go {
            self.end_wait(id, State::Granted, now);
            self.count(id);
        }
        may_go
    }

    pub(super) fn end_wait(&mut self, id: ClaimId, outcome: State, now: Instant) {
        let line = &mut self.lines[id];
        let waited = now.saturating_duration_since(std::mem::replace(&mut line.since, now));
        self.waits.push((waited, matches!(outcome, State::Granted)));
        if let State::Waiting(waker) = std::mem::replace(&mut line.state, outcome) {
            self.wakers.push(waker);
        }
    }
}

pub(super) fn is_waiting(lines: &SlotMap<ClaimId, Line>, id: ClaimId) -> bool {
    (lines.get(id)).is_some_and(|line| matches!(line.state, State::Waiting(_)))
}

/// How many there are of each.
pub(super) struct Tally<K>(HashMap<K, usize, RandomState>);

impl<K: Hash + Eq> Tally<K> {
    pub(super) fn get(&self, key: &K) -> usize {
        self.0.get(key).copied().unwrap_or(0)
    }

    /// Returns whether it is the first.
    fn add(&mut self, key: K) -> bool {
        let count = self.0.entry(key).or_default();
        *count += 1;
        *count == 1
    }

    /// Returns whether it was the last.
    fn remove(&mut self, key: K) -> bool {
        match self.0.entry(key) {
            Entry::Occupied(mut entry) if *entry.get() > 1 => {
                *entry.get_mut() -= 1;
                false
            }
            Entry::Occupied(entry) => entry.remove() == 1,
            Entry::Vacant(_) => false,
        }
    }
}
