//! Writing to pipes that may have closed, where `println!` would panic.

use std::{
    fmt::Display,
    io::{self, Write},
};

use anyhow::{Context, Error, Result};
use rdma_rpc::Status;

/// Writes a line of the command's result.
pub(crate) fn line(text: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{text}").context("cannot write to standard output")
}

/// Writes a line that is no part of the result.
pub(crate) fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "rdma-rpc: {text}");
}

/// Says why the command failed, unless its reader has gone, as `head` does.
pub(crate) fn failure(error: &Error) {
    let kind = error.downcast_ref().map(io::Error::kind);
    if kind != Some(io::ErrorKind::BrokenPipe) {
        note(escaped(&format!("{error:#}")));
    }
}

/// A failed call, with what its caller needs to know before trying again.
pub(crate) fn verdict(status: &Status) -> String {
    match status.may_have_run() {
        true => format!("{status} (may have run)"),
        false => format!("{status} (not run)"),
    }
}

/// Makes a peer's text safe for a terminal. The escapes are JSON's, so compact JSON stays valid.
pub(crate) fn escaped(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match rdma_rpc::is_unsafe_to_show(c) {
            true => shown += &format!("\\u{:04x}", u32::from(c)),
            false => shown.push(c),
        }
    }
    shown
}
