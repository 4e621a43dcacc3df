//! Faults of every part, many at a time, and the alerts that each must fire.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use outfall_tests::{
    HTTP_PORT, Signal, TARGET_PORT,
    api::{Authority, Caller},
    cluster::{Cluster, Partner, Pod, WITNESS_SELECTOR, resource, until},
};
use serde_json::{Value, json};

use super::{NOWHERE, nearly_fill, watch::Watch};
use crate::policies::scene::{GROUP, Scene, conflist, policy};

pub const OWN_PROXIES: &str =
    "app.kubernetes.io/component=proxy,app.kubernetes.io/instance=outfall";
const MEMBERS_PORT: u16 = 9005;
const API_PORT: u16 = 8443;
const SHARED: &str = r#"group="shared""#;

pub fn api_group(mut settings: Value) -> Value {
    settings["mode"] = json!("noauth");
    json!({"type": "kube-apiserver", "replicas": 1, "kubeAPIServer": settings})
}

/// An administrator's policy, which will refuse the operator one group's workload.
pub fn forbid_the_group_blocked(cluster: &Cluster) {
    let object = |kind: &str, spec: Value| json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "blocked"}, "spec": spec});
    let rule = json!({"apiGroups": ["apps"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["statefulsets"]});
    // With the default reason, Invalid, the operator would try again only after 5 minutes.
    let check =
        json!({"expression": "object.metadata.name != 'group-blocked'", "reason": "Forbidden"});
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [check]});
    let binding = json!({"policyName": "blocked", "validationActions": ["Deny"]});
    cluster.apply(&object("ValidatingAdmissionPolicy", policy).to_string());
    cluster.apply(&object("ValidatingAdmissionPolicyBinding", binding).to_string());
}

