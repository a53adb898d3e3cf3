//! Runs the real binary.
#![cfg(unix)]

mod call;
mod check;
#[cfg(has_verbs)]
mod device;
mod health;
mod mock;
mod perf;
mod serve;
mod support;
#[cfg(feature = "tls")]
mod tls;
mod usage;
