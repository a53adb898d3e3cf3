//! Runs the real binary.
#![cfg(unix)]

mod call;
#[cfg(has_verbs)]
mod device;
mod mock;
mod perf;
mod serve;
mod support;
mod usage;
