//! Messages that move like attachments, with no change to the user's code.

use std::{pin::pin, time::Duration};

use bytes::{Buf, BufMut};
use futures::{TryStreamExt, future::poll_immediate, stream};
use rdma_rpc::{
    Body, Code, Request, Server,
    codegen::prost::{DecodeError, Message, encoding},
    raw,
};
use rdma_rpc_tests::{Client, Rig, assert_fails, echoed, order, pb::Order, settle};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, Incident, Side, Sim},
};

const MIB: usize = 1 << 20;

on_every_fabric!(
    conformance_of_large_messages_in_calls_and_streams,
    a_cancel_at_any_step_never_mixes_two_messages,
);

async fn conformance_of_large_messages_in_calls_and_streams(fabric: Fabric) {
    // Under the larger window they do not wait for their readers.
    for window in [128 << 10, 4 * MIB] {
        let address = crate::another_address(&fabric);
        let rig = Rig::start_with(&address, Server::builder().window(window)).await;
        let channel = rig.builder().window(window).connect().await.unwrap();
        let client = Client::new(channel.clone());
        echoed(&client, 1, MIB + 1).await;
        let sent = (1..=6).map(|id| order(id, [70_000, 10, 200_000][id as usize % 3]));
        let replies = client.chat(stream::iter(sent.clone())).await.unwrap();
        let replies: Vec<_> = replies.into_inner().try_collect().await.unwrap();
        assert!(replies.into_iter().eq(sent));
        rig.assert_idle(&channel).await;
        for stats in [channel.stats(), rig.handle.stats()] {
            let copied = stats.transport.copied_bytes;
            assert!(matches!(fabric, Fabric::Tcp) || copied < 4096, "{stats:?}");
        }
    }
}

async fn a_cancel_at_any_step_never_mixes_two_messages(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    for steps in 0..24 {
        {
            let mut doomed = pin!(client.run(order(steps, 100_000)));
            for _ in 0..steps {
                if poll_immediate(&mut doomed).await.is_some() {
                    break;
                }
                tokio::task::yield_now().await;
            }
        }
        echoed(&client, 100 + steps, 100_000).await;
    }
    rig.assert_idle(&channel).await;
    assert_eq!(channel.stats().connections_made, 1);
}

#[tokio::test(start_paused = true)]
async fn small_calls_pass_one_that_is_stuck_and_a_lost_one_is_sent_again() {
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    let (client, channel) = rig.connect().await;
    echoed(&client, 1, MIB).await;
    sim.faults(|faults| faults.hold_pieces = true);
    let wanted = |id| Order {
        reply_size: MIB as u32,
        ..order(id, 0)
    };
    let hasty = Request::new(wanted(2)).with_timeout(Duration::from_secs(1));
    assert_fails(client.run(hasty).await, Code::DeadlineExceeded, "");
    let (once, again, ()) =
        tokio::join!(client.run(wanted(3)), client.run_again(wanted(4)), async {
            settle().await;
            echoed(&client, 5, 10).await;
            sim.inflict(Side::Active, Incident::FailedCompletion);
            settle().await;
            sim.faults(|faults| faults.hold_pieces = false);
        });
    assert!(assert_fails(once, Code::Unavailable, "was lost").may_have_run());
    assert!(again.unwrap().into_inner().data == order(4, MIB).data);
    assert_eq!(rig.record.runs(4), 2);
    rig.assert_idle(&channel).await;
}

#[tokio::test(start_paused = true)]
async fn an_encoder_that_falls_short_sends_nothing_of_a_reused_buffer() {
    #[derive(Debug)]
    struct Short;
    impl Message for Short {
        fn encode_raw(&self, target: &mut impl BufMut) {
            target.put_u8(0);
        }
        fn merge_field(
            &mut self,
            _: u32,
            _: encoding::WireType,
            _: &mut impl Buf,
            _: encoding::DecodeContext,
        ) -> Result<(), DecodeError> {
            Ok(())
        }
        fn encoded_len(&self) -> usize {
            MIB
        }
        fn clear(&mut self) {}
    }
    let rig = Rig::start(&Sim::new().address()).await;
    let (client, channel) = rig.connect().await;
    echoed(&client, 1, MIB - 10).await;
    let before = channel.stats().transport.direct_bytes;
    let request = Request::new(Body::from_message(Short)).with_method("/probe.v1.Probe/Run");
    let outcome = raw::Client::new(channel.clone()).call(request).await;
    assert!(!assert_fails(outcome, Code::Internal, "encoded_len").may_have_run());
    assert_eq!(channel.stats().transport.direct_bytes, before);
}
