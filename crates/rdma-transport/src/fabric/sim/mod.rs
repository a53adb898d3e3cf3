//! The fabric of `mem://`: a strict simulation of reliable connections inside one process.
//!
//! Each name is a network of its own, with one card unless a test adds more. Whatever a real card might punish is
//! refused here and recorded: a send before ESTABLISHED, a passive side that sends first, a send
//! with no receive posted or of zero length, a full queue, too many segments, and memory that is not registered.

// Only tests break the network, so without them some of it lies unused.
#![cfg_attr(not(feature = "testing"), allow(dead_code, unreachable_pub))]

#[cfg(feature = "test-util")]
pub(crate) mod controls;
mod endpoint;
pub(crate) mod faults;
pub(crate) mod state;
pub(crate) mod table;

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    ops::Range,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll},
};

use self::{
    endpoint::SimEndpoint,
    faults::Step,
    state::{Generation, Listening, State},
};
use super::{Acceptor, Card, Endpoint, Request};
use crate::{
    Config, Error, ErrorKind,
    config::DEFAULT_SLOT_SIZE,
    memory::{Budget, Device, Key, Limits, Pinned, Registrar},
    sync::lock,
    wire::Side,
};

pub(crate) struct Network {
    name: String,
    pub(crate) budget: Arc<Budget>,
    pub(crate) state: Mutex<State>,
}

static NETWORKS: Mutex<BTreeMap<String, Weak<Network>>> = Mutex::new(BTreeMap::new());

impl Network {
    /// The network of this name, which lasts while anything uses it.
    pub(crate) fn named(name: &str) -> Arc<Self> {
        let mut networks = lock(&NETWORKS);
        if let Some(network) = networks.get(name).and_then(Weak::upgrade) {
            return network;
        }
        let network = Arc::new(Self {
            name: name.to_owned(),
            budget: Arc::default(),
            state: Mutex::default(),
        });
        networks.insert(name.to_owned(), Arc::downgrade(&network));
        network
    }

    fn device(self: &Arc<Self>, state: &mut State, card: usize) -> Result<Arc<Device>, Error> {
        if state.card(card).is_unplugged {
            return Err(Error::new(ErrorKind::NoDevice, "there is no RDMA device"));
        }
        state.faults.pass(Step::ProtectionDomain)?;
        let limits = Limits {
            max_queue_depth: state.hardware.max_queue_depth,
            max_completions: state.hardware.max_completions,
            default_slot_size: DEFAULT_SLOT_SIZE,
            segments: Some(state.hardware.segments).filter(|_| state.hardware.bulk),
            // Where the allocator puts a buffer must not change how a seed runs.
            page_size: 1,
            numa_node: state.hardware.node_of.map(|it| it(card)),
        };
        let generation = state.generation(card);
        let device = state.card(card).device.get_or_insert_with(|| {
            let network = Arc::downgrade(self);
            let registrar = Arc::new(SimRegistrar {
                network,
                generation,
            });
            Device::new(&name_of(card), limits, self.budget.clone(), registrar)
        });
        Ok(device.clone())
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let mut networks = lock(&NETWORKS);
        if networks
            .get(&self.name)
            .is_some_and(|weak| weak.strong_count() == 0)
        {
            networks.remove(&self.name);
        }
    }
}

struct SimRegistrar {
    network: Weak<Network>,
    generation: Generation,
}

struct SimKey {
    range: Range<usize>,
    generation: Generation,
    pinned: Pinned,
}

impl Registrar for SimRegistrar {
    fn register(&self, pinned: Pinned) -> Result<Key, Error> {
        if let Some(network) = self.network.upgrade() {
            let state = &mut *lock(&network.state);
            state.faults.pass(Step::Register)?;
            if pinned.dma_buf().is_some() && state.hardware.dma_buf >> self.generation.0 & 1 == 0 {
                return Err(Error::new(ErrorKind::Io, "the card takes no dma-buf"));
            }
        }
        let start = pinned.range().addr().get();
        Ok(Arc::new(SimKey {
            range: start..start + pinned.range().len(),
            generation: self.generation,
            pinned,
        }))
    }
}

