//! Follows a TCP connection from the segments that pass. It never decides whether a segment is
//! forwarded, only whether it is believed: one outside the window changes nothing.

use bytemuck::{Pod, Zeroable};

use super::{Direction, Ending, Flow, Phase, State};
use crate::time::Tick;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

/// A segment as it arrived, in host byte order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Segment {
    pub seq: u32,
    pub ack: u32,
    pub payload: u32,
    pub window: u16,
    pub flags: u8,
    /// The window scale option of a SYN.
    pub scale: u8,
}

impl Segment {
    #[inline(always)]
    pub const fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// Whether it asks for a new connection.
    #[inline(always)]
    pub const fn is_request(&self) -> bool {
        self.flags & (SYN | ACK | RST | FIN) == SYN
    }

    /// The sequence number after it.
    #[inline(always)]
    pub const fn end(&self) -> u32 {
        let controls = (self.flags & FIN) + ((self.flags & SYN) >> 1);
        self.seq
            .wrapping_add(self.payload)
            .wrapping_add(controls as u32)
    }
}

/// An entry of `PENDING_SYNS`: a SYN that came on a live flow, and waits for the target's answer.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PendingSyn {
    pub generation: u32,
    pub syn: Segment,
}

/// Where both peers stand, in the client's own sequence numbers. Arrays go by direction.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Tracker {
    /// The sequence number after the highest that was sent.
    pub next: [u32; 2],
    /// The highest acknowledgement that was sent.
    pub acked: [u32; 2],
    /// The widest window that was offered, before scaling.
    pub window: [u16; 2],
    pub window_scale: [u8; 2],
    pub zero: u16,
}

/// Whether a segment's options matter: they are to be adjusted, or kept for the port's next flow.
#[inline(always)]
pub const fn needs_options(segment: &Segment, state: State) -> bool {
    segment.has(SYN | FIN) || state.has_any(State::SEQ_ADJUSTED | State::ANY_FIN)
}

/// The target acknowledges adjusted numbers. This is the segment as the client will see it.
#[inline(always)]
const fn unadjusted(flow: &Flow, from: Direction, segment: &Segment) -> Segment {
    let offset = flow.seq_adjust.offsets.seq * from.index() as u32;
    Segment {
        ack: segment.ack.wrapping_sub(offset),
        ..*segment
    }
}

/// Whether `value` lies from `low` to `high` on the circle of sequence numbers.
#[inline(always)]
const fn within(value: u32, low: u32, high: u32) -> bool {
    value.wrapping_sub(low) <= high.wrapping_sub(low)
}

#[inline(always)]
const fn after(value: u32, other: u32) -> bool {
    (value.wrapping_sub(other) as i32) > 0
}

#[inline(always)]
const fn at_or_after(value: u32, other: u32) -> bool {
    (value.wrapping_sub(other) as i32) >= 0
}

/// Whether a SYN on an answered flow is another connection's, and no late copy of the flow's own.
#[inline(always)]
pub fn is_another_connection(flow: &Flow, syn: &Segment) -> bool {
    let (next, sent) = (flow.tcp.next[0], flow.bytes[0].min(1 << 20) as u32);
    !within(syn.seq, next.wrapping_sub(sent), next.wrapping_sub(1))
}

/// Whether the target's segment accepts this SYN.
#[inline(always)]
pub fn accepts(flow: &Flow, answer: &Segment, syn: &Segment) -> bool {
    let answer = unadjusted(flow, Direction::REPLY, answer);
    answer.flags & (SYN | ACK | RST) == SYN | ACK
        && within(answer.ack, syn.seq.wrapping_add(1), syn.end())
}

/// Takes in a segment of a live flow, and returns the state that follows.
#[inline(always)]
pub fn track(
    flow: &mut Flow,
    state: State,
    from: Direction,
    segment: &Segment,
    now: Tick,
) -> State {
    let segment = &unadjusted(flow, from, segment);
    if !state.has_any(State::ANSWERED) {
        return unanswered(flow, state, from, segment);
    }
    if segment.has(RST) {
        return reset(flow, state, from, segment);
    }
    if segment.flags & (SYN | ACK) != ACK {
        return state;
    }
    if !follow(flow, from, segment, now) {
        return state;
    }

    let (own, tcp) = (from.index(), &flow.tcp);
    let sent = tcp.next[from.opposite().index()];
    let mut state = state;
    let acks_all = !after(sent, segment.ack);
    if state.phase() == Phase::OPENING && from == Direction::ORIGINAL {
        state = state.in_phase(Phase::OPEN);
    }
    if segment.has(FIN) && segment.end() == tcp.next[own] {
        state = state.with(State::fin(from));
    }
    if acks_all && state.has_any(State::fin(from.opposite())) {
        state = state.with(State::fin_acked(from.opposite()));
    }
    if state.has_all(State::BOTH_FINS_ACKED) {
        return state.ended(Ending::FINISHED);
    }
    state
}

