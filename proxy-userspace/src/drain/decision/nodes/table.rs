//! What each node's witness has said of the marker, with running totals so that no tick has
//! to walk the nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::drain::decision::cluster_view::{NodeName, WitnessPod};

pub struct Node {
    pub witness: WitnessPod,
    pub state: NodeState,
    /// In how many of the marker's families it has seen it.
    pub seen: usize,
    /// Its next call, or the one under way. The answer to any other is out of date.
    pub turn: u64,
}

#[derive(Clone)]
pub enum NodeState {
    Unasked,
    /// The witness answers that it has not seen the marker.
    Lagging {
        since: Duration,
        detail: String,
    },
    /// No witness answers, or none runs.
    Silent {
        since: Duration,
        cause: String,
    },
    /// The node's rules stay applied, whatever becomes of its witness.
    Confirmed,
}

#[derive(Default)]
pub struct NodeTable {
    nodes: BTreeMap<NodeName, Node>,
    pub totals: Totals,
}

#[derive(Default)]
pub struct Totals {
    pub awaited: usize,
    pub exempt: usize,
    /// Both by the time since which they are so.
    pub lagging: BTreeSet<(Duration, NodeName)>,
    pub silent: BTreeSet<(Duration, NodeName)>,
}

impl Node {
    pub fn is_confirmed(&self) -> bool {
        matches!(self.state, NodeState::Confirmed)
    }

    pub fn is_awaited(&self) -> bool {
        !self.is_confirmed() && self.witness != WitnessPod::Exempt
    }
}

impl NodeState {
    /// Silence counts from its beginning, whatever its cause is now.
    pub fn silent(&self, now: Duration, cause: String) -> Self {
        match *self {
            Self::Silent { since, .. } => Self::Silent { since, cause },
            _ => Self::Silent { since: now, cause },
        }
    }

    pub fn lagging(&self, now: Duration, detail: String) -> Self {
        match *self {
            Self::Lagging { since, .. } => Self::Lagging { since, detail },
            _ => Self::Lagging { since: now, detail },
        }
    }
}

impl NodeTable {
    pub fn get(&self, name: &NodeName) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&NodeName, &Node)> {
        self.nodes.iter()
    }

    pub fn put(&mut self, name: NodeName, node: Node) {
        self.totals.awaited += usize::from(node.is_awaited());
        self.totals.exempt += usize::from(!node.is_awaited() && !node.is_confirmed());
        if let Some((set, since)) = self.totals.set_of(&node) {
            set.insert((since, name.clone()));
        }
        let replaced = self.nodes.insert(name, node);
        debug_assert!(replaced.is_none(), "a node is taken out before it changes");
    }

    pub fn take(&mut self, name: &NodeName) -> Option<Node> {
        let node = self.nodes.remove(name)?;
        self.totals.awaited -= usize::from(node.is_awaited());
        self.totals.exempt -= usize::from(!node.is_awaited() && !node.is_confirmed());
        if let Some((set, since)) = self.totals.set_of(&node) {
            set.remove(&(since, name.clone()));
        }
        Some(node)
    }
}

impl Totals {
    fn set_of(&mut self, node: &Node) -> Option<(&mut BTreeSet<(Duration, NodeName)>, Duration)> {
        match node.state {
            NodeState::Lagging { since, .. } => Some((&mut self.lagging, since)),
            NodeState::Silent { since, .. } => Some((&mut self.silent, since)),
            NodeState::Unasked | NodeState::Confirmed => None,
        }
    }
}
