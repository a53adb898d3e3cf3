//! A map's entries, kept as they travel.
//!
//! Most calls carry headers that nothing on their way reads. So building a map only appends bytes,
//! sending it only copies them, and values are made when one is first asked for.

use std::sync::OnceLock;

use bytes::Bytes;

use super::MetadataValue;
use crate::{Status, wire::sections::malformed};

/// What each entry adds to the size that is held against `max_metadata`, as in HTTP/2.
pub(crate) const ENTRY_OVERHEAD: usize = 32;
/// Room for a few ordinary headers.
const FIRST_CAPACITY: usize = 256;

/// Each is a key after its length in one byte, and a value after its length in four. A key that cannot
/// be sent, because it is empty or too long, has a zero and then a length of four bytes.
#[derive(Clone, Default)]
pub(super) struct Entries {
    /// Only one of the two has anything.
    built: Vec<u8>,
    received: Bytes,
    count: usize,
    size: usize,
    breaks_a_rule: bool,
    values: OnceLock<Box<[MetadataValue]>>,
}

pub(super) struct Entry<'a> {
    entries: &'a Entries,
    index: usize,
    key: &'a [u8],
    value: &'a [u8],
}

impl<'a> Entry<'a> {
    pub(super) fn has_key(&self, key: &str) -> bool {
        self.key.eq_ignore_ascii_case(key.as_bytes())
    }

    pub(super) fn key(&self) -> &'a str {
        str::from_utf8(self.key).expect("a key was a string, or has been checked")
    }

    pub(super) fn value(&self) -> &'a MetadataValue {
        &self.entries.values()[self.index]
    }
}

impl Entries {
    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    fn bytes(&self) -> &[u8] {
        match self.built.is_empty() {
            true => &self.received,
            false => &self.built,
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Entry<'_>> {
        let mut rest = self.bytes();
        let pairs = std::iter::from_fn(move || split_entry(&mut rest));
        pairs.enumerate().map(|(index, (key, value))| Entry {
            entries: self,
            index,
            key,
            value,
        })
    }

    fn values(&self) -> &[MetadataValue] {
        self.values.get_or_init(|| {
            let all = match self.built.is_empty() {
                true => self.received.clone(),
                false => Bytes::copy_from_slice(&self.built),
            };
            let mut rest = &all[..];
            let pairs = std::iter::from_fn(|| split_entry(&mut rest));
            pairs
                .map(|(_, value)| all.slice_ref(value).into())
                .collect()
        })
    }

    /// Folds the key to lower case.
    pub(super) fn push(&mut self, key: &[u8], value: &[u8]) {
        self.values.take();
        if self.built.is_empty() {
            self.built = Vec::with_capacity(FIRST_CAPACITY);
            if !self.received.is_empty() {
                self.built.extend(&std::mem::take(&mut self.received));
            }
        }
        let short_len = u8::try_from(key.len()).unwrap_or(0);
        self.built.push(short_len);
        if short_len == 0 {
            self.built
                .extend_from_slice(&(key.len() as u32).to_le_bytes());
        }
        let start = self.built.len();
        self.built.extend_from_slice(key);
        let stored = &mut self.built[start..];
        if !is_key(stored) {
            stored.make_ascii_lowercase();
            self.breaks_a_rule |= !is_key(stored);
        }
        self.breaks_a_rule |= !is_value(stored, value);
        self.built
            .extend_from_slice(&(value.len() as u32).to_le_bytes());
        self.built.extend_from_slice(value);
        self.count += 1;
        self.size += key.len() + value.len() + ENTRY_OVERHEAD;
    }

    pub(super) fn extend<'a>(&mut self, entries: impl Iterator<Item = Entry<'a>>) {
        entries.for_each(|entry| self.push(entry.key, entry.value));
    }

    pub(super) fn encoded(&self, limit: usize) -> Result<&[u8], Status> {
        check_size(self.size, limit)?;
        if self.breaks_a_rule {
            let checked = self
                .iter()
                .try_for_each(|it| check_entry(it.key(), it.value));
            checked.map_err(Status::invalid_argument)?;
        }
        Ok(self.bytes())
    }

    pub(super) fn check(received: Bytes, limit: usize) -> Result<Box<Self>, Status> {
        let (mut rest, mut count, mut size) = (&received[..], 0, 0);
        while let Some(&short_len) = rest.first() {
            let entry = match short_len {
                0 => Some((&[][..], &[][..])),
                _ => split_entry(&mut rest),
            };
            let (key, value) = entry.ok_or_else(|| malformed("an entry is cut short"))?;
            (count, size) = (count + 1, size + key.len() + value.len() + ENTRY_OVERHEAD);
            check_size(size, limit)?;
            if !is_key(key) || !is_value(key, value) {
                check_entry(&String::from_utf8_lossy(key), value).map_err(|why| malformed(&why))?;
            }
        }
        Ok(Box::new(Self {
            received,
            count,
            size,
            ..Self::default()
        }))
    }
}

