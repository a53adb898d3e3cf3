//! The kinds of mapping that a card cannot use as they are.
//!
//! A card needs pages that stay put, and the kernel's own refusal is only `EFAULT`. Looking first names
//! the cause, and gives the same answer on a host that has no card.

use std::ops::Range;

use crate::{Error, ErrorKind};

/// Fails if a card could not pin `addresses`, or could only by copying them.
pub(super) fn check(addresses: Range<usize>, for_writing: bool) -> Result<(), Error> {
    /// A copy of less is not worth a word: a program's own static data is such a mapping.
    const LARGE: usize = 1 << 20;
    let refuse = |text: String| Err(Error::new(ErrorKind::InvalidInput, text));
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    for mapping in String::from_utf8_lossy(&maps).lines().filter_map(parse) {
        let Mapping {
            range,
            access,
            path,
        } = mapping;
        let len = (range.end.min(addresses.end)).saturating_sub(range.start.max(addresses.start));
        match (access.ends_with('s'), for_writing) {
            _ if len == 0 || !path.starts_with('/') => {}
            (true, true) if is_on_disk(path) => {
                return refuse(format!(
                    "the memory is a shared mapping of {path}, and Linux lets no card write to a \
                     file's pages. To send from the file, use Arena::register_read_only; to \
                     receive, use anonymous memory or a file on tmpfs"
                ));
            }
            (false, _) if len < LARGE || path.starts_with("/anon_hugepage") => {}
            (false, _) if path.starts_with("/dev/zero") => {}
            (false, false) => {
                return refuse(format!(
                    "the memory is a private mapping of {path}, all of which Linux would copy to pin \
                     it. Map the file shared and read-only, as memmap2's Mmap::map does"
                ));
            }
            (false, true) if is_on_disk(path) => tracing::warn!(
                path,
                len,
                "registering a private mapping of a file copies all of it; to send from the page \
                 cache, map the file shared and use Arena::register_read_only"
            ),
            _ => {}
        }
    }
    Ok(())
}

struct Mapping<'a> {
    range: Range<usize>,
    /// As in `rw-p`.
    access: &'a str,
    path: &'a str,
}

/// One line of `/proc/self/maps`.
fn parse(line: &str) -> Option<Mapping<'_>> {
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let address = |text| usize::from_str_radix(text, 16).ok();
    Some(Mapping {
        range: address(start)?..address(end)?,
        access: fields.next()?,
        path: fields.nth(3)?.trim_start(),
    })
}

/// Whether the kernel writes the file's pages back to somewhere.
fn is_on_disk(path: &str) -> bool {
    /// Shared memory that has no file is listed under these names.
    const NAMELESS: [&str; 4] = ["/memfd:", "/SYSV", "/dev/zero", "/anon_hugepage"];
    /// tmpfs, hugetlbfs and ramfs.
    const IN_MEMORY: [u32; 3] = [0x0102_1994, 0x9584_58f6, 0x8584_58f6];
    // The file may have been deleted, and its folder too.
    let mut places = std::path::Path::new(path).ancestors();
    let system = places.find_map(|place| rustix::fs::statfs(place).ok());
    !NAMELESS.iter().any(|name| path.starts_with(name))
        && system.is_some_and(|it| !IN_MEMORY.contains(&(it.f_type as u32)))
}
