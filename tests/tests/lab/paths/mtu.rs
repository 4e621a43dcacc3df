//! Large transfers complete wherever the narrow link is.
//!
//! ```text
//! client ── router ── node ── eth0 proxy eth1 ── node ── router ── target
//!      Host     Middle    Proxy             Proxy    Middle     Host
//! ```

use std::io::ErrorKind;

use super::*;

const NARROW: u32 = 1280;
const TOO_BIG: [&str; 2] = ["DestUnreachs", "PktTooBigs"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Proxy,
    Middle,
    Host,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    place: Place,
    side: Side,
    /// The MTU of all other links.
    wide: u32,
    icmp: bool,
    offloads: bool,
}

struct Path {
    client: Host,
    target: Host,
    proxy: Proxy,
    lab: Lab,
}

impl Case {
    fn wire(self) -> Path {
        println!("{self:?}");
        let lab = dual_stack(self.offloads);
        let (client, target) = (lab.client.add_host_behind(), lab.target.add_host_behind());
        let (mut proxy, outer) = two_legged_proxy(&lab, &target);
        for (place, links) in [
            (Place::Proxy, [proxy.link(), &outer]),
            (Place::Middle, [lab.client.link(), lab.target.link()]),
            (Place::Host, [client.link(), target.link()]),
        ] {
            for (side, link) in SIDES.into_iter().zip(links) {
                let narrow = (place, side) == (self.place, self.side);
                link.set_mtu(if narrow { NARROW } else { self.wide });
            }
        }
        if !self.icmp {
            lab.node().drop_icmp_errors();
        }
        proxy.start(services(&target));
        Path {
            client,
            target,
            proxy,
            lab,
        }
    }

    fn completes(self) {
        let path = self.wire();
        let _server = path.target.echo(TARGET_PORT);
        // This host's packets meet the narrow link after the proxy, and so do the errors for it.
        let [_, sender] = self.side.first([&path.client, &path.target]);
        for pairing in pairings() {
            let [_, family] = self.side.first([pairing.client, pairing.target]);
            let errors_before = family.icmp_in(sender, TOO_BIG);

            let stream = path.client.connect(pairing.front(&path.proxy));
            stream.echo(1, TEN_MEGABYTES).unwrap();
            stream.finish().unwrap();

            let told = family.icmp_in(sender, TOO_BIG) > errors_before;
            assert_eq!(told, self.place == Place::Middle, "whether ICMP was needed");
            forget_path_mtus(&[&path.client, &path.target]);
        }
        assert_undamaged(&[&path.client, path.lab.node(), &path.target]);
    }

    fn stalls(self) {
        let path = self.wire();
        let listener = path.target.listen(TARGET_PORT);
        for pairing in pairings() {
            let near = path.client.connect(pairing.front(&path.proxy));
            let [receiver, sender] = self.side.first([near, listener.accept().0]);
            sender.send_seeded(1, 100).unwrap();
            receiver.expect_seeded(1, 100).unwrap();

            sender.send_seeded(2, 10_000).unwrap();

            let long_enough_to_retransmit = Some(Duration::from_millis(700));
            receiver
                .set_read_timeout(long_enough_to_retransmit)
                .unwrap();
            let outcome = receiver.expect_seeded(2, 10_000);
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::WouldBlock);
        }
    }
}

fn cases(place: Place, icmp: bool) -> impl Iterator<Item = Case> {
    let sides = SIDES.into_iter();
    let links = sides.flat_map(|side| [1500, 9000].map(|wide| (side, wide)));
    links.flat_map(move |(side, wide)| {
        [true, false].map(|offloads| Case {
            place,
            side,
            wide,
            icmp,
            offloads,
        })
    })
}

const SAMPLE: Case = Case {
    place: Place::Proxy,
    side: Side::Target,
    wide: 9000,
    icmp: false,
    offloads: true,
};

#[test]
fn ten_megabytes_cross_a_narrow_interface_of_the_proxy_with_icmp_dropped() {
    for side in SIDES {
        Case { side, ..SAMPLE }.completes();
    }
}

#[test]
fn ten_megabytes_cross_a_narrow_link_in_mid_path_by_translated_icmp() {
    for side in SIDES {
        let case = Case {
            place: Place::Middle,
            side,
            wide: 1500,
            icmp: true,
            ..SAMPLE
        };
        case.completes();
    }
}

#[test]
#[ignore = "a long run"]
fn full_every_narrow_interface_of_the_proxy_is_crossed_with_icmp_and_without() {
    for icmp in [true, false] {
        cases(Place::Proxy, icmp).for_each(Case::completes);
    }
}

#[test]
#[ignore = "a long run"]
fn full_every_narrow_link_of_a_far_host_is_crossed_with_icmp_and_without() {
    for icmp in [true, false] {
        cases(Place::Host, icmp).for_each(Case::completes);
    }
}

#[test]
#[ignore = "a long run"]
fn full_every_narrow_link_in_mid_path_is_crossed_with_icmp() {
    cases(Place::Middle, true).for_each(Case::completes);
}

#[test]
#[ignore = "a control"]
fn full_every_narrow_link_in_mid_path_stalls_a_transfer_without_icmp() {
    cases(Place::Middle, false).for_each(Case::stalls);
}
