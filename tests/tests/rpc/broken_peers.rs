//! A peer that breaks the protocol gets a quick, named error, and other clients are served.

use std::time::Duration;

use bytes::Bytes;
use futures::{SinkExt, StreamExt, TryStreamExt};
use rdma_rpc::{Channel, Code, ErrorKind, Server, codegen::prost::Message};
use rdma_rpc_tests::{
    Client, Rig, assert_fails, echoed, order,
    pb::{Fate, Order},
};
use rdma_transport::{
    Config, Connection, Connector, Listener, on_every_fabric,
    testing::{Fabric, eventually},
};

on_every_fabric!(
    limit_each_offence_of_a_client_ends_only_its_connection,
    limit_an_announced_size_over_a_limit_fails_only_its_call,
    optional_frames_and_unknown_fields_are_ignored,
    a_client_that_never_reads_is_cut_off,
    limit_each_offence_of_a_server_fails_the_call_with_its_name,
    another_protocol_on_the_same_transport_is_named,
);

/// Default limits, and a field that is not known.
const GREETING: &[u8] =
    b"CALL\0\x04\0\0\0\0\x02\0\0\0\x02\0\0\0\0\x01\0\0\x01\0\0\0\0\x40\0\0\0\0more";
const MESSAGE: u8 = 1;
const END: u8 = 2;
const METADATA: u8 = 4;
const STATUS: u8 = 8;
const ATTACHMENT: u8 = 16;
const OFFERED: u8 = 32;

fn frame(kind: u8, flags: u8, id: u32, parts: &[&[u8]]) -> Bytes {
    [
        &[kind, flags, 0xff, 0xff],
        &id.to_le_bytes()[..],
        &parts.concat(),
    ]
    .concat()
    .into()
}

fn size(value: usize) -> [u8; 4] {
    (value as u32).to_le_bytes()
}

/// The offer of a transfer that goes in frames.
fn offer(id: usize, len: usize) -> Vec<u8> {
    [&size(id)[..], &(len as u64).to_le_bytes(), &[0; 20]].concat()
}

/// The sizes of a record with an empty message, and such an attachment.
fn attached(id: usize, len: usize) -> Vec<u8> {
    [&size(0)[..], &[0xff; 4], &offer(id, len)].concat()
}

fn open(id: u32, method: &str, flags: u8, parts: &[&[u8]]) -> Bytes {
    let path = format!("/probe.v1.Probe/{method}");
    frame(
        1,
        flags | 128,
        id,
        &[&[path.len() as u8], path.as_bytes(), &parts.concat()],
    )
}

fn call(id: u32, method: &str, flags: u8, order: &Order) -> Bytes {
    let message = order.encode_to_vec();
    open(
        id,
        method,
        MESSAGE | flags,
        &[&size(message.len()), &message],
    )
}

fn config() -> Config {
    Config::new().greeting(Bytes::from_static(GREETING))
}

async fn scripted(rig: &Rig) -> Connection {
    Connector::new(config())
        .connect(&rig.address)
        .await
        .unwrap()
}

async fn last_words(mut peer: Connection, frames: Vec<Bytes>) -> String {
    let (mut sink, stream) = (&mut peer).split();
    let mut frames = futures::stream::iter(frames).map(Ok);
    let (_, end) = tokio::join!(
        sink.send_all(&mut frames),
        stream.try_for_each(async |_| Ok(()))
    );
    end.unwrap_err().to_string()
}

