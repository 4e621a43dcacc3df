use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use etherparse::{
    IpFragOffset, IpHeaders, IpNumber, Ipv4Header, Ipv6Extensions, Ipv6FragmentHeader, Ipv6Header,
    PacketBuilder, SlicedPacket, TransportSlice,
};
use hickory_resolver::proto::{
    op::{Message, OpCode, Query},
    rr::{
        Name, RData, Record, RecordType,
        rdata::{
            A, CNAME, HTTPS, NULL,
            svcb::{IpHint, SVCB, SvcParamKey, SvcParamValue},
        },
    },
};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use proxy_common::capture::GatewayId;

use super::{
    answer::{self, Answer},
    learnt::{GRACE, Learnt, MAX_BINDINGS, SLACK},
    *,
};
use crate::{
    datapath::resets::ip_header,
    model::capture::{Action, Scope, To},
};

const NOW: u64 = 1_000_000;
/// A server's address and the Pod's, in each family.
const FAMILIES: [[&str; 2]; 2] = [["10.96.0.10", "10.244.0.7"], ["fd00::a", "fd00:1::7"]];

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn name(text: &str) -> Name {
    Name::from_ascii(format!("{text}.")).unwrap()
}

fn record(owner: &str, data: impl Into<RData>) -> Record {
    Record::from_rdata(name(owner), 30, data.into())
}

fn alias(owner: &str, target: &str) -> Record {
    record(owner, RData::CNAME(CNAME(name(target))))
}

fn message(question: &str, records: impl IntoIterator<Item = Record>) -> Vec<u8> {
    let mut message = Message::response(7, OpCode::Query);
    message.add_query(Query::query(name(question), RecordType::A));
    message.add_answers(records);
    message.to_vec().unwrap()
}

fn numbered(number: usize) -> IpAddr {
    Ipv4Addr::from(0xc612_0000 + number as u32).into()
}

fn message_with(numbers: std::ops::Range<usize>) -> Vec<u8> {
    message("a.test", numbers.map(|n| record("a.test", numbered(n))))
}

fn answer_of(name: &str, address: IpAddr, ttl: u32) -> Answer {
    Answer {
        names: [name.to_owned()].into(),
        addresses: [address].into(),
        ttl,
        len: 0,
    }
}

fn entry(to: To, number: u16) -> Entry {
    let gateway = "shared".to_owned();
    Entry {
        to,
        ports: Vec::new(),
        scope: Scope::Namespace,
        created: 0,
        action: Action::Policy { gateway, number },
    }
}

fn entries() -> [Entry; 2] {
    [
        entry(To::Domain("partner.test".into()), 1),
        entry(To::Name("api.partner.test".into()), 2),
    ]
}

fn learn(learnt: &mut Learnt, answer: &Answer, now: u64) -> usize {
    let changes = learnt.changes(answer, &entries(), now).unwrap();
    (changes.into_iter().map(|change| learnt.apply(change))).count()
}

/// The number of the policy that captures the address.
fn policy_of(learnt: &Learnt, address: IpAddr) -> Option<u16> {
    let gateways = [("shared", GatewayId(0))].into_iter().collect();
    let table = learnt.table(address, &entries(), &gateways);
    table.values().next().map(|decision| decision.rule.number)
}

/// An interceptor, and the addresses that it has put in force.
struct Bench {
    interceptor: Interceptor,
    server: SocketAddr,
    pod: SocketAddr,
    in_force: BTreeSet<IpAddr>,
    accepts: bool,
}

/// What the Pod is handed.
#[derive(Debug, PartialEq)]
enum Handed {
    Nothing,
    Payload(Vec<u8>),
    Reset(u32),
}

impl Bench {
    fn new(family: usize) -> Self {
        let [server, pod] = FAMILIES[family].map(ip);
        let mut interceptor = Interceptor::default();
        (interceptor.servers, interceptor.addresses) = ([server].into(), vec![pod]);
        Self {
            interceptor,
            server: SocketAddr::new(server, 53),
            pod: SocketAddr::new(pod, 40_000),
            in_force: BTreeSet::new(),
            accepts: true,
        }
    }

