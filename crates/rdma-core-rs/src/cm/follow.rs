//! Noticing that an address has left its device, or that a port has gone down.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use tokio::sync::watch;

use super::Address;
use super::id::{Ends, Id};
use crate::blocking::{self, BlockingPool};
use crate::{Device, DeviceEvent, Error, Result, device};

/// Between tries while an address is on no device. A device that this process has not opened
/// raises no event when it gains one.
const PAUSE: Duration = Duration::from_millis(250);

/// Returns once `address` is on a device other than `device`. While it is on none, the listener
/// may as well keep its port.
pub(super) async fn until_moved(
    address: Address,
    device: Device,
    mut changes: watch::Receiver<()>,
) {
    // The sender is a static, so this never fails.
    while changes.changed().await.is_ok() {
        if until_it_works(move || Id::owner_of(address)).await.as_ref() != Some(&device) {
            return;
        }
    }
}

/// Each look at the address costs a CM id, which a server with thousands of connections is spared.
pub(super) fn until_path_is_lost(ends: Ends, watches_address: bool) -> impl Future<Output = ()> {
    let (mut events, mut changes) = (ends.device.events(), device::address_changes());
    let port_is_down = async move {
        loop {
            match events.next().await {
                DeviceEvent::PortDown(port) if port == ends.port => return,
                DeviceEvent::Removed => return,
                _ => {}
            }
        }
    };
    let address_has_left = async move {
        while watches_address && changes.changed().await.is_ok() {
            match blocking::run(BlockingPool::Follow, move || Id::owner_of(ends.local)).await {
                Ok(Some(owner)) if owner != ends.device => return,
                Err(Error::AddressNotAvailable(_)) => return,
                _ => {}
            }
        }
        pending().await
    };
    async {
        let (mut port, mut address) = (pin!(port_is_down), pin!(address_has_left));
        poll_fn(|cx| match port.as_mut().poll(cx) {
            Poll::Pending => address.as_mut().poll(cx),
            down => down,
        })
        .await
    }
}

/// Repeats a call that blocks, off the runtime. The pause is there too, so it needs no timer.
pub(super) async fn until_it_works<T: Send + 'static>(
    attempt: impl Fn() -> Result<T> + Clone + Send + 'static,
) -> T {
    loop {
        match blocking::run(BlockingPool::Follow, attempt.clone()).await {
            Ok(value) => return value,
            Err(error) => tracing::debug!(%error, "a listener's address cannot be used yet"),
        }
        blocking::run(BlockingPool::Follow, || std::thread::sleep(PAUSE)).await;
    }
}
