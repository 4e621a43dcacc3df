use super::*;

const TIMEOUTS: Timeouts = Timeouts {
    tcp_established: Span::of(Duration::from_secs(3600)),
    tcp_handshake: Span::of(Duration::from_secs(20)),
    tcp_half_closed: Span::of(Duration::from_secs(120)),
    udp: Span::of(Duration::from_secs(120)),
};
const OPENING: State = State(0).in_phase(Phase::OPENING);
const OPEN: State = State(0).in_phase(Phase::OPEN);

fn at(seconds: u64) -> Tick {
    Tick::from_nanos(seconds * 1_000_000_000)
}

/// A flow of Service 0 that began at second 0.
fn flow(protocol: Protocol, last_seen: u64) -> Flow {
    Flow {
        tuples: [Tuple {
            protocol,
            ..Tuple::default()
        }; 2],
        last_seen: at(last_seen),
        ..Flow::default()
    }
}

fn is_dropped(flow: Flow, state: State, to: u16, now: u64) -> bool {
    (flow.early_drop(state, ServiceId(to), &TIMEOUTS, at(now))).is_some()
}

#[test]
fn a_udp_exchange_is_dropped_early_after_thirty_silent_seconds_and_a_stream_only_when_it_expires() {
    for state in [OPENING, OPEN] {
        let exchange = flow(Protocol::UDP, 1);
        assert!(!is_dropped(exchange, state, 0, 30) && is_dropped(exchange, state, 1, 32));
    }
    let stream = flow(Protocol::UDP, 5);
    assert!(!is_dropped(stream, OPEN, 0, 124) && is_dropped(stream, OPEN, 0, 126));
}

#[test]
fn a_handshake_is_dropped_early_once_it_has_stalled_and_only_for_its_own_service() {
    let tcp = flow(Protocol::TCP, 0);
    assert!(!is_dropped(tcp, OPENING, 0, 2) && is_dropped(tcp, OPENING, 0, 4));
    assert!(!is_dropped(tcp, OPENING, 1, 19) && is_dropped(tcp, OPENING, 1, 21));
    assert!(!is_dropped(tcp, OPEN, 0, 3599));
}

#[test]
fn one_fin_starts_the_half_closed_timeout() {
    let (tcp, state) = (
        flow(Protocol::TCP, 10),
        OPEN.with(State::fin(Direction::REPLY)),
    );
    assert!(!tcp.has_expired(state, &TIMEOUTS, at(129)));
    assert!(tcp.has_expired(state, &TIMEOUTS, at(131)));
}

#[test]
fn a_udp_flow_that_was_cut_keeps_its_port_for_late_replies() {
    let ended = |ending| OPEN.with(State::INDEXED).ended(ending);
    let waits =
        |protocol, ending, now| flow(protocol, 0).awaits_replies(ended(ending), &TIMEOUTS, at(now));
    assert!(waits(Protocol::UDP, Ending::CUT, 29) && !waits(Protocol::UDP, Ending::CUT, 31));
    assert!(!waits(Protocol::UDP, Ending::EXPIRED, 1) && !waits(Protocol::TCP, Ending::CUT, 1));
}

#[test]
fn a_tuple_that_is_written_word_by_word_is_the_same_tuple() {
    let (from, to) = ("10.0.0.7:40000".parse(), "192.0.2.1:443".parse());
    let expected = Tuple::new(Protocol::UDP, from.unwrap(), to.unwrap());
    let mut tuple: Tuple = bytemuck::cast([0xff_u8; 40]);
    tuple.set_kind(Protocol::UDP, expected.family);
    tuple.set_v4(expected.source.v4(), expected.destination.v4());
    tuple.set_ports(u32::from_ne_bytes([0x9c, 0x40, 0x01, 0xbb]));
    assert_eq!(tuple, expected);
}
