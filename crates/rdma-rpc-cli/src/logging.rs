//! Logs, which go to stderr.

use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

pub(crate) fn start(verbosity: u8) {
    let level = match verbosity {
        0 => Level::WARN,
        1 => Level::INFO,
        2 => Level::DEBUG,
        _ => Level::TRACE,
    };
    let wanted = std::env::var("RUST_LOG").ok();
    let wanted = wanted.filter(|text| !text.is_empty());
    let wanted = wanted.map(|text| text.parse::<Targets>());
    let filter = match &wanted {
        Some(Ok(targets)) => targets.clone(),
        _ => Targets::new().with_default(level),
    };
    // Reporting a failed write would panic when stderr is a closed pipe.
    let lines = fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(lines)
        .with(filter)
        .init();
    if let Some(Err(error)) = wanted {
        tracing::warn!(%error, "ignoring RUST_LOG, which should be like `info,rdma_rpc=debug`");
    }
}
