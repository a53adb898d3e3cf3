//! Writing to pipes that may have closed, where `println!` would panic.

use std::{
    fmt::Display,
    io::{self, Write},
};

use anyhow::{Context, Error, Result};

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
        note(format_args!("{error:#}"));
    }
}
