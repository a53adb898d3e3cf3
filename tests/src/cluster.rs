//! Several probes, each of which a test can make slow or broken.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use rdma_rpc::{
    Address, Body, Channel, Code, Request, Server, Status,
    channel::{ChannelBuilder, Endpoints},
    health::{HealthReporter, health_reporter},
};
use rdma_transport::testing::{Sim, eventually};
use tower::{ServiceExt, service_fn};

use crate::{Client, Probe, Rig, pb::probe_server::ProbeServer};

/// What a [`Node`] does with a call before its probe sees it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mood {
    /// Holds up one call in so many, for this long.
    pub stalls: Option<(u32, Duration)>,
    /// Then fails it.
    pub fails: Option<Code>,
}

/// One server of a cluster.
#[derive(Debug)]
pub struct Node {
    /// The running server.
    pub rig: Rig,
    /// What its health service says.
    pub health: HealthReporter,
    mood: Arc<Mutex<Mood>>,
}

impl Mood {
    /// Every call fails at once.
    pub fn failing(code: Code) -> Self {
        let (stalls, fails) = (None, Some(code));
        Self { stalls, fails }
    }

    /// One call in so many takes longer.
    pub fn stalling(one_in: u32, millis: u64) -> Self {
        let (stalls, fails) = (Some((one_in, Duration::from_millis(millis))), None);
        Self { stalls, fails }
    }
}

impl Node {
    /// `probe` may have the record of an earlier server.
    pub async fn start(address: &Address, server: Server, probe: Probe) -> Self {
        let (mood, (health, health_service)) = (Arc::<Mutex<Mood>>::default(), health_reporter());
        let (own, service) = (mood.clone(), ProbeServer::new(probe.clone()));
        let moody = service_fn(move |request: Request<Body>| {
            let (Mood { stalls, fails }, service) = (*own.lock().unwrap(), service.clone());
            async move {
                if let Some((_, time)) = stalls.filter(|(one_in, _)| fastrand::u32(..*one_in) == 0)
                {
                    tokio::time::sleep(time).await;
                }
                match fails {
                    Some(code) => Err(Status::new(code, "out of sorts")),
                    None => service.oneshot(request).await,
                }
            }
        });
        let server = server.add_service(health_service).fallback_service(moody);
        let rig = Rig::serve(server.bind(address).await.unwrap(), &probe);
        Self { rig, health, mood }
    }

    /// So many, with default settings, each on a simulated network of its own.
    pub async fn several<const N: usize>() -> [Self; N] {
        let start =
            async |_| Self::start(&Sim::new().address(), Server::builder(), Probe::default()).await;
        let nodes = futures::future::join_all((0..N).map(start)).await;
        nodes.try_into().unwrap()
    }

    /// For the calls that come from now on.
    pub fn set(&self, mood: Mood) {
        *self.mood.lock().unwrap() = mood;
    }

    /// Where it listens.
    pub fn address(&self) -> &Address {
        &self.rig.address
    }

    /// How many calls have come to it.
    pub fn calls(&self) -> u64 {
        self.rig.handle.stats().calls
    }
}

/// A client that balances over `nodes`, once it is connected to all.
pub async fn balancing(
    nodes: &[Node],
    settings: impl FnOnce(ChannelBuilder) -> ChannelBuilder,
) -> (Client, Channel) {
    let endpoints = Endpoints::new(nodes.iter().map(Node::address)).unwrap();
    let channel = settings(Channel::balance(endpoints))
        .connect()
        .await
        .unwrap();
    let are_all_up = || channel.stats().connections.len() >= nodes.len();
    eventually("every server is connected", are_all_up).await;
    crate::settle().await;
    (Client::new(channel.clone()), channel)
}
