//! Datagrams larger than a link: the flows' are translated, and all others left alone.

use outfall_tests::traffic::{SocketOption, Tunable};

use super::*;

const SIZES: [usize; 2] = [4_000, 60_000];

#[test]
fn datagrams_of_4_and_60_kilobytes_come_back_whole() {
    for offloads in [true, false] {
        let lab = dual_stack(offloads);
        let _server = lab.target.echo(TARGET_PORT);
        let proxy = lab.start_proxy(services(&lab.target));

        for pairing in pairings() {
            for length in SIZES {
                // The first of them opens the flow.
                let socket = lab.client.udp(pairing.front(&proxy));
                for seed in 0..3 {
                    echo_datagram(&socket, seed, length).unwrap();
                }
            }
        }

        assert_lab_undamaged(&lab);
        assert_no_drops(&proxy);
    }
}

/// A proxy between a side whose links carry `wide` bytes and one whose links carry 1,280.
fn unequal(lab: &Lab, wide_side: Side, wide: u32) -> Proxy {
    println!("{wide} on the side of the {wide_side:?}");
    let (mut proxy, outer) = two_legged_proxy(lab, &lab.target);
    let sides = [
        [lab.client.link(), proxy.link()],
        [lab.target.link(), &outer],
    ];
    for (links, mtu) in wide_side.first(sides).into_iter().zip([wide, 1280]) {
        links.iter().for_each(|link| link.set_mtu(mtu));
    }
    proxy.start(services(&lab.target));
    proxy
}

fn cross_unequal_links(offloads: bool, wide: u32) {
    for side in SIDES {
        let lab = dual_stack(offloads);
        let proxy = unequal(&lab, side, wide);
        for pairing in pairings() {
            let [jumbo, narrow] = side.first(pairing.udp_ends(&lab.client, &proxy, &lab.target));
            let refused_before = drops(&proxy, "too_big");

            // Fragments are cut smaller, and small ones pass as they are.
            deliver(&jumbo, &narrow, 60_000);
            for length in SIZES {
                deliver(&narrow, &jumbo, length);
            }
            assert_eq!(drops(&proxy, "too_big"), refused_before);

            // A whole packet may not be cut. Its sender is told, and fragments the next itself.
            let whole = if wide == 9000 { 4_000 } else { 1_400 };
            jumbo.send(&vec![0; whole]).unwrap();
            let error = jumbo.recv(&mut [0]).unwrap_err();
            assert_eq!(error.raw_os_error(), Some(libc::EMSGSIZE), "{error}");
            for length in [whole, 4_000, 60_000] {
                deliver(&jumbo, &narrow, length);
            }
            assert_eq!(drops(&proxy, "too_big"), refused_before + 1);
            forget_path_mtus(&[&lab.client, &lab.target]);
        }
        assert_lab_undamaged(&lab);
        assert_eq!(total(&proxy, "outfall_drops_total", &[]), 4);
    }
}

#[test]
fn large_datagrams_cross_unequal_links_and_one_that_may_not_be_cut_is_counted() {
    cross_unequal_links(true, 9000);
}

#[test]
#[ignore = "a long run"]
fn full_large_datagrams_cross_all_other_unequal_links() {
    for (offloads, wide) in [(false, 9000), (true, 1500), (false, 1500)] {
        cross_unequal_links(offloads, wide);
    }
}

/// With offloads on, such a datagram reaches the proxy with its checksum unfinished.
#[test]
fn a_whole_datagram_without_df_from_a_jumbo_link_is_cut_to_fit() {
    for side in SIDES {
        let lab = dual_stack(true);
        let proxy = unequal(&lab, side, 9000);
        for pairing in pairings().filter(|pairing| pairing.family(side) == V4) {
            let [jumbo, narrow] = side.first(pairing.udp_ends(&lab.client, &proxy, &lab.target));
            jumbo.set(SocketOption::MayFragment);
            for length in [1_253, 4_000, 4_001, 8_972, 60_000] {
                deliver(&jumbo, &narrow, length);
            }
        }
        assert_lab_undamaged(&lab);
        assert_no_drops(&proxy);
    }
}

#[test]
fn a_datagram_that_only_ipv6_can_hold_is_counted_on_its_way_to_ipv4() {
    const MOST_IN_IPV4: usize = 65_507;
    let lab = dual_stack(true);
    let proxy = lab.start_proxy(services(&lab.target));
    let pairing = Pairing {
        client: V6,
        target: V4,
    };
    let [near, far] = pairing.udp_ends(&lab.client, &proxy, &lab.target);
    deliver(&near, &far, MOST_IN_IPV4);

    near.send(&vec![0; MOST_IN_IPV4 + 1]).unwrap();

    eventually("the loss is counted", || drops(&proxy, "fragment") > 0);
    deliver(&near, &far, 4_000);
}

#[test]
fn large_pings_and_the_own_connections_of_a_proxy_are_untouched() {
    const IN_RANGE: u16 = 20_000;
    let lab = dual_stack(false);
    let _server = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(services(&lab.target).set("limits.sourcePorts", "20000-20009"));
    let _own_server = proxy.echo(IN_RANGE + 1);

    for family in [V4, V6] {
        let [own, target] = [&proxy, &lab.target].map(|host| family.pick(host.addresses()));
        let visitor = lab.client.udp((own, IN_RANGE + 1).into());
        for length in [56, 4_000, 60_000] {
            lab.client.ping(own, length).unwrap();
            lab.target.ping(own, length).unwrap();
            proxy.ping(target, length).unwrap();
            echo_datagram(&visitor, 1, length).unwrap();
        }
        for port in [0, IN_RANGE, family.service().1] {
            let (from, to) = ((own, port).into(), (target, TARGET_PORT).into());
            let stream = proxy.connect_from(from, to).unwrap();
            stream.echo(1, 200_000).unwrap();
            let socket = proxy.bind_udp(from);
            socket.connect(to).unwrap();
            for length in SIZES {
                echo_datagram(&socket, 2, length).unwrap();
            }
            // The errors for its packets are its own as well.
            socket.connect((target, TARGET_PORT + 1)).unwrap();
            let error = echo_datagram(&socket, 3, 100).unwrap_err();
            assert_eq!(error.raw_os_error(), Some(libc::ECONNREFUSED), "{error}");
        }
    }

    assert_undamaged(&[&lab.client, &proxy, &lab.target]);
    assert_no_drops(&proxy);
    assert_eq!(total(&proxy, "outfall_packets_total", &[]), 0);
}
