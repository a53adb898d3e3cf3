//! A connection's turns on its reactor, which move frames between its link and its state machine.

use std::{
    collections::VecDeque,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Waker},
    time::{Duration, Instant},
};

use bytes::Bytes;
use rdma_transport::{
    link::{Driver, Footprint, Link, Reader, Serving, TransferEvent, Turn},
    session::{Session, SessionState},
};
use tokio::{
    task::coop::unconstrained,
    time::{Sleep, sleep_until},
};

use super::{
    Connection,
    shared::{Posting, State, now},
};
use crate::{
    Error, ErrorKind,
    proto::{self, FrameSink, IncomingCall, Side, TransferCommand},
};

/// Times round the link's loop in one turn, after which the other links get theirs.
const ROUNDS: usize = 4;
/// How long calls wait for what only their runtime can do. Default keepalives wait as long for a peer.
const LONGEST_STANDSTILL: Duration = Duration::from_secs(15);

/// Set no later than the state machine's next timeout.
pub(super) struct Timer {
    sleep: Pin<Box<Sleep>>,
    /// It changes when a session moves to another reactor.
    waker: Waker,
}

impl FrameSink for Link {
    fn max_frame_size(&self) -> usize {
        Link::max_frame_size(self)
    }

    fn frame_room(&mut self, min: usize) -> Option<usize> {
        Link::frame_room(self, min)
    }

    #[inline(always)]
    fn write_frame(&mut self, parts: &[&[u8]]) -> bool {
        Link::write_frame(self, parts)
    }
}

struct Arrivals<'a>(&'a mut proto::Protocol, &'a mut VecDeque<IncomingCall>);

impl Reader for Arrivals<'_> {
    #[inline(always)]
    fn on_frame(&mut self, frame: Bytes) -> Result<(), Error> {
        self.0.handle_frame(frame, now, self.1)
    }

    fn on_transfer_event(&mut self, event: TransferEvent) {
        self.0.on_transfer_event(event);
    }
}

/// What the reactor holds. Requests and tasks get clones of what is in it.
pub(super) struct Attached(pub(super) Arc<Connection>);

impl Driver for Attached {
    fn drive(&self, turn: &mut Turn<'_>) {
        self.0.take_turn(turn);
    }

    fn serve(&self, serving: &mut Serving<'_>) {
        self.0.dispatch(serving);
    }

    fn trace(&self, footprint: &mut Footprint) {
        let state = &mut *self.0.lock();
        footprint.add(&*self.0);
        footprint.add_first(&state.waiters);
        state.link.iter_mut().for_each(|it| it.trace(footprint));
        state.proto.trace(footprint);
        if let Some(memory) = &self.0.memory {
            memory.replies.trace(footprint);
            state.queue.trace(footprint);
        }
    }

    fn stop(&self, cause: Error) {
        self.0.with(|state| state.end(cause))();
    }
}

impl Connection {
    fn take_turn(&self, turn: &mut Turn<'_>) {
        let _entered = self.span.enter();
        let state = &mut *self.lock();
        let outcome = match (turn.standstill(), &mut state.link) {
            (Some(standstill), Some(_)) if self.silent_in_standstill => {
                stand_silent(&mut state.proto, standstill, turn)
            }
            (_, Some(link)) => match link.take_turn(turn) {
                true => self.exchange(state, turn),
                false => return,
            },
            (_, None) => return,
        };
        if let Some(report) = state.meter.update(&self.counters, false) {
            turn.defer(report);
        } else if let Some(at) = state.meter.next_update() {
            set_timer(&mut state.timer, at, &mut Context::from_waker(turn.waker()));
        }
        match outcome {
            Ok(()) if state.queue.needs_serving(&mut state.proto) => turn.ask_to_serve(),
            Ok(()) => {}
            Err(cause) => {
                state.link.iter_mut().for_each(Link::detach);
                turn.defer(state.end(cause));
            }
        }
        if state.proto.take_wants_driver() {
            state.ask_for_turn();
        }
        self.leave_events_to(turn, state);
        self.publish_load(state);
    }

