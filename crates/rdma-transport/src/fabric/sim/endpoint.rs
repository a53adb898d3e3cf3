//! The calls on one simulated CM id and queue pair, and the checks on each.

use std::{
    net::SocketAddr,
    sync::{Arc, MutexGuard},
    task::{Context, Poll},
    time::Duration,
};

use futures::future::BoxFuture;

use super::{
    Network, covers,
    faults::{Order, Step},
    state::{Generation, PendingRequest, Send, State},
    table::Id,
};
use crate::{
    Error,
    fabric::{Completion, Depths, Endpoint, Event, Payload, Receive, SharedCompletions},
    foreign::note_wake,
    memory::{
        Device, Slot,
        layout::{Scatter, Segments},
    },
    sync::lock,
    wire::Side,
};

/// InfiniBand's limits on private data.
const CONNECT_DATA: usize = 56;
const ACCEPT_DATA: usize = 196;
const REJECT_DATA: usize = 148;

const UNREGISTERED: &str = "the use of memory that is not registered for it";

pub(super) struct SimEndpoint {
    network: Arc<Network>,
    id: Id,
    device: Arc<Device>,
    peer: SocketAddr,
}

impl SimEndpoint {
    pub(super) fn boxed(
        network: &Arc<Network>,
        id: Id,
        device: Arc<Device>,
        peer: SocketAddr,
    ) -> Box<dyn Endpoint> {
        Box::new(Self {
            network: network.clone(),
            id,
            device,
            peer,
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.network.state)
    }

    /// The state, at a point of the poll, arm and sleep cycle where a held packet may arrive.
    fn state_in_cycle(&self) -> MutexGuard<'_, State> {
        let mut state = self.state();
        if let Some(steps) = state.faults.release_after
            && Some(state.end(self.id).side) == state.faults.hold_towards
        {
            state.faults.release_after = steps.checked_sub(1);
            if steps == 0 {
                state.faults.hold_towards = None;
                state.deliver_all();
            }
        }
        state
    }

    fn request(&self, private_data: &[u8]) -> Result<(), Error> {
        let state = &mut *self.state();
        state.faults.pass(Step::Connect)?;
        if private_data.len() > CONNECT_DATA {
            return Err(state.violation("more than 56 B of private data"));
        }
        let (socket, card) = (state.end(self.id).socket, state.end(self.id).card());
        let request = PendingRequest {
            from: self.id,
            card,
            socket,
            private_data: state.carry(private_data, CONNECT_DATA),
        };
        state.send_request(request);
        note_wake();
        Ok(())
    }

    #[cold]
    fn delay_next_send(&self, state: &mut State, delay: Duration) {
        state.end(self.id).delayed += 1;
        let (network, id) = (Arc::downgrade(&self.network), self.id);
        let arrival = tokio::time::sleep(delay);
        tokio::spawn(async move {
            arrival.await;
            let network = network.upgrade()?;
            let mut state = lock(&network.state);
            state.ends.get_mut(id)?.delayed -= 1;
            state.deliver(id);
            Some(())
        });
    }

    /// One that is refused is dropped outside the lock.
    fn post(&self, receive: Receive) -> Result<(), Error> {
        let state = &mut *self.state();
        let end = state.end(self.id);
        end.receives_outstanding += 1;
        let Some(depths) = end
            .depths
            .filter(|it| end.receives_outstanding <= it.receive)
        else {
            return Err(state.violation("a receive on a full receive queue"));
        };
        let most = depths.segments.map_or(0, |it| it.1);
        let fault = match &receive {
            Receive::Piece(piece) => check_list(piece.segments(), most, end.generation, true),
            Receive::Slot(slot) => {
                (!covers(&slot.key, end.generation, &*slot.buffer, true)).then_some(UNREGISTERED)
            }
        };
        if let Some(fault) = fault {
            return Err(state.violation(fault));
        }
        end.receives.push_back(receive);
        Ok(())
    }

