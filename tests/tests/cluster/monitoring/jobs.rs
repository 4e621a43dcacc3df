//! The lab has no Prometheus operator, so this stores its kinds, and writes the jobs that it would.

use outfall_tests::cluster::Cluster;
use serde_json::{Value, json};

const OPERATOR: &str = "monitoring.coreos.com";

/// Lets the API store the operator's kinds, with any content.
pub fn define_the_operators_kinds(cluster: &Cluster) {
    let definitions = ["ServiceMonitor", "PodMonitor", "PrometheusRule"].map(|kind| {
        let plural = format!("{}s", kind.to_lowercase());
        let anything = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{OPERATOR}")},
            "spec": {
                "group": OPERATOR,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": anything}}],
            },
        })
    });
    let list = json!({"apiVersion": "v1", "kind": "List", "items": definitions});
    cluster.apply(&list.to_string());
    cluster.feed(
        "kubectl",
        "wait --for=condition=Established --filename=-",
        &list.to_string(),
    );
}

/// The release's objects of one of those kinds, by its plural.
pub fn stored(cluster: &Cluster, kinds: &str) -> Vec<Value> {
    let namespace = cluster.namespace();
    let list = cluster.api(&format!(
        "/apis/{OPERATOR}/v1/namespaces/{namespace}/{kinds}"
    ));
    list.unwrap()["items"].as_array().unwrap().clone()
}

/// A scrape config for each of the release's monitors.
pub fn jobs(cluster: &Cluster) -> Vec<Value> {
    let (services, pods) = (
        stored(cluster, "servicemonitors"),
        stored(cluster, "podmonitors"),
    );
    let of_services = services.iter().map(of_service_monitor);
    of_services.chain(pods.iter().map(of_pod_monitor)).collect()
}

fn of_service_monitor(monitor: &Value) -> Value {
    let endpoint = &monitor["spec"]["endpoints"][0];
    let mut steps = selecting("service", monitor);
    steps.extend([
        keep("endpoint_port_name", &endpoint["port"]),
        copy("service", "service_name"),
        copy("job", "service_name"),
    ]);
    job("endpoints", monitor, endpoint, steps)
}

fn of_pod_monitor(monitor: &Value) -> Value {
    let endpoint = &monitor["spec"]["podMetricsEndpoints"][0];
    let mut steps = selecting("pod", monitor);
    steps.push(keep("pod_container_port_name", &endpoint["port"]));
    job("pod", monitor, endpoint, steps)
}

/// The operator's own target labels come first, and then the monitor's relabelings.
fn job(role: &str, monitor: &Value, endpoint: &Value, mut steps: Vec<Value>) -> Value {
    steps.extend([
        json!({"action": "drop", "source_labels": source("pod_phase"), "regex": "Failed|Succeeded"}),
        copy("namespace", "namespace"),
        copy("pod", "pod_name"),
        copy("container", "pod_container_name"),
        json!({"target_label": "endpoint", "replacement": endpoint["port"]}),
    ]);
    let own = (endpoint["relabelings"].to_string())
        .replace("targetLabel", "target_label")
        .replace("sourceLabels", "source_labels");
    steps.extend(serde_json::from_str::<Vec<Value>>(&own).unwrap());
    json!({
        "job_name": format!("{role}/{}", monitor["metadata"]["name"].as_str().unwrap()),
        "kubernetes_sd_configs": [{"role": role}],
        "relabel_configs": steps,
    })
}

fn selecting(object: &str, monitor: &Value) -> Vec<Value> {
    let selector = &monitor["spec"]["selector"];
    let labels = selector["matchLabels"].as_object().unwrap().iter();
    let labels = labels.map(|(label, value)| keep(&format!("{object}_label_{label}"), value));
    let terms = selector["matchExpressions"]
        .as_array()
        .into_iter()
        .flatten();
    let terms = terms.map(|term| {
        assert_eq!(term["operator"], "Exists");
        let label = term["key"].as_str().unwrap();
        keep(&format!("{object}_labelpresent_{label}"), &json!("true"))
    });
    labels.chain(terms).collect()
}

fn source(name: &str) -> [String; 1] {
    [format!("__meta_kubernetes_{name}").replace(['.', '/'], "_")]
}

fn keep(name: &str, value: &Value) -> Value {
    json!({"action": "keep", "source_labels": source(name), "regex": value})
}

fn copy(label: &str, name: &str) -> Value {
    json!({"target_label": label, "source_labels": source(name)})
}
