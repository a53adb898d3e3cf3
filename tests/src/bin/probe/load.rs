//! `probe load`: mixed calls on one lasting channel and on many brief ones.

use std::{
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rdma_rpc::{
    Address, Channel, Rails,
    channel::{ChannelBuilder, ChannelState, Endpoints},
};
use rdma_rpc_tests::Client;
use rdma_transport::testing::eventually;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    Options, Outcome,
    calls::{Call, ITEMS, Shape},
    journal::Journal,
    options::commands,
    report,
    tally::{Role, Tally},
};

/// Unary calls come up most often, as they do in use.
const MIX: [Shape; 10] = {
    use Shape::*;
    [
        Unary, Unary, Unary, Idempotent, Idempotent, Attachment, Attachment, Upload, Download, Chat,
    ]
};

struct Load {
    builder: ChannelBuilder,
    /// The server's, and then the fallback.
    addresses: Vec<Address>,
    workers: usize,
    max_size: usize,
    churn: Option<Duration>,
    slow_ms: Option<u32>,
    next_id: AtomicU64,
    tally: Tally,
    running: AtomicBool,
    /// The lasting channel, until a rest is complete.
    channel: Mutex<Option<Channel>>,
}

pub(crate) async fn run(mut options: Options) -> Outcome {
    let mut addresses = options.addresses()?;
    let builder = Channel::builder(&addresses[0]).resolver(Endpoints::new(&addresses)?);
    let mut builder = options.secure_channel(builder)?;
    if let Some(fallback) = options.optional::<Address>("--fallback")? {
        builder = builder.fallback(&fallback);
        addresses.push(fallback);
    }
    if let Some(time) = options.millis("--resume-ms")? {
        builder = builder.resume(time);
    }
    if let Some(time) = options.millis("--keepalive-ms")? {
        builder = builder.keepalive(time, time);
    }
    if let Some(count) = options.optional("--rails")? {
        builder = builder.rails(Rails::all().queue_pairs(count));
    }
    let series: u16 = options.optional("--series")?.unwrap_or(1);
    let load = Arc::new(Load {
        builder,
        addresses,
        workers: options.optional("--workers")?.unwrap_or(4),
        max_size: options.optional("--max-size")?.unwrap_or(1 << 20),
        churn: options.millis("--churn-ms")?,
        slow_ms: options.optional("--slow-ms")?,
        next_id: AtomicU64::new(u64::from(series) << 40),
        tally: Tally::new(Journal::open(&options.required::<PathBuf>("--verdicts")?)?),
        running: AtomicBool::new(false),
        channel: Mutex::default(),
    });
    options.finish()?;

    let watch = async {
        let mut schedule = report::schedule();
        loop {
            schedule.tick().await;
            load.report()?;
        }
    };
    tokio::select! {
        outcome = load.obey() => outcome.and_then(|()| load.report()),
        outcome = watch => outcome,
    }
}

impl Load {
    async fn obey(self: &Arc<Self>) -> Outcome {
        let (mut commands, mut tasks) = (commands(), Some(self.start()));
        while let Some(command) = commands.recv().await {
            match (command.as_str(), tasks.take()) {
                ("run", None) => tasks = Some(self.start()),
                ("rest", Some(tasks)) => self.rest(tasks).await,
                _ => return Err(format!("cannot {command:?} now").into()),
            }
        }
        if let Some(tasks) = tasks {
            self.rest(tasks).await;
        }
        Ok(())
    }

    fn start(self: &Arc<Self>) -> JoinSet<()> {
        let channel = self.builder.clone().lazy();
        let client = Client::new(channel.clone());
        *self.channel.lock().unwrap() = Some(channel);
        self.running.store(true, Relaxed);
        let mut tasks = JoinSet::new();
        for _ in 0..self.workers {
            tasks.spawn(self.clone().work(client.clone()));
        }
        if let Some(delay_ms) = self.slow_ms {
            tasks.spawn(self.clone().linger(client.clone(), delay_ms));
        }
        tasks.spawn(self.clone().give_up(client));
        if let Some(pause) = self.churn {
            tasks.spawn(self.clone().visit(pause));
        }
        tasks
    }

