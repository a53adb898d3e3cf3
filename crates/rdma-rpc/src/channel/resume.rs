//! The task that finds a path for a suspended session, and brings it back from the fallback.
//!
//! The main address and the fallback are tried side by side, each with its own backoff, so that an
//! attempt which hangs on one does not hold up the other. The task lasts as long as the session,
//! which may outlive its subchannel to finish its calls.
//!
//! An address that denies the session, and has never carried it, is another server's and is up. The connection
//! then steps aside, so that new calls go there while its own wait for their server.

use std::{
    future::pending,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use rdma_transport::{
    first_to_connect,
    session::{Session, SessionState},
};
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep, timeout},
};

use super::{
    backoff::Backoff,
    dial::{Dialer, HEALTHY_AGE, Retries},
    picker::{Picker, Tier},
    supervisor::note_fallback,
};
use crate::{Address, Error, ErrorKind, conn::Connection, sync::lock};

/// How long an address has to itself before the next, or the fallback, is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

pub(super) struct Resumer {
    picker: Arc<Picker>,
    connection: Weak<Connection>,
    session: Session,
    /// The tier that the session began on.
    home: Tier,
    main: Dialer,
    /// If the channel balances, all its servers. Some may be this one, at other addresses.
    others: Option<Dialer>,
    progress: Mutex<Progress>,
    changes: Notify,
}

