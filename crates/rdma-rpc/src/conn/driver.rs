//! The one task of a connection, which moves frames between its link and its state machine.

use std::{
    collections::VecDeque,
    future::poll_fn,
    mem,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use rdma_transport::{
    link::{BulkEvent, Link},
    session::Session,
};
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    time::{Sleep, sleep_until},
};
use tracing::Instrument;

use super::{Connection, chores::Chores, shared::now};
use crate::{
    Error, ErrorKind,
    proto::{self, BulkCommand, Destination, FrameSink, IncomingCall, Side},
    stats::Registration,
    telemetry::ConnectionMeter,
};

/// Turns after which the driver lets other tasks run.
const TURNS: usize = 16;
/// How long to wait for the peer to hear our last frame.
pub(super) const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// What a server does with new calls. A client has none.
pub(crate) trait Dispatch: Send {
    /// Takes what it can from `calls`, and returns how many tasks it started.
    ///
    /// `failures` changes whenever a call has failed, perhaps one that is waiting here.
    fn dispatch(
        &mut self,
        cx: &mut Context<'_>,
        calls: &mut VecDeque<IncomingCall>,
        draining: bool,
        failures: u64,
    ) -> usize;
}

impl Dispatch for () {
    fn dispatch(
        &mut self,
        _: &mut Context<'_>,
        _: &mut VecDeque<IncomingCall>,
        _: bool,
        _: u64,
    ) -> usize {
        0
    }
}

impl FrameSink for Link {
    #[inline]
    fn max_frame_size(&self) -> usize {
        Link::max_frame_size(self)
    }

    #[inline(always)]
    fn reserve_frame(&mut self, min: usize) -> Option<&mut [u8]> {
        self.reserve_frame_as_is(min)
    }

    #[inline]
    fn commit_frame(&mut self, len: usize) {
        self.commit_frame_as_is(len);
    }
}

pub(crate) fn is_single_threaded() -> bool {
    Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread
}

pub(crate) struct Driver {
    link: Link,
    connection: Arc<Connection>,
    dispatch: Box<dyn Dispatch>,
    new_calls: VecDeque<IncomingCall>,
    chores: Chores,
    commands: Vec<BulkCommand>,
    /// Set no later than the state machine's next timeout.
    timer: Option<Pin<Box<Sleep>>>,
    timer_is_set: bool,
    single_threaded: bool,
    meter: ConnectionMeter,
    _registration: Registration,
}

/// What the state machine had to say in one turn.
struct Turn {
    next_timeout: Option<Instant>,
    draining: bool,
    failures: u64,
    /// Calls came whose handlers run on this thread. The driver will look for their replies
    /// without being woken.
    comes_back: bool,
}

impl Driver {
    pub(crate) fn new(
        link: Link,
        connection: Arc<Connection>,
        dispatch: Box<dyn Dispatch>,
        registration: Registration,
    ) -> Self {
        Self {
            link,
            connection,
            dispatch,
            new_calls: VecDeque::new(),
            chores: Chores::default(),
            commands: Vec::new(),
            timer: None,
            timer_is_set: false,
            single_threaded: is_single_threaded(),
            meter: ConnectionMeter::default(),
            _registration: registration,
        }
    }

    pub(crate) async fn run(mut self) {
        let span = self.link.span().clone();
        let run = async {
            let cause = poll_fn(|cx| self.poll(cx)).await;
            match cause.kind() {
                ErrorKind::Closed => tracing::debug!(%cause, "the connection ended"),
                _ => tracing::info!(%cause, "the connection ended"),
            }
            self.fail_calls(&cause);
            let reason = match cause.kind() {
                ErrorKind::Closed => String::new(),
                _ => cause.to_string(),
            };
            let _ = self.link.close(&reason, CLOSE_TIMEOUT).await;
        };
        run.instrument(span).await;
    }

