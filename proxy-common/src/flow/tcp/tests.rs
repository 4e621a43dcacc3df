use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const CLIENT: Direction = Direction::ORIGINAL;
const TARGET: Direction = Direction::REPLY;

/// Two honest peers, with the tracker between them.
struct Wire {
    flow: Flow,
    state: State,
    next: [u32; 2],
    now: Tick,
}

impl Wire {
    fn opening(next: [u32; 2]) -> Self {
        let state = State::default().in_phase(Phase::OPENING);
        let mut wire = Self {
            flow: Flow::default(),
            state,
            next,
            now: Tick::default(),
        };
        wire.send(CLIENT, SYN, 0);
        wire
    }

    fn open(next: [u32; 2]) -> Self {
        let mut wire = Self::opening(next);
        wire.send(TARGET, SYN | ACK, 0);
        wire.send(CLIENT, ACK, 0);
        wire
    }

    fn segment(&self, from: Direction, flags: u8, payload: u32) -> Segment {
        let (seq, ack) = (self.next[from.index()], self.next[from.opposite().index()]);
        Segment {
            seq,
            ack,
            payload,
            window: 512,
            flags,
            scale: 7,
        }
    }

    /// It also sees that the early exit, where it applies, does the same.
    fn inject(&mut self, from: Direction, segment: Segment) {
        let (mut early, before) = (self.flow, self.state);
        self.state = track(&mut self.flow, before, from, &segment, self.now);
        if is_steady(before, &segment) {
            track_steady(&mut early, from, &segment, self.now);
            assert_eq!(self.state, before);
            assert_eq!(bytemuck::bytes_of(&early), bytemuck::bytes_of(&self.flow));
        }
    }

    fn send(&mut self, from: Direction, flags: u8, payload: u32) {
        let segment = self.segment(from, flags, payload);
        self.next[from.index()] = segment.end();
        self.inject(from, segment);
    }

    fn ending(&self) -> Option<Ending> {
        (!self.state.is_live()).then_some(self.state.ending())
    }
}

#[test]
fn a_reset_in_answer_to_the_syn_is_a_refusal() {
    let mut wire = Wire::opening([7, 0]);
    wire.send(TARGET, RST | ACK, 0);
    assert_eq!(wire.ending(), Some(Ending::REFUSED));
}

#[test]
fn a_keepalive_with_an_old_byte_is_no_payload_and_a_new_byte_is() {
    let mut wire = Wire::open([100, 200]);
    wire.now = Tick::from_nanos(1 << 30);
    wire.inject(
        CLIENT,
        Segment {
            seq: 100,
            ..wire.segment(CLIENT, ACK, 1)
        },
    );
    assert_eq!(wire.flow.last_payload, Tick::default());
    wire.send(CLIENT, ACK, 1);
    assert_eq!(wire.flow.last_payload, wire.now);
}

#[test]
fn an_old_segment_at_the_far_edge_of_the_widest_window_does_not_turn_the_flow_back() {
    const WIDEST: u32 = 1 << 30;
    let mut wire = Wire::open([100, 200]);
    (wire.flow.tcp.window, wire.flow.tcp.window_scale) = ([u16::MAX; 2], [14; 2]);
    let mut old = wire.segment(CLIENT, ACK, 0);
    old.seq = old.seq.wrapping_sub(WIDEST);
    wire.send(CLIENT, ACK, WIDEST);
    assert!(is_in_window(&wire.flow.tcp, CLIENT, &old));
    wire.inject(CLIENT, old);
    assert_eq!(wire.flow.tcp.next[0], 101 + WIDEST);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_flow_is_live_until_the_second_fin_is_acknowledged(
        start: [u32; 2],
        client_first: bool,
        sizes in prop::collection::vec(0u32..60_000, 0..20),
    ) {
        let mut wire = Wire::open([start[0] | 0xffff_0000, start[1]]);
        let first = if client_first { CLIENT } else { TARGET };
        wire.send(first, FIN | ACK, 10);
        for size in sizes {
            wire.send(first.opposite(), ACK, size);
            wire.send(first, ACK, 0);
        }
        wire.send(first.opposite(), FIN | ACK, 0);
        prop_assert_eq!(wire.state.phase(), Phase::OPEN);
        wire.send(first, ACK, 0);
        prop_assert_eq!(wire.ending(), Some(Ending::FINISHED));
    }

    #[test]
    fn segments_outside_the_window_change_nothing(
        start: [u32; 2],
        strays in prop::collection::vec((any::<bool>(), any::<u8>(), 70_000..u32::MAX - 70_000), 1..20),
    ) {
        let mut wire = Wire::open(start);
        let before = wire.state;
        for (from_client, flags, distance) in strays {
            let from = if from_client { CLIENT } else { TARGET };
            let honest = wire.segment(from, flags, 5);
            wire.inject(from, Segment { seq: honest.seq.wrapping_add(distance), ..honest });
            prop_assert_eq!(wire.state, before);
        }
        wire.send(TARGET, RST, 0);
        prop_assert_eq!(wire.ending(), Some(Ending::TARGET_RESET));
    }

    #[test]
    fn the_target_acknowledges_adjusted_numbers(start: [u32; 2], offset in 1 << 20..u32::MAX >> 1) {
        let mut wire = Wire::opening(start);
        wire.flow.seq_adjust.offsets.seq = offset;
        let answer = wire.segment(TARGET, SYN | ACK, 0);
        wire.inject(TARGET, answer);
        prop_assert!(!wire.state.has_any(State::ANSWERED));
        wire.inject(TARGET, Segment { ack: answer.ack.wrapping_add(offset), ..answer });
        prop_assert!(wire.state.has_any(State::ANSWERED));
    }
}
