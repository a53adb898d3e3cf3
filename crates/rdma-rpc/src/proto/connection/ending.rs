//! Draining, and the loss of the connection.

use super::{Phase, Protocol};
use crate::{
    Error, ErrorKind, RejectReason, Status,
    proto::{
        Ending, Event, Retry, Side, Unusable,
        call_state::CallState,
        role::{Client, Role},
        timers::Timers,
    },
    wire::frame::ControlFrame,
};

impl Protocol {
    /// Takes no more calls. A server tells its client so.
    pub(crate) fn drain(&mut self) {
        if let Phase::Open = self.phase {
            self.phase = Phase::Draining;
            if self.role.side() == Side::Server {
                self.output.send(ControlFrame::GoAway);
            }
        }
        self.output.want_driver();
    }

    pub(crate) fn is_draining(&self) -> bool {
        matches!(self.phase, Phase::Draining)
    }

    /// Whether a client that takes no more calls has nothing left to do. A server waits for the
    /// client to close, since a call may be crossing its GOAWAY.
    pub(crate) fn has_drained(&self) -> bool {
        self.is_draining()
            && self.role.side() == Side::Client
            && self.calls.in_flight() == 0
            && self.outgoing.len() == 0
            && self.incoming.are_all_settled()
            && self.output.backlog() == (0, 0)
    }

    /// The server is shutting down.
    pub(super) fn on_go_away(&mut self) {
        let kind = ErrorKind::Rejected(RejectReason::Draining);
        self.step_aside(Error::new(kind, "the server is shutting down"));
    }

    /// A client takes no more calls, and gives up those that have not left.
    pub(crate) fn step_aside(&mut self, cause: Error) {
        self.drain();
        let has_not_left = |state| matches!(state, CallState::Waiting | CallState::Queued { .. });
        self.fail_calls(&Status::from(cause.clone()), has_not_left);
        self.report_unusable(cause);
    }

    /// The connection is gone.
    pub(crate) fn close(&mut self, cause: &Error) {
        if let Phase::Closed(_) = self.phase {
            return;
        }
        let status = Status::unavailable(format!("the connection was lost: {cause}"));
        let status = status.caused_by(cause.clone());
        self.phase = Phase::Closed(status.clone());
        self.output.close();
        let offers = self.incoming.ids();
        let awaiting = Vec::from_iter(
            offers
                .iter()
                .filter_map(|id| self.incoming.call_that_awaits(*id)),
        );
        for id in offers {
            (self.incoming).abandon(id, Ending::Lost, &mut self.timers, &mut self.output);
        }
        for key in awaiting {
            self.fail_landing_messages(key, &status, Retry::IfIdempotent);
        }
        self.fail_calls(&status, |state| state != CallState::Closed);
        for id in self.outgoing.ids() {
            self.remove_outgoing(id, Ending::Lost);
        }
        self.timers = Timers::default();
        self.report_unusable(cause.clone());
    }

    /// Fails every call, with no second attempt.
    pub(crate) fn abort_all(&mut self, status: &Status) {
        for key in self.calls.keys_where(|state| !state.is_over()) {
            self.abort(key, status.clone());
        }
    }

    fn fail_calls(&mut self, status: &Status, chosen: fn(CallState) -> bool) {
        for key in self.calls.keys_where(chosen) {
            if let Some(call) = self.calls.live(key) {
                let may_have_run = call.state.is_known_to_peer();
                call.code = status.code();
                call.recv.end = Some(Err(status.clone().ran(may_have_run)));
                call.retry = match may_have_run {
                    true => Retry::IfIdempotent,
                    false => Retry::Safe,
                };
            }
            self.close_call(key);
        }
    }

    fn report_unusable(&mut self, cause: Error) {
        if let Role::Client(Client { answered, .. }) = self.role {
            let unusable = Box::new(Unusable { cause, answered });
            self.output.event(Event::Unusable(unusable));
        }
    }

    /// Why the connection is gone, if it is.
    pub(super) fn loss(&self) -> Option<Status> {
        match &self.phase {
            Phase::Closed(status) => Some(status.clone()),
            _ => None,
        }
    }
}
