//! Packets that a shortcut could take for others.

use std::net::{IpAddr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use outfall_tests::{raw::*, *};

use super::{
    Bench, Ends,
    cases::{Case, FIRST_SEQ, USUAL_OPTIONS},
    oracle::Outcome,
    reading::{Checksum, Reading},
};

fn in_each_family(test: impl Fn(&Bench) + Sync) {
    for ipv6 in [false, true] {
        let lab = Lab::wired(Wiring {
            dual_stack: true,
            ..Wiring::default()
        });
        let bench = Bench::new(&lab, ipv6, ipv6);
        let test = &test;
        Netns::clone(&bench.proxy).run(move || test(&bench));
    }
}

fn open(bench: &Bench, tcp: bool) -> Ends {
    let case = Case {
        tcp,
        handshake: 3,
        probes: Vec::new(),
    };
    bench.handshake(&case).unwrap()
}

fn translated(bench: &Bench, packet: &Packet) -> Option<Reading> {
    match bench.send(packet.to.is_ipv6(), &packet.bytes()).unwrap() {
        Outcome::Translated(out) => Some(out),
        _ => None,
    }
}

/// What a sender puts in the checksum field when it leaves the rest to a device.
fn pseudo_header_sum(packet: &Packet) -> u16 {
    let add = |sum: Sum16BitWords, address| match address {
        IpAddr::V4(address) => sum.add_slice(&address.octets()),
        IpAddr::V6(address) => sum.add_slice(&address.octets()),
    };
    let rest = Sum16BitWords::new().add_slice(&[0, packet.protocol, 0, packet.body.len() as u8]);
    u16::from_be(!add(add(rest, packet.from), packet.to).ones_complement())
}

#[test]
fn a_finished_checksum_that_looks_unfinished_stays_good() {
    in_each_family(|bench| {
        let ends = open(bench, true);
        for (side, (from, to)) in ends.into_iter().enumerate() {
            for (flags, options) in [ACK, SYN | ACK].into_iter().zip(USUAL_OPTIONS) {
                let make = |window| {
                    let segment = Segment {
                        window,
                        options: options.to_vec(),
                        ..Segment::new(flags, FIRST_SEQ[side] + 1, FIRST_SEQ[1 - side] + 1)
                    };
                    Packet::tcp(from, to, &segment, &[])
                };
                // The checksum falls by what the window grows.
                let first = u16::from_be_bytes(*make(0).checksum());
                let wanted = pseudo_header_sum(&make(0));
                let window = (i32::from(first) - i32::from(wanted)).rem_euclid(0xffff);
                let mut packet = make(window as u16);
                assert_eq!(*packet.checksum(), wanted.to_be_bytes());

                let out = translated(bench, &packet).expect("a translation");
                assert_eq!(out.checksum(), Checksum::Good);
            }
        }
    });
}

#[test]
fn a_packet_with_only_the_ports_of_the_last_flow_is_not_taken_for_its_own() {
    let next_door = |end: SocketAddr| {
        let address: IpAddr = match end.ip() {
            IpAddr::V4(ip) => ip.to_bits().wrapping_add(64).to_be_bytes().into(),
            IpAddr::V6(ip) => ip.to_bits().wrapping_add(64).to_be_bytes().into(),
        };
        SocketAddr::new(address, end.port())
    };
    in_each_family(|bench| {
        let [(client, front), (target, back)] = open(bench, false);
        let send = |from, to| {
            let packet = Packet::udp(from, to, &[0; 64]);
            translated(bench, &packet).map(|out| out.ends())
        };
        let (other_back, _) = send(next_door(client), front).expect("a second flow");
        assert_ne!(other_back, back);

        for _ in 0..2 {
            assert_eq!(send(client, front), Some((back, target)));
            assert_eq!(send(next_door(client), front), Some((other_back, target)));
            assert_eq!(send(target, back), Some((front, client)));
            assert_eq!(send(next_door(target), back), None);
            assert_eq!(send(target, next_door(back)), None);
            assert_eq!(send(client, next_door(front)), None);
            assert_eq!(send(target, other_back), Some((front, next_door(client))));
        }
    });
}
