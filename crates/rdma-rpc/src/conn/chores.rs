//! What the state machine's events ask for, gathered under the lock and done outside it.

use std::task::Waker;

use tokio::sync::oneshot;

use super::shared::{Connection, State};
use crate::{
    copies::Copied,
    proto::{Event, Unusable},
    receipt::{Delivery, Reporter},
    telemetry::{self, Measurement},
    user_code,
};

#[derive(Default)]
pub(super) struct Chores {
    wakers: Vec<Waker>,
    others: Vec<Chore>,
}

enum Chore {
    Discard(Box<dyn Send>),
    Tell(oneshot::Sender<Unusable>, Box<Unusable>),
    Record(Measurement),
    Report(Reporter, Delivery),
    Warn(Copied),
}

impl Chores {
    #[inline]
    pub(super) fn collect(&mut self, state: &mut State) {
        while let Some(event) = state.proto.next_event() {
            let waker = match event {
                Event::Readable(key) => state.waiters[key.index()].reader.take(),
                Event::Writable(key) => state.waiters[key.index()].writer.take(),
                rare => self.collect_rare(rare, state),
            };
            if let Some(waker) = waker {
                self.wakers.push(waker);
            }
        }
    }

    #[inline(never)]
    fn collect_rare(&mut self, event: Event, state: &mut State) -> Option<Waker> {
        let chore = match event {
            Event::Readable(_) | Event::Writable(_) => None,
            Event::AttachmentSettled(ticket) => return state.attachment_waiters.remove(&ticket)?,
            Event::Forgotten(key) => Some(Chore::Discard(Box::new(state.permits.remove(&key)))),
            Event::Delivered(reporter, delivery) => Some(Chore::Report(reporter, delivery)),
            Event::Discard(value) => Some(Chore::Discard(value)),
            Event::Copied(reason) => {
                state.copies.count(reason);
                Some(Chore::Warn(reason))
            }
            Event::Unusable(why) => state.on_unusable.take().map(|to| Chore::Tell(to, why)),
            Event::Report(report) => state.meters.on_report(*report).map(Chore::Record),
        };
        self.others.extend(chore);
        None
    }

    /// Returns how many tasks it woke.
    #[inline]
    pub(super) fn run(&mut self, connection: &Connection) -> usize {
        // These come first, so that a caller finds its buffers released and its call counted.
        if !self.others.is_empty() {
            self.run_others(connection);
        }
        let woken = self.wakers.len();
        if woken > 0 {
            self.wakers.drain(..).for_each(Waker::wake);
        }
        woken
    }

    #[inline(never)]
    fn run_others(&mut self, connection: &Connection) {
        for chore in self.others.drain(..) {
            match chore {
                Chore::Discard(value) => user_code::discard(value),
                Chore::Tell(subchannel, why) => drop(subchannel.send(*why)),
                Chore::Record(measurement) => measurement.record(connection.side()),
                Chore::Report(reporter, delivery) => reporter.report(delivery),
                Chore::Warn(reason) => {
                    telemetry::copied(reason.name());
                    reason.warn(&connection.current_peer());
                }
            }
        }
    }
}
