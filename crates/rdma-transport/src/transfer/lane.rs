//! The lane, which is a link's second queue pair: opening it when it is needed, and replacing it.
//!
//! Only the client dials. The server invites it with a token that works once, in its greeting and
//! again after each loss. Lanes are numbered, so a frame about one that is gone is known for stale.
//!
//! ```text
//!              invited               connected
//!   Closed ─────────────▶ Opening ─────────────▶ Open
//!     ▲                      │                    │
//!     └──────────────────────┴────────────────────┘
//!       a fault, a recall, or the peer's LOST
//! ```
//!
//! Transfers wait for a lane that is opening. But after one has failed to open, or several have carried
//! nothing, both sides *rest*: they use frames, and for a while try no other. The next is then opened in
//! the background, and nothing waits for it.

use std::{
    mem,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use tokio::{sync::oneshot, time::Instant};

use super::{WINDOW, event::Output};
use crate::{
    Error, ErrorKind,
    fabric::{Depths, armed_queue::ArmedQueue},
    memory::{Device, layout::SMALL_SEGMENT},
    wire::{Token, packet::kind, session::out_of_turn, transfer::TransferFrame},
};

/// The most receives that either side has posted.
pub(super) const MAX_DEPTH: usize = 256;
/// Deeper queues lock up to 200 KiB, and under a low limit would crowd new connections out.
const MODEST_DEPTH: usize = 32;
const REST: Duration = Duration::from_secs(30);
/// A lane that is not destroyed in this time never will be, and keeps the memory that was posted to it.
const LONGEST_DESTROY: Duration = Duration::from_secs(60);
/// The number of the lane while a session has no link. Every frame about a lane is then stale.
const DETACHED: u32 = u32::MAX;

/// Queues that hold a window of the smallest pages, as far as that and the device allow.
pub(crate) fn depths(device: &Device) -> Depths {
    let (limits, most) = (
        &device.limits,
        if device.is_roomy {
            MAX_DEPTH
        } else {
            MODEST_DEPTH
        },
    );
    let segments = limits.segments.unwrap_or((1, 1));
    let depth = (WINDOW / (SMALL_SEGMENT * segments.0.min(segments.1))).next_power_of_two();
    let depth = (depth.min(most).min(limits.max_queue_depth)).min(limits.max_completions / 2);
    Depths {
        send: depth,
        receive: depth,
        segments: Some(segments),
    }
}

pub(crate) type Opening = BoxFuture<'static, Result<ArmedQueue, Error>>;

/// How a link comes by its lanes.
pub(crate) struct Opener {
    pub(crate) device: Arc<Device>,
    pub(crate) role: Role,
    /// How long a transfer waits for one.
    pub(crate) patience: Duration,
}

pub(crate) enum Role {
    /// Nothing happens until what it gives is polled.
    Dial(Box<dyn Fn(Token) -> Opening + Send>),
    /// It gives `None` once the listener has closed.
    Invite(Box<dyn Fn() -> Option<(Token, Opening)> + Send>),
}

/// Whether pieces can move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Availability {
    Open,
    /// Not yet. The waker is woken when that changes.
    Pending,
    Unavailable,
}

/// Why a lane has to go.
pub(super) struct Loss {
    pub(super) cause: Error,
    /// Another would fare no better.
    pub(super) rests: bool,
}

impl Loss {
    #[cold]
    pub(super) fn fault(cause: Error) -> Self {
        let rests = false;
        Self { cause, rests }
    }

    #[cold]
    pub(super) fn because(why: &str) -> Self {
        Self::fault(Error::new(ErrorKind::Disconnected, why))
    }

    pub(super) fn lasting(self) -> Self {
        Self {
            rests: true,
            ..self
        }
    }
}

enum State {
    Closed,
    Opening(Opening),
    Open(Box<Open>),
}

pub(super) struct Open {
    pub(super) queue: ArmedQueue,
    pub(super) depths: Depths,
    /// Each target that is posted holds a clone, so the last goes when all are free again.
    notice: Arc<oneshot::Sender<()>>,
    gone: oneshot::Receiver<()>,
    /// The place on the reactor that its completions are routed to.
    route: Option<u32>,
}

pub(super) struct Lane {
    state: State,
    opener: Option<Opener>,
    pub(super) number: u32,
    /// How many lanes have been lost, over all of a session's links.
    pub(super) epoch: u64,
    /// Has [`Transfers::attend`](super::Transfers::attend) called.
    pub(super) waker: Waker,
    is_wanted: bool,
    /// No lane has opened since the last rest began.
    has_failed: bool,
    waits_until: Option<Instant>,
    rests_until: Option<Instant>,
    /// Those that are being destroyed, each with the time at which to give up on that.
    closing: Vec<(Instant, oneshot::Receiver<()>)>,
}

