//! Every place where a user's code runs, with a panic, a block and a call back into the library.
//!
//! Each place calls a [`Hook`] once. `docs/architecture.md` has the list.

use std::{
    future::pending,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    task::{Context, Poll},
    time::Duration,
};

use bytes::{Buf, BufMut, Bytes};
use futures::{FutureExt, future::BoxFuture, stream};
use rdma_rpc::{
    Address, Body, Channel, Code, Error, Request, Response, Server, Status,
    body::Part,
    channel::Resolver,
    codegen::prost::{
        DecodeError, Message,
        encoding::{DecodeContext, WireType},
    },
    memory::{Buffer, BufferPool},
    raw,
    server::{Routes, ServerHandle},
};
use rdma_rpc_tests::{
    Client, Probe, Rig, assert_fails, echoed, order,
    pb::{Fate, Order, probe_server::ProbeServer},
};
use rdma_transport::testing::{Sim, eventually};
use tower::{Service, ServiceExt};

const LONG: Duration = Duration::from_secs(20);
const RUN: &str = "/probe.v1.Probe/Run";
const UPLOAD: &str = "/probe.v1.Probe/Upload";

type Action = Box<dyn FnOnce() + Send>;

/// Does its action the first time that it is fired after being armed.
#[derive(Clone, Default)]
struct Hook(Arc<Mutex<Option<Action>>>);

impl Hook {
    fn fire(&self) {
        let action = self.0.lock().unwrap().take();
        action.into_iter().for_each(|action| action());
    }
}

/// Memory, an error and so on, that fires when it is dropped.
struct Owner(Hook, Vec<u8>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.fire();
    }
}

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.1
    }
}

impl AsMut<[u8]> for Owner {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.1
    }
}

/// An order that fires when it is encoded, and claims to be `extra` bytes longer than it is.
struct Encoder {
    hook: Hook,
    order: Order,
    extra: isize,
}

impl Message for Encoder {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        self.hook.fire();
        self.order.encode_raw(buffer);
    }

    fn merge_field(
        &mut self,
        _: u32,
        _: WireType,
        _: &mut impl Buf,
        _: DecodeContext,
    ) -> Result<(), DecodeError> {
        unreachable!("it is only sent")
    }

    fn encoded_len(&self) -> usize {
        self.order.encoded_len().saturating_add_signed(self.extra)
    }

    fn clear(&mut self) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    /// The size of the message decides who encodes it and who drops it.
    RequestEncoder(usize),
    ReplyEncoder(usize),
    DroppedRequest(usize),
    DroppedReply(usize),
    DroppedUnsentMessage,
    DroppedStatus,
    DroppedAttachment(usize),
    DroppedSentBuffer,
    DroppedDestination {
        in_place: bool,
    },
    RequestStream,
    ResponseStream,
    Handler,
    DroppedHandler,
    LayerReadiness,
    LayerCall,
    LayerClone,
    ServiceClone,
    AcceptFilter,
    Resolve,
    ResolverChanged,
}

const PLACES: [Place; 26] = {
    use Place::*;
    [
        RequestEncoder(10),
        RequestEncoder(20_000),
        ReplyEncoder(10),
        ReplyEncoder(20_000),
        DroppedRequest(10),
        DroppedRequest(20_000),
        DroppedReply(10),
        DroppedReply(20_000),
        DroppedUnsentMessage,
        DroppedStatus,
        DroppedAttachment(10),
        DroppedAttachment(100_000),
        DroppedSentBuffer,
        DroppedDestination { in_place: true },
        DroppedDestination { in_place: false },
        RequestStream,
        ResponseStream,
        Handler,
        DroppedHandler,
        LayerReadiness,
        LayerCall,
        LayerClone,
        ServiceClone,
        AcceptFilter,
        Resolve,
        ResolverChanged,
    ]
};

/// A hook that is installed at one place.
#[derive(Clone)]
struct Trap(Place, Hook);

impl Trap {
    fn at(&self, place: Place) {
        if self.0 == place {
            self.1.fire();
        }
    }

    fn bytes(&self, len: usize) -> Bytes {
        Bytes::from_owner(Owner(self.1.clone(), order(1, len).encode_to_vec()))
    }

    fn encoder(&self, len: usize) -> Body {
        let (hook, order) = (self.1.clone(), order(1, len));
        Body::from_message(Encoder {
            hook,
            order,
            extra: 0,
        })
    }

