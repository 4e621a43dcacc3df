//! The objects that a group owns, but for its ConfigMap. They go with it, by owner reference.

use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    roll::Size,
    template::{Inputs, Template},
};
use crate::operator::{
    api::ProxyGroup,
    names::{self, HTTP_PORT},
};

const METRICS: &str = "metrics";

/// A DaemonSet for a group with `perNode`, and else a StatefulSet of `replicas`. Unlike a
/// Deployment, both can leave it to the operator to replace a Pod.
pub fn workload(inputs: Inputs, template: &Template, replicas: u32) -> Value {
    let mut spec = json!({
        "selector": selector(inputs.group),
        "updateStrategy": {"type": "OnDelete"},
        "template": template.body,
    });
    if !inputs.group.spec.per_node {
        spec["replicas"] = replicas.into();
        spec["podManagementPolicy"] = "Parallel".into();
    }
    json!({"metadata": names::metadata(inputs.group, &inputs.settings.namespace), "spec": spec})
}

pub fn budget(group: &ProxyGroup, namespace: &str, size: Size) -> Value {
    // A DaemonSet has no scale, which `maxUnavailable` needs.
    let (bound, count) = match size {
        Size::Replicas(_) => ("maxUnavailable", 1),
        Size::Nodes(_) if group.spec.addresses.is_empty() => ("minAvailable", 1),
        // Any two Pods may be the owner and its standby.
        Size::Nodes(nodes) => ("minAvailable", nodes.max(2) - 1),
    };
    json!({
        "metadata": names::metadata(group, namespace),
        "spec": {
            bound: count,
            // A proxy that is not ready gets no new connection, and drains like any other.
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
            "selector": selector(group),
        },
    })
}

pub fn metrics_name(group: &ProxyGroup) -> String {
    names::suffixed(&group.name_any(), METRICS)
}

/// The Service to scrape, if the class asks for one.
pub fn metrics(inputs: Inputs) -> Option<Value> {
    let wanted = inputs
        .class
        .metrics
        .as_ref()
        .filter(|metrics| metrics.enabled)?;
    let mut metadata = names::suffixed_metadata(inputs.group, &inputs.settings.namespace, METRICS);
    let mut labels = wanted.labels.clone();
    labels.extend(metadata.labels.into_iter().flatten());
    metadata.labels = Some(labels);
    let port = inputs.http_port();
    Some(json!({
        "metadata": metadata,
        "spec": {
            "clusterIP": "None",
            // A second family would list each Pod twice.
            "ipFamilyPolicy": "SingleStack",
            // Keeps a draining Pod listed. No traffic and no drain probe goes this way.
            "publishNotReadyAddresses": true,
            "selector": names::selector(&inputs.group.name_any()),
            "ports": [{"name": "metrics", "protocol": "TCP", "port": port, "targetPort": HTTP_PORT}],
        },
    }))
}

fn selector(group: &ProxyGroup) -> Value {
    json!({"matchLabels": names::selector(&group.name_any())})
}
