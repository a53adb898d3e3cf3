//! Calls through a client's layers.
//!
//! tower has no way to undo `poll_ready`. Once that has been pending, the stack may be in line for a permit that other
//! clients share, and it keeps the permit until its next `call`. So whoever gives up waiting leaves a task to make
//! that call, unless another caller comes first. The task's runtime may stand still or end, so it holds no lock while
//! it waits, and has a twin on the [`Clock`].

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Weak},
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::future::poll_immediate;
use tokio::{
    runtime::Handle,
    sync::Mutex,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    Body, Request, Response, RpcService, Status, clock::Clock, request::until, sync::lock,
};

/// A stack wakes only the last to have polled it, so the others look again after this long.
const LOOK_AGAIN: Duration = Duration::from_millis(50);

pub(super) struct Stack<T> {
    layers: Mutex<Layers<T>>,
    releases: std::sync::Mutex<(JoinSet<()>, Option<Arc<Clock>>)>,
}

struct Layers<T> {
    service: T,
    is_in_line: bool,
}

/// Marks a request that is made only to give a permit back.
#[derive(Clone)]
pub(crate) struct Unwanted;

/// A call that waits to enter the stack.
struct Waiter<'a, T: RpcService> {
    stack: &'a Arc<Stack<T>>,
    runtime: Option<Handle>,
    has_entered: bool,
}

impl<T: RpcService> Stack<T> {
    pub(super) fn new(service: T) -> Self {
        Self {
            layers: Mutex::new(Layers {
                service,
                is_in_line: false,
            }),
            releases: Default::default(),
        }
    }

    pub(super) async fn call(
        self: Arc<Self>,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, Status> {
        const IN_LAYERS: &str = "in the client's layers";
        request.head.origin.detach();
        let deadline = request.head.deadline;
        let response = until(deadline, IN_LAYERS, self.enter(request))
            .await
            .map_err(|status| status.ran(false))?;
        // The channel keeps the deadline too, and knows whether the call ran: let it speak first.
        let backstop = deadline.map(|deadline| deadline + Duration::from_millis(2));
        until(backstop, IN_LAYERS, async {
            response.await.map_err(Status::from_error)
        })
        .await
    }

    async fn enter(self: &Arc<Self>, request: Request<Body>) -> Result<T::Future, Status> {
        // First, so that it is dropped when the lock is free.
        let mut slot = None;
        let mut entry = pin!(async {
            let mut layers = self.layers.lock().await;
            poll_fn(|cx| layers.poll_ready(cx)).await?;
            Ok(layers.service.call(request))
        });
        if let Some(response) = poll_immediate(&mut entry).await {
            return response;
        }
        let waiter = slot.insert(Waiter {
            stack: self,
            runtime: Handle::try_current().ok(),
            has_entered: false,
        });
        let response = entry.await;
        waiter.has_entered = true;
        response
    }

    fn poll_release(&self, cx: &mut Context<'_>) -> Poll<()> {
        let Ok(mut layers) = self.layers.try_lock() else {
            return Poll::Pending;
        };
        if layers.is_in_line && ready!(layers.poll_ready(cx)).is_ok() {
            // With no message, it is harmless even if a layer takes the mark off.
            let mut request = Request::new(Body::from_stream(futures::stream::pending()));
            request.extensions_mut().insert(Unwanted);
            drop(layers.service.call(request));
        }
        Poll::Ready(())
    }
}

impl<T: RpcService> Layers<T> {
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        let readiness = self.service.poll_ready(cx).map_err(Status::from_error);
        self.is_in_line = readiness.is_pending();
        readiness
    }
}

/// The layers see the `runtime` of the call that gave up, wherever this runs.
async fn release<T: RpcService>(stack: Weak<Stack<T>>, runtime: Option<Handle>) {
    let look = |cx: &mut Context<'_>| {
        let _entered = runtime.as_ref().map(Handle::enter);
        stack
            .upgrade()
            .map_or(Poll::Ready(()), |it| it.poll_release(cx))
    };
    while timeout(LOOK_AGAIN, poll_fn(&look)).await.is_err() {}
}

impl<T: RpcService> Drop for Waiter<'_, T> {
    fn drop(&mut self) {
        if self.has_entered {
            return;
        }
        let release = || release(Arc::downgrade(self.stack), self.runtime.clone());
        let (mut tasks, clock) = (JoinSet::new(), Clock::shared());
        if let Some(runtime) = &self.runtime {
            tasks.spawn_on(release(), runtime);
        }
        if let Some(clock) = &clock {
            let twin = release();
            tasks.spawn_on(
                async {
                    sleep(LOOK_AGAIN).await;
                    twin.await
                },
                &clock.runtime,
            );
        }
        let _earlier = std::mem::replace(&mut *lock(&self.stack.releases), (tasks, clock));
    }
}
