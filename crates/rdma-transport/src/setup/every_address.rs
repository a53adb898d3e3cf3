//! Listening on every address of a name, since a client may come to any of them.

use std::{net::SocketAddr, task::Poll};

use crate::{Address, Error, ErrorKind};

/// A port that was picked for one address may be taken on another.
const PORTS_TO_TRY: usize = 8;

/// Listens on one port at each address in `found` that this host can use, and gives at least one listener.
/// `listen` gives a listener and where it is.
pub(crate) async fn listen_on_all<T, F: Future<Output = Result<(SocketAddr, T), Error>>>(
    wanted: &Address,
    found: &[Address],
    listen: impl Fn(Address) -> F,
) -> Result<Vec<(Address, T)>, Error> {
    let mut tries = if wanted.port() == 0 { PORTS_TO_TRY } else { 1 };
    loop {
        tries -= 1;
        match try_each(found, &listen).await {
            Err(error) if error.kind() == ErrorKind::AddressInUse && tries > 0 => {}
            outcome => {
                return outcome.map_err(|it| it.context(format_args!("cannot listen on {wanted}")));
            }
        }
    }
}

async fn try_each<T, F: Future<Output = Result<(SocketAddr, T), Error>>>(
    found: &[Address],
    listen: impl Fn(Address) -> F,
) -> Result<Vec<(Address, T)>, Error> {
    let (mut listeners, mut failures) = (Vec::<(Address, T)>::new(), Vec::new());
    for address in found {
        let port = listeners.first().map_or(address, |it| &it.0).port();
        let address = address.clone().with_port(port);
        match listen(address.clone()).await {
            Ok((local, listener)) => listeners.push((address.at(local), listener)),
            // Some of the name's clients would reach the other listener.
            Err(error) if error.kind() == ErrorKind::AddressInUse && found.len() > 1 => {
                return Err(error.context(address));
            }
            Err(error) => failures.push((address, error)),
        }
    }
    if listeners.is_empty() {
        let none = || Error::new(ErrorKind::InvalidAddress, "the name has no address");
        return Err(failures.into_iter().next().map_or_else(none, |it| it.1));
    }
    for (address, error) in failures {
        tracing::warn!(%address, %error, "not listening on one of a name's addresses");
    }
    Ok(listeners)
}

/// Begins after the listener that was last ready, so that a busy one does not starve the rest.
pub(crate) fn poll_in_turn<L, T>(
    listeners: &mut [L],
    turn: &mut usize,
    mut poll: impl FnMut(&mut L) -> Poll<T>,
) -> Poll<T> {
    for _ in 0..listeners.len() {
        *turn = (*turn + 1) % listeners.len();
        if let ready @ Poll::Ready(_) = poll(&mut listeners[*turn]) {
            return ready;
        }
    }
    Poll::Pending
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::{Config, Connector, Listener};

    async fn bind(port: u16, hosts: &[&str]) -> Result<Listener, Error> {
        let at = |host: &&str| format!("tcp://{host}:{port}").parse().unwrap();
        let found = Vec::from_iter(hosts.iter().map(at));
        Listener::bind_found(&at(&"name"), &found, Config::new()).await
    }

    #[tokio::test]
    async fn each_address_of_this_host_is_served_on_one_port() {
        let hosts = ["192.0.2.99", "127.0.0.1", "127.0.0.2"];
        let mut listener = bind(0, &hosts).await.unwrap();
        let addresses = Vec::from_iter(listener.local_addresses().cloned());
        assert!(addresses.iter().map(Address::host).eq(hosts[1..].to_vec()));
        assert_eq!(addresses[0].port(), addresses[1].port());
        for address in addresses.iter().rev() {
            let accepted = async { listener.accept().await.accept().await };
            let connected = Connector::new(Config::new()).connect(address);
            tokio::try_join!(accepted, connected).unwrap();
        }
    }

    #[tokio::test]
    async fn one_address_in_use_or_none_of_this_host_is_an_error() {
        let other = bind(0, &["127.0.0.2"]).await.unwrap();
        let error = bind(other.local_address().port(), &["127.0.0.3", "127.0.0.2"]);
        let error = error.await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AddressInUse);
        assert!(error.to_string().contains("127.0.0.2"), "{error}");
        let error = bind(0, &["192.0.2.98", "192.0.2.99"]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidAddress);
    }
}
