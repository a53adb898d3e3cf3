//! The ends of a simulated network, and how packets and events pass between them.

use std::{
    collections::VecDeque,
    io::Read,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::Waker,
};

use bytes::BufMut;

use super::{
    faults::{Faults, Hardware, Incident, Order},
    table::{Id, Table},
};
use crate::{
    Error, ErrorKind,
    fabric::{Completion, Depths, Event, Payload, Receive},
    memory::Device,
    wire::Side,
};

#[derive(Default)]
pub(crate) struct State {
    pub(crate) faults: Faults,
    pub(crate) hardware: Hardware,
    /// As many as have been used.
    pub(crate) cards: Vec<CardState>,
    pub(crate) listener: Option<Listening>,
    /// Those that will be sent again.
    unheard: Vec<PendingRequest>,
    pub(crate) ends: Table<End>,
    pub(crate) attempts: usize,
    pub(crate) violations: Vec<String>,
    pub(crate) meddler: Option<Meddler>,
}

#[derive(Default)]
pub(crate) struct CardState {
    pub(crate) device: Option<Arc<Device>>,
    pub(crate) is_unplugged: bool,
    removals: u64,
}

/// A card, and how often it has been removed. A key is good for one.
pub(super) type Generation = (usize, u64);

/// Sees, and may change, what is carried.
pub(crate) type Meddler = Box<dyn FnMut(&mut [u8]) + std::marker::Send>;

#[derive(Default)]
pub(crate) struct Listening {
    pub(super) requests: VecDeque<PendingRequest>,
    pub(super) waker: Option<Waker>,
    pub(super) failure: Option<Error>,
}

pub(super) struct PendingRequest {
    pub(super) from: Id,
    pub(super) card: usize,
    pub(super) socket: SocketAddr,
    pub(super) private_data: Vec<u8>,
}

/// A CM id and its queue pair.
pub(crate) struct End {
    pub(crate) side: Side,
    pub(super) socket: SocketAddr,
    pub(super) generation: Generation,
    pub(super) peer: Option<Id>,
    pub(crate) depths: Option<Depths>,
    pub(super) events: VecDeque<Event>,
    pub(super) event_waker: Option<Waker>,
    /// ESTABLISHED, until the order of events lets it through.
    pub(super) withheld: Option<(Order, Event)>,
    pub(super) accepted: bool,
    pub(super) saw_established: bool,
    pub(super) has_received: bool,
    /// In the error state: nothing more is sent or received.
    pub(super) broken: bool,
    pub(super) receives: VecDeque<Receive>,
    pub(super) receives_outstanding: usize,
    pub(super) on_the_wire: VecDeque<Send>,
    /// How many of the last SENDs on the wire are still being delayed.
    pub(super) delayed: usize,
    pub(super) delivered: VecDeque<Send>,
    pub(super) sends_outstanding: usize,
    pub(super) sends_posted: usize,
    /// The bytes of the inline SENDs on the wire.
    pub(super) inline: VecDeque<u8>,
    pub(super) completions: VecDeque<Result<Completion, Error>>,
    pub(super) armed: bool,
    pub(super) notified: bool,
    pub(super) completion_waker: Option<Waker>,
}

pub(super) struct Send {
    pub(super) payload: Option<Payload>,
    pub(super) len: usize,
    pub(super) signal: bool,
}

impl End {
    pub(crate) fn card(&self) -> usize {
        self.generation.0
    }

    pub(super) fn push_event(&mut self, event: Event) {
        self.events.push_back(event);
        self.event_waker.take().into_iter().for_each(Waker::wake);
    }

    fn complete(&mut self, completion: Result<Completion, Error>) {
        self.completions.push_back(completion);
        if std::mem::take(&mut self.armed) {
            self.notified = true;
            self.completion_waker
                .take()
                .into_iter()
                .for_each(Waker::wake);
        }
    }

    pub(super) fn fail(&mut self, status: &str) {
        if !std::mem::replace(&mut self.broken, true) {
            let text = format!("a work request failed with {status}");
            self.complete(Err(Error::new(ErrorKind::Disconnected, text)));
        }
    }

    pub(super) fn release_established(&mut self, order: Order) {
        if let Some((_, event)) = self.withheld.take_if(|(held, _)| *held == order) {
            self.push_event(event);
        }
    }

    /// Reports the delivered SENDs up to the last signalled one.
    fn report_sends(&mut self) {
        let reportable = self.delivered.iter().rposition(|send| send.signal);
        for _ in 0..reportable.map_or(0, |last| last + 1) {
            let payload = self.delivered.pop_front().and_then(|send| send.payload);
            self.complete(Ok(
                payload.map_or(Completion::SentInline(1), Completion::Sent)
            ));
        }
    }
}

