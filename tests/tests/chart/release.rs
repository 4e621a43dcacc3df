//! The release as a whole.

use std::{fs, path::Path};

use serde_json::json;

use crate::helm::{CHART, Rendered, entry, helm, render, template};

#[test]
fn lint_passes_with_the_defaults_and_with_each_kind() {
    let daemon_set = json!({"kind": "DaemonSet", "services": [entry("db", 5432)]});
    for values in [json!({}), daemon_set] {
        helm(&["lint", "--strict", CHART], &values).success();
    }
}

#[test]
fn a_render_depends_on_nothing_but_its_input() {
    let entries: Vec<_> = (1..9).map(|n| entry(&format!("db{n}"), n)).collect();
    let values = json!({"services": entries, "podLabels": {"a": "1", "b": "2", "c": "3"}});
    assert_eq!(template(&values).success(), template(&values).success());

    // Without a cluster `lookup` finds nothing each time, so the comparison would miss it.
    let mut paths = vec![Path::new(CHART).join("templates")];
    while let Some(path) = paths.pop() {
        if let Ok(directory) = fs::read_dir(&path) {
            paths.extend(directory.map(|entry| entry.unwrap().path()));
            continue;
        }
        let text = fs::read_to_string(&path).unwrap();
        let mut words = text.split(|c: char| !c.is_alphanumeric());
        let banned = words.find(|word| ["lookup", "now", "IsInstall", "Revision"].contains(word));
        assert_eq!(banned, None, "in {}", path.display());
    }
}

#[test]
fn the_image_has_the_version_of_the_workspace() {
    let image = concat!("localhost/outfall:", env!("CARGO_PKG_VERSION"));
    assert_eq!(render(json!({})).proxy()["image"], image);
}

#[test]
fn without_witnesses_the_roles_only_read_but_for_events() {
    let rendered = render(json!({"witness": {"enabled": false}}));
    let read = ["get", "list", "watch"];
    assert_eq!(
        rendered.only("Role")["rules"],
        json!([
            {"apiGroups": [""], "resources": ["pods"], "verbs": read},
            {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": ["outfall"], "verbs": read},
            {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]},
        ])
    );
    assert_eq!(
        rendered.only("ClusterRole")["rules"],
        json!([
            {"apiGroups": [""], "resources": ["nodes"], "verbs": read},
            {"apiGroups": ["apps"], "resources": ["daemonsets"], "resourceNames": ["cilium", "kube-router"], "verbs": ["list"]},
        ])
    );
}

#[test]
fn without_the_node_role_every_object_is_in_the_namespace() {
    let rendered = render(json!({"rbac": {"nodes": false}, "services": [entry("db", 1)]}));
    rendered.only("RoleBinding");
    for object in &rendered.0 {
        assert_eq!(object["metadata"]["namespace"], "egress", "{object}");
    }
}

#[test]
fn releases_in_two_namespaces_share_no_cluster_role() {
    let role = |release, namespace| {
        let output = helm(&["template", release, CHART, "-n", namespace], &json!({}));
        Rendered::parse(output).only("ClusterRole")["metadata"]["name"].clone()
    };
    assert_ne!(role("outfall", "a"), role("outfall", "b"));
    assert_ne!(role("outfall-a", "b"), role("outfall", "a-b"));
}

#[test]
fn each_kind_gets_a_budget_that_kubernetes_can_compute() {
    let budget = |values| {
        let rendered = render(values);
        let spec = &rendered.only("PodDisruptionBudget")["spec"];
        json!([spec["minAvailable"], spec["maxUnavailable"]])
    };
    assert_eq!(budget(json!({"kind": "DaemonSet"})), json!([1, null]));
    assert_eq!(budget(json!({"kind": "Deployment"})), json!([null, 1]));
    let half = json!({"kind": "Deployment", "podDisruptionBudget": {"minAvailable": "50%"}});
    assert_eq!(budget(half), json!(["50%", null]));
}

#[test]
fn a_users_text_stays_text() {
    for text in [
        "{{ .Release.Name }}",
        "a\n---\nkind: Secret\n",
        "\"é: #%s",
        "no",
        "010",
    ] {
        let notes = json!({"note": text});
        let mut service = entry("no", 80);
        service["ports"][0]["appProtocol"] = json!(text);
        let rendered = render(json!({
            "services": [service],
            "service": {"annotations": notes},
            "commonLabels": notes,
            "podAnnotations": notes,
            "priorityClassName": text,
            "extraContainers": [{"name": "tunnel", "args": [text]}],
            "extraEnv": [{"name": "NOTE", "value": text}],
        }));
        let (service, pod) = (rendered.service("no"), rendered.pod());
        for found in [
            &service["metadata"]["annotations"]["note"],
            &service["metadata"]["labels"]["note"],
            &service["spec"]["ports"][0]["appProtocol"],
            &pod["metadata"]["annotations"]["note"],
            &pod["spec"]["priorityClassName"],
            &pod["spec"]["containers"][1]["args"][0],
            &rendered.proxy()["env"].as_array().unwrap().last().unwrap()["value"],
        ] {
            assert_eq!(found, text);
        }
        assert_eq!(rendered.all("Secret").count(), 0);
    }
}
