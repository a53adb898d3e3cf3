//! Ending a wait whose connection is on another runtime.
//!
//! The driver keeps every deadline, but only while its runtime is being driven. A current-thread
//! runtime is not driven outside `block_on`, and nothing tells a caller elsewhere so. Such a caller
//! therefore keeps a timer of its own. By now it may have no runtime, or one without timers, so the timer
//! belongs to one small runtime whose thread is started when it is first needed.

use std::{
    future::pending,
    pin::Pin,
    sync::LazyLock,
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use tokio::{
    runtime::{Builder, Handle},
    time::{Sleep, sleep_until},
};

use super::Connection;
use crate::{Status, proto::deadline_passed};

/// How often a wait with no deadline wakes the driver, to see whether it runs.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// With the interval, this makes the 15 s after which default keepalives give a silent peer up.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

static TIMERS: LazyLock<Option<Handle>> = LazyLock::new(|| {
    let started = Builder::new_current_thread()
        .enable_time()
        .build()
        .and_then(|runtime| {
            let handle = runtime.handle().clone();
            let thread = std::thread::Builder::new().name("rdma-rpc-timers".into());
            thread.spawn(move || runtime.block_on(pending::<()>()))?;
            Ok(handle)
        });
    let warn = |error: &_| tracing::warn!(%error, "calls from other runtimes get no timers");
    started.inspect_err(warn).ok()
});

#[derive(Default)]
pub(super) struct Watchdog(Option<Pin<Box<Sleep>>>);

impl Watchdog {
    /// Whether the driver might be left standing while this task runs.
    #[inline]
    pub(super) fn is_needed(connection: &Connection) -> bool {
        !Handle::try_current().is_ok_and(|current| current.id() == connection.runtime)
    }

    /// Ready with the reason when the wait has to end.
    #[cold]
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        connection: &Connection,
        deadline: Option<Instant>,
    ) -> Poll<Status> {
        let Some(timers) = &*TIMERS else {
            return Poll::Pending;
        };
        loop {
            let timer = self.0.get_or_insert_with(|| {
                let _entered = timers.enter();
                let at = deadline.unwrap_or_else(|| Instant::now() + PROBE_INTERVAL);
                Box::pin(sleep_until(at.into()))
            });
            ready!(timer.as_mut().poll(cx));
            self.0 = None;
            let now = Instant::now();
            if deadline.is_some_and(|at| at <= now) {
                return Poll::Ready(deadline_passed());
            }
            let (probed_at, driver) =
                connection.with(|state| (*state.probed_at.get_or_insert(now), state.driver.take()));
            driver.into_iter().for_each(Waker::wake);
            if now.saturating_duration_since(probed_at) >= PROBE_TIMEOUT {
                return Poll::Ready(Status::unavailable(format!(
                    "the connection is on another runtime, which has not been driven for {PROBE_TIMEOUT:?}"
                )));
            }
        }
    }
}
