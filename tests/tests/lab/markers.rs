//! Markers, with a simulated API server and witnesses that can do what real ones do only by chance.

use std::time::Duration;

use outfall_tests::{
    bench::drain::{self, Size, World},
    eventually, eventually_eq, eventually_some, throughout,
};
use serde_json::json;

const STUCK: Duration = Duration::from_secs(3600);

/// Two Services and two nodes, of which the second is stuck.
fn world(quiet_period: &str) -> World {
    let drain = json!({"quietPeriod": quiet_period});
    World::new(vec![Duration::ZERO, STUCK], 2, drain)
}

#[test]
fn a_drain_reads_each_page_once_and_publishes_one_marker_for_all_services() {
    let figures = drain::measure(Size::of(300, 260));
    // One page for the DaemonSet, and two for each of Services, slices, nodes and Pods.
    let api = figures.api;
    assert_eq!(
        (api.pages, api.watches, api.writes),
        (9, 5, 2),
        "{figures:?}"
    );
    // A node is asked again only while it lags, which is for a second at most.
    assert!(figures.witness_calls <= 300 * 10, "{figures:?}");
}

#[test]
fn a_marker_is_replaced_whenever_it_may_no_longer_follow_the_withdrawals() {
    let world = world("1m");
    let (proxy, store) = (&world.proxy, world.store());
    assert_eq!(
        Vec::from_iter(store.state().watched.clone()),
        ["nodes", "pods"]
    );
    let labels = json!({"kubernetes.io/service-name": "marker"});
    let leftover = json!({
        "metadata": {"name": "marker-of-a-killed-process", "labels": labels},
        "endpoints": [{"addresses": [proxy.address()]}],
    });
    store.put("endpointslices", leftover);

    world.list(0, false);
    let drain = world.drain();
    eventually("the leftover is deleted", || {
        world.marker_slices().is_empty()
    });
    assert!(
        world.nodes().markers.is_empty(),
        "one Service still lists the proxy"
    );

    let mut token = None;
    let mut confirms_anew = |after: &str| {
        let confirmed = || world.nodes().confirmed.get(&0).cloned();
        let is_new = |seen: &String| Some(seen) != token.as_ref();
        token = Some(eventually_some(after, || confirmed().filter(is_new)));
        eventually_eq("void markers are deleted", 1, || {
            world.marker_slices().len()
        });
    };
    world.withdraw();
    confirms_anew("a marker after the withdrawals");
    world.list(1, true);
    world.list(1, false);
    confirms_anew("a marker after a moment of readiness");
    store.restart();
    confirms_anew("a marker after a restart of the API server");
    store.remove("endpointslices", &world.marker_slices()[0]);
    confirms_anew("a marker in place of a deleted one");

    let beyond_quiet = Duration::from_millis(1500);
    throughout(beyond_quiet, "the stuck node holds the drain", || {
        !drain.is_answered()
    });
    store.remove("nodes", "node-1");
    let report = drain.response().json();
    assert_eq!(report["outcome"], "safe", "{report}");
    assert_eq!(report["nodes"]["confirmed"]["names"], json!(["node-0"]));
    eventually("the marker is deleted", || world.marker_slices().is_empty());
}

#[test]
fn without_a_right_or_a_part_the_drain_does_without_witnesses_and_says_why() {
    type Fault = fn(&World);
    let faults: [(Fault, &str); 4] = [
        (
            |world| world.store().state().forbidden.push(("GET", "nodes")),
            "cannot watch nodes",
        ),
        (
            |world| {
                world
                    .store()
                    .state()
                    .forbidden
                    .push(("POST", "endpointslices"))
            },
            "cannot publish",
        ),
        (
            |world| world.store().remove("daemonsets", "witness"),
            "no DaemonSet witness",
        ),
        (
            |world| world.store().remove("services", "marker"),
            "no Service marker",
        ),
    ];
    for (fault, cause) in faults {
        let world = world("300ms");
        fault(&world);
        world.withdraw();
        let report = world.drain().response().json();
        assert_eq!(report["outcome"], "safe", "{report}");
        let note = report["nodes"]["note"].as_str().unwrap_or_default();
        assert!(note.contains(cause), "{report}");
    }
}

#[test]
fn a_node_that_has_long_been_not_ready_holds_the_drain_until_it_is_out_of_service() {
    let world = world("300ms");
    let since = "2020-01-01T00:00:00Z";
    let lost = json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": since});
    let mut node = json!({"metadata": {"name": "node-1"}, "status": {"conditions": [lost]}});
    world.store().put("nodes", node.clone());
    world.withdraw();
    let drain = world.drain();
    eventually("the own node confirms", || {
        world.nodes().confirmed.contains_key(&0)
    });
    throughout(Duration::from_millis(1500), "the drain waits", || {
        !drain.is_answered()
    });

    node["spec"] = json!({"taints": [{"key": "node.kubernetes.io/out-of-service"}]});
    world.store().put("nodes", node);
    assert_eq!(drain.response().json()["outcome"], "safe");
}

#[test]
fn a_server_that_asks_for_a_pause_gets_it() {
    let world = World::new(vec![Duration::ZERO], 1, json!({}));
    let store = world.store();
    world.withdraw();
    store.state().retry_after = Some(3);
    let drain = world.drain();
    let first = eventually_some("a request", || store.state().throttled.first().copied());
    // Requests that were on their way together get a second.
    let pause = first + Duration::from_secs(1)..first + Duration::from_secs(3);
    eventually("a request after the pause", || {
        store.state().throttled.last() > Some(&pause.end)
    });
    let throttled = store.state().throttled.clone();
    assert_eq!(throttled.iter().filter(|at| pause.contains(*at)).count(), 0);

    store.state().retry_after = None;
    let report = drain.response().json();
    assert_eq!(report["nodes"]["confirmed"]["count"], 1, "{report}");
}
