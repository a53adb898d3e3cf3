//! Headers, and statuses with their trailers.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| rdma_rpc::fuzzing::parse_sections(input));
