//! A Pod that is not selected sends the proxy wrapped packets of its own, and copies of another's.

use std::net::UdpSocket;

use outfall_tests::raw::Tap;

use super::*;

/// The bytes after the outer UDP header of the wrapped IPv4 packets that a Pod has sent.
/// Primers are left out, since they have no good seal.
fn overheard(tap: &Tap) -> Vec<Vec<u8>> {
    let packets = tap.heard().into_iter().map(|frame| frame.packet);
    let wrapped =
        packets.filter(|packet| packet[0] == 0x45 && packet[22..24] == TUNNEL_PORT.to_be_bytes());
    let sealed = wrapped.filter(|packet| packet[32] & 16 == 0);
    sealed.map(|packet| packet[28..].to_vec()).collect()
}

/// A Pod with a socket to the tunnel's port.
struct Stranger {
    socket: UdpSocket,
    heard: PacketCounter,
    _host: Host,
}

impl Stranger {
    fn beside(rig: &Rig) -> Self {
        let host = rig.node().add_host_behind();
        Self {
            socket: host.udp((rig.group.addresses[0], TUNNEL_PORT).into()),
            heard: host.count_packets(&["meta nfproto ipv4".into()]),
            _host: host,
        }
    }

    fn send(&self, datagrams: &[Vec<u8>]) {
        for datagram in datagrams {
            self.socket.send(datagram).unwrap();
        }
    }
}

/// With finished checksums, so that a copy is as good as the packet.
fn tapped(rig: &Rig) -> Tap {
    rig.pod.set_offloads(false);
    rig.node().tap(rig.pod.name())
}

#[test]
fn a_replay_draws_no_reply_and_opens_no_flow() {
    let rig = Rig::capturing(1);
    let (tap, stranger, to) = (tapped(&rig), Stranger::beside(&rig), rig.echoes()[0]);
    let (stream, socket) = (rig.pod.connect(to), rig.pod.udp(to));
    stream.echo(1, 10).unwrap();
    echo_datagram(&socket, 2, 10).unwrap();
    let mut copies = overheard(&tap);
    assert!(copies.len() >= 4);

    stranger.send(&copies);
    eventually_eq("all are refused", copies.len() as u64, || {
        rig.drops("bad_seal")
    });
    stream.echo(3, 10).unwrap();
    stream.finish().unwrap();
    eventually_eq("it has closed", 0, || rig.group.active(0));

    let refused = copies.len();
    copies.extend(overheard(&tap));
    stranger.send(&copies);
    eventually_eq("all are refused", (refused + copies.len()) as u64, || {
        rig.drops("bad_seal")
    });
    assert_eq!((rig.group.active(0), stranger.heard.packets()), (0, 0));
}

#[test]
fn no_change_to_a_sealed_packet_opens_a_flow_or_reaches_the_proxys_stack() {
    let rig = Rig::capturing(1);
    let (tap, stranger) = (tapped(&rig), Stranger::beside(&rig));
    let socket = rig.pod.udp(rig.echoes()[0]);
    echo_datagram(&socket, 1, 10).unwrap();
    let genuine = overheard(&tap).remove(0);
    let from_pod = [
        format!("ip saddr {}", rig.pod.address()),
        format!("udp dport {TUNNEL_PORT}"),
    ];
    let in_stack = rig.group.members[0].count_packets(&from_pod);
    let at_target = rig.target().count_packets(&["meta nfproto ipv4".into()]);

    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..20_000 {
        let mut forged = genuine.clone();
        for _ in 0..random.u8(1..4) {
            forged[random.usize(..genuine.len())] = random.u8(..);
        }
        forged.resize(
            if round % 4 == 0 {
                random.usize(..100)
            } else {
                genuine.len()
            },
            0,
        );
        stranger.send(&[forged]);
    }

    assert!(rig.drops("bad_seal") > 1000 && rig.drops("clock_skew") > 100);
    let reached = [&in_stack, &at_target, &stranger.heard].map(PacketCounter::packets);
    assert_eq!((reached, flows(&rig).len()), ([0; 3], 1));
    echo_datagram(&socket, 2, 10).unwrap();
}

