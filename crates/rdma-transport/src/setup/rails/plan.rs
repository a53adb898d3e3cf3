//! Choosing pairs of cards.
//!
//! Trying every pair would cost a queue pair each, and gain nothing once every card is busy. So a client picks
//! just enough pairs to *cover* the cards of both hosts. Only a try shows whether two cards reach each other, but
//! the longer the prefix that their addresses share, the likelier that is. A pair that has failed is replaced by
//! the next best, and is tried again ever more seldom. When it works again, its replacement gives way.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use crate::{
    fabric::Card,
    wire::transfer::{MAX_RAILS, Port, mapped},
};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A pair that has worked for this long is also forgiven its past.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pair {
    pub(super) card: Card,
    pub(super) port: Port,
}

#[derive(Default)]
pub(super) struct Plan {
    /// The likeliest first.
    pairs: Vec<Pair>,
    /// That of the connection's own queue pair, if it is among them.
    home: Option<Pair>,
    failures: BTreeMap<Pair, Failure>,
}

struct Failure {
    pause: Duration,
    /// `None` once it has opened again.
    retry_at: Option<Instant>,
}

impl Plan {
    pub(super) fn set_cards<'a>(
        &mut self,
        cards: impl Iterator<Item = &'a Card>,
        ports: &[Port],
        is_home: impl Fn(&Pair) -> bool,
    ) {
        let pairs = cards.flat_map(|card| {
            let of_its_family = |it: &&Port| it.socket.is_ipv4() == card.ip.is_ipv4();
            let (ports, card) = (ports.iter().filter(of_its_family), || card.clone());
            Vec::from_iter(ports.map(|&port| Pair { card: card(), port }))
        });
        self.pairs = pairs.collect();
        self.pairs.sort_by_cached_key(|pair| {
            let differing =
                mapped(pair.card.ip).to_bits() ^ mapped(pair.port.socket.ip()).to_bits();
            (!is_home(pair), differing.checked_ilog2(), pair.clone())
        });
        self.home = self.pairs.first().filter(|it| is_home(it)).cloned();
        self.failures.retain(|pair, _| self.pairs.contains(pair));
    }

    /// Pairs for all the cards that the `usable` ones have, with each card in as few as may be.
    fn cover(&self, usable: impl Fn(Option<Instant>) -> bool) -> Vec<&Pair> {
        let retry_at = |pair| self.failures.get(pair).and_then(|it| it.retry_at);
        let mut chosen = Vec::<&Pair>::new();
        for most_taken in 0..2 {
            for pair in self.pairs.iter().filter(|it| usable(retry_at(*it))) {
                let own = chosen.iter().any(|it| it.card.name == pair.card.name);
                let peers = chosen.iter().any(|it| it.port.card == pair.port.card);
                if u8::from(own) + u8::from(peers) <= most_taken {
                    chosen.push(pair);
                }
            }
        }
        chosen
    }

    /// The queue pairs to have beside the connection's own, each as its pair and its number there.
    pub(super) fn wanted(&self, queue_pairs: usize, now: Instant) -> Vec<(Pair, usize)> {
        let working = self.cover(|retry_at| retry_at.is_none());
        let mut due = self.cover(|retry_at| retry_at.is_none_or(|at| at <= now));
        due.retain(|pair| !working.contains(pair) && self.failures.contains_key(pair));
        let first = |pair: &Pair| usize::from(Some(pair) == self.home.as_ref());
        // One that is due may have kept some of its queue pairs, so it is tried with all the rest.
        let pairs = [working, due].concat();
        let all = (0..queue_pairs).flat_map(|number| pairs.iter().map(move |it| (*it, number)));
        let further = all.filter(|(pair, number)| *number >= first(pair));
        Vec::from_iter(
            further
                .take(MAX_RAILS - 1)
                .map(|(pair, number)| (pair.clone(), number)),
        )
    }

    pub(super) fn next_retry(&self, now: Instant) -> Option<Instant> {
        let times = self.failures.values().filter_map(|it| it.retry_at);
        times.filter(|at| *at > now).min()
    }

    pub(super) fn has_failed(&self, pair: &Pair) -> bool {
        self.failures
            .get(pair)
            .is_some_and(|it| it.retry_at.is_some())
    }

    pub(super) fn on_opened(&mut self, pair: &Pair) {
        (self.failures.get_mut(pair).into_iter()).for_each(|it| it.retry_at = None);
    }

    /// One of its queue pairs has ended after this `life`. If that `is_its_fault`, it pauses for longer than before.
    pub(super) fn on_lost(
        &mut self,
        pair: &Pair,
        life: Duration,
        is_its_fault: bool,
        now: Instant,
    ) {
        let last = self.failures.get(pair).filter(|_| life < LONGEST_PAUSE);
        let pause = match last {
            // Its other queue pairs fail with it.
            Some(last) if last.retry_at.is_some_and(|at| at > now) => return,
            Some(last) if is_its_fault => LONGEST_PAUSE.min(2 * last.pause),
            _ => FIRST_PAUSE,
        };
        let retry_at = Some(now + pause);
        if self.pairs.contains(pair) {
            self.failures
                .insert(pair.clone(), Failure { pause, retry_at });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each host's cards are numbered by their places. The first of each is the connection's own.
    fn plan(own: &[&str], peers: &[&str]) -> Plan {
        let card = |(index, ip): (usize, &&str)| Card {
            name: index.to_string().into(),
            ip: ip.parse().unwrap(),
        };
        let port = |(card, ip): (u8, &&str)| Port {
            socket: (ip.parse::<std::net::IpAddr>().unwrap(), 7471).into(),
            card,
        };
        let cards = Vec::from_iter(own.iter().enumerate().map(card));
        let (mut plan, ports) = (Plan::default(), Vec::from_iter((0..).zip(peers).map(port)));
        plan.set_cards(cards.iter(), &ports, |it| {
            (&*it.card.name, it.port.card) == ("0", 0)
        });
        plan
    }

    fn wanted(plan: &Plan, queue_pairs: usize, now: Instant) -> String {
        let name = |(pair, _): (Pair, _)| format!("{}-{}", pair.card.name, pair.port.card);
        Vec::from_iter(plan.wanted(queue_pairs, now).into_iter().map(name)).join(" ")
    }

    #[test]
    fn each_card_is_paired_within_its_subnet_and_family() {
        let now = Instant::now();
        let own = ["10.0.0.1", "10.1.0.1", "10.2.0.1", "fd00::1"];
        let plan_for = |peers| wanted(&plan(&own, peers), 1, now);
        assert_eq!(plan_for(&["10.0.0.2", "10.2.0.2", "10.1.0.2"]), "1-2 2-1");
        assert_eq!(plan_for(&["10.0.0.2"]), "1-0 2-0");
        assert_eq!(plan_for(&["fd00::2"]), "3-0");
    }

    #[test]
    fn on_one_subnet_no_card_is_used_twice_or_left_out() {
        let hosts = |first: u8| Vec::from_iter((first..first + 8).map(|it| format!("10.0.0.{it}")));
        let [own, peers] = [hosts(1), hosts(6 + 8)];
        let [own, peers] = [&own, &peers].map(|it| Vec::from_iter(it.iter().map(String::as_str)));
        let (plan, now) = (plan(&own, &peers), Instant::now());
        let pairs = plan.wanted(1, now);
        let cards = pairs
            .iter()
            .map(|(it, _)| (it.card.name.parse::<u8>().unwrap(), it.port.card));
        let (mut own, mut peers): (Vec<u8>, Vec<u8>) = cards.unzip();
        own.sort();
        peers.sort();
        assert_eq!([own, peers], [[1, 2, 3, 4, 5, 6, 7]; 2]);
        assert_eq!(plan.wanted(16, now).len(), MAX_RAILS - 1);
    }

    #[test]
    fn a_bond_gets_further_queue_pairs_on_its_one_card() {
        let (plan, now) = (plan(&["10.0.0.1"], &["10.0.0.2"]), Instant::now());
        assert_eq!([1, 3].map(|it| wanted(&plan, it, now)), ["", "0-0 0-0"]);
    }

    #[test]
    fn a_bond_that_has_lost_one_queue_pair_wants_them_all_again() {
        let (mut plan, now) = (plan(&["10.0.0.1"], &["10.0.0.2"]), Instant::now());
        let all = plan.wanted(4, now);
        plan.on_lost(&all[1].0, Duration::ZERO, false, now);
        assert_eq!(plan.wanted(4, now + FIRST_PAUSE), all);
    }

    #[test]
    fn a_failed_pair_is_replaced_tried_ever_more_seldom_and_taken_back() {
        let mut plan = plan(&["10.0.0.1", "10.1.0.1"], &["10.0.0.2", "10.1.0.2"]);
        let mut now = Instant::now();
        let (pair, _) = plan.wanted(1, now).remove(0);
        for millis in [250, 500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000] {
            plan.on_lost(&pair, Duration::ZERO, true, now);
            plan.on_lost(&pair, Duration::ZERO, true, now);
            assert_eq!(wanted(&plan, 1, now), "0-1 1-0");
            assert_eq!(
                plan.next_retry(now),
                Some(now + Duration::from_millis(millis))
            );
            now = plan.next_retry(now).unwrap();
            assert_eq!(wanted(&plan, 1, now), "0-1 1-0 1-1");
        }
        plan.on_opened(&pair);
        assert_eq!(wanted(&plan, 1, now), "1-1");
        plan.on_lost(&pair, LONGEST_PAUSE, true, now);
        assert_eq!(plan.next_retry(now), Some(now + FIRST_PAUSE));
    }
}
