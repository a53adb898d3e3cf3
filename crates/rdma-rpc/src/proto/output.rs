//! What the state machine has to say to its owner, to the link and to the peer.

use std::collections::VecDeque;

use rdma_transport::link::{Accept, Footprint, Offer};

use super::{Key, Purpose, Ticket};
use crate::{
    Code, Error, Method, Status,
    copies::Copied,
    memory::{Source, Target},
    receipt::{Delivery, Reporter},
    wire::frame::ControlFrame,
};

/// Something for the owner to do once it has let go of its lock.
pub(crate) enum Event {
    /// A read that found nothing should be tried again.
    Readable(Key),
    /// A sender that had to wait should look again.
    Writable(Key),
    /// An incoming attachment has arrived, or never will.
    AttachmentSettled(Ticket),
    /// What became of an attachment of ours that has a receipt.
    Delivered(Reporter, Delivery),
    /// A call that was [watched](super::Protocol::watch) has been answered, or is no longer remembered.
    Finished(Key),
    /// Dropping this may run a user's code.
    Discard(Box<dyn Send>),
    /// An attachment or a large message does not move in place.
    Copied(Copied),
    Unusable(Box<Unusable>),
    Report(Box<Report>),
}

/// Why a client's connection takes no more calls.
pub(crate) struct Unusable {
    pub(crate) cause: Error,
    /// Whether the server ever saw a call through on it.
    pub(crate) answered: bool,
}

/// What the metrics count.
#[derive(Debug)]
pub(crate) enum Report {
    Began(Key, Method),
    Ended(Key, Code),
    TurnedAway(Method, Code),
    AttachmentCopied,
    /// A transfer of this call has been offered, with its size.
    Offered(Transfer, Key, Purpose, usize),
    Resolved(Transfer, Ending),
}

/// A transfer, by the id of its offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Transfer {
    Sent(u32),
    Received(u32),
}

/// How a transfer has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Completed,
    /// By its receiver.
    Declined,
    /// By its sender.
    Withdrawn,
    /// At its call's deadline, or this side's `offer_timeout`.
    TimedOut,
    /// By a server that was out of memory.
    Evicted,
    /// Its device memory could not be copied.
    Failed,
    /// With its connection.
    Lost,
}

impl Ending {
    /// For a transfer whose call has failed with `status`.
    pub(crate) fn of(status: &Status, otherwise: Self) -> Self {
        match status.code() {
            Code::DeadlineExceeded => Self::TimedOut,
            _ => otherwise,
        }
    }
}

/// A call to make on the link, in order. Each is named after its method there.
pub(crate) enum TransferCommand {
    Prepare(u32, Source, Option<u32>),
    Discard(u32),
    Withdraw(u32, u8),
    WithdrawIfIdle(u32),
    Accept(Offer, Target, Accept),
    AcceptExpected(Offer),
    Decline(u32),
    Expect(u32, Target),
    Forget(u32),
}

#[derive(Default)]
pub(crate) struct Output {
    events: VecDeque<Event>,
    /// Each stands for an [`Event::Readable`], which is what nearly all events are.
    readable: Vec<Key>,
    /// Written before anything else. That keeps one for an old call ahead of its id's next OPEN.
    control: VecDeque<ControlFrame>,
    commands: Vec<TransferCommand>,
    wants_driver: bool,
    wants_reports: bool,
    closed: bool,
}

impl Output {
    pub(crate) fn new(wants_reports: bool) -> Self {
        Self {
            wants_reports,
            ..Self::default()
        }
    }

    pub(crate) fn event(&mut self, event: Event) {
        self.events.push_back(event);
    }

    pub(crate) fn readable(&mut self, key: Key) {
        self.readable.push(key);
    }

    /// Takes those events out, ahead of the others.
    pub(crate) fn take_readable(&mut self, mut each: impl FnMut(Key)) {
        self.readable.iter().for_each(|key| each(*key));
        self.readable.clear();
    }

    pub(super) fn trace(&self, footprint: &mut Footprint) {
        footprint.add_first(&self.readable);
    }

    pub(crate) fn discard(&mut self, value: impl Send + 'static) {
        self.event(Event::Discard(Box::new(value)));
    }

    #[inline]
    pub(crate) fn report(&mut self, report: impl FnOnce() -> Report) {
        if self.wants_reports {
            self.event(Event::Report(Box::new(report())));
        }
    }

    pub(crate) fn send(&mut self, frame: ControlFrame) {
        if !self.closed {
            self.control.push_back(frame);
            self.wants_driver = true;
        }
    }

    pub(crate) fn command(&mut self, command: TransferCommand) {
        match self.closed {
            true => self.discard(command),
            false => self.commands.push(command),
        }
        self.wants_driver = true;
    }

    pub(crate) fn want_driver(&mut self) {
        self.wants_driver = true;
    }

    pub(crate) fn take_wants_driver(&mut self) -> bool {
        std::mem::take(&mut self.wants_driver)
    }

    pub(crate) fn has_events(&self) -> bool {
        self.events.len() | self.readable.len() != 0
    }

    pub(crate) fn next_event(&mut self) -> Option<Event> {
        let readable = || self.readable.pop().map(Event::Readable);
        self.events.pop_front().or_else(readable)
    }

    pub(crate) fn take_commands(&mut self, into: &mut Vec<TransferCommand>) {
        if !self.commands.is_empty() {
            into.append(&mut self.commands);
        }
    }

    pub(crate) fn next_control_frame(&self) -> Option<&ControlFrame> {
        self.control.front()
    }

    pub(crate) fn control_frame_written(&mut self) {
        self.control.pop_front();
    }

    /// Control frames and commands that have yet to be carried out.
    pub(crate) fn backlog(&self) -> (usize, usize) {
        (self.control.len(), self.commands.len())
    }

    /// Nothing more reaches the link or the peer.
    pub(crate) fn close(&mut self) {
        self.closed = true;
        self.control.clear();
        let commands = std::mem::take(&mut self.commands);
        self.discard(commands);
    }
}