/// Whether `key` is of this generation of the device, covers `bytes`, and allows their use.
fn covers(key: &Key, generation: Generation, bytes: *const [u8], for_writing: bool) -> bool {
    let start = bytes.addr();
    key.downcast_ref::<SimKey>().is_some_and(|key| {
        key.generation == generation
            && (key.pinned.is_writable() || !for_writing)
            && key.range.start <= start
            && start + bytes.len() <= key.range.end
    })
}

fn name_of(card: usize) -> String {
    match card {
        0 => "sim".to_owned(),
        _ => format!("sim{card}"),
    }
}

/// Both hosts have the same cards, and each card is a subnet of its own.
fn address_of(card: usize) -> IpAddr {
    Ipv4Addr::new(127, card as u8, 0, 1).into()
}

pub(super) fn cards(name: &str) -> Vec<Card> {
    let network = Network::named(name);
    let plugged = lock(&network.state).plugged();
    let card = |card| Card {
        name: name_of(card).into(),
        ip: address_of(card),
    };
    plugged.into_iter().map(card).collect()
}

pub(super) async fn resolve(
    name: &str,
    peer: Option<IpAddr>,
    config: &Config,
) -> Result<Box<dyn Endpoint>, Error> {
    let network = Network::named(name);
    // A real look-up takes a turn of the runtime, at which the caller can be dropped.
    tokio::task::yield_now().await;
    let state = &mut *lock(&network.state);
    state.attempts += 1;
    state.faults.pass(Step::ResolveAddress)?;
    let named = (0..state.hardware.cards).find(|it| config.source == Some(address_of(*it)));
    let card = named.or(state.plugged().first().copied()).unwrap_or(0);
    let device = network.device(state, card)?;
    state.faults.pass(Step::ResolveRoute)?;
    if peer.is_some_and(|it| it != address_of(card)) {
        return Err(Error::new(
            ErrorKind::Unreachable,
            "the card has no route there",
        ));
    }
    if state.faults.has_lost_source && (config.source.is_some() || config.device.is_some()) {
        return Err(Error::new(
            ErrorKind::NoDevice,
            "no RDMA device has the source address",
        ));
    }
    let host = config.source.unwrap_or(address_of(card));
    let id = state.add_end(Side::Active, host, card);
    Ok(SimEndpoint::boxed(
        &network,
        id,
        device,
        (address_of(card), 0).into(),
    ))
}

const LISTENER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

pub(super) fn listen(name: &str) -> Result<Box<dyn Acceptor>, Error> {
    let network = Network::named(name);
    let mut state = lock(&network.state);
    if state.plugged().is_empty() {
        return Err(Error::new(ErrorKind::NoDevice, "there is no RDMA device"));
    }
    if state.listener.is_some() {
        let text = "another listener has the name";
        return Err(Error::new(ErrorKind::AddressInUse, text));
    }
    state.listener = Some(Listening::default());
    drop(state);
    Ok(Box::new(SimAcceptor(network)))
}

struct SimAcceptor(Arc<Network>);

impl Acceptor for SimAcceptor {
    fn local_addr(&self) -> SocketAddr {
        LISTENER
    }

    fn poll_request(&mut self, cx: &mut Context<'_>) -> Poll<Result<Request, Error>> {
        let state = &mut *lock(&self.0.state);
        while let Some(listener) = &mut state.listener {
            if let Some(error) = listener.failure.take() {
                return Poll::Ready(Err(error));
            }
            let Some(request) = listener.requests.pop_front() else {
                listener.waker = Some(cx.waker().clone());
                break;
            };
            match self.0.device(state, request.card) {
                Ok(device) => {
                    let id = state.add_passive_end(request.from, request.card);
                    return Poll::Ready(Ok(Request {
                        endpoint: SimEndpoint::boxed(&self.0, id, device, request.socket),
                        private_data: request.private_data,
                    }));
                }
                Err(_) => state.reject(request.from, Vec::new(), 28),
            }
        }
        Poll::Pending
    }
}

impl Drop for SimAcceptor {
    fn drop(&mut self) {
        let state = &mut *lock(&self.0.state);
        for request in state.listener.take().unwrap_or_default().requests {
            state.reject(request.from, Vec::new(), 28);
        }
    }
}
