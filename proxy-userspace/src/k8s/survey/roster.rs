//! Which nodes count, and where their witnesses are. No I/O.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
};

use super::objects::DaemonSet;
use crate::{
    k8s::{
        mirror::Table,
        objects::{Node, Object, Pod},
    },
    model::{
        Family,
        survey::{Post, Roster},
        witness::DEFAULT_PORT,
    },
};

const PORT_NAME: &str = "witness";

/// Which Pods are witnesses, and which nodes get one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub pod_selector: String,
    node_selector: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    selected: bool,
    is_shut_down: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Witness {
    node: String,
    address: Option<SocketAddr>,
    /// Of two on one node, the greater is asked: one that is ready, else one that stays.
    rank: (bool, bool),
}

impl Placement {
    pub fn of(DaemonSet { spec, .. }: &DaemonSet) -> Self {
        let labels = spec.selector.match_labels.iter();
        let terms: Vec<_> = labels.map(|(key, it)| format!("{key}={it}")).collect();
        Self {
            pod_selector: terms.join(","),
            node_selector: spec.template.spec.node_selector.clone(),
        }
    }

    pub fn member(&self, node: &Node) -> Member {
        let labels = &node.metadata().labels;
        Member {
            selected: (self.node_selector.iter()).all(|(key, it)| labels.get(key) == Some(it)),
            is_shut_down: node.is_shut_down(),
        }
    }
}

impl Witness {
    pub fn of(pod: &Pod, pod_ips: &[IpAddr]) -> Self {
        let is_reachable =
            |&ip: &IpAddr| pod_ips.iter().any(|&it| Family::of(it) == Family::of(ip));
        let port = pod.port_named(PORT_NAME).unwrap_or(DEFAULT_PORT);
        Self {
            node: pod.spec.node_name.clone(),
            address: pod
                .addresses()
                .find(is_reachable)
                .map(|ip| (ip, port).into()),
            rank: (
                pod.takes_traffic(),
                pod.metadata.deletion_timestamp.is_none(),
            ),
        }
    }
}

/// A node that is NotReady counts, since its Pods may go on using rules that no longer change.
/// This Pod runs, so its `own` node counts whatever its taints say.
pub fn draw_up(members: &Table<Member>, witnesses: &Table<Witness>, own: &str) -> Roster {
    let mut best = HashMap::new();
    for witness in witnesses.values() {
        if let Some(address) = witness.address {
            let candidate = (witness.rank, address);
            let chosen = best.entry(&*witness.node).or_insert(candidate);
            *chosen = candidate.max(*chosen);
        }
    }
    let counted = (members.iter()).filter(|(name, it)| !it.is_shut_down || *name == own);
    let nodes = counted.map(|(name, member)| {
        let post = match best.get(&**name) {
            Some(&(_, address)) => Post::At(address),
            None if member.selected => Post::Vacant,
            None => Post::Exempt,
        };
        (name.as_str().into(), post)
    });
    Roster {
        own: Some(own.into()),
        nodes: nodes.collect(),
    }
}
