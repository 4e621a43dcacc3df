//! Which nodes count, and where their witnesses are. No I/O.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
};

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::ResourceExt;

use crate::{
    drain::decision::cluster_view::{NodeList, WitnessPod},
    k8s::{
        objects::{Node, Pod, pod_template},
        watch::Table,
    },
    model::{Family, witness::DEFAULT_PORT},
};

const PORT_NAME: &str = "witness";

/// Which Pods are witnesses, and which nodes get one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub pod_selector: String,
    node_selector: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeInfo {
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
    pub fn of(daemon_set: &DaemonSet) -> Self {
        let selector = daemon_set.spec.as_ref().map(|spec| &spec.selector);
        let labels = selector
            .iter()
            .flat_map(|selector| &selector.match_labels)
            .flatten();
        let terms: Vec<_> = labels
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        Self {
            pod_selector: terms.join(","),
            node_selector: pod_template(daemon_set)
                .and_then(|pod| pod.node_selector.clone())
                .unwrap_or_default(),
        }
    }

    pub fn node_info(&self, node: &Node) -> NodeInfo {
        let labels = node.labels();
        NodeInfo {
            selected: (self.node_selector.iter())
                .all(|(key, value)| labels.get(key) == Some(value)),
            is_shut_down: node.is_shut_down(),
        }
    }
}

impl Witness {
    pub fn of(pod: &Pod, pod_ips: &[IpAddr]) -> Self {
        let is_reachable =
            |&ip: &IpAddr| pod_ips.iter().any(|&own| Family::of(own) == Family::of(ip));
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
pub fn build(node_infos: &Table<NodeInfo>, witnesses: &Table<Witness>, own: &str) -> NodeList {
    let mut best = HashMap::new();
    for witness in witnesses.values() {
        if let Some(address) = witness.address {
            let candidate = (witness.rank, address);
            let chosen = best.entry(&*witness.node).or_insert(candidate);
            *chosen = candidate.max(*chosen);
        }
    }
    let counted = (node_infos.iter()).filter(|(name, info)| !info.is_shut_down || *name == own);
    let nodes = counted.map(|(name, node_info)| {
        let witness = match best.get(&**name) {
            Some(&(_, address)) => WitnessPod::At(address),
            None if node_info.selected => WitnessPod::Missing,
            None => WitnessPod::Exempt,
        };
        (name.as_str().into(), witness)
    });
    NodeList {
        own: Some(own.into()),
        nodes: nodes.collect(),
    }
}