    fn stream(&self) -> Body {
        let hook = self.1.clone();
        Body::from_stream(stream::poll_fn(move |_| {
            hook.fire();
            Poll::Ready(None)
        }))
    }
}

struct TrappedResolver(Trap);

impl Resolver for TrappedResolver {
    async fn resolve(&self, target: &Address) -> Result<Vec<Address>, Error> {
        self.0.at(Place::Resolve);
        Ok(vec![target.clone()])
    }

    async fn changed(&self, _: &[Address]) {
        self.0.at(Place::ResolverChanged);
        pending().await
    }
}

struct TrappedLayer(Trap, Routes);

impl Clone for TrappedLayer {
    fn clone(&self) -> Self {
        self.0.at(Place::LayerClone);
        Self(self.0.clone(), self.1.clone())
    }
}

impl Service<Request<Body>> for TrappedLayer {
    type Response = Response<Body>;
    type Error = Status;
    type Future = <Routes as Service<Request<Body>>>::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.0.at(Place::LayerReadiness);
        self.1.poll_ready(cx)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        self.0.at(Place::LayerCall);
        self.1.call(request)
    }
}

struct TrappedService(Trap);

impl Clone for TrappedService {
    fn clone(&self) -> Self {
        self.0.at(Place::ServiceClone);
        Self(self.0.clone())
    }
}

impl Service<Request<Body>> for TrappedService {
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<Body>) -> Self::Future {
        let trap = self.0.clone();
        Box::pin(async move {
            trap.at(Place::Handler);
            Ok(Response::new(match trap.0 {
                Place::ReplyEncoder(len) => trap.encoder(len),
                Place::DroppedReply(len) => trap.bytes(len).into(),
                Place::ResponseStream => trap.stream(),
                Place::DroppedHandler => {
                    let _owner = Owner(trap.1, Vec::new());
                    pending().await
                }
                _ => Bytes::new().into(),
            }))
        })
    }
}

/// Makes the library reach the trap's place. Returns the outcome of the call or the connect.
async fn provoke(trap: Trap, channel: Channel, address: Address) -> Result<(), Code> {
    let client = raw::Client::new(channel);
    let call = async |method, body: Body| {
        let response = client.call(Request::new(body).with_method(method)).await?;
        response.into_unary().await.map(drop)
    };
    // A unary request is kept by its caller. A stream's message is left to the connection.
    let upload =
        |items: Vec<Result<Part, Status>>| call(UPLOAD, Body::from_stream(stream::iter(items)));
    let message = |bytes: Bytes| Ok(Part::Message(bytes.into(), None));
    let attached = |data: Bytes| Ok(Part::Message(Bytes::new().into(), Some(data.into())));
    let owner = || Owner(trap.1.clone(), vec![0; 100_000]);
    let outcome = match trap.0 {
        Place::RequestEncoder(len) => call(RUN, trap.encoder(len)).await,
        Place::DroppedRequest(len) => upload(vec![message(trap.bytes(len))]).await,
        Place::DroppedUnsentMessage => {
            // The service never reads it, so it is never granted.
            call(
                "/t.T/M",
                Body::from_stream(stream::iter([message(trap.bytes(1 << 20))])),
            )
            .await
        }
        Place::DroppedStatus => {
            let status = Status::with_details(Code::Aborted, "", trap.bytes(0));
            // Here the caller's copy of it goes first.
            let outcome = upload(vec![Err(status)])
                .await
                .map_err(|status| status.code());
            return outcome.or_else(|code| (code == Code::Aborted).then_some(()).ok_or(code));
        }
        Place::DroppedAttachment(len) => upload(vec![attached(trap.bytes(len))]).await,
        Place::DroppedSentBuffer => {
            upload(vec![attached(Buffer::register(owner()).freeze())]).await
        }
        Place::DroppedDestination { in_place } => {
            let data = match in_place {
                true => BufferPool::global().get(100_000).unwrap().freeze(),
                false => Bytes::from(vec![0; 100_000]),
            };
            let request = Request::new(Bytes::new()).with_attachment(data);
            let reply = client
                .unary(RUN, request)
                .await
                .unwrap()
                .take_attachment()
                .unwrap();
            let abandoned = reply
                .receive_into([Buffer::register(owner())])
                .now_or_never();
            abandoned.map_or(Ok(()), |outcome| outcome.map(drop))
        }
        Place::RequestStream => call(UPLOAD, trap.stream()).await,
        Place::DroppedHandler => {
            let request = Request::new(Bytes::new()).with_timeout(Duration::from_secs(2));
            let outcome = client.unary("/t.T/M", request).await;
            assert_fails(outcome, Code::DeadlineExceeded, "");
            Ok(())
        }
        Place::LayerClone | Place::AcceptFilter | Place::Resolve | Place::ResolverChanged => {
            let builder = Channel::builder(address).resolver(TrappedResolver(trap.clone()));
            let builder = match trap.0 {
                Place::ResolverChanged => builder.balance(),
                _ => builder,
            };
            builder.connect().await.map(drop).map_err(Status::from)
        }
        Place::ResponseStream => {
            let request = Request::new(Body::empty()).with_method("/t.T/M");
            let parts = async {
                futures::TryStreamExt::try_collect::<Vec<_>>(
                    client.call(request).await?.into_inner(),
                )
                .await
            };
            parts.await.map(drop)
        }
        _ => call("/t.T/M", Bytes::new().into()).await,
    };
    outcome.map_err(|status| status.code())
}

