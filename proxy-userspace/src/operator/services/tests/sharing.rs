//! What one team can and cannot do to another, to the cluster, and to the group's owner.

use std::net::{IpAddr, Ipv6Addr};

use super::*;
use crate::operator::services::{
    masquerade,
    runs::{PLACEHOLDER, SPLIT_RUNS},
};

const REFUSED: &str = "TargetNotAllowed";

/// The reason against a Service with each target, in a group with this spec.
fn verdicts<const N: usize>(spec: Value, targets: [&str; N]) -> Vec<&'static str> {
    let mut rig = Rig::new();
    rig.group("one", spec);
    for (n, target) in targets.iter().enumerate() {
        rig.declare(&format!("b/s{n}"), json!({"target": target}));
    }
    let reasons = rig.reconcile(NOW);
    let admitted = reasons.iter().filter(|reason| reason.is_empty()).count();
    assert_eq!(rig.config("one").services.len(), admitted);
    reasons
}

#[test]
fn the_cluster_and_the_metadata_addresses_are_no_targets_until_they_are_named() {
    let inside = [
        "10.0.0.1",
        "10.96.0.7",
        "10.88.0.11",
        "fd00:ec2::254",
        "100.100.100.200",
    ];
    assert_eq!(verdicts(json!({}), inside), [REFUSED; 5]);
    let wide = json!({"allowedTargets": ["0.0.0.0/0", "10.0.0.0/8", "100.100.100.0/24", "::/0"]});
    assert_eq!(verdicts(wide.clone(), inside), [REFUSED; 5]);
    assert_eq!(verdicts(wide, ["10.7.0.1", "2001:db8::1"]), [""; 2]);
    assert_eq!(verdicts(json!({"allowedTargets": inside}), inside), [""; 5]);
    let on_nodes = json!({"hostNetwork": true, "allowedTargets": ["10.96.0.0/12"]});
    assert_eq!(verdicts(on_nodes, ["10.96.0.7"]), ["TargetUnreachable"]);
}

#[test]
fn names_are_allowed_and_denied_and_a_denial_wins() {
    let spec =
        json!({"allowedTargets": ["*.corp.test", "db.test"], "deniedTargets": ["hr.corp.test"]});
    let allowed = ["db.test", "DB.test.", "a.b.corp.test"];
    assert_eq!(verdicts(spec.clone(), allowed), [""; 3]);
    let others = [
        "corp.test",
        "notcorp.test",
        "hr.corp.test.",
        "a.db.test",
        "192.0.2.1",
    ];
    assert_eq!(verdicts(spec, others), [REFUSED; 5]);
    let spec = json!({"deniedTargets": ["192.0.2.0/25"]});
    assert_eq!(verdicts(spec, ["192.0.2.1", "192.0.2.129"]), [REFUSED, ""]);
}

#[test]
fn only_a_name_of_the_cluster_may_lead_into_it() {
    let mut rig = Rig::new();
    let names = ["db.partner.test", "db.a.svc", "*.a.svc.cluster.local"];
    rig.group("one", json!({"allowedTargets": names}));
    rig.reconcile(NOW);
    let internal = rig.config("one").tenancy.unwrap().internal_targets;
    assert_eq!(
        Vec::from_iter(internal.iter().map(ToString::to_string)),
        names[1..]
    );
}

#[test]
fn via_and_source_address_go_only_to_the_namespaces_that_were_granted_them() {
    let mut rig = Rig::new();
    let grants = json!([
        {"namespaces": ["a"], "via": ["wg0"], "sourceAddresses": ["192.0.2.5"]},
        {"namespaces": ["b"], "via": ["wg1"]},
    ]);
    rig.group("one", json!({"grants": grants}));
    rig.declare(
        "a/both",
        json!({"via": "wg0", "sourceAddress": "192.0.2.5"}),
    );
    rig.declare("b/own", json!({"via": "wg1"}));
    rig.declare("b/tunnel", json!({"via": "wg0"}));
    rig.declare(
        "b/source",
        json!({"via": "wg1", "sourceAddress": "192.0.2.5"}),
    );
    assert_eq!(rig.reconcile(NOW), ["", "", "NotGranted", "NotGranted"]);
}

fn grow_namespace(rig: &mut Rig, namespace: &str, pods: u128) {
    let host = |n: u128| IpAddr::from(Ipv6Addr::from(u128::MAX / 3 + 2 * n));
    let by_namespace = &mut Arc::make_mut(&mut rig.snapshot.pods).by_namespace;
    by_namespace.insert(namespace.into(), (0..pods).map(host).collect());
}

