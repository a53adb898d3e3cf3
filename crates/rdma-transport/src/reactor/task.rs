//! The reactor's task: the usual holder of its role, and the only one that runs jobs.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::{Pin, pin},
    sync::{
        Arc, MutexGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep_until};

use super::{
    ASLEEP, RECEIVED, Reactor,
    duties::{Duties, Found},
    handle,
    member::{driver_panicked, runtime_ended},
    role::Duties as _,
    spin::Spinner,
    turn::{Backlog, Job, Serving},
};
use crate::{Wait, foreign, wake_flag::WakeFlag};

/// How long slots have to lie unused before they are given back.
const TRIM_PERIOD: Duration = Duration::from_secs(2);
/// The [work](Backlog::work) after which the runtime's other tasks get to run.
const WORK_LIMIT: usize = 64;
/// Polls of an empty queue between two looks at the notices.
const ATTEMPTS: u32 = 8;
/// Empty polls of the task after which the tasks that it woke have run.
const SETTLING: u32 = 3;

/// A task with a higher `number` relieves the present one, as soon as it first runs.
pub(super) fn spawn(reactor: Arc<Reactor>, number: u64) {
    let state = State {
        number,
        spinner: None,
        is_software: false,
        flag: WakeFlag::new(),
        timer: None,
        trimmed: None,
        starting: Backlog::default(),
        empty_polls: 0,
        awaits_reader: false,
        is_new: true,
        is_asleep: false,
        is_done: false,
    };
    reactor.runtime.clone().spawn(Task { reactor, state });
}

struct Task {
    reactor: Arc<Reactor>,
    state: State,
}

struct State {
    number: u64,
    /// `None` on a fabric with no completion queues to poll.
    spinner: Option<Spinner>,
    /// Whether the device works on the host's CPUs.
    is_software: bool,
    flag: WakeFlag,
    timer: Option<Pin<Box<Sleep>>>,
    trimmed: Option<Instant>,
    /// Empty between polls. It keeps the vectors' memory.
    starting: Backlog,
    /// Since the last work or traffic.
    empty_polls: u32,
    /// Frames came, and none has left since.
    awaits_reader: bool,
    is_new: bool,
    is_asleep: bool,
    is_done: bool,
}

type Held<'a> = MutexGuard<'a, Duties>;

impl Future for Task {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self { reactor, state } = self.get_mut();
        if state.poll(reactor, cx).is_some() {
            return Poll::Pending;
        }
        state.is_done = true;
        Poll::Ready(())
    }
}

impl State {
    /// `None` if this task is no longer wanted.
    fn poll(&mut self, reactor: &Reactor, cx: &mut Context<'_>) -> Option<()> {
        let mut duties = reactor.role.take();
        if self.is_new {
            self.take_over(reactor, &mut duties);
        }
        if reactor.task.load(Relaxed) != self.number {
            return None;
        }
        count(&reactor.polls);
        if self.is_asleep {
            reactor.role.on_woken(&duties);
            let _ = reactor
                .traffic
                .compare_exchange(ASLEEP, 0, Relaxed, Relaxed);
        }
        if mem::take(&mut duties.has_earlier_tick) {
            self.flag.raise();
        }
        if let Some(waker) = self.flag.take(cx) {
            self.keep_time(reactor, &duties, &waker);
        }
        let has_spawned;
        (duties, has_spawned) = self.work(reactor, duties)?;
        if duties.is_stopped {
            stop(reactor, duties);
            return None;
        }
        let starts_tasks = duties.has_tasks_to_start() && duties.backlog.jobs.is_empty();
        if starts_tasks {
            mem::swap(&mut duties.backlog.wakers, &mut self.starting.wakers);
            mem::swap(&mut duties.backlog.spawns, &mut self.starting.spawns);
        }
        // Those tasks will soon have frames to send. Coming back after them lets those share a
        // SEND, and keeps the cost of going to sleep off their path.
        let stays_up = self.should_spin(reactor) || starts_tasks || has_spawned;
        self.is_asleep = !stays_up && !duties.are_left() && sleep(reactor, &mut duties, cx);
        let is_overdue = !starts_tasks && duties.backlog.work >= WORK_LIMIT;
        drop(duties);
        if starts_tasks {
            self.starting.start_tasks(reactor);
        }
        if !self.is_asleep {
            self.come_back(reactor, is_overdue, cx);
        }
        Some(())
    }

