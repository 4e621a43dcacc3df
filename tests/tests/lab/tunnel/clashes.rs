//! Two wrapped packets race for a new conntrack entry on a node that masquerades.

use super::*;

/// The first wrapped packet leaves from a port that does not last, as the loser does. Conntrack keeps
/// such a port for a second, and this node keeps it for one reply.
fn rig_with_a_clash() -> Rig {
    let mut rig = Rig::new(1);
    rig.masquerade_to(20000);
    let once = "numgen inc mod 1000000 == 0";
    rig.node().nft(&format!(
        "table inet clash {{
            chain first_packet {{
                type filter hook postrouting priority srcnat + 1
                udp dport {TUNNEL_PORT} {once} udp sport set 20001
            }}
            chain first_reply {{
                type filter hook prerouting priority raw
                udp dport 20001 {once} udp dport set 20000
            }}
        }}"
    ));
    rig.start(rig.config());
    rig.select(Rig::everything());
    rig
}

/// How many of three replies to a single datagram the Pod gets.
fn replies_heard(rig: &Rig, family: usize) -> usize {
    let at = SocketAddr::from((rig.echoes()[family].ip(), 7100));
    let (near, far) = (rig.pod.udp(at), rig.target().bind_udp(at));
    near.send(b"hello").unwrap();
    far.connect(far.recv_from(&mut [0; 5]).unwrap().1).unwrap();
    let is_heard = |seed: &u64| {
        far.send(&seeded_bytes(*seed, 10)).unwrap();
        expect_datagram(&near, *seed, 10).is_ok()
    };
    (0..3).take_while(is_heard).count()
}

#[test]
fn a_single_datagram_gets_all_its_replies() {
    for family in 0..2 {
        let rig = rig_with_a_clash();
        assert_eq!((replies_heard(&rig, family), rig.drops("bad_seal")), (3, 0));
    }
}

#[test]
#[ignore = "a control"]
fn full_control_with_its_primer_dropped_it_gets_one() {
    let rig = rig_with_a_clash();
    rig.drop_at_node(&format!("udp dport {TUNNEL_PORT} {IS_PRIMER}"));
    assert_eq!(replies_heard(&rig, 0), 1);
}

#[test]
fn a_target_may_speak_first_when_the_pod_wrongly_counts_on_the_nodes_entry() {
    for family in 0..2 {
        let rig = rig_with_a_clash();
        let target = rig.echoes()[family].ip();
        // This uses up the primers of all 16 outer ports.
        rig.drop_at_node(&format!("udp dport {TUNNEL_PORT}"));
        let socket = rig.pod.bind_udp((rig.pod.addresses()[family], 0).into());
        for port in (7100..).take(16 * 8) {
            socket.send_to(&[], (target, port)).unwrap();
        }
        rig.stop_dropping_at_node();
        let listener = rig.target().listen(80);
        let at_its_own = rig.node().count_packets(&["udp dport 20001".into()]);

        let near = rig.pod.connect((target, 80).into());
        listener.accept().0.send_seeded(1, 10).unwrap();
        near.expect_seeded(1, 10).unwrap();
        assert_eq!((at_its_own.packets(), rig.drops("bad_seal")), (1, 0));
    }
}

#[test]
fn only_a_syn_and_the_first_datagrams_have_primers_and_the_target_gets_none() {
    let rig = Rig::capturing(1);
    let primers = (rig.node()).count_packets(&[format!("udp dport {TUNNEL_PORT} {IS_PRIMER}")]);
    let at_target = (rig.target()).count_packets(&[format!("udp dport {TARGET_PORT}")]);
    let [by_tcp, by_udp] = rig.echoes();

    rig.pod.connect(by_tcp).echo(1, 100_000).unwrap();
    assert_eq!(primers.packets(), 1);
    let socket = rig.pod.udp(by_udp);
    (0..20).for_each(|seed| echo_datagram(&socket, seed, 100).unwrap());
    assert_eq!((primers.packets(), at_target.packets()), (1 + 8, 20));
    assert_eq!(rig.drops("bad_seal"), 0);
}
