//! An ingress group rolls under a client's connections.

use outfall_tests::{Load, Process, Stats};

use super::*;

/// Gives what became of the client's connections, and the drains' reports.
fn roll(cluster: &Cluster, operator: &Operator, door: SocketAddr) -> (Stats, Vec<Value>) {
    let load = Load {
        workers: 24,
        per_second: Some(100),
        long: 12,
        long_for: Duration::from_secs(20),
        patience: Duration::from_secs(5),
        most_lost: 1_000,
        ..Load::to(door)
    };
    let load = load.start_in(&cluster.target);
    operator.apply("ProxyClass", "door", json!({"labels": {"colour": "green"}}));
    let pods = || cluster.pods("outfall.dev/group=door");
    until("a balancer that asks a Pod is told to let go", || {
        pods().iter().any(|pod| {
            let answer = pod
                .call("GET", pod.at(HTTP_PORT), "/readyz")
                .and_then(|call| call.try_response());
            answer.is_ok_and(|answer| {
                answer.status == 503 && answer.header("outfall-draining").is_some()
            })
        })
    });
    let exits = operator.await_green("door").into_iter();
    let rolled = (load.stop(), Vec::from_iter(exits.map(|exit| exit.report())));
    println!("{:?}\n{}", rolled.0, json!(rolled.1));
    rolled
}

fn roll_at_one_node(mode: Mode, drain: Value) -> (Stats, Vec<Value>) {
    let cluster = Cluster::exclusive(mode);
    let group = json!({"drain": drain, "service": {"protocols": ["TCP", "UDP"]}});
    let (operator, _server) = expose(&cluster, group);
    operator.await_reason(KIND, WEB, "AwaitingAddress");
    provide_balancer(&cluster);
    roll(&cluster, &operator, external_addresses(&operator, WEB)[0])
}

#[track_caller]
fn assert_lossless((stats, reports): (Stats, Vec<Value>)) {
    assert!(stats.long > 12 && stats.completed == stats.opened);
    assert_eq!(reports.len(), 2);
    for report in reports {
        assert_eq!(report["outcome"], "safe");
        assert_eq!(report["nodes"]["confirmed"]["count"], 2);
        // No witness speaks for the balancer, so it gets the whole quiet period.
        assert!(report["durationSeconds"].as_f64().unwrap() >= 10.0);
    }
}

#[test]
#[ignore = "a long run"]
fn full_a_client_outside_loses_nothing_through_a_roll() {
    for mode in [Mode::Nftables, Mode::Iptables] {
        assert_lossless(roll_at_one_node(mode, json!({})));
    }
}

#[test]
#[ignore = "a long run"]
fn full_nor_does_one_behind_haproxy_which_checks_each_node_under_the_local_policy() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let local = json!({"perNode": true, "service": {"externalTrafficPolicy": "Local", "protocols": ["TCP", "UDP"]}});
    let (operator, _server) = expose(&cluster, local);
    operator.await_reason(KIND, WEB, "AwaitingAddress");
    provide_balancer(&cluster);
    operator.await_ready(KIND, WEB);
    let spec = &cluster.get("services/group-door-external").unwrap()["spec"];
    let (port, health) = (&spec["ports"][0]["nodePort"], &spec["healthCheckNodePort"]);
    let mut config = "listen door\n bind :80\n mode tcp\n retries 0\n option httpchk\n \
                      timeout connect 3s\n timeout client 1m\n timeout server 1m\n"
        .to_owned();
    for node in [0, 1].map(|index| cluster.node(index)) {
        let (name, address) = (node.name(), node.address());
        config += &format!(
            " server {name} {address}:{port} check port {health} inter 2s fall 2 rise 1\n"
        );
    }
    let host = cluster.outside(Ipv4Addr::new(192, 0, 2, 80));
    let mut haproxy = host.command("haproxy");
    haproxy.args(["-db", "-f", "/dev/stdin"]);
    let haproxy = Process::spawn_with_input(haproxy, &config);
    until("HAProxy serves", || carries(&cluster.target, host.at(80)));
    assert_lossless(roll(&cluster, &operator, host.at(80)));
    assert_eq!(
        haproxy.stderr().matches(" is DOWN").count(),
        2,
        "{}",
        haproxy.stderr()
    );
}

#[test]
#[ignore = "a control"]
fn full_a_roll_with_no_time_to_drain_loses_an_outside_clients_connections() {
    assert!(
        roll_at_one_node(Mode::Nftables, json!({"deadline": "1s"}))
            .0
            .lost
            > 0
    );
}
