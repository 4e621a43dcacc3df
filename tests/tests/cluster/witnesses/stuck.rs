//! A node whose kube-proxy is stopped and whose clients are silent, and a witness that is dead.

use outfall_tests::{Conversation, Signal, proxy::Metrics};

use super::*;

/// Of 20 connections from n2, how many fail. Stale rules send each astray by the toss of a coin.
fn losses_on_n2(scene: &Scene) -> usize {
    let (client, front) = (scene.cluster.client(1), scene.cluster.front());
    (0..20).filter(|_| !client.reaches(front)).count()
}

#[track_caller]
fn assert_names_n2(report: &Value, reason: &str) {
    assert_eq!(report["nodes"]["awaited"]["names"], json!(["n2"]));
    let mut open = report["open"].as_array().unwrap().iter();
    assert!(
        open.any(|wait| wait["node"] == "n2" && wait["reason"] == reason),
        "{report}"
    );
}

/// Returns how long the drain went on after SIGCONT.
fn hold_and_release(scene: &Scene, seconds: u64) -> Duration {
    let leaving = scene.delete_behind_n2s_back();
    leaving.await_only_n2();
    leaving.is_held_by_n2_for(seconds);
    let status = format!("exec {} -- outfall status", leaving.pod.name);
    let status = scene.cluster.kubectl(&status);
    println!("{status}");
    assert!(status.contains("node n2"));
    let metrics = Metrics(leaving.get("/metrics").unwrap());
    assert_eq!(metrics.count("outfall_drain_nodes_awaited", &[]), 1);

    scene.cluster.node(1).resume_kube_proxy();
    let took = leaving.ends_after(Instant::now());

    println!("the drain ended {took:.2?} after SIGCONT");
    assert_eq!(losses_on_n2(scene), 0);
    leaving.ends_safe_with(&["n1", "n2"]);
    scene.cluster.await_gone(&leaving.pod);
    assert_eq!(losses_on_n2(scene), 0);
    let stream = scene.cluster.client(1).connect(scene.cluster.front());
    stream.echo(1, 1000).unwrap();
    stream.finish().unwrap();
    took
}

#[test]
fn a_stuck_and_silent_node_holds_the_drain_until_it_lets_go() {
    hold_and_release(&Scene::exclusive(json!({"quietPeriod": "1s"})), 4);
}

#[test]
#[ignore = "a long run"]
fn full_serial_in_either_mode_a_drain_outwaits_a_stuck_node_and_ends_within_3_s_of_it() {
    for mode in [Mode::Iptables, Mode::Nftables] {
        let scene = Scene::new(Cluster::exclusive(mode), json!({}));
        // Past the quiet period and `giveUpAfter`.
        let took = hold_and_release(&scene, 33);
        assert!(took < Duration::from_secs(3), "{mode:?}: {took:?}");
    }
}

#[test]
#[ignore = "a control"]
fn full_without_witnesses_the_stuck_nodes_next_connections_are_lost() {
    let settings = json!({"witness": {"enabled": false}});
    let scene = Scene::new(Cluster::exclusive(Mode::Nftables), settings);
    let leaving = scene.delete_behind_n2s_back();

    leaving.ends("safe");

    scene.cluster.await_gone(&leaving.pod);
    let lost = losses_on_n2(&scene);
    println!("{lost} of 20 connections were lost");
    assert!(lost > 0);
}

#[test]
#[ignore = "a long run"]
fn full_a_node_that_stays_stuck_ends_the_drain_at_its_deadline() {
    let scene =
        Scene::exclusive(json!({"deadline": "12s", "quietPeriod": "1s", "giveUpAfter": "5s"}));

    let report = scene.delete_behind_n2s_back().ends("deadline");

    assert_names_n2(&report, "routed");
    assert!(report.to_string().contains("kube-proxy is unhealthy"));
}

#[test]
#[ignore = "a long run"]
fn full_a_dead_witness_on_a_ready_node_ends_the_drain_idle() {
    let drain = json!({"quietPeriod": "1s", "giveUpAfter": "6s"});
    let scene = Scene::new(Cluster::shared(), json!({"drain": drain}));
    let (proxy, witness) = (scene.settled_proxy(), scene.witness_on_n2());
    // Its liveness probe needs at least 10 s to notice.
    scene.cluster.signal(&witness, "witness", Signal::SIGSTOP);

    let report = scene.delete(proxy).ends("idle");

    assert_names_n2(&report, "unknown");
    assert!(report["durationSeconds"].as_f64().unwrap() >= 6.0);
}
