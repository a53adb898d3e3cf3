//! A client and a server whose every step an input chooses: what their users do, when frames
//! move, when time passes, and perhaps what is done to the frames on the way.
//!
//! Nothing may panic, and nothing may be left once the users have let go. If no frame is tampered
//! with, no side may find fault with the other, and every byte must be right.

mod user;

use std::time::{Duration, Instant};

use bytes::Bytes;

use self::user::{LARGEST, User};
use super::{Options, stepped::End};
use crate::{Error, ErrorKind, wire::limits::Limits};

/// The input, which goes on with zeros.
struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn flag(&mut self) -> bool {
        self.byte() & 1 == 1
    }

    fn index(&mut self, len: usize) -> Option<usize> {
        usize::from(self.byte()).checked_rem(len)
    }

    fn pick<T: Copy, const N: usize>(&mut self, options: [T; N]) -> T {
        options[usize::from(self.byte()) % N]
    }
}

struct Party {
    end: End,
    user: User,
}

struct Story {
    /// The client, and the server.
    parties: [Party; 2],
    now: Instant,
    in_place: bool,
    is_honest: bool,
    is_closed: bool,
}

/// Plays `input` through, and returns how many messages and attachments arrived.
#[cfg_attr(not(feature = "fuzzing"), expect(unreachable_pub))]
pub fn run_protocol(input: &[u8]) -> usize {
    let script = &mut Script(input);
    let mut story = Story::begin(script);
    while !script.0.is_empty() {
        let outcome = story.step(script);
        story.judge(outcome);
    }
    story.settle();
    if story.is_honest {
        story.assert_nothing_is_left();
    }
    story.close();
    story.settle();
    story.assert_nothing_is_left();
    story.parties.iter().map(|party| party.user.received).sum()
}

impl Story {
    fn begin(script: &mut Script<'_>) -> Self {
        let bits = script.byte();
        let [is_honest, in_place, require_zero_copy] = [0, 1, 2].map(|bit| bits >> bit & 1 == 1);
        let limits = Limits {
            max_calls: script.pick([1, 3, 100]),
            window: script.pick([64 << 10, 4 * LARGEST]),
            wide_window: 4 * LARGEST,
            max_message: LARGEST,
            max_attachment: LARGEST,
            ..Limits::default()
        };
        let ([client, server], terms) = End::pair(
            Options {
                limits,
                require_zero_copy,
                ..Options::default()
            },
            in_place,
        );
        let party = |end, is_client| Party {
            end,
            user: User::new(terms, is_client, is_honest),
        };
        Self {
            parties: [party(client, true), party(server, false)],
            now: Instant::now(),
            in_place,
            is_honest,
            is_closed: false,
        }
    }

    /// One party, and its peer.
    fn sides(&mut self, is_client: bool) -> (&mut Party, &mut Party) {
        let [client, server] = &mut self.parties;
        if is_client {
            (client, server)
        } else {
            (server, client)
        }
    }

    fn step(&mut self, script: &mut Script<'_>) -> Result<(), Error> {
        let (choice, now) = (script.byte(), self.now);
        let (is_client, in_place, is_honest) = (choice & 1 == 0, self.in_place, self.is_honest);
        let (own, _) = self.sides(is_client);
        let (proto, frames) = (&mut own.end.proto, &mut own.end.wire.frames);
        match choice >> 1 {
            0..12 if is_client => own.user.start(&mut own.end, script, now),
            0..52 => own.user.use_call(&mut own.end, script, now),
            52..64 => own.user.use_offer(proto, script, now),
            64..72 => {
                own.end.link.has_no_lane = !in_place || script.byte() % 8 == 7;
                own.end.link.is_registering = script.byte() % 4 == 3;
                own.end.run_commands()?;
            }
            72..80 => {
                own.end.wire.capacity = frames.len() + usize::from(script.byte() % 8);
                proto.transmit(&mut own.end.wire, || now);
            }
            80..92 => _ = self.pass_frame(is_client)?,
            92..96 if !is_honest => tamper(frames, script),
            92..124 => _ = self.pass_all(is_client)?,
            124 | 125 => {
                self.now += Duration::from_secs(script.pick([1, 1, 1, 31]));
                for party in &mut self.parties {
                    party.end.proto.handle_timeout(self.now, Duration::ZERO);
                }
            }
            126 if script.byte() % 8 == 7 => proto.drain(),
            127 if script.byte() % 8 == 7 => self.close(),
            _ => {}
        }
        Ok(())
    }

    /// Returns whether there was one.
    fn pass_frame(&mut self, from_client: bool) -> Result<bool, Error> {
        let (now, is_closed) = (self.now, self.is_closed);
        let (own, peer) = self.sides(from_client);
        let Some(frame) = own.end.wire.frames.pop_front().filter(|_| !is_closed) else {
            return Ok(false);
        };
        let outcome = peer.end.read(frame, now);
        peer.end
            .new_calls
            .drain(..)
            .for_each(|call| peer.user.accept(call));
        outcome
            .and_then(|()| peer.end.proto.check_backlog())
            .map(|()| true)
    }

    /// Moves everything that one side has to send. Returns whether there was anything.
    fn pass_all(&mut self, from_client: bool) -> Result<bool, Error> {
        let now = self.now;
        let (own, _) = self.sides(from_client);
        (own.end.wire.capacity, own.end.link.is_registering) = (usize::MAX, false);
        let mut any = own.end.write(now)?;
        while self.pass_frame(from_client)? {
            any = true;
        }
        Ok(any)
    }

    /// Does what a connection's owner does after each step.
    fn judge<T>(&mut self, outcome: Result<T, Error>) -> Option<T> {
        if let Err(error) = &outcome {
            assert!(!self.is_honest, "{error}");
            self.close();
        }
        for party in &mut self.parties {
            while party.end.proto.next_event().is_some() {}
        }
        outcome.ok()
    }

    fn close(&mut self) {
        self.is_closed = true;
        for party in &mut self.parties {
            party.end.close(&Error::new(ErrorKind::Closed, ""));
        }
    }

    /// The users let go of everything, and whatever can move does.
    fn settle(&mut self) {
        let mut is_moving = true;
        while std::mem::take(&mut is_moving) {
            for is_client in [true, false] {
                let (own, _) = self.sides(is_client);
                is_moving |= own.user.let_go(&mut own.end.proto);
                let outcome = self.pass_all(is_client);
                is_moving |= self.judge(outcome) != Some(false);
            }
        }
    }

    fn assert_nothing_is_left(&self) {
        self.parties
            .iter()
            .for_each(|party| party.end.assert_idle());
    }
}

/// Does harm to the frames that are on their way.
fn tamper(frames: &mut std::collections::VecDeque<Bytes>, script: &mut Script<'_>) {
    match (script.byte() % 5, script.index(frames.len())) {
        (0, Some(index)) => _ = frames.remove(index),
        (1, Some(index)) => frames.push_back(frames[index].clone()),
        (2, Some(index)) => frames.swap(0, index),
        (3, Some(index)) => {
            let mut frame = frames[index].to_vec();
            let place = script.index(frame.len().min(48));
            place.inspect(|place| frame[*place] = script.byte());
            frames[index] = frame.into();
        }
        _ => frames.push_back((0..script.byte() % 48).map(|_| script.byte()).collect()),
    }
}

#[test]
fn random_inputs_break_no_rule() {
    let received = (0..300).map(|seed| run_protocol(&rdma_transport::testing::pattern(seed, 1500)));
    assert!(received.sum::<usize>() > 1000, "the stories get nowhere");
}