#[test]
fn a_namespace_that_outgrows_the_config_map_displaces_no_service() {
    let mut rig = Rig::new();
    rig.declare("big/own", json!({}));
    rig.declare("a/db", json!({}));
    rig.declare("a/open", json!({"allowFrom": [{"namespace": "big"}]}));
    assert_eq!(rig.reconcile(NOW), [""; 3]);
    grow_namespace(&mut rig, "big", 25_000);
    assert_eq!(rig.reconcile(NOW), [""; 3]);
    let services = rig.config("one").services;
    let listed = services
        .iter()
        .map(|service| service.allow_from.as_ref().unwrap().len());
    assert_eq!(Vec::from_iter(listed), [1, 0, 0]);
    assert_eq!(services[2].clients.as_ref().unwrap().namespaces, ["big"]);
}

#[test]
fn a_namespace_that_admits_too_many_pods_is_capped_alone() {
    let mut rig = Rig::new();
    grow_namespace(&mut rig, "big", 25_000);
    (0..10).for_each(|n| rig.declare(&format!("big/s{n}"), json!({})));
    rig.declare("a/open", json!({"allowFrom": [{"namespace": "big"}]}));
    rig.reconcile(NOW);
    let rule_caps = rig.snapshot.pods.rule_caps(rig.configs["one"].services());
    assert_eq!(rule_caps, [("big", 7_500)].into());
}

#[test]
fn a_team_that_fills_the_config_leaves_room_and_its_edit_that_does_not_fit_keeps_it_serving() {
    let mut rig = Rig::new();
    let hosts = (0..256).map(|n| Ipv6Addr::from(u128::MAX / 3 + 2 * n));
    let bulky = json!({"allowFrom": Vec::from_iter(hosts)});
    rig.declare("greedy/small", json!({}));
    (0..100).for_each(|n| rig.declare(&format!("greedy/s{n}"), bulky.clone()));
    assert_eq!(rig.reconcile(NOW).last(), Some(&"GroupFull"));
    let before = rig.config("one").services;

    rig.declare("greedy/small", bulky.clone());
    rig.declare("a/late", bulky);
    let reasons = rig.reconcile(NOW);
    assert_eq!((reasons[0], reasons[101]), ("GroupFull", ""));
    assert_eq!(rig.config("one").services[1..], before);
}

#[test]
fn a_team_cannot_take_every_listen_port() {
    let mut rig = Rig::new();
    let ports = Vec::from_iter((1..=64).map(|port| json!({"port": port})));
    (0..320).for_each(|n| rig.declare(&format!("greedy/s{n}"), json!({"ports": ports})));
    rig.group("two", json!({}));
    rig.declare("a/late", json!({"proxyGroup": "two", "ports": ports}));
    assert_eq!(rig.reconcile(NOW)[319..], ["NoFreePort", ""]);
}

/// The team `greedy` makes `count` Services and deletes them again, `rounds` times. In each round
/// another team's new Service must get in. Returns the last reason against one of `greedy`.
fn churn(rig: &mut Rig, rounds: usize, count: usize, spec: &Value) -> &'static str {
    let mut last = "";
    for round in 0..rounds {
        (0..count).for_each(|n| rig.declare(&format!("greedy/s{round}-{n}"), spec.clone()));
        last = rig.reconcile(NOW).pop().unwrap();
        rig.declare(&format!("a/s{round}"), spec.clone());
        assert_eq!(rig.reconcile(NOW).pop(), Some(""), "round {round}");
        rig.snapshot
            .declared
            .retain(|case| case.request.namespace == "a");
        rig.reconcile(LINGER);
    }
    last
}

#[test]
fn a_teams_deleted_services_keep_only_its_own_share_of_the_ports_in_quarantine() {
    let ports = Vec::from_iter((1..=64).map(|port| json!({"port": port})));
    let last = churn(&mut Rig::new(), 5, 100, &json!({"ports": ports}));
    assert_eq!(last, "NoFreePort");
}

#[test]
fn a_teams_deleted_services_keep_only_its_own_share_of_the_proxies_ids() {
    let mut rig = Rig::new();
    // As many as may have flows beside a full config.
    let names = (0..2 * Config::MAX_SERVICES * 3 / 4).map(|n| format!("greedy/gone{n}"));
    let with_flows = names.map(|name| (name.clone(), name.try_into().unwrap()));
    let report = Report {
        with_flows: with_flows.collect(),
        ..Report::default()
    };
    rig.snapshot
        .proxies
        .push((proxy(), Poll::Answered(report.into())));
    assert_eq!(churn(&mut rig, 2, 1, &json!({})), "GroupFull");
    rig.snapshot.proxies.clear();
    rig.reconcile(LINGER * 9);
    assert_eq!(churn(&mut rig, 1, 1, &json!({})), "");
}

#[test]
fn on_the_hosts_network_a_team_cannot_take_every_run() {
    let mut rig = Rig::new();
    rig.group("one", json!({"hostNetwork": true}));
    for n in 0..=Config::MAX_RUNS {
        let namespace = if n < Config::MAX_RUNS { "greedy" } else { "a" };
        rig.declare(&format!("{namespace}/s{n}"), json!({}));
        let request = &rig.snapshot.declared[n].request;
        (rig.allocator).restore(20_000 + 2 * n as u16, request.claim(&request.ports[0]));
    }
    assert_eq!(
        rig.reconcile(NOW)[Config::MAX_RUNS - 1..],
        ["GroupFull", ""]
    );
}