    /// Checks one SEND, and puts it on the wire.
    fn enqueue(&self, state: &mut State, send: Send) -> Result<(), Error> {
        let end = state.end(self.id);
        let (side, number, card) = (end.side, end.sends_posted, end.card());
        let breaks = state.faults.breaks((side, card), number, send.len);
        if let Some(delay) = state.faults.delay_on(card) {
            self.delay_next_send(state, delay);
        }
        let end = state.end(self.id);
        let most = end.depths.and_then(|it| it.segments).map_or(0, |it| it.0);
        let fault = match &send.payload {
            None => None,
            Some(Payload::Piece(piece)) => {
                check_list(piece.segments(), most, end.generation, false)
            }
            Some(Payload::Slot { slot, len }) => {
                (!covers(&slot.key, end.generation, &slot.buffer[..*len], false))
                    .then_some(UNREGISTERED)
            }
        };
        let offence = match end.depths {
            _ if !end.saw_established => "a send before ESTABLISHED",
            _ if end.side == Side::Passive && !end.has_received => "a passive side sending first",
            _ if send.len == 0 => "a send of zero length",
            _ if fault.is_some() => fault.unwrap_or_default(),
            Some(depths) if end.sends_outstanding < depths.send => {
                if breaks {
                    end.fail("RETRY_EXC_ERR");
                }
                end.sends_outstanding += 1;
                end.sends_posted += 1;
                end.on_the_wire.push_back(send);
                return Ok(());
            }
            _ => "a send on a full send queue",
        };
        Err(state.violation(offence))
    }
}

/// What is wrong with a piece's segments, of which there may be `most`.
fn check_list(
    segments: Segments<'_>,
    most: usize,
    generation: Generation,
    for_writing: bool,
) -> Option<&'static str> {
    let is_covered = |(key, group): (_, Segments<'_>)| {
        group
            .ranges()
            .all(|bytes| covers(key, generation, bytes, for_writing))
    };
    if !segments.by_key().all(is_covered) {
        return Some(UNREGISTERED);
    }
    (segments.ranges().count() > most).then_some("more segments than the queue pair has")
}

impl Endpoint for SimEndpoint {
    fn device(&self) -> &Arc<Device> {
        &self.device
    }

    fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    fn local_addr(&self) -> SocketAddr {
        SocketAddr::new(self.peer.ip(), 0)
    }

    fn create_queue_pair(
        &mut self,
        depths: Depths,
        _: Option<&dyn SharedCompletions>,
    ) -> Result<usize, Error> {
        let state = &mut *self.state();
        state.faults.pass(Step::CompletionQueue)?;
        state.faults.pass(Step::QueuePair)?;
        // With each queue held to its depth, a CQ of their sum cannot overflow.
        if depths.send + depths.receive > self.device.limits.max_completions
            || depths.send.max(depths.receive) > self.device.limits.max_queue_depth
            || depths
                .segments
                .is_some_and(|it| Some(it) != self.device.limits.segments)
        {
            return Err(state.violation("queues larger than the device allows"));
        }
        state.end(self.id).depths = Some(depths);
        Ok(state.hardware.inline)
    }

