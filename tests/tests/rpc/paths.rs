//! A path that connects and then fails calls does not take them from the fallback.

use std::time::Duration;

use rdma_rpc::{
    Channel, ErrorKind,
    channel::{ChannelBuilder, ChannelState},
};
use rdma_rpc_tests::{Client, echoed};
use rdma_transport::testing::{Incident, Side, Sim};
use tokio::time::sleep;

use crate::resumption::serve_on_two;

const MINUTE: Duration = Duration::from_secs(60);

fn is_on(channel: &Channel, sim: &Sim) -> bool {
    matches!(channel.state(), ChannelState::Ready(peer) if *peer.address() == sim.address())
}

fn with_and_without_resumption() -> [fn(ChannelBuilder) -> ChannelBuilder; 2] {
    [|builder| builder, |builder| builder.resume(MINUTE)]
}

#[tokio::test(start_paused = true)]
async fn a_path_that_loses_large_packets_gets_no_call_and_ever_fewer_attempts() {
    for side in [Side::Active, Side::Passive] {
        for setting in with_and_without_resumption() {
            let ([main, spare], rig) = serve_on_two().await;
            main.faults(|faults| faults.mtu = Some((side, 1024)));
            let channel = setting(rig.builder().fallback(spare.address())).lazy();
            let client = Client::new(channel.clone());
            for id in 1..=600 {
                echoed(&client, id, 6000).await;
                assert!(is_on(&channel, &spare));
                sleep(Duration::from_secs(1)).await;
            }
            assert!(
                (5..20).contains(&main.attempts()),
                "{} attempts",
                main.attempts()
            );
            main.faults(|faults| faults.mtu = None);
            sleep(2 * MINUTE).await;
            assert!(is_on(&channel, &main));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_error_names_the_likely_cause() {
    let ([main, _], rig) = serve_on_two().await;
    main.faults(|faults| faults.mtu = Some((Side::Active, 1024)));
    let error = rig
        .builder()
        .fallback("mem://nobody")
        .connect()
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LargePacketsLost);
    assert!(error.to_string().contains("MTUs"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_path_that_keeps_breaking_is_left_alone_unless_the_fallback_fails_too() {
    for setting in with_and_without_resumption() {
        let ([main, spare], rig) = serve_on_two().await;
        let channel = setting(rig.builder().fallback(spare.address())).lazy();
        let (client, mut breaks) = (Client::new(channel.clone()), 0);
        for id in 1..=100 {
            echoed(&client, id, 10).await;
            breaks += usize::from(is_on(&channel, &main));
            main.inflict(Side::Active, Incident::FailedCompletion);
            sleep(Duration::from_secs(1)).await;
        }
        assert!((5..10).contains(&breaks), "{breaks} connections");
        assert!(is_on(&channel, &spare));
        spare.unplug();
        sleep(Duration::from_secs(1)).await;
        assert!(is_on(&channel, &main));
    }
}
