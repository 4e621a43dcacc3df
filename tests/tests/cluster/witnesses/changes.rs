//! The cluster changes under a drain. A stuck n2 keeps the drain open for as long as it takes.

use outfall_tests::cluster::until;

use super::*;

#[test]
#[ignore = "a long run"]
fn full_a_node_with_the_autoscalers_taint_is_witnessed_and_its_kube_proxy_is_healthy() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    cluster.kubectl("taint node n2 ToBeDeletedByClusterAutoscaler=1:NoSchedule");
    let scene = Scene::new(cluster, json!({}));
    let (node, witness) = (scene.cluster.node(1), scene.witness_on_n2());
    eventually_eq("kube-proxy's /healthz fails", 503, || {
        witness
            .http("GET", (node.address(), 10256).into(), "/healthz")
            .status
    });
    throughout(Duration::from_secs(2), "the witness goes by /livez", || {
        let metrics = witness.http("GET", witness.at(9003), "/metrics").body;
        metrics.contains(r#"outfall_witness_kube_proxy{state="healthy"} 1"#)
    });

    scene
        .delete(scene.settled_proxy())
        .ends_safe_with(&["n1", "n2"]);
}

#[test]
#[ignore = "a long run"]
fn full_a_node_that_joins_in_mid_drain_is_asked_too() {
    let scene = Scene::exclusive(json!({}));
    let leaving = scene.delete_behind_n2s_back();
    leaving.await_only_n2();

    let _n3 = scene.cluster.add_third_node();
    until("n3 confirms", || {
        leaving.is_held_by_n2_for(0);
        leaving.nodes("confirmed") == json!(["n1", "n3"])
    });
    scene.cluster.node(1).resume_kube_proxy();

    leaving.ends_safe_with(&["n1", "n2", "n3"]);
}

#[test]
#[ignore = "a long run"]
fn full_a_node_that_is_deleted_in_mid_drain_stops_counting() {
    let scene = Scene::exclusive(json!({}));
    let leaving = scene.delete_behind_n2s_back();
    leaving.await_only_n2();
    scene.cluster.node(1).switch_off();
    leaving.is_held_by_n2_for(3);

    scene.cluster.kubectl("delete node n2");

    leaving.ends_safe_with(&["n1"]);
}

#[test]
#[ignore = "a long run"]
fn full_a_drain_rides_out_a_restart_of_the_api_server() {
    let scene = Scene::exclusive(json!({}));
    let leaving = scene.delete_behind_n2s_back();
    leaving.await_only_n2();

    // Longer than the quiet period, which must not take the witnesses' place.
    scene
        .cluster
        .without_api_server(|| leaving.is_held_by_n2_for(12));
    leaving.is_held_by_n2_for(5);
    scene.cluster.node(1).resume_kube_proxy();

    leaving.ends_safe_with(&["n1", "n2"]);
}

#[test]
#[ignore = "a long run"]
fn full_a_new_witness_takes_over_a_stuck_node_in_mid_drain() {
    let scene = Scene::exclusive(json!({"quietPeriod": "1s"}));
    let (witness, leaving) = (scene.witness_on_n2(), scene.delete_behind_n2s_back());
    leaving.await_only_n2();

    scene
        .cluster
        .kubectl(&format!("delete pod {}", witness.name));
    leaving.is_held_by_n2_for(5);
    scene.cluster.node(1).resume_kube_proxy();

    leaving.ends_safe_with(&["n1", "n2"]);
}
