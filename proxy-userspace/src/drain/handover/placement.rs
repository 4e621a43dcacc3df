//! Whether a DaemonSet would put a new Pod on a node.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Toleration};
use kube::ResourceExt;

use crate::k8s::objects::{Node, Taint};

/// What the DaemonSet controller tolerates for every Pod on the host's network, after the prefix
/// `node.kubernetes.io/`.
const ALWAYS_TOLERATED: [(&str, &str); 7] = [
    ("not-ready", "NoExecute"),
    ("unreachable", "NoExecute"),
    ("disk-pressure", "NoSchedule"),
    ("memory-pressure", "NoSchedule"),
    ("pid-pressure", "NoSchedule"),
    ("unschedulable", "NoSchedule"),
    ("network-unavailable", "NoSchedule"),
];

pub fn selects(pod: &PodSpec, node: &Node) -> bool {
    let required = pod.affinity.as_ref().and_then(|affinity| {
        let affinity = affinity.node_affinity.as_ref()?;
        (affinity.required_during_scheduling_ignored_during_execution).as_ref()
    });
    let mut labels = pod.node_selector.iter().flatten();
    (pod.node_name.is_none() || pod.node_name == node.metadata.name)
        && labels.all(|(key, value)| node.labels().get(key) == Some(value))
        && required.is_none_or(|selector| {
            selector
                .node_selector_terms
                .iter()
                .any(|term| fits(term, node))
        })
}

pub fn tolerates(pod: &PodSpec, node: &Node) -> bool {
    node.taints().iter().all(|taint| {
        let name = taint.key.strip_prefix("node.kubernetes.io/");
        taint.effect == "PreferNoSchedule"
            || name.is_some_and(|name| ALWAYS_TOLERATED.contains(&(name, &taint.effect)))
            || pod
                .tolerations
                .iter()
                .flatten()
                .any(|toleration| covers(toleration, taint))
    })
}

/// A term with no requirement fits no node.
fn fits(term: &NodeSelectorTerm, node: &Node) -> bool {
    let labels = term.match_expressions.iter().flatten();
    let labels = labels.map(|label| holds(label, node.labels().get(&label.key)));
    let fields = term.match_fields.iter().flatten();
    let fields = fields
        .map(|field| field.key == "metadata.name" && holds(field, node.metadata.name.as_ref()));
    labels.chain(fields).reduce(|a, b| a && b) == Some(true)
}

fn holds(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.contains(value));
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(values.first()));
    match &*requirement.operator {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

/// A toleration that runs out covers nothing, since the next Pod would soon go too.
fn covers(toleration: &Toleration, taint: &Taint) -> bool {
    let text = |field: &Option<String>| field.clone().unwrap_or_default();
    let allows = |field, actual: &str| ["", actual].contains(&&*text(field));
    let has_value = match &*text(&toleration.operator) {
        "Exists" => true,
        "" | "Equal" => text(&toleration.value) == taint.value,
        _ => false,
    };
    has_value
        && allows(&toleration.key, &taint.key)
        && allows(&toleration.effect, &taint.effect)
        && toleration.toleration_seconds.is_none()
}