#[test]
fn on_the_hosts_network_deletions_that_split_runs_displace_no_service() {
    let mut rig = Rig::new();
    rig.group("one", json!({"hostNetwork": true}));
    for n in 0..140 {
        rig.declare(&format!("a/s{n}"), json!({}));
        rig.declare(&format!("b/s{n}"), json!({}));
    }
    rig.reconcile(NOW);
    rig.snapshot
        .declared
        .retain(|case| case.request.namespace == "a");
    for is_new_leader in [false, false, true] {
        if is_new_leader {
            let mut stored = rig.config("one");
            ports::drop_unallocated(&mut stored, &mut rig.allocator, rig.snapshot.time);
            rig.configs.insert(
                "one".into(),
                DesiredConfig::resume(stored, rig.snapshot.now),
            );
        }
        assert_eq!(rig.reconcile(LINGER), [""; 140]);
        let services = rig.config("one").services;
        let ports = services.iter().flat_map(|service| &service.ports);
        let ports = Vec::from_iter(ports.map(|port| port.listen_port.get()));
        let runs = ports.iter().filter(|port| !ports.contains(&(**port - 1)));
        assert_eq!((services.len(), runs.count()), (141, SPLIT_RUNS));
        assert_eq!(services[140].name.as_str(), PLACEHOLDER);
        assert_eq!(services[140].allow_from, Some(Vec::new()));
    }
    rig.snapshot.declared.truncate(90);
    rig.reconcile(LINGER);
    assert_eq!(rig.config("one").services.len(), 90);
}

#[test]
fn stored_ingress_resources_publish_nothing_that_they_did_not() {
    let mut rig = Rig::new();
    rig.group("in", json!({"type": "ingress"}));
    let ports = json!([{"protocol": "TCP", "port": 80}, {"protocol": "TCP", "port": 9090}]);
    let grown = json!({"clusterIP": "10.96.0.7", "ports": ports});
    rig.expose(
        "old",
        json!({"group": "in", "published": [ports[0]]}),
        grown.clone(),
    );
    rig.expose("never", json!({"group": "in", "published": []}), grown);
    assert_eq!(rig.reconcile(NOW), ["NamespaceNotAllowed", "Invalid"]);

    rig.group("in", json!({"type": "ingress", "allowedNamespaces": ["a"]}));
    assert_eq!(rig.reconcile(NOW), ["", "Invalid"]);
    let ports = rig.config("in").services.remove(0).ports;
    assert_eq!(
        Vec::from_iter(ports.iter().map(|port| port.target_port.get())),
        [80]
    );
}

#[test]
fn a_balancer_gets_ports_of_both_protocols_only_from_its_owner() {
    const MIXED: &str = "ProtocolNotAllowed";
    let mut rig = Rig::new();
    let dns = json!([{"protocol": "UDP", "port": 53}]);
    rig.expose(
        "dns",
        json!({"group": "in", "ports": dns}),
        json!({"clusterIP": "10.96.0.8", "ports": dns}),
    );
    rig.expose("web", json!({"group": "in"}), web("10.96.0.7"));
    let with = |rig: &mut Rig, service: Value| {
        rig.group(
            "in",
            json!({"type": "ingress", "allowedNamespaces": ["a"], "service": service}),
        );
        rig.reconcile(NOW)
    };
    assert_eq!(with(&mut rig, json!({})), [MIXED, ""]);
    assert_eq!(with(&mut rig, json!({"type": "NodePort"})), ["", ""]);
    assert_eq!(
        with(&mut rig, json!({"protocols": ["TCP", "UDP"]})),
        ["", ""]
    );
    assert_eq!(with(&mut rig, json!({"protocols": ["UDP"]})), ["", MIXED]);
    // A UDP port that is open stays, and then no TCP port joins it.
    rig.route();
    assert_eq!(with(&mut rig, json!({})), ["", MIXED]);
}

#[test]
fn masquerade_shuts_out_a_service_for_pods_unless_it_admits_nodes() {
    let mut rig = Rig::new();
    for (allow_from, is_shut_out) in [
        (Value::Null, true),
        (json!(["10.0.0.0/24"]), true),
        (json!([{"namespace": "a"}, "10.88.0.0/24"]), false),
        (json!(["203.0.113.0/24"]), false),
    ] {
        rig.declare("a/db", json!({"allowFrom": allow_from}));
        let needs =
            masquerade::needs_pod_addresses(&rig.snapshot.declared[0].request, &rig.snapshot);
        assert_eq!(needs, is_shut_out, "{allow_from}");
    }
}