fn rejection(status: i32) -> Error {
    let (kind, meaning) = match status {
        8 => (ErrorKind::NotListening, "nothing is listening there"),
        10 => (ErrorKind::Stale, "a stale connection"),
        4 => (ErrorKind::Disconnected, "the peer abandoned the attempt"),
        _ => (
            ErrorKind::Rejected(crate::RejectReason::Unspecified),
            "refused by the peer",
        ),
    };
    Error::new(kind, format!("rejected with status {status}: {meaning}"))
}

impl State {
    pub(crate) fn card(&mut self, card: usize) -> &mut CardState {
        let count = self.cards.len().max(card + 1);
        self.cards.resize_with(count, CardState::default);
        &mut self.cards[card]
    }

    pub(super) fn generation(&mut self, card: usize) -> Generation {
        (card, self.card(card).removals)
    }

    pub(super) fn plugged(&self) -> Vec<usize> {
        let is_gone = |card: &usize| self.cards.get(*card).is_some_and(|it| it.is_unplugged);
        Vec::from_iter((0..self.hardware.cards).filter(|it| !is_gone(it)))
    }

    pub(super) fn add_end(&mut self, side: Side, host: IpAddr, card: usize) -> Id {
        let generation = self.generation(card);
        self.ends.insert(|id| End {
            side,
            socket: SocketAddr::new(host, id.serial as u16),
            generation,
            peer: None,
            depths: None,
            events: VecDeque::new(),
            event_waker: None,
            withheld: None,
            accepted: false,
            saw_established: false,
            has_received: false,
            broken: false,
            receives: VecDeque::new(),
            receives_outstanding: 0,
            on_the_wire: VecDeque::new(),
            delayed: 0,
            delivered: VecDeque::new(),
            sends_outstanding: 0,
            sends_posted: 0,
            inline: VecDeque::new(),
            completions: VecDeque::new(),
            armed: false,
            notified: false,
            completion_waker: None,
        })
    }

    pub(super) fn add_passive_end(&mut self, active: Id, card: usize) -> Id {
        let id = self.add_end(Side::Passive, super::address_of(card), card);
        self.end(id).peer = Some(active);
        if let Some(active) = self.ends.get_mut(active) {
            active.peer = Some(id);
        }
        id
    }

    pub(super) fn end(&mut self, id: Id) -> &mut End {
        self.ends.get_mut(id).expect("an endpoint keeps its end")
    }

    /// The end that a CM packet for `id` would reach now.
    pub(super) fn reachable(&mut self, id: Option<Id>) -> Option<&mut End> {
        self.ends
            .get_mut(id?)
            .filter(|it| !self.faults.silences(it.card()))
    }

    pub(super) fn send_request(&mut self, request: PendingRequest) {
        let is_unheard = self.faults.silences(request.card) || self.faults.ignore_requests;
        match (&mut self.faults.reject, &mut self.listener) {
            _ if is_unheard && self.faults.resend_requests => self.unheard.push(request),
            _ if is_unheard => {}
            (Some((status, times)), _) if *times > 0 => {
                *times -= 1;
                let status = *status;
                self.reject(request.from, Vec::new(), status);
            }
            (_, None) => self.reject(request.from, Vec::new(), 8),
            (_, Some(listener)) => {
                listener.requests.push_back(request);
                listener.waker.take().into_iter().for_each(Waker::wake);
            }
        }
    }

    pub(super) fn reject(&mut self, id: Id, private_data: Vec<u8>, status: i32) {
        if let Some(end) = self.reachable(Some(id)) {
            end.push_event(Event::Rejected {
                private_data,
                error: rejection(status),
            });
        }
    }

    /// What arrives of the private data of a connect or an accept.
    pub(super) fn carry(&mut self, private_data: &[u8], len: usize) -> Vec<u8> {
        let mut bytes = self.faults.padded(private_data, len);
        if let Some(meddler) = &mut self.meddler {
            meddler(&mut bytes);
        }
        bytes
    }

    pub(super) fn violation(&mut self, what: &str) -> Error {
        self.violations.push(what.to_owned());
        Error::new(ErrorKind::Io, format!("the simulation forbids {what}"))
    }

    /// Removes an end, and tells its peer. The caller drops it outside the lock.
    pub(super) fn destroy(&mut self, id: Id) -> Option<End> {
        let end = self.ends.remove(id)?;
        self.unheard.retain(|it| it.from != id);
        match (end.peer, end.side) {
            (None, _) => {}
            (Some(peer), Side::Passive) if !end.accepted => self.reject(peer, Vec::new(), 28),
            (Some(peer), Side::Active) if !end.saw_established => self.reject(peer, Vec::new(), 4),
            (peer, _) => {
                if let Some(peer) = self.reachable(peer) {
                    peer.push_event(Event::Disconnected);
                }
            }
        }
        Some(end)
    }

    /// Moves on whatever the faults no longer hold back.
    pub(crate) fn deliver_all(&mut self) {
        for request in std::mem::take(&mut self.unheard) {
            self.send_request(request);
        }
        for id in self.ends.ids(|_| true) {
            self.deliver(id);
        }
    }