impl Lane {
    pub(super) fn new() -> Self {
        Self {
            state: State::Closed,
            opener: None,
            number: 0,
            epoch: 0,
            waker: Waker::noop().clone(),
            is_wanted: false,
            has_failed: false,
            waits_until: None,
            rests_until: None,
            closing: Vec::new(),
        }
    }

    pub(super) fn allow(&mut self, opener: Opener, first: Opening) {
        (self.opener, self.state, self.number) = (Some(opener), State::Opening(first), 1);
    }

    /// A session has lost its link. The lane has been [disposed](Self::dispose) of.
    pub(super) fn detach(&mut self) {
        (self.opener, self.number, self.has_failed) = (None, DETACHED, false);
        (self.waits_until, self.rests_until) = (None, None);
    }

    /// Takes over from the unused lane of a session's new link.
    pub(super) fn adopt(&mut self, new: Self) {
        (self.state, self.opener, self.number) = (new.state, new.opener, new.number);
        self.has_failed = new.has_failed;
    }

    pub(super) fn is_detached(&self) -> bool {
        self.number == DETACHED
    }

    pub(super) fn device(&self) -> Option<&Arc<Device>> {
        self.opener.as_ref().map(|opener| &opener.device)
    }

    #[inline]
    pub(super) fn open(&mut self) -> Option<&mut Open> {
        match &mut self.state {
            State::Open(open) => Some(open),
            _ => None,
        }
    }

    /// Its device and its notice, if it is open.
    pub(super) fn parts(&self) -> Option<(&Arc<Device>, Arc<oneshot::Sender<()>>)> {
        match &self.state {
            State::Open(open) => Some((self.device()?, open.notice.clone())),
            _ => None,
        }
    }

    /// Begins to open it, if that can be tried.
    #[inline]
    pub(super) fn want(&mut self) -> Availability {
        match self.state {
            _ if self.rests_until.is_some() => Availability::Unavailable,
            State::Open(_) => Availability::Open,
            _ if self.is_detached() => Availability::Pending,
            _ if self.opener.is_none() => Availability::Unavailable,
            _ => {
                if !mem::replace(&mut self.is_wanted, true) {
                    self.waker.wake_by_ref();
                }
                match self.has_failed {
                    true => Availability::Unavailable,
                    false => Availability::Pending,
                }
            }
        }
    }

    /// A transfer comes in frames. If that may be for want of a lane, tries for the next.
    pub(super) fn try_again(&mut self) {
        if self.has_failed {
            self.want();
        }
    }

    /// Something cannot go on until it has opened.
    pub(super) fn wait(&mut self) {
        if let (Some(opener), None) = (&self.opener, self.waits_until) {
            self.waits_until = Some(Instant::now() + opener.patience);
        }
    }

    /// Whether a frame about lane `number` still holds.
    pub(super) fn is_current(&self, number: u32) -> Result<bool, Error> {
        if number > self.number {
            return Err(Error::protocol(format_args!(
                "it speaks of second queue pair {number}, and there have been {}",
                self.number
            )));
        }
        Ok(number == self.number && !matches!(self.state, State::Closed))
    }

    pub(super) fn on_invite(&mut self, number: u32, token: Token) -> Result<(), Error> {
        match (self.opener.as_ref().map(|it| &it.role), &self.state) {
            _ if self.is_detached() => {}
            (Some(Role::Dial(dial)), State::Closed)
                if number == self.number + 1 && number != DETACHED =>
            {
                (self.state, self.number) = (State::Opening(dial(token)), number);
                self.waker.wake_by_ref();
            }
            _ => return Err(out_of_turn(kind::INVITE)),
        }
        Ok(())
    }

    pub(super) fn route_to(&mut self, place: Option<u32>) {
        if let Some(open) = self.open().filter(|open| open.route != place) {
            open.route = place;
            open.queue.endpoint.route_to(place);
        }
    }

