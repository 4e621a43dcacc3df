//! Which operator writes, and with what rights.

use std::time::Instant;

use outfall_tests::{
    Signal,
    cluster::{Cluster, Mode, OPERATOR_SELECTOR, Operator, until},
};
use serde_json::json;

use super::serving;

#[test]
#[ignore = "a long run"]
fn full_the_operator_works_on_the_charts_rights_and_they_reach_no_secret_of_others() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let (operator, _) = serving(&cluster);
    let may = |what: &str| {
        let account = "system:serviceaccount:egress:outfall-operator";
        let answer = cluster.sh(&format!("kubectl auth can-i --as={account} {what}"));
        answer.stdout.trim().to_owned()
    };
    assert_eq!(may("create services -n default"), "yes");
    for what in [
        "get secrets -n default",
        "list secrets --all-namespaces",
        "create serviceaccounts --subresource=token",
        "impersonate users",
        "get configmaps -n default",
        "create statefulsets -n default",
        "patch pods -n default",
        "create rolebindings",
        "patch proxygroups",
    ] {
        assert_eq!(may(what), "no", "{what}");
    }

    let leader = operator.leader();
    let pods = cluster.pods(OPERATOR_SELECTOR);
    assert_eq!(pods.len(), 2);
    for pod in pods {
        let (metrics, leads) = (operator.metrics(&pod), pod.name == leader.name);
        assert_eq!(
            metrics.count("outfall_operator_leader", &[]),
            u64::from(leads)
        );
        assert_eq!(metrics.0.contains("outfall_operator_writes_total{"), leads);
        let log = cluster.log(&pod, "operator");
        assert!(
            log.contains("listening on") && !log.contains("forbidden"),
            "{log}"
        );
    }
}

#[test]
#[ignore = "a long run"]
fn full_a_leader_that_loses_its_lease_stops_and_another_goes_on() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let operator = Operator::install(&cluster);
    let await_successor = |of: &str, group| {
        let start = Instant::now();
        until("another leads", || operator.leader().name != of);
        eprintln!("{group}: a new leader after {:.1?}", start.elapsed());
        operator.apply("ProxyGroup", group, json!({"replicas": 0}));
        until("it works", || {
            operator.condition("ProxyGroup", group, "Ready").is_some()
        });
    };

    let deleted = operator.leader();
    cluster.kubectl(&format!("delete pod {} --wait=false", deleted.name));
    await_successor(&deleted.name, "deleted");
    assert_eq!(cluster.await_exit(&deleted, "operator").code, 0);
    cluster.await_gone(&deleted);
    cluster.await_rollout();

    let frozen = operator.leader();
    cluster.signal(&frozen, "operator", Signal::SIGSTOP);
    await_successor(&frozen.name, "frozen");
    cluster.signal(&frozen, "operator", Signal::SIGCONT);
    assert_eq!(cluster.await_exit(&frozen, "operator").code, 1);
    assert!(cluster.log(&frozen, "operator").contains("lost the lease"));

    let cut_off = operator.leader();
    cluster.without_api_server(|| {
        until("the leader gives up", || {
            cluster
                .log(&cut_off, "operator")
                .contains("could not be renewed")
        });
    });
}
