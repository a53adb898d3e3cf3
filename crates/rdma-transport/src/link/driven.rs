//! A link's transfers, with what it takes to drive them: a flag, a timer, and their share of the outbox.

use std::{
    mem,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Waker},
};

use tokio::{
    task::coop::unconstrained,
    time::{Instant, Sleep, sleep_until},
};

use super::writer::Writer;
use crate::{
    Error,
    fabric::Routed,
    stats::Counters,
    transfer::{TransferEvent, Transfers, lanes::Supply},
    wake_flag::WakeFlag,
};

pub(super) struct Driven {
    /// False only while a turn has nothing to do for them, so that frames pay for one test.
    pub(super) is_active: bool,
    /// The next turn attends to them, whether or not the flag is raised.
    pub(super) must_look: bool,
    /// They have changed since the last flush, and no wake-up will come for it.
    has_news: bool,
    /// The last flush had frames of theirs to write, and no room.
    pub(super) is_overdue: bool,
    flag: WakeFlag,
    rest: Box<Rest>,
}

struct Rest {
    supply: Option<Box<Supply>>,
    transfers: Transfers,
    /// Raises the flag.
    waker: Waker,
    /// Set no later than their next timeout.
    timer: Option<Pin<Box<Sleep>>>,
}

impl Driven {
    pub(super) fn new(counters: Arc<Counters>) -> Self {
        Self {
            is_active: false,
            must_look: false,
            has_news: false,
            is_overdue: false,
            flag: WakeFlag::new(),
            rest: Box::new(Rest {
                supply: None,
                transfers: Transfers::new(counters),
                waker: Waker::noop().clone(),
                timer: None,
            }),
        }
    }

    pub(super) fn is_asked_for(&self, id: u32) -> bool {
        self.rest.transfers.is_asked_for(id)
    }

    /// For whatever may leave them with something to do.
    #[inline]
    pub(super) fn stir(&mut self) -> &mut Transfers {
        (self.is_active, self.has_news) = (true, true);
        &mut self.rest.transfers
    }

    pub(super) fn pieces(&self) -> u64 {
        self.rest.transfers.pieces
    }

    #[inline]
    pub(super) fn next_event(&mut self) -> Option<TransferEvent> {
        self.is_active.then(|| self.rest.transfers.next_event())?
    }

    #[inline(always)]
    pub(super) fn has_events(&self) -> bool {
        self.is_active && self.rest.transfers.unread_events() > 0
    }

    pub(super) fn is_settled(&self) -> bool {
        let transfers = &self.rest.transfers;
        transfers.unread_events() == 0 && !transfers.has_frames()
    }

    pub(super) fn route_to(&mut self, place: Option<u32>) {
        self.rest.transfers.route_to(place);
    }

    pub(super) fn detach(&mut self) {
        self.stir().detach();
    }

    /// With `awaits_session`, the lanes stay untouched until [`begin`](Self::begin), since frames about them would
    /// come among those that begin or join the session.
    pub(super) fn allow_lanes(&mut self, supply: Supply, awaits_session: bool) {
        self.rest.supply = Some(Box::new(supply));
        if !awaits_session {
            self.begin();
        }
    }

    pub(super) fn begin(&mut self) {
        if let Some(supply) = self.rest.supply.take() {
            self.must_look = true;
            self.stir().allow_lanes(*supply);
        }
    }

    pub(super) fn adopt(&mut self, unused: &mut Self) {
        unused.begin();
        self.must_look = true;
        self.stir().adopt(&mut unused.rest.transfers);
    }

    /// Whether [`receive`](Self::receive) is needed in this turn. A turn for routed completions leaves the
    /// flag alone, since raising it brings a turn of its own.
    #[inline]
    pub(super) fn wants_turn(&mut self, cx: &Context<'_>, is_routed: bool) -> bool {
        if !is_routed && let Some(waker) = self.flag.take(cx) {
            (self.rest.waker, self.must_look) = (waker, true);
        }
        self.is_active | self.must_look
    }

    /// Returns whether any piece has completed.
    pub(super) fn receive(
        &mut self,
        routed: &mut [Routed],
        place: Option<u32>,
    ) -> Result<bool, Error> {
        let Rest {
            transfers,
            waker,
            timer,
            ..
        } = &mut *self.rest;
        let before = transfers.pieces;
        self.is_active = true;
        if transfers.has_pieces() || !routed.is_empty() && self.must_look {
            transfers.reap(routed)?;
        }
        if mem::take(&mut self.must_look) {
            *timer = None;
            transfers.attend(waker, Instant::now())?;
        }
        transfers.route_to(place);
        Ok(transfers.pieces != before)
    }

    /// The owner's frames go first, and must not keep those of transfers waiting for ever.
    pub(super) fn write_overdue(&mut self, writer: Option<Writer<'_>>) {
        if let Some(mut writer) = writer {
            self.is_overdue = !self.rest.transfers.write(&mut writer, 1);
        }
    }

    /// There is no `writer` while a session is suspended.
    pub(super) fn flush(&mut self, writer: Option<Writer<'_>>) {
        let Rest {
            transfers,
            waker,
            timer,
            ..
        } = &mut *self.rest;
        let unread = transfers.unread_events();
        transfers.post();
        if let Some(mut writer) = writer.filter(|_| transfers.has_frames()) {
            self.is_overdue = !transfers.write(&mut writer, usize::MAX);
        }
        if let Some(at) = transfers.next_timeout()
            && timer.as_ref().is_none_or(|it| it.deadline() > at)
        {
            let sleep = timer.insert(Box::pin(sleep_until(at)));
            // Nothing polls it again, so this has to register it whatever is left of the task's budget.
            if pin!(unconstrained(sleep))
                .poll(&mut Context::from_waker(waker))
                .is_ready()
            {
                waker.wake_by_ref();
            }
        }
        self.has_news = transfers.unread_events() > unread;
        self.is_active =
            transfers.has_pieces() || transfers.has_frames() || transfers.unread_events() > 0;
    }

    /// Ready when the link's loop should go round again.
    pub(super) fn poll_wait(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut self.rest.transfers {
            _ if self.has_news => Poll::Ready(()),
            transfers if transfers.has_pieces() => transfers.poll_completions(cx),
            _ => Poll::Pending,
        }
    }
}
