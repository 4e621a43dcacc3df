//! An upgrade in place from the last release.

use std::{
    collections::BTreeSet,
    io::ErrorKind,
    net::{Ipv6Addr, SocketAddr},
};

use outfall_tests::traffic::{expect_datagram, seeded_bytes};

use super::*;

const SOURCE_PORTS: usize = 16;

fn released(config: &Config) -> Launch {
    Launch::new(config).binary(&proxy::released_binary())
}

#[test]
fn an_upgrade_from_the_release_under_load_loses_nothing() {
    let lab = Lab::new();
    let mut busy = Busy::start(&lab, released(&lab.config()));

    busy.replace(lab.config());

    busy.finish();
}

/// Both ends of a connection.
struct Pair(TcpStream, TcpStream);

#[track_caller]
fn talk(from: &TcpStream, to: &TcpStream) {
    from.send_seeded(1, 3000).expect("the connection is open");
    to.expect_seeded(1, 3000).expect("the connection works");
}

/// A UDP client, and the address by which the target knows it.
struct Caller(UdpSocket, SocketAddr);

impl Caller {
    fn ask(socket: UdpSocket, target: &UdpSocket) -> Self {
        socket.send(&[1]).unwrap();
        let (_, source) = target.recv_from(&mut [0]).unwrap();
        Self(socket, source)
    }

    #[track_caller]
    fn hears(&self, target: &UdpSocket) {
        let seed = self.1.port().into();
        target.send_to(&seeded_bytes(seed, 100), self.1).unwrap();
        expect_datagram(&self.0, seed, 100).expect("the target's datagram arrives");
    }
}

/// The samples of a scrape that the data plane keeps.
fn counters(proxy: &Proxy) -> BTreeSet<String> {
    let kept =
        ["connect", "packets", "bytes", "drops", "flows"].map(|name| format!("outfall_{name}"));
    let is_kept = |line: &&str| kept.iter().any(|start| line.starts_with(start));
    let scrape = proxy.metrics().0;
    scrape.lines().filter(is_kept).map(String::from).collect()
}

/// Waits for the last delayed ACK.
fn settled_counters(proxy: &Proxy) -> BTreeSet<String> {
    eventually_some("the counters stand still", || {
        let earlier = counters(proxy);
        std::thread::sleep(stretched(Duration::from_millis(500)));
        (counters(proxy) == earlier).then_some(earlier)
    })
}

#[test]
fn an_upgrade_from_the_release_keeps_each_kind_of_flow_its_port_and_every_counter() {
    const CLOSED_PORT: u16 = LISTEN_PORT + 2;
    const DENIED_PORT: u16 = LISTEN_PORT + 3;
    let lab = Lab::wired(Wiring {
        dual_stack: true,
        ..Wiring::default()
    });
    let listener = lab.target.listen(TARGET_PORT);
    let target = lab
        .target
        .bind_udp((Ipv6Addr::UNSPECIFIED, TARGET_PORT).into());
    let both = |service: Service, port| service.tcp(port, TARGET_PORT).udp(port, TARGET_PORT);
    let (v4, v6) = (lab.target.address(), lab.target.address6());
    let denied = Service::new("denied", v4).set("allowFrom", serde_json::json!([]));
    let config = Config::default()
        .service(both(Service::new("v4", v4), LISTEN_PORT).tcp(CLOSED_PORT, 1))
        .service(both(Service::new("v6", v6), LISTEN_PORT + 1))
        .service(denied.tcp(DENIED_PORT, 2))
        .set(
            "limits.sourcePorts",
            format!("20000-{}", 19_999 + SOURCE_PORTS),
        );
    let mut proxy = lab.start_proxy(released(&config));
    let fronts: Vec<SocketAddr> = [proxy.address(), proxy.address6()]
        .into_iter()
        .flat_map(|address| [LISTEN_PORT, LISTEN_PORT + 1].map(|port| (address, port).into()))
        .collect();
    let try_open = |front| Ok(Pair(lab.client.try_connect(front)?, listener.accept().0));
    let open = |front: &SocketAddr| -> Pair { std::io::Result::unwrap(try_open(*front)) };
    // These leave every port to the IPv4 target in TIME_WAIT, so the next connections there have
    // their sequence numbers adjusted.
    for _ in 0..SOURCE_PORTS {
        let Pair(near, far) = open(&fronts[0]);
        drop(far);
        near.expect_end().unwrap();
    }
    let whole: Vec<_> = fronts.iter().map(open).collect();
    let half_closed: Vec<_> = fronts.iter().map(open).collect();
    for Pair(near, far) in &half_closed {
        near.shutdown(Shutdown::Write).unwrap();
        far.expect_end().unwrap();
    }
    let ask = |front: &SocketAddr| Caller::ask(lab.client.udp(*front), &target);
    let answered: Vec<_> = fronts.iter().map(ask).collect();
    answered.iter().for_each(|caller| caller.hears(&target));
    let unanswered: Vec<_> = fronts.iter().map(ask).collect();
    let assert_refused = |front| {
        let refusal = lab.client.try_connect(front).expect_err("a refusal");
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    };
    let (closed, denied) = (proxy.at(CLOSED_PORT), proxy.at(DENIED_PORT));
    [closed, denied].into_iter().for_each(assert_refused);
    let before = settled_counters(&proxy);
    assert_eq!(proxy.metrics().count("outfall_flows", &[]), 16);

    proxy.kill();
    proxy.start(&config);

    let after = counters(&proxy);
    assert_eq!(
        Vec::from_iter(before.difference(&after)),
        [""; 0],
        "now {after:#?}"
    );
    assert_refused(denied);
    // New flows get the ports that are left, and none that is in use.
    let newcomers: Vec<_> = std::iter::from_fn(|| try_open(fronts[0]).ok())
        .take(SOURCE_PORTS)
        .collect();
    let left = SOURCE_PORTS - 4;
    assert!(
        (left - SOURCE_PORTS / 8..=left).contains(&newcomers.len()),
        "{}",
        newcomers.len()
    );
    // The targets speak first, so that no packet from a client shows the way back.
    for caller in answered.into_iter().chain(unanswered) {
        caller.hears(&target);
        assert_eq!(Caller::ask(caller.0, &target).1, caller.1);
    }
    half_closed
        .iter()
        .for_each(|Pair(near, far)| talk(far, near));
    for Pair(near, far) in whole.iter().chain(&newcomers) {
        talk(far, near);
        talk(near, far);
    }
    drop((whole, half_closed, newcomers));
    eventually_eq("no connection is active", 0, || {
        proxy.active("v4") + proxy.active("v6")
    });
}
