//! What each node's witness has said of the marker, with the sums that spare a tick the list.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::model::survey::{NodeName, Post};

pub(super) struct Node {
    pub post: Post,
    pub word: Word,
    /// In how many of the marker's families it has seen it.
    pub seen: usize,
    /// Its next call, or the one under way. The answer to any other is out of date.
    pub turn: u64,
}

#[derive(Clone)]
pub(super) enum Word {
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
pub(super) struct Roll {
    nodes: BTreeMap<NodeName, Node>,
    pub sums: Sums,
}

#[derive(Default)]
pub(super) struct Sums {
    pub awaited: usize,
    pub exempt: usize,
    /// Both by the time since which they are so.
    pub lagging: BTreeSet<(Duration, NodeName)>,
    pub silent: BTreeSet<(Duration, NodeName)>,
}

impl Node {
    pub fn is_confirmed(&self) -> bool {
        matches!(self.word, Word::Confirmed)
    }

    pub fn is_awaited(&self) -> bool {
        !self.is_confirmed() && self.post != Post::Exempt
    }
}

impl Word {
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

impl Roll {
    pub fn get(&self, name: &NodeName) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&NodeName, &Node)> {
        self.nodes.iter()
    }

    pub fn put(&mut self, name: NodeName, node: Node) {
        self.sums.awaited += usize::from(node.is_awaited());
        self.sums.exempt += usize::from(!node.is_awaited() && !node.is_confirmed());
        if let Some((set, since)) = self.sums.set_of(&node) {
            set.insert((since, name.clone()));
        }
        let replaced = self.nodes.insert(name, node);
        debug_assert!(replaced.is_none(), "a node is taken out before it changes");
    }

    pub fn take(&mut self, name: &NodeName) -> Option<Node> {
        let node = self.nodes.remove(name)?;
        self.sums.awaited -= usize::from(node.is_awaited());
        self.sums.exempt -= usize::from(!node.is_awaited() && !node.is_confirmed());
        if let Some((set, since)) = self.sums.set_of(&node) {
            set.remove(&(since, name.clone()));
        }
        Some(node)
    }
}

impl Sums {
    fn set_of(&mut self, node: &Node) -> Option<(&mut BTreeSet<(Duration, NodeName)>, Duration)> {
        match node.word {
            Word::Lagging { since, .. } => Some((&mut self.lagging, since)),
            Word::Silent { since, .. } => Some((&mut self.silent, since)),
            Word::Unasked | Word::Confirmed => None,
        }
    }
}
