//! Finding how much inline data a device allows.
//!
//! No attribute tells. A provider that is asked for too much fails the queue pair's creation, most
//! with EINVAL and bnxt_re with no errno at all, so any failure may be that refusal.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{Error, Result};

/// Calls `create` with the largest size up to `wanted` that it takes. `limit` remembers what
/// earlier calls on the device found out, so that only the first has to search.
pub(super) fn with_most_allowed<T>(
    wanted: usize,
    limit: &AtomicUsize,
    mut create: impl FnMut(usize) -> Result<T>,
) -> Result<T> {
    let mut short_of_memory = false;
    let mut attempt = |size| {
        create(size).inspect_err(|error| {
            short_of_memory |= matches!(
                error,
                Error::Os {
                    errno: libc::ENOMEM,
                    ..
                }
            );
        })
    };
    let (mut taken, mut refused) = (0, wanted.min(limit.load(Relaxed)));
    match attempt(refused) {
        Err(_) if refused > 0 => {}
        outcome => return outcome,
    }
    // If it fails with none too, inline data was not the cause.
    attempt(0)?;
    while refused - taken > 1 {
        let middle = taken.midpoint(refused);
        match attempt(middle) {
            Ok(_) => taken = middle,
            Err(_) => refused = middle,
        }
    }
    // Smaller requests make a smaller ring, and that they fit now says nothing about the device.
    if !short_of_memory {
        limit.fetch_min(taken, Relaxed);
    }
    create(taken)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size that is settled on, and how many attempts that took.
    fn search(limit: &AtomicUsize, allowed: Option<usize>, errno: i32) -> (Option<usize>, usize) {
        let mut attempts = 0;
        let found = with_most_allowed(256, limit, |size| {
            attempts += 1;
            match allowed.is_some_and(|allowed| size <= allowed) {
                true => Ok(size),
                false => Err(Error::os("ibv_create_qp", errno)),
            }
        });
        (found.ok(), attempts)
    }

    #[test]
    fn the_exact_limit_is_found_once_however_it_is_reported() {
        for errno in [libc::EINVAL, libc::EOPNOTSUPP, libc::E2BIG, 0] {
            for allowed in 0..300 {
                let (limit, best) = (AtomicUsize::new(usize::MAX), Some(allowed.min(256)));
                assert_eq!(search(&limit, Some(allowed), errno).0, best);
                assert_eq!(search(&limit, Some(allowed), errno), (best, 1));
            }
        }
    }

    #[test]
    fn a_passing_shortage_is_not_remembered_as_the_limit() {
        let limit = AtomicUsize::new(usize::MAX);
        assert_eq!(search(&limit, None, libc::EINVAL), (None, 2));
        assert_eq!(search(&limit, Some(60), libc::ENOMEM).0, Some(60));
        assert_eq!(search(&limit, Some(828), libc::EINVAL), (Some(256), 1));
    }
}
