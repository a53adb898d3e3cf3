//! What holds for every frame.

use bytes::Bytes;
use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};

use super::{
    frame::{Frame, Opening, RecordHeader, flag},
    fuzzing::{encode_record, offer, parse_frame},
};

/// Any record that a lawful peer could send.
fn shapes() -> impl Strategy<Value = RecordHeader> {
    let body = prop::sample::select(vec![
        0,
        flag::OFFERED,
        flag::OFFERED | flag::ATTACHMENT,
        flag::MESSAGE,
        flag::MESSAGE | flag::ATTACHMENT,
    ]);
    let end = prop::sample::select(vec![0, flag::END, flag::END | flag::STATUS]);
    let parts = (
        any::<[bool; 2]>(),
        body,
        end,
        any::<[u32; 4]>(),
        1..u32::MAX,
    );
    parts.prop_map(|([headers, is_offered], body, end, sizes, id)| {
        let flags = (u8::from(headers) * flag::METADATA) | body | end;
        let size = |index: usize, wanted: u8| sizes[index] / 2 * u32::from(flags & wanted != 0);
        let offer = |index: usize, wanted: u8| {
            (flags & wanted != 0).then(|| offer(id, sizes[index] as usize * 3))
        };
        RecordHeader {
            flags,
            metadata: size(0, flag::METADATA),
            message: size(1, flag::MESSAGE),
            attachment: size(2, flag::ATTACHMENT) * u32::from(!is_offered),
            message_offer: offer(1, flag::OFFERED),
            attachment_offer: offer(2, flag::ATTACHMENT).filter(|_| is_offered),
            status: size(3, flag::STATUS),
        }
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7471),
        failure_persistence: None,
        ..ProptestConfig::with_cases(1024)
    })]

    #[test]
    fn a_record_reads_back_as_written_and_never_from_a_part_of_its_prefix(
        (call, header) in (any::<u32>(), shapes()),
        opening in option::of((any::<u16>(), option::of(0..255usize), any::<Option<u64>>())),
        mut data in vec(any::<u8>(), 0..100),
    ) {
        data.truncate(header.body_len().min(100) as usize);
        let path = format!("/{}", "x".repeat(254));
        let opening = opening.map(|(method, len, timeout_micros)| Opening {
            method,
            name: len.map(|len| &path[..=len]),
            timeout_micros,
        });
        let encoded = Bytes::from(encode_record(call, opening.as_ref(), &header, &data));
        for len in 0..encoded.len() - data.len() {
            prop_assert!(Frame::decode(encoded.slice(..len)).is_err());
        }
        let data = data.into();
        let expected = match opening {
            None => Frame::Data { call, header, data },
            Some(Opening { method, name, timeout_micros }) => {
                let opening = Opening { method, name: name.map(Box::from), timeout_micros };
                Frame::Open { call, opening, header, data }
            }
        };
        prop_assert_eq!(Frame::decode(encoded).unwrap(), expected);
    }

    #[test]
    fn any_bytes_are_refused_or_survive_being_written_again(
        kind in 0..16u8,
        rest in vec(any::<u8>(), 0..40),
    ) {
        parse_frame(&[&[kind], &rest[..]].concat());
    }
}
