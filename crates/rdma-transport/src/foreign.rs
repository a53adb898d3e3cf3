//! Values whose destructor is a user's code.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Drops `value`, and lets no panic in that reach the connection that happened to hold it last.
pub(crate) fn drop_contained<T>(value: T) {
    if catch_unwind(AssertUnwindSafe(|| drop(value))).is_err() {
        tracing::error!("the owner of a buffer panicked when it was dropped");
    }
}

/// Bytes that can be dropped anywhere without a panic, as can slices of a `Bytes` that owns them.
pub(crate) struct Contained(pub(crate) bytes::Bytes);

impl AsRef<[u8]> for Contained {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Contained {
    fn drop(&mut self) {
        drop_contained(std::mem::take(&mut self.0));
    }
}
