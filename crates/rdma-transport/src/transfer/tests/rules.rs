//! One test for each rule.

use futures::FutureExt;

use super::*;
use crate::transfer::recall::GRACE;

const LOST: u8 = 17;
const READY: u8 = 18;
const EARLY: u8 = 19;
const DONE: u8 = 22;
const MIB: usize = 1 << 20;

#[test]
fn a_piece_has_as_many_pages_as_both_cards_allow() {
    // A sender cannot know where a piece will begin, so it keeps one segment in hand.
    for (sender, receiver, pages) in [(30, 30, 29), (6, 30, 5), (30, 4, 4), (2, 1, 1)] {
        let mut pair = Pair::with([(1, receiver), (sender, 1)]);
        drop(pair.begin(1, 580 * PAGE));
        assert_eq!(pair.settle(), 580 / pages);
        pair.assert_arrived(1, 580 * PAGE);
        assert!(pair.parties.iter().all(|it| it.copies.is_empty()));
    }
}

#[test]
fn a_window_of_bytes_is_asked_for_at_once_in_few_frames() {
    let mut pair = Pair::new();
    drop(pair.begin(1, 9000));
    pair.settle();
    pair.offer(2, source(2, 20 * MIB, MIB));
    pair.parties[CLIENT].accept(2, target(20 * MIB, MIB));
    assert_eq!(pair.pass(CLIENT), [READY; 8]);
    pair.turn(SERVER);
    assert_eq!(
        (pair.carry(SERVER, 3), pair.pass(CLIENT)),
        (3, vec![READY; 3])
    );
    pair.settle();
    pair.assert_arrived(2, 20 * MIB);
}

#[test]
fn a_short_transfer_is_not_kept_behind_a_long_one() {
    let mut pair = Pair::new();
    drop((pair.begin(1, 30 * MIB), pair.begin(2, 9000)));
    while !pair.parties[CLIENT].received.contains_key(&2) {
        assert_eq!(pair.carry(SERVER, 8), 8);
        pair.talk();
    }
    assert!(!pair.parties[CLIENT].received.contains_key(&1));
}

#[test]
fn what_a_card_cannot_gather_is_staged_and_the_reason_given() {
    let unregistered = Bytes::from(content(1, MIB)).into();
    let cases = [
        (30, unregistered, CopyReason::Unregistered),
        (30, source(1, MIB, 100), CopyReason::SmallSegments),
        (1, source(1, MIB, PAGE), CopyReason::TooManySegments),
    ];
    for (segments, source, reason) in cases {
        let mut pair = Pair::with([(segments, 30); 2]);
        pair.offer(1, source);
        pair.parties[CLIENT].accept(1, target(MIB, MIB));
        assert_eq!(pair.settle(), 8);
        pair.assert_arrived(1, MIB);
        assert_eq!(pair.parties.map(|it| it.copies), [vec![], vec![reason]]);
    }
}

#[test]
fn a_transfer_goes_on_from_what_has_landed_once_its_lost_lane_is_destroyed() {
    for side in [CLIENT, SERVER] {
        let mut pair = Pair::new();
        drop(pair.begin(1, 290 * PAGE));
        pair.carry(SERVER, 4);
        pair.turn(CLIENT);
        pair.cables(|all| all[0].ends[side].has_failed = true);
        pair.talk();
        assert!(pair.cables(|all| all[1].ends[CLIENT].receives.is_empty()));
        pair.destroy();
        assert_eq!(pair.settle(), 6);
        pair.assert_arrived(1, 290 * PAGE);
        assert!(pair.parties.iter().all(|it| it.copies.is_empty()));
    }
}

#[test]
fn lanes_that_do_not_open_or_carry_nothing_give_way_to_frames_for_a_while() {
    for refuses in [true, false] {
        let mut pair = Pair::new();
        lock(&pair.network).refuses = refuses;
        drop(pair.begin(1, MIB));
        for lane in (0..2).filter(|_| !refuses) {
            pair.cables(|all| all[lane].ends[CLIENT].has_failed = true);
            pair.talk();
            pair.destroy();
            pair.talk();
        }
        assert_eq!(pair.settle(), 0);
        pair.assert_arrived(1, MIB);
        assert_eq!(pair.parties[CLIENT].copies.len(), 1);

        lock(&pair.network).refuses = false;
        drop(pair.begin(2, MIB));
        assert_eq!(pair.settle(), 0);
        [CLIENT, SERVER]
            .into_iter()
            .for_each(|side| pair.turn_after(side, Duration::from_secs(30)));
        drop((pair.begin(3, MIB), pair.settle(), pair.begin(4, MIB)));
        assert!(pair.settle() > 0);
        (2..=4).for_each(|id| pair.assert_arrived(id, MIB));
    }
}

