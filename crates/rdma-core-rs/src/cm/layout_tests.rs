//! Checks the addresses and parameters that this crate builds against what C makes of them.

use std::io::Write;
use std::net::SocketAddr;
use std::process::{Command, Stdio};

use super::address::SockaddrIb;
use super::{Address, ConnectParams, IbAddress, RetryCount};

const PRELUDE: &str = r#"
#include <arpa/inet.h>
#include <endian.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <infiniband/ib.h>
#include <rdma/rdma_cma.h>
#define EMIT(value) fwrite(&(value), sizeof(value), 1, stdout)
#define AT(field) offsetof(struct rdma_conn_param, field)
"#;

/// Compiles and runs `body` as a C `main`, and returns its output.
fn run_c(name: &str, body: &str) -> Vec<u8> {
    let program = std::env::temp_dir().join(format!("rdma-layout-{name}-{}", std::process::id()));
    let mut compiler = Command::new("cc")
        .args(["-x", "c", "-", "-o"])
        .arg(&program)
        .stdin(Stdio::piped())
        .spawn()
        .expect("this test needs a C compiler");
    write!(
        compiler.stdin.take().unwrap(),
        "{PRELUDE} int main(void) {{ {body} return 0; }}"
    )
    .unwrap();
    assert!(
        compiler.wait().unwrap().success(),
        "this test needs rdma-core's headers"
    );
    let output = Command::new(&program).output().unwrap();
    std::fs::remove_file(program).unwrap();
    assert!(output.status.success());
    output.stdout
}

fn ib_bytes(port: u16) -> Vec<u8> {
    let mut address = IbAddress::new("fe80::2:c903:1:2345".parse().unwrap(), port);
    address.pkey = 0x8001;
    let c = Address::Ib(address).to_c();
    // SAFETY: the storage starts with a `SockaddrIb`, which has no padding.
    unsafe { std::slice::from_raw_parts((&raw const c).cast(), size_of::<SockaddrIb>()) }.to_vec()
}

#[test]
fn sockaddr_ib_matches_byte_for_byte() {
    let from_c = run_c(
        "sockaddr",
        r#"static struct sockaddr_ib a;
        a.sib_family = AF_IB;
        a.sib_pkey = htobe16(0x8001);
        inet_pton(AF_INET6, "fe80::2:c903:1:2345", &a.sib_addr);
        a.sib_sid = htobe64(RDMA_IB_PS_IB | 7471);
        a.sib_sid_mask = htobe64(RDMA_IB_IP_PS_MASK | RDMA_IB_IP_PORT_MASK);
        EMIT(a);
        a.sib_sid = htobe64(RDMA_IB_PS_IB);
        a.sib_sid_mask = htobe64(RDMA_IB_IP_PS_MASK);
        EMIT(a);"#,
    );
    assert_eq!(from_c, [ib_bytes(7471), ib_bytes(0)].concat());
}

#[test]
fn private_data_and_parameters_are_where_c_reads_them() {
    let offsets = run_c(
        "param",
        "unsigned char at[] = { sizeof(struct rdma_conn_param), AT(private_data),
            AT(private_data_len), AT(responder_resources), AT(initiator_depth), AT(retry_count),
            AT(rnr_retry_count), AT(qp_num) };
        EMIT(at);",
    );
    let data = [0; 92];
    let params = ConnectParams::new()
        .max_reads(3)
        .rnr_retries(RetryCount::new(5).unwrap());
    let c = params.to_c(0x0102_0304, &data);
    assert_eq!(usize::from(offsets[0]), size_of_val(&c));
    let field = |index: usize| {
        (&raw const c)
            .cast::<u8>()
            .wrapping_add(offsets[index].into())
    };
    // SAFETY: the sizes agree, and C has a field of each type at each offset.
    unsafe {
        assert_eq!(field(1).cast::<*const u8>().read(), data.as_ptr());
        assert_eq!(
            [2, 3, 4, 5, 6].map(|index| field(index).read()),
            [92, 3, 3, 7, 5]
        );
        assert_eq!(field(7).cast::<u32>().read(), 0x0102_0304);
    }
}

#[test]
fn addresses_survive_the_trip_through_c() {
    let ip = |text: &str| Address::Ip(text.parse::<SocketAddr>().unwrap());
    let ib = IbAddress::new("fe80::1".parse().unwrap(), 7471).into();
    for address in [
        ip("192.0.2.1:7471"),
        ip("[2001:db8::1]:1"),
        ip("[fe80::1%3]:65535"),
        ib,
    ] {
        let c = address.to_c();
        // SAFETY: the storage holds a whole address.
        let back = unsafe { Address::from_c((&raw const c).cast()) };
        assert_eq!(back, Some(address));
    }
}