#[test]
fn only_the_groups_keys_make_a_seal_and_they_can_be_replaced_under_a_connection() {
    const NEW: &str = "the-key-that-all-members-will-share-from-now-on";
    let mut rig = Rig::capturing(1);
    let stream = rig.pod.connect(rig.echoes()[0]);
    let mut plan = rig.plan().pod(Rig::UID, &rig.pod, Rig::everything());
    plan.secret = NEW.into();
    rig.agent.apply(&plan);
    let early = rig.pod.begin_connect(rig.echoes()[0]);
    eventually("its seal is refused", || rig.drops("bad_seal") > 0);
    assert!(early.peer_addr().is_err());

    rig.group.write_keys("key", &[floating::KEY, NEW]);
    early.echo(1, 10).unwrap();
    stream.echo(2, 10).unwrap();
}

#[test]
fn whoever_gets_a_departed_pods_address_gets_none_of_its_replies() {
    let mut rig = Rig::new(1);
    rig.start(rig.config());
    rig.select(Rig::everything());
    let tap = tapped(&rig);
    let far = rig.target().bind_udp(rig.target().at(7100));
    rig.pod.udp(rig.target().at(7100)).send(b"hello").unwrap();
    far.connect(far.recv_from(&mut [0; 5]).unwrap().1).unwrap();
    let replies = rig
        .node()
        .count_packets(&[format!("udp sport {TUNNEL_PORT} udp length > 30")]);
    far.send(b"for the Pod").unwrap();
    eventually_eq("the count sees a reply", 1, || replies.packets());
    let frames = tap.heard();

    rig.agent.apply(&rig.plan());
    eventually("the flow has ended", || flows(&rig).is_empty());
    let wire = rig.pod.tap("eth0");
    frames.iter().for_each(|frame| wire.send(frame));
    eventually("its own frames are refused", || rig.drops("bad_seal") > 0);
    eventually("the target is refused", || {
        let outcome = far.send(b"a secret");
        outcome.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    });
    assert_eq!(replies.packets(), 1);
}

#[test]
fn a_pod_takes_no_wrapped_packet_but_from_its_group() {
    let rig = Rig::capturing(1);
    let tap = rig.pod.tap("eth0");
    rig.target().set_offloads(false);
    let socket = rig.pod.udp(rig.echoes()[0]);
    echo_datagram(&socket, 1, 10).unwrap();
    let mut heard = tap.heard().into_iter().map(|frame| frame.packet);
    let reply = heard
        .rfind(|packet| packet[0] == 0x45 && packet.len() > 70)
        .unwrap();

    let neighbour = rig.node().bind_udp(rig.node().at(TUNNEL_PORT));
    let outer_port = u16::from_be_bytes([reply[22], reply[23]]);
    neighbour
        .send_to(&reply[28..], rig.pod.at(outer_port))
        .unwrap();
    echo_datagram(&socket, 2, 10).unwrap();
}

#[test]
#[ignore = "waits for a seal to grow old"]
fn full_a_seal_that_the_proxy_has_never_seen_is_too_old_after_half_a_minute() {
    let mut rig = Rig::new(1);
    rig.select(Rig::everything());
    let (tap, stranger) = (tapped(&rig), Stranger::beside(&rig));
    rig.pod.udp(rig.echoes()[0]).send(b"hello").unwrap();
    let copies = eventually_some("it is sent", || {
        Some(overheard(&tap)).filter(|all| !all.is_empty())
    });
    throughout(Duration::from_secs(32), "it is sent once", || {
        overheard(&tap).is_empty()
    });

    rig.start(rig.config());
    stranger.send(&copies);
    eventually_eq("it is refused", 1, || rig.drops("clock_skew"));
    assert!(flows(&rig).is_empty());
}