    /// An error ends the connection.
    #[inline(always)]
    fn exchange(&self, state: &mut State, turn: &mut Turn<'_>) -> Result<(), Error> {
        let State {
            proto,
            link: Some(link),
            ..
        } = state
        else {
            return Ok(());
        };
        state.posting = Posting::Nobody;
        let cx = &mut Context::from_waker(turn.waker());
        let mut is_due = state.timer.as_ref().is_some_and(|it| it.sleep.is_elapsed());
        if let Some(standstill) = turn.standstill() {
            is_due = true;
            check_standstill(link, standstill)?;
        }
        for rounds_left in (0..ROUNDS).rev() {
            link.read_all(&mut Arrivals(proto, &mut state.queue.calls))?;
            proto.check_backlog()?;
            if std::mem::take(&mut is_due) {
                state.timer = None;
                proto.handle_timeout(now(), link.downtime());
            }
            loop {
                // A call that has not been written can still go to the next connection.
                if proto.has_frames_to_write()
                    && (self.side() == Side::Server
                        || !proto.has_unsent_records()
                        || link.is_confirmed())
                {
                    proto.transmit(link, now);
                }
                if !proto.has_transfer_commands() {
                    break;
                }
                run_commands(proto, link, &mut state.rare.commands)?;
            }
            if let Some(cause) = state.ending.take() {
                return Err(cause);
            }
            proto.take_wants_driver();
            let has_more = link.end_round(turn);
            if proto.has_drained() && link.are_transfers_settled() {
                let text = "the channel has no more use for it";
                return Err(Error::new(ErrorKind::Closed, text));
            } else if !has_more {
                break;
            }
            match rounds_left {
                0 => link.wake_driver(),
                _ => link.receive(cx),
            }
        }
        if let Some(at) = proto.next_timeout() {
            set_timer(&mut state.timer, at, cx);
        }
        if turn.standstill().is_some() && proto.is_in_use() {
            turn.mark_awaited();
        }
        Ok(())
    }
}

impl State {
    /// Fails the calls. What it returns tells the connection's lifetime, and is for after the lock.
    #[cold]
    pub(super) fn end(&mut self, cause: Error) -> impl FnOnce() + Send + use<> {
        self.proto.close(&cause);
        for call in self.queue.calls.drain(..) {
            self.proto.release(call.key);
        }
        self.queue.stop_waiting(&mut self.proto);
        self.timer = None;
        let lifetime = self.rare.on_end.take();
        || drop(lifetime.map(|it| it.send(cause)))
    }
}

/// A turn that ends waits, and leaves the link alone.
#[cold]
fn stand_silent(
    proto: &mut proto::Protocol,
    standstill: Duration,
    turn: &mut Turn<'_>,
) -> Result<(), Error> {
    proto.handle_timeout(now(), Duration::ZERO);
    if !proto.is_in_use() {
        return Ok(());
    } else if standstill >= LONGEST_STANDSTILL {
        let text = format!("its runtime has not been driven for {LONGEST_STANDSTILL:?}");
        let cause = Error::new(ErrorKind::Disconnected, text);
        // Nothing could make another connection for them either.
        proto.abort_all(&cause.clone().into());
        return Err(cause);
    }
    turn.mark_awaited();
    Ok(())
}

#[cold]
fn check_standstill(link: &Link, standstill: Duration) -> Result<(), Error> {
    match link.session().map(Session::state) {
        Some(SessionState::Suspended(cause)) if standstill >= LONGEST_STANDSTILL => {
            let why = "it cannot be resumed, since its runtime has not been driven for";
            let text = format!("{cause}; and {why} {LONGEST_STANDSTILL:?}");
            Err(Error::new(cause.kind(), text))
        }
        _ => Ok(()),
    }
}

#[inline(never)]
fn set_timer(timer: &mut Option<Box<Timer>>, at: Instant, cx: &mut Context<'_>) {
    let at = at.into();
    let will_do = |it: &Timer| it.sleep.deadline() <= at && it.waker.will_wake(cx.waker());
    if !timer.as_deref().is_some_and(will_do) {
        let (mut sleep, waker) = (Box::pin(sleep_until(at)), cx.waker().clone());
        // Nothing polls it again, so this has to register it whatever is left of the task's budget.
        if pin!(unconstrained(&mut sleep)).poll(cx).is_ready() {
            waker.wake_by_ref();
        }
        *timer = Some(Box::new(Timer { sleep, waker }));
    }
}

#[inline(never)]
fn run_commands(
    proto: &mut proto::Protocol,
    link: &mut Link,
    commands: &mut Vec<TransferCommand>,
) -> Result<(), Error> {
    proto.take_transfer_commands(commands);
    let mut commands = commands.drain(..);
    let outcome = commands.try_for_each(|command| {
        match command {
            TransferCommand::Prepare(id, source, tag) => link.prepare(id, source, tag)?,
            TransferCommand::Discard(id) => link.discard(id),
            TransferCommand::Withdraw(id, reason) => link.withdraw(id, reason),
            TransferCommand::WithdrawIfIdle(id) => link.withdraw_if_idle(id),
            TransferCommand::Accept(offer, target, how) => link.accept(offer, target, how)?,
            TransferCommand::AcceptExpected(offer) => link.accept_expected(offer)?,
            TransferCommand::Decline(id) => link.decline(id),
            TransferCommand::Expect(tag, target) => link.expect(tag, target),
            TransferCommand::Forget(tag) => link.forget(tag),
        }
        Ok(())
    });
    commands.for_each(|unused| proto.discard(unused));
    while let Some(event) = link.next_transfer_event() {
        proto.on_transfer_event(event);
    }
    outcome
}
