//! Nodes that keep up.

use super::*;

#[test]
#[ignore = "a measurement"]
fn full_serial_an_unused_proxys_drain_ends_within_3_s_of_its_deletion() {
    for mode in [Mode::Iptables, Mode::Nftables] {
        let scene = Scene::new(Cluster::exclusive(mode), json!({}));
        let mut times = [(); 10].map(|()| {
            let proxy = scene.settled_proxy();
            // From before kubectl starts, so with the time that kubelet takes to run the hook.
            let start = Instant::now();
            let leaving = scene.delete(proxy);
            let took = leaving.ends_after(start);
            leaving.ends_safe_with(&["n1", "n2"]);
            scene.cluster.await_gone(&leaving.pod);
            took
        });
        times.sort();
        let median = (times[4] + times[5]) / 2;
        println!("{mode:?}: median {median:.2?} of {times:.2?}");
        assert!(median < Duration::from_secs(3) && times[9] < Duration::from_secs(5));
    }
}

#[test]
#[ignore = "a long run"]
fn full_a_node_that_cannot_run_a_witness_gets_the_quiet_period_and_no_marker_is_left() {
    let witness = json!({"nodeSelector": {"kubernetes.io/hostname": "n1"}});
    let settings = json!({"witness": witness, "drain": {"quietPeriod": "5s"}});
    let scene = Scene::new(Cluster::shared(), settings);
    let leaving = scene.delete(scene.settled_proxy());
    let markers = || {
        let slices =
            "get endpointslices --output=name --selector=kubernetes.io/service-name=outfall-marker";
        scene.cluster.kubectl(slices).lines().count()
    };
    eventually_eq("there is a marker", 1, markers);

    let report = leaving.ends_safe_with(&["n1"]);

    assert_eq!(report["nodes"]["unconfirmed"]["names"], json!(["n2"]));
    assert!(report["durationSeconds"].as_f64().unwrap() >= 5.0);
    eventually_eq("the marker is gone", 0, markers);
}

#[test]
#[ignore = "a long run"]
fn full_proxies_that_drain_together_each_hear_from_both_nodes() {
    let settings =
        json!({"replicas": 4, "rollingUpdate": {"maxSurge": 4}, "limits": {"flows": 1024}});
    let scene = Scene::new(Cluster::shared(), settings);
    let (cluster, old) = (&scene.cluster, scene.cluster.proxies());
    assert_eq!(old.len(), 4);

    cluster.kubectl("rollout restart deployment");

    for pod in old {
        Leaving { pod, cluster }.ends_safe_with(&["n1", "n2"]);
    }
}