/// Whether the segment cannot change the state, so that [`track_steady`] may stand for [`track`].
#[inline(always)]
pub fn is_steady(state: State, segment: &Segment) -> bool {
    segment.flags & (SYN | ACK | RST | FIN) == ACK
        && state.phase() == Phase::OPEN
        && state.0 & (State::ANSWERED | State::ANY_FIN) == State::ANSWERED
}

/// Takes in a segment of an open flow that neither peer is closing.
#[inline(always)]
pub fn track_steady(flow: &mut Flow, from: Direction, segment: &Segment, now: Tick) {
    follow(flow, from, &unadjusted(flow, from, segment), now);
}

/// Moves the sender's numbers on. False if the segment is not to be believed.
#[inline(always)]
fn follow(flow: &mut Flow, from: Direction, segment: &Segment, now: Tick) -> bool {
    if !is_in_window(&flow.tcp, from, segment) {
        return false;
    }
    let (own, tcp) = (from.index(), &mut flow.tcp);
    let advances = after(segment.end(), tcp.next[own]);
    // An equal number is written too, since a processor cannot foresee whether it has moved.
    if at_or_after(segment.end(), tcp.next[own]) {
        tcp.next[own] = segment.end();
    }
    // A keepalive may repeat one old byte.
    if segment.payload + u32::from(advances) > 1 {
        flow.last_payload = now;
    }
    if at_or_after(segment.ack, tcp.acked[own]) {
        tcp.acked[own] = segment.ack;
    }
    if segment.window > tcp.window[own] {
        tcp.window[own] = segment.window;
    }
    true
}

#[inline(always)]
fn is_in_window(tcp: &Tracker, from: Direction, segment: &Segment) -> bool {
    let (own, peer) = (from.index(), from.opposite().index());
    let is_near = |value: u32, middle: u32, of: usize| {
        let room = (u32::from(tcp.window[of]) + 1) << (tcp.window_scale[of] & 15);
        within(value, middle.wrapping_sub(room), middle.wrapping_add(room))
    };
    is_near(segment.seq, tcp.acked[peer], peer) && is_near(segment.ack, tcp.next[peer], own)
}

/// Takes a segment's word for where both peers stand, as conntrack's liberal mode does. It is for
/// an answered flow whose packets have passed another member, and comes before [`track`].
#[inline(always)]
pub fn relearn(flow: &mut Flow, from: Direction, segment: &Segment) {
    let segment = &unadjusted(flow, from, segment);
    let (own, peer, tcp) = (from.index(), from.opposite().index(), &mut flow.tcp);
    if segment.has(RST) {
        (tcp.next[own], tcp.acked[peer]) = (segment.seq, segment.seq);
    } else if segment.flags & (SYN | ACK) == ACK && !is_in_window(tcp, from, segment) {
        (tcp.next[own], tcp.acked[peer]) = (segment.seq, segment.seq);
        (tcp.next[peer], tcp.acked[own]) = (segment.ack, segment.ack);
        // They may have grown unseen, and the next segments would then lie outside them.
        tcp.window = [u16::MAX; 2];
    }
}

/// A RST counts only among the bytes in flight, since the receiver takes no other (RFC 5961).
#[inline(always)]
fn reset(flow: &Flow, state: State, from: Direction, segment: &Segment) -> State {
    let (low, high) = (
        flow.tcp.acked[from.opposite().index()],
        flow.tcp.next[from.index()],
    );
    let high = if after(low, high) { low } else { high };
    if !within(segment.seq, low.wrapping_sub(1), high) {
        state
    } else if from == Direction::ORIGINAL {
        state.ended(Ending::CLIENT_RESET)
    } else {
        state.ended(Ending::TARGET_RESET)
    }
}

#[inline(always)]
fn unanswered(flow: &mut Flow, state: State, from: Direction, segment: &Segment) -> State {
    if from == Direction::ORIGINAL {
        if segment.is_request() {
            synchronize(flow, Direction::ORIGINAL, segment);
        } else if segment.has(RST) && state.has_any(State::CHALLENGED) {
            return state.ended(Ending::CLIENT_RESET);
        } else if segment.has(RST) {
            return reset(flow, state, from, segment);
        }
        return state;
    }
    let answers = segment.has(ACK) && within(segment.ack, flow.tcp.acked[1], flow.tcp.next[0]);
    match segment.flags & (SYN | RST) {
        RST if answers => state.ended(Ending::REFUSED),
        SYN if answers => {
            synchronize(flow, Direction::REPLY, segment);
            state.with(State::ANSWERED)
        }
        0 => state.with(State::CHALLENGED),
        _ => state,
    }
}

/// Takes in a SYN's numbers.
#[inline(always)]
pub fn synchronize(flow: &mut Flow, from: Direction, syn: &Segment) {
    let scale = syn.scale.min(14);
    flow.tcp.window_scale[from.index()] = scale;
    // A SYN's own window is never scaled.
    flow.tcp.window[from.index()] = syn.window >> scale;
    flow.tcp.next[from.index()] = syn.end();
    flow.tcp.acked[from.opposite().index()] = syn.seq.wrapping_add(1);
}

#[cfg(test)]
mod tests;
