//! The task that finds a path for a suspended session, and brings it back from the fallback.
//!
//! The main address and the fallback are tried side by side, each with its own backoff, so that an
//! attempt which hangs on one does not hold up the other. The task lasts as long as the session,
//! which may outlive its subchannel to finish its calls.

use std::{
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use rdma_transport::session::{Session, SessionState, next_network_change};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{
    Dns,
    backoff::Backoff,
    picker::{Picker, Tier},
    probation::Probation,
    resolve::{AnyResolver, no_endpoints, resolve_fully},
    subchannel::HEALTHY_AGE,
    supervisor::{Plan, note_fallback},
};
use crate::{Address, Error, ErrorKind, sync::lock};

/// How long an address has to itself before the next, or the fallback, is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

pub(super) struct Resumer {
    plan: Arc<Plan>,
    picker: Arc<Picker>,
    session: Session,
    /// The tier that the session began on.
    home: Tier,
    /// Where the main tier's addresses come from.
    main: (Arc<dyn AnyResolver>, Address),
    progress: Mutex<Progress>,
    changes: Notify,
}

struct Progress {
    /// How many times the session has been resumed, and the tier of its latest link.
    links: u64,
    tier: Tier,
    /// The addresses that have carried the session, and so are known to be its server's.
    used: Vec<(Tier, Address)>,
    /// Whether each tier has failed since the session last had a link.
    has_failed: [bool; 2],
    /// When the latest link came, and how long after that the next may. Links that keep breaking
    /// as soon as they are made would otherwise be made in a tight loop.
    linked_at: Instant,
    pause: Duration,
    pauses: Backoff,
}

impl Resumer {
    pub(super) fn new(
        plan: Arc<Plan>,
        picker: Arc<Picker>,
        session: Session,
        home: Tier,
        main: (Arc<dyn AnyResolver>, Address),
    ) -> Self {
        let progress = Mutex::new(Progress {
            links: 0,
            tier: home,
            used: vec![(home, session.peer().address().clone())],
            has_failed: [false; 2],
            linked_at: Instant::now(),
            pause: Duration::ZERO,
            pauses: plan.backoff,
        });
        let changes = Notify::new();
        Self {
            plan,
            picker,
            session,
            home,
            main,
            progress,
            changes,
        }
    }

    pub(super) async fn run(self) {
        tokio::select! {
            biased;
            () = self.until(|state, _| matches!(state, SessionState::Ended)) => {}
            () = self.use_main() => {}
            () = self.use_fallback() => {}
        }
    }

    async fn until(&self, holds: impl Fn(&SessionState, &Progress) -> bool) {
        loop {
            let (session, own) = (self.session.next_change(), self.changes.notified());
            if holds(&self.session.state(), &lock(&self.progress)) {
                return;
            }
            tokio::select! { biased; () = session => {}, () = own => {} }
        }
    }

    fn update(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut lock(&self.progress));
        self.changes.notify_waiters();
    }

    async fn use_main(&self) {
        let (mut backoff, mut probation) = (self.plan.backoff, Probation::default());
        let mut connected_at = (self.home == Tier::Main).then(Instant::now);
        loop {
            if let Some(since) = connected_at.take() {
                self.until(|state, _| is_suspended(state)).await;
                backoff.reset();
                if let SessionState::Suspended(cause) = self.session.state() {
                    self.stay_away(&mut probation, &cause, Some(since.elapsed()))
                        .await;
                }
            }
            if self.home == Tier::Fallback {
                // The channel is trying the main address anyway.
                tokio::select! {
                    biased;
                    () = self.until(|state, _| is_suspended(state)) => {}
                    _ = self.picker.main_tier(|up, _| up) => {}
                }
            }
            let network_change = next_network_change();
            let Err(error) = self.try_tier(Tier::Main).await else {
                connected_at = Some(Instant::now());
                continue;
            };
            self.stay_away(&mut probation, &error, None).await;
            let was_active = !is_suspended(&self.session.state());
            tokio::select! {
                biased;
                () = network_change => backoff.reset(),
                () = self.until(|state, _| was_active && is_suspended(state)) => backoff.reset(),
                () = sleep(backoff.next_delay()) => {}
            }
        }
    }

    /// Waits out the main tier's penalty, unless the fallback fails too.
    async fn stay_away(&self, probation: &mut Probation, cause: &Error, age: Option<Duration>) {
        if self.plan.fallback.is_some()
            && let penalty = probation.penalty(cause, age)
            && !penalty.is_zero()
        {
            self.update(|progress| progress.has_failed[Tier::Main as usize] = true);
            let is_needed = self.until(|_, progress| progress.has_failed[Tier::Fallback as usize]);
            let _ = timeout(penalty, is_needed).await;
        }
    }

    async fn use_fallback(&self) {
        let Some(address) = &self.plan.fallback else {
            return pending().await;
        };
        loop {
            self.until(|state, _| is_suspended(state)).await;
            let links = lock(&self.progress).links;
            let attempts = async {
                let has_lost_its_turn = self.until(|_, it| it.has_failed[Tier::Main as usize]);
                let _ = timeout(HEAD_START, has_lost_its_turn).await;
                let (mut backoff, from) = (self.plan.backoff, lock(&self.progress).tier);
                while self.try_tier(Tier::Fallback).await.is_err() {
                    let _ = timeout(backoff.next_delay(), next_network_change()).await;
                }
                if from == Tier::Main {
                    note_fallback(&self.plan, &self.picker, address);
                }
            };
            // Looked at first, or an attempt that is waiting for its turn would take the session away.
            let main_has_it = self.until(|_, progress| progress.links > links);
            tokio::select! { biased; () = main_has_it => {}, () = attempts => {} }
        }
    }

    async fn try_tier(&self, tier: Tier) -> Result<(), Error> {
        let pause = {
            let progress = lock(&self.progress);
            progress.pause.saturating_sub(progress.linked_at.elapsed())
        };
        if !pause.is_zero() {
            sleep(pause).await;
        }
        let outcome = self.try_addresses(tier).await;
        self.update(|progress| match &outcome {
            Ok(address) => {
                (progress.tier, progress.has_failed) = (tier, [false; 2]);
                progress.links += 1;
                if progress.linked_at.elapsed() >= HEALTHY_AGE {
                    progress.pauses.reset();
                }
                (progress.linked_at, progress.pause) =
                    (Instant::now(), progress.pauses.next_delay());
                progress.used.retain(|(_, used)| used != address);
                progress.used.push((tier, address.clone()));
            }
            Err(_) => progress.has_failed[tier as usize] = true,
        });
        outcome
            .map(drop)
            .inspect_err(|error| tracing::debug!(%error, "cannot resume yet"))
    }

    async fn try_addresses(&self, tier: Tier) -> Result<Address, Error> {
        let connector = self.plan.connector(tier);
        let attempt =
            async |address: Address| (self.session.resume(connector, &address).await, address);
        let mut waiting = self.addresses(tier).await?.into_iter();
        let (mut running, mut failure, mut all_deny_it) = (FuturesUnordered::new(), None, true);
        loop {
            running.extend(waiting.next().map(attempt));
            let ended = tokio::select! {
                biased;
                ended = running.next() => ended,
                () = sleep(HEAD_START), if waiting.len() > 0 => continue,
            };
            match ended {
                Some((Ok(()), address)) => return Ok(address),
                Some((Err(error), address)) => {
                    let denies_it = error.kind() == ErrorKind::SessionUnknown;
                    all_deny_it &= denies_it;
                    let is_its_server = lock(&self.progress).used.contains(&(tier, address));
                    self.give_up_if(is_its_server && denies_it, &error);
                    failure = Some(error);
                }
                None => {
                    let error = failure.unwrap_or_else(no_endpoints);
                    self.give_up_if(all_deny_it && tier == self.home, &error);
                    return Err(error);
                }
            }
        }
    }

    /// An address that the session has never used may be another server's, whose word means nothing.
    fn give_up_if(&self, is_denied: bool, error: &Error) {
        if is_denied && is_suspended(&self.session.state()) {
            self.session.stop(error.clone());
        }
    }

    /// The fault that cut the link may have cut the resolver off too.
    async fn addresses(&self, tier: Tier) -> Result<Vec<Address>, Error> {
        let lookup = match (tier, &self.plan.fallback) {
            (Tier::Fallback, Some(address)) => resolve_fully(Arc::new(Dns), address.clone()),
            _ => resolve_fully(self.main.0.clone(), self.main.1.clone()),
        };
        self.plan.in_time(lookup).await.or_else(|error| {
            let progress = lock(&self.progress);
            let used = progress.used.iter().filter(|(own, _)| *own == tier);
            let used: Vec<_> = used.map(|(_, address)| address.clone()).collect();
            if used.is_empty() {
                Err(error)
            } else {
                Ok(used)
            }
        })
    }
}

fn is_suspended(state: &SessionState) -> bool {
    matches!(state, SessionState::Suspended(_))
}
