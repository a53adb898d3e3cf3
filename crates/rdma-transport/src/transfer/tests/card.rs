//! Lanes on which nothing happens until a test says so.

use std::{
    collections::VecDeque,
    future::poll_fn,
    net::SocketAddr,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use futures::future::BoxFuture;

use crate::{
    Error, ErrorKind,
    fabric::{
        Completion, Depths, Endpoint, Event, Payload, SharedCompletions, armed_queue::ArmedQueue,
    },
    memory::{Device, Limits, Slot, Unregistered, layout::Scatter},
    stats::Counters,
    sync::lock,
    transfer::{
        lane::{Opened, Opener, Opening, Role},
        lanes::{RailSetup, Supply},
    },
    wire::transfer::TransferFrame,
};

/// One lane's two queue pairs: the client's, and the server's.
#[derive(Default)]
pub(super) struct Cable {
    pub(super) ends: [End; 2],
    is_dialled: bool,
    /// A piece has found no receive, or one too short.
    pub(super) was_misused: bool,
}

#[derive(Default)]
pub(super) struct End {
    pub(super) sends: VecDeque<Payload>,
    pub(super) receives: VecDeque<Scatter>,
    completions: Vec<Completion>,
    /// Its owner has let go. As on a card, it works on until it is [destroyed](Cable::destroy).
    pub(super) is_dropped: bool,
    pub(super) has_failed: bool,
}

/// Every lane that there has been, in order.
#[derive(Default)]
pub(super) struct Network {
    pub(super) cables: Vec<Cable>,
    pub(super) refuses: bool,
}

impl Cable {
    /// Moves the next piece from this side. Returns false if there is none that can move.
    pub(super) fn carry(&mut self, from: usize) -> bool {
        let [own, peer] = self.ends.get_disjoint_mut([from, 1 - from]).unwrap();
        let Some(Payload::Piece(piece)) = own.sends.pop_front_if(|_| !peer.has_failed) else {
            return false;
        };
        let len = piece.segments().len();
        let Some(mut receive) = peer.receives.pop_front_if(|it| len <= it.segments().len()) else {
            (own.has_failed, peer.has_failed, self.was_misused) = (true, true, true);
            return false;
        };
        assert!(len > 64 || !receive.reaches_device(len));
        receive.fill(piece.chunks());
        receive.on_landed(len);
        peer.completions.push(Completion::Landed(len));
        own.completions
            .push(Completion::Sent(Payload::Piece(piece)));
        true
    }

    /// Releases the memory of each end that has been dropped.
    pub(super) fn destroy(&mut self) {
        for end in self.ends.iter_mut().filter(|end| end.is_dropped) {
            *end = End {
                is_dropped: true,
                has_failed: true,
                ..End::default()
            };
        }
    }
}

/// One side of a link.
#[derive(Clone)]
struct Host {
    network: Arc<Mutex<Network>>,
    side: usize,
    segments: (usize, usize),
    /// How many further rails a client has yet to ask for.
    rails: u32,
}

/// A side's way to lanes on this many further `rails`, each on a card of its own with these limits on segments.
pub(super) fn connect(
    network: &Arc<Mutex<Network>>,
    side: usize,
    segments: (usize, usize),
    rails: u32,
) -> Supply {
    let network = network.clone();
    let host = Host {
        network,
        side,
        segments,
        rails: rails * u32::from(side == 0),
    };
    let (device, last) = (
        host.card(),
        lock(&host.network).cables.len().wrapping_sub(1),
    );
    Supply {
        first: host.open(
            device.clone(),
            if side == 0 { last } else { host.add_cable() },
        ),
        opener: host.opener_on(device.clone()),
        device,
        rails: (rails > 0).then(|| Box::new(host) as _),
    }
}

impl Host {
    fn card(&self) -> Arc<Device> {
        let limits = Limits {
            max_queue_depth: 1 << 10,
            max_completions: 1 << 11,
            default_slot_size: 4096,
            segments: Some(self.segments),
            page_size: 1,
            numa_node: None,
        };
        Device::new("test", limits, Arc::default(), Arc::new(Unregistered))
    }

    fn add_cable(&self) -> usize {
        let cables = &mut lock(&self.network).cables;
        cables.push(Cable::default());
        cables.len() - 1
    }

    fn open(&self, device: Arc<Device>, cable: usize) -> Opening {
        let (network, side) = (self.network.clone(), self.side);
        Box::pin(poll_fn(move |_| {
            let Network { cables, refuses } = &mut *lock(&network);
            if side == 0 && (*refuses || cables.get(cable).is_none_or(|it| it.is_dialled)) {
                return Poll::Ready(Err(Error::new(ErrorKind::Io, "refused")));
            }
            cables[cable].is_dialled |= side == 0;
            if !cables[cable].is_dialled {
                return Poll::Pending;
            }
            let (network, device) = (network.clone(), device.clone());
            let queue = ArmedQueue::new(Box::new(Port {
                network,
                device,
                cable,
                side,
            }));
            Poll::Ready(Ok(Opened {
                queue,
                lease: None,
                reactor: None,
            }))
        }))
    }

    fn opener_on(&self, device: Arc<Device>) -> Opener {
        let host = self.clone();
        let role = match self.side {
            0 => Role::Dial(Box::new(move |token| {
                host.open(device.clone(), u128::from_le_bytes(token) as usize)
            })),
            _ => Role::Invite(Box::new(move || {
                let cable = host.add_cable();
                Some((
                    (cable as u128).to_le_bytes(),
                    host.open(device.clone(), cable),
                ))
            })),
        };
        let patience = Duration::from_secs(5);
        Opener { role, patience }
    }
}

impl RailSetup for Host {
    fn poll_news(&mut self, _: &mut Context<'_>, _: &Counters) -> Poll<TransferFrame> {
        match std::mem::take(&mut self.rails) {
            0 => Poll::Pending,
            count => Poll::Ready(TransferFrame::Rails { count }),
        }
    }

    fn opener(&self) -> Opener {
        self.opener_on(self.card())
    }
}

struct Port {
    network: Arc<Mutex<Network>>,
    device: Arc<Device>,
    cable: usize,
    side: usize,
}

impl Port {
    fn with<T>(&self, act: impl FnOnce(&mut End) -> T) -> T {
        act(&mut lock(&self.network).cables[self.cable].ends[self.side])
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.with(|end| end.is_dropped = true);
    }
}

impl Endpoint for Port {
    fn device(&self) -> &Arc<Device> {
        &self.device
    }

    fn poll_event(&mut self, _: &mut Context<'_>) -> Poll<Event> {
        match self.with(|end| end.has_failed) {
            true => Poll::Ready(Event::Disconnected),
            false => Poll::Pending,
        }
    }

    fn post_pieces(&mut self, pieces: &mut Vec<Scatter>) -> Result<(), Error> {
        let (_, most) = self.device.limits.segments.unwrap();
        assert!(
            pieces
                .iter()
                .all(|it| it.segments().ranges().count() <= most)
        );
        self.with(|end| end.receives.extend(pieces.drain(..)));
        Ok(())
    }

    fn post_sends(&mut self, payloads: &mut Vec<Payload>, _: bool) -> Result<(), Error> {
        let (most, _) = self.device.limits.segments.unwrap();
        let fits =
            |it: &_| matches!(it, Payload::Piece(it) if it.segments().ranges().count() <= most);
        assert!(payloads.iter().all(fits));
        self.with(|end| end.sends.extend(payloads.drain(..)));
        Ok(())
    }

    fn reap(&mut self, completions: &mut Vec<Completion>) -> Result<(), Error> {
        self.with(|end| completions.append(&mut end.completions));
        Ok(())
    }

    fn peer_addr(&self) -> SocketAddr {
        self.local_addr()
    }

    fn local_addr(&self) -> SocketAddr {
        ([127, 0, 0, 1], 0).into()
    }

    fn create_queue_pair(
        &mut self,
        _: Depths,
        _: Option<&dyn SharedCompletions>,
    ) -> Result<usize, Error> {
        unreachable!()
    }

    fn connect(
        self: Box<Self>,
        _: Vec<u8>,
    ) -> BoxFuture<'static, Result<Box<dyn Endpoint>, Error>> {
        unreachable!()
    }

    fn accept(&mut self, _: &[u8]) -> Result<(), Error> {
        unreachable!()
    }

    fn reject(self: Box<Self>, _: &[u8]) {
        unreachable!()
    }

    fn notify_established(&mut self) {
        unreachable!()
    }

    fn post_receives(&mut self, _: &mut Vec<Slot>) -> Result<(), Error> {
        unreachable!()
    }

    fn post_inline(&mut self, _: &[u8], _: bool) -> Result<(), Error> {
        unreachable!()
    }

    fn arm(&mut self) -> Result<(), Error> {
        unreachable!()
    }

    fn poll_notified(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        unreachable!()
    }
}