async fn limit_each_offence_of_a_client_ends_only_its_connection(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (bystander, channel) = rig.connect().await;
    let stuck = Order {
        fate: Fate::Hang.into(),
        ..order(0, 0)
    };
    let (chat, hang) = (call(0, "Chat", 0, &stuck), call(0, "Run", END, &stuck));
    let kilobytes = frame(2, MESSAGE, 0, &[&size(8000), &[0; 8000]]);
    let offer_in = |call, id| frame(2, MESSAGE | ATTACHMENT, call, &[&attached(id, 100_000)]);
    let large = |id| frame(2, OFFERED, 0, &[&offer(id, 1 << 20)]);
    // A call's window has room for 2,000 offers, so it takes 33 calls to pass the limit.
    let offers_of = |id: u32| {
        let first = 1 + 2000 * id as usize;
        let offers = (first..first + 2000).map(move |offer| offer_in(id, offer));
        std::iter::once(call(id, "Chat", 0, &stuck)).chain(offers)
    };
    let after_chat = |more: Vec<Bytes>| [vec![chat.clone()], more].concat();
    for (frames, cause) in [
        (vec![Bytes::from_static(b"abc")], "a frame of only 3 B"),
        (vec![frame(0x7f, 0, 0, &[])], "unknown frame of kind 127"),
        (
            vec![open(0, "Run", MESSAGE | END, &[&size(1), b"too long"])],
            "malformed",
        ),
        (vec![open(0, "Run\x1b[2J", END, &[])], "malformed"),
        (vec![frame(1, 128, 0, &[&[255], b"/endless"])], "malformed"),
        (
            vec![frame(1, 0, 0, &[])],
            "the method number 65535 is unknown",
        ),
        (vec![frame(2, END, 5, &[])], "the unknown call 5"),
        (vec![hang.clone(), hang.clone()], "opened call 0 twice"),
        (vec![hang.clone(), frame(2, END, 0, &[])], "after the last"),
        (
            (0..=1024).map(|id| call(id, "Run", END, &stuck)).collect(),
            "over the max_calls limit of 1024",
        ),
        (
            after_chat(vec![frame(6, 0, 0, &[]); 2]),
            "more cancels than calls",
        ),
        (after_chat(vec![kilobytes; 30]), "beyond its window"),
        (
            after_chat((1..=10).map(large).collect()),
            "beyond its window",
        ),
        (after_chat(vec![large(1), large(1)]), "one id twice"),
        (
            after_chat(vec![frame(2, OFFERED, 0, &[&offer(1, 10)])]),
            "had to send",
        ),
        (
            after_chat(vec![frame(3, 0, 0, &[b"x"])]),
            "more bytes than its record announced",
        ),
        (
            after_chat(vec![frame(4, 0, 0, &[&size(1)])]),
            "more window than was used",
        ),
        (after_chat(vec![frame(5, 0, 0, &[])]), "malformed"),
        (
            after_chat(vec![frame(2, END | STATUS, 0, &[&size(9), &[0; 9]])]),
            "a client sent a status",
        ),
        (vec![frame(9, 0, 0, &[])], "only the other side may send"),
        (after_chat(vec![offer_in(0, 0)]), "malformed"),
        (
            after_chat(vec![frame(
                2,
                MESSAGE | ATTACHMENT,
                0,
                &[&size(0), &size(20_000)],
            )]),
            "was not offered first",
        ),
        (
            (0..33).flat_map(offers_of).collect(),
            "too many attachments",
        ),
    ] {
        let (words, ()) = tokio::join!(
            last_words(scripted(&rig).await, frames),
            echoed(&bystander, 1, 100)
        );
        assert!(
            words.contains("broke the protocol") && words.contains(cause),
            "{words:?} lacks {cause:?}"
        );
    }
    eventually("only the bystander is left", || {
        rig.handle.stats().connections.len() == 1
    })
    .await;
    rig.assert_idle(&channel).await;
    assert_eq!(channel.stats().connections_made, 1);
}

async fn assert_served(peer: &mut Connection) {
    peer.send(call(0, "Run", END, &order(1, 10))).await.unwrap();
    let reply = peer.try_next().await.unwrap().unwrap();
    assert_eq!(
        (&reply[..2], Order::decode(&reply[12..]).unwrap()),
        (&[2, MESSAGE | END][..], order(1, 10))
    );
}

async fn limit_an_announced_size_over_a_limit_fails_only_its_call(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let mut peer = scripted(&rig).await;
    let huge = size(u32::MAX as usize);
    let many_entries = b"\x01k\0\0\0\0".repeat(1300);
    let more = frame(3, 0, 0, &[&many_entries]);
    for (frames, cause) in [
        (
            vec![open(0, "Run", METADATA, &[&huge]), more.clone()],
            "metadata of 4294967295 B is over the receiver's max_metadata limit of 65536 B",
        ),
        (
            vec![
                open(0, "Run", METADATA, &[&size(2 * 7800)]),
                more.clone(),
                more,
            ],
            "max_metadata limit",
        ),
        (
            vec![open(0, "Run", METADATA, &[&size(6), b"\x01\n\0\0\0\0"])],
            r#"the metadata key "\n""#,
        ),
        (
            vec![open(0, "Run", MESSAGE, &[&huge])],
            "max_message limit of 16777216 B",
        ),
        (
            vec![
                open(0, "Upload", 0, &[]),
                frame(2, OFFERED, 0, &[&offer(1, 1 << 40)]),
            ],
            "a message of 1099511627776 B",
        ),
        (
            vec![open(
                0,
                "Run",
                MESSAGE | ATTACHMENT,
                &[&attached(1, usize::MAX)],
            )],
            "max_attachment limit",
        ),
    ] {
        peer.send_all(&mut futures::stream::iter(frames).map(Ok))
            .await
            .unwrap();
        let answer = peer.try_next().await.unwrap().unwrap();
        assert!(
            matches!(answer[0], 7 | 8) && String::from_utf8_lossy(&answer).contains(cause),
            "{answer:?}"
        );
        assert_served(&mut peer).await;
    }
}

