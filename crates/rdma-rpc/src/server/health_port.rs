//! A port in the clear that has only the health service. Whoever can reach it is a stranger.

use std::time::Duration;

use futures::{FutureExt, future::BoxFuture};
use rdma_transport::Config;

use super::{
    Policy, Routes, cores::Workers, listen::Acceptor, listener::Port, states::ListenerStates,
};
use crate::{
    Address, Error, ErrorKind, Scheme, erased::BoxService, health::NAME as HEALTH, proto::Options,
};

pub(super) fn bind(
    address: Address,
    config: Config,
    routes: &Routes,
    policy: &Policy,
) -> BoxFuture<'static, Result<(Acceptor, BoxService), Error>> {
    let health = routes.only(HEALTH);
    let policy = Policy {
        max_connections: 256,
        max_total_calls: 1024,
        memory_budget: 16 << 20,
        ..policy.clone()
    };
    let mut options = Options::default();
    let limits = &mut options.limits;
    (limits.max_calls, limits.max_message, limits.max_metadata) = (64, 4 << 10, 8 << 10);
    options.has_own_window = true;
    let config = config.handshake_timeout(Duration::from_secs(10));
    async move {
        if address.scheme() != Scheme::Grpc {
            let text = format!("health_in_the_clear takes a grpc:// address, and not {address}");
            return Err(Error::new(ErrorKind::InvalidAddress, text));
        }
        let health = health.ok_or_else(|| {
            let text =
                format!("health_in_the_clear needs the service {HEALTH}; add it with add_service");
            Error::new(ErrorKind::InvalidInput, text)
        })?;
        let states = ListenerStates::default();
        let port = Port::bind_in_the_clear(address, config, states.entries(0, false)).await?;
        let acceptor = Acceptor::new(vec![port], states, options, policy, Workers::default())?;
        Ok((acceptor, Box::new(health) as BoxService))
    }
    .boxed()
}