    pub(super) fn deliver(&mut self, id: Id) {
        let Self {
            ends,
            faults,
            violations,
            meddler,
            ..
        } = self;
        let peer = ends.get_mut(id).and_then(|end| end.peer);
        let [Some(from), mut to] = ends.pair(id, peer) else {
            return;
        };
        let held = faults.silences(from.card())
            || faults.hold_towards.is_some_and(|side| side != from.side)
            || faults.overlook_hello && from.side == Side::Active && from.sends_posted == 1;
        let is_piece = |send: &Send| matches!(send.payload, Some(Payload::Piece(_)));
        while !held
            && !from.broken
            && from.on_the_wire.len() > from.delayed
            && let Some(send) = from
                .on_the_wire
                .pop_front_if(|send| !(faults.hold_pieces && is_piece(send)))
        {
            match to.as_deref_mut().filter(|to| !to.broken) {
                Some(to) => land(from, to, &send, violations, meddler),
                None => from.fail("RETRY_EXC_ERR"),
            }
            from.delivered.push_back(send);
        }
        if !faults.hold_send_completions && !from.broken {
            from.report_sends();
        }
    }

    pub(crate) fn inflict(&mut self, id: Id, incident: Incident) {
        let Some(end) = self.ends.get_mut(id) else {
            return;
        };
        let failed = |kind, text: &str| Event::Failed(Error::new(kind, text));
        match incident {
            Incident::FailedCompletion => end.fail("RETRY_EXC_ERR"),
            Incident::Disconnected => end.push_event(Event::Disconnected),
            Incident::Unreachable => {
                end.push_event(failed(ErrorKind::Unreachable, "the peer is UNREACHABLE"));
            }
            Incident::Rejected(status) => end.push_event(Event::Rejected {
                private_data: Vec::new(),
                error: rejection(status),
            }),
            Incident::Crash => {
                (end.peer, end.broken) = (None, true);
                end.push_event(failed(ErrorKind::Disconnected, "this host crashed"));
            }
        }
    }

    /// Removes a card. The caller retires it outside the lock. The listener is a wildcard, and fails with the last.
    pub(crate) fn unplug(&mut self, card: usize) -> Option<Arc<Device>> {
        let removed = || Error::new(ErrorKind::DeviceRemoved, "the device was removed");
        self.card(card).is_unplugged = true;
        self.card(card).removals += 1;
        for id in self.ends.ids(|it| it.card() == card) {
            let end = self.end(id);
            end.broken = true;
            end.push_event(Event::Failed(removed()));
        }
        let is_last = self.plugged().is_empty();
        if let Some(listener) = self.listener.as_mut().filter(|_| is_last) {
            listener.failure = Some(removed());
            listener.waker.take().into_iter().for_each(Waker::wake);
        }
        self.card(card).device.take()
    }
}

/// mlx5 delivers up to this much inside a completion, from where the CPU copies it.
const SCATTERED_BY_CPU: usize = 64;

/// Puts one SEND into the first posted receive.
fn land(
    from: &mut End,
    to: &mut End,
    send: &Send,
    violations: &mut Vec<String>,
    meddler: &mut Option<Meddler>,
) {
    let (len, is_watched) = (send.len, meddler.is_some());
    let fits = |receive: &mut Receive| match receive {
        Receive::Slot(slot) => slot.buffer.len() >= len,
        Receive::Piece(piece) => piece.segments().len() >= len,
    };
    let Some(mut receive) = to.receives.pop_front_if(fits) else {
        if to.receives.is_empty() {
            violations.push("a send with no receive posted".to_owned());
            return from.fail("RNR_RETRY_EXC_ERR");
        }
        to.fail("LOC_LEN_ERR");
        return from.fail("REM_INV_REQ_ERR");
    };
    if matches!(&receive, Receive::Piece(space) if len <= SCATTERED_BY_CPU && space.reaches_device(len))
    {
        violations
            .push("a receive so small that the CPU would write it to device memory".to_owned());
    }
    let mut write = |target: &mut [u8]| {
        match &send.payload {
            Some(Payload::Piece(piece)) => {
                let mut rest = &mut *target;
                piece.chunks().for_each(|chunk| rest.put_slice(&chunk));
            }
            Some(packet) => target.copy_from_slice(packet.bytes()),
            None => from.inline.read_exact(target).expect("the bytes were kept"),
        }
        meddler.iter_mut().for_each(|meddler| meddler(target));
    };
    match (&mut receive, &send.payload) {
        (Receive::Slot(slot), _) => write(&mut slot.buffer[..len]),
        (Receive::Piece(space), Some(Payload::Piece(piece))) if !is_watched => {
            space.fill(piece.chunks());
        }
        (Receive::Piece(space), _) => {
            let mut bytes = vec![0; len];
            write(&mut bytes);
            space.fill([&bytes[..]].into_iter());
        }
    }
    to.has_received = true;
    to.complete(Ok(receive.into_completion(len)));
}
