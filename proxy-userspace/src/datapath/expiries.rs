//! Tells both ends of a connection that has expired. One that only waits would never find out.

use proxy_common::{
    address::Protocol,
    flow::Flow,
    state::{Ending, Phase, State},
    tables::Timeouts,
    time::Tick,
};

/// The connections that have expired between two scans of the table.
pub struct Expiries {
    since: Tick,
    until: Tick,
    timeouts: Timeouts,
    pub flows: Vec<Flow>,
}

impl Expiries {
    pub fn between(since: Tick, until: Tick, timeouts: Timeouts) -> Self {
        Self {
            since,
            until,
            timeouts,
            flows: Vec::new(),
        }
    }

    pub fn note(&mut self, flow: &Flow) {
        let (state, ended) = (flow.state, flow.last_seen);
        // A handshake is left out. Its sender repeats it, and may have made its address up.
        let was_open = state.has_any(State::ANY_FIN)
            || (state.has_any(State::ANSWERED)
                && ended.since(flow.created) > self.timeouts.tcp_established);
        let age = self.until.since(ended);
        if state.phase() == Phase::CLOSED
            && state.ending() == Ending::EXPIRED
            && flow.protocol == Protocol::TCP
            && state.has_all(State::BOTH_KEYS)
            && was_open
            && age <= self.until.since(self.since)
        {
            self.flows.push(*flow);
        }
    }
}
