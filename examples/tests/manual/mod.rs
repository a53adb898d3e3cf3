//! Compiles the code in the README and the guide, which the build script gathers. None of it runs.

#![allow(unused, unnameable_test_items, unreachable_pub, clippy::all)]

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use rdma_rpc::{
    Attachment, Channel, Delivery, Rails, Request, Response, Server, Status,
    channel::{Endpoints, Hedge, Route},
    memory::{Arena, BufferPool, DeviceArena},
    server::Cores,
    trace::TraceLayer,
};
use rdma_rpc_examples::{
    Hello, Hello as Mock, Outcome,
    pb::{
        HelloReply, HelloRequest,
        greeter_client::GreeterClient,
        greeter_server::{DynGreeter, Greeter, GreeterServer},
    },
};
use tower::{Layer, ServiceBuilder, limit::ConcurrencyLimitLayer, timeout::TimeoutLayer};

use self::{
    blocks::{WriteRequest, blocks_client::BlocksClient},
    numbers::{Number, numbers_client::NumbersClient},
};

mod blocks {
    rdma_rpc::include_proto!("blocks.v1");
}

mod numbers {
    rdma_rpc::include_proto!("numbers.v1");
}

fn any<T>() -> T {
    unreachable!("the fragments are only compiled")
}

include!(concat!(env!("OUT_DIR"), "/manual.rs"));
