//! A liveness kill runs the hook too, but must neither wait for connections nor cut them.

use std::time::{Duration, Instant};

use outfall_tests::{
    Conversation, HTTP_PORT, Signal, TARGET_PORT,
    cluster::{Cluster, Exit, Pod, until},
};
use serde_json::json;

/// `harm` makes the only proxy fail its probe, and `heal` runs once the container is killed.
fn survives_a_kill(harm: impl Fn(&Cluster, &Pod), heal: impl Fn(&Pod)) -> Exit {
    let cluster = Cluster::shared();
    let _server = cluster.target.echo(TARGET_PORT);
    let mut values = cluster.values();
    values["nodeSelector"] = json!({"kubernetes.io/hostname": "n1"});
    cluster.install(&values);
    let proxy = &cluster.proxies()[0];
    let held = cluster.client(1).connect(cluster.front());
    let meanwhile = |what, condition: &dyn Fn() -> bool| {
        until(what, || {
            held.echo(1, 1000).expect("the connection is unbroken");
            condition()
        });
    };

    let start = Instant::now();
    harm(&cluster, proxy);
    meanwhile("the container ends", &|| !cluster.exits().is_empty());
    heal(proxy);
    meanwhile("it is back", &|| {
        let pod = cluster.get(&format!("pods/{}", proxy.name)).unwrap();
        let status = &pod["status"]["containerStatuses"][0];
        status["restartCount"] == 1 && status["ready"] == true
    });
    let took = start.elapsed();

    eprintln!("ready again after {took:.1?}");
    assert!(
        took < Duration::from_secs(90),
        "it got the Pod's grace period"
    );
    assert!(cluster.kubectl("events").contains("failed liveness probe"));
    let flows = cluster.kubectl(&format!("exec {} -- outfall flows", proxy.name));
    assert!(
        flows.contains(&held.local_addr().unwrap().to_string()),
        "{flows}"
    );
    held.finish().unwrap();
    cluster.await_exit(proxy, "proxy")
}

#[test]
#[ignore = "a long run"]
fn full_a_hung_proxy_comes_back_with_its_connection_unbroken() {
    let freeze = |cluster: &Cluster, proxy: &Pod| cluster.signal(proxy, "proxy", Signal::SIGSTOP);
    assert_eq!(survives_a_kill(freeze, |_| ()).code, 137);
}

/// Here the process is well, so it hears the hook and SIGTERM, and finds that the Pod stays.
#[test]
#[ignore = "a long run"]
fn full_a_proxy_that_kubelet_cannot_reach_comes_back_with_its_connection_unbroken() {
    let block = |_: &Cluster, proxy: &Pod| {
        proxy.nft(&format!(
            "add table inet deaf
             add chain inet deaf input {{ type filter hook input priority 0; }}
             add rule inet deaf input iifname eth0 tcp dport {HTTP_PORT} drop"
        ));
    };
    let exit = survives_a_kill(block, |proxy| proxy.nft("delete table inet deaf"));
    assert_eq!(exit.outcome(), "handover");
}
