//! The agents' part of the release.

use outfall_tests::cluster::Operator;
use serde_json::{Value, json};

use crate::{
    helm::{CHART, Rendered, helm, render},
    operator::texts,
    refusals::refused,
};

fn with_agents(mut agent: Value) -> Value {
    let mut values = Operator::values();
    agent["enabled"] = true.into();
    values["agent"] = agent;
    values
}

fn pod<'a>(rendered: &'a Rendered, kind: &str, name: &str) -> &'a Value {
    &rendered.named(kind, name)["spec"]["template"]["spec"]
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().expect("a list").iter()
}

#[test]
fn the_agents_add_their_own_objects_and_a_flag_of_the_operator() {
    let values = with_agents(json!({}));
    helm(&["lint", "--strict", CHART], &values).success();
    let (without, with) = (render(Operator::values()), render(values));
    let is_agents =
        |object: &&Value| object["metadata"]["labels"]["app.kubernetes.io/component"] == "agent";
    assert_eq!(without.0.iter().find(is_agents), None);
    let changed = with.0.iter().filter(|object| !without.0.contains(object));
    let others = Vec::from_iter(changed.filter(|object| !is_agents(object)));
    assert_eq!(others, [with.named("Deployment", "outfall-operator")]);
    let is_told = |rendered| {
        let operator = &pod(rendered, "Deployment", "outfall-operator")["containers"][0];
        texts(&operator["args"]).any(|arg| arg == "--agents")
    };
    assert!(is_told(&with) && !is_told(&without));
    for object in with.0.iter().filter(is_agents) {
        let policy = &object["metadata"]["annotations"]["helm.sh/resource-policy"];
        assert!(policy.is_null(), "{object}");
    }
}

#[test]
fn each_folder_that_an_agent_is_told_is_the_nodes_own() {
    let cni = json!({"binDir": "/home/my cni/bin", "confDir": "/var/lib/net.d"});
    let rendered = render(with_agents(json!({"cni": cni, "stateDir": "/data/state"})));
    let pod = pod(&rendered, "DaemonSet", "outfall-agent");
    let container = &pod["containers"][0];
    let told = |flag| texts(&container["args"]).find_map(|arg| arg.strip_prefix(flag));
    let on_node = |path: Option<&str>| {
        let mut mounts = items(&container["volumeMounts"]);
        let mount = mounts.find(|mount| mount["mountPath"].as_str() == path)?;
        let volume = items(&pod["volumes"]).find(|volume| volume["name"] == mount["name"])?;
        volume["hostPath"]["path"].as_str()
    };
    assert_eq!(on_node(told("--cni-bin-dir=")), Some("/home/my cni/bin"));
    assert_eq!(on_node(told("--cni-conf-dir=")), Some("/var/lib/net.d"));
    for (flag, path) in [
        ("--state-dir=", "/data/state"),
        ("--run-dir=", "/run/outfall"),
    ] {
        assert_eq!([told(flag), on_node(told(flag))], [Some(path); 2]);
    }
    assert_eq!(on_node(Some("/var/run/netns")), Some("/var/run/netns"));
    assert_eq!(pod["tolerations"], json!([{"operator": "Exists"}]));
}

#[test]
fn an_agent_edits_another_plugins_file_only_when_told_to() {
    let edits = |cni| {
        let rendered = render(with_agents(json!({"cni": cni})));
        let agent = &pod(&rendered, "DaemonSet", "outfall-agent")["containers"][0];
        texts(&agent["args"]).any(|arg| arg == "--cni-edit-in-place")
    };
    assert!(edits(json!({"ownFile": false})));
    assert!(!edits(json!({})) && !edits(json!({"ownFile": null})));
}

#[test]
fn an_agent_reads_one_secret_and_writes_only_to_nodes_under_an_admission_policy() {
    let rendered = render(with_agents(json!({})));
    let roles = [
        ("Role", "outfall-agent"),
        ("ClusterRole", "outfall-agent:egress"),
    ];
    let rules = roles.map(|(kind, name)| items(&rendered.named(kind, name)["rules"]));
    let rules = Vec::from_iter(rules.into_iter().flatten());
    let writes =
        |rule: &Value| texts(&rule["verbs"]).any(|verb| !["get", "list", "watch"].contains(&verb));
    let written = rules
        .iter()
        .filter(|rule| writes(rule))
        .map(|rule| rule["resources"].clone());
    assert_eq!(Value::from_iter(written), json!([["nodes"]]));
    let policy = &rendered.named("ValidatingAdmissionPolicy", "outfall-agent.taint.egress")["spec"];
    assert_eq!(
        policy["matchConstraints"]["resourceRules"][0]["resources"],
        json!(["nodes"])
    );
    assert!(
        policy["matchConditions"]
            .to_string()
            .contains("egress:outfall-agent")
    );

    let secrets = rules
        .iter()
        .filter(|rule| rule.to_string().contains("secrets"));
    let names = Value::from_iter(secrets.map(|rule| rule["resourceNames"].clone()));
    assert_eq!(names, json!([["outfall-agent-keys"]]));
    let mut args = texts(&pod(&rendered, "DaemonSet", "outfall-agent")["containers"][0]["args"]);
    assert!(args.any(|arg| arg == "--keys-secret=egress/outfall-agent-keys"));
}

#[test]
fn the_agents_are_scraped_and_their_packets_pass_the_network_policy() {
    let mut values = with_agents(json!({}));
    values["monitoring"] = json!({"serviceMonitor": {"enabled": true}});
    values["networkPolicy"] = json!({"enabled": true});
    let rendered = render(values);
    assert_eq!(
        rendered.named("PodMonitor", "outfall-agent")["spec"]["selector"],
        rendered.named("DaemonSet", "outfall-agent")["spec"]["selector"]
    );
    let open = &rendered.only("NetworkPolicy")["spec"]["ingress"][0];
    let tunnel = json!({"protocol": "UDP", "port": 9008});
    assert!(open["from"].is_null() && items(&open["ports"]).any(|port| *port == tunnel));
}

#[test]
fn a_mistake_in_the_agents_values_is_named() {
    refused(json!({"agent": {"enabled": true}}), &["operator.enabled"]);
    for (agent, key) in [
        (json!({"cni": {"binDir": "opt/cni"}}), "binDir"),
        (json!({"cni": {"confdir": "/etc"}}), "confdir"),
        (json!({"stateDir": "/"}), "stateDir"),
        (json!({"dns": {"service": "kube-dns"}}), "service"),
        (json!({"dns": {"servers": ["10.0.0.300"]}}), "servers"),
        (json!({"maxUnavailable": 0}), "maxUnavailable"),
        (json!({"maxUnavailable": "0%"}), "maxUnavailable"),
    ] {
        refused(with_agents(agent), &[key]);
    }
}