impl PartialEq for Entries {
    fn eq(&self, other: &Self) -> bool {
        self.bytes() == other.bytes()
    }
}

impl Eq for Entries {}

fn check_size(size: usize, limit: usize) -> Result<(), Status> {
    match size > limit {
        true => Err(Status::over_limit("metadata", size, "max_metadata", limit)),
        false => Ok(()),
    }
}

fn split_entry<'a>(bytes: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let key = match *bytes.split_off_first()? {
        0 => split_counted(bytes)?,
        len => bytes.split_off(..usize::from(len))?,
    };
    Some((key, split_counted(bytes)?))
}

fn split_counted<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    bytes.split_off(..u32::from_le_bytes(*len) as usize)
}

fn is_key(key: &[u8]) -> bool {
    const IN_KEY: [bool; 256] = {
        let (mut table, mut byte) = ([false; 256], 0);
        while byte < 128 {
            table[byte as usize] = matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.');
            byte += 1;
        }
        table
    };
    (1..=255).contains(&key.len()) && key.iter().all(|byte| IN_KEY[usize::from(*byte)])
}

fn is_value(key: &[u8], value: &[u8]) -> bool {
    let is_control = |byte: &u8| byte.is_ascii_control() & (*byte != b'\t');
    // Blocks of a fixed size, with no early exit, are looked at in one step.
    let in_block = |block: &[u8; 16]| block.iter().fold(false, |any, byte| any | is_control(byte));
    let has_control = match value.last_chunk() {
        Some(last) => value.as_chunks().0.iter().any(in_block) || in_block(last),
        None => value.iter().any(is_control),
    };
    !has_control || key.ends_with(b"-bin")
}

/// Says what is wrong with an entry, if anything.
pub fn check_entry(key: &str, value: &[u8]) -> Result<(), String> {
    if !is_key(key.as_bytes()) {
        Err(format!(
            "the metadata key {:?} must be 1 to 255 of a-z, 0-9, '-', '_' and '.'",
            &key[..key.floor_char_boundary(255)]
        ))
    } else if !is_value(key.as_bytes(), value) {
        Err(format!(
            "the value of {key:?} has a control character, so its key must end in \"-bin\""
        ))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use crate::{Code, metadata::MetadataMap};

    fn pairs(map: &MetadataMap) -> Vec<(String, Vec<u8>)> {
        let own =
            |(key, value): (&str, &super::MetadataValue)| (key.into(), value.as_bytes().into());
        map.iter().map(own).collect()
    }

    #[test]
    fn a_control_character_is_found_wherever_it_lies() {
        for (len, place) in (1..50).flat_map(|len| (0..len).map(move |place| (len, place))) {
            let mut value = vec![b'\t'; len];
            assert!(super::check_entry("k", &value).is_ok());
            value[place] = [0, 0x1f, 0x7f][place % 3];
            assert!(super::check_entry("k", &value).is_err());
            assert!(super::check_entry("k-bin", &value).is_ok());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_map_acts_as_a_list_of_pairs_whether_built_or_received(
            steps in prop::collection::vec((0..4u8, 0..6usize, 0..300usize), 0..20),
        ) {
            let long = "k".repeat(256);
            let keys = ["a", "A", "b-bin", "", "é", &long];
            let (mut map, mut list) = (MetadataMap::new(), Vec::<(String, Vec<u8>)>::new());
            for (step, key, len) in steps {
                let (key, value) = (keys[key], vec![b'v'; len]);
                let folded = key.to_ascii_lowercase();
                let first = list.iter().find(|it| it.0 == folded).map(|it| it.1.clone().into());
                prop_assert_eq!(map.get(key), first.as_ref());
                match step {
                    0 => {
                        prop_assert_eq!(map.remove(key), first);
                        list.retain(|it| it.0 != folded);
                    }
                    1 => match map.encoded(usize::MAX).map(<[u8]>::to_vec) {
                        Ok(bytes) => map = MetadataMap::decode(bytes.into(), map.size()).unwrap(),
                        Err(status) => {
                            prop_assert_eq!(status.code(), Code::InvalidArgument);
                            prop_assert!(list.iter().any(|it| keys[3..].contains(&&*it.0)));
                        }
                    },
                    _ => {
                        map.append(key, value.clone().into());
                        list.push((folded, value));
                    }
                }
                prop_assert_eq!((&pairs(&map), map.len()), (&list, list.len()));
            }
        }
    }
}
