//! Listing the cards that rails can use.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::Mutex,
    time::{Duration, Instant},
};

use rdma_core_rs::{self as rdma, PortState};

use super::by_name::gids;
use crate::{
    Scheme,
    fabric::Card,
    sync::{lock, offloaded},
};

/// A look binds to every address, so all of a process's connections share one for this long.
const FRESH: Duration = Duration::from_secs(1);

/// By whether they are for `ib://`.
static LOOKS: Mutex<BTreeMap<bool, (Instant, Vec<Card>)>> = Mutex::new(BTreeMap::new());

pub(in crate::fabric) async fn cards(scheme: Scheme) -> Vec<Card> {
    let is_ib = scheme == Scheme::Ib;
    let fresh = move || {
        let looks = lock(&LOOKS);
        Some(
            looks
                .get(&is_ib)
                .filter(|it| it.0.elapsed() < FRESH)?
                .1
                .clone(),
        )
    };
    let look_again = move || {
        fresh().unwrap_or_else(|| {
            let found = look(is_ib);
            let mut looks = lock(&LOOKS);
            let last = looks.entry(is_ib).or_insert((Instant::now(), Vec::new()));
            last.0 = Instant::now();
            match found {
                Ok(cards) => last.1 = cards,
                // A lack of descriptors, say, shows nothing about the cards.
                Err(error) => tracing::debug!(%error, "cannot list this host's cards"),
            }
            last.1.clone()
        })
    };
    match fresh() {
        Some(cards) => cards,
        None => offloaded(rdma::offload_setup, look_again).await,
    }
}

/// This blocks.
fn look(is_ib: bool) -> rdma::Result<Vec<Card>> {
    let card = |ip: IpAddr, device: &rdma::Device| Card {
        name: device.name().into(),
        ip,
    };
    let mut cards = Vec::new();
    if is_ib {
        for device in rdma::Device::all()? {
            cards.extend(
                gids(&device)
                    .unwrap_or_default()
                    .into_iter()
                    .map(|it| card(it, &device)),
            );
        }
    } else {
        let addresses = rdma::local_addresses()?.into_iter();
        cards.extend(
            addresses
                .filter(|it| is_up(&it.1))
                .map(|(ip, device)| card(ip, &device)),
        );
    }
    cards.sort();
    Ok(cards)
}

pub(super) fn is_up(device: &rdma::Device) -> bool {
    (device.ports()).is_ok_and(|ports| ports.iter().any(|it| it.state == PortState::Active))
}
