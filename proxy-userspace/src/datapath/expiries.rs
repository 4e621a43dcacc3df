//! Tells both ends of a connection that has expired. One that only waits would never find out.

use proxy_common::{
    address::Protocol,
    flow::{Ending, Phase, Slot, State},
    maps::Timeouts,
    time::Tick,
};

/// The connections that have expired between two scans of the table.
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
        let age = self.until.since(ended);
        if state.phase() == Phase::CLOSED
            && state.ending() == Ending::EXPIRED
            && flow.protocol() == Protocol::TCP
            && state.has_all(State::INDEXED)
            && was_open
            && age <= self.until.since(self.since)
        {
            self.slots.push(*slot);
        }
    }
}
