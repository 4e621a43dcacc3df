//! The wrapper makes every path narrower.

use super::*;

/// As with any narrow path, a sender loses a datagram for each MTU that it learns.
#[track_caller]
fn echo_large(socket: &std::net::UdpSocket, length: usize) {
    socket
        .set_read_timeout(Some(stretched(Duration::from_millis(500))))
        .unwrap();
    let outcomes = Vec::from_iter(
        (0..6)
            .map(|_| echo_datagram(socket, 1, length))
            .take_while(Result::is_err),
    );
    assert!(outcomes.len() <= 3, "{length} bytes: {outcomes:?}");
}

#[test]
fn tcp_fits_a_pod_with_a_small_mtu_and_needs_no_icmp() {
    let mut rig = Rig::started(1);
    rig.pod.link().set_mtu(1400);
    rig.select(Rig::everything());
    for host in [&rig.pod, rig.node(), rig.target()] {
        host.set_offloads(false);
        host.drop_icmp_errors();
    }
    for (to, mss) in rig
        .echoes()
        .into_iter()
        .zip([1400 - 50 - 52, 1400 - 70 - 72])
    {
        let stream = rig.pod.connect(to);
        stream.echo(1, 1_000_000).unwrap();
        assert_eq!(socket2::SockRef::from(&stream).tcp_mss().unwrap(), mss);
    }
    assert_eq!(rig.drops("too_big"), 0);
}

#[test]
fn large_datagrams_and_pings_pass_in_fragments_both_ways() {
    let mut rig = Rig::started(1);
    rig.pod.link().set_mtu(1400);
    rig.select(Rig::everything());
    let leaks = count_leaks(&rig);
    for to in rig.echoes() {
        let socket = rig.pod.udp(to);
        for length in [1300, 1372, 3000, 20_000] {
            echo_large(&socket, length);
        }
        rig.pod.ping(to.ip(), 5000).unwrap();
    }
    assert_eq!(leaks.packets(), 0);
}

#[test]
fn a_reply_that_may_be_divided_is_cut_to_fit_the_pod() {
    let rig = Rig::capturing(1);
    rig.target().set_sysctl("ipv4/ip_no_pmtu_disc", "1");
    let far = rig.target().bind_udp(rig.target().at(7100));
    let near = rig.pod.udp(rig.target().at(7100));
    near.send(b"hello").unwrap();
    let (_, seen) = far.recv_from(&mut [0; 5]).unwrap();

    for length in [1472, 9000] {
        far.send_to(&seeded_bytes(1, length), seen).unwrap();
        expect_datagram(&near, 1, length).unwrap();
    }
}

#[test]
fn a_pod_learns_of_a_narrow_link_at_the_proxy_or_beyond() {
    let rig = Rig::capturing(1);
    let (router, link) = (rig.group.lab.node(), rig.target().name());
    for to in rig.echoes() {
        router.ip(&format!("route add {} dev {link} mtu lock 1300", to.ip()));
        let stream = rig.pod.connect(to);
        stream.echo(1, 1_000_000).unwrap();
        assert!(socket2::SockRef::from(&stream).tcp_mss().unwrap() < 1300 - 40);
    }

    let rig = Rig::capturing(1);
    let streams = rig.echoes().map(|to| rig.pod.connect(to));
    for (to, gateway) in rig.echoes().into_iter().zip(floating::GATEWAYS) {
        rig.group.members[0].ip(&format!("route add {} via {gateway} mtu 1300", to.ip()));
    }
    eventually("the proxy has found segments too long", || {
        streams
            .iter()
            .for_each(|stream| stream.echo(2, 300_000).unwrap());
        rig.drops("too_big") >= 2
    });
}
