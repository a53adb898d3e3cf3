//! The same calls on real threads and a real clock, with default settings.
//!
//! One server lasts, and a *bystander* on a runtime of its own calls it, and may never fail. Beside that, many clients
//! call it, a proxy of it, and a server that keeps restarting. Their links are cut, their threads and the server's block,
//! and some of them are careless. A seed chooses what is called, but no run replays.

use std::{
    env,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures::{FutureExt, future::join_all, stream};
use rdma_rpc::{Address, Body, Channel, Rails, Request, Server};
use rdma_rpc_tests::{
    Client, Probe, Rig, order,
    pb::{Order, probe_server::ProbeServer},
};
use rdma_transport::testing::{copy_on_this_thread, eventually, lose_lane_after, lose_link_after};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    task::JoinSet,
    time::{sleep, timeout},
};
use tower::util::MapRequestLayer;

use crate::{
    calls::{Outcome, Plan, panic_if_asked},
    memory::Memory,
    world::pick,
};

/// A busy host is slow, so this only turns a hang into a failure.
const HUNG: Duration = Duration::from_secs(60);
const BLOCK: Duration = Duration::from_millis(40);
const WORKERS: usize = 4;

struct Round {
    ends: Instant,
    probe: Probe,
    next_id: AtomicU64,
    resumptions: AtomicU64,
    /// Each with whether it was safe from the loss of its connection.
    calls: Mutex<Vec<(Plan, Outcome, bool)>>,
}

/// `STRESS_HOST` is an address of the null card's, in place of TCP.
fn address(port: u16, is_to_listen: bool) -> Address {
    let text = match env::var("STRESS_HOST") {
        Ok(_) if is_to_listen => format!("rdma://0.0.0.0:{port}"),
        Ok(host) => format!("rdma://{host}:{port}"),
        Err(_) => format!("tcp://127.0.0.1:{port}"),
    };
    text.parse().unwrap()
}

fn to(server: &Rig) -> Address {
    address(server.address.port(), false)
}

