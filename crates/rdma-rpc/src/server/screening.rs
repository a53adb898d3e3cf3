//! Deciding which connection requests to accept.
//!
//! That runs the user's accept filter and clones the user's service, either of which may block. So it
//! has a task of its own, while the accept loop goes on reading the listeners, through which
//! established clients open their second queue pairs.

use std::{mem, sync::Arc};

use tokio::task::JoinSet;

use super::{Policy, listener::Incoming};
use crate::{RejectReason, erased::BoxService, registry::ConnectionRegistry, user_code};

/// Requests that wait behind one whose filter is slow. More are rejected as busy.
const MAX_WAITING: usize = 1024;

/// The service for a new connection, or none for a rail or one that resumes; or the reason to reject it.
pub(super) type Verdict = Result<Option<BoxService>, RejectReason>;

pub(super) struct Screening {
    waiting: Vec<Incoming>,
    /// `None` while the task has it.
    screen: Option<Screen>,
    task: JoinSet<(Screen, Vec<(Incoming, Verdict)>)>,
}

struct Screen {
    policy: Policy,
    service: BoxService,
    registry: Arc<ConnectionRegistry>,
}

/// A client that resumes has its place already, so those have a limit of their own.
#[derive(Clone, Copy)]
pub(super) struct Counts {
    pub(super) connections: usize,
    pub(super) resuming: usize,
}

impl Screening {
    pub(super) fn new(
        policy: Policy,
        service: BoxService,
        registry: Arc<ConnectionRegistry>,
    ) -> Self {
        Self {
            waiting: Vec::new(),
            screen: Some(Screen {
                policy,
                service,
                registry,
            }),
            task: JoinSet::new(),
        }
    }

    /// Gives it back if too many wait.
    pub(super) fn push(&mut self, incoming: Incoming) -> Option<Incoming> {
        if self.waiting.len() >= MAX_WAITING {
            return Some(incoming);
        }
        self.waiting.push(incoming);
        None
    }

    /// Starts on those that wait, unless it is still at earlier ones.
    pub(super) fn start(&mut self, mut counts: Counts) {
        if let Some(screen) = self.screen.take_if(|_| !self.waiting.is_empty()) {
            let batch = mem::take(&mut self.waiting).into_iter();
            self.task.spawn(async move {
                let judged = batch.map(|incoming| {
                    let verdict = screen.judge(&incoming, &mut counts);
                    (incoming, verdict)
                });
                let judged = judged.collect();
                (screen, judged)
            });
        }
    }

    /// `None` if nothing has been started. Cancelling it loses nothing.
    pub(super) async fn verdicts(&mut self) -> Option<Vec<(Incoming, Verdict)>> {
        let (screen, judged) = self.task.join_next().await?.ok()?;
        self.screen = Some(screen);
        Some(judged)
    }

    pub(super) async fn reject_all(mut self, reason: RejectReason) {
        self.waiting.drain(..).for_each(|it| it.reject(reason));
        for (incoming, verdict) in self.verdicts().await.unwrap_or_default() {
            incoming.reject(reason);
            user_code::discard(verdict);
        }
    }
}

impl Screen {
    fn judge(&self, incoming: &Incoming, counts: &mut Counts) -> Verdict {
        let filter = self.policy.filter.as_ref();
        let allows = || filter.is_none_or(|allow| allow(incoming.peer()));
        let count = match incoming.is_resuming() {
            true => &mut counts.resuming,
            false => &mut counts.connections,
        };
        if user_code::run("the accept filter", allows) != Ok(true) {
            return Err(RejectReason::NotAllowed);
        } else if matches!(incoming, Incoming::Rail(_)) {
            return Ok(None);
        } else if *count >= self.policy.max_connections
            && (incoming.is_resuming() || !self.registry.end_an_idle_session())
        {
            return Err(RejectReason::Busy);
        }
        let clone = || (!incoming.is_resuming()).then(|| self.service.duplicate());
        let service = user_code::run("a layer", clone).map_err(|_| RejectReason::Unspecified)?;
        *count += 1;
        Ok(service)
    }
}
