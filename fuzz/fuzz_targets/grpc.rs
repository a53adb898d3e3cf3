//! What an ordinary gRPC client sends: headers, and a body of messages that may be compressed.

#![no_main]

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use rdma_rpc::http_mapping::{Deframer, Encoding, Framed, headers, timeout};

const LIMIT: usize = 4096;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    read_headers(input);
    for encoding in [Encoding::Gzip, Encoding::Deflate, Encoding::Zstd] {
        let size = |kept| encoding.decompress(input, kept, LIMIT).ok();
        let size = |kept| size(kept).map(|plain| plain.map_or_else(|size| size, |it| it.len()));
        if let (Some(whole), Some(measured)) = (size(LIMIT), size(16)) {
            assert!(whole == measured && whole <= LIMIT + 1);
        }
    }
    if let [chunk, body @ ..] = input {
        assert_eq!(
            messages(body, usize::from(*chunk) + 1),
            messages(body, usize::MAX)
        );
    }
});

/// Reads lines of `name:value`.
fn read_headers(input: &[u8]) {
    let header = |line: &[u8]| {
        let (name, value) = line.split_at(line.iter().position(|byte| *byte == b':')?);
        HeaderName::from_bytes(name)
            .ok()
            .zip(HeaderValue::from_bytes(&value[1..]).ok())
    };
    let mut map: HeaderMap = input
        .split(|byte| *byte == b'\n')
        .filter_map(header)
        .collect();
    if let Ok(metadata) = headers::to_metadata_within(&map, LIMIT) {
        let again = headers::from_metadata(&metadata).and_then(|it| headers::to_metadata(&it));
        assert_eq!(again.unwrap(), metadata);
    }
    if let Ok(Some(time)) = timeout::read(&map) {
        timeout::write(&mut map, time);
        assert_eq!(timeout::read(&map).unwrap(), Some(time));
    }
}

/// The messages, with whether each is compressed, and whether the body then ended well.
fn messages(body: &[u8], chunk: usize) -> (Vec<(bool, Bytes)>, bool) {
    let (mut deframer, mut found) = (Deframer::default(), Vec::new());
    for chunk in body.chunks(chunk) {
        deframer.push(Bytes::copy_from_slice(chunk));
        while let Some(framed) = deframer.next_message().transpose() {
            found.push(match framed {
                Ok(Framed::Plain(message)) => (false, message),
                Ok(Framed::Compressed(message)) => (true, message),
                Err(_) => return (found, false),
            });
        }
    }
    (found, deframer.finish().is_ok())
}
