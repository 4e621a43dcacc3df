//! Packets that stand for many: made by a sender (GSO), or merged on arrival (GRO).

use outfall_tests::traffic::{SocketOption, Tunable};

use super::*;

const SEGMENT: usize = 1_200;
/// Twenty full datagrams and a short one.
const BURST: usize = 20 * SEGMENT + 77;

/// Sends a burst in one call. It must arrive as its datagrams, in order.
fn deliver_burst(from: &UdpSocket, to: &UdpSocket) {
    let burst = seeded_bytes(1, BURST);
    from.set(SocketOption::Segment(SEGMENT as u16));
    from.send(&burst).unwrap();
    let mut datagram = vec![0; BURST];
    for (index, expected) in burst.chunks(SEGMENT).enumerate() {
        let length = to.recv(&mut datagram).expect("a datagram of the burst");
        assert_eq!(length, expected.len(), "datagram {index}");
        assert!(datagram[..length] == *expected, "datagram {index} differs");
    }
}

/// Counts the packets that leave the proxy larger than its link, and so as GSO packets.
fn count_large(lab: &Lab, proxy: &Proxy) -> PacketCounter {
    let large = format!("iifname {} meta length > 1500", proxy.name());
    lab.node().count_packets(&[large])
}

fn have_hosts_verify_checksums(lab: &Lab) {
    for host in [&lab.client, &lab.target] {
        host.link().finish_packets_for_host();
    }
}

#[test]
fn a_segmented_send_passes_in_one_piece_and_arrives_and_counts_as_its_datagrams() {
    let lab = dual_stack(true);
    let proxy = lab.start_proxy(services(&lab.target));
    let large = count_large(&lab, &proxy);
    let each_way = || {
        for pairing in pairings() {
            let [near, far] = pairing.udp_ends(&lab.client, &proxy, &lab.target);
            deliver_burst(&near, &far);
            deliver_burst(&far, &near);
        }
    };

    each_way();
    have_hosts_verify_checksums(&lab);
    each_way();

    assert_eq!(large.packets(), 16);
    let datagrams = 1 + BURST.div_ceil(SEGMENT) as u64;
    assert_eq!(total(&proxy, "outfall_packets_total", &[]), 16 * datagrams);
    assert_lab_undamaged(&lab);
    assert_no_drops(&proxy);
}

/// The node sends the proxy no large packet, so any that comes back was merged there.
fn merged_packets_arrive_intact(features: &str, shows_merged_udp: fn(Pairing) -> bool) {
    let lab = dual_stack(true);
    let proxy = lab.start_proxy(services(&lab.target));
    proxy.link().finish_packets_for_host();
    have_hosts_verify_checksums(&lab);
    proxy.exec(&format!("ethtool -K eth0 {features}"));
    let large = count_large(&lab, &proxy);
    let listener = lab.target.listen(TARGET_PORT);
    let merges = |what: &str, send: &dyn Fn()| {
        let before = large.packets();
        eventually(what, || {
            send();
            large.packets() > before
        });
    };

    for pairing in pairings() {
        let streams = [
            lab.client.connect(pairing.front(&proxy)),
            listener.accept().0,
        ];
        let sockets = pairing.udp_ends(&lab.client, &proxy, &lab.target);
        for side in SIDES {
            let [from, to] = side.first(streams.each_ref());
            merges("segments are merged", &|| {
                for seed in 0..10 {
                    from.send_seeded(seed, 30_000).unwrap();
                    to.expect_seeded(seed, 30_000).unwrap();
                }
            });
            let [from, to] = side.first(sockets.each_ref());
            if shows_merged_udp(pairing) {
                merges("datagrams are merged", &|| deliver_burst(from, to));
            } else {
                deliver_burst(from, to);
            }
        }
    }

    assert_lab_undamaged(&lab);
    assert_no_drops(&proxy);
}

#[test]
fn traffic_arrives_intact_with_gro() {
    merged_packets_arrive_intact("gro on", |_| false);
}

#[test]
fn traffic_arrives_intact_with_gro_for_forwarded_udp() {
    merged_packets_arrive_intact("gro on rx-udp-gro-forwarding on", |_| true);
}

#[test]
fn traffic_arrives_intact_with_gro_lists() {
    // A list that changes family leaves the proxy as single datagrams, so the node cannot tell.
    let same_family = |pairing: Pairing| pairing.client == pairing.target;
    merged_packets_arrive_intact("gro on rx-gro-list on", same_family);
}