    fn connect(
        self: Box<Self>,
        private_data: Vec<u8>,
    ) -> BoxFuture<'static, Result<Box<dyn Endpoint>, Error>> {
        Box::pin(async move {
            self.request(&private_data)?;
            Ok(self as Box<dyn Endpoint>)
        })
    }

    fn accept(&mut self, private_data: &[u8]) -> Result<(), Error> {
        let state = &mut *self.state();
        state.faults.pass(Step::Accept)?;
        let order = state.faults.draw_order();
        let answer = Event::Established {
            private_data: state.carry(private_data, ACCEPT_DATA),
        };
        let own = Event::Established {
            private_data: Vec::new(),
        };
        let end = state.end(self.id);
        end.accepted = true;
        let (active, card) = (end.peer, end.card());
        let partition = state.faults.silences(card);
        match (state.reachable(active), order) {
            (None, _) if partition => {}
            (None, _) => state.reject(self.id, Vec::new(), 4),
            (Some(active), Order::PassiveFirst) => {
                active.withheld = Some((order, answer));
                state.end(self.id).push_event(own);
            }
            (Some(active), _) => {
                active.push_event(answer);
                state.end(self.id).withheld = Some((order, own));
            }
        }
        Ok(())
    }

    fn reject(self: Box<Self>, private_data: &[u8]) {
        let state = &mut *self.state();
        let private_data = state.faults.padded(private_data, REJECT_DATA);
        if let Some(active) = state.end(self.id).peer.take() {
            state.reject(active, private_data, 28);
        }
    }

    fn notify_established(&mut self) {
        self.state()
            .end(self.id)
            .release_established(Order::DataFirst);
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Event> {
        let state = &mut *self.state();
        let end = state.end(self.id);
        let Some(event) = end.events.pop_front() else {
            end.event_waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        if let Event::Established { .. } = event {
            end.saw_established = true;
            let (peer, order) = match end.side {
                Side::Active => (end.peer, Order::ActiveFirst),
                Side::Passive => (end.peer, Order::PassiveFirst),
            };
            if let Some(peer) = state.reachable(peer) {
                peer.release_established(order);
            }
        }
        Poll::Ready(event)
    }

    fn post_receives(&mut self, slots: &mut Vec<Slot>) -> Result<(), Error> {
        self.state().faults.pass(Step::PostReceive)?;
        slots
            .drain(..)
            .try_for_each(|it| self.post(Receive::Slot(it)))
    }

    fn post_pieces(&mut self, pieces: &mut Vec<Scatter>) -> Result<(), Error> {
        self.state().faults.pass(Step::PostReceive)?;
        pieces
            .drain(..)
            .try_for_each(|it| self.post(Receive::Piece(it)))
    }

    fn post_sends(&mut self, payloads: &mut Vec<Payload>, signal: bool) -> Result<(), Error> {
        let state = &mut *self.state();
        let count = payloads.len();
        for (number, payload) in (1..).zip(payloads.drain(..)) {
            let send = Send {
                len: match &payload {
                    Payload::Piece(piece) => piece.segments().len(),
                    Payload::Slot { len, .. } => *len,
                },
                payload: Some(payload),
                signal: signal && number == count,
            };
            self.enqueue(state, send)?;
        }
        state.deliver(self.id);
        state.faults.pass(Step::PostSend)
    }

    fn post_inline(&mut self, bytes: &[u8], signal: bool) -> Result<(), Error> {
        let state = &mut *self.state();
        let send = Send {
            payload: None,
            len: bytes.len(),
            signal,
        };
        self.enqueue(state, send)?;
        state.end(self.id).inline.extend(bytes);
        state.deliver(self.id);
        state.faults.pass(Step::PostSend)
    }

    fn reap(&mut self, completions: &mut Vec<Completion>) -> Result<(), Error> {
        let state = &mut *self.state_in_cycle();
        let batch = state.faults.draw_batch();
        let end = state.end(self.id);
        for _ in 0..batch {
            let Some(completion) = end.completions.pop_front().transpose()? else {
                break;
            };
            match completion {
                Completion::Received { .. } | Completion::Landed(_) => {
                    end.receives_outstanding -= 1
                }
                Completion::Sent(_) => end.sends_outstanding -= 1,
                Completion::SentInline(count) => end.sends_outstanding -= count,
            }
            completions.push(completion);
        }
        Ok(())
    }

    fn arm(&mut self) -> Result<(), Error> {
        self.state_in_cycle().end(self.id).armed = true;
        Ok(())
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let mut state = self.state_in_cycle();
        let end = state.end(self.id);
        if std::mem::take(&mut end.notified) {
            return Poll::Ready(Ok(()));
        }
        end.completion_waker = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for SimEndpoint {
    fn drop(&mut self) {
        let end = self.state().destroy(self.id);
        drop(end);
    }
}
