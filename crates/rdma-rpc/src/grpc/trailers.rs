//! Fitting a response's headers and trailers to what HTTP/2 and the client take.
//!
//! A client that gets more than its limit loses the call's code, and may end the whole connection.

use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};

use crate::{
    Status,
    http_mapping::{Encoding, headers},
};

const SETTINGS_MAX_HEADER_LIST_SIZE: u16 = 6;
/// A setting that only gRPC's C core sends, as in Python, C++ and Ruby.
const SETTINGS_TRUE_BINARY_METADATA: u16 = 0xfe03;
/// For a client that names no limit. Envoy takes this much, and nghttp2 a little more.
const UNNAMED_LIMIT: usize = 60 << 10;
/// From here up to the limit that it names, the C core refuses headers at random.
const SOFT_LIMIT: usize = 8 << 10;
/// What HTTP/2 counts for each header, beside its name and value.
const OVERHEAD: usize = 32;
/// For `:status` and the two headers of [`with_head`].
const HEAD: usize = 192;
const CUT: &str = " [cut short]";

/// HTTP/2 forbids these.
const OF_A_CONNECTION: [&str; 5] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "transfer-encoding",
    "upgrade",
];

/// How large a list of headers a client takes.
#[derive(Clone, Copy)]
pub(super) struct HeaderLimit {
    most: usize,
    /// Text, which can be cut, stays within what is sure to be taken.
    sure: usize,
}

impl HeaderLimit {
    pub(super) fn of_client(settings: &[(u16, u32)]) -> Self {
        let value = |id| {
            settings
                .iter()
                .rfind(|it| it.0 == id)
                .map(|it| it.1 as usize)
        };
        let most = value(SETTINGS_MAX_HEADER_LIST_SIZE).unwrap_or(UNNAMED_LIMIT);
        let sure = value(SETTINGS_TRUE_BINARY_METADATA).map_or(most, |_| most.min(SOFT_LIMIT));
        Self { most, sure }
    }

    /// The headers or the trailers of a call that has not failed.
    pub(super) fn check(self, what: &str, mut list: HeaderMap) -> Result<HeaderMap, Status> {
        match make_legal(&mut list) {
            size if size < self.most => Ok(list),
            size => Err(Status::resource_exhausted(format!(
                "the response's {what} come to {size} B, and the client takes {} B",
                self.most
            ))),
        }
    }

    /// Keeps the code, and as much else as fits: the metadata, then the details, then the text.
    pub(super) fn of_failure(self, status: &Status) -> HeaderMap {
        /// The text is left at least this much, to say what happened.
        const LEAST_TEXT: usize = 256;
        let mut list = headers::from_failure(status);
        let text = list.remove(headers::MESSAGE);
        let text = text
            .as_ref()
            .and_then(|it| it.to_str().ok())
            .unwrap_or_default();
        let text_overhead = headers::MESSAGE.as_str().len() + OVERHEAD + 1;
        let fits = |list: &mut HeaderMap| {
            make_legal(list) + text_overhead + text.len().min(LEAST_TEXT) <= self.most
        };
        let mut note = String::new();
        if !fits(&mut list) {
            let details = list.remove(headers::DETAILS);
            let mut lost = "details";
            if !fits(&mut list) {
                list = HeaderMap::from_iter(
                    list.remove(headers::STATUS).map(|it| (headers::STATUS, it)),
                );
                list.extend(details.map(|it| (headers::DETAILS, it)));
                lost = "metadata";
            }
            if !fits(&mut list) && list.remove(headers::DETAILS).is_some() {
                lost = "details and metadata";
            }
            note = format!(
                " [its {lost} did not fit the client's limit of {} B for headers]",
                self.most
            );
        }
        let rest = make_legal(&mut list) + text_overhead;
        let room = self
            .sure
            .max((rest + LEAST_TEXT).min(self.most))
            .saturating_sub(rest + note.len());
        let text = match text.len() > room {
            true => [
                whole_characters(text, room.saturating_sub(CUT.len())),
                CUT,
                &note,
            ]
            .concat(),
            false => [text, &note].concat(),
        };
        let text = HeaderValue::try_from(text.trim())
            .ok()
            .filter(|it| !it.is_empty());
        list.extend(text.map(|it| (headers::MESSAGE, it)));
        list
    }
}

/// Takes out what would make the list malformed, and returns its size as a response's first.
fn make_legal(list: &mut HeaderMap) -> usize {
    if list
        .keys()
        .any(|name| OF_A_CONNECTION.contains(&name.as_str()))
    {
        OF_A_CONNECTION
            .iter()
            .for_each(|name| drop(list.remove(*name)));
    }
    let mut size = HEAD;
    for (name, value) in list.iter_mut() {
        let trimmed = value.as_bytes().trim_ascii();
        if trimmed.len() < value.len()
            && let Ok(trimmed) = HeaderValue::from_bytes(trimmed)
        {
            *value = trimmed;
        }
        size += name.as_str().len() + value.len() + OVERHEAD;
    }
    size
}

/// The longest start of percent-encoded UTF-8 that has at most `len` bytes and ends between characters.
fn whole_characters(text: &str, len: usize) -> &str {
    let is_boundary = |&at: &usize| {
        let (before, after) = text.as_bytes().split_at(at);
        let continues = matches!(after, [b'%', b'8' | b'9' | b'A' | b'B', ..]);
        !continues && !matches!(before, [.., b'%'] | [.., b'%', _])
    };
    &text[..(0..=len).rfind(is_boundary).unwrap_or(0)]
}

/// The start of a response, which is all of it if `list` has the status. Only a client that `compresses` needs to
/// hear what it may use.
pub(super) fn with_head(mut list: HeaderMap, compresses: bool) -> http::Response<()> {
    list.insert(CONTENT_TYPE, headers::GRPC);
    if compresses {
        list.insert("grpc-accept-encoding", Encoding::ACCEPTED);
    }
    let mut response = http::Response::new(());
    *response.headers_mut() = list;
    response
}
