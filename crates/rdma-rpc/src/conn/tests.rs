//! The shell between real links on the simulation, with no channel or server round it.

use std::{
    future::{pending, poll_fn},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use bytes::Bytes;
use rdma_transport::{Connector, Listener, testing::Sim};
use tokio::{
    task::{Id, JoinHandle},
    time::sleep,
};

use super::{Connection, Lifetime, RecvStream, shared::Posting};
use crate::{
    Body, Code, Error, ErrorKind, Request, Response, Status,
    admission::Budget,
    method::Replies,
    proto::{Failure, Retry},
    registry::ConnectionRegistry,
    settings::Settings,
};

struct Pair {
    client: Arc<Connection>,
    server: Arc<Connection>,
    lifetimes: [JoinHandle<()>; 2],
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

/// On paused time, returns when every task is idle.
async fn settle() {
    sleep(Duration::from_millis(1)).await;
}

/// Replies with the id of the task that it ran on.
async fn handle(request: Request<Body>) -> Result<Response<Body>, Status> {
    match request.method().name() {
        "Hang" => pending().await,
        "Compute" => std::thread::sleep(Duration::from_millis(1)),
        _ => {}
    }
    let task: Id = tokio::task::id();
    Ok(Response::new(Bytes::from(task.to_string()).into()))
}

impl Pair {
    async fn new() -> Self {
        let (settings, address) = (Settings::default(), Sim::new().address());
        let config = settings.transport_config().unwrap();
        let mut listener = Listener::bind(&address, config.clone()).await.unwrap();
        let (mut near, mut far) =
            tokio::try_join!(Connector::new(config).connect(&address).link(), async {
                listener.accept().await.accept().link().await
            },)
            .unwrap();
        let share = Budget::new(1000, 1 << 20).share();
        let remote = Arc::new(crate::remote::Remote::new(address, false));
        let client = Connection::open(&mut near, settings.options, super::Party::Client(remote))
            .await
            .unwrap();
        let server = Connection::open(&mut far, settings.options, super::Party::Server(share))
            .await
            .unwrap();
        let registry = Arc::<ConnectionRegistry>::default();
        let begin = |it: &Arc<Connection>, link, service| {
            tokio::spawn(Lifetime::begin(it.clone(), link, service, registry.register(it)).run())
        };
        let service = Box::new(tower::service_fn(handle));
        let lifetimes = [
            begin(&client, near, None),
            begin(&server, far, Some(service)),
        ];
        Self {
            client,
            server,
            lifetimes,
        }
    }

    fn start(&self, method: &'static str, timeout: Duration) -> RecvStream {
        let request = Request::new(Body::from(Bytes::new())).with_method(method);
        let started = RecvStream::start(self.client.clone(), &request.with_timeout(timeout));
        started.unwrap().expect("the connection takes calls")
    }

    async fn call(&self, method: &'static str) -> Bytes {
        let reply = outcome(self.start(method, Duration::MAX))
            .await
            .ok()
            .unwrap();
        reply.into_unary().await.unwrap().into_inner()
    }

    /// Makes `count` calls at once, so that their method has a number and their ids have been used.
    async fn warm_up(&self, count: usize) {
        futures::future::join_all((0..count).map(|_| self.call("/t.T/M"))).await;
    }
}

async fn outcome(mut call: RecvStream) -> Result<Response<Body>, Failure> {
    poll_fn(|cx| call.poll_full_response(cx, Replies::One, &Default::default())).await
}

fn poll(call: &mut RecvStream, wakes: &Arc<Wakes>) -> Poll<bool> {
    let waker = Waker::from(wakes.clone());
    let polled = call.poll_small_reply(&mut Context::from_waker(&waker));
    polled.map(|it| it.is_some())
}

#[tokio::test(start_paused = true)]
async fn callers_write_their_own_frames_and_those_of_one_turn_share_a_send() {
    let pair = Pair::new().await;
    pair.warm_up(20).await;
    let sends = || [&pair.client, &pair.server].map(|it| it.stats().transport.sends);
    let before = sends();
    let calls = Vec::from_iter((0..20).map(|_| pair.start("/t.T/M", Duration::MAX)));
    pair.client.with(|state| {
        assert!(!state.proto.has_frames_to_write());
        assert_eq!(state.posting, Posting::NextTurn);
    });
    for call in calls {
        assert!(outcome(call).await.is_ok());
    }
    assert_eq!(sends(), before.map(|count| count + 1));
    assert_eq!(pair.server.lock().posting, Posting::Nobody);
}

#[tokio::test(start_paused = true)]
async fn a_reply_wakes_its_latest_reader_once_and_no_other() {
    let pair = Pair::new().await;
    pair.warm_up(2).await;
    let _ = outcome(pair.start("/t.T/Hang", Duration::from_millis(1))).await;
    settle().await;
    let [first, latest, other] = [(); 3].map(|()| Arc::<Wakes>::default());
    let [mut call, mut hung] = ["/t.T/M", "/t.T/Hang"].map(|it| pair.start(it, Duration::MAX));
    assert!(poll(&mut call, &first).is_pending() && poll(&mut call, &latest).is_pending());
    assert!(poll(&mut hung, &other).is_pending());
    settle().await;
    assert_eq!(
        [&first, &latest, &other].map(|it| it.0.load(SeqCst)),
        [0, 1, 0]
    );
    assert_eq!(poll(&mut call, &latest), Poll::Ready(true));
    assert_eq!(Arc::strong_count(&first), 1);
}

#[tokio::test(start_paused = true)]
async fn an_earlier_deadline_moves_the_timer_and_ends_the_handler() {
    let pair = Pair::new().await;
    let _late = pair.start("/t.T/Hang", Duration::from_secs(9));
    settle().await;
    let began = tokio::time::Instant::now();
    let failure = outcome(pair.start("/t.T/Hang", Duration::from_secs(1)))
        .await
        .err();
    assert_eq!(failure.unwrap().status.code(), Code::DeadlineExceeded);
    assert_eq!(began.elapsed().as_secs(), 1);
    settle().await;
    assert_eq!(pair.server.stats().active_calls, 1);
}

#[tokio::test(start_paused = true)]
async fn the_end_says_of_each_call_whether_it_left_and_frees_the_connection() {
    let pair = Pair::new().await;
    pair.warm_up(1).await;
    let written = pair.start("/t.T/M", Duration::MAX);
    // Its method has yet to be named, so it is queued.
    let queued = pair.start("/t.T/Hang", Duration::MAX);
    pair.client
        .with(|state| drop(state.end(Error::new(ErrorKind::Io, "a test"))));
    for (call, retry) in [(written, Retry::IfIdempotent), (queued, Retry::Safe)] {
        assert_eq!(outcome(call).await.err().unwrap().retry, retry);
    }
    for lifetime in pair.lifetimes {
        lifetime.await.unwrap();
    }
    settle().await;
    assert_eq!([&pair.client, &pair.server].map(Arc::strong_count), [1, 1]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_quick_method_comes_to_run_in_place_and_a_slow_one_never_does() {
    let pair = Pair::new().await;
    // Each task has an id of its own, so two calls that report the same ran on the reactor's.
    let repeats = async |method, calls| {
        let mut last = Bytes::new();
        for _ in 0..calls {
            let task = pair.call(method).await;
            if std::mem::replace(&mut last, task.clone()) == task {
                return true;
            }
        }
        false
    };
    assert!(repeats("/t.T/M", 100_000).await);
    assert!(!repeats("/t.T/Compute", 50).await);
}
