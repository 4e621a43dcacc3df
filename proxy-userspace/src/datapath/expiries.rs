//! Tells both ends of a connection that has expired. One that only waits would never find out.
//! The same goes for the target of a wrapped flow that an agent has closed.

use proxy_common::{
    address::Protocol,
    flow::{Ending, Phase, Slot, State},
    maps::Timeouts,
    time::Tick,
};

use super::tunnel::wrap::is_abandoned;

/// The connections that have ended so between two scans of the table.
pub struct Expiries {
    since: Tick,
    until: Tick,
    timeouts: Timeouts,
    pub slots: Vec<Slot>,
}

impl Expiries {
    pub fn between(since: Tick, until: Tick, timeouts: Timeouts) -> Self {
        Self {
            since,
            until,
            timeouts,
            slots: Vec::new(),
        }
    }

    pub fn note(&mut self, slot: &Slot) {
        let flow = &slot.flow;
        let (state, ended) = (flow.state, flow.last_seen);
        // A handshake is left out. Its sender repeats it, and may have made its address up.
        let was_open = state.has_any(State::ANY_FIN)
            || (state.has_any(State::ANSWERED)
                && ended.since(flow.created) > self.timeouts.tcp_established);
        let is_untold = match state.ending() {
            Ending::EXPIRED => was_open,
            Ending::CUT => is_abandoned(flow),
            _ => false,
        };
        let age = self.until.since(ended);
        if state.phase() == Phase::CLOSED
            && is_untold
            && flow.protocol() == Protocol::TCP
            && state.has_all(State::INDEXED)
            && age <= self.until.since(self.since)
        {
            self.slots.push(*slot);
        }
    }
}

#[cfg(test)]
mod tests {
    use proxy_common::address::Port;

    use super::*;

    #[test]
    fn of_the_flows_that_were_cut_only_those_that_an_agent_closed_are_owed_a_reset() {
        let at = |seconds: u64| Tick::from_nanos(seconds * 1_000_000_000);
        let is_owed = |pod_mtu: u16, peer_port: u16, ended: Tick| {
            let mut slot = Slot::default();
            let flow = &mut slot.flow;
            (flow.tuples[0].protocol, flow.tuples[0].zone) = (Protocol::TCP, pod_mtu);
            (flow.peer.port, flow.last_seen) = (Port::new(peer_port), ended);
            flow.state = State(State::INDEXED).ended(Ending::CUT);
            let mut expiries = Expiries::between(at(10), at(20), Timeouts::default());
            expiries.note(&slot);
            !expiries.slots.is_empty()
        };
        assert!(is_owed(1500, 0, at(15)));
        assert!(
            !is_owed(1500, 0, at(5)) && !is_owed(1500, 50_000, at(15)) && !is_owed(0, 0, at(15))
        );
    }
}
