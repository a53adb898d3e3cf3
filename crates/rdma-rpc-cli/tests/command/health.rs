//! `health`.

use rdma_rpc::{
    Server,
    health::{ServingStatus, health_reporter},
};

use crate::{mock, support::run};

#[test]
fn only_serving_is_status_0_and_no_reflection_is_needed() {
    let (reporter, service) = health_reporter();
    let address = mock::start(Server::builder().add_service(service));
    reporter.set_service_status("up.Up", ServingStatus::Serving);
    reporter.set_service_status("down.Down", ServingStatus::NotServing);
    for (service, code, said) in [
        ("", 0, "SERVING"),
        ("up.Up", 0, "SERVING"),
        ("down.Down", 1, "NOT_SERVING"),
        ("other.Other", 1, "SERVICE_UNKNOWN"),
    ] {
        let ended = run(&format!("health {address} {service}"));
        assert_eq!((ended.code, &*ended.stdout), (Some(code), said));
    }
}

#[test]
fn an_absent_server_or_health_service_is_status_1() {
    run("health mem://nobody").fails(1, "cannot reach mem://nobody");
    let address = mock::start(mock::false_echo());
    run(&format!("health {address}")).fails(1, "has no service");
}
