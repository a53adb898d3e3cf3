//! Keeping connections alive while a task blocks one of its runtime's workers.
//!
//! On a quiet runtime, the worker that reads sockets and timers also runs the task that they wake.
//! If that blocks, no other worker takes over until something wakes one (tokio's issue 4730). The
//! reactor's task may also be held by the blocked worker, where no other can steal it.
//!
//! So a thread wakes each reactor now and then, which wakes a worker. A reactor whose task has not
//! run by the next time gets a new task. A runtime with one thread cannot be helped.

use std::time::Duration;

use super::{REGISTRY, task};
use crate::sync::lock;

/// About the longest that a blocked worker holds up other connections.
const PERIOD: Duration = Duration::from_millis(100);

pub(super) enum Probe {
    Answered,
    Sent,
    /// The new task has yet to run too, so every worker is busy and a third would not help.
    Replaced,
}

/// Starts the thread, which ends when no reactor needs it. Returns whether it could.
pub(super) fn start() -> bool {
    let thread = std::thread::Builder::new().name("rdma-rescue".into());
    let started = thread.spawn(run);
    let warn = |error: &_| tracing::warn!(%error, "a task that blocks can now stall connections");
    started.inspect_err(warn).is_ok()
}

fn run() {
    loop {
        std::thread::sleep(PERIOD);
        let mut registry = lock(&REGISTRY);
        let reactors = registry.reactors.iter().map(|(reactor, _)| reactor);
        let reactors = reactors.filter(|reactor| reactor.runtime.metrics().num_workers() > 1);
        let reactors: Vec<_> = reactors.cloned().collect();
        if reactors.is_empty() {
            registry.has_rescuer = false;
            return;
        }
        drop(registry);
        for reactor in reactors {
            let mut control = lock(&reactor.control);
            control.waker.wake_by_ref();
            match (&control.probe, control.task) {
                (Probe::Answered, _) => control.probe = Probe::Sent,
                (Probe::Sent, Some(number)) => {
                    (control.probe, control.task) = (Probe::Replaced, Some(number + 1));
                    drop(control);
                    task::spawn(reactor, number + 1);
                }
                (Probe::Sent | Probe::Replaced, _) => {}
            }
        }
    }
}
