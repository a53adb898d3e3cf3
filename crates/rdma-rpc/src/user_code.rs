//! Running a user's code, so that a panic in it fails only what it was serving.
//!
//! None of it may run under one of this crate's locks, since it can block or call back into the
//! crate. That includes destructors: a message, an attachment's `Bytes`, a `Buffer` and a `Status`
//! can each own a value of the user's. `docs/architecture.md` lists every place where it runs.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
};

use futures::FutureExt;

/// Runs `code`. If it panics, the error says that `who` did, and with what message.
#[inline]
pub(crate) fn run<T>(who: &str, code: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(code)).map_err(|panic| describe(who, panic))
}

/// The same for a future.
pub(crate) async fn run_async<T>(who: &str, code: impl Future<Output = T>) -> Result<T, String> {
    let outcome = AssertUnwindSafe(code).catch_unwind().await;
    outcome.map_err(|panic| describe(who, panic))
}

/// Drops a value that nothing depends on any more.
pub(crate) fn discard<T>(value: T) {
    let _ = run("a destructor", || drop(value));
}

#[cold]
fn describe(who: &str, panic: Box<dyn Any + Send>) -> String {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let text = match formatted.or_else(|| panic.downcast_ref::<&str>().copied()) {
        Some(message) => format!("{who} panicked: {message:?}"),
        None => format!("{who} panicked"),
    };
    tracing::error!("{text}");
    text
}
