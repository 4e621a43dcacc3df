//! Random, truncated and malformed packets, run through a live proxy's program. Each is passed
//! untouched, dropped and counted, held for its first fragment, or translated so that an independent parser accepts it.

mod cases;
mod lookalikes;
mod oracle;
mod reading;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use cases::{Case, Damage, FIRST_SEQ, Probe, Shape};
use oracle::{Outcome, check_outcome, checksum_carries_over, quoted_ends};
use outfall_tests::{raw::*, *};
use proptest::{
    prelude::*,
    test_runner::{self, RngSeed, TestCaseResult, TestRunner},
};
use reading::Reading;

/// Source and destination of each side's packets, as they reach the proxy.
type Ends = [(SocketAddr, SocketAddr); 2];

struct Bench {
    proxy: Proxy,
    ingress: Ingress,
    /// With no flow: the target's end goes to a port that none will get.
    ends: Ends,
    client_port: Cell<u16>,
    counted_drops: Cell<u64>,
    /// The later fragments of this case that went no further. One that awaits its first is no drop.
    maybe_held: Cell<u64>,
    seen: RefCell<BTreeMap<&'static str, u64>>,
}

impl Bench {
    fn new(lab: &Lab, client_ipv6: bool, target_ipv6: bool) -> Self {
        let at = |host: &Host, ipv6, port| {
            let address: IpAddr = if ipv6 {
                host.address6()
            } else {
                host.address()
            };
            SocketAddr::new(address, port)
        };
        let target = at(&lab.target, target_ipv6, TARGET_PORT);
        let service = Service::new("echo", target.ip())
            .tcp(LISTEN_PORT, TARGET_PORT)
            .udp(LISTEN_PORT, TARGET_PORT);
        let proxy = lab.start_proxy(Config::default().service(service));
        Self {
            ingress: Ingress::of(lab, &proxy),
            ends: [
                (
                    at(&lab.client, client_ipv6, 0),
                    at(&proxy, client_ipv6, LISTEN_PORT),
                ),
                (target, at(&proxy, target_ipv6, 999)),
            ],
            proxy,
            client_port: Cell::new(1024),
            counted_drops: Cell::new(0),
            maybe_held: Cell::new(0),
            seen: RefCell::default(),
        }
    }

    fn note(&self, what: &'static str) {
        *self.seen.borrow_mut().entry(what).or_default() += 1;
    }

    fn send(&self, ipv6: bool, packet: &[u8]) -> Result<Outcome, TestCaseError> {
        let (verdict, out) = self.ingress.run_here(ipv6, packet);
        check_outcome(packet, verdict, &out).map_err(|why| {
            let hex = |bytes: &[u8]| -> String {
                bytes
                    .iter()
                    .take(160)
                    .map(|byte| format!("{byte:02x}"))
                    .collect()
            };
            TestCaseError::fail(format!("{why}\n in: {}\nout: {}\n", hex(packet), hex(&out)))
        })
    }

    fn handshake(&self, case: &Case) -> Result<Ends, TestCaseError> {
        let mut ends = self.ends;
        // Far apart, so that a damaged port seldom opens the flow of a later case.
        ends[0].0.set_port(
            self.client_port
                .replace(self.client_port.get().wrapping_add(7919))
                .max(1),
        );
        let [client, target] = FIRST_SEQ;
        let steps = [
            (0, Segment::new(SYN, client, 0)),
            (1, Segment::new(SYN | ACK, target, client + 1)),
            (0, Segment::new(ACK, client + 1, target + 1)),
        ];
        for (side, segment) in &steps[..case.handshake] {
            let (from, to) = ends[*side];
            let packet = if case.tcp {
                Packet::tcp(from, to, segment, &[])
            } else {
                Packet::udp(from, to, b"hello")
            };
            let Outcome::Translated(out) = self.send(to.is_ipv6(), &packet.bytes())? else {
                return Err(TestCaseError::fail("a sound handshake was not translated"));
            };
            if *side == 0 {
                ends[1].1.set_port(out.ends().0.port());
            }
            prop_assert_eq!(out.ends(), (ends[1 - side].1, ends[1 - side].0));
        }
        Ok(ends)
    }

