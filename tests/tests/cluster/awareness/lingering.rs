//! Clients that never leave by themselves: steady UDP senders and connection pools.

use std::{thread, time::Duration};

use outfall_tests::{Conversation, TARGET_PORT, cluster::until, traffic::echo_datagram};

use super::*;

fn has_exited(cluster: &Cluster, proxy: &Pod) -> bool {
    cluster.exits().iter().any(|exit| exit.pod == proxy.name)
}

#[test]
#[ignore = "a full run"]
fn full_a_steady_udp_sender_moves_to_the_successor_and_the_drain_ends_safe() {
    let cluster = Cluster::shared();
    let _server = cluster.target.echo(TARGET_PORT);
    let old = install_one(&cluster, |_| {});
    let socket = cluster.client(0).udp(cluster.front());
    socket
        .set_read_timeout(Some(Duration::from_secs(1)))
        .unwrap();
    echo_datagram(&socket, 0, 100).unwrap();

    cluster.kubectl("rollout restart deployment");
    let (mut sent, mut lost) = (0, 0);
    until("the old proxy exits", || {
        sent += 1;
        lost += u64::from(echo_datagram(&socket, 0, 100).is_err());
        has_exited(&cluster, &old)
    });

    println!("{lost} of {sent} datagrams went unanswered");
    assert_eq!(cluster.await_exit(&old, "proxy").outcome(), "safe");
    assert_one_event(&cluster, &old, "Normal DrainSafe");
    // An answer that is on its way as kube-proxy forgets the flow cannot be translated back.
    assert!(lost <= 1);
    echo_datagram(&socket, 0, 100).unwrap();
    let new = cluster.proxies().remove(0);
    assert_eq!(status(&new)["services"][0]["active"]["udp"], 1);
}

/// Rolls the proxy under a pool of four connections. One of them makes slow requests, for longer
/// than a connection may be idle. Returns the drain's report.
fn roll_under_a_pool(drain: Value) -> Value {
    let cluster = Cluster::shared();
    let listener = cluster.target.listen(TARGET_PORT);
    let old = install_one(&cluster, |values| values["drain"] = drain);
    let open = |_| {
        (
            cluster.client(0).connect(cluster.front()),
            listener.accept().0,
        )
    };
    let pool = [(); 4].map(open);
    let request = |seed| {
        let (client, target) = &pool[0];
        client.send_seeded(seed, 100).unwrap();
        target.expect_seeded(seed, 100).unwrap();
        thread::sleep(Duration::from_millis(1500));
        target.send_seeded(seed, 1000).unwrap();
        client.expect_seeded(seed, 1000).unwrap();
    };

    cluster.kubectl("rollout restart deployment");
    until("the drain begins", || {
        request(0);
        code(&old, "/readyz") == 503
    });
    (1..=8).for_each(request);

    let exit = cluster.await_exit(&old, "proxy");
    for (client, target) in &pool {
        assert_reset(client);
        assert_reset(target);
    }
    println!("{}", exit.message);
    exit.report()
}

#[test]
#[ignore = "a full run"]
fn full_a_pool_is_closed_between_its_requests_and_the_drain_ends_safe() {
    let drain = json!({"deadline": "40s", "quietPeriod": "2s", "closeIdleAfter": "4s"});
    let report = roll_under_a_pool(drain);
    assert_eq!(
        (&report["outcome"], &report["closedIdle"]),
        (&json!("safe"), &json!(4))
    );
}

#[test]
#[ignore = "a control"]
fn full_without_close_idle_after_a_pool_holds_the_drain_to_its_deadline() {
    let report = roll_under_a_pool(json!({"deadline": "25s", "quietPeriod": "2s"}));
    assert_eq!(
        (&report["outcome"], &report["closedIdle"]),
        (&json!("deadline"), &json!(0))
    );
}