struct Progress {
    /// How many times the session has been resumed, and the tier of its latest link.
    links: u64,
    tier: Tier,
    /// The addresses that have carried the session, and so are known to be its server's.
    used: Vec<(Tier, Address)>,
    /// Those of a balancing channel that have turned out to be other servers', since it last had a link.
    strangers: Vec<Address>,
    /// Tells the subchannel of a server that can take new calls.
    on_other_server: Option<oneshot::Sender<Address>>,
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
        dialer: &Dialer,
        picker: Arc<Picker>,
        connection: &Arc<Connection>,
        session: Session,
        on_other_server: oneshot::Sender<Address>,
    ) -> Self {
        let (plan, home) = (&dialer.plan, dialer.tier);
        let is_balanced = plan.refresh.is_some() && home == Tier::Main;
        let progress = Mutex::new(Progress {
            links: 0,
            tier: home,
            used: vec![(home, session.peer().address().clone())],
            strangers: Vec::new(),
            // A balancing channel has connections to the other servers already.
            on_other_server: Some(on_other_server).filter(|_| !is_balanced),
            has_failed: [false; 2],
            linked_at: Instant::now(),
            pause: Duration::ZERO,
            pauses: plan.backoff,
        });
        Self {
            picker,
            connection: Arc::downgrade(connection),
            session,
            home,
            main: if is_balanced {
                dialer.clone()
            } else {
                Dialer::main(plan)
            },
            others: is_balanced.then(|| Dialer::main(plan)),
            progress,
            changes: Notify::new(),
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
        let mut retries = self.main.retries();
        let mut connected_at = (self.home == Tier::Main).then(Instant::now);
        loop {
            if let Some(since) = connected_at.take() {
                self.until(|state, _| is_suspended(state)).await;
                retries.backoff.reset();
                if let SessionState::Suspended(cause) = self.session.state() {
                    self.stay_away(&mut retries, &cause, Some(since.elapsed()))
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
            retries.begin_attempt();
            let Err(error) = self.try_dialer(&self.main).await else {
                connected_at = Some(Instant::now());
                continue;
            };
            self.stay_away(&mut retries, &error, None).await;
            let was_active = !is_suspended(&self.session.state());
            tokio::select! {
                biased;
                () = self.until(|state, _| was_active && is_suspended(state)) => retries.backoff.reset(),
                () = retries.back_off() => {}
            }
        }
    }

    /// Waits out the main tier's penalty, unless the fallback fails too.
    async fn stay_away(&self, retries: &mut Retries, cause: &Error, age: Option<Duration>) {
        let penalty = retries.penalty(cause, age);
        if !penalty.is_zero() {
            self.update(|progress| progress.has_failed[Tier::Main as usize] = true);
            let is_needed = self.until(|_, progress| progress.has_failed[Tier::Fallback as usize]);
            let _ = timeout(penalty, is_needed).await;
        }
    }

    async fn use_fallback(&self) {
        let plan = &self.main.plan;
        let Some(address) = &plan.fallback else {
            return pending().await;
        };
        let dialer = Dialer::to(plan, Tier::Fallback, address);
        loop {
            self.until(|state, _| is_suspended(state)).await;
            let links = lock(&self.progress).links;
            let attempts = async {
                let has_lost_its_turn = self.until(|_, it| it.has_failed[Tier::Main as usize]);
                let _ = timeout(HEAD_START, has_lost_its_turn).await;
                let (mut retries, from) = (dialer.retries(), lock(&self.progress).tier);
                while self.try_dialer(&dialer).await.is_err() {
                    retries.back_off().await;
                }
                if from == Tier::Main {
                    note_fallback(plan, &self.picker, address);
                }
            };
            // Looked at first, or an attempt that is waiting for its turn would take the session away.
            let main_has_it = self.until(|_, progress| progress.links > links);
            tokio::select! { biased; () = main_has_it => {}, () = attempts => {} }
        }
    }

    async fn try_dialer(&self, dialer: &Dialer) -> Result<(), Error> {
        let tier = dialer.tier;
        let pause = {
            let progress = lock(&self.progress);
            progress.pause.saturating_sub(progress.linked_at.elapsed())
        };
        if !pause.is_zero() {
            sleep(pause).await;
        }
        let outcome = self.try_addresses(dialer).await;
        self.update(|progress| match &outcome {
            Ok(address) => {
                (progress.tier, progress.has_failed) = (tier, [false; 2]);
                progress.links += 1;
                progress.strangers.clear();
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

    async fn try_addresses(&self, dialer: &Dialer) -> Result<Address, Error> {
        let addresses = self.addresses(dialer).await?;
        let (count, denials) = (addresses.len(), &AtomicUsize::new(0));
        let attempt = |address: Address| async move {
            let outcome = dialer.resume(&self.session, &address).await;
            if let Err(error) = &outcome {
                denials.fetch_add(
                    usize::from(error.kind() == ErrorKind::SessionUnknown),
                    Relaxed,
                );
                self.on_failure(dialer.tier, &address, error);
            }
            outcome.map(|()| address)
        };
        let outcome = first_to_connect(addresses, HEAD_START, attempt).await;
        outcome.inspect_err(|error| {
            self.give_up_if(
                denials.load(Relaxed) == count && dialer.tier == self.home,
                error,
            );
        })
    }

    fn on_failure(&self, tier: Tier, address: &Address, error: &Error) {
        let mut progress = lock(&self.progress);
        let is_its_server = progress.used.contains(&(tier, address.clone()));
        let is_denied = error.kind() == ErrorKind::SessionUnknown;
        // Each of a balancing channel's servers may have a certificate for its own name.
        if !is_its_server && (is_denied || error.kind() == ErrorKind::Tls) && self.others.is_some()
        {
            progress.strangers.push(address.clone());
        }
        let is_other_server = is_denied && !is_its_server && tier == self.home;
        if let SessionState::Suspended(cause) = self.session.state()
            && let Some(subchannel) = progress.on_other_server.take_if(|_| is_other_server)
            && let Some(connection) = self.connection.upgrade()
        {
            drop(progress);
            let _ = subchannel.send(address.clone());
            return connection.step_aside(cause);
        }
        drop(progress);
        self.give_up_if(is_its_server && is_denied, error);
    }

    /// An address that the session has never used may be another server's, whose word means nothing.
    fn give_up_if(&self, is_denied: bool, error: &Error) {
        if is_denied && is_suspended(&self.session.state()) {
            self.session.stop(error.clone());
        }
    }

    async fn addresses(&self, dialer: &Dialer) -> Result<Vec<Address>, Error> {
        let (used, strangers) = {
            let progress = lock(&self.progress);
            let used = progress
                .used
                .iter()
                .filter(|(tier, _)| *tier == dialer.tier);
            (
                Vec::from_iter(used.map(|(_, it)| it.clone())),
                progress.strangers.clone(),
            )
        };
        let mut addresses = match dialer.plan.in_time(dialer.addresses(used.clone())).await {
            // The fault that cut the link may have cut the resolver off too.
            Err(_) if !used.is_empty() => used,
            found => found?,
        };
        // To ask every server costs each a handshake, which only calls are worth.
        let has_calls = self.connection.upgrade().is_some_and(|it| it.is_in_use());
        if let (Some(others), Tier::Main, true) = (&self.others, dialer.tier, has_calls) {
            let mut more =
                (dialer.plan.in_time(others.addresses(Vec::new())).await).unwrap_or_default();
            more.retain(|it| !addresses.contains(it) && !strangers.contains(it));
            addresses.extend(more);
        }
        Ok(addresses)
    }
}

fn is_suspended(state: &SessionState) -> bool {
    matches!(state, SessionState::Suspended(_))
}