    /// Returns how many of its packets were dropped. `ends` is exact while the flow is `fresh`.
    fn probe(
        &self,
        case: &Case,
        probe: &Probe,
        ends: Ends,
        fresh: bool,
    ) -> Result<u64, TestCaseError> {
        let ((from, to), (peer, own)) = (ends[probe.side], ends[1 - probe.side]);
        let packets = probe.packets(case.tcp, from, to);
        let (mut dropped, mut translated) = (0, Vec::new());
        let is_reversed = packets.len() > 1
            && matches!(
                (&probe.shape, &probe.damage),
                (Shape::Fragments { reversed: true, .. }, Damage::None)
            );
        // A datagram with the same id passes just before, in order.
        let earlier = Vec::from_iter(packets.iter().rev().filter(|_| is_reversed));
        for (sent, packet) in earlier.iter().copied().chain(&packets).enumerate() {
            let outcome = self.send(to.is_ipv6(), packet)?;
            if is_reversed && sent == earlier.len() {
                self.note("datagrams sent last first");
                prop_assert!(
                    !matches!(outcome, Outcome::Translated(_)),
                    "a fragment ahead of its first was taken for an earlier datagram's"
                );
                translated.clear();
            }
            let is_later_fragment = Reading::of(packet).map_or(true, |read| read.offset != 0);
            match outcome {
                Outcome::Dropped if is_later_fragment => self.maybe_held.update(|held| held + 1),
                Outcome::Dropped | Outcome::Answered => dropped += 1,
                _ => {}
            }
            self.note(match outcome {
                Outcome::Passed => "passed",
                Outcome::Dropped => "dropped in silence",
                Outcome::Answered => "dropped and answered",
                Outcome::Translated(out) => {
                    translated.push(out);
                    "translated"
                }
            });
        }
        let envelope = &probe.envelope;
        let plain = envelope.options.is_empty() && envelope.extensions.is_empty();
        if translated.len() < packets.len() {
            let sound = matches!((&probe.shape, &probe.damage), (Shape::Whole, Damage::None));
            let fits = envelope.ttl > 1 && probe.payload < 1200;
            prop_assert!(
                !(fresh && sound && plain && fits),
                "a sound packet of a flow was not translated"
            );
            return Ok(dropped);
        }
        if !probe.damage.spares_ip() {
            self.note("translated though damaged");
            return Ok(dropped);
        }

        let places = Vec::from_iter(
            translated
                .iter()
                .map(|piece| (piece.id, piece.offset, piece.more)),
        );
        let Some(out) = Reading::reassembled(translated) else {
            let why = format!("the fragments no longer fit together: {places:?} of {probe:?}");
            return Err(TestCaseError::fail(why));
        };
        prop_assert_eq!((out.from, out.to), (own.ip(), peer.ip()));
        if out.is_icmp() {
            self.note("ICMP errors translated");
            prop_assert!(
                !fresh || quoted_ends(&out) == Some((peer, own)),
                "a wrong quote"
            );
        } else {
            prop_assert!(!fresh || out.ends() == (own, peer), "wrong ports");
        }
        let pieces = packets.iter().filter_map(|packet| Reading::of(packet).ok());
        if let Some(whole) = Reading::reassembled(pieces.collect()) {
            checksum_carries_over(&whole, &out)?;
            if packets.len() > 1 {
                self.note("fragmented datagrams translated");
            }
            if whole.has_extras {
                self.note("translated with IP options or extension headers");
            }
            if whole.checksum() == reading::Checksum::Bad {
                self.note("bad checksums kept bad");
            }
        }
        Ok(dropped)
    }

    fn run(&self, case: &Case) -> TestCaseResult {
        let sent = self.handshake(case).and_then(|ends| {
            let probes = case.probes.iter().enumerate();
            probes
                .map(|(n, probe)| self.probe(case, probe, ends, n == 0 && case.handshake > 0))
                .sum::<Result<u64, _>>()
        });
        // Read after a failure too, so that the next case starts even.
        let total = self.proxy.metric("outfall_drops_total", &[]).unwrap_or(0.0) as u64;
        let counted = total - self.counted_drops.replace(total);
        let (held, seen) = (self.maybe_held.take(), sent?);
        prop_assert!(
            (seen..=seen + held).contains(&counted),
            "{seen} drops seen, up to {held} fragments held, and {counted} drops counted"
        );
        Ok(())
    }
}

fn every_packet_is_passed_dropped_or_translated(client_ipv6: bool, target_ipv6: bool, cases: u32) {
    let lab = Lab::wired(Wiring {
        dual_stack: true,
        ..Wiring::default()
    });
    let bench = Bench::new(&lab, client_ipv6, target_ipv6);
    let bench = Netns::clone(&bench.proxy).run(move || {
        let mut runner = TestRunner::new(test_runner::Config {
            cases,
            rng_seed: RngSeed::Fixed(
                u64::from(cases) * 4 + u64::from(client_ipv6) * 2 + u64::from(target_ipv6),
            ),
            failure_persistence: None,
            max_shrink_iters: 200,
            ..test_runner::Config::default()
        });

        if let Err(failure) = runner.run(&cases::case(), |case| bench.run(&case)) {
            panic!("{failure}");
        }

        bench
    });

    let seen = bench.seen.borrow();
    println!("{seen:#?}");
    // A case has eight probes on average.
    for (what, per_hundred_cases) in [
        ("passed", 100),
        ("translated", 100),
        ("dropped and answered", 20),
        ("dropped in silence", 4),
        ("translated though damaged", 10),
        ("translated with IP options or extension headers", 10),
        ("bad checksums kept bad", 10),
        ("ICMP errors translated", 5),
        ("fragmented datagrams translated", 2),
    ] {
        let count = seen.get(what).copied().unwrap_or(0);
        assert!(
            count * 100 >= u64::from(cases) * per_hundred_cases,
            "too few {what}: {seen:#?}"
        );
    }
}

const QUICK: u32 = 300;

#[test]
fn any_packet_is_handled_soundly_within_ipv4() {
    every_packet_is_passed_dropped_or_translated(false, false, QUICK);
}

#[test]
fn any_packet_is_handled_soundly_within_ipv6() {
    every_packet_is_passed_dropped_or_translated(true, true, QUICK);
}

#[test]
fn any_packet_is_handled_soundly_from_ipv4_to_ipv6() {
    every_packet_is_passed_dropped_or_translated(false, true, QUICK);
}

#[test]
fn any_packet_is_handled_soundly_from_ipv6_to_ipv4() {
    every_packet_is_passed_dropped_or_translated(true, false, QUICK);
}

#[test]
#[ignore = "a long run"]
fn full_any_packet_is_handled_soundly_in_every_pairing() {
    for (client, target) in [(false, false), (false, true), (true, false), (true, true)] {
        every_packet_is_passed_dropped_or_translated(client, target, 3_000);
    }
}
