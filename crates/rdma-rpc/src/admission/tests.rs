//! The ledger on a virtual clock.

use std::time::Duration;

use slotmap::KeyData;
use tokio::time::Instant;

use super::{
    Claim, Direction, MethodTag, Need, Sample,
    ledger::{AccountId, ClaimId, Ledger, State},
    review::{GRACE, STALL_TIME, Samples},
};
use crate::proto::Key;

const MIB: usize = 1 << 20;
const LIMIT: usize = 1000 * MIB;
const KEEP: Need = Need::Keep { address: None };

struct Bench {
    ledger: Ledger,
    accounts: Vec<AccountId>,
    samples: Samples,
    now: Instant,
    calls: u64,
}

impl Bench {
    fn new(direction: Direction, accounts: usize) -> Self {
        let (mut ledger, now) = (Ledger::new(direction, LIMIT), Instant::now());
        let accounts = Vec::from_iter((0..accounts).map(|_| ledger.open(Default::default(), now)));
        let samples = accounts.iter().map(|it| (*it, Sample::default())).collect();
        Self {
            ledger,
            accounts,
            samples,
            now,
            calls: 0,
        }
    }

    fn claim_for(
        &mut self,
        method: &'static str,
        account: usize,
        mib: usize,
        need: Need,
    ) -> ClaimId {
        self.calls += 1;
        let (call, method) = (
            KeyData::from_ffi(self.calls).into(),
            MethodTag::of(&method.into()),
        );
        self.ledger.add(
            self.accounts[account],
            Claim::new(call, method, mib * MIB, need),
            self.now,
        )
    }

    fn claim(&mut self, account: usize, mib: usize, need: Need) -> ClaimId {
        self.claim_for("/t.T/M", account, mib, need)
    }

    fn claims(&mut self, count: usize, account: usize, mib: usize, need: Need) -> Vec<ClaimId> {
        (0..count).map(|_| self.claim(account, mib, need)).collect()
    }

    fn is_granted(&self, id: ClaimId) -> bool {
        matches!(self.ledger.lines[id].state, State::Granted)
    }

    fn is_refused(&self, id: ClaimId) -> bool {
        matches!(self.ledger.lines[id].state, State::Refused(_))
    }

    fn granted(&self, ids: &[ClaimId]) -> usize {
        ids.iter().filter(|it| self.is_granted(**it)).count()
    }

    /// Returns how many tasks that wakes.
    fn free(&mut self, id: ClaimId) -> usize {
        self.ledger.wakers.clear();
        self.ledger.remove(id, self.now);
        self.ledger.wakers.len()
    }

    fn sample(&mut self, account: usize) -> &mut Sample {
        self.samples.get_mut(&self.accounts[account]).unwrap()
    }

    fn call(&self, id: ClaimId) -> Key {
        self.ledger.lines[id].claim.call
    }

    fn is_moving(&mut self, account: usize, ids: &[ClaimId]) {
        self.sample(account).under_way = ids.iter().map(|it| self.call(*it)).collect();
        self.sample(account).bytes_moved += MIB as u64;
    }

    /// Returns the claims that are evicted, oldest first.
    fn review_after(&mut self, time: Duration) -> Vec<ClaimId> {
        self.now += time;
        let evictions = self.ledger.review(&self.samples, self.now);
        let calls = Vec::from_iter(evictions.into_values().flatten());
        let ids = self.ledger.lines.keys();
        ids.filter(|it| calls.contains(&self.call(*it))).collect()
    }
}

#[test]
fn a_connection_gets_two_fifths_of_what_the_others_leave_and_one_release_wakes_one_waiter() {
    let mut bench = Bench::new(Direction::Requests, 3);
    let all = [0, 1, 2].map(|account| bench.claims(100, account, 10, Need::Fetch));
    assert_eq!(all.each_ref().map(|it| bench.granted(it)), [40, 25, 10]);
    assert_eq!(bench.free(all[2][0]), 1);
    assert!(bench.is_granted(all[2][10]));
    let other = bench.claim_for("/t.T/Other", 0, 200, Need::Fetch);
    assert!(bench.is_granted(other));
}

#[test]
fn another_method_passes_a_full_connection_and_one_huge_item_fills_nothing() {
    for direction in [Direction::Requests, Direction::Replies] {
        let mut bench = Bench::new(direction, 2);
        bench.claims(50, 0, 10, Need::Fetch);
        let other = bench.claim_for("/t.T/Other", 0, 10, Need::Fetch);
        assert!(bench.is_granted(other));

        let mut bench = Bench::new(direction, 2);
        let claims =
            [(0, 1200), (0, 10), (1, 10)].map(|(of, mib)| bench.claim(of, mib, Need::Fetch));
        assert_eq!(bench.granted(&claims), 3);
    }
}

