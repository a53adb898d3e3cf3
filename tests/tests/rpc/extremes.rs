//! Every setter and argument takes its type's extreme values with a result or a named error.

use std::time::{Duration, Instant};

use rdma_rpc::{
    ErrorKind, Request, Server,
    channel::ChannelBuilder,
    memory::{Buffer, BufferPool},
};
use rdma_rpc_tests::{Client, Rig, order, pb::probe_client::ProbeClient};
use rdma_transport::testing::Sim;

/// Each setting's name as its error gives it, and how to set it to the least or to the most.
macro_rules! settings {
    ($builder:ty: $($name:literal $setter:ident($($type:ty),*),)*) => {
        vec![$(($name, (|builder, most| {
            builder.$setter($(if most { <$type>::MAX } else { <$type>::default() }),*)
        }) as fn($builder, bool) -> $builder),)*]
    };
}

macro_rules! with_common_settings {
    ($builder:ty: $($own:tt)*) => {
        settings! { $builder:
            "max_message" max_message(usize),
            "max_metadata" max_metadata(usize),
            "max_attachment" max_attachment(usize),
            "window" window(usize),
            "slots" slots(usize),
            "slot_size" slot_size(usize),
            "handshake_timeout" handshake_timeout(Duration),
            "keepalive" keepalive(Duration, Duration),
            "traffic_class" traffic_class(u8),
            "ack_timeout" ack_timeout(Duration),
            "partition_key" partition_key(u16),
            $($own)*
        }
    };
}

#[tokio::test(start_paused = true)]
async fn a_channels_settings_eager_and_lazy() {
    let rig = Rig::start(&Sim::new().address()).await;
    let settings = with_common_settings! { ChannelBuilder:
        "connect_timeout" connect_timeout(Duration),
        "source_scope" source_scope(u32),
        "backoff" backoff(Duration, Duration),
        "refresh_interval" refresh_interval(Duration),
        "connections" connections(usize),
        "max_waiting_calls" max_waiting_calls(usize),
        "max_retries" max_retries(u32),
    };
    for (name, set) in settings {
        for builder in [
            set(rig.builder(), false),
            set(rig.builder().balance(), true),
        ] {
            let lazy = Client::new(builder.clone().lazy()).run(order(0, 0)).await;
            if let Err(status) = lazy {
                assert!(status.message().contains(name), "{name}: {status}");
            }
            match builder.connect().await {
                Ok(channel) => drop(Client::new(channel).run(order(0, 0)).await.unwrap()),
                Err(error) => assert!(error.to_string().contains(name), "{name}: {error}"),
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_servers_settings_through_to_its_shutdown() {
    let settings = with_common_settings! { Server:
        "max_calls" max_calls(usize),
        "max_total_calls" max_total_calls(usize),
        "memory_budget" memory_budget(usize),
        "max_connections" max_connections(usize),
        "shutdown_grace" shutdown_grace(Duration),
    };
    for (name, set) in settings {
        for most in [false, true] {
            if let Err(error) = set(Server::builder(), most)
                .bind(Sim::new().address())
                .await
            {
                assert!(error.to_string().contains(name), "{name}: {error}");
                continue;
            }
            let rig = Rig::start_with(&Sim::new().address(), set(Server::builder(), most)).await;
            let (client, _) = rig.connect().await;
            for len in [0, 1 << 20] {
                if let Err(status) = client.run(order(0, len)).await {
                    assert!(status.message().contains(name), "{name}: {status}");
                }
            }
            rig.shut_down().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_latest_deadline_is_none() {
    let mut latest = Instant::now();
    let mut step = Duration::MAX;
    while !step.is_zero() {
        match latest.checked_add(step) {
            Some(later) => latest = later,
            None => step /= 2,
        }
    }
    let rig = Rig::start(&Sim::new().address()).await;
    let layered = ProbeClient::new(tower::limit::ConcurrencyLimit::new(rig.builder().lazy(), 1));
    let [mut first, mut second] = [(); 2].map(|()| Request::new(order(0, 0)));
    first.set_deadline(latest);
    second.set_deadline(latest);
    assert_eq!(first.deadline(), None);
    layered.run(first).await.unwrap();
    rig.connect().await.0.run(second).await.unwrap();
}

#[test]
fn sizes_of_memory() {
    for pool in [BufferPool::new(0), BufferPool::new(usize::MAX)] {
        assert!(pool.get(0).unwrap().is_empty());
        for len in [usize::MAX, isize::MAX as usize, 1 << 60] {
            assert_eq!(pool.get(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
        }
    }
    let mut buffer = Buffer::register([0; 8]);
    buffer.truncate(usize::MAX);
    assert_eq!((buffer.split_to(usize::MAX).len(), buffer.len()), (8, 0));
}
