//! The cases that run on one connection. Each returns what it did, for the report.

use std::{fmt::Display, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use rdma_rpc::{Attached, Attachment, Channel, Request, Status, memory::BufferPool};

use super::pb::{Piece, SplitRequest, check_client::CheckClient};
use crate::echo::{EchoClient, EchoMessage};

/// For one call, or one stream.
pub(super) const STEP_LIMIT: Duration = Duration::from_secs(20);

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Message sizes that put a packet or a record on either side of each limit.
fn boundary_sizes() -> Vec<usize> {
    // Every card's inline limit is below this.
    let small = 0..=300;
    // Each MTU; one and two slots; half the window, above which a message is offered, and all.
    let limits = [
        512,
        KIB,
        2 * KIB,
        4 * KIB,
        8 * KIB,
        16 * KIB,
        64 * KIB,
        128 * KIB,
    ];
    // Headers, and a message's charge against the window, take up to this much.
    let around = |limit: usize| limit - 72..=limit + 1;
    let large = [MIB - 1, MIB, MIB + 1, 4 * MIB];
    small
        .chain(limits.into_iter().flat_map(around))
        .chain(large)
        .collect()
}

fn random(len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes.into()
}

fn message(len: usize) -> EchoMessage {
    EchoMessage {
        payload: random(len),
    }
}

/// Gives `work` a time limit, and puts `what` in front of its error.
async fn step<T>(what: impl Display, work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Err(anyhow!("it did not end within {STEP_LIMIT:?}"));
    let outcome = tokio::time::timeout(STEP_LIMIT, work).await;
    outcome
        .unwrap_or_else(late)
        .with_context(|| what.to_string())
}

fn compare(sent: &[u8], returned: &[u8]) -> Result<()> {
    let (went, came) = (sent.len(), returned.len());
    ensure!(went == came, "{came} B came back for {went} B");
    if sent == returned {
        return Ok(());
    }
    let offset = sent
        .iter()
        .zip(returned)
        .take_while(|(a, b)| a == b)
        .count();
    Err(anyhow!(
        "the reply differs from the request at byte {offset}"
    ))
}

/// One unary call, with no time limit.
pub(super) async fn echo(channel: &Channel, len: usize) -> Result<()> {
    let sent = message(len);
    let reply = EchoClient::new(channel.clone()).echo(sent.clone()).await?;
    compare(&sent.payload, &reply.into_inner().payload)
}

pub(super) async fn unary(channel: &Channel) -> Result<String> {
    let sizes = boundary_sizes();
    for &len in &sizes {
        step(format!("a message of {len} B"), echo(channel, len)).await?;
    }
    // More at once than there are credits, in packets that several calls share.
    let together = try_join_all((0..512).map(|index| echo(channel, index * 5)));
    step("512 calls at once", together).await?;
    Ok(format!(
        "{} sizes up to 4 MiB, and 512 calls at once",
        sizes.len()
    ))
}

/// Every eighth size near a boundary: together, many times a stream's window.
fn stream_payloads() -> Vec<Bytes> {
    boundary_sizes()
        .into_iter()
        .step_by(8)
        .map(random)
        .collect()
}

pub(super) async fn client_stream(channel: &Channel) -> Result<String> {
    let payloads = stream_payloads();
    let (count, crc32) = (payloads.len() as u64, crc32fast::hash(&payloads.concat()));
    let pieces = stream::iter(payloads).map(|payload| Piece { payload });
    let call = async {
        let summary = CheckClient::new(channel.clone())
            .digest(pieces)
            .await?
            .into_inner();
        ensure!(
            summary.pieces == count,
            "{} of {count} arrived",
            summary.pieces
        );
        ensure!(summary.crc32 == crc32, "the server's checksum differs");
        Ok(format!("{count} messages"))
    };
    step("the stream", call).await
}

pub(super) async fn server_stream(channel: &Channel) -> Result<String> {
    let (payload, mut count) = (random(MIB), 0);
    for piece_size in [500, 8 * KIB, 100 * KIB] {
        let request = SplitRequest {
            payload: payload.clone(),
            piece_size: piece_size as u32,
        };
        let call = async {
            let replies = CheckClient::new(channel.clone()).split(request).await?;
            let pieces: Vec<_> = replies
                .into_inner()
                .map_ok(|it| it.payload)
                .take(payload.len() / piece_size + 2)
                .try_collect()
                .await?;
            compare(&payload, &pieces.concat())?;
            Ok(pieces.len())
        };
        count += step(format!("pieces of {piece_size} B"), call).await?;
    }
    Ok(format!("{count} messages"))
}

pub(super) async fn both_streams(channel: &Channel) -> Result<String> {
    let payloads = stream_payloads();
    let requests = stream::iter(payloads.clone()).map(|payload| EchoMessage { payload });
    let call = async {
        let client = EchoClient::new(channel.clone());
        let mut replies = client.echo_stream(requests).await?.into_inner();
        for sent in &payloads {
            let reply = replies
                .message()
                .await?
                .context("the replies ended early")?;
            compare(sent, &reply.payload)?;
        }
        ensure!(
            replies.message().await?.is_none(),
            "there was a reply too many"
        );
        Ok(format!("{} messages each way", payloads.len()))
    };
    step("the stream", call).await
}

/// Random bytes that can be sent without a copy.
fn registered(len: usize) -> Result<Bytes> {
    let mut buffer = BufferPool::global().get(len)?;
    fastrand::fill(&mut buffer);
    Ok(buffer.freeze())
}

async fn compare_attachment(sent: &[u8], returned: Option<Attachment>) -> Result<()> {
    let returned = returned.context("the reply has no attachment")?;
    let (went, came) = (sent.len(), returned.len());
    // Ahead of receiving it, which allocates that much.
    ensure!(went == came, "{came} B came back for {went} B");
    compare(sent, &returned.receive().await?)
}

/// One attachment that is long enough for every rail to get some.
pub(super) async fn long_attachment(channel: &Channel) -> Result<()> {
    let (client, segments) = (EchoClient::new(channel.clone()), vec![registered(MIB)?; 4]);
    let call = async {
        let request = Request::new(message(8)).with_attachment(segments.clone());
        compare_attachment(
            &segments.concat(),
            client.echo(request).await?.take_attachment(),
        )
        .await
    };
    step("an attachment of 4 MiB", call).await
}

pub(super) async fn attachments(channel: &Channel) -> Result<String> {
    let client = EchoClient::new(channel.clone());
    let request = |segments: &[Bytes]| Request::new(message(8)).with_attachment(segments.to_vec());
    // Up to 16 KiB travels with its message, and a piece is at most 1 MiB.
    let sizes = [1, 16 * KIB, 16 * KIB + 1, MIB - 1, MIB, MIB + 1, 3 * MIB];
    let mut cases = Vec::new();
    for len in sizes {
        cases.push((format!("an attachment of {len} B"), vec![registered(len)?]));
    }
    let pages = registered(MIB)?;
    let scattered = (0..100).map(|index| pages.slice(index * 8 * KIB..).slice(..4 * KIB + index));
    cases.push(("an attachment of 100 segments".into(), scattered.collect()));
    cases.push((
        "an attachment from the heap".into(),
        vec![random(300 * KIB)],
    ));

    for (what, segments) in &cases {
        let call = async {
            let mut reply = client.echo(request(segments)).await?;
            compare_attachment(&segments.concat(), reply.take_attachment()).await
        };
        step(what, call).await?;
    }
    let refuse = async {
        drop(client.echo(request(std::slice::from_ref(&pages))).await?);
        Ok(())
    };
    step("a reply's attachment that is refused", refuse).await?;
    let in_stream = async {
        let blocks =
            Vec::from_iter((0..8).map(|index| pages.slice(index * 128 * KIB..).slice(..100 * KIB)));
        let items = stream::iter(blocks.clone()).map(|block| Attached::new(message(8), block));
        let mut replies = client.echo_stream(items).await?.into_inner();
        for block in blocks {
            let reply = replies.message_with_attachment().await?;
            compare_attachment(&block, reply.and_then(|it| it.attachment)).await?;
        }
        ensure!(
            replies.message().await?.is_none(),
            "there was a reply too many"
        );
        Ok(())
    };
    step("attachments in a stream", in_stream).await?;
    step("letting go of the attachments", until_idle(channel)).await?;
    Ok("up to 3 MiB, scattered, refused and in a stream".into())
}

/// Only the server's answer frees a call's id, so this shows that it has heard of every cancel.
async fn until_idle(channel: &Channel) -> Result<()> {
    let is_busy = |it: &rdma_rpc::ConnectionStats| it.active_calls + it.active_attachments > 0;
    while channel.stats().connections.iter().any(is_busy) {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}

pub(super) async fn cancels(channel: &Channel) -> Result<String> {
    const STREAMS: usize = 200;
    const TRANSFERS: u32 = 20;
    let client = EchoClient::new(channel.clone());
    let endless = || stream::iter([message(8)]).chain(stream::pending());
    let drop_a_stream = async || {
        let mut replies = client.echo_stream(endless()).await?.into_inner();
        replies.message().await?.context("the stream ended early")
    };
    step(
        "dropping open streams",
        try_join_all((0..STREAMS).map(|_| drop_a_stream())),
    )
    .await?;

    let outlast_a_deadline = async {
        let request = Request::new(endless()).with_timeout(Duration::from_millis(100));
        let replies = async {
            client
                .echo_stream(request)
                .await?
                .into_inner()
                .try_for_each(async |_| Ok(()))
                .await
        };
        let code = replies.await.as_ref().err().map(Status::code);
        ensure!(
            code == Some(rdma_rpc::Code::DeadlineExceeded),
            "it ended with {code:?}"
        );
        Ok(())
    };
    step("a stream that outlasts its deadline", outlast_a_deadline).await?;

    // Each is dropped a little later in its course than the last.
    let block = registered(MIB)?;
    for round in 0..TRANSFERS {
        let call = client.echo(Request::new(message(100 * KIB)).with_attachment(block.clone()));
        let outcome = tokio::time::timeout(Duration::from_micros(50) * round * round, call).await;
        if let Ok(Err(status)) = outcome {
            return Err(status).context("a transfer failed before it was cancelled");
        }
    }
    step(
        "waiting for the server to end the cancelled calls",
        until_idle(channel),
    )
    .await?;
    step("a call after the cancels", echo(channel, 64)).await?;
    Ok(format!(
        "{STREAMS} streams, a deadline and {TRANSFERS} transfers"
    ))
}
