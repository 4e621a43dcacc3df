use std::io::ErrorKind;

use futures_util::FutureExt;
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use serde_json::json;

use super::*;

const RECORD: usize = size_of::<Record>();

/// A frame that can be compared.
#[derive(Clone, Debug, PartialEq)]
enum Content {
    Message(Message),
    Records(Vec<u8>),
}

/// Reading from memory never waits.
fn next(bytes: &mut &[u8]) -> Result<Content, ErrorKind> {
    match read(bytes).now_or_never().unwrap() {
        Ok(Frame::Message(message)) => Ok(Content::Message(message)),
        Ok(Frame::Records(records)) => Ok(Content::Records(bytemuck::cast_slice(&records).into())),
        Err(error) => Err(error.kind()),
    }
}

fn written(contents: &[Content]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for content in contents {
        let outcome = match content {
            Content::Message(message) => write_message(&mut bytes, message).now_or_never(),
            Content::Records(records) => {
                let records =
                    Vec::from_iter(records.chunks(RECORD).map(bytemuck::pod_read_unaligned));
                write_records(&mut bytes, &records).now_or_never()
            }
        };
        outcome.unwrap().unwrap();
    }
    bytes
}

fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes()[..], &[kind], body].concat()
}

fn records_of(size: usize, bytes: &[u8]) -> Vec<u8> {
    frame(RECORDS, &[&(size as u16).to_be_bytes(), bytes].concat())
}

fn backends(count: usize, service: &str) -> Message {
    let address = "2001:db8:ffff:ffff:ffff:ffff:ffff:ffff";
    let name = json!({"service": service, "target": address, "source": address, "via": service});
    let names = vec![(u32::MAX, serde_json::from_value(name).unwrap()); count];
    Message::Backends { names }
}

fn any_content() -> impl Strategy<Value = Content> {
    let mark =
        || any::<(Duration, Option<Duration>)>().prop_map(|(sent, copied)| Mark { sent, copied });
    let message = prop_oneof![
        any::<(u32, u32)>()
            .prop_map(|(version, oldest)| Message::Hello(Version { version, oldest })),
        (0..3usize).prop_map(|count| backends(count, "shop/db")),
        Just(Message::Copied),
        mark().prop_map(Message::Ping),
        mark().prop_map(Message::Pong),
    ];
    let records = (0..3usize).prop_flat_map(|count| vec(any::<u8>(), count * RECORD));
    prop_oneof![3 => message.prop_map(Content::Message), 1 => records.prop_map(Content::Records)]
}

/// Reads to the first error. Whatever is read can be written and read again.
fn check_any(mut bytes: &[u8]) {
    loop {
        match next(&mut bytes) {
            Ok(content) => {
                let again = written(std::slice::from_ref(&content));
                assert_eq!(next(&mut &again[..]), Ok(content));
            }
            Err(ErrorKind::InvalidData) => return,
            Err(kind) => return assert_eq!(kind, ErrorKind::UnexpectedEof),
        }
    }
}

#[test]
fn the_bytes_of_version_1_stay_as_they_are() {
    let hello = Message::Hello(Version {
        version: 1,
        oldest: 1,
    });
    let bytes = written(&[Content::Message(hello), Content::Records(Vec::new())]);
    let expected =
        b"\0\0\0\x27\x01{\"type\":\"hello\",\"version\":1,\"oldest\":1}\0\0\0\x02\x02\0\xb0";
    assert_eq!(bytes, expected);
}

#[test]
fn unknown_kinds_messages_and_fields_of_a_later_version_are_passed_over() {
    let bytes = [
        frame(9, b"\xff\0 anything"),
        frame(MESSAGE, br#"{"type":"compress","levels":[1,{"a":null}]}"#),
        frame(MESSAGE, br#"{"flows":7,"type":"copied"}"#),
        frame(
            MESSAGE,
            br#"{"type":"hello","version":2,"oldest":1,"zone":"a"}"#,
        ),
    ]
    .concat();
    let (mut rest, hello) = (
        &bytes[..],
        Message::Hello(Version {
            version: 2,
            oldest: 1,
        }),
    );
    for expected in [Message::Unknown, Message::Unknown, Message::Copied, hello] {
        assert_eq!(next(&mut rest), Ok(Content::Message(expected)));
    }
}

#[test]
fn a_malformed_frame_is_invalid_data() {
    for bytes in [
        frame(MESSAGE, b""),
        frame(MESSAGE, br#"{"version":1}"#),
        frame(MESSAGE, br#"{"type":"ping"}"#),
        frame(MESSAGE, &[b'['; 100_000]),
        frame(RECORDS, b"\0"),
        records_of(0, b""),
        records_of(RECORD - 1, &[0; RECORD - 1]),
        records_of(RECORD, &[0; RECORD + 1]),
        // It is refused before its body comes.
        [&(MAX_BYTES + 1).to_be_bytes()[..], &[MESSAGE]].concat(),
    ] {
        assert_eq!(
            next(&mut &bytes[..]),
            Err(ErrorKind::InvalidData),
            "{bytes:?}"
        );
    }
}

#[test]
fn the_largest_batch_fits_with_a_long_name_for_each_record() {
    let names = Content::Message(backends(MAX_RECORDS, &"\"".repeat(127)));
    for content in [names, Content::Records(vec![7; MAX_RECORDS * RECORD])] {
        let bytes = written(std::slice::from_ref(&content));
        assert!(next(&mut &bytes[..]) == Ok(content));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn frames_are_read_as_they_were_written(contents in vec(any_content(), 0..4)) {
        let bytes = written(&contents);
        let mut rest = &bytes[..];
        for content in contents {
            prop_assert_eq!(next(&mut rest), Ok(content));
        }
        prop_assert!(rest.is_empty());
    }

    #[test]
    fn a_frame_that_is_cut_short_is_not_read(content in any_content(), length: Index) {
        let bytes = written(&[content]);
        let mut rest = &bytes[..length.index(bytes.len())];
        prop_assert_eq!(next(&mut rest), Err(ErrorKind::UnexpectedEof));
    }

    #[test]
    fn longer_records_are_read_without_their_ends(
        records in vec(vec(any::<u8>(), RECORD), 0..3),
        end in vec(any::<u8>(), 1..20),
    ) {
        let longer = Vec::from_iter(records.iter().flat_map(|record| [&record[..], &end].concat()));
        let bytes = records_of(RECORD + end.len(), &longer);
        prop_assert_eq!(next(&mut &bytes[..]), Ok(Content::Records(records.concat())));
    }

    #[test]
    fn random_bytes_are_read_or_refused(kind in 0..4u8, bytes in vec(any::<u8>(), 0..200)) {
        check_any(&bytes);
        check_any(&frame(kind, &bytes));
    }

    #[test]
    fn a_damaged_stream_is_read_or_refused(
        contents in vec(any_content(), 1..4),
        damage in vec(any::<(Index, u8)>(), 1..4),
    ) {
        let mut bytes = written(&contents);
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        check_any(&bytes);
    }
}
