//! The state machines of a client and a server, under any order of events and any tampering.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rdma_rpc::fuzzing::run_protocol(input);
});
