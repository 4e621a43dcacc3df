//! What people expect of any chart.

use std::{fs, os::unix::fs::symlink};

use serde_json::json;

use crate::{
    helm::{CHART, Rendered, entry, helm, render},
    refusals::refused,
};

#[test]
fn every_pod_takes_annotations_and_labels_and_can_leave_its_user_to_the_cluster() {
    let mesh = json!({"sidecar.istio.io/inject": "false"});
    let context = json!({"runAsUser": null, "runAsGroup": null, "seccompProfile": null});
    let pod = json!({"podAnnotations": mesh, "podLabels": mesh, "securityContext": context});
    let mut values = pod.clone();
    (values["witness"], values["operator"]) = (pod.clone(), pod);
    values["operator"]["enabled"] = json!(true);
    values["proxies"] = json!({"enabled": true});
    values["hostNetwork"] = json!(true);
    let rendered = render(values);
    let pods = Vec::from_iter(
        rendered
            .0
            .iter()
            .filter_map(|object| object["spec"].get("template")),
    );
    assert_eq!(pods.len(), 4);
    for pod in pods {
        for key in ["annotations", "labels"] {
            assert_eq!(
                pod["metadata"][key]["sidecar.istio.io/inject"], "false",
                "{pod}"
            );
        }
        let found = &pod["spec"]["containers"][0]["securityContext"];
        assert_eq!(found["readOnlyRootFilesystem"], true);
        let mut unset = context.as_object().unwrap().keys();
        assert!(unset.all(|key| found.get(key).is_none()), "{found}");
    }
}

#[test]
fn it_can_be_a_subchart_with_an_alias_and_a_condition() {
    let parent = tempfile::tempdir().unwrap();
    let dependency = json!({"name": "outfall", "version": "*", "alias": "myEgress", "condition": "myEgress.enabled"});
    let manifest = json!({"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": [dependency]});
    fs::write(parent.path().join("Chart.yaml"), manifest.to_string()).unwrap();
    fs::create_dir(parent.path().join("charts")).unwrap();
    symlink(CHART, parent.path().join("charts/outfall")).unwrap();
    let values = json!({"myEgress": {"enabled": true}, "global": {"team": "net"}});
    let output = helm(
        &["template", "site", parent.path().to_str().unwrap()],
        &values,
    );
    Rendered::parse(output).named("Deployment", "site-myegress");
}

#[test]
fn null_turns_an_optional_part_off_and_a_tag_may_be_a_number() {
    let rendered = render(json!({
        "monitoring": null, "witness": null, "networkPolicy": null, "operator": null, "agent": null,
        "proxies": null, "kind": null, "checksPort": null, "image": {"tag": 20_260_101},
    }));
    assert_eq!(rendered.proxy()["image"], "localhost/outfall:20260101");
}

#[test]
fn no_value_makes_an_object_that_the_api_server_refuses() {
    let values =
        json!({"monitoring": {"serviceMonitor": {"enabled": true}}, "minReadySeconds": 900});
    let rendered = Rendered::parse(helm(&["template", "7.up", CHART], &values));
    rendered.service("o7-up-outfall-metrics");
    assert_eq!(
        rendered.only("Deployment")["spec"]["progressDeadlineSeconds"],
        1500
    );
    let class = render(json!({"fullnameOverride": "system-egress"}));
    assert_eq!(
        class.only("PriorityClass")["metadata"]["name"],
        "outfall-system-egress.egress"
    );

    let with = |options| {
        let mut service = entry("db", 1);
        service["service"] = options;
        json!({"services": [service]})
    };
    let both = json!({"ipFamilyPolicy": "SingleStack", "ipFamilies": ["IPv4", "IPv6"]});
    refused(with(both), &["ipFamilyPolicy"]);
    refused(with(json!({"clusterIP": "10.96.0.300"})), &["clusterIP"]);
    refused(
        json!({"serviceAccount": {"name": "My_Account"}}),
        &["serviceAccount"],
    );
}
