//! `maxConnections` bounds one Service's established flows.

use outfall_tests::raw::HalfOpener;

use super::*;

const LIMIT: u64 = 5;

fn start(lab: &Lab) -> Proxy {
    let other = lab.service("other").tcp(LISTEN_PORT + 1, TARGET_PORT);
    lab.start_proxy(
        lab.config()
            .set("services.0.maxConnections", LIMIT)
            .service(other),
    )
}

#[test]
fn a_service_at_its_limit_refuses_at_once_and_leaves_another_alone() {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let proxy = start(&lab);
    let front = proxy.at(LISTEN_PORT);

    for round in 1..=3 {
        let held = hold(&lab.client, front, LIMIT);
        assert_refused_at_once(&lab.client, lab.client.at(0), front);
        let datagram = traffic::echo_datagram(&lab.client.udp(front), 1, 100);
        assert_eq!(datagram.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        assert_eq!(drops(&proxy, "echo", "max_connections"), 2 * round);

        finish_all(hold(&lab.client, proxy.at(LISTEN_PORT + 1), 4 * LIMIT));
        assert_eq!(drops(&proxy, "other", "max_connections"), 0);

        all_echo(&held);
        finish_all(held);
        eventually_eq("no connection is active", 0, || proxy.active("echo"));
    }
}

#[test]
fn handshakes_that_never_complete_do_not_use_the_limit_up() {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let proxy = start(&lab);
    let front = proxy.at(LISTEN_PORT);
    let mut opener = HalfOpener::new(&lab);
    (0..200).for_each(|_| opener.open(front));
    eventually_eq("all are half open", 200, || proxy.active("echo"));

    let held = hold(&lab.client, front, LIMIT);

    assert_eq!(drops(&proxy, "echo", "max_connections"), 0);
    assert_refused_at_once(&lab.client, lab.client.at(0), front);
    all_echo(&held);
}

#[test]
fn a_handshake_that_completes_past_the_limit_is_reset() {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let proxy = start(&lab);
    let front = proxy.at(LISTEN_PORT);
    let slow = lab.add_client();
    slow.nft(
        "table inet slow { chain input {
            type filter hook input priority filter
            meta l4proto tcp drop
        }; }",
    );
    let late = slow.begin_connect(front);
    eventually_eq("its SYN has passed", 1, || proxy.active("echo"));
    let held = hold(&lab.client, front, LIMIT);

    // The repeated SYN-ACK now gets through.
    slow.nft("delete table inet slow");

    let refusal = late.echo(1, 100).unwrap_err().kind();
    assert!(
        matches!(
            refusal,
            ErrorKind::ConnectionReset | ErrorKind::ConnectionRefused
        ),
        "{refusal}"
    );
    assert!(drops(&proxy, "echo", "max_connections") >= 1);
    assert_eq!(proxy.active("echo"), LIMIT);
    all_echo(&held);
}
