//! With `--loopback`, the processes of the proxy's own namespace are clients like any other.

use std::{
    io::ErrorKind,
    net::{Ipv4Addr, SocketAddr},
};

use outfall_tests::{traffic::echo_datagram, *};

const LOCAL: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), LISTEN_PORT);

fn sidecar(lab: &Lab, deadline: &str) -> Proxy {
    let service = Service::new("echo", lab.target.address())
        .tcp(LISTEN_PORT, TARGET_PORT)
        .udp(LISTEN_PORT, TARGET_PORT);
    let config = Config::default()
        .service(service)
        .set("drain.quietPeriod", "200ms")
        .set("drain.deadline", deadline);
    lab.start_proxy(Launch::new(config).flags(&["--loopback"]))
}

#[test]
fn a_local_application_is_forwarded_counted_and_waited_for() {
    for offloads in [true, false] {
        let lab = Lab::wired(Wiring {
            offloads,
            ..Wiring::default()
        });
        let server = lab.target.echo(TARGET_PORT);
        let proxy = sidecar(&lab, "1m");
        let streams = [LOCAL, proxy.at(LISTEN_PORT)].map(|to| proxy.connect(to));
        echo_datagram(&proxy.udp(LOCAL), 1, 1400).unwrap();
        assert_eq!(proxy.active("echo"), 2);

        proxy.signal(Signal::SIGTERM);
        eventually("the drain waits for them", || {
            proxy.metric("outfall_drain_waiting", &[("reason", "connections")]) == Some(1.0)
        });
        for stream in streams {
            stream.echo(2, 5_000_000).unwrap();
            stream.finish().unwrap();
        }

        assert!(proxy.wait_for_exit().success());
        assert!(proxy.log().contains(r#""outcome":"safe""#));
        assert!(
            server
                .peers()
                .iter()
                .all(|peer| peer.ip() == proxy.address())
        );
    }
}

#[test]
fn a_local_application_learns_of_a_refusal_and_of_the_deadline() {
    let lab = Lab::new();
    let proxy = sidecar(&lab, "1s");
    assert_eq!(
        proxy.try_connect(LOCAL).unwrap_err().kind(),
        ErrorKind::ConnectionRefused
    );

    let _server = lab.target.echo(TARGET_PORT);
    let stream = proxy.connect(LOCAL);
    proxy.signal(Signal::SIGTERM);
    assert_eq!(
        stream.expect_end().unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}

#[test]
fn without_the_flag_loopback_is_left_alone() {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(lab.config());
    assert_eq!(
        proxy.try_connect(LOCAL).unwrap_err().kind(),
        ErrorKind::ConnectionRefused
    );
}
