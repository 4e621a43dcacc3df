//! What this member may do with the floating addresses, and until when.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::{
    flow::{Direction, Ending, Flow, State},
    maps::Timeouts,
    reason::Reason,
    time::{Span, Tick},
};

/// The one entry of `LEASE`. It lapses by itself, so a dead or paused gateway holds no address.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Lease {
    pub flags: u32,
    pub until: Tick,
    /// From then on, no other member forwards, and this one has heard of all their flows.
    pub settled_at: Tick,
    /// The last takeover after a crash. A copy may have missed the packets just before it.
    pub took_over_at: Tick,
    /// Added to each SNAT port of the list: see [`super::PORT_SHARES`].
    pub share: u32,
    /// How long a closed connection keeps its SNAT port. It outlasts the lease.
    pub port_hold: Span,
    /// Of the owner whose flows the table holds. Only the next process reads it.
    pub epoch: u64,
}

impl Lease {
    /// Packets for the addresses are translated, and not dropped.
    pub const FORWARDS: u32 = 1;
    /// ARP, neighbour solicitations and ping are answered, and the node's own clients stay on it.
    pub const ANSWERS: u32 = 2;
    /// The flows are this member's to expire and to reset.
    pub const OWNS: u32 = 4;
    /// No standby would take over, so `until` does not count.
    pub const PERMANENT: u32 = 8;
    /// Known flows outlast the lease by this, while neighbours learn of the next owner.
    const AFTERWARDS: Span = Span::of(Duration::from_secs(1));

    #[inline(always)]
    const fn lasts(&self, flag: u32, extra: Span, now: Tick) -> bool {
        self.flags & flag != 0
            && (self.flags & Self::PERMANENT != 0 || now.since(self.until).0 <= extra.0)
    }

    /// Whether it has the flag, and has not lapsed.
    #[inline(always)]
    pub const fn grants(&self, flag: u32, now: Tick) -> bool {
        self.lasts(flag, Span(0), now)
    }

    #[inline(always)]
    pub const fn forwards_known_flows(&self, now: Tick) -> bool {
        self.lasts(Self::FORWARDS, Self::AFTERWARDS, now)
    }

    /// Whether a packet with no flow is known to have none on any other member.
    #[inline(always)]
    pub const fn is_settled(&self, now: Tick) -> bool {
        now.since(self.settled_at).0 != 0
    }

    /// Whether another member may have forwarded a packet of the flow since this one last did.
    #[inline(always)]
    pub const fn may_have_missed(&self, flow: &Flow, now: Tick) -> bool {
        now.since(flow.last_seen).0 >= now.since(self.settled_at).0
    }

    /// Whether the flow has been silent since a crash. If it was closed or could be dropped early by
    /// then, the last owner may have given its port to another.
    #[inline(always)]
    pub fn predates_crash(&self, flow: &Flow, now: Tick) -> bool {
        now.since(flow.last_seen) >= now.since(self.took_over_at)
    }

    /// How a live flow ends, if the crashed owner could have dropped it early. The replies to its
    /// port may be another client's, and nothing tells them apart.
    #[inline(always)]
    pub fn dropped_in_crash(
        &self,
        flow: &Flow,
        state: State,
        timeouts: &Timeouts,
        now: Tick,
    ) -> Option<Ending> {
        if !self.forwards_known_flows(now) || !self.predates_crash(flow, now) {
            return None;
        }
        flow.early_drop(state, flow.service, timeouts, self.took_over_at)
    }

    /// Why a packet with no flow stops. After a move, word of its flow may be on the way.
    #[inline(always)]
    pub const fn no_flow(&self, now: Tick) -> Reason {
        match self.is_settled(now) {
            true => Reason::NoFlow,
            false => Reason::Moving,
        }
    }

    /// Whether a closed floating flow must keep its SNAT port, because a standby may yet take over
    /// without having heard of the close. That one would send the next connection's replies to this
    /// client. A flow that is dropped early must yield its port at once, which
    /// [`Self::dropped_in_crash`] allows for.
    #[inline(always)]
    pub fn holds_port(&self, flow: &Flow, state: State, now: Tick) -> bool {
        self.flags & Self::PERMANENT == 0
            && state.has_any(State::indexed(Direction::REPLY))
            && state.ending() != Ending::EXPIRED
            && state.ending() != Ending::DISPLACED
            && now.since(flow.last_seen) < self.port_hold
    }

