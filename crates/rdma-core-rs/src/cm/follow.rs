//! Noticing that a listener's address has moved to another device.

use std::time::Duration;

use tokio::sync::watch;

use super::Address;
use super::id::Id;
use crate::blocking::{self, BlockingPool};
use crate::{Device, Result};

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
    let owner = move || {
        let mut id = Id::new()?;
        id.bind(address.any_port())?;
        id.device()
    };
    // The sender is a static, so this never fails.
    while changes.changed().await.is_ok() {
        if until_it_works(owner).await.as_ref() != Some(&device) {
            return;
        }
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