#[test]
fn requests_never_pass_the_limit_by_more_than_one_and_are_served_in_order() {
    let mut bench = Bench::new(Direction::Requests, 30);
    let claims = Vec::from_iter((0..30).map(|account| bench.claim(account, 200, Need::Fetch)));
    assert_eq!(bench.granted(&claims), 6);
    for oldest in 0..30 {
        let (granted, rest) = (bench.granted(&claims[oldest..]), &claims[oldest..]);
        assert!(granted > 0 && bench.granted(&rest[..granted]) == granted);
        assert!(bench.ledger.total <= LIMIT + 200 * MIB);
        bench.free(claims[oldest]);
    }
}

#[test]
fn a_wait_ends_only_when_nothing_has_moved_for_a_while_with_the_link_up() {
    let mut bench = Bench::new(Direction::Requests, 1);
    let (claims, most) = (bench.claims(10, 0, 200, Need::Fetch), STALL_TIME - GRACE);
    let last = claims[9];
    bench.review_after(most);
    bench.free(claims[0]);
    bench.review_after(most);
    bench.is_moving(0, &claims[1..2]);
    bench.review_after(most);
    bench.sample(0).is_suspended = true;
    bench.review_after(10 * most);
    *bench.sample(0) = Sample::default();
    // Other calls' traffic is no progress.
    bench.sample(0).bytes_moved = 1 << 30;
    bench.review_after(most);
    assert!(!bench.is_refused(last));
    bench.review_after(GRACE);
    assert!(bench.is_refused(last));
}

#[test]
fn a_stalled_request_is_evicted_only_for_another_that_waits() {
    let mut bench = Bench::new(Direction::Requests, 4);
    let claims = [0, 1, 2].map(|account| bench.claim(account, 500, Need::Fetch));
    bench.sample(1).under_way = [bench.call(claims[1])].into();
    assert!(bench.review_after(5 * GRACE).is_empty());
    bench.claim(3, 10, Need::Fetch);
    bench.is_moving(2, &claims[2..]);
    assert_eq!(bench.review_after(GRACE), [claims[1]]);
    assert!(
        bench.review_after(Duration::ZERO).is_empty(),
        "its room is on its way"
    );
}

#[test]
fn suspended_sessions_pay_first_then_the_oldest_and_a_modest_holder_never() {
    let mut bench = Bench::new(Direction::Replies, 3);
    bench.claim(0, 100, KEEP);
    let hoard = bench.claims(10, 1, 100, KEEP);
    bench.now += GRACE / 4;
    let suspended = bench.claim(2, 100, KEEP);
    bench.claims(2, 1, 100, KEEP);
    bench.sample(2).is_suspended = true;
    assert!(bench.review_after(GRACE / 2).is_empty());
    assert_eq!(bench.review_after(GRACE), [hoard[0], hoard[1], suspended]);
}

#[test]
fn a_connection_that_reads_keeps_its_replies_up_to_the_ceiling() {
    let mut bench = Bench::new(Direction::Replies, 2);
    let replies = bench.claims(18, 0, 100, KEEP);
    let start = bench.claim(1, 0, Need::Start);
    let other = bench.claim_for("/t.T/Other", 1, 0, Need::Start);
    assert!(!bench.is_granted(start) && bench.is_granted(other));
    bench.free(other);
    bench.is_moving(0, &replies[..1]);
    assert_eq!(bench.review_after(GRACE), replies[1..3]);
    assert_eq!([bench.free(replies[1]), bench.free(replies[2])], [0, 1]);
    assert!(bench.is_granted(start));
}

#[test]
fn one_that_has_paid_gets_only_free_room_until_it_reads() {
    let mut bench = Bench::new(Direction::Replies, 2);
    let evicted = bench.claims(2, 0, 300, KEEP);
    bench.now += GRACE;
    bench.claims(5, 1, 300, KEEP);
    assert_eq!(bench.review_after(Duration::ZERO), evicted);
    evicted.into_iter().for_each(|it| _ = bench.free(it));
    let start = bench.claim(0, 0, Need::Start);
    assert!(!bench.is_granted(start));
    let read = bench.claim(0, 0, KEEP);
    bench.free(read);
    assert!(bench.is_granted(start));
}

#[test]
fn one_block_for_many_clients_counts_once() {
    let mut bench = Bench::new(Direction::Replies, 100);
    let block = Need::Keep {
        address: Some(4096),
    };
    let claims = Vec::from_iter((0..100).map(|account| bench.claim(account, 500, block)));
    assert!(bench.review_after(10 * GRACE).is_empty());
    for claim in claims {
        assert_eq!(bench.ledger.total, 500 * MIB);
        bench.free(claim);
    }
    assert_eq!(bench.ledger.total, 0);
}
