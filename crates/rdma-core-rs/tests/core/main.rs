//! Tests through the public API. Those that need a device read its address from `RDMA_TEST_HOST`.
#![cfg(all(target_os = "linux", any(feature = "verbs", feature = "dlopen")))]

mod connect;
mod data;
mod devices;
mod group;
mod host;
mod hot_path;
mod load;
mod support;
