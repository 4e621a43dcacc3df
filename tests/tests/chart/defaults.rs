//! What keeps a release safe on a cluster that others use too.

use outfall_tests::cluster::Operator;
use serde_json::{Value, json};

use crate::{
    helm::{CHART, Rendered, entry, helm, render},
    refusals::refused,
};

#[test]
fn the_proxies_are_a_deployment_unless_they_are_on_the_hosts_network() {
    render(json!({})).named("Deployment", "outfall");
    render(json!({"hostNetwork": true})).named("DaemonSet", "outfall");
}

#[test]
fn beside_the_operator_proxies_run_only_for_services_or_on_request() {
    let has_proxies = |mut values: Value| {
        values["operator"] = json!({"enabled": true});
        let is_proxy =
            |object: &Value| object["metadata"]["labels"]["app.kubernetes.io/component"] == "proxy";
        render(values).0.iter().any(is_proxy)
    };
    assert!(!has_proxies(json!({})));
    assert!(has_proxies(json!({"services": [entry("db", 1)]})));
    assert!(has_proxies(json!({"proxies": {"enabled": true}})));
}

#[test]
fn the_default_account_gets_no_rights() {
    refused(
        json!({"serviceAccount": {"create": false}}),
        &["serviceAccount.name", "`default`"],
    );
    let without = render(json!({"serviceAccount": {"create": false}, "rbac": {"create": false}}));
    assert_eq!(without.all("RoleBinding").count(), 0);
}

#[test]
fn proxies_and_witnesses_have_a_priority_class() {
    let witness = |rendered: &Rendered| {
        rendered.named("DaemonSet", "outfall-witness")["spec"]["template"]["spec"]["priorityClassName"]
            .clone()
    };
    let (own, operator) = (render(json!({})), render(Operator::values()));
    for rendered in [&own, &operator] {
        assert_eq!(
            witness(rendered),
            rendered.only("PriorityClass")["metadata"]["name"]
        );
    }
    assert_eq!(own.pod()["spec"]["priorityClassName"], witness(&own));
    let given = render(json!({"priorityClassName": "high"}));
    assert_eq!(
        (witness(&given), given.all("PriorityClass").count()),
        (json!("high"), 0)
    );
}

#[test]
fn a_network_policy_opens_the_listen_ports_and_keeps_the_http_port_to_its_readers() {
    assert_eq!(render(json!({})).all("NetworkPolicy").count(), 0);
    let prometheus = json!({"namespaceSelector": {"matchLabels": {"team": "monitoring"}}});
    let policy = json!({"enabled": true, "monitoringFrom": [prometheus]});
    let rendered = render(json!({"services": [entry("db", 5432)], "networkPolicy": policy}));
    let spec = &rendered.only("NetworkPolicy")["spec"];
    let rules = spec["ingress"].as_array().unwrap();
    let open = Vec::from_iter(rules.iter().filter(|rule| rule["from"].is_null()));
    let targets = rendered.service("db")["spec"]["ports"]
        .as_array()
        .unwrap()
        .iter();
    let targets =
        targets.map(|port| json!({"protocol": port["protocol"], "port": port["targetPort"]}));
    assert_eq!(open, [&json!({"ports": Value::from_iter(targets)})]);
    assert_eq!(rules[1]["ports"][0]["port"], "http");
    assert_eq!(
        rules[1]["from"],
        json!([{"podSelector": spec["podSelector"]}, prometheus])
    );
    refused(
        json!({"networkPolicy": policy, "hostNetwork": true}),
        &["firewall"],
    );
}

#[test]
fn an_older_kubernetes_gets_no_operator_and_no_right_that_it_could_not_narrow() {
    let on = |version, values| {
        helm(
            &["template", "outfall", CHART, "--kube-version", version],
            &values,
        )
    };
    let said = on("1.30.9-eks-1", Operator::values()).stderr;
    assert!(said.contains("needs Kubernetes 1.31"), "{said}");
    on("1.31.0-gke.1", Operator::values()).success();

    let old = Rendered::parse(on("1.29.0", json!({"kind": "DaemonSet"})));
    assert_eq!(old.all("ValidatingAdmissionPolicy").count(), 0);
    assert!(!old.only("Role").to_string().contains("patch"));
    assert_eq!(
        old.proxy()["readinessProbe"]["httpGet"]["path"],
        "/servingz"
    );
}

#[test]
fn proxies_that_judge_cluster_ips_may_watch_every_service() {
    let may = |values, role| {
        let rules = render(values).named("ClusterRole", role)["rules"].clone();
        rules.as_array().unwrap().iter().any(|rule| {
            rule["resources"]
                .as_array()
                .unwrap()
                .contains(&json!("services"))
                && rule["verbs"] == json!(["list", "watch"])
        })
    };
    assert!(may(Operator::values(), "outfall-groups:egress"));
    assert!(may(json!({"hostNetwork": true}), "outfall:egress"));
    assert!(!may(json!({}), "outfall:egress"));
}

#[test]
fn the_status_key_is_the_pods_uid_which_the_service_monitor_sends() {
    let uid = json!({"fieldRef": {"fieldPath": "metadata.uid"}});
    let key = json!({"name": "OUTFALL_STATUS_KEY", "valueFrom": uid});
    let has_key = |values| {
        render(values).proxy()["env"]
            .as_array()
            .unwrap()
            .contains(&key)
    };
    assert!(has_key(json!({})) && has_key(json!({"monitoring": null})));
    assert!(!has_key(json!({"monitoring": {"public": true}})));

    let rendered = render(json!({"monitoring": {"serviceMonitor": {"enabled": true}}}));
    let steps = &rendered.only("ServiceMonitor")["spec"]["endpoints"][0]["relabelings"];
    let step = json!({"action": "replace", "targetLabel": "__param_key", "sourceLabels": ["__meta_kubernetes_pod_uid"]});
    assert!(steps.as_array().unwrap().contains(&step));
}
