//! One blocked task harms no other, wherever it blocks.

use std::{
    sync::{Arc, Mutex, mpsc},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use rdma_rpc::{Body, Channel, Code, Request, Response, Status, body::Part, raw::Client};
use rdma_rpc_tests::{Rig, assert_fails};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, eventually},
};
use tokio::{
    runtime::{Builder, Runtime},
    time::sleep,
};

use crate::serve_with;

on_every_fabric!(
    a_stream_that_blocks_between_messages_keeps_its_connection,
    a_quick_method_that_blocks_once_holds_up_no_call_beside_it,
    a_proxy_that_blocks_after_sending_holds_up_no_other_call,
    a_caller_that_blocks_after_sending_holds_up_no_other_call,
    a_server_whose_every_worker_is_blocked_is_found_dead,
);

const SECOND: Duration = Duration::from_secs(1);

/// Blocks whoever passes it, until it is opened.
#[derive(Clone)]
struct Gate(Arc<Mutex<mpsc::Receiver<()>>>);

/// A runtime whose workers may block. Dropping it opens the gate.
struct Workers {
    runtime: Option<Runtime>,
    gate: Gate,
    shut: Option<mpsc::Sender<()>>,
}

impl Gate {
    fn pass(&self) {
        let _ = self.0.lock().unwrap().recv();
    }
}

impl Workers {
    fn new(count: usize) -> Self {
        let mut builder = Builder::new_multi_thread();
        let (shut, gate) = mpsc::channel();
        Self {
            runtime: builder.worker_threads(count).enable_all().build().ok(),
            gate: Gate(Arc::new(Mutex::new(gate))),
            shut: Some(shut),
        }
    }

    fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> impl Future<Output = T> + 'static {
        let task = self.runtime.as_ref().unwrap().spawn(work);
        async { task.await.unwrap() }
    }

    async fn serve<F>(
        &self,
        fabric: &Fabric,
        handler: impl Fn(Gate, Request<Body>) -> F + Clone + Send + Sync + 'static,
    ) -> Rig
    where
        F: Future<Output = Result<Response<Body>, Status>> + Send + 'static,
    {
        let (fabric, gate) = (fabric.clone(), self.gate.clone());
        let handler = move |request| handler(gate.clone(), request);
        self.spawn(async move { serve_with(&fabric, handler).await })
            .await
    }

    async fn blocked(&self) {
        eventually("a worker blocks", || self.gate.0.try_lock().is_err()).await;
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// It gives a silent server up within 3 s.
async fn connect(rig: &Rig) -> Client {
    let builder = Channel::builder(&rig.address).keepalive(SECOND / 2, 5 * SECOND / 2);
    Client::new(builder.connect().await.unwrap())
}

async fn echo(gate: Gate, request: Request<Body>) -> Result<Response<Body>, Status> {
    let message = request.into_unary().await?.into_inner();
    if message == "block" {
        gate.pass();
    }
    Ok(Response::new(message.into()))
}

async fn say(client: &Client, text: &'static str) -> Result<(), Status> {
    let reply = client.unary("/t.T/Echo", Bytes::from(text)).await?;
    assert_eq!(reply.into_inner(), text);
    Ok(())
}

async fn a_stream_that_blocks_between_messages_keeps_its_connection(fabric: Fabric) {
    let mut workers = Workers::new(2);
    let rows = async |gate: Gate, _| {
        let row = move |number| {
            let gate = gate.clone();
            async move {
                match number {
                    0 => sleep(SECOND / 10).await,
                    _ => gate.pass(),
                }
                Ok(Part::Message(Bytes::new().into(), None))
            }
        };
        Ok(Response::new(Body::from_stream(
            stream::iter(0..2).then(row),
        )))
    };
    let rig = workers.serve(&fabric, rows).await;
    let client = connect(&rig).await;
    let method = rdma_rpc::Method::from_static("/t.T/Rows").server_streaming();
    let request = Request::new(Body::from(Bytes::new())).with_method(method);
    let mut rows = client.call(request).await.unwrap().into_inner();
    assert!(rows.try_next().await.unwrap().is_some());
    sleep(4 * SECOND).await;
    workers.shut = None;
    assert_eq!(rows.try_collect::<Vec<_>>().await.unwrap().len(), 1);
}

async fn a_quick_method_that_blocks_once_holds_up_no_call_beside_it(fabric: Fabric) {
    let mut workers = Workers::new(2);
    let rig = workers.serve(&fabric, echo).await;
    let client = connect(&rig).await;
    let warm_up = || futures::future::try_join_all((0..4).map(|_| say(&client, "quick")));
    for _ in 0..if let Fabric::Device = fabric {
        10
    } else {
        1000
    } {
        warm_up().await.unwrap();
    }
    // All three share a packet.
    let call =
        |text| client.call(Request::new(Body::from(Bytes::from(text))).with_method("/t.T/Echo"));
    let [before, blocked, after] = ["before", "block", "after"].map(call);
    tokio::try_join!(before, after).unwrap();
    workers.blocked().await;
    warm_up().await.unwrap();
    workers.shut = None;
    blocked.await.unwrap();
}

async fn a_proxy_that_blocks_after_sending_holds_up_no_other_call(fabric: Fabric) {
    let (mut workers, elsewhere) = (Workers::new(2), Workers::new(1));
    let backend = elsewhere.serve(&fabric, echo).await;
    let connecting = Channel::connect(backend.address.clone());
    let backend_client = Client::new(workers.spawn(connecting).await.unwrap());
    let forward = move |gate: Gate, request: Request<Body>| {
        let client = backend_client.clone();
        async move {
            let blocks = request.method().name() == "Compute";
            let reply = client.call(request);
            blocks.then(|| gate.pass());
            reply.await
        }
    };
    let second = match &fabric {
        Fabric::Sim(_) => Fabric::Sim(rdma_transport::testing::Sim::new()),
        other => other.clone(),
    };
    let proxy = workers.serve(&second, forward).await;
    let (one, other) = (connect(&proxy).await, connect(&proxy).await);
    say(&one, "first").await.unwrap();
    let blocked = one.call(Request::new(Body::from(Bytes::new())).with_method("/t.T/Compute"));
    workers.blocked().await;
    tokio::try_join!(say(&other, "another connection"), say(&one, "the same")).unwrap();
    workers.shut = None;
    blocked.await.unwrap();
}

async fn a_caller_that_blocks_after_sending_holds_up_no_other_call(fabric: Fabric) {
    let (mut workers, elsewhere) = (Workers::new(2), Workers::new(1));
    let rig = elsewhere.serve(&fabric, echo).await;
    let client = Client::new(
        workers
            .spawn(Channel::connect(rig.address.clone()))
            .await
            .unwrap(),
    );
    let (own, gate) = (client.clone(), workers.gate.clone());
    let blocked = workers.spawn(async move {
        sleep(SECOND / 10).await;
        let reply = own.call(Request::new(Body::from(Bytes::new())).with_method("/t.T/Echo"));
        gate.pass();
        reply.await.map(drop)
    });
    workers.blocked().await;
    eventually("its own call arrives", || rig.handle.stats().calls == 1).await;
    workers
        .spawn(async move { say(&client, "beside it").await })
        .await
        .unwrap();
    workers.shut = None;
    blocked.await.unwrap();
}

async fn a_server_whose_every_worker_is_blocked_is_found_dead(fabric: Fabric) {
    // A simulated network that is used again may still have its last listener.
    let another = match fabric {
        Fabric::Sim(_) => Fabric::Sim(rdma_transport::testing::Sim::new()),
        _ => fabric.clone(),
    };
    for (count, fabric) in [(1, fabric), (2, another)] {
        let workers = Workers::new(count);
        let rig = workers.serve(&fabric, echo).await;
        let client = connect(&rig).await;
        let calls = futures::future::join_all((0..count).map(|_| say(&client, "block")));
        for outcome in calls.await {
            assert_fails(outcome, Code::Unavailable, "keepalives");
        }
    }
}
