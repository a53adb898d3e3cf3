//! A service, with its type erased.
//!
//! Generic code is compiled again in each user's crate, for each stack of layers, and so is every
//! `async fn` that it awaits. Behind this trait and a boxed future, the accept loop, the dispatcher and
//! HTTP/2 are compiled once. tower's `BoxCloneService` would box a generated server's future a second
//! and a third time, once for the routes and once for the layers.

use std::{
    any::Any,
    task::{Context, Poll},
};

use crate::{Body, Request, Response, RpcService, Status, codegen::Reply};

pub(crate) type BoxService = Box<dyn ErasedService>;

pub(crate) trait ErasedService: Send {
    fn duplicate(&self) -> BoxService;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>>;

    fn call(&mut self, request: Request<Body>) -> Reply;
}

impl<S: RpcService + Clone> ErasedService for S {
    fn duplicate(&self) -> BoxService {
        Box::new(self.clone())
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        tower::Service::poll_ready(self, cx).map_err(Status::from_error)
    }

    fn call(&mut self, request: Request<Body>) -> Reply {
        boxed(tower::Service::call(self, request))
    }
}

/// Boxes a future, unless it is boxed already, as a generated server's is.
#[inline(always)]
fn boxed<F, E>(future: F) -> Reply
where
    F: Future<Output = Result<Response<Body>, E>> + Send + 'static,
    E: Into<tower::BoxError>,
{
    let mut future = Some(future);
    match (&mut future as &mut dyn Any)
        .downcast_mut::<Option<Reply>>()
        .and_then(Option::take)
    {
        Some(reply) => reply,
        None => {
            let future = future.expect("it was not taken");
            Box::pin(async { future.await.map_err(Status::from_error) })
        }
    }
}
