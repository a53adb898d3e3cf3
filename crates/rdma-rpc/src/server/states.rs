//! How each of a server's addresses is doing.

use tokio::sync::watch;

use crate::{Address, Error};

/// One address of a server, from [`ServerHandle::listeners`](super::ServerHandle::listeners).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ListenerStatus {
    /// With the port that was picked, once it has been listened on.
    pub address: Address,
    /// Whether it is an [`optional_address`](super::Server::optional_address).
    pub is_optional: bool,
    /// Whether clients can reach it.
    pub state: ListenerState,
    /// The place of the address that was given. All those of one name have the same.
    given: usize,
}

/// Whether clients can reach an address of a server.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ListenerState {
    /// As far as this host can tell, they can.
    Listening,
    /// Not for now, as when its card is gone or its port is down. The server keeps trying.
    Down(Error),
    /// The server is shutting down, or has stopped.
    Closed,
}

/// Those of one server. Its health service finds them among a request's extensions.
#[derive(Clone, Debug, Default)]
pub(crate) struct ListenerStates(pub(super) watch::Sender<Vec<ListenerStatus>>);

/// The entries of one address that was given. They close when this is dropped.
pub(super) struct Entries {
    states: ListenerStates,
    given: usize,
    pub(super) is_optional: bool,
}

impl ListenerStatus {
    fn is_listening(&self) -> bool {
        matches!(self.state, ListenerState::Listening)
    }
}

/// Whether some address can be reached, and so can each that is not optional.
pub(crate) fn are_healthy(listeners: &[ListenerStatus]) -> bool {
    let is_served = |given| (listeners.iter()).any(|it| it.given == given && it.is_listening());
    listeners.iter().any(ListenerStatus::is_listening)
        && (listeners.iter()).all(|it| it.is_optional || is_served(it.given))
}

pub(crate) fn are_closed(listeners: &[ListenerStatus]) -> bool {
    (listeners.iter()).all(|it| matches!(it.state, ListenerState::Closed))
}

impl ListenerStates {
    pub(crate) fn subscribe(&self) -> watch::Receiver<Vec<ListenerStatus>> {
        self.0.subscribe()
    }

    pub(super) fn entries(&self, given: usize, is_optional: bool) -> Entries {
        Entries {
            states: self.clone(),
            given,
            is_optional,
        }
    }

    fn set_where(&self, is_meant: impl Fn(&ListenerStatus) -> bool, state: &ListenerState) {
        self.0.send_modify(|all| {
            (all.iter_mut().filter(|it| is_meant(it))).for_each(|it| it.state = state.clone());
        });
    }
}

impl Entries {
    pub(super) fn replace(&self, addresses: &[Address], state: &ListenerState) {
        self.states.0.send_modify(|all| {
            all.retain(|it| it.given != self.given);
            all.extend(addresses.iter().map(|address| ListenerStatus {
                address: address.clone(),
                is_optional: self.is_optional,
                state: state.clone(),
                given: self.given,
            }));
            all.sort_by_key(|it| it.given);
        });
    }

    /// What a listener calls at each end of an outage.
    pub(super) fn on_outage(&self) -> impl Fn(&Address, Option<&Error>) + use<> {
        let states = self.states.clone();
        move |address, outage| {
            let state = outage
                .cloned()
                .map_or(ListenerState::Listening, ListenerState::Down);
            states.set_where(|it| it.address == *address, &state);
        }
    }
}

impl Drop for Entries {
    fn drop(&mut self) {
        (self.states).set_where(|it| it.given == self.given, &ListenerState::Closed);
    }
}
