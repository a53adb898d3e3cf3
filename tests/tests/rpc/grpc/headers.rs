//! Whatever a handler returns fits the client's limit on headers, or fails only its own call.

use bytes::Bytes;
use http::HeaderMap;
use rdma_rpc::{Code, Request, Response, Server, Status, raw};
use rdma_rpc_tests::order;

use super::{client::Client, start};

const LIMIT: usize = 16 << 10;

/// What a client with tonic's limit gets. Another call on its connection must go on.
async fn trailers_of(
    outcome: impl Fn() -> Result<Response<Bytes>, Status> + Clone + Send + Sync + 'static,
    code: Code,
    part: &str,
) -> HeaderMap {
    let service = tower::service_fn(move |_: Request<Bytes>| std::future::ready(outcome()));
    let rig = start(Server::builder().add_named_service("a", raw::Unary::new(service)))
        .await
        .0;
    let client =
        Client::connect_with(&rig.address, |it| _ = it.max_header_list_size(LIMIT as u32)).await;
    let mut beside = client.open("Chat", &[]).await;
    let trailers = client
        .call("/a/B", &[], &order(0, 0))
        .await
        .ends_with(code, part)
        .await;
    beside.send(&order(1, 10));
    assert_eq!(beside.next().await, Some(order(1, 10)));
    trailers
}

#[tokio::test]
async fn a_long_text_is_whole_if_it_fits_and_is_otherwise_cut_between_characters() {
    let text = "no such row ".repeat(1250) + "!";
    let whole = text.clone();
    let trailers = trailers_of(move || Err(Status::not_found(&text)), Code::NotFound, "").await;
    assert!(trailers["grpc-message"] == whole);
    for start in 0..9 {
        let text = "a".repeat(start) + &"☺".repeat(70_000);
        let trailers = trailers_of(
            move || Err(Status::not_found(&text)),
            Code::NotFound,
            "%BA [cut short]",
        )
        .await;
        assert!(trailers["grpc-message"].len() > LIMIT - 400);
    }
}

#[tokio::test]
async fn a_failure_keeps_its_code_and_says_what_did_not_fit() {
    for (details, metadata, lost) in [
        (5_000, 5_000, ""),
        (200_000, 10, "its details did not fit"),
        (10, 200_000, "its metadata did not fit"),
        (20_000, 20_000, "its details and metadata did not fit"),
    ] {
        let fail = move || {
            let mut status =
                Status::with_details(Code::Aborted, "why ".repeat(9000), vec![1; details].into());
            status
                .metadata_mut()
                .insert("x", "a".repeat(metadata).into());
            Err(status)
        };
        let trailers = trailers_of(fail, Code::Aborted, lost).await;
        assert!(trailers["grpc-message"].as_bytes().starts_with(b"why why"));
        assert_eq!(
            trailers.contains_key("grpc-status-details-bin"),
            details < LIMIT
        );
        assert_eq!(trailers.contains_key("x"), metadata < LIMIT);
    }
}

fn reply_with(key: &str, value: &str, in_headers: bool) -> Result<Response<Bytes>, Status> {
    let mut response = Response::new(Bytes::new());
    let map = if in_headers {
        response.metadata_mut()
    } else {
        response.trailers_mut()
    };
    map.insert(key, value.to_owned().into());
    Ok(response)
}

#[tokio::test]
async fn a_reply_whose_metadata_does_not_fit_fails_and_names_the_limit() {
    for in_headers in [true, false] {
        let reply = |len| move || reply_with("x", &"a".repeat(len), in_headers);
        trailers_of(reply(15_000), Code::Ok, "").await;
        trailers_of(
            reply(200_000),
            Code::ResourceExhausted,
            "the client takes 16384 B",
        )
        .await;
    }
}

#[tokio::test]
async fn metadata_that_http2_forbids_does_not_break_the_call() {
    for in_headers in [true, false] {
        for key in [
            "connection",
            "upgrade",
            "keep-alive",
            "transfer-encoding",
            "te",
        ] {
            trailers_of(move || reply_with(key, "a", in_headers), Code::Ok, "").await;
        }
    }
    let trailers = trailers_of(|| reply_with("x", " a b ", false), Code::Ok, "").await;
    assert_eq!(trailers["x"], "a b");
}
