//! A server's calls that have arrived and not yet reached its service, and which goes next.

use std::{
    collections::VecDeque,
    mem,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use rdma_transport::link::Footprint;

use super::pace::{Pace, Placement};
use crate::{
    Status,
    admission::{Account, Claim, Held, MethodTag, Need},
    erased::BoxService,
    proto::{self, IncomingCall},
    wire::frame::{UNNUMBERED, Verdict},
};

/// The most handlers whose tasks have yet to run. Their replies are not counted before they do.
const MAX_STARTING: usize = 16;

#[derive(Default)]
pub(super) struct CallQueue {
    pub(super) calls: VecDeque<IncomingCall>,
    /// Clones of the service. Whoever dispatches takes the last, and leaves another for the task
    /// that would take over if a user's code blocked.
    pub(super) services: Vec<Instance>,
    pub(super) is_closed: bool,
    /// By the method's number, after one for all that have none.
    paces: Vec<Pace>,
    starting: usize,
    failures_seen: u64,
    /// The wait of the calls that have no room for their replies.
    room: Option<Held>,
}

pub(super) struct Instance {
    pub(super) service: BoxService,
    /// It has been asked for readiness, and not called since.
    pub(super) is_waiting: bool,
}

impl From<BoxService> for Instance {
    fn from(service: BoxService) -> Self {
        let is_waiting = false;
        Self {
            service,
            is_waiting,
        }
    }
}

impl CallQueue {
    /// First refuses the calls that no longer need the service.
    pub(super) fn needs_serving(&mut self, proto: &mut proto::Protocol) -> bool {
        let has_failures =
            mem::replace(&mut self.failures_seen, proto.failures()) != proto.failures();
        if !self.calls.is_empty() && (has_failures || proto.is_draining()) {
            self.refuse_unwanted(proto);
        }
        !self.calls.is_empty() || self.services.last().is_some_and(|it| it.is_waiting)
    }

    #[cold]
    fn refuse_unwanted(&mut self, proto: &mut proto::Protocol) {
        for call in mem::take(&mut self.calls) {
            let verdict = match proto.is_draining() {
                true => Verdict::Draining,
                false if proto.is_over(call.key) => Verdict::Refused,
                false => {
                    self.calls.push_back(call);
                    continue;
                }
            };
            let status = Status::unavailable("the server is shutting down");
            proto.refuse(call, status, verdict);
        }
        if self.calls.is_empty() {
            self.stop_waiting(proto);
        }
    }

    /// The next call that may start.
    #[inline(always)]
    pub(super) fn pop(
        &mut self,
        cx: &mut Context<'_>,
        proto: &mut proto::Protocol,
        replies: Option<&Arc<Account>>,
    ) -> Option<IncomingCall> {
        if self.calls.is_empty() || self.starting >= MAX_STARTING {
            return None;
        } else if let Some(account) = replies.filter(|it| it.may_be_full() || self.room.is_some()) {
            return self.pop_while_full(cx, proto, account);
        }
        self.calls.pop_front()
    }

    #[cold]
    fn pop_while_full(
        &mut self,
        cx: &mut Context<'_>,
        proto: &mut proto::Protocol,
        account: &Arc<Account>,
    ) -> Option<IncomingCall> {
        let claim = |call: &IncomingCall| {
            let method = match call.method_number {
                UNNUMBERED => MethodTag::default(),
                _ => MethodTag::of(&call.method),
            };
            Claim::new(call.key, method, 0, Need::Start)
        };
        if let Some(place) = account.first_with_room(self.calls.iter().map(claim)) {
            if place == 0 {
                self.stop_waiting(proto);
            }
            return self.calls.remove(place);
        }
        let room = (self.room).get_or_insert_with(|| account.claim(claim(&self.calls[0])));
        let Poll::Ready(outcome) = room.poll_granted(cx) else {
            return None;
        };
        self.stop_waiting(proto);
        match outcome {
            // Another has taken the room. This claim is given up after the lock, and the next turn makes a new one.
            Ok(()) => cx.waker().wake_by_ref(),
            Err(status) => (self.calls.drain(..))
                .for_each(|call| proto.refuse(call, status.clone(), Verdict::Refused)),
        }
        None
    }

    pub(super) fn stop_waiting(&mut self, proto: &mut proto::Protocol) {
        self.room
            .take()
            .into_iter()
            .for_each(|it| proto.discard(it));
    }

    /// Takes back a call that the service was not ready for.
    pub(super) fn put_back(&mut self, call: IncomingCall, proto: &mut proto::Protocol) {
        if self.is_closed || proto.is_over(call.key) {
            let status = Status::cancelled("the call is over");
            return proto.refuse(call, status, Verdict::Refused);
        }
        self.calls.push_front(call);
    }

    fn pace(&mut self, method_number: u16) -> &mut Pace {
        let index = match method_number {
            UNNUMBERED => 0,
            number => usize::from(number) + 1,
        };
        if index >= self.paces.len() {
            self.paces.resize(index + 1, Pace::default());
        }
        &mut self.paces[index]
    }

    pub(super) fn place(&mut self, call: &IncomingCall) -> Placement {
        let waiting = self.calls.len();
        self.pace(call.method_number).place(waiting)
    }

    pub(super) fn on_timed(&mut self, method_number: u16, time: Duration) {
        self.pace(method_number).on_sample(time);
    }

    pub(super) fn on_spawned(&mut self) {
        self.starting += 1;
    }

    /// A handler's task runs for the first time. Returns whether more should now be started.
    pub(super) fn on_started(&mut self) -> bool {
        self.starting -= 1;
        self.starting == MAX_STARTING / 2 && !self.calls.is_empty()
    }

    pub(super) fn trace(&self, footprint: &mut Footprint) {
        footprint.add_first(self.calls.as_slices().0);
        footprint.add_first(&self.services);
        self.services
            .last()
            .inspect(|it| footprint.add(&*it.service));
    }

    /// Returns the services, which are the user's to drop.
    pub(super) fn close(&mut self) -> Vec<Instance> {
        self.is_closed = true;
        mem::take(&mut self.services)
    }
}