    fn receive(&mut self, packet: &[u8]) -> Handed {
        let accept = &mut |answer: &Answer| {
            (self.in_force).extend(answer.addresses.iter().filter(|_| self.accepts));
            self.accepts
        };
        let Some((_, packet)) = self.interceptor.receive(packet, Instant::now(), accept) else {
            return Handed::Nothing;
        };
        match SlicedPacket::from_ip(&packet).unwrap().transport.unwrap() {
            TransportSlice::Udp(udp) => Handed::Payload(udp.payload().into()),
            TransportSlice::Tcp(tcp) if tcp.rst() => Handed::Reset(tcp.sequence_number()),
            TransportSlice::Tcp(tcp) => Handed::Payload(tcp.payload().into()),
            other => panic!("the Pod is handed {other:?}"),
        }
    }

    fn datagram(&self, payload: &[u8]) -> Vec<u8> {
        let (ip, mut packet) = (ip_header(self.server.ip(), self.pod.ip()), Vec::new());
        let udp = ip.unwrap().udp(self.server.port(), self.pod.port());
        udp.write(&mut packet, payload).unwrap();
        packet
    }

    fn segment(&self, seq: u32, is_syn: bool, payload: &[u8]) -> Vec<u8> {
        let (ip, mut packet) = (ip_header(self.server.ip(), self.pod.ip()), Vec::new());
        let tcp = ip.unwrap().tcp(53, self.pod.port(), seq, 1000).ack(1);
        let tcp = if is_syn { tcp.syn() } else { tcp };
        tcp.write(&mut packet, payload).unwrap();
        packet
    }

    fn fragments(&self, payload: &[u8], size: usize) -> Vec<Vec<u8>> {
        let whole = self.datagram(payload);
        let udp = &whole[whole.len() - payload.len() - 8..];
        let piece = |(number, piece): (usize, &[u8])| {
            let offset = IpFragOffset::try_new((number * size / 8) as u16).unwrap();
            let has_more = (number + 1) * size < udp.len();
            let headers = match (self.server.ip(), self.pod.ip()) {
                (IpAddr::V4(from), IpAddr::V4(to)) => IpHeaders::Ipv4(
                    Ipv4Header {
                        source: from.octets(),
                        destination: to.octets(),
                        fragment_offset: offset,
                        more_fragments: has_more,
                        ..Ipv4Header::default()
                    },
                    Default::default(),
                ),
                (IpAddr::V6(from), IpAddr::V6(to)) => IpHeaders::Ipv6(
                    Ipv6Header {
                        source: from.octets(),
                        destination: to.octets(),
                        ..Ipv6Header::default()
                    },
                    Ipv6Extensions {
                        fragment: Some(Ipv6FragmentHeader::new(IpNumber::UDP, offset, has_more, 9)),
                        ..Ipv6Extensions::default()
                    },
                ),
                _ => unreachable!(),
            };
            let mut packet = Vec::new();
            (PacketBuilder::ip(headers).write(&mut packet, IpNumber::UDP, piece)).unwrap();
            packet
        };
        udp.chunks(size).enumerate().map(piece).collect()
    }
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_be_bytes(), message].concat()
}

#[test]
fn the_chain_is_followed_in_any_order_and_case_and_nothing_off_it_counts() {
    let records = [
        record("EDGE.cdn.test", ip("198.51.100.1")),
        record("edge.cdn.test", ip("::ffff:198.51.100.2")),
        alias("mid.test", "Edge.CDN.test"),
        alias("api.partner.test", "mid.test"),
        alias("edge.cdn.test", "mid.test"),
        record("other.partner.test", ip("198.51.100.66")),
    ];
    let answer = answer::read(&message("aPi.PARTNER.test", records)).unwrap();
    let names = ["api.partner.test", "edge.cdn.test", "mid.test"];
    assert_eq!(answer.names, names.map(String::from).into());
    let addresses = ["198.51.100.1", "198.51.100.2"].map(ip);
    assert_eq!((answer.addresses, answer.ttl), (addresses.into(), 30));
}

