//! `list` and `call`.

use prost_reflect::prost_types::FileDescriptorProto;

use crate::{
    mock,
    support::{LOOPBACK, feed, run, serve, start},
};

const ECHO: &str = "rdma_rpc.echo.v1.Echo/Echo";
const HELLO: &str = r#"{"payload":"aGVsbG8="}"#;

#[test]
fn list_shows_each_method_with_its_shape() {
    let said = run(&format!("list {}", mock::start(mock::notes()))).success();
    let join = "notes.Notes/Join (stream notes.Note) returns (notes.Note)";
    assert!(
        said.lines().any(|it| it == join) && !said.contains("Echo"),
        "{said}"
    );
    let other = mock::start(mock::described_by(FileDescriptorProto {
        name: Some("other.proto".into()),
        ..Default::default()
    }));
    assert_eq!(
        run(&format!("list {other}")).success(),
        "A (no methods are described)"
    );
    run(&format!("call {other} A/B")).fails(1, "no descriptors");
    run(&format!("list {}", mock::start(mock::false_echo()))).fails(1, "add_reflection");
}

#[test]
fn limit_a_unary_request_comes_from_the_argument_or_from_stdin() {
    let (_server, address) = serve(LOOPBACK);
    let call = format!("call {address} {ECHO}");
    assert_eq!(run(&format!("{call} {HELLO}")).success(), HELLO);
    assert_eq!(run(&call).success(), "{}");
    let marked = format!("\u{feff}{HELLO}\r\n");
    let utf16 = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes));
    for input in [HELLO.as_bytes(), marked.as_bytes(), &utf16] {
        assert_eq!(feed(&format!("{call} -"), input).success(), HELLO);
    }
    run(&format!("{call} {HELLO}{HELLO}")).fails(1, "takes one request");
    feed(&call, &vec![b' '; 65 << 20]).fails(1, "at most 64 MiB");

    let mut waiting = start(&format!("{call} --timeout 2s"));
    let _open = waiting.stdin.take();
    waiting.end().fails(1, "standard input did not end");
}

#[test]
fn streams_go_both_ways_and_obey_the_timeout() {
    let (_server, address) = serve(LOOPBACK);
    let call = format!("call {address} {ECHO}Stream");
    let replies = run(&format!("{call} {HELLO}{{}}")).success();
    assert_eq!(replies, format!("{HELLO}\n{{}}"));
    assert_eq!(run(&call).success(), "");
    feed(&call, br#"{} {"payload":1}"#).fails(1, "request 2 is not a valid");

    let watch = "grpc.health.v1.Health.Watch {} --timeout 4s";
    let ended = run(&format!("call {address} {watch}"));
    assert_eq!(ended.stdout, r#"{"status":"SERVING"}"#);
    ended.fails(1, "DeadlineExceeded");
}

#[test]
fn a_client_stream_carries_metadata_and_the_peers_text_is_escaped() {
    let call = format!("call {} notes.Notes/Join", mock::start(mock::notes()));
    let notes = "{\"text\":\"é\\u001b\",\"age\":\"1s\"}\n{\"text\":\"\u{9b}\u{202e}\"}";
    let joined = feed(&format!("{call} -m Token=a=b"), notes.as_bytes()).success();
    assert_eq!(joined, r#"{"text":"é\u001b\u009b\u202e"}"#);
    let refused = run(&call);
    refused.fails(1, "Unauthenticated: no ");
    refused.fails(1, "(may have run)");
    assert!(!refused.stderr.contains('\x1b'));
    run(&format!("{call} -m bad/key=1")).fails(2, "bad/key");
}

#[test]
fn bad_json_names_the_field() {
    let call = format!("call {} notes.Notes/Join", mock::start(mock::notes()));
    for (json, text) in [
        (r#"{"replies":[{},{"text":5}]}"#, "field replies[1].text"),
        (r#"{"age":"soon"}"#, "field age"),
        (
            r#"{"txt":""}"#,
            "'txt'; its fields are [text, replies, age, extra]",
        ),
        (r#"{"text":"#, "not valid JSON: EOF"),
        (&r#"{"replies":["#.repeat(5000), "not valid JSON"),
    ] {
        run(&format!("{call} {json}")).fails(1, text);
    }
}

#[test]
fn an_unknown_name_lists_the_known_ones() {
    let address = mock::start(mock::notes());
    for (method, text) in [
        ("notes.Notes/Split", "it has notes.Notes/Join"),
        ("notes.Notes", "it has notes.Notes/Join"),
        ("Notes/Join", "notes.Notes"),
        (ECHO, "notes.Notes"),
    ] {
        run(&format!("call {address} {method}")).fails(1, text);
    }
}

#[test]
fn the_type_of_an_any_is_asked_for_and_its_depth_is_bounded() {
    let call = format!("call {} notes.Notes/Wrap", mock::start(mock::notes()));
    let foreign = "grpc.reflection.v1.ServiceResponse";
    assert_eq!(
        run(&format!(r#"{call} {{"text":"{foreign}"}}"#)).success(),
        format!(r#"{{"extra":{{"@type":"type.googleapis.com/{foreign}"}}}}"#)
    );
    let unknown = run(&format!(r#"{call} {{"text":"no.Such"}}"#));
    unknown.fails(1, "the call ran");
    unknown.fails(1, r#"no descriptors for "no.Such""#);
    let levels = vec!["{}"; 5000].join(",");
    let deep = format!(r#"{call} {{"text":"notes.Note","replies":[{levels}]}}"#);
    run(&deep).fails(1, "nests more than 8");
}

#[test]
fn descriptors_that_cannot_be_used_are_named() {
    let file = FileDescriptorProto {
        name: Some("a.proto".into()),
        ..Default::default()
    };
    let editions = FileDescriptorProto {
        syntax: Some("editions".into()),
        ..file.clone()
    };
    let cyclic = FileDescriptorProto {
        dependency: vec!["a.proto".into()],
        public_dependency: vec![0],
        ..file
    };
    for (file, text) in [(editions, "only proto2 and proto3"), (cyclic, "a cycle")] {
        let address = mock::start(mock::described_by(file));
        run(&format!("call {address} A/B")).fails(1, text);
    }
}
