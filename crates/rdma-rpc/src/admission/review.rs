//! What a ledger does as time passes: it makes holders pay, and ends the waits that nothing will.
//!
//! A reply has no size until it exists, so running handlers can overshoot. Replies are then evicted: those of
//! suspended sessions first, and then the oldest. A connection that is reading is spared as far as the ceiling.
//! Requests never overshoot, and are evicted only if they have stopped arriving while another waits for room.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use super::ledger::{
    AccountId, ClaimId, Direction, Ledger, Line, Need, State, Verdict, is_waiting,
};
use crate::proto::Key;

/// Nothing is evicted before it has lain for this long.
pub(super) const GRACE: Duration = Duration::from_secs(2);
/// Handlers may wait for each other while they hold memory, so a wait in which nothing moves has to end.
pub(super) const STALL_TIME: Duration = Duration::from_secs(30);
/// Less than this may be only pings.
const LEAST_PROGRESS: u64 = 4096;

/// What a connection is doing, in one direction.
#[derive(Default)]
pub(crate) struct Sample {
    pub(crate) is_suspended: bool,
    /// All that it has ever sent and received.
    pub(crate) bytes_moved: u64,
    /// The calls with a counted transfer that its receiver has asked for.
    pub(crate) under_way: BTreeSet<Key>,
}

pub(super) type Samples = BTreeMap<AccountId, Sample>;
pub(super) type Evictions = BTreeMap<AccountId, BTreeSet<Key>>;

impl Ledger {
    /// `samples` are of the accounts that hold or wait for anything.
    pub(super) fn review(&mut self, samples: &Samples, now: Instant) -> Evictions {
        self.take_in(samples, now);
        let demand = self.review_waiters(samples, now);
        match self.direction {
            Direction::Requests => self.evict_stalled_requests(samples, demand, now),
            Direction::Replies => self.evict_unread_replies(samples, now),
        }
    }

    fn take_in(&mut self, samples: &Samples, now: Instant) {
        for (account, sample) in samples {
            let Some(page) = self.pages.get_mut(*account) else {
                continue;
            };
            if sample.is_suspended {
                page.suspended_at = Some(now);
            } else if sample.bytes_moved >= page.bytes_moved + LEAST_PROGRESS {
                page.bytes_moved = sample.bytes_moved;
                if !sample.under_way.is_empty() {
                    (page.progress_at, self.progress_at) = (now, Some(now));
                }
            }
        }
        self.moving = 0;
        for id in Vec::from_iter(self.lines.keys()) {
            let line = &self.lines[id];
            let is_moving = matches!(line.state, State::Granted)
                && is_under_way(samples, line)
                && !self.is_quiet(line, now);
            self.lines[id].moving = if is_moving { self.worth(line) } else { 0 };
            self.moving += self.lines[id].moving;
        }
    }

    /// What a line adds to the total, or would.
    fn worth(&self, line: &Line) -> usize {
        let sharers = line.claim.block().map_or(1, |it| self.blocks.get(&it));
        line.claim.len / sharers
    }

    fn is_quiet(&self, line: &Line, now: Instant) -> bool {
        now >= line.since.max(self.pages[line.account].progress_at) + GRACE
    }

    /// Looks at every waiter. Returns how much those with a link want, who wait for others.
    fn review_waiters(&mut self, samples: &Samples, now: Instant) -> usize {
        let mut demand = 0;
        for (&account, sample) in samples {
            let Some(page) = self.pages.get_mut(account) else {
                continue;
            };
            let mut queue = std::mem::take(&mut page.queue);
            // Nothing frees a connection's memory while it has no link.
            let own_progress = page.suspended_at.max(Some(page.progress_at));
            queue.retain(|&id| {
                if !is_waiting(&self.lines, id) || self.try_to_grant(id, now) {
                    return false;
                }
                let Line { claim, since, .. } = self.lines[id];
                let is_starved = self.verdict(account, &claim) == Verdict::Starved;
                let progress = own_progress.max(self.progress_at.filter(|_| is_starved));
                if now >= progress.map_or(since, |it| it.max(since)) + STALL_TIME {
                    self.end_wait(id, State::Refused(self.pages[account].bytes), now);
                    return false;
                }
                demand += usize::from(is_starved && !sample.is_suspended) * claim.len;
                true
            });
            self.pages[account].queue = queue;
            self.note_starving(account);
            self.signal(account);
        }
        demand
    }

