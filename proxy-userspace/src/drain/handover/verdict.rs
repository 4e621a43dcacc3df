//! Whether the datapath has a next process, as a function of what the API shows.

use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Namespace};

use super::placement::{selects, tolerates};
use crate::k8s::objects::{Node, Pod, pod_template};

/// Why there may be no next process.
pub type Doubt = String;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The container is replaced for its new image.
    NewImage,
    /// Nothing shows that more than the container goes, as after a failed liveness probe.
    Restart,
    /// The DaemonSet will put another Pod on this node's network.
    Replacement,
}

/// kubelet marks a Pod that it evicts, or stops for a shutdown, only once its containers have
/// ended. So unless a new image explains the stop, the node must show no sign of either.
pub fn of_a_living_pod(
    pod: &Pod,
    has_new_image: bool,
    node: Result<Node, Doubt>,
) -> Result<Verdict, Doubt> {
    if let Some(reason) = pod.disruption() {
        return Err(disrupted(reason));
    }
    if pod.controller("Node").is_some() {
        return Err("the API does not show whether a static Pod stays".into());
    }
    if !pod.always_restarts() {
        return Err("the Pod may end with its container".into());
    }
    match node {
        Ok(node) if !node.is_ready() => Err(NOT_READY.into()),
        _ if has_new_image => Ok(Verdict::NewImage),
        node => check_pressure(&node?).map(|()| Verdict::Restart),
    }
}

/// For a Pod on the host's network.
pub fn of_a_deleted_pod(
    pod: &Pod,
    node: &Node,
    set: &DaemonSet,
    namespace: &Namespace,
) -> Result<Verdict, Doubt> {
    let owner = pod.controller("DaemonSet");
    let is_owner = owner.is_some_and(|owner| Some(&owner.uid) == set.metadata.uid.as_ref());
    let template = pod_template(set).ok_or("the Pod's DaemonSet has no template")?;
    let doubt = if !is_owner || set.metadata.deletion_timestamp.is_some() {
        "the Pod's DaemonSet is deleted"
    } else if namespace.metadata.deletion_timestamp.is_some() {
        // Its Pods can go before its DaemonSets, and no new one is admitted.
        "the namespace is deleted"
    } else if template.host_network != Some(true) {
        "the next Pod will not be on the host's network"
    } else if node.is_leaving() {
        "the node is being removed"
    } else if !node.is_ready() {
        NOT_READY
    } else if !selects(template, node) {
        "the DaemonSet no longer selects this node"
    } else if !tolerates(template, node) {
        "the DaemonSet does not tolerate this node's taints"
    } else {
        // An eviction through the API is a deletion like any other. A preemption takes the room.
        return match pod.disruption() {
            None | Some("EvictionByEvictionAPI") => {
                check_pressure(node).map(|()| Verdict::Replacement)
            }
            Some(reason) => Err(disrupted(reason)),
        };
    };
    Err(doubt.into())
}

const NOT_READY: &str = "the node is not ready, and may be shutting down";

fn disrupted(reason: &str) -> Doubt {
    format!("the Pod is the target of a disruption ({reason})")
}

fn check_pressure(node: &Node) -> Result<(), Doubt> {
    let doubt = |pressure| {
        Err(format!(
            "the node has {pressure}, so kubelet may evict or refuse a Pod"
        ))
    };
    node.pressure().map_or(Ok(()), doubt)
}
