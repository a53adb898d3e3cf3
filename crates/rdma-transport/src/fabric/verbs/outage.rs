//! Noticing that nothing can reach a listener. The CM tells a wildcard listener nothing when the last card
//! goes, and no listener that its port is down.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use rdma_core_rs::{self as rdma};
use tokio::time::{Sleep, sleep};

use super::errors::convert;
use crate::{Error, ErrorKind, sync::offloaded};

/// An event can come before its effect, and a card that this process has not opened raises none.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

pub(super) struct OutageWatch {
    change: BoxFuture<'static, ()>,
    has_looked: bool,
    again: Option<Pin<Box<Sleep>>>,
    look: Option<BoxFuture<'static, Option<Error>>>,
}

impl OutageWatch {
    pub(super) fn new() -> Self {
        Self {
            change: std::future::ready(()).boxed(),
            has_looked: false,
            again: None,
            look: None,
        }
    }

    /// Ready with what each look has found.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        listener: &rdma::Listener,
    ) -> Poll<Option<Error>> {
        loop {
            if let Some(look) = &mut self.look {
                let outage = ready!(look.poll_unpin(cx));
                self.look = None;
                if outage.is_some() {
                    self.again = Some(Box::pin(sleep(LOOK_AGAIN)));
                }
                return Poll::Ready(outage);
            } else if self.change.poll_unpin(cx).is_ready() {
                let is_first = !std::mem::replace(&mut self.has_looked, true);
                self.change = rdma::next_network_change().boxed();
                self.again = (!is_first).then(|| Box::pin(sleep(LOOK_AGAIN)));
            } else if self
                .again
                .take_if(|it| it.poll_unpin(cx).is_ready())
                .is_none()
            {
                return Poll::Pending;
            }
            let (address, device) = (listener.local_address(), listener.device().cloned());
            let look = move || check(address, device).err();
            self.look = Some(offloaded(rdma::offload_setup, look).boxed());
        }
    }
}

/// This blocks.
fn check(address: rdma::Address, device: Option<rdma::Device>) -> Result<(), Error> {
    let down = |text: &str| Err(Error::new(ErrorKind::NoDevice, text));
    let mut socket = super::to_socket(address);
    socket.set_port(0);
    let devices = match device {
        Some(device) => vec![device],
        None if !socket.ip().is_unspecified() => return down("its address is on no RDMA device"),
        None => match rdma::Device::need_one()
            .and_then(|()| rdma::Device::all())
            .map_err(convert)
        {
            // A lack of descriptors, say, shows nothing about the cards.
            Err(error) if error.kind() != ErrorKind::NoDevice => return Ok(()),
            devices => devices?,
        },
    };
    if matches!(address, rdma::Address::Ip(_)) && has_left_this_host(socket) {
        return down("its address is on no interface");
    }
    match devices.iter().any(super::cards::is_up) {
        true => Ok(()),
        false => down("no RDMA port that it listens on is up: see `rdma link show`"),
    }
}

fn has_left_this_host(address: SocketAddr) -> bool {
    UdpSocket::bind(address).is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}