    /// Whether a flow has surely been silent for longer than `timeout`, on every member. Ages are
    /// replicated only now and then, so any member but a settled owner waits twice as long.
    #[inline(always)]
    pub fn has_expired(&self, flow: &Flow, timeout: Span, now: Tick) -> bool {
        let silence = now.since(flow.last_seen).min(now.since(self.took_over_at));
        let is_sure = self.grants(Self::OWNS, now) && self.is_settled(now);
        silence.0 >> u32::from(!is_sure) > timeout.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Tick {
        Tick::from_nanos(seconds * 1_000_000_000)
    }

    fn owner(flags: u32) -> Lease {
        Lease {
            flags: flags | Lease::FORWARDS | Lease::OWNS,
            until: at(100),
            settled_at: at(50),
            ..Lease::default()
        }
    }

    fn last_seen(seconds: u64) -> Flow {
        Flow {
            last_seen: at(seconds),
            ..Flow::default()
        }
    }

    #[test]
    fn it_lapses_unless_it_is_permanent() {
        let (lease, permanent) = (owner(0), owner(Lease::PERMANENT));
        assert!(lease.grants(Lease::OWNS, at(100)) && !lease.grants(Lease::ANSWERS, at(100)));
        assert!(!lease.grants(Lease::OWNS, at(101)) && lease.forwards_known_flows(at(101)));
        assert!(!lease.forwards_known_flows(at(102)));
        assert!(permanent.grants(Lease::OWNS, at(1_000_000)));
    }

    #[test]
    fn numbers_are_in_doubt_until_a_flow_has_been_seen_after_the_move() {
        let lease = owner(0);
        assert!(lease.may_have_missed(&last_seen(45), at(45)));
        assert!(lease.may_have_missed(&last_seen(49), at(90)));
        assert!(!lease.may_have_missed(&last_seen(51), at(90)));
    }

    #[test]
    fn a_closed_connection_keeps_its_port_only_while_a_standby_may_not_know() {
        let holds = |flags, state: u32, ending, seconds| {
            let lease = Lease {
                port_hold: Span::of(Duration::from_secs(2)),
                ..owner(flags)
            };
            let state = State(state | State::INDEXED).ended(ending);
            lease.holds_port(&last_seen(60), state, at(seconds))
        };
        let (answered, finished) = (State::ANSWERED, Ending::FINISHED);
        assert!(holds(0, answered, finished, 61));
        assert!(holds(0, answered, Ending::CUT, 61));
        assert!(!holds(0, answered, finished, 63));
        assert!(!holds(Lease::PERMANENT, answered, finished, 61));
        assert!(holds(0, 0, Ending::REFUSED, 61));
        assert!(!holds(0, answered, Ending::DISPLACED, 61));
        assert!(!holds(0, answered, Ending::EXPIRED, 61));
    }

    #[test]
    fn a_crash_ends_only_the_flows_that_could_be_dropped_early_by_then() {
        let timeouts = Timeouts {
            udp: Span::of(Duration::from_secs(20)),
            ..Timeouts::default()
        };
        let ending = |flags, seen| {
            let lease = Lease {
                flags,
                took_over_at: at(70),
                ..owner(0)
            };
            lease.dropped_in_crash(&last_seen(seen), State(0), &timeouts, at(99))
        };
        let endings = [49, 51, 71].map(|seen| ending(Lease::FORWARDS, seen));
        assert_eq!(endings, [Some(Ending::EXPIRED), None, None]);
        assert_eq!(ending(0, 49), None);
    }

    #[test]
    fn only_a_settled_owner_goes_by_the_plain_timeout() {
        let (flow, timeout) = (last_seen(60), Span::of(Duration::from_secs(20)));
        assert!(owner(0).has_expired(&flow, timeout, at(81)));
        assert!(!Lease::default().has_expired(&flow, timeout, at(99)));
        assert!(Lease::default().has_expired(&flow, timeout, at(101)));
        let after_a_crash = Lease {
            took_over_at: at(70),
            ..owner(0)
        };
        assert!(!after_a_crash.has_expired(&flow, timeout, at(89)));
    }
}
