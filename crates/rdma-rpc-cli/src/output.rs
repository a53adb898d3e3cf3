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
        note(escaped(&format!("{error:#}")));
    }
}

/// Makes a peer's text safe for a terminal. The escapes are JSON's, so compact JSON stays valid.
pub(crate) fn escaped(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match c.is_control() || reorders {
            true => shown += &format!("\\u{:04x}", u32::from(c)),
            false => shown.push(c),
        }
    }
    shown
}
