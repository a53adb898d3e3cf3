//! Clients and servers as real processes, which are killed, stopped and deprived.

#![cfg(target_os = "linux")]

/// Makes the tests `NAME::tcp` and `NAME::device` of each `fn NAME(&Site)`.
macro_rules! on_tcp_and_device {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use rdma_transport::testing::Fabric;

            #[test]
            fn tcp() {
                super::$name(&$crate::site::Site::new(Fabric::Tcp));
            }

            #[test]
            #[ignore = "needs an RDMA device: run scripts/test"]
            fn device() {
                super::$name(&$crate::site::Site::new(Fabric::Device));
            }
        }
    )*};
}

mod checkers;
mod faults;
mod limits;
mod process;
mod site;