async fn optional_frames_and_unknown_fields_are_ignored(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let mut peer = scripted(&rig).await;
    peer.send(frame(0x80, 0xff, u32::MAX, &[b"from a later version"]))
        .await
        .unwrap();
    assert_served(&mut peer).await;
}

async fn a_client_that_never_reads_is_cut_off(fabric: Fabric) {
    let second = Duration::from_secs(1);
    let rig = Rig::start_with(
        &fabric.address(),
        Server::builder().keepalive(second, second),
    )
    .await;
    let (bystander, _) = rig.connect().await;
    let lively = config().keepalive(Duration::from_millis(100), 60 * second);
    let mut peer = Connector::new(lively).connect(&rig.address).await.unwrap();
    let endless = Order {
        count: u32::MAX,
        reply_size: 8000,
        ..order(1, 0)
    };
    for id in 0..20 {
        peer.send(call(id, "Download", END, &endless))
            .await
            .unwrap();
    }
    while rig.handle.stats().connections.len() == 2 {
        echoed(&bystander, 1, 100).await;
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    assert!(rig.record.produced() <= 20 * 22);
    assert!(peer.try_for_each(async |_| Ok(())).await.is_err());
}

async fn limit_each_offence_of_a_server_fails_the_call_with_its_name(fabric: Fabric) {
    let mut listener = Listener::bind(fabric.address(), config()).await.unwrap();
    let client = Client::new(
        Channel::builder(listener.local_address())
            .backoff(Duration::from_millis(5), Duration::from_millis(5))
            .lazy(),
    );
    let message = frame(2, MESSAGE, 0, &[&size(0)]);
    for (frames, code, cause) in [
        (
            vec![frame(2, END, 1, &[])],
            Code::Unavailable,
            "the unknown call 1",
        ),
        (
            vec![open(0, "Run", END, &[])],
            Code::Unavailable,
            "a server opened a call",
        ),
        (
            vec![frame(7, 0, 0, &[&[0]])],
            Code::Unavailable,
            "malformed",
        ),
        (
            vec![frame(2, MESSAGE, 0, &[&size(1 << 20)])],
            Code::Unavailable,
            "beyond its window",
        ),
        (
            vec![frame(2, MESSAGE, 0, &[&size(1 << 30)])],
            Code::ResourceExhausted,
            "max_message",
        ),
        (
            vec![frame(2, END, 0, &[])],
            Code::Internal,
            "had no message",
        ),
        (
            vec![message.clone(), message],
            Code::Internal,
            "more than one message",
        ),
        (
            vec![frame(2, MESSAGE | END, 0, &[&size(1), b"\xff"])],
            Code::Internal,
            "not a valid",
        ),
        (
            vec![frame(2, END | STATUS, 0, &[&size(1), &[5]])],
            Code::Internal,
            "a status is cut short",
        ),
    ] {
        let (outcome, mut peer) = tokio::join!(client.run(order(1, 1)), async {
            let mut peer = listener.accept().await.accept().await.unwrap();
            peer.try_next().await.unwrap();
            peer.send_all(&mut futures::stream::iter(frames).map(Ok))
                .await
                .unwrap();
            peer
        });
        assert!(assert_fails(outcome, code, cause).may_have_run());
        let _ = peer.close().await;
    }
}

async fn another_protocol_on_the_same_transport_is_named(fabric: Fabric) {
    let mut listener = Listener::bind(fabric.address(), Config::new())
        .await
        .unwrap();
    let channel = Channel::connect(listener.local_address().clone());
    let (outcome, _) = tokio::join!(channel, async { listener.accept().await.accept().await });
    let error = outcome.unwrap_err();
    assert!(error.kind() == ErrorKind::Protocol && error.to_string().contains("not rdma-rpc"));
    drop(listener);

    let rig = Rig::start(&fabric.address()).await;
    let stranger = Connector::new(Config::new())
        .connect(&rig.address)
        .await
        .unwrap();
    assert!(
        last_words(stranger, Vec::new())
            .await
            .contains("another protocol")
    );
    echoed(&rig.connect().await.0, 1, 1).await;
}
