//! The operator's part of the release.

use std::{fs, process::Command};

use outfall_tests::{Process, cluster::Operator, proxy::binary};
use serde_json::{Value, json};

use crate::helm::{CHART, Rendered, entry, helm, render, template};

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
}

fn operator_pod(rendered: &Rendered) -> &Value {
    &rendered.named("Deployment", "outfall-operator")["spec"]["template"]["spec"]
}

#[test]
fn the_charts_crds_are_those_of_the_rust_types() {
    let mut command = Command::new(binary());
    command.args(["operator", "crds"]);
    let copy = fs::read_to_string(format!("{CHART}/files/crds.yaml")).unwrap();
    assert!(
        Process::spawn(command).wait().success() == copy,
        "run `outfall operator crds > deploy/chart/files/crds.yaml`"
    );
}

#[test]
fn the_operator_only_adds_to_a_release() {
    let services = json!([entry("db", 5432)]);
    let without = render(json!({"services": services}));
    let with = render(json!({"services": services, "operator": {"enabled": true}}));
    assert!(without.0.iter().all(|object| with.0.contains(object)));
    assert_eq!(without.all("CustomResourceDefinition").count(), 0);
    assert_eq!(with.all("CustomResourceDefinition").count(), 3);
    assert_eq!(with.only("Deployment")["spec"]["replicas"], 2);
}

#[test]
fn a_release_can_have_the_operator_and_witnesses_alone() {
    helm(&["lint", "--strict", CHART], &Operator::values()).success();
    let rendered = render(Operator::values());
    for object in &rendered.0 {
        let component = &object["metadata"]["labels"]["app.kubernetes.io/component"];
        assert_ne!(component, "proxy", "{object}");
    }
    let args: Vec<_> = texts(&operator_pod(&rendered)["containers"][0]["args"]).collect();
    for (flag, object) in [
        ("witness-daemon-set", rendered.only("DaemonSet")),
        ("marker-service", rendered.only("Service")),
        (
            "service-account",
            rendered.named("ServiceAccount", "outfall-groups"),
        ),
    ] {
        let name = object["metadata"]["name"].as_str().unwrap();
        assert!(args.contains(&&*format!("--{flag}={name}")), "{args:?}");
    }
}

#[test]
fn a_release_in_which_nothing_would_serve_is_refused() {
    let mut with_services = Operator::values();
    with_services["services"] = json!([entry("db", 5432)]);
    for (values, cause) in [
        (with_services, "nothing would serve `services`"),
        (
            json!({"proxies": {"enabled": false}}),
            "set operator.enabled",
        ),
    ] {
        let said = template(&values).stderr;
        assert!(said.contains(cause), "{said}");
    }
}

#[test]
fn no_role_has_a_wildcard_or_reaches_secrets_or_rights() {
    let rendered = render(Operator::values());
    let roles: Vec<_> = rendered
        .all("Role")
        .chain(rendered.all("ClusterRole"))
        .collect();
    assert_eq!(roles.len(), 4);
    for rule in roles.iter().flat_map(|it| it["rules"].as_array().unwrap()) {
        let words = rule.as_object().unwrap().values().flat_map(texts);
        for word in words {
            let banned = [
                "*",
                "secrets",
                "serviceaccounts",
                "rbac.",
                "pods/",
                "impersonate",
            ];
            assert!(!banned.iter().any(|it| word.contains(it)), "{rule}");
        }
    }
}

#[test]
fn outside_its_namespace_the_operator_writes_only_services_and_statuses() {
    let rendered = render(Operator::values());
    let rules = rendered.named("ClusterRole", "outfall-operator:egress")["rules"].as_array();
    let writes =
        |rule: &&Value| texts(&rule["verbs"]).any(|it| !["get", "list", "watch"].contains(&it));
    let written = rules.unwrap().iter().filter(writes);
    let written = written.flat_map(|rule| texts(&rule["resources"]));
    let whole: Vec<_> = written.filter(|it| !it.contains('/')).collect();
    assert_eq!(whole, ["services"]);
}

#[test]
fn uninstalling_keeps_the_crds_and_the_groups_account_and_nothing_else() {
    for object in render(Operator::values()).0 {
        let name = object["metadata"]["name"].as_str().unwrap();
        let is_needed = name.starts_with("outfall-groups") || name.ends_with(".outfall.dev");
        let policy = &object["metadata"]["annotations"]["helm.sh/resource-policy"];
        assert_eq!(policy == "keep", is_needed, "{} {name}", object["kind"]);
    }
}
