//! What the state machine's events ask for: gathered under the lock, and done outside it.

use std::{sync::MutexGuard, task::Waker};

use rdma_transport::link::Turn;
use tokio::sync::oneshot;

use super::shared::{Connection, State};
use crate::{
    Peer,
    copies::Copied,
    proto::{Event, Side, Unusable},
    receipt::{Delivery, Reporter},
    telemetry::{self, Measurement},
    user_code,
};

/// Something that may run a user's code, or wake a task. It is done ahead of the wake-ups that came
/// with it, so that a caller finds its buffers released and its call counted.
enum Effect {
    Discard(Box<dyn Send>),
    Tell(oneshot::Sender<Unusable>, Box<Unusable>),
    Record(Measurement, Side),
    Report(Reporter, Delivery),
    Warn(Copied, Box<Peer>),
}

impl Connection {
    /// For a handle, which is on its own task.
    #[inline(never)]
    pub(super) fn unlock_and_act(&self, mut state: MutexGuard<'_, State>) {
        let (mut effects, mut wakers) = (Vec::new(), Vec::new());
        while let Some(event) = state.proto.next_event() {
            wakers.extend(self.on_event(event, &mut state, |effect| effects.push(effect)));
        }
        drop(state);
        effects.into_iter().for_each(Effect::run);
        wakers.into_iter().for_each(Waker::wake);
    }

    pub(super) fn leave_events_to(&self, turn: &mut Turn<'_>, state: &mut State) {
        state.proto.take_readable(|key| {
            let waiters = state.waiters.get_mut(key.index());
            if let Some(waker) = waiters.and_then(|it| it.reader.take()) {
                turn.wake(waker);
            }
        });
        if state.proto.has_events() {
            self.leave_other_events_to(turn, state);
        }
    }

    #[inline(never)]
    fn leave_other_events_to(&self, turn: &mut Turn<'_>, state: &mut State) {
        while let Some(event) = state.proto.next_event() {
            let keep = |effect| match effect {
                Effect::Discard(value) => turn.discard(value),
                other => turn.defer(|| other.run()),
            };
            if let Some(waker) = self.on_event(event, state, keep) {
                turn.wake(waker);
            }
        }
    }

    fn on_event(
        &self,
        event: Event,
        state: &mut State,
        keep: impl FnOnce(Effect),
    ) -> Option<Waker> {
        match event {
            Event::Readable(key) => state.waiters.get_mut(key.index())?.reader.take(),
            Event::Writable(key) => state.waiters.get_mut(key.index())?.writer.take(),
            Event::AttachmentSettled(ticket) => state.rare.attachment_waiters.remove(&ticket)?,
            rare => {
                self.effect_of(rare, state).map(keep);
                None
            }
        }
    }

    #[inline(never)]
    fn effect_of(&self, event: Event, State { rare, .. }: &mut State) -> Option<Effect> {
        Some(match event {
            Event::Readable(_) | Event::Writable(_) | Event::AttachmentSettled(_) => return None,
            Event::Finished(key) => Effect::Discard(Box::new(rare.permits.remove(&key)?)),
            Event::Delivered(reporter, delivery) => Effect::Report(reporter, delivery),
            Event::Discard(value) => Effect::Discard(value),
            Event::Copied(reason) => {
                rare.copies.count(reason);
                Effect::Warn(reason, Box::new(self.current_peer()))
            }
            Event::Unusable(why) => Effect::Tell(rare.on_unusable.take()?, why),
            Event::Report(report) => {
                let side = self.side();
                Effect::Record(rare.meters.on_report(*report, side)?, side)
            }
        })
    }
}

impl Effect {
    fn run(self) {
        match self {
            Self::Discard(value) => user_code::discard(value),
            Self::Tell(subchannel, why) => drop(subchannel.send(*why)),
            Self::Record(measurement, side) => measurement.record(side),
            Self::Report(reporter, delivery) => reporter.report(delivery),
            Self::Warn(reason, peer) => {
                telemetry::copied(reason.name());
                reason.warn(&peer);
            }
        }
    }
}