#[test]
fn the_hints_of_an_https_record_count() {
    let hint = SvcParamValue::Ipv4Hint(IpHint(vec![A::new(198, 51, 100, 1)]));
    let service = SVCB::new(1, Name::root(), vec![(SvcParamKey::Ipv4Hint, hint)]);
    let bytes = message("a.test", [record("a.test", RData::HTTPS(HTTPS(service)))]);
    let addresses = answer::read(&bytes).unwrap().addresses;
    assert_eq!(addresses, [ip("198.51.100.1")].into());
}

#[test]
fn a_broken_record_withholds_an_answer_only_if_it_may_name_an_address() {
    let is_read = |code| {
        let rdata = NULL::with(vec![0xff; 3]);
        answer::read(&message(
            "a.test",
            [record("a.test", RData::Unknown { code, rdata })],
        ))
        .is_ok()
    };
    let kinds = [RecordType::SRV, RecordType::A, RecordType::CNAME];
    assert_eq!(kinds.map(is_read), [true, false, false]);
}

#[test]
fn an_answer_that_is_truncated_within_a_record_is_cut_before_that() {
    let (mut bench, mut bytes) = (Bench::new(0), message_with(0..2));
    bytes.pop();
    assert_eq!(bench.receive(&bench.datagram(&bytes)), Handed::Nothing);
    const TRUNCATED: u8 = 2;
    bytes[2] |= TRUNCATED;
    let first = bytes[..message_with(0..1).len()].to_vec();
    let handed = bench.receive(&bench.datagram(&bytes));
    assert_eq!(handed, Handed::Payload(first));
    assert_eq!(bench.in_force, [numbered(0)].into());
}

#[test]
fn only_what_a_listed_server_sends_to_the_pod_is_read() {
    for (server, pod) in [("10.96.0.11", "10.244.0.7"), ("10.96.0.10", "10.244.0.8")] {
        let mut bench = Bench::new(0);
        bench.server.set_ip(ip(server));
        bench.pod.set_ip(ip(pod));
        let handed = bench.receive(&bench.datagram(&message_with(0..1)));
        assert_eq!((handed, bench.in_force.len()), (Handed::Nothing, 0));
    }
}

#[test]
fn an_answer_that_cannot_be_recorded_is_not_handed_on() {
    let (mut bench, bytes) = (Bench::new(0), message_with(0..1));
    bench.accepts = false;
    assert_eq!(bench.receive(&bench.datagram(&bytes)), Handed::Nothing);
    bench.receive(&bench.segment(99, true, &[]));
    let handed = bench.receive(&bench.segment(100, false, &framed(&bytes)));
    assert_eq!(handed, Handed::Reset(100));
}

#[test]
fn a_stream_whose_start_was_not_seen_is_reset_at_its_first_byte() {
    let mut bench = Bench::new(1);
    let ack = bench.receive(&bench.segment(500, false, &[]));
    assert_eq!(ack, Handed::Payload(Vec::new()));
    let data = bench.receive(&bench.segment(500, false, &framed(&message_with(0..1))));
    assert_eq!(data, Handed::Reset(500));
}

#[test]
fn data_from_before_a_streams_start_does_not_pass_for_a_repetition() {
    let mut bench = Bench::new(0);
    bench.receive(&bench.segment(9999, true, &[]));
    let handed = bench.receive(&bench.segment(100, false, &framed(&message_with(0..1))));
    assert_eq!(handed, Handed::Nothing);
}

#[test]
fn fragments_from_another_port_of_a_server_are_handed_on_unread() {
    let mut bench = Bench::new(0);
    bench.server.set_port(8125);
    let pieces = bench.fragments(&[7; 100], 64);
    let handed: Vec<Handed> = pieces.iter().map(|piece| bench.receive(piece)).collect();
    assert_eq!(handed, [Handed::Nothing, Handed::Payload(vec![7; 100])]);
    // The programs have let a whole one through.
    assert_eq!(bench.receive(&bench.datagram(&[7])), Handed::Nothing);
}

#[test]
fn an_unfinished_datagram_is_given_up() {
    let mut bench = Bench::new(1);
    let pieces = bench.fragments(&message_with(0..4), 64);
    bench.receive(&pieces[0]);
    (bench.interceptor).expire(Instant::now() + Duration::from_secs(3));
    assert_eq!(bench.receive(&pieces[1]), Handed::Nothing);
    assert_ne!(bench.receive(&pieces[0]), Handed::Nothing);
}