    fn evict_stalled_requests(
        &mut self,
        samples: &Samples,
        demand: usize,
        now: Instant,
    ) -> Evictions {
        let is_stalled = |line: &Line| {
            matches!(line.state, State::Granted)
                && is_under_way(samples, line)
                && self.is_quiet(line, now)
        };
        let (mut evictions, victims) = (Evictions::new(), self.in_order(samples, is_stalled));
        self.evict(victims, demand, now, &mut evictions);
        evictions
    }

    fn evict_unread_replies(&mut self, samples: &Samples, now: Instant) -> Evictions {
        // A message that waits to be encoded may be a copy of its own already.
        let is_unencoded = |line: &Line| {
            line.claim.need == Need::Encode && matches!(line.state, State::Waiting(_))
        };
        let lines = || self.lines.values();
        let unencoded: usize = (lines().filter(|it| is_unencoded(it)).map(|it| it.claim.len)).sum();
        // As with requests, one item may lie beyond the limit.
        let largest = lines().map(|it| it.claim.len).max().unwrap_or(0);
        let over_limit =
            (self.total + unencoded - largest.min(self.total)).saturating_sub(self.limit);
        let over_ceiling = (self.total.saturating_sub(self.moving)).saturating_sub(self.ceiling());
        let mut evictions = Evictions::new();
        if over_limit + over_ceiling == 0 {
            return evictions;
        }
        let may_pay = |line: &Line| {
            let is_rich = self.pages[line.account].bytes > self.even_part();
            is_rich && now >= line.since + GRACE
        };
        let is_kept = |line: &Line| matches!(line.claim.need, Need::Keep { .. });
        let abandoned = self.in_order(samples, |line| {
            (is_kept(line) || is_unencoded(line))
                && (is_suspended(samples, line) || may_pay(line) && self.is_quiet(line, now))
        });
        let untaken = self.in_order(samples, |line| {
            is_kept(line) && (is_suspended(samples, line) || may_pay(line) && line.moving == 0)
        });
        self.evict(abandoned, over_limit, now, &mut evictions);
        self.evict(untaken, over_ceiling, now, &mut evictions);
        evictions
    }

    fn in_order(&self, samples: &Samples, is_chosen: impl Fn(&Line) -> bool) -> Vec<ClaimId> {
        let chosen = self.lines.iter().filter(|(_, line)| is_chosen(line));
        let rank = |(id, line): (_, &Line)| (!is_suspended(samples, line), line.since, id);
        let ranked = BTreeSet::from_iter(chosen.map(rank));
        ranked.into_iter().map(|(_, _, id)| id).collect()
    }

    /// Evicts from the front of `victims`, until `wanted` bytes are on their way back.
    fn evict(
        &mut self,
        victims: Vec<ClaimId>,
        wanted: usize,
        now: Instant,
        evictions: &mut Evictions,
    ) {
        let leaving = self.lines.values().filter(|line| line.is_evicted);
        let mut freed: usize = leaving.map(|line| self.worth(line)).sum();
        for id in victims {
            let line = &self.lines[id];
            if freed >= wanted {
                break;
            } else if !line.is_evicted {
                let (account, page) = (line.account, &self.pages[line.account]);
                freed += self.worth(line);
                // A suspended session has its grace too, and nobody pays in its place meanwhile.
                if page.suspended_at == Some(now) && !self.is_quiet(line, now) {
                    continue;
                }
                evictions
                    .entry(account)
                    .or_default()
                    .insert(line.claim.call);
                self.lines[id].is_evicted = true;
                self.pages[account].is_in_debt = self.direction == Direction::Replies;
                self.pages[account].has_read = false;
                self.signal(account);
            }
        }
        // A call loses all that it has.
        for line in self.lines.values_mut() {
            let calls = evictions.get(&line.account);
            line.is_evicted |= calls.is_some_and(|it| it.contains(&line.claim.call));
        }
    }
}

fn is_under_way(samples: &Samples, line: &Line) -> bool {
    (samples.get(&line.account)).is_some_and(|it| it.under_way.contains(&line.claim.call))
}

fn is_suspended(samples: &Samples, line: &Line) -> bool {
    samples.get(&line.account).is_some_and(|it| it.is_suspended)
}
