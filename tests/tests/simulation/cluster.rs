//! A channel that routes, hedges and ejects, while its servers stall, fail, restart and leave the list.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use futures::future::join_all;
use rdma_rpc::{
    Address, Channel, Code, Request, Server, Status,
    channel::{Endpoints, Hedge, Ring, Route},
    health::ServingStatus,
    memory::BufferPool,
};
use rdma_rpc_tests::{Client, Mood, Node, Probe, order, pb::Order};
use rdma_transport::testing::{Resources, Side, Sim, pattern};
use tokio::{
    runtime::Handle,
    time::{Instant, sleep, timeout},
};

use crate::{
    chaos::{heal, pause, strike},
    world::pick,
};

const MS: Duration = Duration::from_millis(1);
const HUNG: Duration = Duration::from_secs(3600);

/// One call. With a key, it has the range of replicas that may take it.
#[derive(Debug)]
struct Plan {
    order: Order,
    start: Duration,
    is_idempotent: bool,
    replicas: Option<(usize, usize)>,
    fails_fast: bool,
    deadline: Option<Duration>,
    gives_up: Option<Duration>,
}

struct Ending {
    began: Instant,
    at: Instant,
    /// The server that answered.
    outcome: Result<Address, Status>,
}

impl Plan {
    fn draw(rng: &mut Rng, id: u64) -> Self {
        let mut order = order(id, pick(rng, [1, 1, 1, 20_000]));
        order.delay_ms = pick(rng, [0, 0, 1, 5, 40]);
        match rng.u8(..8) {
            0 => order.reply_size = 150_000,
            1 => order.attachment_size = 100_000,
            _ => {}
        }
        Self {
            order,
            start: rng.u32(..pick(&mut rng.clone(), [20, 200, 6000])) * MS,
            is_idempotent: rng.bool(),
            replicas: (rng.u8(..3) > 0)
                .then(|| (pick(rng, [0, 0, 1]), pick(rng, [0, 0, 1, usize::MAX]))),
            fails_fast: rng.u8(..5) == 0,
            deadline: (rng.u8(..4) == 0).then(|| pick(rng, [3, 30, 3000]) * MS),
            gives_up: (rng.u8(..8) == 0).then(|| rng.u32(..20) * MS),
        }
    }

    fn key(&self) -> [u8; 8] {
        self.order.id.to_be_bytes()
    }

    async fn carry_out(&self, client: &Client) -> Ending {
        sleep(self.start).await;
        let (began, limit) = (Instant::now(), self.gives_up.unwrap_or(HUNG));
        let outcome = timeout(limit, self.call(client)).await.unwrap_or_else(|_| {
            assert!(self.gives_up.is_some(), "{self:?} hung");
            Err(Status::cancelled("given up"))
        });
        let at = Instant::now();
        assert!(
            self.deadline.is_none_or(|it| at - began <= it + 2 * MS),
            "{self:?} was late"
        );
        Ending { began, at, outcome }
    }

    async fn call(&self, client: &Client) -> Result<Address, Status> {
        let mut request = Request::new(self.order.clone());
        self.deadline.inspect(|it| request.set_timeout(*it));
        if let Some((first, more)) = self.replicas {
            let route = Route::key(self.key()).replica(first).or_next(more);
            request = request.with_route(if self.fails_fast {
                route.fail_fast()
            } else {
                route
            });
        }
        let mut response = match self.is_idempotent {
            true => client.run_again(request).await?,
            false => client.run(request).await?,
        };
        let Order {
            id,
            reply_size,
            attachment_size,
            data,
            ..
        } = &self.order;
        let made = |len: u32| pattern(*id, len as usize);
        assert!(
            response.get_ref().data
                == if *reply_size > 0 {
                    made(*reply_size)
                } else {
                    data.clone()
                }
        );
        if *attachment_size > 0 {
            assert!(
                response.take_attachment().unwrap().receive().await?[..] == made(*attachment_size)
            );
        }
        Ok(response.server().unwrap().clone())
    }

    /// `rings` has each list, from the time at which it was set.
    fn judge(
        &self,
        ending: &Ending,
        probes: &[(Address, Probe)],
        rings: &[(Instant, Ring)],
        hedges: bool,
    ) {
        let runs = |(_, probe): &(_, Probe)| probe.0.runs(self.order.id);
        let total: usize = probes.iter().map(runs).sum();
        let most = match &ending.outcome {
            Err(status) if !status.may_have_run() => 0,
            // The first attempt and three more, each with its hedge.
            _ if self.is_idempotent => 4 * (1 + usize::from(hedges)),
            _ => 1,
        };
        assert!(
            total <= most,
            "{self:?} ran {total} times, and gave {:?}",
            ending.outcome
        );
        let first = rings
            .iter()
            .rposition(|(set, _)| *set < ending.began)
            .unwrap_or(0);
        let in_force = rings[first..]
            .iter()
            .take_while(|(set, _)| *set <= ending.at);
        for probe @ (address, _) in probes {
            let ran = runs(probe) > 0;
            assert!(
                ran || ending.outcome.as_ref().ok() != Some(address),
                "{self:?} names the wrong server"
            );
            let Some((first, more)) = self.replicas.filter(|_| ran) else {
                continue;
            };
            let allows = |(_, ring): &(_, Ring)| {
                let mut allowed = ring
                    .replicas(self.key())
                    .skip(first)
                    .take(more.saturating_add(1));
                allowed.any(|it| it == address)
            };
            assert!(in_force.clone().any(allows), "{self:?} ran on {address}");
        }
    }
}