    #[cold]
    fn take_over(&mut self, reactor: &Reactor, duties: &mut Duties) {
        self.is_new = false;
        if reactor.task.fetch_max(self.number, Relaxed) > self.number {
            return;
        }
        // The last task may be asleep, or stuck with a link half served.
        reactor.role.wake();
        duties.line.extend(duties.serving.take());
        if let Some(completions) = &duties.source.completions {
            self.spinner = Some(Spinner::new(reactor.wait, completions.spin_limit()));
            self.is_software = completions.is_software();
        }
    }

    /// Goes round until there are tasks to start, nothing more to find, or enough has been done.
    /// Also returns whether a job has spawned a task.
    fn work<'a>(&mut self, reactor: &'a Reactor, mut duties: Held<'a>) -> Option<(Held<'a>, bool)> {
        let mut has_spawned = false;
        let (mut rounds, attempts) = self.burst(reactor);
        duties.backlog.work = 0;
        loop {
            while let Some(job) = duties.backlog.jobs.pop_front() {
                if let Job::Serve(member) = &job {
                    duties.serving = Some(member.signal.place);
                }
                drop(duties);
                if !reactor.has_one_worker && foreign::take_wake() {
                    // This takes the woken task's place, and that goes where other workers find it.
                    reactor.runtime.spawn(async {});
                }
                let (work, spawned) = run(job, reactor, self.number);
                duties = reactor.role.take();
                if reactor.task.load(Relaxed) != self.number {
                    return None;
                }
                (duties.serving, has_spawned) = (None, has_spawned || spawned);
                duties.backlog.work += work;
            }
            if has_spawned || duties.has_tasks_to_start() || duties.backlog.work >= WORK_LIMIT {
                break;
            }
            // Set first, since a link may look as soon as it has its completion.
            if self.is_asleep {
                reactor.notified.store(true, Relaxed);
            }
            let found = duties.round(reactor, attempts);
            if mem::take(&mut self.is_asleep) && matches!(found, Found::Nothing | Found::Line) {
                reactor.notified.store(false, Relaxed);
            }
            match found {
                Found::Nothing if rounds == 1 => break,
                Found::Nothing => rounds -= 1,
                Found::Routed => {}
                Found::Line | Found::Mailed => duties.backlog.work += 1,
            }
            // A link that is not attached has a task of its own, which may now have been woken.
            if found == Found::Mailed && reactor.handles.load(Relaxed) > duties.member_count {
                break;
            }
        }
        if duties.backlog.work > 0 {
            count(&reactor.busy_polls);
            self.empty_polls = 0;
        } else {
            self.empty_polls = self.empty_polls.saturating_add(1);
        }
        Some((duties, has_spawned))
    }

    /// How many empty rounds this poll may make, and how often each polls the card.
    ///
    /// On one thread the tasks that were woken come first, so bursts start short, and stay under a
    /// microsecond. On several, the task comes back only when its worker has nothing else to do, and
    /// each time costs an `epoll_wait`, so they are longer.
    fn burst(&self, reactor: &Reactor) -> (u32, u32) {
        let is_spinning = self.spinner.as_ref().is_some_and(Spinner::is_spinning);
        match self.empty_polls {
            _ if !is_spinning || self.is_software => (1, 1),
            polls if !reactor.has_one_worker => (4 << polls.min(4), ATTEMPTS),
            0..SETTLING => (1, 1),
            polls => ((polls - SETTLING + 1).min(8), ATTEMPTS),
        }
    }

    fn should_spin(&mut self, reactor: &Reactor) -> bool {
        let Some(spinner) = &mut self.spinner else {
            return false;
        };
        let latest = reactor.traffic.load(Relaxed);
        if latest != 0 {
            reactor.traffic.store(0, Relaxed);
            if latest != ASLEEP {
                spinner.on_traffic();
                (self.empty_polls, self.awaits_reader) = (0, latest == RECEIVED);
            }
        }
        let is_timed = match reactor.has_one_worker && !self.is_software {
            true => self.empty_polls >= SETTLING,
            false => self.empty_polls > 0,
        };
        spinner.should_spin(is_timed)
    }

    /// Has the task polled again after the other tasks.
    ///
    /// Waking itself costs no system call, and the runtime still looks at its sockets and timers
    /// every so many polls. But with several workers it would wake another of them. And the future
    /// in `block_on` runs no more often than the sockets are looked at, so if frames came that no
    /// task has answered, they may be for that future. In those cases the task yields instead, as it
    /// does after a long poll.
    fn come_back(&self, reactor: &Reactor, is_overdue: bool, cx: &mut Context<'_>) {
        if self.is_software && self.empty_polls > 0 {
            // Such a device does its work on the CPUs that we would be hogging.
            std::thread::yield_now();
        }
        let unanswered = self.awaits_reader && self.empty_polls == SETTLING - 1;
        if reactor.has_one_worker && !self.is_software && !unanswered && !is_overdue {
            cx.waker().wake_by_ref();
        } else {
            let _ = pin!(tokio::task::yield_now()).poll(cx);
        }
    }

    #[cold]
    fn keep_time(&mut self, reactor: &Reactor, duties: &Duties, waker: &Waker) {
        let now = Instant::now();
        if let Some(at) = reactor.advance_ticks(now) {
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
            duties.source.slots.upgrade().inspect(|slots| slots.trim());
            duties.source.completions.iter().for_each(|it| it.trim());
            handle::ensure_standby();
        }
    }
}