#[test]
fn the_pieces_of_a_declined_transfer_land_in_its_own_target_and_no_other() {
    let mut pair = Pair::new();
    let mut lent = pair.begin(1, 290 * PAGE);
    pair.parties[CLIENT].decline(1);
    drop(pair.begin(2, MIB));
    assert_eq!(pair.parties[SERVER].sent[&1], SendOutcome::Declined);
    pair.carry(SERVER, 9);
    pair.turn(CLIENT);
    assert!((&mut lent).now_or_never().is_none());
    pair.settle();
    assert!(lent.now_or_never().unwrap().is_some());
    pair.assert_arrived(2, MIB);
    assert_eq!(pair.cables(|all| all.len()), 1);
}

#[test]
fn a_target_is_taken_back_from_a_silent_sender_and_other_transfers_go_on() {
    let mut pair = Pair::new();
    let mut lent = pair.begin(1, MIB);
    drop(pair.begin(2, MIB));
    pair.parties[CLIENT].decline(1);
    pair.turn_after(CLIENT, GRACE);
    assert!(
        (&mut lent).now_or_never().is_none(),
        "its queue pair could still write"
    );
    pair.destroy();
    assert!(lent.now_or_never().unwrap().is_some());
    pair.settle();
    pair.assert_arrived(2, MIB);
}

#[test]
fn a_source_is_taken_back_from_a_silent_receiver_at_every_step() {
    for is_asked_for in [false, true] {
        let mut pair = Pair::new();
        drop(pair.begin(2, MIB));
        let mut buffer = Buffer::register(content(1, MIB));
        let returned = buffer.on_return();
        pair.offer(1, buffer.into());
        pair.parties[CLIENT].accept(1, target(MIB, PAGE));
        if is_asked_for {
            pair.talk();
        }
        pair.parties[SERVER].transfers.withdraw(1, 0);
        pair.turn_after(SERVER, GRACE);
        pair.destroy();
        assert!(returned.now_or_never().is_some());
        assert_eq!(pair.parties[SERVER].sent[&1], SendOutcome::Withdrawn);
        // The receiver wakes, and its READY crosses the WITHDRAW.
        pair.settle();
        pair.assert_arrived(2, MIB);
        assert!(pair.parties[CLIENT].received.is_empty());
    }
}

#[test]
fn only_a_transfer_that_has_lain_still_lapses() {
    let mut pair = Pair::new();
    drop(pair.begin(1, MIB));
    pair.offer(2, source(2, MIB, PAGE));
    [1, 2]
        .into_iter()
        .for_each(|id| pair.parties[SERVER].transfers.withdraw_if_idle(id));
    pair.settle();
    pair.assert_arrived(1, MIB);
    assert_eq!(pair.parties[SERVER].sent[&2], SendOutcome::Withdrawn);
}

#[test]
fn an_expected_transfer_needs_no_ready_and_any_other_uses_its_receives_up() {
    for (tag, len) in [
        (Some(7), MIB),
        (Some(7), 10_000),
        (Some(8), MIB),
        (None, MIB),
    ] {
        let mut pair = Pair::new();
        drop((pair.begin(1, MIB), pair.settle()));
        let ready = pair.parties[CLIENT].ready_target(MIB, PAGE);
        pair.parties[CLIENT].transfers.expect(7, ready);
        assert_eq!(pair.pass(CLIENT), [EARLY]);
        pair.parties[SERVER]
            .transfers
            .prepare(2, source(2, len, PAGE), tag)
            .unwrap();
        pair.pass(SERVER);
        pair.carry(SERVER, usize::MAX);
        let client = &mut pair.parties[CLIENT];
        assert_eq!(client.offers[&2].expected_as(), tag.filter(|it| *it == 7));
        if tag == Some(7) {
            client
                .transfers
                .accept(client.offers[&2], None, Accept::Anyhow)
                .unwrap();
        } else {
            client.transfers.forget(7);
            client.accept(2, target(len, PAGE));
        }
        if (tag, len) == (Some(7), MIB) {
            assert_eq!(pair.pass(CLIENT), [DONE]);
        }
        pair.settle();
        pair.assert_arrived(2, len);
        assert_eq!(
            pair.cables(|all| (all.len(), all[0].ends[CLIENT].receives.len())),
            (1, 0)
        );
    }
}

