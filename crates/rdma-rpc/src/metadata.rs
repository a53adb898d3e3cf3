//! Headers and trailers, as in gRPC.
//!
//! A key consists of `a-z`, `0-9`, `-`, `_` and `.`; upper case is folded. Under a key that ends
//! in `-bin` a value is any bytes, and under another it has no control characters. An entry that
//! breaks these rules fails its call with an error that names the key.

use std::{
    convert::Infallible,
    fmt,
    str::{FromStr, Utf8Error},
};

use bytes::Bytes;

/// What each entry adds to the size that is held against `max_metadata`, as in HTTP/2.
pub(crate) const ENTRY_OVERHEAD: usize = 32;

/// Keys with one or more values each, in the order of insertion.
///
/// ```
/// use rdma_rpc::metadata::{MetadataMap, MetadataValue};
///
/// let mut metadata = MetadataMap::new();
/// metadata.insert("authorization", MetadataValue::from_static("Bearer t0ken"));
/// metadata.append("trace-bin", vec![0, 1, 2].into());
/// assert_eq!(metadata.get("authorization").unwrap(), "Bearer t0ken");
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct MetadataMap {
    /// `None` if there are none. Most maps are empty, and stay cheap to move and to drop.
    entries: Option<Box<Entries>>,
}

type Entries = Vec<(Box<str>, MetadataValue)>;

impl MetadataMap {
    /// An empty map, which allocates nothing.
    #[inline]
    pub const fn new() -> Self {
        Self { entries: None }
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.entries.as_ref().map_or(0, |entries| entries.len())
    }

    /// Whether there are no values.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_none()
    }

    /// The first value of `key`.
    pub fn get(&self, key: impl AsRef<str>) -> Option<&MetadataValue> {
        self.get_all(key).next()
    }

    /// Every value of `key`.
    pub fn get_all(&self, key: impl AsRef<str>) -> impl Iterator<Item = &MetadataValue> {
        self.iter()
            .filter(move |(name, _)| name.eq_ignore_ascii_case(key.as_ref()))
            .map(|(_, value)| value)
    }

    /// Whether `key` has a value.
    pub fn contains_key(&self, key: impl AsRef<str>) -> bool {
        self.get(key).is_some()
    }

    /// Makes `value` the only value of `key`, and returns the first of the old ones.
    pub fn insert(&mut self, key: impl AsRef<str>, value: MetadataValue) -> Option<MetadataValue> {
        let old = self.remove(&key);
        self.append(key, value);
        old
    }

    /// Adds a value to those of `key`.
    pub fn append(&mut self, key: impl AsRef<str>, value: MetadataValue) {
        self.push(key.as_ref().to_ascii_lowercase().into(), value);
    }

    pub(crate) fn push(&mut self, key: Box<str>, value: MetadataValue) {
        self.entries.get_or_insert_default().push((key, value));
    }

    /// Removes every value of `key`, and returns the first.
    pub fn remove(&mut self, key: impl AsRef<str>) -> Option<MetadataValue> {
        let first = self.get(&key).cloned();
        self.entries.take_if(|entries| {
            entries.retain(|(name, _)| !name.eq_ignore_ascii_case(key.as_ref()));
            entries.is_empty()
        });
        first
    }

    /// Appends every entry of `other`.
    pub fn merge(&mut self, other: MetadataMap) {
        if let Some(more) = other.entries {
            self.entries.get_or_insert_default().extend(*more);
        }
    }

    /// Every key and value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &MetadataValue)> {
        let entries = self.entries.as_deref().map_or(&[][..], Vec::as_slice);
        entries.iter().map(|(key, value)| (&**key, value))
    }

    pub(crate) fn size(&self) -> usize {
        let size =
            |(key, value): (&str, &MetadataValue)| key.len() + value.0.len() + ENTRY_OVERHEAD;
        self.iter().map(size).sum()
    }
}

/// Says what is wrong with an entry, if anything.
#[doc(hidden)]
pub fn check_entry(key: &str, value: &[u8]) -> Result<(), String> {
    let in_key = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.');
    if !(1..=255).contains(&key.len()) || !key.bytes().all(in_key) {
        return Err(format!(
            "the metadata key {:?} must be 1 to 255 of a-z, 0-9, '-', '_' and '.'",
            &key[..key.floor_char_boundary(255)]
        ));
    }
    if !key.ends_with("-bin")
        && value
            .iter()
            .any(|byte| byte.is_ascii_control() && *byte != b'\t')
    {
        return Err(format!(
            "the value of {key:?} has a control character, so its key must end in \"-bin\""
        ));
    }
    Ok(())
}

impl fmt::Debug for MetadataMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

/// One value: text, or any bytes under a key that ends in `-bin`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct MetadataValue(Bytes);

impl MetadataValue {
    /// A value that borrows `text`.
    pub const fn from_static(text: &'static str) -> Self {
        Self(Bytes::from_static(text.as_bytes()))
    }

    /// A value that copies `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self(Bytes::copy_from_slice(bytes))
    }

    /// The value as it travels. Binary values are not in base64.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The value as text.
    pub fn to_str(&self) -> Result<&str, Utf8Error> {
        str::from_utf8(&self.0)
    }
}

impl FromStr for MetadataValue {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(text.into())
    }
}

impl From<&str> for MetadataValue {
    fn from(text: &str) -> Self {
        Self::from_bytes(text.as_bytes())
    }
}

impl From<String> for MetadataValue {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl From<Vec<u8>> for MetadataValue {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }
}

impl From<Bytes> for MetadataValue {
    fn from(bytes: Bytes) -> Self {
        Self(bytes)
    }
}

impl PartialEq<str> for MetadataValue {
    fn eq(&self, text: &str) -> bool {
        self.0 == text
    }
}

impl fmt::Debug for MetadataValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0.escape_ascii())
    }
}
