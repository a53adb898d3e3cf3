//! Fetching each link's memory while the link before it has its turn.

use super::member::Member;
use crate::memory::footprint::Footprint;

/// Fewer links stay in the caches by themselves.
pub(super) const CROWD: usize = 128;
/// Uses of a footprint after which it is traced again, since tables move as they grow.
const LIFETIME: u32 = 1024;

/// Kept beside its member, so that nothing cold is read to find it.
#[derive(Default)]
pub(super) struct Prefetch {
    footprint: Footprint,
    uses: u32,
}

impl Prefetch {
    /// Some turns ahead of [`fetch`](Self::fetch).
    pub(super) fn prepare(&self) {
        self.footprint.prefetch_list();
    }

    pub(super) fn fetch(&mut self, member: &Member) {
        self.uses = self.uses.wrapping_add(1);
        // A connection's first calls allocate most of it.
        if self.uses == 3 || self.uses.is_multiple_of(LIFETIME) {
            let footprint = &mut self.footprint;
            footprint.clear();
            footprint.add(member);
            footprint.add(&*member.signal);
            footprint.add(&*member.driver);
            member.driver.trace(footprint);
        }
        self.footprint.prefetch();
    }
}