    /// Drives the opening, and watches for the end.
    pub(super) fn poll(&mut self, now: Instant) -> Result<(), Loss> {
        let cx = &mut Context::from_waker(&self.waker);
        self.closing
            .retain_mut(|(_, gone)| gone.poll_unpin(cx).is_pending());
        self.rests_until.take_if(|at| *at <= now);
        if let (State::Opening(opening), Some(opener)) = (&mut self.state, &self.opener)
            && (self.is_wanted || matches!(opener.role, Role::Invite(_)))
            && let Poll::Ready(outcome) = opening.as_mut().poll(cx)
        {
            let (notice, gone) = oneshot::channel();
            self.state = State::Open(Box::new(Open {
                queue: outcome.map_err(|cause| Loss::fault(cause).lasting())?,
                depths: depths(&opener.device),
                notice: Arc::new(notice),
                gone,
                route: None,
            }));
            (self.has_failed, self.waits_until) = (false, None);
            tracing::debug!(number = self.number, "the second queue pair is open");
        }
        match &mut self.state {
            State::Open(open) => match open.queue.poll_ended(cx) {
                Poll::Ready(cause) => Err(Loss::fault(cause)),
                Poll::Pending => Ok(()),
            },
            _ if self.waits_until.is_some_and(|at| at <= now) => {
                Err(Loss::because("it did not open in time").lasting())
            }
            _ => Ok(()),
        }
    }

    /// Fails if a lane that was disposed of still has memory, and so always will.
    pub(super) fn check_closing(&self, now: Instant) -> Result<(), Error> {
        if self.closing.first().is_some_and(|(at, _)| *at <= now) {
            let text = format!("a second queue pair was not destroyed within {LONGEST_DESTROY:?}");
            return Err(Error::new(ErrorKind::Io, text));
        }
        Ok(())
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        let closing = self.closing.first().map(|(at, _)| *at);
        [self.waits_until, self.rests_until, closing]
            .into_iter()
            .flatten()
            .min()
    }

    /// Destroys it. The memory that was posted to it is released after that, perhaps on another thread.
    pub(super) fn dispose(&mut self) {
        if let State::Open(open) = mem::replace(&mut self.state, State::Closed) {
            self.closing
                .push((Instant::now() + LONGEST_DESTROY, open.gone));
        }
        self.epoch += 1;
        // One that opened during a rest proves nothing, and the peer will not dial the next.
        self.has_failed |= self.rests_until.is_some();
        (self.is_wanted, self.waits_until) = (false, None);
        self.waker.wake_by_ref();
    }

    /// Disposes of it and tells the peer. A server then invites the next.
    pub(super) fn replace(&mut self, Loss { cause, mut rests }: Loss, out: &mut Output) {
        let next = match self.opener.as_ref().map(|it| &it.role) {
            Some(Role::Invite(invite)) => Some(invite().filter(|_| self.number + 1 < DETACHED)),
            _ => None,
        };
        rests |= matches!(next, Some(None));
        // A listener that closes fails every lane that it had promised, and a client finds that out.
        let is_news = self.is_wanted || self.open().is_some() || !matches!(next, Some(None));
        if is_news {
            match rests {
                true => {
                    tracing::warn!(%cause, "no second queue pair; transfers are copied for now")
                }
                false => tracing::info!(%cause, "the second queue pair is being replaced"),
            }
            let lane = self.number;
            out.send(TransferFrame::Lost { lane, rests });
        }
        self.dispose();
        if rests {
            self.rest();
        }
        match next {
            Some(Some((token, opening))) => {
                (self.state, self.number) = (State::Opening(opening), self.number + 1);
                let lane = self.number;
                out.send(TransferFrame::Invite { lane, token });
            }
            Some(None) => (self.opener, self.rests_until) = (None, None),
            None => {}
        }
    }

    pub(super) fn rest(&mut self) {
        if self.opener.is_some() {
            (self.has_failed, self.waits_until) = (true, None);
            self.rests_until = Some(Instant::now() + REST);
            self.waker.wake_by_ref();
        }
    }
}

#[cfg(feature = "testing")]
thread_local!(static STEPS_LEFT: std::cell::Cell<Option<usize>> = const { std::cell::Cell::new(None) });

/// Has a second queue pair that this thread drives fail, on any fabric, after this many more frames about
/// transfers and looks at their completions. Returns whether an earlier one had yet to.
#[cfg(feature = "testing")]
pub fn lose_lane_after(steps: Option<usize>) -> bool {
    STEPS_LEFT.replace(steps).is_some()
}

#[cfg(feature = "testing")]
impl Lane {
    pub(super) fn count_step(&mut self) -> Result<(), Loss> {
        let Some(left) = STEPS_LEFT.get().filter(|_| self.open().is_some()) else {
            return Ok(());
        };
        STEPS_LEFT.set(left.checked_sub(1));
        (left > 0)
            .then_some(())
            .ok_or_else(|| Loss::because("a test has broken it"))
    }
}
