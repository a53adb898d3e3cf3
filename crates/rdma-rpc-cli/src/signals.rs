//! Requests to stop.

use anyhow::Result;
#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Catches SIGINT and SIGTERM from the moment that it is made.
pub(crate) struct Signals {
    #[cfg(unix)]
    caught: [Signal; 2],
}

impl Signals {
    pub(crate) fn catch() -> Result<Self> {
        Ok(Self {
            #[cfg(unix)]
            caught: [
                signal(SignalKind::interrupt())?,
                signal(SignalKind::terminate())?,
            ],
        })
    }

    #[cfg(unix)]
    pub(crate) async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.caught;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }

    #[cfg(not(unix))]
    pub(crate) async fn next(&mut self) {
        if tokio::signal::ctrl_c().await.is_err() {
            std::future::pending().await
        }
    }
}
