//! Transport packets, and RPC frames both alone and inside them.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rdma_rpc::fuzzing::parse_frame(input);
    rdma_transport::testing::parse_packet(input, rdma_rpc::fuzzing::parse_frame);
});
