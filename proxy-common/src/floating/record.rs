//! A flow on its way to another member, and what that member makes of it.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::{
    address::{Family, Protocol},
    flow::{Flow, Phase, State, Tuple, tcp::Tracker},
    maps::ServiceId,
    nat::SeqAdjust,
    time::{Span, Tick},
    tunnel::{Peer, Stamp},
};

/// More than replication's delay, by which the times of two members differ.
const CLEARLY_LATER: Span = Span::of(Duration::from_secs(1));

/// Its bytes are the protocol's, little-endian like the programs. A later release may only append.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Record {
    pub tuples: [Tuple; 2],
    bytes: [u64; 2],
    tcp: Tracker,
    seq_adjust: SeqAdjust,
    /// Ages, since the members' clocks have nothing in common.
    since_payload: Span,
    since_seen: Span,
    since_created: Span,
    /// The sender's number for the flow's Service and backend, which it has described before.
    pub backend: u32,
    state: u16,
    floating: u16,
    pub peer: Peer,
}

const _: () = assert!(
    size_of::<Record>() == 176,
    "other releases read these bytes"
);

impl Record {
    pub fn new(flow: &Flow, backend: u32, now: Tick) -> Self {
        Self {
            tuples: flow.tuples,
            bytes: flow.bytes,
            tcp: flow.tcp,
            seq_adjust: flow.seq_adjust,
            since_payload: now.since(flow.last_payload),
            since_seen: now.since(flow.last_seen),
            since_created: now.since(flow.created),
            backend,
            state: flow.state.without(State::INDEXED).0 as u16,
            floating: flow.floating,
            peer: flow.peer,
        }
    }

    /// False, with `flow` left as it was, if no member could have sent this.
    pub fn fill(&self, flow: &mut Flow, service: ServiceId, now: Tick) -> bool {
        let state = State(self.state.into()).without(State::INDEXED);
        let [original, reply] = &self.tuples;
        let is_sound = |tuple: &Tuple| {
            (matches!(tuple.protocol, Protocol::TCP | Protocol::UDP)
                || (original.zone != 0 && tuple.protocol == tuple.family.icmp()))
                && tuple.family == Family::of(tuple.source.into())
                && tuple.family == Family::of(tuple.destination.into())
        };
        if self.floating == 0
            || reply.zone != 0
            || !(state.is_live() || state.phase() == Phase::CLOSED)
            || !(is_sound(original) && is_sound(reply) && original.protocol == reply.protocol)
        {
            return false;
        }
        (flow.state, flow.service, flow.floating) = (state, service, self.floating);
        (flow.tuples, flow.bytes) = (self.tuples, self.bytes);
        (flow.tcp, flow.seq_adjust, flow.peer) = (self.tcp, self.seq_adjust, self.peer);
        flow.last_payload = now.before(self.since_payload);
        flow.last_seen = now.before(self.since_seen);
        flow.created = now.before(self.since_created);
        true
    }
}

/// Whether a copy is of the same connection as the `holder` of its original tuple, which is in `state`.
/// One with packets well after the holder's close is not: a SYN has taken over a flow that seemed unanswered.
#[inline(always)]
pub fn is_same(copy: &Flow, holder: &Flow, state: State) -> bool {
    copy.floating == holder.floating
        && copy.reply() == holder.reply()
        && (state.is_live() || copy.last_seen.since(holder.last_seen) <= CLEARLY_LATER)
}

/// Whether another member's flow takes a tuple from its `holder` here, which is in `state`. A tuple
/// that a later connection has used proves the copy dead, also if that connection has closed.
#[inline(always)]
pub const fn displaces(copy: &Flow, holder: &Flow, state: State, now: Tick) -> bool {
    let (copy_age, holder_age) = (now.since(copy.last_seen).0, now.since(holder.last_seen).0);
    if state.is_live() {
        holder_age.saturating_sub(copy_age) > CLEARLY_LATER.0
    } else {
        copy_age.saturating_sub(holder_age) <= CLEARLY_LATER.0
    }
}

