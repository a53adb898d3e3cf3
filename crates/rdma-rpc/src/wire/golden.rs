//! The bytes of every frame. To change one is to begin a new wire version.

use bytes::Bytes;

use super::{frame::*, fuzzing::offer, limits::Limits, sections::*};
use crate::{Code, Status, metadata::MetadataMap};

fn decode(bytes: &[u8]) -> Frame {
    Frame::decode(Bytes::copy_from_slice(bytes)).unwrap()
}

fn prefix(header: RecordHeader, opening: Option<&Opening<&str>>) -> Vec<u8> {
    let mut bytes = vec![0; header.prefix_len(opening)];
    let space = &mut &mut bytes[..];
    header.encode(7, opening, space);
    assert!(space.is_empty());
    bytes
}

#[test]
fn greeting() {
    let golden = b"CALL\0\x04\0\0\0\0\x02\0\0\0\x02\0\0\0\0\x01\0\0\x01\0\0\0\0\x40\0\0\0\0";
    assert_eq!(Limits::default().encode(), golden[..]);
    let later = [golden, &b"more fields"[..]].concat();
    assert_eq!(Limits::decode(&later).unwrap(), Limits::default());
}

#[test]
fn open() {
    let header = RecordHeader {
        flags: flag::MESSAGE | flag::END,
        message: 2,
        ..RecordHeader::default()
    };
    let cases: [(_, _, &[u8]); 2] = [
        (None, None, b"\x01\x03\x05\0\x07\0\0\0\x02\0\0\0"),
        (
            Some("/a/B"),
            Some(258),
            b"\x01\xc3\x05\0\x07\0\0\0\x02\x01\0\0\0\0\0\0\x04/a/B\x02\0\0\0",
        ),
    ];
    for (name, timeout_micros, golden) in cases {
        let method = 5;
        assert_eq!(
            prefix(
                header,
                Some(&Opening {
                    method,
                    name,
                    timeout_micros
                })
            ),
            golden
        );
        let opening = Opening {
            method,
            name: name.map(Box::from),
            timeout_micros,
        };
        let data = Bytes::from("hi");
        assert_eq!(
            decode(&[golden, b"hi"].concat()),
            Frame::Open {
                call: 7,
                opening,
                header,
                data
            }
        );
    }
}

#[test]
fn data() {
    let everything = RecordHeader {
        flags: flag::MESSAGE | flag::END | flag::METADATA | flag::STATUS | flag::ATTACHMENT,
        metadata: 1,
        message: 2,
        attachment: 3,
        status: 6,
        ..RecordHeader::default()
    };
    let cases: [(_, &[u8], _); 2] = [
        (RecordHeader::default(), b"\x02\0\0\0\x07\0\0\0", 0),
        (
            everything,
            b"\x02\x1f\0\0\x07\0\0\0\x01\0\0\0\x02\0\0\0\x03\0\0\0\x06\0\0\0",
            12,
        ),
    ];
    for (header, golden, body_len) in cases {
        assert_eq!(
            (prefix(header, None), header.body_len()),
            (golden.to_vec(), body_len)
        );
        assert_eq!(
            decode(golden),
            Frame::Data {
                call: 7,
                header,
                data: Bytes::new()
            }
        );
    }
}

#[test]
fn continuations_and_optional_frames() {
    let data = Bytes::from("xy");
    assert_eq!(frame_header(kind::MORE, 0, 0, 7), *b"\x03\0\0\0\x07\0\0\0");
    assert_eq!(
        decode(b"\x03\0\0\0\x07\0\0\0xy"),
        Frame::More { call: 7, data }
    );
    assert_eq!(decode(b"\x80\xff\xff\xff\x07\0\0\0xy"), Frame::Unknown);
}

#[test]
fn controls() {
    let (call, tag, bytes) = (7, 9, 258);
    let reset = |verdict| ControlFrame::Reset {
        call,
        reset: Reset::new(verdict, Code::Unavailable, "no"),
    };
    let cases: [(_, &[u8]); 10] = [
        (
            ControlFrame::Window { call, bytes },
            b"\x04\0\0\0\x07\0\0\0\x02\x01\0\0",
        ),
        (
            ControlFrame::Destination { call, tag },
            b"\x05\0\0\0\x07\0\0\0\x09\0\0\0",
        ),
        (ControlFrame::Cancel { call }, b"\x06\0\0\0\x07\0\0\0"),
        (reset(Verdict::MayHaveRun), b"\x07\0\0\0\x07\0\0\0\x0eno"),
        (reset(Verdict::Refused), b"\x08\0\0\0\x07\0\0\0\x0eno"),
        (reset(Verdict::Draining), b"\x08\x01\0\0\x07\0\0\0\x0eno"),
        (ControlFrame::Widen { call }, b"\x0a\0\0\0\x07\0\0\0"),
        (ControlFrame::Paused { call }, b"\x0b\0\0\0\x07\0\0\0"),
        (ControlFrame::Want { call }, b"\x0c\0\0\0\x07\0\0\0"),
        (ControlFrame::GoAway, b"\x09\0\0\0\0\0\0\0"),
    ];
    for (control, golden) in cases {
        let mut encoded = vec![0; control.len()];
        control.encode(&mut encoded);
        assert_eq!(encoded, golden);
        assert_eq!(decode(golden), Frame::Control(control));
    }
}

#[test]
fn metadata_and_status() {
    let mut metadata = MetadataMap::new();
    metadata.append("k", "v".into());
    metadata.append("k-bin", vec![0].into());
    let golden = Bytes::from_static(b"\x01k\x01\0\0\0v\x05k-bin\x01\0\0\0\0");
    assert_eq!(metadata.encoded(1024).unwrap(), golden);
    assert_eq!(MetadataMap::decode(golden.clone(), 1024).unwrap(), metadata);

    let mut status = Status::with_details(Code::NotFound, "no", Bytes::from("d"));
    *status.metadata_mut() = metadata.clone();
    let golden = Bytes::from([&b"\x05\x02\0\0\0no\x01\0\0\0d"[..], &golden].concat());
    assert_eq!(encode_status(&status, 1024).unwrap(), golden);
    let read = decode_status(golden, 1024).unwrap_err();
    assert_eq!(
        (read.code(), read.message(), read.details()),
        (Code::NotFound, "no", &b"d"[..])
    );
    assert_eq!(read.metadata(), &metadata);
}

#[test]
fn offers() {
    let message = RecordHeader {
        flags: flag::OFFERED,
        message_offer: Some(offer(4, 1 << 20)),
        ..RecordHeader::default()
    };
    let attachment = RecordHeader {
        flags: flag::MESSAGE | flag::ATTACHMENT,
        attachment_offer: message.message_offer,
        ..RecordHeader::default()
    };
    let batch = RecordHeader {
        flags: flag::OFFERED | flag::BATCH,
        ..message
    };
    let offer: &[u8] = b"\x04\0\0\0\0\0\x10\0\0\0\0\0\0\x10\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
    let cases: [(_, &[u8]); 3] = [
        (batch, &[b"\x02\x60\0\0\x07\0\0\0", offer].concat()),
        (message, &[b"\x02\x20\0\0\x07\0\0\0", offer].concat()),
        (
            attachment,
            &[b"\x02\x11\0\0\x07\0\0\0\0\0\0\0\xff\xff\xff\xff", offer].concat(),
        ),
    ];
    for (header, golden) in cases {
        assert_eq!(prefix(header, None), golden);
        let (call, data) = (7, Bytes::new());
        assert_eq!(decode(golden), Frame::Data { call, header, data });
    }
}
