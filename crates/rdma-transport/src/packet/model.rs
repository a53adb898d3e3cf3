//! Every state that two sides can reach under the credit rules, searched for stalls.
//!
//! Each side may send data, ping, read, grow and shrink, in any order and without end. From each
//! state, the steps that a side is bound to take must lead to quiet, with both free to send data
//! and every ping answered.

use std::{
    collections::{HashSet, VecDeque},
    hash::Hash,
};

use super::credits::{Credits, MIN_RECEIVES};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Data,
    Ping,
    Bare,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Rules {
    Elastic,
    /// A mistake, to show that the search finds stalls: an update that is due at half of all the
    /// slots, however few are posted.
    FixedThreshold,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Side {
    rules: Rules,
    slots: usize,
    credits: Credits,
    /// Packets on the way here, with the credits that they give.
    wire: VecDeque<(u16, Kind)>,
    unread: usize,
    owes_answer: bool,
}

#[derive(Clone, Copy)]
enum Step {
    /// An update or an answer, if one is due.
    Flush,
    Receive,
    Read,
    Send(Kind),
    ReceiveAndShrink,
    Grow,
}

/// The steps that a side is bound to take.
const DUTIES: [Step; 3] = [Step::Flush, Step::Receive, Step::Read];
const CHOICES: [Step; 4] = [
    Step::Send(Kind::Data),
    Step::Send(Kind::Ping),
    Step::ReceiveAndShrink,
    Step::Grow,
];

impl Side {
    fn update_due(&self) -> bool {
        let owed = || self.credits.clone().spend().into();
        match self.rules {
            Rules::Elastic => self.credits.update_due(),
            Rules::FixedThreshold => {
                self.credits.allows_close() && (self.slots / 2).max(2) <= owed()
            }
        }
    }

    /// Takes the step if the rules allow it now.
    fn step(&mut self, peer: &mut Self, step: Step) -> bool {
        let posted = self.credits.posted();
        match step {
            Step::Flush if self.owes_answer || self.update_due() => {
                return self.step(peer, Step::Send(Kind::Bare));
            }
            Step::Send(Kind::Data) if !self.credits.allows_data() => return false,
            Step::Send(kind) if self.credits.allows_control() => {
                self.owes_answer = false;
                peer.wire.push_back((self.credits.spend(), kind));
                assert!(peer.wire.len() <= peer.credits.posted(), "no receive");
                assert!(
                    peer.wire.len() + peer.unread <= peer.slots,
                    "too many unread"
                );
            }
            Step::Receive => {
                let Some((given, kind)) = self.wire.pop_front() else {
                    return false;
                };
                self.credits.on_packet(given).unwrap();
                self.owes_answer |= kind == Kind::Ping;
                match kind {
                    Kind::Data => self.unread += 1,
                    Kind::Ping | Kind::Bare => self.credits.release(),
                }
            }
            Step::ReceiveAndShrink if posted > MIN_RECEIVES => {
                return self
                    .step(peer, Step::Receive)
                    .then(|| self.credits.shrink())
                    .is_some();
            }
            Step::Read if self.unread > 0 => {
                self.unread -= 1;
                self.credits.release();
            }
            Step::Grow if posted < self.slots => self.credits.grow(),
            _ => return false,
        }
        true
    }
}

type State = [Side; 2];

fn step([a, b]: &mut State, first: bool, step: Step) -> bool {
    if first {
        a.step(b, step)
    } else {
        b.step(a, step)
    }
}

fn settles(mut state: State) -> bool {
    let duty = |state: &mut State| {
        DUTIES
            .iter()
            .any(|&it| step(state, true, it) || step(state, false, it))
    };
    let falls_quiet = (0..1000).any(|_| !duty(&mut state));
    falls_quiet
        && state
            .iter()
            .all(|side| side.credits.allows_data() && !side.owes_answer)
}

/// Returns how many states there are, or one that stalls.
fn search(sides: [(Rules, usize); 2]) -> Result<usize, Box<State>> {
    let start = [0, 1].map(|own| Side {
        rules: sides[own].0,
        slots: sides[own].1,
        credits: Credits::new(sides[own].1, sides[1 - own].1),
        wire: VecDeque::new(),
        unread: 0,
        owes_answer: false,
    });
    let (mut seen, mut queue) = (HashSet::from([start.clone()]), VecDeque::from([start]));
    while let Some(state) = queue.pop_front() {
        if !settles(state.clone()) {
            return Err(Box::new(state));
        }
        for (first, &next) in DUTIES
            .iter()
            .chain(&CHOICES)
            .flat_map(|it| [(true, it), (false, it)])
        {
            let mut after = state.clone();
            // Two packets on each wire give every crossing. More only multiply the states.
            if step(&mut after, first, next)
                && after.iter().all(|side| side.wire.len() <= 2)
                && seen.insert(after.clone())
            {
                queue.push_back(after);
            }
        }
    }
    Ok(seen.len())
}

#[test]
fn no_state_stalls() {
    for (own, peer) in [(3, 3), (3, 8), (4, 5)] {
        let states = search([(Rules::Elastic, own), (Rules::Elastic, peer)]).unwrap();
        assert!(states > 500, "only {states} states");
    }
}

#[test]
fn a_threshold_that_does_not_follow_the_window_stalls() {
    assert!(search([(Rules::FixedThreshold, 8), (Rules::Elastic, 3)]).is_err());
}
