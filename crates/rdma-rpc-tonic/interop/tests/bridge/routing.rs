//! tonic's stubs on a channel that balances.

use rdma_rpc::{
    Address, Channel,
    channel::{Endpoints, Ring, Route},
};
use rdma_rpc_tonic::server_of;
use rdma_transport::testing::{Fabric, Sim};

use crate::{
    pb::Ask,
    rig::{Rig, TonicClient, tonic_server},
};

#[tokio::test]
async fn a_route_among_the_extensions_is_followed_and_each_outcome_names_its_server() {
    let sims = [Sim::new(), Sim::new(), Sim::new()];
    let mut rigs = Vec::new();
    for sim in &sims {
        rigs.push(Rig::start(&Fabric::Sim(sim.clone()), tonic_server).await);
    }
    let list = sims.each_ref().map(Sim::address);
    let channel = Channel::balance(Endpoints::new(&list).unwrap()).lazy();
    let (client, ring) = (
        TonicClient::new(rdma_rpc_tonic::Channel::new(channel)),
        Ring::new(&list).unwrap(),
    );
    let call = async |key: u8, code| {
        let mut request = tonic::Request::new(Ask {
            code,
            ..Ask::default()
        });
        request
            .extensions_mut()
            .insert(Route::key([key]).fail_fast());
        client.clone().unary(request).await
    };
    for key in 0..20 {
        let owner = ring.replicas([key]).next();
        assert_eq!(
            call(key, 0).await.unwrap().extensions().get::<Address>(),
            owner
        );
        assert_eq!(server_of(&call(key, 5).await.unwrap_err()).as_ref(), owner);
    }
    drop(rigs);
    tokio::task::yield_now().await;
    assert_eq!(
        server_of(&call(0, 0).await.unwrap_err()).as_ref(),
        ring.replicas([0]).next()
    );
}
