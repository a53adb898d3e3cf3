//! The reactor's task.

use std::{
    pin::{Pin, pin},
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, Waker},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep_until};

use super::{ASLEEP, RECEIVED, REGISTRY, Reactor, rescue::Probe, spin::Spinner};
use crate::{Wait, fabric::SharedCompletions, sync::lock, wake_flag::WakeFlag};

/// How long slots have to lie unused before they are given back.
const TRIM_PERIOD: Duration = Duration::from_secs(2);
/// The most polls of an empty queue in one turn: under a microsecond for other tasks to wait.
const LONGEST_BURST: u32 = 64;
/// Empty turns after which the tasks that a completion woke have had theirs.
const SETTLING_TURNS: u32 = 3;

pub(super) fn spawn(reactor: Arc<Reactor>, number: u64) {
    let runtime = reactor.runtime.clone();
    runtime.spawn(Task {
        has_one_thread: runtime.metrics().num_workers() == 1,
        completions: reactor.completions.clone().map(|source| {
            let spinner = Spinner::new(reactor.wait, source.spin_limit());
            (source.is_software(), source, spinner)
        }),
        reactor,
        number,
        flag: WakeFlag::new(),
        timer: None,
        trimmed: None,
        empty_turns: 0,
        awaits_reader: false,
        slept: false,
    });
}

struct Task {
    reactor: Arc<Reactor>,
    number: u64,
    /// With whether the device works on the host's CPUs. `None` once they have failed.
    completions: Option<(bool, Arc<dyn SharedCompletions>, Spinner)>,
    flag: WakeFlag,
    timer: Option<Pin<Box<Sleep>>>,
    trimmed: Option<Instant>,
    has_one_thread: bool,
    /// Since the last traffic or completion.
    empty_turns: u32,
    /// Frames came, and none has left since.
    awaits_reader: bool,
    slept: bool,
}

impl Future for Task {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        if let Some(waker) = this.flag.take(cx)
            && !this.attend(&waker)
        {
            return Poll::Ready(());
        }
        this.poll_completions(cx);
        Poll::Pending
    }
}

impl Task {
    /// Does the rare work. Returns false if this task is no longer wanted.
    #[cold]
    fn attend(&mut self, waker: &Waker) -> bool {
        let mut control = lock(&self.reactor.control);
        if control.task != Some(self.number) {
            return false;
        }
        control.waker.clone_from(waker);
        control.probe = Probe::Answered;
        let now = Instant::now();
        let next = control.ticker.advance(now);
        drop(control);
        if let Some(at) = next {
            let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(at)));
            if timer.deadline() != at {
                timer.as_mut().reset(at);
            }
            let cx = &mut Context::from_waker(waker);
            if timer.as_mut().poll(cx).is_ready() {
                waker.wake_by_ref();
            }
        }
        if now - *self.trimmed.get_or_insert(now) >= TRIM_PERIOD {
            self.trimmed = Some(now);
            self.reactor.slots.upgrade().inspect(|slots| slots.trim());
            self.reactor.completions.iter().for_each(|it| it.trim());
        }
        true
    }

    #[inline]
    fn poll_completions(&mut self, cx: &mut Context<'_>) {
        let Some((is_software, source, spinner)) = &mut self.completions else {
            return;
        };
        let (is_software, traffic) = (*is_software, &self.reactor.traffic);
        let latest = traffic.load(Relaxed);
        if latest != 0 {
            traffic.store(0, Relaxed);
            if latest != ASLEEP {
                spinner.on_traffic();
                (self.empty_turns, self.awaits_reader) = (0, latest == RECEIVED);
            }
        }
        let found = if spinner.should_spin(is_software || self.empty_turns >= SETTLING_TURNS) {
            self.slept = false;
            match is_software {
                // Such a device does its work on the CPUs that we would be hogging.
                true => source.poll(1).inspect(|found| {
                    if !found {
                        std::thread::yield_now();
                    }
                }),
                false => source.poll(burst(self.empty_turns)),
            }
        } else {
            if self.reactor.wait != Wait::Sleep {
                traffic.store(ASLEEP, Relaxed);
            }
            // Set first, since a link may look as soon as it has its completion.
            self.reactor.notified.store(self.slept, Relaxed);
            let Poll::Ready(outcome) = source.poll_ready(cx) else {
                self.reactor.notified.store(false, Relaxed);
                self.slept = true;
                return;
            };
            // The links need not wake a task that is coming back.
            let _ = traffic.compare_exchange(ASLEEP, 0, Relaxed, Relaxed);
            self.slept = false;
            outcome.map(|()| true)
        };
        match found {
            Ok(true) => self.empty_turns = 0,
            Ok(false) => self.empty_turns = self.empty_turns.saturating_add(1),
            // Each link hears of it from its own queue pair.
            Err(error) => return self.on_failure(&error),
        }
        self.come_back(cx, is_software);
    }

    /// Has the task polled again after the other tasks.
    ///
    /// Waking itself costs no system call, and the runtime still looks at its sockets and timers
    /// every so many polls. But with several workers it would wake another of them. And the future
    /// in `block_on` runs no more often than the sockets are looked at, so if frames came that no
    /// task has answered, they may be for that future. In those cases the task yields instead.
    #[inline]
    fn come_back(&mut self, cx: &mut Context<'_>, is_software: bool) {
        let unanswered = self.awaits_reader && self.empty_turns == SETTLING_TURNS;
        if self.has_one_thread && !is_software && !unanswered {
            cx.waker().wake_by_ref();
        } else {
            let _ = pin!(tokio::task::yield_now()).poll(cx);
        }
    }

    #[cold]
    fn on_failure(&mut self, error: &crate::Error) {
        tracing::debug!(%error, "a reactor's completion queues failed");
        self.completions = None;
        self.withdraw();
    }

    /// Has new connections make another reactor.
    fn withdraw(&self) {
        let mut registry = lock(&REGISTRY);
        if let Some(index) = registry.position(&self.reactor) {
            registry.reactors.remove(index);
        }
        drop(registry);
        self.reactor.stop();
    }
}

/// Tasks that a completion has woken come first, so bursts start short.
#[inline]
fn burst(empty_turns: u32) -> u32 {
    match empty_turns {
        0..SETTLING_TURNS => 1,
        _ => (8 * (empty_turns.min(LONGEST_BURST) - SETTLING_TURNS + 1)).min(LONGEST_BURST),
    }
}

impl Drop for Task {
    /// A task that is still wanted is dropped only when its runtime shuts down.
    fn drop(&mut self) {
        if lock(&self.reactor.control).task == Some(self.number) {
            self.withdraw();
        }
    }
}