pub(crate) async fn live(seed: u64) -> Vec<String> {
    let rng = &mut Rng::with_seed(seed);
    let sims = Vec::from_iter((0..rng.usize(2..=4)).map(|it| Sim::named(&format!("node-{it}"))));
    let probes = Vec::from_iter(sims.iter().map(|sim| (sim.address(), Probe::default())));
    let max_calls = pick(rng, [2, 1024, 1024]);
    let start = async |index: usize| {
        let server = Server::builder()
            .max_calls(max_calls)
            .shutdown_grace(20 * MS);
        Node::start(&probes[index].0, server, probes[index].1.clone()).await
    };
    let mut nodes = join_all((0..sims.len()).map(start)).await;
    let all = Vec::from_iter(sims.iter().map(Sim::address));
    let (endpoints, began) = (Endpoints::new(&all).unwrap(), Instant::now());
    let mut rings = vec![(began, Ring::new(&all).unwrap())];

    let mut builder = Channel::balance(endpoints.clone()).connections(pick(rng, [1, 1, 2]));
    let hedge = pick(rng, [None, Some(0), Some(1), Some(1), Some(4)]);
    if let Some(millis) = hedge {
        builder = builder.hedge(Hedge::after(millis * MS).budget(pick(rng, [0.2, 1.0])));
    }
    if rng.u8(..4) == 0 {
        builder = builder.follow_health("");
    }
    if rng.u8(..4) == 0 {
        builder = builder.resume(Duration::from_secs(30));
    }
    let (channel, is_calm) = (builder.lazy(), rng.u8(..4) == 0);
    let client = Arc::new(Client::new(channel.clone()));
    let plans = Vec::from_iter((1..=rng.u64(1..=40)).map(|id| Arc::new(Plan::draw(rng, id))));
    let calls = Vec::from_iter(plans.iter().cloned().map(|plan| {
        let client = client.clone();
        tokio::spawn(async move { plan.carry_out(&client).await })
    }));

    // In calm weather servers are only slow, so every call that has the time must work.
    for _ in 0..rng.u8(..16) {
        pause(rng, 15).await;
        let index = rng.usize(..sims.len());
        match rng.u8(..if is_calm { 2 } else { 9 }) {
            0 => nodes[index].set(Mood::stalling(pick(rng, [1, 3]), pick(rng, [10, 500]))),
            1 => nodes[index].set(Mood::default()),
            2 => nodes[index].set(Mood::failing(pick(
                rng,
                [Code::Unavailable, Code::NotFound],
            ))),
            3 => {
                let status = pick(rng, [ServingStatus::Serving, ServingStatus::NotServing]);
                nodes[index].health.set_service_status("", status);
            }
            4 => {
                let list = Vec::from_iter(all.iter().filter(|_| rng.u8(..4) > 0));
                endpoints.set(&list).unwrap();
                rings.push((Instant::now(), Ring::new(list).unwrap()));
            }
            5 | 6 => {
                let rig = nodes.remove(index).rig;
                match rng.bool() {
                    true => drop(rig.kill().await),
                    false => rig.shut_down().await,
                }
                pause(rng, 50).await;
                nodes.insert(index, start(index).await);
            }
            _ => {
                let (side, fault) = (pick(rng, [Side::Active, Side::Passive]), rng.u8(..12));
                strike(&sims[index], side, fault, rng).await;
            }
        }
    }
    pause(rng, 100).await;
    sims.iter().for_each(|sim| sim.faults(heal));
    let endings = join_all(calls).await;
    sleep(Duration::from_secs(30)).await;

    let mut trace = Vec::new();
    for (plan, ending) in plans.iter().zip(endings) {
        let ending = ending.unwrap();
        plan.judge(&ending, &probes, &rings, hedge.is_some());
        let is_hurried = plan.deadline.or(plan.gives_up).is_some();
        assert!(
            !is_calm || is_hurried || ending.outcome.is_ok(),
            "{plan:?}: {:?}",
            ending.outcome
        );
        trace.push(format!(
            "{:?} {:?}",
            ending.at - began,
            ending.outcome.map_err(|it| it.code())
        ));
    }
    endpoints.set(&all).unwrap();
    for node in &nodes {
        node.set(Mood::default());
        node.health.set_service_status("", ServingStatus::Serving);
        let request = Request::new(order(0, 1)).with_route(Route::server(node.address().clone()));
        let reply = client
            .run_again(request.with_timeout(Duration::from_secs(60)))
            .await;
        reply.expect("every server can be reached in the end");
    }
    drop((client, channel));
    // A session that its client has given up waits on the server for the rest of its time.
    sleep(Duration::from_secs(60)).await;
    for (sim, node) in sims.iter().zip(nodes) {
        assert_eq!(
            sim.resources(),
            Resources {
                ids: 1,
                ..Resources::default()
            }
        );
        node.rig.shut_down().await;
        sim.assert_lawful();
    }
    sleep(Duration::from_secs(2)).await;
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
    assert_eq!(BufferPool::global().stats().buffers_in_use, 0);
    trace
}
