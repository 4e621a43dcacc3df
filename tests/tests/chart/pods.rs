//! The workload and its Pod template.

use serde_json::json;

use crate::helm::{entry, render};

#[test]
fn a_change_to_services_leaves_the_pod_template_the_same() {
    for kind in ["DaemonSet", "Deployment"] {
        let none = render(json!({"kind": kind}));
        let two = render(json!({"kind": kind, "services": [entry("a", 9002), entry("b", 2)]}));
        assert_ne!(none.only("ConfigMap"), two.only("ConfigMap"));
        assert_eq!(none.pod(), two.pod());
    }
}

#[test]
fn a_new_table_size_rolls_the_pods_even_with_fixed_memory() {
    let with = |flows| {
        render(json!({"limits": {"flows": flows}, "resources": {"limits": {"memory": "1Gi"}}}))
    };
    assert_ne!(with(1000).pod(), with(2000).pod());
}

#[test]
fn both_kinds_surge_and_only_a_deployment_has_replicas() {
    let surge = json!({"maxSurge": "25%", "maxUnavailable": 0});
    let rendered = render(json!({"kind": "DaemonSet"}));
    let spec = &rendered.named("DaemonSet", "outfall")["spec"];
    assert_eq!(spec["updateStrategy"]["rollingUpdate"], surge);
    assert_eq!(spec.get("replicas"), None);
    for replicas in [json!(0), json!(3), json!(null)] {
        let rendered = render(json!({"kind": "Deployment", "replicas": replicas}));
        let spec = &rendered.only("Deployment")["spec"];
        assert_eq!(spec["strategy"]["rollingUpdate"], surge);
        assert_eq!(spec["replicas"], replicas);
    }
}

#[test]
fn the_grace_period_is_the_deadline_and_fifteen_seconds() {
    for (deadline, seconds) in [
        ("5m", 300),
        ("1m30s", 90),
        ("1.5h", 5400),
        ("1500ms", 2),
        ("1 hour 2 min", 3720),
        ("4w2d", 2_592_000),
    ] {
        let rendered = render(json!({"drain": {"deadline": deadline}}));
        let grace = &rendered.pod()["spec"]["terminationGracePeriodSeconds"];
        assert_eq!(grace, seconds + 15, "{deadline}");
        assert!(rendered.config()["drain"]["deadline"].is_string());
    }
}

#[test]
fn the_grace_period_outlasts_the_resets_of_the_largest_table() {
    let rendered = render(json!({"limits": {"flows": 1 << 24}}));
    assert_eq!(rendered.pod()["spec"]["terminationGracePeriodSeconds"], 677);
}

#[test]
fn memory_follows_the_table_unless_it_is_given() {
    let memory = |values| {
        let rendered = render(values);
        json!(["requests", "limits"].map(|key| &rendered.proxy()["resources"][key]["memory"]))
    };
    assert_eq!(memory(json!({})), json!(["218Mi", "840Mi"]));
    let large = json!({"limits": {"flows": 4_194_304}});
    assert_eq!(memory(large), json!(["1718Mi", "3840Mi"]));
    // A derived limit could be below this request.
    let given = json!({"resources": {"requests": {"memory": "1Gi"}}});
    assert_eq!(memory(given), json!(["1Gi", null]));
}

#[test]
fn each_choice_of_hook_is_rendered() {
    let hook = |choice| {
        let rendered = render(json!({"preStop": choice}));
        let proxy = rendered.proxy();
        let keeps = proxy["args"].to_string().contains("--keep-dataplane");
        (proxy["lifecycle"]["preStop"].clone(), keeps)
    };
    let exec = json!({"exec": {"command": ["/outfall", "drain", "--hook"]}});
    let http = json!({"httpGet": {"path": "/preshutdown?hook", "port": "http"}});
    assert_eq!(hook("exec"), (exec, false));
    assert_eq!(hook("httpGet"), (http, false));
    assert_eq!(hook("none"), (json!(null), true));
}

#[test]
fn another_http_port_reaches_the_gateway_and_its_hook() {
    let rendered = render(json!({"httpPort": 8080}));
    let proxy = rendered.proxy();
    let listen = json!({"name": "OUTFALL_LISTEN", "value": "[::]:8080"});
    assert!(proxy["env"].as_array().unwrap().contains(&listen));
    assert_eq!(
        proxy["ports"][0],
        json!({"name": "http", "containerPort": 8080})
    );
}

#[test]
fn a_tunnel_gets_its_container_and_volumes() {
    let tunnel = json!({"name": "tunnel", "image": "tunnel", "restartPolicy": "Always"});
    let volume = json!({"name": "keys", "secret": {"secretName": "keys"}});
    let mount = json!({"name": "keys", "mountPath": "/keys"});
    let rendered = render(json!({
        "extraInitContainers": [tunnel], "extraVolumes": [volume], "extraVolumeMounts": [mount],
    }));
    assert_eq!(rendered.pod()["spec"]["initContainers"][0], tunnel);
    assert_eq!(rendered.pod()["spec"]["volumes"][1], volume);
    assert_eq!(rendered.proxy()["volumeMounts"][1], mount);
}

#[test]
fn json_logs_reach_every_workload_and_the_default_adds_nothing() {
    let variable = json!({"name": "OUTFALL_LOG_FORMAT", "value": "json"});
    let on = json!({"enabled": true});
    for (format, expected) in [("text", 0), ("json", 4)] {
        let services = json!([entry("a", 1)]);
        let rendered = render(json!({
            "logFormat": format, "services": services, "operator": on, "agent": on, "witness": on,
        }));
        let workloads = rendered.all("DaemonSet").chain(rendered.all("Deployment"));
        let lists = workloads.map(|one| &one["spec"]["template"]["spec"]["containers"][0]["env"]);
        let having = lists.filter(|list| list.as_array().unwrap().contains(&variable));
        assert_eq!(having.count(), expected, "{format}");
    }
}
