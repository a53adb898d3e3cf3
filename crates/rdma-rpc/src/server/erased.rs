//! The layered service, with its type erased.
//!
//! Generic code is compiled again in each user's crate, for each stack of layers, and so is every
//! `async fn` that it awaits. Behind this trait and a boxed future, the accept loop, the driver and
//! HTTP/2 are compiled once.

use std::sync::Arc;
#[cfg(feature = "grpc")]
use std::task::{Context, Poll};

use super::dispatch::Dispatcher;
#[cfg(feature = "grpc")]
use crate::{Body, Request, Status, codegen::Reply};
use crate::{
    RpcService,
    conn::{Connection, Dispatch},
};

pub(crate) type BoxService = Box<dyn ErasedService>;

pub(crate) trait ErasedService: Send {
    fn duplicate(&self) -> BoxService;

    /// Native calls reach the service through this, which knows its type.
    fn into_dispatcher(self: Box<Self>, connection: Arc<Connection>) -> Box<dyn Dispatch>;

    #[cfg(feature = "grpc")]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>>;

    #[cfg(feature = "grpc")]
    fn call(&mut self, request: Request<Body>) -> Reply;
}

impl<S: RpcService + Clone> ErasedService for S {
    fn duplicate(&self) -> BoxService {
        Box::new(self.clone())
    }

    fn into_dispatcher(self: Box<Self>, connection: Arc<Connection>) -> Box<dyn Dispatch> {
        Box::new(Dispatcher::new(*self, connection))
    }

    #[cfg(feature = "grpc")]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        tower::Service::poll_ready(self, cx).map_err(Status::from_error)
    }

    #[cfg(feature = "grpc")]
    fn call(&mut self, request: Request<Body>) -> Reply {
        super::routes::boxed(tower::Service::call(self, request))
    }
}