#[test]
fn a_wildcard_covers_whole_labels_under_its_domain() {
    let captures = |labels: &[&str]| {
        let name = Name::from_labels(labels.iter().map(|label| label.as_bytes())).unwrap();
        let mut message = Message::response(7, OpCode::Query);
        message.add_query(Query::query(name.clone(), RecordType::A));
        message.add_answer(Record::from_rdata(name, 0, numbered(0).into()));
        let answer = answer::read(&message.to_vec().unwrap()).unwrap();
        learn(&mut Learnt::default(), &answer, NOW) > 0
    };
    assert!(captures(&["a", "partner", "test"]));
    assert!(captures(&["a b", "c", "Partner", "test"]));
    assert!(!captures(&["partner", "test"]));
    assert!(!captures(&["apartner", "test"]));
    assert!(!captures(&["a.partner", "test"]));
}

#[test]
fn a_shared_address_goes_by_its_highest_entry_until_that_name_expires() {
    let (mut learnt, address) = (Learnt::default(), numbered(0));
    learn(&mut learnt, &answer_of("api.partner.test", address, 0), NOW);
    learn(&mut learnt, &answer_of("b.partner.test", address, 900), NOW);
    let mut policy_at = |now| {
        learnt.expire(now);
        policy_of(&learnt, address)
    };
    assert_eq!(policy_at(NOW + GRACE), Some(2));
    assert_eq!(policy_at(NOW + GRACE + 900), Some(1));
    assert_eq!(policy_at(NOW + GRACE + 900 + SLACK + 1), None);
}

#[test]
fn each_answer_renews_and_few_are_written() {
    let (mut learnt, answer) = (
        Learnt::default(),
        answer_of("a.partner.test", numbered(0), 5),
    );
    let mut written = 0;
    for now in NOW..NOW + 3000 {
        written += learn(&mut learnt, &answer, now);
        assert!(learnt.iter().all(|(_, expiry)| *expiry >= now + 5 + GRACE));
    }
    assert_eq!(written, 10);
}

#[test]
fn a_full_pod_evicts_what_expires_first_but_never_the_answer_in_hand() {
    let mut learnt = Learnt::default();
    for number in 0..MAX_BINDINGS {
        let ttl = 90_000 - number as u32;
        learn(
            &mut learnt,
            &answer_of("a.partner.test", numbered(number), ttl),
            NOW,
        );
    }
    let mut answer = answer_of("a.partner.test", numbered(MAX_BINDINGS), 0);
    answer.addresses.insert(numbered(MAX_BINDINGS - 1));
    learn(&mut learnt, &answer, NOW);
    let lost: Vec<usize> = (0..=MAX_BINDINGS)
        .filter(|number| policy_of(&learnt, numbered(*number)).is_none())
        .collect();
    assert_eq!(lost, [MAX_BINDINGS - 2]);

    answer.addresses = (0..=MAX_BINDINGS).map(numbered).collect();
    assert!(learnt.changes(&answer, &entries(), NOW).is_err());
}

