//! A link that its reactor drives.

use std::{
    fmt,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    task::{Wake, Waker},
    time::Instant,
};

use super::{
    ASLEEP, Reactor, Running,
    duties::Notice,
    role::Scheduled,
    turn::{Driver, Turn},
};
use crate::{Error, ErrorKind, sync::lock};

/// What becomes of a link while every worker of its runtime is blocked, or nothing drives the runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InStandstill {
    /// Another thread gives it turns, as suits a client.
    KeepAlive,
    /// It gets none, so that its peer finds it dead, as suits a server.
    FallSilent,
}

/// The reactor's side.
pub(super) struct Member {
    pub(super) driver: Arc<dyn Driver>,
    pub(super) waker: Waker,
    pub(super) signal: Arc<Signal>,
    pub(super) in_standstill: InStandstill,
}

/// Puts a member in line for a turn. One that outlives its member can only cause a needless turn.
pub(super) struct Signal {
    reactor: Arc<Reactor>,
    pub(super) place: u32,
    pub(super) scheduled: Scheduled,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.scheduled.set() {
            let _ = self.reactor.role.post(Notice::Ready(self.place));
        }
    }
}

/// Indices into the reactor's table of members.
#[derive(Default)]
pub(super) struct Places {
    free: Vec<u32>,
    used: u32,
}

/// The link's side. Dropping it takes the link off the reactor.
pub(crate) struct Membership {
    signal: Arc<Signal>,
    driver: Weak<dyn Driver>,
    in_standstill: InStandstill,
}

pub(super) fn runtime_ended() -> Error {
    let text = "the connection's runtime has shut down";
    Error::new(ErrorKind::Disconnected, text)
}

pub(super) fn driver_panicked() -> Error {
    Error::new(ErrorKind::Io, "the connection's driver panicked")
}

impl Membership {
    /// The link gets its first turn soon.
    pub(crate) fn new(
        Running(reactor): &Running,
        driver: Arc<dyn Driver>,
        in_standstill: InStandstill,
    ) -> Result<Self, Error> {
        let mut places = lock(&reactor.places);
        let place = places.free.pop().unwrap_or(places.used);
        places.used = places.used.max(place + 1);
        drop(places);
        let signal = Arc::new(Signal {
            reactor: reactor.clone(),
            place,
            scheduled: Scheduled::new(),
        });
        let membership = Self {
            signal: signal.clone(),
            driver: Arc::downgrade(&driver),
            in_standstill,
        };
        let member = Member {
            driver,
            // Unoptimised, `will_wake` knows only a clone of a clone.
            waker: Waker::from(signal.clone()).clone(),
            signal,
            in_standstill,
        };
        let joined = reactor.role.post(Notice::Join(Arc::new(member)));
        joined.map_or_else(|_| Err(runtime_ended()), |()| Ok(membership))
    }

    /// Follows a session to the reactor of its new connection.
    pub(crate) fn move_to(&mut self, running: &Running) -> Result<(), Error> {
        if let Some(driver) = self.driver.upgrade()
            && !Arc::ptr_eq(&self.signal.reactor, &running.0)
        {
            *self = Self::new(running, driver, self.in_standstill)?;
        }
        self.wake();
        Ok(())
    }

    pub(crate) fn place(&self) -> u32 {
        self.signal.place
    }

    /// False for a turn that was due before the link moved.
    pub(crate) fn owns(&self, turn: &Turn<'_>) -> bool {
        Arc::ptr_eq(&self.signal, &turn.member.signal)
    }

    pub(crate) fn wake(&self) {
        self.signal.wake_by_ref();
    }

    #[inline]
    pub(crate) fn spinner(&self) -> Option<CallerSpin> {
        let reactor = &self.signal.reactor;
        reactor.caller_spin?;
        tokio::task::try_id().is_none().then(|| CallerSpin {
            reactor: reactor.clone(),
            since: Instant::now(),
            polls_seen: reactor.polls.load(Relaxed),
        })
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let Signal { reactor, place, .. } = &*self.signal;
        // In this order, so that the reactor hears of it before the place's next member.
        let _ = reactor.role.post(Notice::Leave(*place));
        lock(&reactor.places).free.push(*place);
    }
}

/// Lets a caller that has a thread to itself, such as `main`, wait without sleeping. Waking that
/// thread would take many times as long as a call does.
pub struct CallerSpin {
    reactor: Arc<Reactor>,
    since: Instant,
    polls_seen: u64,
}

impl CallerSpin {
    /// Waits a moment, and takes a turn at the reactor if its task has had none meanwhile. Call it
    /// with no driver's lock held. Returns false when it is time to sleep.
    pub fn spin(&mut self) -> bool {
        const PAUSES: usize = 64;
        let reactor = &*self.reactor;
        let has_moved = |_| {
            std::hint::spin_loop();
            reactor.polls.load(Relaxed) != self.polls_seen
        };
        if !(0..PAUSES).any(has_moved)
            && let Some(mut duties) = reactor.role.try_borrow()
        {
            let _entered = reactor.runtime.enter();
            duties.stand_in(reactor, None);
        }
        self.polls_seen = reactor.polls.load(Relaxed);
        reactor.traffic.load(Relaxed) != ASLEEP && Some(self.since.elapsed()) < reactor.caller_spin
    }
}

impl fmt::Debug for CallerSpin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallerSpin").finish_non_exhaustive()
    }
}
