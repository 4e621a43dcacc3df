//! A real proxy in a simulated cluster whose Service proxy is not kube-proxy.

use std::time::Duration;

use outfall_tests::{
    bench::drain::{Store, World},
    eventually, eventually_eq, eventually_some, throughout,
};
use serde_json::{Value, json};

const BEYOND_QUIET: Duration = Duration::from_millis(1500);
const STUCK: Duration = Duration::from_secs(3600);

fn world(nodes: usize) -> World {
    World::new(vec![Duration::ZERO; nodes], 1, json!({}))
}

/// Waits until the first node has confirmed a marker other than `old`.
fn next_marker(world: &World, old: &str) -> String {
    eventually_some("a new marker is confirmed", || {
        (world.nodes().confirmed.get(&0).cloned()).filter(|token| token != old)
    })
}

#[test]
fn a_terminating_pod_that_is_still_routed_stops_serving_and_asks_every_node_again() {
    let world = world(2);
    let (proxy, store) = (&world.proxy, world.store());
    let deleted = json!({"name": "proxy", "uid": "1", "deletionTimestamp": "2099-01-01T00:00:00Z"});
    store.put("pods", json!({"metadata": deleted}));
    world.list(0, false);
    let drain = world.drain();
    let first = next_marker(&world, "");
    throughout(BEYOND_QUIET, "probes veto the marker", || {
        !drain.is_answered()
    });
    eventually_eq("readiness fails", 503, || proxy.get("/servingz").status);

    world.nodes().lags[1] = STUCK;
    let mut slice = store.get("endpointslices", "service-0").unwrap();
    slice["endpoints"][0]["conditions"]["serving"] = false.into();
    world.nodes().withdrawn = true;
    store.put("endpointslices", slice);
    next_marker(&world, &first);
    throughout(BEYOND_QUIET, "the other node holds the drain", || {
        !drain.is_answered()
    });
    world.nodes().lags[1] = Duration::ZERO;
    assert_eq!(drain.response().json()["outcome"], "safe");
}

#[test]
fn a_node_with_ipvs_must_see_a_second_marker() {
    let world = world(2);
    world.nodes().ipvs = true;
    world.withdraw();
    assert_eq!(world.drain().response().json()["outcome"], "safe");
    assert_eq!(world.nodes().markers.len(), 2);
}

#[test]
fn concurrent_markers_share_a_port_that_no_pod_uses_twice() {
    let world = World::new(vec![Duration::ZERO, STUCK], 1, json!({}));
    let store = world.store();
    let others_use = |port: u16| {
        let labels = json!({"kubernetes.io/service-name": "marker"});
        let slice = json!({
            "metadata": {"name": "another", "labels": labels},
            "ports": [{"name": "http", "port": port}],
            "endpoints": [{"addresses": ["10.82.255.2"]}],
        });
        store.put("endpointslices", slice);
    };
    let moves_to = |port: u16| {
        let port_of =
            |name: &String| Some(store.get("endpointslices", name)?["ports"][0]["port"].take());
        eventually_eq("the marker's port", vec![Value::from(port)], || {
            Vec::from_iter(world.marker_slices().iter().filter_map(port_of))
        });
    };
    others_use(20_000);
    world.withdraw();
    let _drain = world.drain();
    moves_to(20_000);
    others_use(20_005);
    moves_to(20_005);
    world.list(0, true);
    world.list(0, false);
    moves_to(20_006);
}

/// A world whose first node is cordoned, while a proxy on the second is ready.
fn cordoned(prepare: fn(&Store)) -> World {
    let world = World::prepared(vec![Duration::ZERO; 2], 1, json!({}), prepare);
    let store = world.store();
    let mut node = store.get("nodes", "node-0").unwrap();
    node["spec"] = json!({"unschedulable": true});
    store.put("nodes", node);
    world
}

fn install_cilium(store: &Store, image: &str) {
    let daemon_set = json!({
        "metadata": {"name": "cilium", "namespace": "kube-system"},
        "spec": {"template": {"spec": {"containers": [{"image": image}]}}},
    });
    store.put("daemonsets", daemon_set);
}

#[test]
fn a_cordon_turns_a_proxy_unready_only_where_its_connections_survive_that() {
    let old = cordoned(|store| install_cilium(store, "cilium:v1.17.9"));
    let new = cordoned(|store| install_cilium(store, "cilium:v1.19.0"));
    eventually("it sheds under a Cilium that keeps connections", || {
        new.proxy.get("/servingz").status == 503
    });
    throughout(BEYOND_QUIET, "it serves under one that resets them", || {
        old.proxy.get("/servingz").status == 200
    });
}
