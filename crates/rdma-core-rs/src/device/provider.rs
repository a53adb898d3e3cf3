//! What the providers do differently, and do not report.
//!
//! All of it was read from their source, in rdma-core and Linux 6.12. Only rxe and siw have been
//! seen running. A card that is not listed is taken to follow the manual pages.

use std::ops::RangeInclusive;

/// The habits of one family of devices.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Provider {
    pub(crate) name: &'static str,
    /// It works on the host's CPUs.
    pub(crate) software: bool,
    /// It grants inline data and then ignores the flag, reading the bytes later and by their key.
    pub(crate) ignores_inline: bool,
    /// Destroying a queue pair frees what a poll of its completion queue may be using, and leaves
    /// completions there that a later queue pair of the same number would be taken to own.
    pub(crate) destroys_carelessly: bool,
    /// How many segments a SEND may have, where that is more than a receive may. The kernel reports
    /// only the smaller number.
    pub(crate) send_segments: usize,
    /// `None` if its queues do not count against the locked-memory limit.
    rings: Option<Rings>,
}

/// The sizes behind a queue pair's locked memory, with a few hundred bytes of inline data.
#[derive(Clone, Copy, Debug)]
struct Rings {
    send_entry: usize,
    /// An entry grows if its segments do not fit behind this much.
    send_header: usize,
    /// Doorbell records and shadow areas, beside the three rings.
    extra_pages: usize,
}

/// A receive of one buffer, or a completion.
const SMALL_ENTRY: usize = 64;
/// One segment of a receive.
const SEGMENT: usize = 16;

/// Mellanox's ConnectX-3, the last family before mlx5.
const MLX4_PARTS: RangeInclusive<u32> = 0x1002..=0x1010;

impl Provider {
    pub(super) fn of(vendor_id: u32, part_id: u32) -> Self {
        let rings = |send_entry, extra_pages| Rings {
            send_entry,
            send_header: 0,
            extra_pages,
        };
        let card = |name, rings| Self {
            name,
            software: false,
            ignores_inline: false,
            destroys_carelessly: false,
            send_segments: 0,
            rings: Some(rings),
        };
        let unpinned = |name, software| Self {
            name,
            software,
            ignores_inline: false,
            destroys_carelessly: false,
            send_segments: 0,
            rings: None,
        };
        match vendor_id {
            0x02c9 | 0x15b3 if MLX4_PARTS.contains(&part_id) => card("mlx4", rings(512, 0)),
            // It leaves room to bind a memory window.
            0x02c9 | 0x15b3 => card(
                "mlx5",
                Rings {
                    send_header: 192,
                    ..rings(512, 0)
                },
            ),
            0x8086 => card("irdma", rings(512, 2)),
            0x14e4 => card("bnxt_re", rings(512, 5)),
            0x1ded => Self {
                destroys_carelessly: true,
                send_segments: 6,
                ..card("erdma", rings(128, 0))
            },
            0x1425 => Self {
                destroys_carelessly: true,
                send_segments: 17,
                ..unpinned("cxgb4", false)
            },
            // In Linux 6.12 it is the one driver that leaves the vendor at 0.
            0x1414 | 0 => Self {
                ignores_inline: true,
                destroys_carelessly: true,
                ..card("mana", rings(512, 0))
            },
            0xff_ffff => unpinned("rxe", true),
            0x62_6d74 => unpinned("siw", true),
            _ => card("unknown", rings(512, 2)),
        }
    }

    /// An estimate of what a queue pair locks, without its completion queue.
    pub(crate) fn queue_pair_bytes(
        &self,
        (sends, send_segments): (usize, usize),
        (receives, segments): (usize, usize),
        page: usize,
    ) -> usize {
        let receive_entry = SMALL_ENTRY.max(SEGMENT.saturating_mul(segments));
        self.rings.map_or(0, |rings| {
            let gathering = SEGMENT
                .saturating_mul(send_segments)
                .saturating_add(rings.send_header);
            ring_bytes(sends, rings.send_entry.max(gathering), page)
                .saturating_add(ring_bytes(receives, receive_entry, page))
                .saturating_add(rings.extra_pages * page)
        })
    }

    pub(crate) fn completion_queue_bytes(&self, entries: usize, page: usize) -> usize {
        let ring = |_| ring_bytes(entries.saturating_add(1), SMALL_ENTRY, page);
        self.rings.map_or(0, ring)
    }
}

/// Each ring is a power of two, and the kernel counts whole pages.
fn ring_bytes(entries: usize, entry: usize, page: usize) -> usize {
    let bytes = entries.saturating_mul(entry).max(page);
    bytes.checked_next_power_of_two().unwrap_or(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_lock_whole_pages() {
        let kib = |vendor, page| {
            let provider = Provider::of(vendor, 0);
            (provider.queue_pair_bytes((32, 1), (16, 1), page)
                + provider.completion_queue_bytes(48, page))
                >> 10
        };
        let vendors = [0x02c9, 0x8086, 0x14e4, 0x1ded, 0x1425, 0, 0xff_ffff];
        assert_eq!(vendors.map(|it| kib(it, 4096)), [24, 32, 44, 12, 0, 24, 0]);
        assert_eq!(kib(0x02c9, 65_536), 192);
        let mlx5 = |segments| {
            Provider::of(0x02c9, 0).queue_pair_bytes((128, segments), (1, 1), 4096) >> 10
        };
        assert_eq!([20, 21, 30].map(mlx5), [68, 132, 132]);
        assert_eq!(
            Provider::of(0, 0).queue_pair_bytes((usize::MAX, 1), (1, 1), 4096),
            usize::MAX
        );
    }
}
