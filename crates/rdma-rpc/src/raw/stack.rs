//! Calls through a client's layers.
//!
//! tower has no way to undo `poll_ready`. Once that has been pending, the stack may be in line for a permit that other
//! clients share, and it keeps the permit until its next `call`. So whoever gives up waiting leaves a task to make
//! that call, and the next caller relieves the task.

use std::{future::poll_fn, sync::Arc, time::Duration};

use futures::stream;
use tokio::{runtime::Handle, sync::Mutex, task::JoinSet};

use crate::{Body, Request, Response, RpcService, Status, request::until, sync::lock};

pub(super) struct Stack<T> {
    shared: Arc<Mutex<Layers<T>>>,
    release: std::sync::Mutex<Option<JoinSet<()>>>,
}

struct Layers<T> {
    service: T,
    is_in_line: bool,
}

/// A call that has yet to enter the stack.
struct Waiter<'a, T: RpcService>(&'a Stack<T>);

impl<T: RpcService> Stack<T> {
    pub(super) fn new(service: T) -> Self {
        let layers = Layers {
            service,
            is_in_line: false,
        };
        Self {
            shared: Arc::new(Mutex::new(layers)),
            release: None.into(),
        }
    }

    pub(super) async fn call(
        self: Arc<Self>,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, Status> {
        const IN_LAYERS: &str = "in the client's layers";
        request.head.origin.detach();
        let deadline = request.head.deadline;
        let enter = async {
            self.set_release(None);
            let waiter = Waiter(&self);
            let response = self.shared.lock().await.enter(request).await;
            std::mem::forget(waiter);
            response
        };
        let response = until(deadline, IN_LAYERS, enter)
            .await
            .map_err(|status| status.ran(false))?;
        // The channel keeps the deadline too, and knows whether the call ran: let it speak first.
        let backstop = deadline.map(|deadline| deadline + Duration::from_millis(2));
        until(backstop, IN_LAYERS, async {
            response.await.map_err(Status::from_error)
        })
        .await
    }

    /// Ends the earlier task, outside the lock.
    fn set_release(&self, task: Option<JoinSet<()>>) {
        let earlier = std::mem::replace(&mut *lock(&self.release), task);
        drop(earlier);
    }
}

impl<T: RpcService> Layers<T> {
    async fn enter(&mut self, request: Request<Body>) -> Result<T::Future, Status> {
        self.is_in_line = true;
        let readiness = poll_fn(|cx| self.service.poll_ready(cx).map_err(Status::from_error)).await;
        self.is_in_line = false;
        readiness.map(|()| self.service.call(request))
    }
}

impl<T: RpcService> Drop for Waiter<'_, T> {
    fn drop(&mut self) {
        let Ok(runtime) = Handle::try_current() else {
            return;
        };
        let (shared, mut task) = (self.0.shared.clone(), JoinSet::new());
        let release = async move {
            let mut layers = shared.lock().await;
            if layers.is_in_line {
                // Even if a layer gives it a method, no handler can get a message from it.
                let nothing = stream::iter([Err(Status::cancelled("the call was given up"))]);
                drop(layers.enter(Request::new(Body::from_stream(nothing))).await);
            }
        };
        task.spawn_on(release, &runtime);
        self.0.set_release(Some(task));
    }
}