fn runtime(workers: usize) -> Runtime {
    let mut builder = match workers {
        1 => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    builder
        .worker_threads(workers)
        .enable_all()
        .build()
        .unwrap()
}

fn block_if_asked(request: Request<Body>) -> Request<Body> {
    if request.metadata().contains_key("block") {
        thread::sleep(BLOCK);
    }
    panic_if_asked(request)
}

impl Round {
    fn is_on(&self) -> bool {
        Instant::now() < self.ends
    }

    async fn serve(&self, port: u16) -> Result<Rig, rdma_rpc::Error> {
        let server = (Server::builder().layer(MapRequestLayer::new(block_if_asked)))
            .add_service(ProbeServer::new(self.probe.clone()));
        let server = server.bind(address(port, true)).await?;
        Ok(Rig::serve(server, &self.probe))
    }

    async fn call(&self, channel: &Channel, memory: &Memory, is_safe: bool, rng: &mut Rng) {
        let plan = Plan::draw(rng, self.next_id.fetch_add(100, Relaxed));
        let call = plan.carry_out(Client::new(channel.clone()), memory.clone());
        let outcome = timeout(HUNG, call).await;
        let outcome = outcome.unwrap_or_else(|_| panic!("{plan:?} hung: {:?}", channel.stats()));
        self.calls.lock().unwrap().push((plan, outcome, is_safe));
    }

    /// Eight callers share the channel.
    async fn keep_calling(
        self: Arc<Self>,
        channel: Channel,
        memory: Memory,
        is_safe: bool,
        mut rng: Rng,
    ) {
        let caller = |_| {
            let (round, channel, memory, mut rng) =
                (self.clone(), channel.clone(), memory.clone(), rng.fork());
            async move {
                while round.is_on() {
                    round.call(&channel, &memory, is_safe, &mut rng).await;
                }
            }
        };
        JoinSet::from_iter((0..8).map(caller)).join_all().await;
        (self.resumptions).fetch_add(channel.stats().transport.resumptions, Relaxed);
    }

    /// Blocks a worker of the server's, and then one of its own.
    async fn keep_blocking(self: Arc<Self>, channel: Channel) {
        let client = Client::new(channel);
        while self.is_on() {
            let mut request = Request::new(order(0, 10));
            request
                .metadata_mut()
                .insert("block", "yes".parse().unwrap());
            let outcome = timeout(HUNG, client.run(request)).await;
            outcome
                .expect("a call hung")
                .expect("a session lost a call");
            thread::sleep(BLOCK);
        }
    }

    async fn keep_restarting(self: Arc<Self>, mut server: Rig, mut rng: Rng) -> Rig {
        while self.is_on() {
            sleep(Duration::from_millis(rng.u64(..300))).await;
            let port = server.address.port();
            if rng.bool() {
                server.handle.shutdown();
                sleep(Duration::from_millis(rng.u64(..50))).await;
            }
            server.kill().await;
            let since = Instant::now();
            server = loop {
                // The old listener closes in the background, and a client's socket may have its port for a while.
                match self.serve(port).await {
                    Ok(server) => break server,
                    Err(error) => assert!(since.elapsed() < HUNG, "{error}"),
                }
                sleep(Duration::from_millis(5)).await;
            };
        }
        server
    }

    /// Plants losses on whichever threads run this. On the lasting server's, only of second queue pairs.
    async fn keep_cutting(self: Arc<Self>, clients: Handle, server: Handle, mut rng: Rng) {
        while self.is_on() {
            sleep(Duration::from_millis(rng.u64(..60))).await;
            let steps = Some(rng.usize(..30));
            match rng.u8(..3) {
                0 => clients.spawn(async move { lose_link_after(steps) }),
                1 => clients.spawn(async move { lose_lane_after(steps) }),
                _ => server.spawn(async move { lose_lane_after(steps) }),
            };
        }
    }

    /// Starts calls that it never finishes, and drops its runtime under them.
    fn keep_being_careless(&self, server: &Address, mut rng: Rng) {
        while self.is_on() {
            let own = runtime(pick(&mut rng, [1, 2]));
            let kept = own.block_on(async {
                let client = Client::new(Channel::builder(server).lazy());
                let large = |count| Order {
                    count,
                    attachment_size: 1 << 20,
                    ..order(0, 0)
                };
                let endless = stream::repeat_with(|| order(0, 70_000));
                let calls = [
                    client
                        .download(large(u32::MAX))
                        .map(|it| Box::new(it) as Box<dyn Send>)
                        .boxed(),
                    client.chat(endless).map(|it| Box::new(it) as _).boxed(),
                    client.run(large(0)).map(|it| Box::new(it) as _).boxed(),
                ];
                let kept = timeout(Duration::from_millis(rng.u64(..100)), join_all(calls)).await;
                sleep(Duration::from_millis(rng.u64(..50))).await;
                kept
            });
            // Its runtime may stand still for a while, and what it has kept may outlive that.
            thread::sleep(Duration::from_millis(pick(&mut rng, [0, 0, 150])));
            let kept = rng.bool().then_some(kept);
            drop((own, kept));
        }
    }
}

/// Returns how many calls were made, how many of them completed, and how often a session was resumed.
fn round(seed: u64, time: Duration) -> [usize; 3] {
    let rng = &mut Rng::with_seed(seed);
    let [home, others, bystanders] = [WORKERS, WORKERS, pick(rng, [1, 2])].map(runtime);
    let memories = [(); 6].map(|()| Memory::draw(rng));
    copy_on_this_thread(None);
    let round = Arc::new(Round {
        ends: Instant::now() + time,
        probe: Probe::default(),
        next_id: AtomicU64::new(100),
        resumptions: AtomicU64::new(0),
        calls: Mutex::default(),
    });
    let lasting = home.block_on(round.serve(0)).unwrap();
    let (direct, mut tasks) = (to(&lasting), JoinSet::new());
    let (proxy, restarts) = others.block_on(async {
        let proxy = Server::builder().fallback_service(Channel::builder(&direct).lazy());
        let proxy = proxy.bind(address(0, true)).await.unwrap();
        let (proxy, restarting) = (
            Rig::serve(proxy, &round.probe),
            round.serve(0).await.unwrap(),
        );
        let resuming = || Channel::builder(&direct).resume(HUNG);
        let clients = [
            (Channel::builder(&direct).connections(2), false),
            (resuming(), true),
            (resuming().rails(Rails::all()), true),
            (Channel::builder(to(&proxy)), false),
            (Channel::builder(to(&restarting)), false),
        ];
        for ((builder, is_safe), memory) in clients.into_iter().zip(&memories) {
            let channel = builder.connect().await.unwrap();
            tasks.spawn(
                round
                    .clone()
                    .keep_calling(channel, memory.clone(), is_safe, rng.fork()),
            );
        }
        tasks.spawn(
            round
                .clone()
                .keep_blocking(resuming().connect().await.unwrap()),
        );
        tasks.spawn(round.clone().keep_cutting(
            Handle::current(),
            home.handle().clone(),
            rng.fork(),
        ));
        (
            proxy,
            tokio::spawn(round.clone().keep_restarting(restarting, rng.fork())),
        )
    });
    thread::scope(|scope| {
        for server in [direct.clone(), to(&proxy)] {
            let (round, rng) = (&round, rng.fork());
            scope.spawn(move || round.keep_being_careless(&server, rng));
        }
        bystanders.block_on(async {
            let channel = Channel::connect(&direct).await.unwrap();
            let calling =
                round
                    .clone()
                    .keep_calling(channel.clone(), memories[5].clone(), true, rng.fork());
            calling.await;
            assert_eq!(channel.stats().connections_made, 1);
        });
    });
    others.block_on(async {
        tasks.join_all().await;
        drop((restarts.await.unwrap(), proxy));
    });
    drop((others, bystanders));
    home.block_on(async {
        // A session whose link was cut just then waits for its client.
        let is_idle = || {
            lasting
                .handle
                .stats()
                .connections
                .iter()
                .all(|it| it.is_suspended)
        };
        eventually("the server has no connection left", is_idle).await;
        drop(lasting);
        eventually("no handler is left", || round.probe.0.running() == 0).await;
        let is_back = || memories.iter().all(Memory::is_all_back);
        eventually("all memory is back", is_back).await;
    });
    let calls = round.calls.lock().unwrap();
    for (plan, outcome, is_safe) in calls.iter() {
        plan.judge(outcome, &round.probe.0, *is_safe, false, false);
    }
    let completed = calls.iter().filter(|it| matches!(it.1, Ok(true)));
    [
        calls.len(),
        completed.count(),
        round.resumptions.load(Relaxed) as usize,
    ]
}

pub(crate) fn run() {
    let seconds = env::var("STRESS_SECONDS").map_or(Ok(6), |it| it.parse());
    let time = Duration::from_secs(seconds.expect("STRESS_SECONDS must be a number"));
    let (began, [mut made, mut completed, mut resumed]) = (Instant::now(), [0; 3]);
    while began.elapsed() < time || resumed == 0 {
        assert!(began.elapsed() < time + HUNG, "no cut has hit a session");
        let seed = fastrand::u64(..);
        println!("seed {seed}");
        let counts = round(seed, Duration::from_secs(2));
        [made, completed, resumed] = [made + counts[0], completed + counts[1], resumed + counts[2]];
    }
    assert!(0 < completed && completed < made);
    println!("{made} calls, of which {completed} completed; {resumed} resumptions");
}
