//! Handing one connection's calls to the service, on the reactor's task with the role released.
//!
//! Any of the user's code here may block. So this holds only the call that it is starting: the others
//! stay in the [queue](super::queue), and each reply is written to the link as soon as it exists.

use std::{
    mem,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use rdma_transport::link::Serving;
use tracing::{Instrument, Span};

use super::{
    Connection, RecvStream, SendStream,
    handler::Handler,
    offered,
    pace::Placement,
    queue::Instance,
    shared::{Posting, State},
};
use crate::{
    Body, Extensions, Request, Status,
    codegen::Reply,
    origin::Origin,
    proto::IncomingCall,
    request::{Head, Rare},
    user_code,
    wire::frame::Verdict,
};

/// Calls after which their replies are posted, and the reactor's other links get a turn.
const BATCH: usize = 64;
/// Stands for the time of a call that held the reactor up until another task took over.
const BLOCKED: Duration = Duration::from_millis(10);

impl Connection {
    pub(super) fn dispatch(self: &Arc<Self>, serving: &mut Serving<'_>) {
        let _entered = self.span.enter();
        let mut state = self.lock();
        let Some(mut instance) = state.queue.services.pop() else {
            return;
        };
        if state.posting == Posting::Nobody {
            state.posting = Posting::Dispatcher { has_frames: false };
        }
        if serving.has_other_workers() && state.queue.services.is_empty() {
            drop(state);
            self.leave_spare(&instance);
            state = self.lock();
        }
        let cx = &mut Context::from_waker(serving.waker());
        let (mut left, mut is_pending) = (BATCH, false);
        loop {
            let State { queue, proto, .. } = &mut *state;
            // It is lent from here on, since each move of a call costs as much as a lock.
            let mut next = queue.pop(cx, proto, self.replies());
            let Some(call) = &next else {
                break;
            };
            // With one thread, a task gains nothing for a handler that does not wait.
            let placement = match serving.has_other_workers() {
                true => queue.place(call),
                false => Placement::InPlace,
            };
            drop(state);
            let method_number = call.method_number;
            is_pending = self
                .offer(&mut instance, &mut next, placement, serving)
                .is_pending();
            serving.count_work();
            state = self.lock();
            left -= 1;
            if serving.is_relieved() {
                state.queue.on_timed(method_number, BLOCKED);
                state.ask_for_turn();
            } else if left == 0 && !is_pending && !state.queue.calls.is_empty() {
                state.ask_for_turn();
            } else if left > 0 && !is_pending {
                continue;
            }
            break;
        }
        if instance.is_waiting && !is_pending {
            // Whatever `poll_ready` has reserved is now for no call.
            drop(state);
            instance.renew();
            state = self.lock();
        }
        if state.queue.calls.is_empty() {
            // The next call then takes the same place, which is in the cache.
            state.queue.calls.clear();
        }
        state.post_replies();
        state.proto.publish_quota();
        let unwanted = give_back(&mut state, instance);
        self.unlock(state);
        unwanted.into_iter().for_each(user_code::discard);
    }

    #[cold]
    fn leave_spare(&self, instance: &Instance) {
        if let Ok(spare) = user_code::run("a layer", || instance.service.duplicate()) {
            let unwanted = self.with(|state| give_back(state, spare.into()));
            unwanted.into_iter().for_each(user_code::discard);
        }
    }

    /// Pending if the service is not ready, and the call is back in the queue.
    #[inline(always)]
    fn offer(
        self: &Arc<Self>,
        instance: &mut Instance,
        call: &mut Option<IncomingCall>,
        placement: Placement,
        serving: &mut Serving<'_>,
    ) -> Poll<()> {
        let cx = &mut Context::from_waker(serving.waker());
        let readiness = user_code::run("a layer", || instance.service.poll_ready(cx));
        let Ok(Poll::Ready(Ok(()))) = readiness else {
            return self.on_unready(instance, call, readiness);
        };
        instance.is_waiting = false;
        // A panic fails one call, whose sender is dropped, and not the connection.
        let start = || {
            let Some(call) = call.take() else { return };
            let (key, method_number) = (call.key, call.method_number);
            let sender = SendStream::new(&**self, key);
            let span = tracing::debug_span!("call", method = %call.method.clone());
            let _entered = span.enter();
            let future = instance.service.call(self.request_of(call));
            self.start(future, sender, &span, method_number, placement, serving);
        };
        if user_code::run("a layer or a handler", start).is_err() {
            instance.renew();
        }
        Poll::Ready(())
    }

    #[cold]
    fn on_unready(
        &self,
        instance: &mut Instance,
        call: &mut Option<IncomingCall>,
        readiness: Result<Poll<Result<(), Status>>, String>,
    ) -> Poll<()> {
        let Some(call) = call.take() else {
            return Poll::Ready(());
        };
        let failure = match readiness {
            Ok(Poll::Pending) => {
                instance.is_waiting = true;
                self.with(|state| state.queue.put_back(call, &mut state.proto));
                return Poll::Pending;
            }
            Ok(Poll::Ready(Err(status))) => status,
            _ => Status::internal("a layer panicked"),
        };
        self.with(|state| state.proto.refuse(call, failure, Verdict::Refused));
        instance.renew();
        Poll::Ready(())
    }

    #[inline(always)]
    fn start(
        self: &Arc<Self>,
        mut future: Reply,
        mut sender: SendStream<&Self>,
        span: &Span,
        method_number: u16,
        placement: Placement,
        serving: &mut Serving<'_>,
    ) {
        if placement == Placement::Task {
            self.with(|state| state.queue.on_spawned());
            let handler = Handler::new(
                future,
                sender.with_owner(self),
                span.clone(),
                Some(method_number),
            );
            return serving.spawn(handler);
        }
        let began = (placement == Placement::InPlaceTimed).then(Instant::now);
        // Whatever waits is polled again by its task, with a real waker.
        let cx = &mut Context::from_waker(Waker::noop());
        let polled = future.as_mut().poll(cx);
        let mut time = began.map(|it| it.elapsed());
        match polled {
            Poll::Pending => serving.spawn(Handler::new(
                future,
                sender.with_owner(self),
                span.clone(),
                None,
            )),
            Poll::Ready(outcome) => {
                drop(future);
                if let Some(response) = sender.respond(outcome) {
                    let mut stream = Box::pin(sender.with_owner(self).stream(response));
                    if stream.as_mut().poll(cx).is_pending() {
                        serving.spawn(stream.instrument(span.clone()));
                    }
                    time = began.map(|it| it.elapsed());
                }
            }
        }
        if let Some(time) = time {
            self.with(|state| state.queue.on_timed(method_number, time));
        }
    }

    #[inline(always)]
    fn request_of(self: &Arc<Self>, call: IncomingCall) -> Request<Body> {
        let (message, attachment) = match call.whole {
            Some(message) => {
                let (payload, attachment) = offered::open(message, self, call.key);
                (payload.into(), attachment)
            }
            None => {
                let rest = RecvStream::new(self.clone(), call.key, false);
                (Body::from_source(rest), None)
            }
        };
        let head = Head {
            method: call.method,
            deadline: call.deadline.map(Into::into),
            metadata: call.metadata,
            extensions: Extensions::new(),
            origin: Origin::served(self.clone(), call.key),
            rare: Rare::of(attachment),
        };
        Request { message, head }
    }
}

/// Returns it if it is not wanted.
fn give_back(state: &mut State, instance: Instance) -> Option<Instance> {
    if state.queue.is_closed {
        return Some(instance);
    }
    let services = &mut state.queue.services;
    // One that waits keeps its place in its own queue only by being asked again.
    let is_behind = services.last().is_some_and(|it| it.is_waiting);
    if is_behind {
        return Some(instance);
    }
    services.push(instance);
    None
}

impl Instance {
    /// Lets go of whatever `poll_ready` has reserved, and of a service that has failed.
    #[cold]
    fn renew(&mut self) {
        // If it cannot be cloned, the old one is all there is.
        let _ = user_code::run("a layer", || {
            let fresh = self.service.duplicate();
            drop(mem::replace(&mut self.service, fresh));
        });
        self.is_waiting = false;
    }
}
