//! gRPC's interoperability cases. This is compiled once for each kind of client.

#![allow(unused_mut, reason = "only tonic's clients take `&mut self`")]

use std::time::Duration;

use futures::{TryStreamExt, channel::mpsc, stream};
use rdma_transport::testing::eventually;

use super::{Code, Request, Rig, binary, call_path, client, echo_request, unary_trailers};
use crate::{
    handlers::{DETAILS, INITIAL, TRAILING, answer},
    pb::{Answer, Ask},
    rig::ask,
};

const UP: [usize; 4] = [27_182, 8, 1_828, 45_904];
const DOWN: [u32; 4] = [31_415, 9, 2_653, 58_979];

pub(super) async fn every_case(rig: &Rig) {
    empty_and_large_unary(rig).await;
    client_streaming(rig).await;
    server_streaming(rig).await;
    ping_pong(rig).await;
    empty_stream(rig).await;
    custom_metadata(rig).await;
    status_code_and_message(rig).await;
    unimplemented_method_and_service(rig).await;
    cancel_after_begin(rig).await;
    cancel_after_first_response(rig).await;
    timeout_on_sleeping_server(rig).await;
}

async fn empty_and_large_unary(rig: &Rig) {
    let empty = client(rig).unary(Ask::default()).await.unwrap();
    assert_eq!(empty.into_inner(), Answer::default());

    let large = client(rig).unary(ask(271_828, &[314_159])).await.unwrap();
    assert_eq!(large.get_ref().total, 271_828);
    assert!(large.get_ref().payload == answer(314_159).payload);
}

async fn client_streaming(rig: &Rig) {
    let asks = stream::iter(UP.map(|len| ask(len, &[])));
    let reply = client(rig).upload(asks).await.unwrap();
    assert_eq!(reply.into_inner().total, 74_922);
}

async fn server_streaming(rig: &Rig) {
    // A stream of one message or none takes another way through the bridge.
    for sizes in [&DOWN[..], &DOWN[..1], &[]] {
        let answers = client(rig).download(ask(0, sizes)).await.unwrap();
        let answers: Vec<_> = answers.into_inner().try_collect().await.unwrap();
        assert!(answers.into_iter().eq(sizes.iter().copied().map(answer)));
    }
}

/// Every request is sent after the response's headers have arrived.
async fn ping_pong(rig: &Rig) {
    let (asks, receiver) = mpsc::unbounded::<Ask>();
    let mut answers = client(rig).duplex(receiver).await.unwrap().into_inner();
    for (up, down) in UP.into_iter().zip(DOWN) {
        asks.unbounded_send(ask(up, &[down])).unwrap();
        assert!(answers.message().await.unwrap() == Some(answer(down)));
    }
    drop(asks);
    assert_eq!(answers.message().await.unwrap(), None);
}

async fn empty_stream(rig: &Rig) {
    let answers = client(rig).duplex(stream::empty::<Ask>()).await.unwrap();
    assert_eq!(answers.into_inner().message().await.unwrap(), None);
}

async fn custom_metadata(rig: &Rig) {
    let (text, bytes) = ("test_initial_metadata_value", b"\xab\xab\xab\0");
    let large = ask(271_828, &[314_159]);
    for message in [ask(1, &[1]), large.clone()] {
        let request = echo_request(message, text, bytes);
        let reply = client(rig).unary(request).await.unwrap();
        assert_eq!(reply.metadata().get(INITIAL).unwrap(), text);
        assert_eq!(binary(unary_trailers(&reply), TRAILING), bytes);
    }

    let request = echo_request(stream::iter([large]), text, bytes);
    let reply = client(rig).duplex(request).await.unwrap();
    assert_eq!(reply.metadata().get(INITIAL).unwrap(), text);
    let trailers = reply.into_inner().trailers().await.unwrap().unwrap();
    assert_eq!(binary(&trailers, TRAILING), bytes);
}

async fn status_code_and_message(rig: &Rig) {
    let special = "\t\ntest with whitespace\r\nand Unicode BMP ☺ and non-BMP 😈\t\n";
    for message in ["test status message", special, "100%41"] {
        let failing = |sizes| Ask {
            code: Code::Unknown as i32,
            message: message.into(),
            ..ask(0, sizes)
        };
        let at_once = client(rig).unary(failing(&[])).await.unwrap_err();
        let reply = client(rig).duplex(stream::iter([failing(&[3])])).await;
        let mut answers = reply.unwrap().into_inner();
        assert_eq!(answers.message().await.unwrap(), Some(answer(3)));
        for status in [at_once, answers.message().await.unwrap_err()] {
            assert_eq!(
                (status.code(), status.message(), status.details()),
                (Code::Unknown, message, DETAILS)
            );
        }
    }
}

async fn unimplemented_method_and_service(rig: &Rig) {
    for path in ["/interop.v1.Interop/Missing", "/interop.v1.Missing/Unary"] {
        assert_eq!(call_path(rig, path).await, Err(Code::Unimplemented));
    }
}

async fn cancel_after_begin(rig: &Rig) {
    let whole = rig.handlers.whole_uploads();
    let mut client = client(rig);
    tokio::select! {
        reply = client.upload(stream::pending::<Ask>()) => panic!("it ended with {reply:?}"),
        () = eventually("the upload began", || rig.handlers.readers() == 1) => {}
    }
    eventually("the handler stopped", || rig.handlers.readers() == 0).await;
    assert_eq!(rig.handlers.whole_uploads(), whole);
}

async fn cancel_after_first_response(rig: &Rig) {
    let (asks, receiver) = mpsc::unbounded::<Ask>();
    asks.unbounded_send(ask(UP[0], &DOWN[..1])).unwrap();
    let mut answers = client(rig).duplex(receiver).await.unwrap().into_inner();
    assert!(answers.message().await.unwrap() == Some(answer(DOWN[0])));
    assert_eq!(rig.handlers.readers(), 1);
    drop(answers);
    let stopped = || rig.handlers.readers() == 0 && asks.is_closed();
    eventually("both streams stopped", stopped).await;
}

async fn timeout_on_sleeping_server(rig: &Rig) {
    let sleepy = Ask {
        sleep_for_ever: true,
        ..ask(UP[0], &[])
    };
    // The first passes before the headers, most likely, and the second after them.
    for millis in [1, 200] {
        let mut request = Request::new(stream::iter([sleepy.clone()]));
        request.set_timeout(Duration::from_millis(millis));
        let call = async { client(rig).duplex(request).await?.get_mut().message().await };
        assert_eq!(call.await.unwrap_err().code(), Code::DeadlineExceeded);
    }
    eventually("the handler stopped", || rig.handlers.readers() == 0).await;
}
