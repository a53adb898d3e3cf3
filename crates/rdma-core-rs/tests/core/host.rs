//! What holds on any host, with or without a device.

use std::net::SocketAddr;
use std::time::Duration;

use rdma_core_rs::*;

use crate::support::*;

fn anywhere() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

#[test]
fn a_missing_device_is_explained() {
    let devices = Device::all();
    if let Err(Error::LibraryMissing) = devices {
        assert_error(Device::open("none0"), "install rdma-core");
    } else if devices.unwrap().is_empty() {
        assert_error(Device::open("none0"), "no RDMA device found");
        assert_error(
            Listener::bind(anywhere(), &ListenOptions::new()),
            "no RDMA device found",
        );
        run(async {
            assert_error(
                Route::resolve(anywhere(), &ResolveOptions::new()).await,
                "no RDMA device found",
            )
        });
        assert_eq!(local_addresses().unwrap(), []);
    } else {
        assert_error(Device::open("none0"), "no RDMA device is named \"none0\"");
    }
}

#[test]
fn limit_options_out_of_range_name_the_range() {
    let options = ListenOptions::new().backlog(1025);
    assert_error(
        Listener::bind(anywhere(), &options),
        "backlog is 1025, but must be from 1 to 1024",
    );
    for timeout in [Duration::ZERO, Duration::MAX] {
        let options = ResolveOptions::new().timeout(timeout);
        run(async {
            assert_error(
                Route::resolve(anywhere(), &options).await,
                "from 1 to 2147483647",
            )
        });
    }
}

/// Runs itself again with unloadable files in place of the libraries.
#[cfg(not(feature = "verbs"))]
#[test]
fn missing_libraries_are_explained() {
    if std::env::var_os("RDMA_TEST_NO_LIBRARIES").is_some() {
        assert_error(Device::all(), "install rdma-core");
        assert_error(
            Listener::bind(anywhere(), &ListenOptions::new()),
            "install rdma-core",
        );
        return;
    }
    let folder = std::env::temp_dir().join(format!("rdma-no-libraries-{}", std::process::id()));
    std::fs::create_dir_all(&folder).unwrap();
    for name in ["libibverbs.so.1", "librdmacm.so.1"] {
        std::fs::write(folder.join(name), "").unwrap();
    }
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "host::missing_libraries_are_explained"])
        .env("RDMA_TEST_NO_LIBRARIES", "1")
        .env("LD_LIBRARY_PATH", &folder)
        .output()
        .unwrap();
    std::fs::remove_dir_all(folder).unwrap();
    assert!(
        String::from_utf8_lossy(&output.stdout).contains("1 passed"),
        "{output:?}"
    );
}

#[test]
fn handles_and_futures_can_cross_threads() {
    fn shared<T: Send + Sync>() {}
    fn sent(_: impl Send) {}
    shared::<(
        Device,
        ProtectionDomain,
        MemoryRegion,
        RemoteRegion,
        Listener,
        Request,
        Route,
        Link,
        Error,
    )>();
    sent(async {
        let route = route(anywhere()).await;
        let queue = queue(route.device());
        let mut link = route
            .connect(queue, &ConnectParams::new(), b"")
            .await
            .unwrap();
        receive(&mut link).await;
        link.close().await;
    });
}