    /// Ready with the cause when the connection has to end.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let mut has_replies = false;
        for _ in 0..TURNS {
            if !mem::take(&mut has_replies) {
                self.link.receive(cx);
            }
            let turn = match self.exchange(cx) {
                Ok(turn) => turn,
                Err(cause) => return Poll::Ready(cause),
            };
            let mut woken = self.chores.run(&self.connection);
            let has_commands = !self.commands.is_empty();
            if has_commands && let Err(cause) = self.run_commands() {
                return Poll::Ready(cause);
            }
            if !self.new_calls.is_empty() {
                let calls = &mut self.new_calls;
                woken += self
                    .dispatch
                    .dispatch(cx, calls, turn.draining, turn.failures);
            }
            if turn.comes_back && woken == 0 && !has_commands {
                // The replies are ready, and what is due to leave can go with them.
                has_replies = true;
                continue;
            }
            self.link.flush();
            self.meter.update(self.link.counters(), false);
            if let Some(at) = turn.next_timeout {
                self.set_timer(cx, at.into());
            }
            // The tasks just woken will soon have frames to send. Coming back after them lets
            // those share a SEND, and keeps the cost of going to sleep off their path.
            match woken {
                0 if has_commands => {}
                0 => ready!(self.link.poll_wait(cx)),
                1 if !self.single_threaded => {
                    // Unlike a wake-up, this does not have another worker come for the task.
                    let _ = pin!(tokio::task::yield_now()).poll(cx);
                    return Poll::Pending;
                }
                _ => break,
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// All the work of one turn that needs the lock.
    #[inline]
    fn exchange(&mut self, cx: &mut Context<'_>) -> Result<Turn, Error> {
        let timed_out = self.timer_is_set
            && self
                .timer
                .as_mut()
                .is_some_and(|timer| timer.as_mut().poll(cx).is_ready());
        let (link, waiting) = (&mut self.link, self.new_calls.len());
        let mut state = self.connection.lock();
        while let Some(event) = link.next_bulk_event() {
            on_bulk_event(&mut state.proto, event);
        }
        while let Some(frame) = link.next_frame()? {
            state.proto.handle_frame(frame, now, &mut self.new_calls)?;
        }
        state.proto.check_backlog()?;
        if timed_out {
            self.timer_is_set = false;
            let downtime = link.session().map_or(Duration::ZERO, Session::downtime);
            state.proto.handle_timeout(now(), downtime);
        }
        // A call that has not been written can still go to the next connection.
        let holds_back = self.connection.side() == Side::Client
            && state.proto.has_unsent_records()
            && link.poll_confirmed(cx).is_pending();
        while !holds_back && let Some(reserved) = state.proto.transmit(link, now) {
            drop(state);
            let filled = reserved.fill(link);
            state = self.connection.lock();
            state.proto.commit(filled, link);
        }

        let state = &mut *state;
        if state.ending.is_some() || state.proto.has_drained() && link.is_bulk_idle() {
            let drained = || Error::new(ErrorKind::Closed, "the channel has no more use for it");
            return Err(state.ending.take().unwrap_or_else(drained));
        }
        self.chores.collect(state);
        state.proto.take_bulk_commands(&mut self.commands);
        state.proto.take_wants_driver();
        state.probed_at = None;
        self.connection.publish_load(state);
        let comes_back = self.single_threaded && self.new_calls.len() > waiting;
        match comes_back {
            true => state.driver = None,
            false => _ = state.driver.get_or_insert_with(|| cx.waker().clone()),
        }
        Ok(Turn {
            next_timeout: state.proto.next_timeout(),
            draining: state.proto.is_draining(),
            failures: state.proto.failures(),
            comes_back,
        })
    }

    /// The link drops users' buffers in these, so they wait until the lock is free.
    #[inline(never)]
    fn run_commands(&mut self) -> Result<(), Error> {
        let link = &mut self.link;
        for command in self.commands.drain(..) {
            match command {
                BulkCommand::PrepareSend(id, parts) => link.prepare_send(id, parts.into_vec())?,
                BulkCommand::SendPiece(id, len) => link.send_piece(id, len)?,
                BulkCommand::CancelSend(id) => link.cancel_send(id),
                BulkCommand::ReceiveInto(id, sizes, Destination::Buffers(buffers, ..)) => {
                    link.receive_into(id, sizes, buffers)?
                }
                BulkCommand::ReceiveInto(id, sizes, Destination::Writer(writer)) => {
                    link.receive_with(id, sizes, writer)?
                }
                BulkCommand::CancelReceive(id) => link.cancel_receive(id),
            }
        }
        Ok(())
    }

    fn fail_calls(&mut self, cause: &Error) {
        self.connection.with(|state| {
            state.driver = None;
            state.proto.close(cause);
            for call in self.new_calls.drain(..) {
                state.proto.release(call.key);
            }
        });
    }

    fn set_timer(&mut self, cx: &mut Context<'_>, at: tokio::time::Instant) {
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(at)));
        if !self.timer_is_set || at < timer.deadline() {
            timer.as_mut().reset(at);
            self.timer_is_set = true;
            if timer.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
    }
}

#[inline(never)]
fn on_bulk_event(proto: &mut proto::Connection, event: BulkEvent) {
    match event {
        BulkEvent::SendPrepared {
            id, sizes, copied, ..
        } => proto.on_send_prepared(id, &sizes, copied),
        BulkEvent::Posted { id, len, .. } => proto.on_posted(id, len),
        BulkEvent::Received { id, buffer, .. } => proto.on_received(id, buffer),
        BulkEvent::NotInPlace {
            id,
            buffers,
            writer,
            reason,
            ..
        } => {
            let into = writer.map_or_else(|| Destination::new(buffers), Destination::Writer);
            proto.on_not_in_place(id, into, reason);
        }
        BulkEvent::ReceiveCancelled { id, .. } => proto.on_receive_cancelled(id),
        BulkEvent::EndedInFrames { .. } => proto.on_ended_in_frames(),
        _ => {}
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.fail_calls(&Error::new(
            ErrorKind::Disconnected,
            "the connection's task was stopped",
        ));
        self.meter.update(self.link.counters(), true);
    }
}
