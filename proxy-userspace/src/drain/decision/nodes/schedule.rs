//! Decides which witnesses are called now.
//!
//! A witness is called once for each family, and again only while its node lags or it is silent.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    time::Duration,
};

use super::table::NodeTable;
use crate::drain::decision::{CallId, cluster_view::NodeName};

/// Calls a second over all nodes, and how many may be saved up.
pub const RATE: f64 = 2500.0;
pub const BURST: f64 = 100.0;
/// Calls under way at once. Witnesses that were silent get only half.
pub const SLOTS: usize = 256;
/// The pause before a node is asked again grows by a millisecond for each node that is in the
/// same state, within these bounds.
const MIN_PAUSE: Duration = Duration::from_millis(200);
const MAX_PAUSE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct CallScheduler {
    /// Calls made so far.
    pub sent: u64,
    turns: u64,
    tokens: f64,
    polled_at: Duration,
    /// When each turn is due: for witnesses that were silent in the second queue.
    queues: [BinaryHeap<Reverse<(Duration, u64, NodeName)>>; 2],
    under_way: HashMap<CallId, InFlight>,
}

struct InFlight {
    node: NodeName,
    may_hang: bool,
}

/// How long a node rests while `peers` nodes are in its state.
pub fn pause(peers: usize) -> Duration {
    Duration::from_millis(peers as u64).clamp(MIN_PAUSE, MAX_PAUSE)
}

impl CallScheduler {
    /// Queues a call and returns its turn. It is made only if the node then still has that turn.
    pub fn plan(&mut self, node: NodeName, due: Duration, may_hang: bool) -> u64 {
        self.turns += 1;
        self.queues[usize::from(may_hang)].push(Reverse((due, self.turns, node)));
        self.turns
    }

    pub fn forget_plans(&mut self) {
        self.queues = Default::default();
    }

    /// Frees the slot of a call that has ended.
    pub fn complete(&mut self, id: CallId) -> Option<NodeName> {
        self.under_way.remove(&id).map(|sent| sent.node)
    }

    /// The calls to make now. The one that has been due longest goes first.
    pub fn poll(&mut self, now: Duration, table: &NodeTable) -> Vec<(CallId, NodeName)> {
        let passed = now.saturating_sub(self.polled_at).as_secs_f64();
        self.polled_at = now;
        self.tokens = (self.tokens + passed * RATE).min(BURST);

        let mut hanging_slots = self.under_way.values().filter(|sent| sent.may_hang).count();
        let mut calls = Vec::new();
        while self.tokens >= 1.0 && self.under_way.len() < SLOTS {
            let open = if hanging_slots < SLOTS / 2 { 2 } else { 1 };
            let heads = (0..open).filter_map(|at| Some((self.queues[at].peek()?.0.0, at)));
            let Some((_, at)) = heads.min().filter(|&(due, _)| due <= now) else {
                break;
            };
            let next = self.queues[at].pop().map(|Reverse(next)| next);
            let current =
                |(_, turn, node): &_| table.get(node).is_some_and(|entry| entry.turn == *turn);
            let Some((_, turn, node)) = next.filter(current) else {
                continue;
            };
            self.tokens -= 1.0;
            self.sent += 1;
            hanging_slots += at;
            calls.push((CallId(turn), node.clone()));
            let may_hang = at == 1;
            self.under_way
                .insert(CallId(turn), InFlight { node, may_hang });
        }
        calls
    }
}
