//! The ports of a group's address, where others compete for them or a balancer cannot take them.

use outfall_tests::{Signal, throughout};

use super::*;

/// A Service of another team's, which holds a node port.
fn squat(cluster: &Cluster, port: u16) {
    let line = format!("-n default create service nodeport squatter --tcp=80 --node-port={port}");
    until("the node port is free", || {
        cluster.sh(&format!("kubectl {line}")).status.success()
    });
}

/// The API server frees a deleted Service's node ports only after it has announced the deletion,
/// so the operator's first try can be refused. Here another Service holds the port for that try.
#[test]
#[ignore = "a long run"]
fn full_a_node_port_that_is_taken_for_a_moment_comes_back_and_one_that_stays_taken_moves_alone() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let group = json!({"replicas": 1, "service": {"type": "NodePort"}});
    let (operator, _server) = expose(&cluster, group);
    operator.await_ready(KIND, WEB);
    let read = || {
        let ports = cluster.get("services/group-door-external")?["spec"]["ports"].take();
        Some([0, 1].map(|n| ports[n]["nodePort"].as_u64().unwrap() as u16))
    };
    // The operator's next write of the Service must not move them.
    let node_ports = || {
        let first = until_some("the group has its Service", read);
        throughout(Duration::from_secs(3), "the node ports stay", || {
            read() == Some(first)
        });
        first
    };
    let before = node_ports();
    let lose_the_race = || {
        operator.stop();
        cluster.kubectl("delete service group-door-external");
        squat(&cluster, before[0]);
        cluster.kubectl("scale deployment/outfall-operator --replicas=1");
        operator.leader()
    };

    let leader = lose_the_race();
    until("a write is refused", || {
        (cluster.log(&leader, "operator")).contains("already allocated")
    });
    cluster.signal(&leader, "operator", Signal::SIGSTOP);
    cluster.kubectl("--namespace=default delete service squatter --wait=false");
    cluster.signal(&leader, "operator", Signal::SIGCONT);
    assert_eq!(node_ports(), before);

    lose_the_race();
    let after = node_ports();
    assert!(
        after[0] != before[0] && after[1] == before[1],
        "{before:?} became {after:?}"
    );
}

#[test]
#[ignore = "a long run"]
fn full_a_balancer_gets_udp_beside_tcp_only_from_its_owner_and_its_refusal_shows() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let (operator, _server) = expose(&cluster, json!({"replicas": 1}));
    let message = operator.await_reason(KIND, WEB, "ProtocolNotAllowed");
    assert!(message.contains("spec.service.protocols"), "{message}");
    let service = || cluster.get("services/group-door-external").unwrap();
    assert!(!service()["spec"]["ports"].to_string().contains("UDP"));

    let both = json!({"spec": {"service": {"protocols": ["TCP", "UDP"]}}});
    cluster.kubectl(&format!(
        "patch proxygroup/door --type=merge --patch={both}"
    ));
    provide_balancer(&cluster);
    operator.await_ready(KIND, WEB);

    // What Google's controller writes.
    let condition = json!({
        "type": "LoadBalancerPortsError", "status": "True", "message": "",
        "reason": "LoadBalancerMixedProtocolNotSupported", "lastTransitionTime": "2026-01-01T00:00:00Z",
    });
    let status = json!({"status": {"conditions": [condition]}});
    cluster.kubectl(&format!(
        "patch service group-door-external --subresource=status --patch={status}"
    ));
    let message = operator.await_reason(KIND, WEB, "BalancerFailed");
    assert!(message.contains("MixedProtocolNotSupported"), "{message}");
}
