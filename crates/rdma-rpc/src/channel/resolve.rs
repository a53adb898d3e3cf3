//! Finding the servers behind an address.

use std::{future::pending, sync::Arc};

use futures::future::BoxFuture;
use tokio::sync::watch;

use crate::{Address, Error, ErrorKind, ToAddress, user_code::run_async};

/// The address of a channel that has only a list.
const NO_TARGET: &str = "mem://endpoints";

/// Turns a channel's address into those of its servers.
///
/// A channel asks before each attempt to connect. One that
/// [balances](super::ChannelBuilder::balance) asks at intervals, and when a connection fails.
/// A panic in it fails that one attempt.
pub trait Resolver: Send + Sync + 'static {
    /// The servers of `target` now. Host names among them are looked up in the DNS.
    fn resolve(&self, target: &Address)
    -> impl Future<Output = Result<Vec<Address>, Error>> + Send;

    /// Ends when the answer is no longer `known`, so that a balancing channel asks again at once.
    /// By default it never ends.
    fn changed(&self, known: &[Address]) -> impl Future<Output = ()> + Send {
        let _ = known;
        pending()
    }
}

/// The system's resolver, which is the default.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Dns;

impl Resolver for Dns {
    async fn resolve(&self, target: &Address) -> Result<Vec<Address>, Error> {
        target.lookup().await
    }
}

/// A list of servers that the program keeps up to date. Clones share the list.
///
/// ```
/// # fn main() -> Result<(), rdma_rpc::Error> {
/// use rdma_rpc::{Channel, channel::Endpoints};
///
/// let servers = Endpoints::new(["rdma://node1:7471", "rdma://node2:7471"])?;
/// let channel = Channel::balance(servers.clone()).lazy();
/// servers.set(["rdma://node2:7471", "rdma://node3:7471"])?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Endpoints(watch::Sender<Vec<Address>>);

impl Endpoints {
    /// A list of these servers.
    pub fn new(addresses: impl IntoIterator<Item: ToAddress>) -> Result<Self, Error> {
        let endpoints = Self(watch::Sender::default());
        endpoints.set(addresses).map(|()| endpoints)
    }

    /// Replaces the list. Calls on a server that is left out go on to their end. Those with a
    /// [route](super::Route) that begin after this go by the new list.
    pub fn set(&self, addresses: impl IntoIterator<Item: ToAddress>) -> Result<(), Error> {
        let parsed = addresses.into_iter().map(|address| address.to_address());
        self.0.send_replace(parsed.collect::<Result<_, _>>()?);
        Ok(())
    }

    pub(super) fn version(&self) -> ListVersion {
        ListVersion(self.0.subscribe())
    }
}

/// Stands for what [`Endpoints`] had at one time.
#[derive(Clone)]
pub(super) struct ListVersion(watch::Receiver<Vec<Address>>);

impl ListVersion {
    #[inline]
    pub(super) fn is_outdated(&self) -> bool {
        matches!(self.0.has_changed(), Ok(true))
    }

    /// The channel's plan keeps the list alive.
    pub(super) async fn outdated(mut self) {
        let _ = self.0.changed().await;
    }
}

impl Resolver for Endpoints {
    async fn resolve(&self, _: &Address) -> Result<Vec<Address>, Error> {
        Ok(self.0.borrow().clone())
    }

    async fn changed(&self, known: &[Address]) {
        let _ = self.0.subscribe().wait_for(|list| list != known).await;
    }
}

impl super::Channel {
    /// Settings for a channel that [balances](super::ChannelBuilder::balance) over a list.
    pub fn balance(endpoints: Endpoints) -> super::ChannelBuilder {
        Self::builder(NO_TARGET).resolver(endpoints).balance()
    }
}

/// [`Resolver`] as a trait object that never panics.
pub(super) trait AnyResolver: Send + Sync {
    fn resolve<'a>(&'a self, target: &'a Address) -> BoxFuture<'a, Result<Vec<Address>, Error>>;
    fn changed<'a>(&'a self, known: &'a [Address]) -> BoxFuture<'a, ()>;
}

impl<R: Resolver> AnyResolver for R {
    fn resolve<'a>(&'a self, target: &'a Address) -> BoxFuture<'a, Result<Vec<Address>, Error>> {
        Box::pin(async {
            let answer = run_async("the resolver", async {
                Resolver::resolve(self, target).await
            });
            let found = answer
                .await
                .map_err(|text| Error::new(ErrorKind::Unreachable, text))??;
            // TLS must not rest on the resolver's word, unless the channel has no name of its own.
            Ok(match target.to_string() == NO_TARGET {
                true => found,
                false => found.into_iter().map(|it| it.found_for(target)).collect(),
            })
        })
    }

    fn changed<'a>(&'a self, known: &'a [Address]) -> BoxFuture<'a, ()> {
        Box::pin(async {
            let change = run_async("the resolver", async {
                Resolver::changed(self, known).await
            });
            if change.await.is_err() {
                // The channel still asks at its intervals, and asking at once would spin.
                pending().await
            }
        })
    }
}

/// The numeric addresses of `target`. One name that fails does not spoil the others.
pub(super) async fn resolve_fully(
    resolver: Arc<dyn AnyResolver>,
    target: Address,
) -> Result<Vec<Address>, Error> {
    let mut found = Vec::new();
    let mut failure = no_endpoints();
    for address in resolver.resolve(&target).await? {
        match address.lookup().await {
            Ok(numeric) => found.extend(numeric),
            Err(error) => failure = error,
        }
    }
    if found.is_empty() {
        Err(failure)
    } else {
        Ok(found)
    }
}

pub(super) fn no_endpoints() -> Error {
    Error::new(ErrorKind::Unreachable, "the resolver knows of no server")
}
