//! Which runtime a channel's tasks and its calls' timers are on.
//!
//! A channel outlives any runtime. When the one that it runs on ends, its connections end, and the
//! next call starts it again.

use std::sync::{Arc, Mutex};

use futures::future::{AbortHandle, Abortable};
use tokio::{
    runtime::Handle,
    time::{Instant, sleep_until},
};

use super::{
    picker::Picker,
    supervisor::{self, Plan},
};
use crate::{Error, ErrorKind, clock::Clock, sync::lock, user_code};

pub(super) struct Runner {
    /// The one that the builder was given.
    chosen: Option<Handle>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` once the channel is closed.
    plan: Option<Arc<Plan>>,
    /// The supervisor's, which may have ended.
    running: Option<(Handle, AbortHandle)>,
    /// Kept from call to call, once one has come from outside tokio.
    clock: Option<Arc<Clock>>,
}

impl Runner {
    pub(super) fn new(plan: Option<Plan>, chosen: Option<Handle>) -> Self {
        let state = Mutex::new(State {
            plan: plan.map(Arc::new),
            ..State::default()
        });
        Self { chosen, state }
    }

    /// Starts connecting, unless that is under way or the channel is closed.
    pub(super) fn start(&self, picker: &Arc<Picker>) -> Result<(), Error> {
        if picker.is_supervised() {
            return Ok(());
        }
        for runtime in self
            .chosen
            .clone()
            .into_iter()
            .chain(Handle::try_current().ok())
        {
            let (task, registration) = AbortHandle::new_pair();
            let mut state = lock(&self.state);
            let Some(plan) = state.plan.clone() else {
                return Ok(());
            };
            let Some(supervision) = picker.supervise() else {
                return Ok(());
            };
            state.running = Some((runtime.clone(), task));
            // A runtime that is shutting down drops it at once, and it holds the user's resolver.
            drop(state);
            let supervisor = supervisor::run(plan, supervision);
            if !runtime
                .spawn(Abortable::new(supervisor, registration))
                .is_finished()
            {
                return Ok(());
            }
        }
        let text = "the channel has no tokio runtime to connect on: call it from one that is running, \
                    or give its builder a `runtime`";
        picker
            .closure()
            .map_or(Err(Error::new(ErrorKind::Io, text)), |_| Ok(()))
    }

    pub(super) fn stop(&self) {
        let State { plan, running, .. } = std::mem::take(&mut *lock(&self.state));
        user_code::discard(plan);
        running.inspect(|(_, task)| task.abort());
    }

    /// The caller's, or else the channel's.
    pub(super) fn runtime(&self) -> Option<Handle> {
        let own = || Some(lock(&self.state).running.as_ref()?.0.clone());
        Handle::try_current().ok().or_else(own)
    }

    pub(super) async fn sleep_until(&self, at: Instant) {
        if Handle::try_current().is_ok() {
            return sleep_until(at).await;
        }
        let clock = {
            let mut state = lock(&self.state);
            state.clock = Clock::shared();
            state.clock.clone()
        };
        if let Some(clock) = clock {
            clock.sleep_until(at).await;
        }
    }
}
