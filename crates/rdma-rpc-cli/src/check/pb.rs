//! The generated code of `check.proto`.
#![allow(unreachable_pub)]

rdma_rpc::include_proto!("rdma_rpc.check.v1");