#[test]
fn a_receiver_that_wants_no_copy_declines_in_place_of_asking_for_frames() {
    let mut pair = Pair::new();
    lock(&pair.network).refuses = true;
    pair.offer(1, source(1, MIB, PAGE));
    let client = &mut pair.parties[CLIENT];
    client
        .transfers
        .accept(client.offers[&1], Some(target(MIB, PAGE)), Accept::InPlace)
        .unwrap();
    pair.settle();
    assert!(matches!(
        pair.parties[CLIENT].received[&1],
        Err(CopyReason::NoQueuePair)
    ));
    assert_eq!(pair.parties[SERVER].sent[&1], SendOutcome::Declined);
}

#[test]
fn a_short_piece_is_never_made_up_for_by_the_next() {
    let mut pair = Pair::new();
    drop((pair.begin(1, 2 * PAGE + 1), pair.begin(2, 3 * PAGE)));
    pair.cables(|all| all[0].ends[CLIENT].receives.swap(0, 1));
    pair.cables(|all| all[0].ends[SERVER].sends.swap(0, 1));
    pair.carry(SERVER, 2);
    let client = &mut pair.parties[CLIENT];
    let error = client.turn(pair.began).unwrap_err().to_string();
    assert!(
        error.contains("a piece of 12288 B where 8193 B were asked for"),
        "{error}"
    );
    assert!(client.transfers.next_event().is_none());
}

#[test]
fn a_frame_that_breaks_the_rules_ends_the_link() {
    use TransferFrame::*;
    let ready = |number, id, offset, sizes: &[u32]| Ready {
        lane: LaneId { rail: 0, number },
        is_padded: false,
        id,
        offset,
        sizes: sizes.into(),
    };
    let cases = [
        (ready(1, 9, 0, &[1]), "does not have"),
        (ready(1, 2, 1, &[1]), "does not have"),
        (ready(1, 2, u64::MAX, &[1]), "does not have"),
        (ready(1, 2, 0, &[30 * PAGE as u32]), "does not have"),
        (ready(1, 1, MIB as u64, &[1]), "does not have"),
        (ready(1, 1, 0, &[1]), "does not have"),
        (ready(2, 2, 0, &[1]), "there have been 1"),
        (
            Ask {
                id: 2,
                offset: 0,
                len: MIB as u32 + 1,
            },
            "does not have",
        ),
        (
            Ask {
                id: 2,
                offset: 0,
                len: 0,
            },
            "does not have",
        ),
        (Done { id: 2 }, "cannot have had"),
        (Done { id: 9 }, "cannot have had"),
        (
            Invite {
                lane: LaneId { rail: 0, number: 2 },
                token: [0; 16],
            },
            "kind 16",
        ),
    ];
    for (frame, part) in cases {
        let mut pair = Pair::new();
        drop(pair.begin(1, MIB));
        pair.offer(2, source(2, MIB, PAGE));
        let mut content = vec![0; frame.len()];
        frame.encode(&mut content);
        let error = pair.parties[SERVER]
            .read(frame.kind(), &content)
            .unwrap_err();
        assert!(
            error.kind() == ErrorKind::Protocol && error.to_string().contains(part),
            "{frame:?}: {error}"
        );
    }
    let mut pair = Pair::new();
    drop(pair.begin(1, MIB));
    let error = pair.parties[CLIENT]
        .read(kind::BYTES, b"\x01\0\0\0x")
        .unwrap_err();
    assert!(error.to_string().contains("not asked for"));
}

#[test]
fn a_peer_cannot_make_anything_pile_up() {
    let early = [
        &1u32.to_le_bytes()[..],
        &[0; 4],
        &PAGE.to_le_bytes()[..4].repeat(64),
    ]
    .concat();
    for (kind, content) in [(EARLY, &early[..]), (24, &[1, 0, 0, 0])] {
        let mut pair = Pair::new();
        let transfers = &mut pair.parties[SERVER].transfers;
        assert!((0..=MAX_BACKLOG).any(|_| transfers.on_frame(kind, content).is_err()));
    }
    // Each loss that it claims is answered with two frames, which it does not read.
    let mut pair = Pair::new();
    let transfers = &mut pair.parties[SERVER].transfers;
    let lose = |lane: u32| transfers.on_frame(LOST, &[&lane.to_le_bytes()[..], &[0, 0]].concat());
    assert!((1..MAX_BACKLOG as u32).map(lose).any(|it| it.is_err()));
}
