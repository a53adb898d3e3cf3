//! The handshake: CM private data, the greeting, and the limits inside it.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rdma_transport::testing::parse_handshake(input);
    rdma_rpc::fuzzing::parse_limits(input);
});