/// Adds what another member knows of a live flow, and returns the state that follows. Each may have
/// seen only some of the packets, so progress is never undone.
#[inline(always)]
pub fn merge(own: &mut Flow, state: State, other: &Flow, now: Tick) -> State {
    let is_later = |theirs: Tick, ours: Tick| now.since(theirs) <= now.since(ours);
    let is_ahead = other.state.has_any(State::ANSWERED) && !state.has_any(State::ANSWERED);
    if is_ahead || is_later(other.last_seen, own.last_seen) {
        (own.tcp.next, own.tcp.acked) = (other.tcp.next, other.tcp.acked);
        own.seq_adjust.last_stamp = other.seq_adjust.last_stamp;
        own.last_seen = other.last_seen;
    }
    if own.is_wrapped() && Stamp::is_later(other.peer.stamp, own.peer.stamp) {
        own.peer = other.peer;
    }
    if is_later(other.last_payload, own.last_payload) {
        own.last_payload = other.last_payload;
    }
    for at in 0..2 {
        own.bytes[at] = own.bytes[at].max(other.bytes[at]);
        own.tcp.window[at] = own.tcp.window[at].max(other.tcp.window[at]);
        own.tcp.window_scale[at] = own.tcp.window_scale[at].max(other.tcp.window_scale[at]);
    }
    let state = state.with(other.state.0 & State::PROGRESS);
    match other.state.phase() {
        Phase::CLOSED => state.ended(other.state.ending()),
        Phase::OPEN => state.in_phase(Phase::OPEN),
        _ => state,
    }
}

#[cfg(test)]
mod tests {
    use core::mem::offset_of;

    use super::*;
    use crate::flow::{Direction, Ending};

    fn at(seconds: u64) -> Tick {
        Tick::from_nanos(seconds << 30)
    }

    fn flow(state: State, seen: u64) -> Flow {
        let tuple = |from: &str, to: &str| {
            Tuple::new(Protocol::TCP, from.parse().unwrap(), to.parse().unwrap())
        };
        let mut flow = Flow {
            state,
            floating: 7,
            tuples: [
                tuple("10.0.0.7:40000", "192.0.2.50:5432"),
                tuple("[2001:db8::9]:443", "[2001:db8::50]:2000"),
            ],
            last_seen: at(seen),
            ..Flow::default()
        };
        flow.tcp.next = [seen as u32; 2];
        flow
    }

    const OPENING: State = State(0).in_phase(Phase::OPENING);
    const OPEN: State = State(State::ANSWERED).in_phase(Phase::OPEN);

    #[test]
    fn the_bytes_of_version_1_stay_where_they_are() {
        let offsets = [
            offset_of!(Tuple, destination),
            offset_of!(Tuple, source_port),
            offset_of!(Tuple, protocol),
            offset_of!(Record, bytes),
            offset_of!(Record, tcp.next),
            offset_of!(Record, tcp.acked),
            offset_of!(Record, tcp.window),
            offset_of!(Record, tcp.window_scale),
            offset_of!(Record, seq_adjust.last_stamp),
            offset_of!(Record, since_payload),
            offset_of!(Record, backend),
        ];
        assert_eq!(offsets, [16, 32, 36, 80, 96, 104, 112, 116, 128, 132, 144]);
    }

    #[test]
    fn a_flow_keeps_its_age_under_a_clock_that_has_only_just_started() {
        let (sent, mut got) = (flow(OPEN.with(State::INDEXED), 900), Flow::default());
        assert!(Record::new(&sent, 0, at(1000)).fill(&mut got, ServiceId(3), at(5)));
        assert_eq!(at(5).since(got.last_seen), at(1000).since(at(900)));
        assert_eq!((got.state, got.tuples), (OPEN, sent.tuples));
        assert!(!Record::default().fill(&mut got, ServiceId(3), at(5)));
    }

    #[test]
    fn a_copy_with_packets_well_after_a_close_is_another_connection() {
        let closed = OPEN.ended(Ending::FINISHED);
        for (state, expected) in [(OPEN, [true; 3]), (closed, [true, true, false])] {
            let same = |seen| is_same(&flow(OPEN, seen), &flow(state, 20), state);
            assert_eq!([17, 20, 23].map(same), expected);
        }
    }

    #[test]
    fn a_tuple_goes_to_the_flow_that_used_it_last_and_in_doubt_to_a_live_holder() {
        let closed = OPEN.ended(Ending::FINISHED);
        for (state, expected) in [(OPEN, [false, false, true]), (closed, [false, true, true])] {
            let wins = |seen| displaces(&flow(OPEN, seen), &flow(state, 20), state, at(30));
            assert_eq!([17, 20, 23].map(wins), expected);
        }
    }

    #[test]
    fn older_news_adds_its_progress_and_undoes_nothing() {
        let mut own = flow(OPEN.with(State::fin(Direction::REPLY)), 20);
        let (state, late) = (own.state, flow(OPENING, 10));
        assert_eq!(merge(&mut own, state, &late, at(30)), state);
        let other = flow(OPEN.with(State::fin(Direction::ORIGINAL)), 10);
        assert!(merge(&mut own, state, &other, at(30)).has_all(State::ANY_FIN));
        assert_eq!((own.last_seen, own.tcp.next), (at(20), [20; 2]));

        let closed = flow(OPEN.ended(Ending::CUT), 25);
        assert_eq!(
            merge(&mut own, state, &closed, at(30)).ending(),
            Ending::CUT
        );
        assert_eq!(own.tcp.next, [25; 2]);
    }
}