    async fn rest(&self, tasks: JoinSet<()>) {
        self.running.store(false, Relaxed);
        tasks.join_all().await;
        let channel = self.channel.lock().unwrap().clone();
        let channel = channel.expect("the load was running");
        // Closing the connection would hide a record that was never released.
        eventually("no call is left", || report::active(&channel.stats()) == 0).await;
        *self.channel.lock().unwrap() = None;
    }

    fn report(&self) -> Outcome {
        let channel = self.channel.lock().unwrap().clone();
        let stats = channel.as_ref().map(Channel::stats);
        let path = match channel.map(|channel| channel.state()) {
            Some(ChannelState::Ready(peer)) => {
                self.addresses.iter().position(|it| it == peer.address())
            }
            _ => None,
        };
        let own = [
            ("resting", stats.is_none().into()),
            ("path", path.map_or(0, |index| index + 1)),
        ];
        let stats = stats.unwrap_or_default();
        let figures = report::of(&stats)
            .into_iter()
            .chain(report::of_rails(&stats));
        report::print(figures.chain(own).chain(self.tally.figures()));
        self.tally.check()
    }

    /// Sizes are spread evenly over their orders of magnitude.
    fn draw(&self) -> Call {
        let ceiling = self.max_size >> fastrand::u32(..=self.max_size.max(1).ilog2());
        let shape = MIX[fastrand::usize(..MIX.len())];
        let id = self.next_id.fetch_add(ITEMS.into(), Relaxed);
        Call {
            // Keeps some handlers running at the moment of a fault.
            delay_ms: fastrand::u32(..20).saturating_sub(15),
            ..Call::patient(shape, id, fastrand::usize(..=ceiling))
        }
    }

    async fn work(self: Arc<Self>, client: Client) {
        while self.running.load(Relaxed) {
            self.tally.make(self.draw(), &client, Role::Lasting).await;
        }
    }

    /// The other calls spend most of their time in this process, where a fault may miss them all.
    async fn linger(self: Arc<Self>, client: Client, delay_ms: u32) {
        while self.running.load(Relaxed) {
            let (shape, size) = (Shape::Chat, 100);
            let call = Call {
                shape,
                size,
                delay_ms,
                ..self.draw()
            };
            self.tally.make(call, &client, Role::Lasting).await;
        }
    }

    /// Calls that are dropped, or run out of time, at any stage. In an outage the latter are
    /// the ones reported as not run.
    async fn give_up(self: Arc<Self>, client: Client) {
        while self.running.load(Relaxed) {
            let brief = Duration::from_micros(fastrand::u64(..20_000));
            let mut call = self.draw();
            call.delay_ms = fastrand::u32(..20);
            if fastrand::bool() {
                call.timeout = brief;
                self.tally.make(call, &client, Role::Hasty).await;
            } else {
                let call = self.tally.make(call, &client, Role::Hasty);
                if timeout(brief, call).await.is_err() {
                    self.tally.cancelled();
                }
            }
            sleep(Duration::from_millis(5)).await;
        }
    }

    /// Channels that close after a few calls, or in the middle of one or of connecting.
    async fn visit(self: Arc<Self>, pause: Duration) {
        while self.running.load(Relaxed) {
            let client = Client::new(self.builder.clone().lazy());
            for _ in 0..fastrand::u32(..4) {
                self.tally.make(self.draw(), &client, Role::Visiting).await;
            }
            let brief = Duration::from_micros(fastrand::u64(..20_000));
            let last = self.tally.make(self.draw(), &client, Role::Visiting);
            if timeout(brief, last).await.is_err() {
                self.tally.cancelled();
            }
            drop(client);
            sleep(pause).await;
        }
    }
}