/// Only the holder of the role writes these, so it needs no locked instruction.
fn count(counter: &AtomicU64) {
    counter.store(counter.load(Relaxed) + 1, Relaxed);
}

/// Returns how much work it was, and whether it spawned a task.
fn run(job: Job, reactor: &Reactor, task: u64) -> (usize, bool) {
    let member = match job {
        Job::Serve(member) => member,
        Job::Run(job) => {
            run_contained(|| job.run());
            return (1, false);
        }
    };
    let mut serving = Serving {
        reactor,
        member: &member,
        task,
        work: 0,
        has_spawned: false,
    };
    let serve = || member.driver.serve(&mut serving);
    if catch_unwind(AssertUnwindSafe(serve)).is_err() {
        member.driver.stop(driver_panicked());
    }
    (serving.work, serving.has_spawned)
}

pub(super) fn run_contained(job: impl FnOnce()) {
    if catch_unwind(AssertUnwindSafe(job)).is_err() {
        tracing::error!("a destructor or another job of a connection panicked");
    }
}

/// Returns false if there is something to do first.
fn sleep(reactor: &Reactor, duties: &mut Duties, cx: &mut Context<'_>) -> bool {
    if let Some(completions) = &duties.source.completions {
        if let Poll::Ready(outcome) = completions.poll_ready(cx) {
            outcome.unwrap_or_else(|error| duties.on_failure(reactor, &error));
            return false;
        } else if reactor.wait != Wait::Sleep {
            reactor.traffic.store(ASLEEP, Relaxed);
        }
    }
    reactor.role.sleep(duties, cx.waker())
}

#[cold]
fn stop(reactor: &Reactor, mut duties: Held<'_>) {
    let (members, mut backlog) = duties.stop(reactor);
    drop(duties);
    handle::withdraw(reactor);
    for member in members {
        run_contained(move || member.driver.stop(runtime_ended()));
    }
    for job in backlog.jobs.drain(..) {
        if let Job::Run(job) = job {
            run_contained(|| job.run());
        }
    }
    backlog.start_tasks(reactor);
}

impl Backlog {
    fn start_tasks(&mut self, reactor: &Reactor) {
        self.wakers.drain(..).for_each(Waker::wake);
        if !self.spawns.is_empty() {
            self.spawns
                .drain(..)
                .for_each(|task| drop(reactor.runtime.spawn(task)));
        }
    }
}

impl Drop for Task {
    /// A task that has not finished is dropped only when its runtime shuts down.
    fn drop(&mut self) {
        if !self.state.is_done {
            stop(&self.reactor, self.reactor.role.take());
        }
    }
}
