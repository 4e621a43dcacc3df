//! The operator's part of the release.

use std::{collections::BTreeSet, fs, process::Command};

use outfall_tests::{Process, cluster::Operator, proxy::binary};
use serde_json::{Value, json};

use crate::helm::{CHART, Rendered, entry, helm, render, template};

pub fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
}

fn operator_pod(rendered: &Rendered) -> &Value {
    &rendered.named("Deployment", "outfall-operator")["spec"]["template"]["spec"]
}

fn impersonating() -> Value {
    let mut values = Operator::values();
    values["operator"]["apiProxy"] = json!({"allowImpersonation": true});
    values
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
    assert_eq!(with.all("CustomResourceDefinition").count(), 6);
    assert_eq!(
        with.named("Deployment", "outfall-operator")["spec"]["replicas"],
        2
    );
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
fn the_operator_is_told_the_clusters_networks_if_there_are_any() {
    let with = |networks| json!({"operator": {"enabled": true}, "clusterCIDRs": networks});
    let told = |networks| {
        let rendered = render(with(networks));
        let variables = operator_pod(&rendered)["containers"][0]["env"].as_array();
        let mut variables = variables.unwrap().iter();
        let found = variables.find(|variable| variable["name"] == "OUTFALL_CLUSTER_CIDRS");
        found.map(|variable| variable["value"].clone())
    };
    assert_eq!(told(json!([])), None);
    let both = json!(["10.42.0.0/16", "fd00:42::/56"]);
    assert_eq!(told(both), Some(json!("10.42.0.0/16,fd00:42::/56")));
    for bad in ["10.42.0.1/16", "10.42.0.0/33", "fd00:::/64", "pods", ""] {
        let said = template(&with(json!([bad]))).stderr;
        assert!(said.contains("clusterCIDRs: "), "{bad}: {said}");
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
fn no_role_has_a_wildcard_or_reaches_rights_and_only_the_operators_own_reaches_secrets() {
    let rendered = render(Operator::values());
    let roles: Vec<_> = rendered
        .all("Role")
        .chain(rendered.all("ClusterRole"))
        .collect();
    assert_eq!(roles.len(), 8);
    let mut with_secrets = roles
        .iter()
        .filter(|role| role.to_string().contains("secrets"));
    assert_eq!(
        with_secrets.next(),
        Some(&rendered.named("Role", "outfall-operator"))
    );
    assert_eq!(with_secrets.next(), None);
    for rule in roles
        .iter()
        .flat_map(|role| role["rules"].as_array().unwrap())
    {
        let words = rule.as_object().unwrap().values().flat_map(texts);
        for word in words {
            let banned = ["*", "serviceaccounts", "rbac.", "pods/", "impersonate"];
            assert!(!banned.iter().any(|part| word.contains(part)), "{rule}");
        }
    }
}

#[test]
fn outside_its_namespace_the_operator_writes_only_services_statuses_and_events() {
    let rendered = render(Operator::values());
    let rules = rendered.named("ClusterRole", "outfall-operator:egress")["rules"].as_array();
    let writes =
        |rule: &&Value| texts(&rule["verbs"]).any(|verb| !["get", "list", "watch"].contains(&verb));
    let written = rules.unwrap().iter().filter(writes);
    let written = written.flat_map(|rule| texts(&rule["resources"]));
    let whole: Vec<_> = written.filter(|resource| !resource.contains('/')).collect();
    assert_eq!(whole, ["events", "services"]);
}

#[test]
fn the_usual_roles_gain_the_namespaced_kinds_and_no_status() {
    let gains = |values: Value, role: &str| {
        let (rendered, label) = (
            render(values),
            format!("rbac.authorization.k8s.io/aggregate-to-{role}"),
        );
        let parts = rendered
            .all("ClusterRole")
            .filter(|part| part["metadata"]["labels"][&label] == "true");
        let rules = Vec::from_iter(parts.flat_map(|part| part["rules"].as_array().unwrap()));
        let words = |key: &str| {
            Vec::from_iter(BTreeSet::from_iter(
                rules.iter().flat_map(|rule| texts(&rule[key])),
            ))
            .join(" ")
        };
        [words("resources"), words("verbs")]
    };
    let kinds = "egresspolicies egressservices ingressservices";
    let all = "create delete deletecollection get list patch update watch";
    let mut off = Operator::values();
    off["operator"]["aggregateRoles"] = json!(false);
    for (role, verbs) in [("view", "get list watch"), ("edit", all), ("admin", all)] {
        assert_eq!(gains(Operator::values(), role), [kinds, verbs], "{role}");
        assert_eq!(gains(off.clone(), role), ["", ""], "{role}");
    }
}

#[test]
fn uninstalling_keeps_the_crds_and_the_groups_accounts_and_nothing_else() {
    for object in render(impersonating()).0 {
        let name = object["metadata"]["name"].as_str().unwrap();
        let is_needed = ["outfall-groups", "outfall-impersonator"]
            .iter()
            .any(|prefix| name.starts_with(prefix))
            || name.ends_with(".outfall.dev");
        let policy = &object["metadata"]["annotations"]["helm.sh/resource-policy"];
        assert_eq!(policy == "keep", is_needed, "{} {name}", object["kind"]);
    }
}

#[test]
fn one_account_may_impersonate_and_only_on_request() {
    let (name, role) = ("outfall-impersonator", "outfall-impersonator:egress");
    let holders = |rendered: &Rendered| {
        let bindings = rendered
            .0
            .iter()
            .filter(|object| object["roleRef"]["name"] == role);
        Value::from_iter(bindings.map(|binding| binding["subjects"].clone()))
    };
    let (without, with) = (render(Operator::values()), render(impersonating()));
    assert_eq!(holders(&without), json!([]));
    assert!(
        without
            .all("ServiceAccount")
            .all(|account| account["metadata"]["name"] != name)
    );
    assert_eq!(
        holders(&with),
        json!([[{"kind": "ServiceAccount", "name": name, "namespace": "egress"}]])
    );
    let mighty = with
        .0
        .iter()
        .filter(|object| object["rules"].to_string().contains("impersonate"));
    assert_eq!(Vec::from_iter(mighty), [with.named("ClusterRole", role)]);
    let mut args = texts(&operator_pod(&with)["containers"][0]["args"]);
    assert!(args.any(|arg| arg == format!("--impersonating-account={name}")));

    let mut greedy = impersonating();
    greedy["serviceAccount"] = json!({"create": false, "name": name});
    let said = template(&greedy).stderr;
    assert!(
        said.contains("is the account that may impersonate"),
        "{said}"
    );
}

#[test]
fn a_groups_proxies_may_read_all_that_the_charts_own_may() {
    let rendered = render(json!({"operator": {"enabled": true}, "proxies": {"enabled": true}}));
    let rules = |role| rendered.named("ClusterRole", role)["rules"].as_array();
    for rule in rules("outfall:egress").unwrap() {
        let groups = rules("outfall-groups:egress").unwrap();
        assert!(groups.contains(rule), "{rule}");
    }
}
