//! The one task of a connection, which moves frames between its link and its calls.

use std::{
    collections::VecDeque,
    future::poll_fn,
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use rdma_transport::internal::{Link, defer, lock};
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    time::{Instant, Sleep, sleep_until},
};
use tracing::Instrument;

use super::{Session, receive::Arrival};
use crate::{Error, ErrorKind, stats::Entry, telemetry::ConnectionMeter};

/// Turns after which the driver lets other tasks run.
const TURNS: usize = 16;
/// How long to wait for the peer to hear our last frame.
pub(super) const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// What a server does with new calls. A client has none.
pub(crate) trait Dispatch: Send {
    /// Takes what it can from `arrivals`, and returns how many tasks it started.
    ///
    /// `aborts` changes whenever a call has failed, perhaps one that is waiting here.
    fn dispatch(
        &mut self,
        cx: &mut Context<'_>,
        arrivals: &mut VecDeque<Arrival>,
        draining: bool,
        aborts: u64,
    ) -> usize;
}

impl Dispatch for () {
    fn dispatch(
        &mut self,
        _: &mut Context<'_>,
        _: &mut VecDeque<Arrival>,
        _: bool,
        _: u64,
    ) -> usize {
        0
    }
}

pub(crate) fn is_single_threaded() -> bool {
    Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread
}

pub(crate) struct Driver<D> {
    link: Link,
    session: Arc<Session>,
    dispatch: D,
    arrivals: VecDeque<Arrival>,
    wakers: Vec<Waker>,
    /// Set no later than the earliest deadline.
    timer: Option<Pin<Box<Sleep>>>,
    timer_is_set: bool,
    single_threaded: bool,
    meter: ConnectionMeter,
    _entry: Entry,
}

/// What the state had to say in one turn.
struct Report {
    next_deadline: Option<Instant>,
    draining: bool,
    aborts: u64,
    /// Calls came whose handlers run on this thread. The driver will look for their replies
    /// without being woken.
    comes_back: bool,
}

impl<D: Dispatch> Driver<D> {
    pub(crate) fn new(link: Link, session: Arc<Session>, dispatch: D, entry: Entry) -> Self {
        Self {
            link,
            session,
            dispatch,
            arrivals: VecDeque::new(),
            wakers: Vec::new(),
            timer: None,
            timer_is_set: false,
            single_threaded: is_single_threaded(),
            meter: ConnectionMeter::default(),
            _entry: entry,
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
            let report = match self.exchange(cx) {
                Ok(report) => report,
                Err(cause) => return Poll::Ready(cause),
            };
            let mut woken = self.wakers.len();
            self.wakers.drain(..).for_each(Waker::wake);
            if !self.arrivals.is_empty() {
                woken +=
                    self.dispatch
                        .dispatch(cx, &mut self.arrivals, report.draining, report.aborts);
            }
            self.link.flush();
            self.meter.update(self.link.counters(), false);
            if let Some(deadline) = report.next_deadline {
                self.set_timer(cx, deadline);
            }
            // The tasks just woken will soon have frames to send. Coming back after them lets
            // those share a SEND, and keeps the cost of going to sleep off their path.
            match woken {
                0 if report.comes_back => has_replies = true,
                0 => ready!(self.link.poll_wait(cx)),
                1 if !self.single_threaded => {
                    defer(cx);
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
    fn exchange(&mut self, cx: &mut Context<'_>) -> Result<Report, Error> {
        let expired = self.timer_is_set
            && self
                .timer
                .as_mut()
                .is_some_and(|timer| timer.as_mut().poll(cx).is_ready());
        let state = &mut *lock(&self.session.state);
        for _ in 0..self.link.take_landed() {
            state.on_landed();
        }
        let waiting = self.arrivals.len();
        state.read(&mut self.link, &mut self.arrivals)?;
        if expired {
            self.timer_is_set = false;
            state.expire(Instant::now());
        }
        let lane_is_idle = self.link.lane().is_none_or(|lane| {
            state.advance_intakes(lane, cx);
            lane.is_idle()
        });
        state.write(&mut self.link, cx);
        if let Some(cause) = state.ending.take() {
            return Err(cause);
        } else if lane_is_idle && state.has_drained() {
            return Err(Error::new(
                ErrorKind::Closed,
                "the channel has no more use for it",
            ));
        }
        mem::swap(&mut self.wakers, &mut state.wakers);
        state.needs_driver = false;
        let comes_back = self.single_threaded && self.arrivals.len() > waiting;
        match comes_back {
            true => state.driver = None,
            false => _ = state.driver.get_or_insert_with(|| cx.waker().clone()),
        }
        Ok(Report {
            next_deadline: state.timers.first().map(|(at, _)| *at),
            draining: state.draining,
            aborts: state.aborts,
            comes_back,
        })
    }

    fn set_timer(&mut self, cx: &mut Context<'_>, deadline: Instant) {
        let timer = self
            .timer
            .get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        if !self.timer_is_set || deadline < timer.deadline() {
            timer.as_mut().reset(deadline);
            self.timer_is_set = true;
            if timer.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
    }
}

impl<D> Driver<D> {
    fn fail_calls(&mut self, cause: &Error) {
        let wakers = self.session.with(|state| {
            state.close(cause);
            state.driver = None;
            for arrival in self.arrivals.drain(..) {
                state.release(arrival.key);
            }
            mem::take(&mut state.wakers)
        });
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl<D> Drop for Driver<D> {
    fn drop(&mut self) {
        self.fail_calls(&Error::new(
            ErrorKind::Disconnected,
            "the connection's task was stopped",
        ));
        self.meter.update(self.link.counters(), true);
    }
}