#[test]
fn a_journal_stays_short_and_gives_back_all_but_a_torn_line() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("pod");
    let (mut journal, _, mut learnt) = Journal::open(path.clone()).unwrap();
    for round in 0..3000 {
        let answer = answer_of("a.partner.test", numbered(round % 10), 0);
        let changes = learnt.changes(&answer, &entries(), NOW + 100 * round as u64);
        let changes = changes.unwrap();
        journal.append(&changes, &entries(), &learnt).unwrap();
        changes.into_iter().for_each(|change| learnt.apply(change));
    }
    let text = fs::read_to_string(&path).unwrap();
    assert!(text.lines().count() < 1100);

    fs::write(&path, text + "9999999999 198.51.100.1 b.partner.te").unwrap();
    let (_, stored_entries, stored) = Journal::open(path).unwrap();
    assert_eq!((stored_entries, stored), (entries().into(), learnt));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn whatever_is_handed_on_of_a_damaged_answer_has_its_addresses_in_force(
        damage in vec(any::<(Index, u8)>(), 0..4),
        cut in 0..8_usize,
    ) {
        let chain = [alias("a.test", "b.test"), record("b.test", numbered(1)), record("b.test", ip("2001:db8::1"))];
        let (mut bench, mut bytes) = (Bench::new(0), message("a.test", chain));
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        bytes.truncate(bytes.len() - cut.saturating_sub(5));
        if let Handed::Payload(handed) = bench.receive(&bench.datagram(&bytes))
            && let Ok(seen) = Message::from_vec(&handed)
            && let Some(question) = seen.queries.first()
        {
            // As a resolver reads it.
            let mut wanted = question.name.clone();
            for record in seen.answers.iter().filter(|record| u16::from(record.dns_class) == 1) {
                match &record.data {
                    _ if record.name != wanted => {}
                    RData::CNAME(alias) => wanted = alias.0.clone(),
                    data => prop_assert!(data.ip_addr().is_none_or(|ip| bench.in_force.contains(&ip))),
                }
            }
        }
    }

    #[test]
    fn damaged_packets_cause_no_panic_and_leave_later_answers_alone(
        family in 0..2_usize,
        rounds in vec((any::<Index>(), vec(any::<(Index, u8)>(), 0..4), any::<Index>()), 1..24),
        noise in vec(any::<u8>(), 0..200),
    ) {
        let (mut bench, bytes) = (Bench::new(family), message_with(0..3));
        let mut sound = bench.fragments(&bytes, 32);
        sound.extend([bench.datagram(&bytes), bench.datagram(&noise), bench.segment(0, true, &[])]);
        sound.extend([bench.segment(1, false, &framed(&bytes)), bench.segment(1, false, &noise)]);
        for (which, damage, len) in rounds {
            let mut packet = which.get(&sound).clone();
            for (at, byte) in damage {
                *at.get_mut(&mut packet) = byte;
            }
            packet.truncate(len.index(8 * packet.len()));
            bench.receive(&packet);
        }
        prop_assert_eq!(bench.receive(&bench.datagram(&bytes)), Handed::Payload(bytes));
    }

    #[test]
    fn fragments_in_any_order_make_one_answer_at_the_last(
        family in 0..2_usize,
        order in Just((0..8).collect::<Vec<usize>>()).prop_shuffle(),
    ) {
        let (mut bench, bytes) = (Bench::new(family), message_with(0..60));
        let pieces = bench.fragments(&bytes, 128);
        prop_assert_eq!(pieces.len(), order.len());
        for number in &order[1..] {
            prop_assert_eq!(bench.receive(&pieces[*number]), Handed::Nothing);
        }
        prop_assert_eq!(bench.receive(&pieces[order[0]]), Handed::Payload(bytes));
        prop_assert_eq!(bench.in_force.len(), 60);
    }

    #[test]
    fn the_pod_never_has_a_whole_message_of_a_stream_before_it_is_in_force(
        family in 0..2_usize,
        before_wrap in 0..300_u32,
        segments in vec((-40..20_isize, 1..120_usize), 0..30),
    ) {
        let messages: Vec<Vec<u8>> = (0..6).map(|n| framed(&message_with(n..n + 1))).collect();
        let (mut bench, stream) = (Bench::new(family), messages.concat());
        let start = 0_u32.wrapping_sub(before_wrap);
        bench.receive(&bench.segment(start.wrapping_sub(1), true, &[]));
        let mut has = 0_usize;
        // Each begins near what the Pod has, and the last brings all the rest.
        for (offset, len) in segments.into_iter().chain([(0, stream.len())]) {
            let from = has.saturating_add_signed(offset).min(stream.len());
            let part = &stream[from..stream.len().min(from + len)];
            let handed = bench.receive(&bench.segment(start.wrapping_add(from as u32), false, part));
            if from <= has {
                prop_assert_eq!(handed, Handed::Payload(part.into()));
                has = has.max(from + part.len());
            } else if !part.is_empty() {
                prop_assert_eq!(handed, Handed::Nothing);
            }
            let whole: BTreeSet<IpAddr> = (0..has / messages[0].len()).map(numbered).collect();
            prop_assert_eq!(&bench.in_force, &whole);
        }
        prop_assert_eq!(bench.in_force.len(), 6);
    }
}
