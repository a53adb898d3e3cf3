//! Marks in an attachment that differ for each call and position.

use anyhow::{Result, bail};

const WORD: usize = size_of::<u64>();

/// How much of an attachment is written and checked.
#[derive(Clone, Copy)]
pub(super) enum Coverage {
    EveryByte,
    /// The first word of each 4 KiB, and the last word of all.
    EveryPage,
}

/// The marks of one call.
pub(super) struct Stamps {
    key: u64,
    stride: usize,
}

impl Stamps {
    pub(super) fn new(coverage: Coverage) -> Self {
        let stride = match coverage {
            Coverage::EveryByte => WORD,
            Coverage::EveryPage => 4096,
        };
        let key = fastrand::u64(..);
        Self { key, stride }
    }

    /// Those for one page of a list, which differ from every other's in their first and their last bytes.
    pub(super) fn of_page(&self, place: usize) -> Self {
        let key = self.key.wrapping_add(place as u64 * 0x1_0000_0001);
        Self { key, ..*self }
    }

    pub(super) fn write(&self, data: &mut [u8]) {
        let (words, tail) = data.as_chunks_mut::<WORD>();
        for index in self.indices(words.len()) {
            words[index] = self.word(index);
        }
        tail.copy_from_slice(&self.word(words.len())[..tail.len()]);
    }

    pub(super) fn check(&self, data: &[u8]) -> Result<()> {
        let (words, tail) = data.as_chunks::<WORD>();
        let mut indices = self.indices(words.len());
        let index = match indices.find(|&index| words[index] != self.word(index)) {
            Some(index) => index,
            None if self.word(words.len()).starts_with(tail) => return Ok(()),
            None => words.len(),
        };
        let offset = index * WORD;
        bail!("the reply's attachment differs from the request's at byte {offset}")
    }

    fn indices(&self, words: usize) -> impl Iterator<Item = usize> + use<> {
        let regular = (0..words).step_by(self.stride / WORD);
        regular.chain(words.checked_sub(1))
    }

    fn word(&self, index: usize) -> [u8; WORD] {
        self.key.wrapping_add(index as u64).to_le_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamped(coverage: Coverage, len: usize) -> (Stamps, Vec<u8>) {
        let (stamps, mut data) = (Stamps::new(coverage), vec![0; len]);
        stamps.write(&mut data);
        stamps.check(&data).unwrap();
        (stamps, data)
    }

    #[test]
    fn full_coverage_sees_any_changed_byte() {
        for len in 0..40 {
            let (stamps, data) = stamped(Coverage::EveryByte, len);
            for at in 0..len {
                let mut changed = data.clone();
                changed[at] ^= 1;
                assert!(stamps.check(&changed).is_err(), "byte {at} of {len}");
            }
        }
    }

    #[test]
    fn page_coverage_sees_stale_and_swapped_pages_and_a_missing_end() {
        let (stamps, data) = stamped(Coverage::EveryPage, 4 * 4096);
        let (_, earlier) = stamped(Coverage::EveryPage, data.len());
        for (range, offset) in [(4096..8192, "4096"), (16_000..16_384, "16376")] {
            let mut stale = data.clone();
            stale[range.clone()].copy_from_slice(&earlier[range]);
            let error = stamps.check(&stale).unwrap_err();
            assert!(error.to_string().ends_with(offset), "{error}");
        }
        let mut swapped = data;
        swapped[4096..3 * 4096].rotate_left(4096);
        assert!(stamps.check(&swapped).is_err());
    }
}
