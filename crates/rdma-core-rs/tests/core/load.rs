//! Many connections at once.

use std::time::Duration;

use rdma_core_rs::*;

use crate::support::*;

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_hundred_connections_work_and_leave_nothing() {
    run(async {
        let domain = ProtectionDomain::new(&device()).unwrap();
        let mut links = Vec::new();
        for _ in 0..100 {
            links.push(pair(&domain, &QueueConfig::new()).await);
        }
        let count = async || {
            command("rdma resource show qp")
                .await
                .matches("type RC")
                .count()
        };
        assert!(count().await >= 200);
        for (mut client, mut server) in links {
            ping(&mut client, &mut server).await;
        }
        while count().await > 0 {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    });
}
