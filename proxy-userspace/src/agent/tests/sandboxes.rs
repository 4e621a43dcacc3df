use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::*;
use crate::agent::{
    members::{is_mistaken, unplaced},
    sandbox::Sandbox,
    search::{Sighting, pair},
    view::{Table, tests::policy},
};

fn records<const N: usize>(sandboxes: [Sandbox; N]) -> Sandboxes {
    let each = sandboxes.into_iter().enumerate();
    each.map(|(index, sandbox)| (index.to_string(), sandbox.into()))
        .collect()
}

fn billing_policy() -> View {
    let mut view = View::with_group();
    view.put_policy(policy(Some("shop"), 1, json!({"app": "billing"})));
    view
}

#[test]
fn a_sandbox_keeps_what_was_known_of_its_pod_and_waits_if_nothing_was() {
    let (mut view, mut members) = (billing_policy(), Members::default());
    let sandboxes = records([sandbox("shop", "a", "a"), sandbox("blog", "b", "b")]);
    let mut actions = |view: &View| summary(&planner().plan(view, &members.join(view, &sandboxes)));
    assert_eq!(actions(&view), "a: wait");
    view.put_pod("shop", "a", json!({"app": "billing"}));
    assert_eq!(actions(&view), "a: 1");

    // It is deleted by force, and its StatefulSet makes the next with other labels.
    view.pods = Table::default();
    assert_eq!(actions(&view), "a: 1");
    view.put_pod_object(json!({"metadata": {"namespace": "shop", "name": "a", "uid": "next"}}));
    assert_eq!(actions(&view), "a: 1");
}

#[test]
fn a_static_pod_goes_by_its_mirror_and_a_pod_by_its_newest_sandbox() {
    let mut view = billing_policy();
    view.put_pod_object(json!({"metadata": {
        "namespace": "shop", "name": "a", "uid": "mirror", "labels": {"app": "billing"},
        "annotations": {"kubernetes.io/config.mirror": "hash"},
    }}));
    let (mut new, old) = (sandbox("shop", "a", "hash"), sandbox("shop", "a", "hash"));
    (new.recorded, new.interface) = (old.recorded + Duration::from_secs(1), "new0".into());
    let plan = planner().plan(&view, &Members::default().join(&view, &records([new, old])));
    assert_eq!(summary(&plan), "mirror: 1");
    assert_eq!(plan.pods["mirror"].interface, "new0");
}

fn running(name: &str, phase: &str, hosts: &[u8]) -> Value {
    let addresses = Vec::from_iter(
        hosts
            .iter()
            .map(|host| json!({"ip": format!("10.0.0.{host}")})),
    );
    json!({
        "metadata": {"namespace": "shop", "name": name, "uid": name},
        "status": {"phase": phase, "podIPs": addresses},
    })
}

#[test]
fn a_search_places_a_pod_only_where_its_address_leaves_no_doubt() {
    let mut view = View::default();
    for (name, phase, hosts) in [
        ("plain", "Running", &[1, 2][..]),
        ("ended", "Succeeded", &[1]),
        ("stale", "Running", &[3]),
        ("fresh", "Running", &[3]),
        ("doubled", "Running", &[4]),
        ("absent", "Running", &[5]),
    ] {
        view.put_pod_object(running(name, phase, hosts));
    }
    let sightings =
        [("x", 1), ("x", 2), ("y", 3), ("z", 4), ("w", 4)].map(|(netns, host)| Sighting {
            netns: sandbox("", "", netns).netns,
            interface: "net7".into(),
            address: [10, 0, 0, host].into(),
        });
    let found = pair(&unplaced(&view, &[]), &sightings, SystemTime::UNIX_EPOCH);
    assert!(found.keys().eq(["found-plain"]));
    let plain = &found["found-plain"];
    assert_eq!(
        (&plain.netns, &*plain.interface),
        (&sightings[0].netns, "net7")
    );

    assert!(!is_mistaken(&view, plain));
    view.put_pod_object(running("plain", "Running", &[9]));
    assert!(is_mistaken(&view, plain));
}
