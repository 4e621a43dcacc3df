//! Flows that are refused, by the Pod's programs or by the proxy. None of them goes direct instead.

use super::*;

#[test]
fn the_proxy_holds_a_policy_to_its_targets_and_names_the_pod() {
    let mut rig = Rig::new(1);
    rig.start(
        rig.config()
            .set("policies.0.allowedTargets", json!(["203.0.113.0/24"])),
    );
    rig.select(Rig::everything());
    let leaks = count_leaks(&rig);

    for to in rig.echoes() {
        assert_refused(&rig.pod, to);
    }
    assert_eq!((rig.drops("forbidden"), leaks.packets()), (4, 0));
    let refused = rig.group.members[0]
        .cli(&["flows", "--refused", "--json"])
        .json();
    assert_eq!(refused["total"], 4, "{refused}");
    assert!(refused["refused"][0]["podId"].is_string(), "{refused}");
}

#[test]
fn no_policy_reaches_the_proxys_own_host() {
    let rig = Rig::capturing(1);
    let _private = rig.group.members[0].echo(22);
    for &address in rig.group.members[0].addresses() {
        assert_refused(&rig.pod, (address, 22).into());
    }
    assert_eq!(rig.drops("forbidden"), 4);
}

#[test]
fn with_no_proxy_to_go_to_a_flow_is_refused_or_waits() {
    let mut rig = Rig::started(1);
    let (leaks, [to, to_ipv6]) = (count_leaks(&rig), rig.echoes());
    let with = |action: &str| {
        Rig::everything().map(|mut entry| {
            entry["action"] = action.into();
            entry
        })
    };
    rig.select(with("refuse"));
    assert_refused(&rig.pod, to);
    assert_refused(&rig.pod, to_ipv6);

    rig.select(with("wait"));
    let waiting = rig.pod.begin_connect(to);
    let mut plan = rig.plan().pod(Rig::UID, &rig.pod, Rig::everything());
    plan.addresses.truncate(1);
    rig.agent.apply(&plan);
    waiting.echo(1, 10).unwrap();
    assert_refused(&rig.pod, to_ipv6);

    rig.agent.kill();
    rig.group.lab.cut(&rig.group.members[0]);
    let unanswered = rig.pod.begin_connect(to);
    throughout(Duration::from_millis(1500), "nothing leaks", || {
        leaks.packets() == 0
    });
    assert!(unanswered.peer_addr().is_err());
}

#[test]
fn a_connection_under_a_policy_that_the_proxy_has_yet_to_get_opens_when_it_comes() {
    let mut rig = Rig::new(1);
    rig.start(rig.config().set("policies", json!([])));
    rig.select(Rig::everything());
    let early = rig.pod.begin_connect(rig.echoes()[0]);
    rig.group.members[0].rewrite_config(rig.config());
    early.echo(1, 10).unwrap();
    rig.group.assert_target_saw_only_the_floating_addresses();
}

#[test]
fn a_service_admits_a_wrapped_client_by_the_agents_word() {
    let mut rig = Rig::new(1);
    rig.masquerade();
    rig.start(rig.config().set("services.0.allowFrom", json!([])));
    let cluster_ip = SocketAddr::from(([10, 96, 0, 7], 5432));
    let service = |is_admitted: bool| {
        let action =
            json!({"gateway": "shared", "listenPort": LISTEN_PORT, "isAdmitted": is_admitted});
        [json!({
            "to": {"network": {"cidr": "10.96.0.7/32"}},
            "ports": [["TCP", 5432], ["UDP", 5432]],
            "scope": "service",
            "action": {"service": action},
        })]
    };

    rig.select(service(false));
    assert_refused(&rig.pod, cluster_ip);
    rig.select(service(true));
    rig.pod.connect(cluster_ip).echo(1, 1_000_000).unwrap();
    echo_datagram(&rig.pod.udp(cluster_ip), 2, 100).unwrap();
    assert_refused(rig.node(), rig.group.front());
    rig.group.assert_target_saw_only_the_floating_addresses();
}

#[test]
fn a_pod_that_is_no_longer_selected_loses_its_connections_and_goes_direct() {
    let mut rig = Rig::capturing(1);
    let (leaks, to) = (count_leaks(&rig), rig.echoes()[0]);
    let stream = rig.pod.connect(to);
    stream.echo(1, 10).unwrap();

    rig.agent.apply(&rig.plan());
    eventually_eq("the proxy has ended it", 0, || rig.group.active(0));
    assert_eq!(
        stream.echo(2, 10).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    assert_eq!(leaks.packets(), 0);
    assert_eq!(
        seen_as(&rig, &rig.pod, rig.target().at(80)),
        rig.node().address()
    );
    assert!(leaks.packets() > 0, "the count sees a direct connection");
}
