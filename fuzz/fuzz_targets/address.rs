//! An address that parses must print as text that parses to the same address.

#![no_main]

use rdma_rpc::{Address, ErrorKind};

libfuzzer_sys::fuzz_target!(|text: &str| {
    match text.parse::<Address>() {
        Ok(address) => assert_eq!(address.to_string().parse::<Address>().unwrap(), address),
        Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidAddress),
    }
});