pub fn resources_and_groups_fail(scene: &Scene, watch: &mut Watch) {
    let (cluster, operator) = (scene.cluster, &scene.operator);
    watch.begin();
    operator.apply("ProxyGroup", "blocked", json!({}));
    // Its class allows one Pod, on one node.
    let more = json!({"spec": {"replicas": 2}});
    cluster.write(
        "PATCH",
        "/apis/outfall.dev/v1alpha1/proxygroups/door",
        &more,
    );

    let mut orphan = policy(json!([{"cidr": "198.51.100.0/24"}]));
    (
        orphan["proxyGroup"],
        orphan["podSelector"]["matchLabels"]["app"],
    ) = (json!("missing"), json!("none"));
    operator.apply("EgressPolicy", "shop/orphan", orphan.clone());
    orphan["namespaceSelector"] = json!({"matchLabels": {"kubernetes.io/metadata.name": "shop"}});
    operator.apply("ClusterEgressPolicy", "orphan", orphan);
    operator.apply(
        "EgressService",
        "shop/orphan",
        operator.echo_spec("missing"),
    );
    let ingress = json!({"proxyGroup": "missing", "service": "web", "ports": [{"port": 80}]});
    operator.apply("IngressService", "shop/orphan", ingress);

    let tomorrow = SystemTime::now() + Duration::from_secs(24 * 3600);
    let credential = Authority::new("servers").user_until("api", tomorrow);
    let files = json!({"tls.crt": credential.certificate, "tls.key": credential.key});
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "old"}, "stringData": files});
    cluster.apply(&secret.to_string());
    operator.apply("ProxyGroup", "old", api_group(json!({"tlsSecret": "old"})));

    let status = operator.get("ProxyGroup", "api").unwrap()["status"].take();
    let [ca, name] = ["caBundle", "serverName"].map(|key| status[key].as_str().unwrap());
    let (caller, api) = (
        Caller::new(ca, None).expecting(name),
        &operator.proxies("api")[0],
    );
    api.nft(
        "table inet cut { chain out { type filter hook output priority 0; \
         tcp dport { 443, 6443 } reject with tcp reset; }; }",
    );

    let named = |kind: &str, namespace: &str| {
        format!(
            r#"kind="{kind}", resource_namespace="{namespace}", name="orphan", group="missing""#
        )
    };
    let alerts = [
        ("GroupDown", r#"group="blocked""#),
        ("GroupNotReady", r#"group="blocked""#),
        ("OperatorFailing", r#"kind="StatefulSet""#),
        ("GroupLacksProxies", r#"group="door""#),
        ("ResourceNotReady", &named("EgressService", "shop")),
        ("ResourceNotReady", &named("IngressService", "shop")),
        ("ResourceNotReady", &named("EgressPolicy", "shop")),
        ("ResourceNotReady", &named("ClusterEgressPolicy", "")),
        ("ApiCertificateExpires", r#"group="old""#),
        ("ApiRequestsFail", r#"group="api""#),
    ];
    watch.await_firing(&alerts, || {
        let mut wire = caller.connect(cluster.switch(), api.at(API_PORT));
        wire.call("GET /version", &[]);
    });
}

/// `captured` is under the policy, and `spare`, on the first node, is not yet.
pub fn traffic_and_nodes_fail(scene: &Scene, watch: &mut Watch, captured: &Pod, spare: &Pod) {
    let cluster = scene.cluster;
    watch.begin();
    spare.ip("link set eth0 down\nlink set eth0 name renamed");
    scene.label(spare, "billing");
    fs::remove_file(conflist(cluster, 1).with_extension("by-outfall.conflist")).unwrap();
    let (client, proxies) = (cluster.client(0), cluster.pods(OWN_PROXIES));
    let _held = nearly_fill(client, &proxies[0]);
    let typo = json!({"data": {"config.yaml": "services: ["}});
    let path = format!(
        "/api/v1/namespaces/{}/configmaps/outfall",
        cluster.namespace()
    );
    cluster.write("PATCH", &path, &typo);
    let stranger = (cluster.switch()).udp((cluster.node(0).address(), MEMBERS_PORT).into());
    let closed = (Partner::host("api.partner")[0], TARGET_PORT + 9).into();

    let leaving = format!(r#"pod="{}""#, proxies[0].name);
    let alerts = [
        ("PodsNotCaptured", r#"node="n1", state="failed""#),
        ("CniConfigRewritten", r#"node="n2""#),
        ("TargetDown", r#"service="nowhere""#),
        (
            "TargetNotAnswering",
            r#"group="shared", service="shop/policy/partner""#,
        ),
        (
            "RefusingConnections",
            r#"service="nowhere", reason="no_route""#,
        ),
        ("SourcePortsNearlyUsedUp", r#"service="echo""#),
        ("FlowTableNearlyFull", &leaving),
        ("ConfigNotLoaded", r#"group="""#),
        (
            "MemberMessagesRejected",
            r#"group="shared", reason=~"stranger|malformed""#,
        ),
    ];
    watch.await_firing(&alerts, || {
        assert!(!captured.reaches(closed) && !client.reaches(proxies[1].at(NOWHERE)));
        stranger.send(b"hello").unwrap();
    });

    // The typo keeps the successor from starting.
    watch.begin();
    cluster.node(1).stop_kube_proxy();
    cluster.kubectl(&format!("delete pod {} --wait=false", proxies[0].name));
    let successor = format!(
        r#"group="", pod!~"{}|{}""#,
        proxies[0].name, proxies[1].name
    );
    let alerts = [
        ("NodeHoldsDrain", leaving.as_str()),
        ("DrainHitDeadline", &leaving),
        ("MetricsMissing", &successor),
    ];
    watch.await_firing(&alerts, || ());
    cluster.node(1).resume_kube_proxy();
}

pub fn members_lose_each_other(scene: &Scene, watch: &mut Watch) {
    let nodes = [0, 1].map(|node| scene.cluster.node(node).netns());
    let mut cut = |protocol: &str, alerts: &[(&str, &str)]| {
        scene.operator.await_in_sync();
        until("no alert is left from the last cut", || {
            let query = r#"ALERTS{alertname=~"Outfall(AddressHasTwoOwners|NoStandbyInSync)"}"#;
            (watch.both.iter()).all(|one| one.labels(query, "alertname").is_empty())
        });
        watch.begin();
        for node in nodes {
            node.nft(&format!(
                "table inet cut {{ chain in {{ type filter hook input priority -10; \
                 {protocol} sport {MEMBERS_PORT} drop; {protocol} dport {MEMBERS_PORT} drop; }}; }}"
            ));
        }
        watch.await_firing(alerts, || ());
        for node in nodes {
            node.nft("delete table inet cut");
        }
    };
    cut(
        "tcp",
        &[("ReplicationLags", SHARED), ("NoStandbyInSync", SHARED)],
    );
    let split = ("AddressHasTwoOwners", SHARED);
    cut("udp", &[split]);
    cut("udp", &[split]);
    cut("udp", &[split, ("AddressesMoveOften", SHARED)]);
    scene.operator.await_in_sync();
}

/// `captured` is on the second node.
pub fn the_operator_and_the_agents_fail(scene: &Scene, watch: &mut Watch, captured: &Pod) {
    let cluster = scene.cluster;
    watch.begin();
    scene.operator.stop();
    // As after a restore from an old backup, which no operator mends.
    let path = format!(
        "/api/v1/namespaces/{}/secrets/outfall-agent-keys",
        cluster.namespace()
    );
    cluster.write(
        "PATCH",
        &path,
        &json!({"stringData": {GROUP: "an outdated key."}}),
    );
    store_a_policy_of_a_newer_release(cluster);
    fs::write(conflist(cluster, 1), "{").unwrap();
    cluster.signal(&scene.agents()[0], "agent", Signal::SIGSTOP);
    cluster.signal(
        &cluster.pods(WITNESS_SELECTOR)[0],
        "witness",
        Signal::SIGSTOP,
    );
    let alerts = [
        ("OperatorDown", r#"release="outfall""#),
        ("TunnelDropsPackets", r#"group="shared", reason="bad_seal""#),
        ("PolicyUnreadable", r#"release="outfall""#),
        ("AgentNotReady", r#"node="n2""#),
        ("AgentDown", r#"node="n1""#),
        ("WitnessDown", r#"node="n1""#),
    ];
    let partner = (Partner::host("api.partner")[0], TARGET_PORT).into();
    watch.await_firing(&alerts, || _ = captured.reaches(partner));

    // No member takes an address that its node has too, so the owner dies with no successor.
    let (roles, address) = (scene.operator.await_in_sync(), scene.addresses[0]);
    (cluster.node(roles.standby).netns()).ip(&format!("address add {address}/32 dev eth0"));
    until("the standby has seen that", || {
        let status = scene.ask(roles.standby, HTTP_PORT, "/status").unwrap();
        status.contains("is assigned to")
    });
    watch.begin();
    cluster.node(roles.owner).switch_off();
    let orphan = format!(r#"{SHARED}, address="{address}""#);
    watch.await_firing(&[("AddressHasNoOwner", &orphan)], || ());
}

fn store_a_policy_of_a_newer_release(cluster: &Cluster) {
    let path = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/to/items\
                /properties/ports/items/properties/protocol/enum/-";
    let patch = json!([{"op": "add", "path": path, "value": "SCTP"}]);
    cluster.kubectl(&format!(
        "patch crd/egresspolicies.outfall.dev --type=json --patch={patch}"
    ));
    let to = json!([{"cidr": "198.51.100.0/24", "ports": [{"protocol": "SCTP", "port": 9}]}]);
    let newer = resource("EgressPolicy", "shop/newer", policy(to));
    until("the API server takes the new protocol", || {
        let script = format!("echo '{newer}' | kubectl apply --filename=-");
        cluster.sh(&script).status.success()
    });
}