/// What takes each lock of both sides.
#[derive(Clone)]
struct Library(Channel, ServerHandle);

impl Library {
    fn enter(&self) {
        assert_eq!(self.0.stats().connections.len(), 1);
        assert!(!self.1.stats().connections.is_empty());
        drop(self.0.state());
        let request = Request::new(Body::from(Bytes::new())).with_method(RUN);
        drop(raw::Client::new(self.0.clone()).call(request));
    }
}

/// Provokes `place` with `action` in its hook, and returns the outcome. A call beside it, and the
/// connection, must come through.
async fn visit(place: Place, action: impl FnOnce(Library) + Send + 'static) -> Result<(), Code> {
    let (trap, probe) = (Trap(place, Hook::default()), Probe::default());
    let (for_filter, for_layer) = (trap.clone(), trap.clone());
    let server = Server::builder()
        .accept_filter(move |_| {
            for_filter.at(Place::AcceptFilter);
            true
        })
        .layer(tower::layer::layer_fn(move |routes| {
            TrappedLayer(for_layer.clone(), routes)
        }))
        .add_service(ProbeServer::new(probe.clone()))
        .add_named_service("t.T", TrappedService(trap.clone()));
    let rig = Rig::serve(server.bind(Sim::new().address()).await.unwrap(), &probe);
    let (client, channel) = rig.connect().await;
    let (orders, waiting) = futures::channel::mpsc::unbounded();
    orders.unbounded_send(order(7, 10)).unwrap();
    let mut bystander = client.chat(waiting).await.unwrap().into_inner();
    bystander.message().await.unwrap();

    let (library, returned) = (
        Library(channel.clone(), rig.handle.clone()),
        Arc::new(OnceLock::new()),
    );
    let note = returned.clone();
    *trap.1.0.lock().unwrap() = Some(Box::new(move || {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| action(library)));
        note.set(()).unwrap();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    }));
    let provoked = tokio::spawn(provoke(trap, channel.clone(), rig.address.clone()));
    let outcome = tokio::time::timeout(LONG, provoked).await;
    let outcome = outcome.unwrap_or_else(|_| panic!("{place:?} hung"));
    eventually(&format!("the hook at {place:?} returned"), || {
        returned.get().is_some()
    })
    .await;

    orders.unbounded_send(order(8, 10)).unwrap();
    assert_eq!(
        bystander.message().await.unwrap(),
        Some(order(8, 10)),
        "{place:?}"
    );
    drop(bystander);
    echoed(&client, 9, 10).await;
    assert_eq!(channel.stats().connections_made, 1, "{place:?}");
    rig.assert_idle(&channel).await;
    // Where the caller happens to drop a value last, its panic is the caller's own.
    outcome.unwrap_or_else(|panic| {
        let may_be_last = matches!(place, Place::DroppedStatus | Place::DroppedUnsentMessage);
        assert!(may_be_last, "{place:?}: {panic}");
        assert_eq!(
            panic.into_panic().downcast_ref(),
            Some(&"a test"),
            "{place:?}"
        );
        Ok(())
    })
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn a_panic_fails_only_what_it_served() {
    use Place::*;
    for place in PLACES {
        // Unlike `panic!`, this prints nothing.
        let outcome = visit(place, |_| std::panic::resume_unwind(Box::new("a test"))).await;
        let expected = match place {
            RequestEncoder(_) | ReplyEncoder(_) | RequestStream | ResponseStream => {
                Err(Code::Internal)
            }
            Handler | LayerReadiness | LayerCall | ServiceClone => Err(Code::Internal),
            LayerClone | AcceptFilter | Resolve => Err(Code::Unavailable),
            // The stream's own task may be the last to hold it.
            DroppedAttachment(_) | DroppedSentBuffer if outcome.is_err() => Err(Code::Internal),
            _ => Ok(()),
        };
        assert_eq!(outcome, expected, "{place:?}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn it_may_call_back_into_the_library() {
    for place in PLACES {
        let entered = Arc::new(AtomicBool::new(false));
        let note = entered.clone();
        let enter = move |library: Library| {
            library.enter();
            note.store(true, SeqCst);
        };
        assert_eq!(visit(place, enter).await, Ok(()), "{place:?}");
        assert!(entered.load(SeqCst), "{place:?}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn while_it_blocks_no_lock_is_held() {
    for place in PLACES {
        let got_through = Arc::new(AtomicBool::new(false));
        let (note, runtime) = (got_through.clone(), tokio::runtime::Handle::current());
        let block = move |library: Library| {
            let (done, wait) = mpsc::channel();
            runtime.spawn_blocking(move || {
                library.enter();
                done.send(())
            });
            note.store(wait.recv_timeout(LONG / 2).is_ok(), SeqCst);
        };
        assert_eq!(visit(place, block).await, Ok(()), "{place:?}");
        assert!(got_through.load(SeqCst), "{place:?}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn while_it_blocks_calls_and_deadlines_go_on() {
    for place in PLACES {
        let got_through = Arc::new(AtomicBool::new(false));
        let (note, runtime) = (got_through.clone(), tokio::runtime::Handle::current());
        let block = move |library: Library| {
            let (done, wait) = mpsc::channel();
            runtime.spawn_blocking(move || {
                let client = Client::new(library.0);
                tokio::runtime::Handle::current().block_on(async {
                    echoed(&client, 0, 10).await;
                    echoed(&client, 0, 100_000).await;
                    let endless = Order {
                        fate: Fate::Hang.into(),
                        ..Order::default()
                    };
                    let request = Request::new(endless).with_timeout(Duration::from_millis(20));
                    assert_fails(client.run(request).await, Code::DeadlineExceeded, "");
                });
                done.send(())
            });
            note.store(wait.recv_timeout(LONG / 2).is_ok(), SeqCst);
        };
        assert_eq!(visit(place, block).await, Ok(()), "{place:?}");
        assert!(got_through.load(SeqCst), "{place:?}");
    }
}

#[tokio::test]
async fn a_message_that_is_not_as_long_as_it_says_is_never_sent() {
    let rig = Rig::start(&Sim::new().address()).await;
    let (_, channel) = rig.connect().await;
    for (len, extra) in [(10, -1), (10, 1), (20_000, -1), (20_000, 1)] {
        let (hook, order) = (Hook::default(), order(1, len));
        let request = Request::new(Body::from_message(Encoder { hook, order, extra }));
        let outcome = channel.clone().oneshot(request.with_method(RUN)).await;
        assert!(!assert_fails(outcome, Code::Internal, "encoded_len").may_have_run());
    }
    assert_eq!(rig.handle.stats().calls, 0);
}

#[tokio::test(start_paused = true)]
async fn a_resolver_that_panics_is_named_and_asked_again() {
    let rig = Rig::start(&Sim::new().address()).await;
    for builder in [rig.builder(), rig.builder().balance()] {
        let trap = Trap(Place::Resolve, Hook::default());
        let builder = builder.resolver(TrappedResolver(trap.clone()));
        let arm = || {
            let panic = || std::panic::resume_unwind(Box::new("no luck"));
            *trap.1.0.lock().unwrap() = Some(Box::new(panic));
        };
        arm();
        let error = builder.clone().connect().await.unwrap_err().to_string();
        assert!(
            error.contains(r#"the resolver panicked: "no luck""#),
            "{error}"
        );
        arm();
        echoed(&Client::new(builder.lazy()), 1, 1).await;
    }
}
