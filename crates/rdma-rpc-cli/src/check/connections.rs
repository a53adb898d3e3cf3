//! The cases that make connections of their own.

use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use rdma_rpc::{Channel, Code, Status, channel::ChannelBuilder, memory};
use tokio::{sync::oneshot, time::timeout};

use super::calls::{STEP_LIMIT, echo};

/// With its headers, each is just within one of the MTUs that RDMA has. The last takes two packets.
const PACKET_SIZES: [usize; 6] = [200, 450, 950, 2000, 4000, 8000];
/// Above RoCE's default time for all the retries of one packet on recent kernels.
const PACKET_LIMIT: Duration = Duration::from_secs(5);

/// Whether a call of `len` bytes came back. Any other fault is an error.
async fn gets_through(channel: &Channel, len: usize) -> Result<bool> {
    let is_loss = |error: &Error| error.downcast_ref().map(Status::code) == Some(Code::Unavailable);
    match timeout(PACKET_LIMIT, echo(channel, len)).await {
        Ok(Err(error)) if !is_loss(&error) => Err(error.context(format!("a message of {len} B"))),
        outcome => Ok(matches!(outcome, Ok(Ok(())))),
    }
}

/// `mtus` says what is known of the two ends' MTUs.
pub(super) async fn packet_sizes(builder: &ChannelBuilder, mtus: &str) -> Result<String> {
    let (channel, mut passed) = (builder.clone().connect().await?, 0);
    for len in PACKET_SIZES {
        if gets_through(&channel, len).await? {
            passed = len;
            continue;
        }
        // A server that has gone would look the same, so both halves must repeat.
        let lost = format!("a message of {len} B was lost");
        let again = builder.clone().connect().await.context(lost.clone())?;
        ensure!(
            gets_through(&again, passed).await?,
            "{lost}, and then one of {passed} B"
        );
        ensure!(
            !gets_through(&again, len).await?,
            "{lost}, though the next got through"
        );
        return Err(anyhow!(
            "messages of {passed} B pass and those of {len} B time out, so the MTU is not the same \
             along the whole path{mtus}. Give both hosts' interfaces one MTU, and every switch \
             between them no less"
        ));
    }
    Ok(format!("up to {passed} B"))
}

pub(super) async fn many(builder: &ChannelBuilder) -> Result<String> {
    // As many as the usual limit of 8 MiB holds on any card, at the server too.
    let count = memory::usage()
        .limit
        .map_or(32, |limit| (limit >> 18).clamp(2, 32));
    let connect = async |number| {
        let channel = builder.clone().connect().await;
        channel.with_context(|| format!("connection {number} of {count}"))
    };
    let channels: Vec<_> = stream::iter(1..=count)
        .map(connect)
        .buffered(8)
        .try_collect()
        .await?;
    let calls = async |channel| {
        for len in [64, 4000, 20_000].repeat(5) {
            echo(channel, len).await?;
        }
        never_broke(channel)
    };
    let all = timeout(STEP_LIMIT, try_join_all(channels.iter().map(calls))).await;
    all.ok()
        .with_context(|| format!("the calls did not end within {STEP_LIMIT:?}"))??;
    Ok(format!("{count} at once"))
}

/// A channel heals by itself, which would hide a connection that broke between two calls.
pub(super) fn never_broke(channel: &Channel) -> Result<()> {
    let again = recoveries(channel);
    ensure!(
        again == 0,
        "the connection broke, and was made again {again} times"
    );
    Ok(())
}

fn recoveries(channel: &Channel) -> u64 {
    let stats = channel.stats();
    stats.connections_made - 1 + stats.transport.resumptions
}

/// Falls silent for `silence`, so that the server gives the connection up, and then expects the
/// channel to come back by itself. It starts at once, on a runtime of its own that can be stopped.
///
/// The result is whether the server did give it up.
pub(super) fn start_silence(
    builder: ChannelBuilder,
    silence: Duration,
) -> impl Future<Output = Result<bool>> {
    let case = move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let channel = runtime.block_on(builder.silent_in_standstill().connect())?;
        std::thread::sleep(silence);
        let recover = async {
            echo(&channel, 64).await?;
            Ok(recoveries(&channel) > 0)
        };
        let outcome = runtime.block_on(async { timeout(STEP_LIMIT, recover).await });
        outcome
            .ok()
            .with_context(|| format!("no call got through within {STEP_LIMIT:?}"))?
    };
    let (sender, outcome) = oneshot::channel();
    let thread = std::thread::Builder::new().spawn(move || sender.send(case()));
    async move {
        thread.context("cannot start a thread")?;
        outcome.await?
    }
}
