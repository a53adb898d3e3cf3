//! A lane, which is a queue pair for pieces: opening it when it is needed, and replacing it.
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
//! the background, and nothing waits for it. A lane on a further [rail](super::lanes) never rests, since its
//! client keeps time for each pair of cards.

use std::{
    mem,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use tokio::{sync::oneshot, time::Instant};

use super::{WINDOW, earlier, event::Output};
use crate::{
    Error, ErrorKind,
    fabric::{Depths, armed_queue::ArmedQueue},
    memory::{
        Device,
        layout::{Notice, SMALL_SEGMENT},
    },
    reactor::ReactorHandle,
    stats::{Counters, RailGauge},
    wire::{
        Token,
        packet::{kind, out_of_turn},
        transfer::{LaneId, TransferFrame},
    },
};

/// The most receives that either side has posted.
pub(super) const MAX_DEPTH: usize = 256;
/// Deeper queues lock up to 256 KiB, and under a low limit would crowd new connections out.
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

pub(crate) type Opening = BoxFuture<'static, Result<Opened, Error>>;

/// A lane's queue pair, and what has to last as long.
pub(crate) struct Opened {
    pub(crate) queue: ArmedQueue,
    pub(crate) lease: Option<Box<dyn Lease>>,
    /// On a further rail, the one that polls its card. Last, so that it outlasts the queue pair's use of it.
    pub(crate) reactor: Option<ReactorHandle>,
}

/// A client's claim on a pair of cards.
pub(crate) trait Lease: Send {
    /// Whether a better pair has taken its place.
    fn is_revoked(&self) -> bool;

    /// Its lane has failed. With `rests`, another would fare no better.
    fn on_lost(&mut self, rests: bool);
}

/// How a link comes by the lanes of one rail.
pub(crate) struct Opener {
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
    pub(super) opened: Opened,
    pub(super) device: Arc<Device>,
    pub(super) depths: Depths,
    pub(super) notice: Notice,
    gone: oneshot::Receiver<()>,
    /// The place on the reactor that its completions are routed to.
    route: Option<u32>,
    /// If the link has rails.
    pub(super) gauge: Option<RailGauge>,
}

impl Open {
    #[inline]
    pub(super) fn queue(&mut self) -> &mut ArmedQueue {
        &mut self.opened.queue
    }

    /// The most segments of a SEND and of a receive.
    #[inline]
    pub(super) fn segments(&self) -> (usize, usize) {
        self.depths.segments.unwrap_or((1, 1))
    }

    /// Pieces are on their way, so its card is worth spinning for.
    #[inline]
    pub(super) fn on_traffic(&self) {
        self.opened.reactor.iter().for_each(ReactorHandle::on_sent);
    }
}

pub(super) struct Lane {
    state: State,
    opener: Option<Opener>,
    pub(super) id: LaneId,
    /// It is opened without being wanted, as all are on a link with rails.
    pub(super) is_eager: bool,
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
    pub(super) fn new(rail: u8, waker: Waker) -> Self {
        Self {
            state: State::Closed,
            opener: None,
            id: LaneId { rail, number: 0 },
            is_eager: rail > 0,
            waker,
            is_wanted: false,
            has_failed: false,
            waits_until: None,
            rests_until: None,
            closing: Vec::new(),
        }
    }

    /// With no `first`, that has yet to be invited.
    pub(super) fn allow(&mut self, opener: Opener, first: Option<Opening>) {
        (self.opener, self.id.number) = (Some(opener), first.is_some().into());
        self.state = first.map_or(State::Closed, State::Opening);
    }

    /// A session has lost its link. The lane has been [disposed](Self::dispose) of.
    pub(super) fn detach(&mut self) {
        (self.opener, self.id.number, self.has_failed) = (None, DETACHED, false);
        (self.waits_until, self.rests_until) = (None, None);
    }

    /// Takes over from the unused lane of a session's new link.
    pub(super) fn adopt(&mut self, new: Self) {
        (self.state, self.opener, self.id.number) = (new.state, new.opener, new.id.number);
        (self.has_failed, self.is_eager) = (new.has_failed, new.is_eager);
    }

    pub(super) fn is_detached(&self) -> bool {
        self.id.number == DETACHED
    }

    pub(super) fn has_opener(&self) -> bool {
        self.opener.is_some()
    }

    #[inline]
    pub(super) fn open(&mut self) -> Option<&mut Open> {
        match &mut self.state {
            State::Open(open) => Some(open),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn open_with_waker(&mut self) -> Option<(&mut Open, &Waker)> {
        match &mut self.state {
            State::Open(open) => Some((open, &self.waker)),
            _ => None,
        }
    }

    /// It, if it is open and may be given new pieces.
    #[inline]
    pub(super) fn usable(&self) -> Option<&Open> {
        match &self.state {
            State::Open(open) if self.rests_until.is_none() => Some(open),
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
        if number > self.id.number {
            return Err(Error::protocol(format_args!(
                "it speaks of second queue pair {number}, and there have been {}",
                self.id.number
            )));
        }
        Ok(number == self.id.number && !matches!(self.state, State::Closed))
    }

    pub(super) fn on_invite(&mut self, number: u32, token: Token) -> Result<(), Error> {
        match (self.opener.as_ref().map(|it| &it.role), &self.state) {
            _ if self.is_detached() => {}
            (Some(Role::Dial(dial)), State::Closed)
                if number == self.id.number + 1 && number != DETACHED =>
            {
                (self.state, self.id.number) = (State::Opening(dial(token)), number);
                self.waker.wake_by_ref();
            }
            _ => return Err(out_of_turn(kind::INVITE)),
        }
        Ok(())
    }

    pub(super) fn route_to(&mut self, place: Option<u32>) {
        if let Some(open) = self.open().filter(|open| open.route != place) {
            open.route = place;
            open.queue().endpoint.route_to(place);
        }
    }

    /// Drives the opening, and watches for the end.
    pub(super) fn poll(&mut self, now: Instant, counters: &Counters) -> Result<(), Loss> {
        let cx = &mut Context::from_waker(&self.waker);
        self.closing
            .retain_mut(|(_, gone)| gone.poll_unpin(cx).is_pending());
        self.rests_until.take_if(|at| *at <= now);
        if let (State::Opening(opening), Some(opener)) = (&mut self.state, &self.opener)
            && (self.is_wanted
                || self.is_eager && self.rests_until.is_none()
                || matches!(opener.role, Role::Invite(_)))
            && let Poll::Ready(outcome) = opening.as_mut().poll(cx)
        {
            let opened = outcome.map_err(|cause| Loss::fault(cause).lasting())?;
            let (endpoint, (notice, gone)) = (&opened.queue.endpoint, oneshot::channel());
            let (device, local, peer) = (
                endpoint.device().clone(),
                || endpoint.local_addr(),
                || endpoint.peer_addr(),
            );
            let gauge = (self.is_eager)
                .then(|| counters.rails.open(&device.name, local().ip(), peer().ip()));
            self.state = State::Open(Box::new(Open {
                depths: depths(&device),
                device,
                opened,
                notice: Arc::new(notice),
                gone,
                route: None,
                gauge,
            }));
            (self.has_failed, self.waits_until) = (false, None);
            tracing::debug!(lane = ?self.id, "a queue pair for transfers is open");
        }
        match &mut self.state {
            State::Open(open) if open.opened.lease.as_ref().is_some_and(|it| it.is_revoked()) => {
                (open.opened.lease, open.gauge) = (None, None);
                Err(Loss::because("a better pair of cards has taken its place"))
            }
            State::Open(open) => match open.queue().poll_ended(cx) {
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
        earlier(earlier(self.waits_until, self.rests_until), closing)
    }

    /// Destroys it. The memory that was posted to it is released after that, perhaps on another thread.
    pub(super) fn dispose(&mut self) {
        if let State::Open(open) = mem::replace(&mut self.state, State::Closed) {
            self.closing
                .push((Instant::now() + LONGEST_DESTROY, open.gone));
        }
        // One that opened during a rest proves nothing, and the peer will not dial the next.
        self.has_failed |= self.rests_until.is_some();
        (self.is_wanted, self.waits_until) = (false, None);
        self.waker.wake_by_ref();
    }

    /// Disposes of it and tells the peer. A server then invites the next.
    pub(super) fn replace(&mut self, Loss { cause, mut rests }: Loss, out: &mut Output) {
        let next = self.invite();
        rests |= matches!(next, Some(None));
        // A listener that closes fails every lane that it had promised, and a client finds that out.
        let is_news = self.is_wanted || self.open().is_some() || !matches!(next, Some(None));
        if is_news {
            match (self.is_eager, rests) {
                // A server cannot tell that from a client that is closing.
                (true, _) if self.open().is_some() && next.is_none() => {
                    tracing::warn!(%cause, "a rail has been left for now")
                }
                (true, _) => tracing::info!(%cause, "a rail is not in use"),
                (_, true) => {
                    tracing::warn!(%cause, "no second queue pair; transfers are copied for now")
                }
                (_, false) => tracing::info!(%cause, "the second queue pair is being replaced"),
            }
            let lane = self.id;
            out.send(TransferFrame::Lost { lane, rests });
        }
        if let Some(open) = self.open() {
            (open.opened.lease.iter_mut()).for_each(|it| it.on_lost(rests));
            open.gauge.iter().for_each(|it| it.on_failure(&cause));
        }
        self.dispose();
        if rests {
            self.rest();
        }
        self.announce(next, out);
    }

    /// `None` on a client, and `Some(None)` on a server that can have no more.
    pub(super) fn invite(&self) -> Option<Option<(Token, Opening)>> {
        match &self.opener.as_ref()?.role {
            Role::Invite(invite) => Some(invite().filter(|_| self.id.number + 1 < DETACHED)),
            Role::Dial(_) => None,
        }
    }

    /// Waits for the lane that has been [invited](Self::invite).
    pub(super) fn announce(&mut self, next: Option<Option<(Token, Opening)>>, out: &mut Output) {
        match next {
            Some(Some((token, opening))) => {
                (self.state, self.id.number) = (State::Opening(opening), self.id.number + 1);
                let lane = self.id;
                out.send(TransferFrame::Invite { lane, token });
                self.waker.wake_by_ref();
            }
            Some(None) => (self.opener, self.rests_until) = (None, None),
            None => {}
        }
    }

    pub(super) fn rest(&mut self) {
        if self.opener.is_some() && self.id.rail == 0 {
            (self.has_failed, self.waits_until) = (true, None);
            self.rests_until = Some(Instant::now() + REST);
            self.waker.wake_by_ref();
        }
    }
}
