//! Choosing a service by the name in a call's path.

use std::{
    fmt,
    future::{poll_fn, ready},
    panic::AssertUnwindSafe,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use sync_wrapper::SyncWrapper;
use tower::Service;

use super::states::ListenerStates;
use crate::{
    Body, Error, ErrorKind, Request, Response, RpcService, Status, codegen::Reply,
    erased::BoxService,
};

/// A service that knows its own name, as every generated server does.
pub trait NamedService {
    /// `package.Service`
    const NAME: &'static str;
    /// The encoded descriptors of its file and that file's imports, for reflection.
    const FILE_DESCRIPTOR_SET: &'static [u8] = &[];
}

/// The services of a [`Server`](super::Server), as the one service that its layers wrap.
///
/// It is always ready. A service that is not makes only its own calls wait.
#[derive(Default)]
pub struct Routes {
    /// A panic cannot leave it half changed, since serving only reads it.
    table: AssertUnwindSafe<Arc<Vec<Route>>>,
    /// This clone's own copy of each service that it has called.
    instances: AssertUnwindSafe<Vec<Option<SyncWrapper<BoxService>>>>,
}

#[derive(Clone)]
struct Route {
    /// `None` takes every call that no other route does, and comes last.
    name: Option<Arc<str>>,
    descriptors: &'static [u8],
    /// For the health service, which may be inside any layers, and shared with other servers.
    listeners: Option<ListenerStates>,
    /// A service need not be `Sync`, so connections take turns to clone it. Its `clone` is the
    /// user's code, so one that finds another at it waits without blocking its thread.
    prototype: Arc<tokio::sync::Mutex<BoxService>>,
}

#[inline(always)]
fn serve(service: &mut BoxService, request: Request<Body>) -> Reply {
    let failure = match service.poll_ready(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Ok(())) => return service.call(request),
        Poll::Ready(Err(status)) => Some(status),
        Poll::Pending => None,
    };
    serve_when_ready(service, request, failure)
}

#[cold]
fn serve_when_ready(
    service: &mut BoxService,
    request: Request<Body>,
    failure: Option<Status>,
) -> Reply {
    // The instance that has joined a queue goes with the call, and one that failed is done.
    let fresh = service.duplicate();
    let mut service = std::mem::replace(service, fresh);
    Box::pin(async move {
        failure.map_or(Ok(()), Err)?;
        poll_fn(|cx| service.poll_ready(cx)).await?;
        service.call(request).await
    })
}

impl Routes {
    pub(crate) fn add(
        &mut self,
        name: Option<&str>,
        descriptors: &'static [u8],
        service: impl RpcService + Clone,
    ) {
        let table = Arc::make_mut(&mut self.table.0);
        table.push(Route {
            name: name.map(Arc::from),
            descriptors,
            listeners: None,
            prototype: Arc::new(tokio::sync::Mutex::new(Box::new(service))),
        });
        table.sort_by_key(|route| route.name.is_none());
    }

    pub(super) fn tell_health_of(&mut self, listeners: &ListenerStates) {
        let is_health = |it: &&mut Route| it.name.as_deref() == Some(crate::health::NAME);
        if let Some(route) = Arc::make_mut(&mut self.table.0).iter_mut().find(is_health) {
            route.listeners = Some(listeners.clone());
        }
    }

    /// The name and the descriptors of each service.
    pub(crate) fn services(&self) -> impl Iterator<Item = (&str, &'static [u8])> {
        self.table
            .iter()
            .filter_map(|route| Some((route.name.as_deref()?, route.descriptors)))
    }

    pub(crate) fn has_fallback(&self) -> bool {
        self.table.last().is_some_and(|route| route.name.is_none())
    }

    /// Routes that have just this service, if it is here.
    #[cfg(feature = "grpc")]
    pub(super) fn only(&self, name: &str) -> Option<Self> {
        let route = self
            .table
            .iter()
            .find(|it| it.name.as_deref() == Some(name))?;
        Some(Self {
            table: AssertUnwindSafe(Arc::new(vec![route.clone()])),
            ..Self::default()
        })
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        for (index, route) in self.table.iter().enumerate() {
            if self.table[..index]
                .iter()
                .any(|earlier| earlier.name == route.name)
            {
                let name = route.name.as_deref().unwrap_or("for unknown names");
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    format!("the service {name} was added twice"),
                ));
            }
        }
        Ok(())
    }
}

impl Service<Request<Body>> for Routes {
    type Response = Response<Body>;
    type Error = Status;
    type Future = Reply;

    #[inline]
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, mut request: Request<Body>) -> Reply {
        request.head.enforce_deadline();
        let path = request.method().path().as_bytes();
        let serves = |route: &Route| {
            route.name.as_ref().is_none_or(|name| {
                path.get(1 + name.len()) == Some(&b'/') && &path[1..=name.len()] == name.as_bytes()
            })
        };
        let Some(index) = self.table.iter().position(serves) else {
            let text = format!("the server has no service {:?}", request.method().service());
            return Box::pin(ready(Err(Status::unimplemented(text))));
        };
        if let Some(listeners) = &self.table[index].listeners {
            show_listeners(request.extensions_mut(), listeners);
        }
        if self.instances.is_empty() {
            self.instances.resize_with(self.table.len(), || None);
        }
        let instance = match &mut self.instances[index] {
            Some(instance) => instance,
            none => {
                let prototype = &self.table[index].prototype;
                let Ok(free) = prototype.try_lock() else {
                    return Box::pin(serve_in_turn(prototype.clone(), request));
                };
                none.insert(SyncWrapper::new(free.duplicate()))
            }
        };
        serve(instance.get_mut(), request)
    }
}

#[cold]
fn show_listeners(extensions: &mut crate::Extensions, listeners: &ListenerStates) {
    extensions.insert(listeners.clone());
}

async fn serve_in_turn(
    prototype: Arc<tokio::sync::Mutex<BoxService>>,
    request: Request<Body>,
) -> Result<Response<Body>, Status> {
    let mut service = prototype.lock().await.duplicate();
    serve(&mut service, request).await
}

impl Clone for Routes {
    fn clone(&self) -> Self {
        Self {
            table: AssertUnwindSafe(self.table.clone()),
            instances: AssertUnwindSafe(Vec::new()),
        }
    }
}

impl fmt::Debug for Routes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.services().map(|(name, _)| name))
            .finish()
    }
}
