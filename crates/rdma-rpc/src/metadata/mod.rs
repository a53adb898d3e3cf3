//! Headers and trailers, as in gRPC.
//!
//! A key consists of `a-z`, `0-9`, `-`, `_` and `.`; upper case is folded. Under a key that ends
//! in `-bin` a value is any bytes, and under another it has no control characters. An entry that
//! breaks these rules fails its call with an error that names the key.

mod entries;

use std::{
    convert::Infallible,
    fmt,
    str::{FromStr, Utf8Error},
};

use bytes::Bytes;

#[cfg(feature = "_http-mapping")]
pub(crate) use self::entries::ENTRY_OVERHEAD;
use self::entries::Entries;
pub use self::entries::check_entry;
use crate::Status;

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
        let entries = self.entries.as_deref().map(Entries::iter);
        let has_key = move |entry: &entries::Entry<'_>| entry.has_key(key.as_ref());
        entries
            .into_iter()
            .flatten()
            .filter(has_key)
            .map(|entry| entry.value())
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
        self.append_bytes(key.as_ref(), value.as_bytes());
    }

    pub(crate) fn append_bytes(&mut self, key: &str, value: &[u8]) {
        self.entries
            .get_or_insert_default()
            .push(key.as_bytes(), value);
    }

    /// Removes every value of `key`, and returns the first.
    pub fn remove(&mut self, key: impl AsRef<str>) -> Option<MetadataValue> {
        let (entries, key) = (self.entries.as_deref()?, key.as_ref());
        let first = entries.iter().find(|it| it.has_key(key))?.value().clone();
        let mut rest = Entries::default();
        rest.extend(entries.iter().filter(|it| !it.has_key(key)));
        self.entries = (rest.len() > 0).then(|| Box::new(rest));
        Some(first)
    }

    /// Appends every entry of `other`.
    pub fn merge(&mut self, other: MetadataMap) {
        match (&mut self.entries, other.entries) {
            (Some(own), Some(more)) => own.extend(more.iter()),
            (None, more) => self.entries = more,
            (Some(_), None) => {}
        }
    }

    /// Every key and value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &MetadataValue)> {
        let entries = self.entries.as_deref().map(Entries::iter);
        entries
            .into_iter()
            .flatten()
            .map(|it| (it.key(), it.value()))
    }

    /// What is held against `max_metadata`.
    pub(crate) fn size(&self) -> usize {
        self.entries.as_ref().map_or(0, |entries| entries.size())
    }

    /// Its section of a record, unless it is over `limit` or breaks a rule.
    pub(crate) fn encoded(&self, limit: usize) -> Result<&[u8], Status> {
        let entries = self.entries.as_ref();
        entries.map_or(Ok(&[]), |entries| entries.encoded(limit))
    }

    /// Checks a peer's section, and keeps it as it is.
    pub(crate) fn decode(section: Bytes, limit: usize) -> Result<Self, Status> {
        let entries = (!section.is_empty()).then(|| Entries::check(section, limit));
        let entries = entries.transpose()?;
        Ok(Self { entries })
    }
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
