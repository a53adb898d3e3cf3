//! The rules of several lanes at once.

use super::*;

const MIB: usize = 1 << 20;

fn with_three_lanes() -> Pair {
    let mut pair = Pair::with_rails([(30, 30); 2], 2);
    pair.talk();
    pair
}

fn posted(pair: &Pair) -> Vec<usize> {
    let bytes = |cable: &Cable| cable.ends[CLIENT].receives.iter().map(|it| it.len()).sum();
    pair.cables(|all| all.iter().map(bytes).collect())
}

#[test]
fn one_transfer_is_asked_for_on_every_rail() {
    let mut pair = with_three_lanes();
    drop(pair.begin(1, 2 * MIB));
    assert!(
        posted(&pair).iter().all(|it| *it > MIB / 2),
        "{:?}",
        posted(&pair)
    );
    pair.settle();
    pair.assert_arrived(1, 2 * MIB);
}

#[test]
fn a_rail_that_stands_still_is_left_and_its_bytes_come_on_the_others() {
    let mut pair = with_three_lanes();
    drop(pair.begin(1, 10 * MIB));
    let carry = |all: &mut Vec<Cable>| all[0].carry(SERVER) | all[2].carry(SERVER);
    while pair.cables(carry) | (pair.talk() > 0) {}
    assert!(pair.parties[CLIENT].received.is_empty());
    pair.turn_after(CLIENT, Duration::from_secs(3));
    assert_eq!(
        pair.cables(|all| Vec::from_iter(all.iter().map(|it| it.ends[CLIENT].is_dropped))),
        [false, true, false]
    );
    pair.settle();
    pair.assert_arrived(1, 10 * MIB);
    assert!(pair.parties.iter().all(|it| it.copies.is_empty()));
}

#[test]
fn rails_that_nobody_has_asked_for_end_the_link() {
    let lane = LaneId { rail: 3, number: 1 };
    let cases = [
        (0, SERVER, TransferFrame::Rails { count: 1 }),
        (2, CLIENT, TransferFrame::Rails { count: 5 }),
        (2, SERVER, TransferFrame::Addresses(Vec::new())),
        (2, SERVER, TransferFrame::Lost { lane, rests: false }),
        (
            2,
            CLIENT,
            TransferFrame::Invite {
                lane,
                token: [0; 16],
            },
        ),
    ];
    for (rails, side, frame) in cases {
        let mut pair = Pair::with_rails([(30, 30); 2], rails);
        pair.talk();
        let mut content = vec![0; frame.len()];
        frame.encode(&mut content);
        let outcome = pair.parties[side].read(frame.kind(), &content);
        assert_eq!(
            outcome.map_err(|it| it.kind()),
            Err(ErrorKind::Protocol),
            "{frame:?}"
        );
    }
}
