//! Proxies that are replaced with no drain, since the next one takes their connections over.

mod host_network;
mod in_place;

use std::time::Duration;

use outfall_tests::cluster::{Cluster, Exit, Workload};
use serde_json::{Value, json};

/// Each proxy carries a connection that stays open until the workload is finished.
const HELD_THROUGHOUT: Workload = Workload {
    nodes: &[0, 1],
    per_second: 100,
    transfers: Some(Duration::ZERO),
};

/// `settings` are laid over the chart's defaults.
fn values(cluster: &Cluster, mut settings: Value) -> Value {
    settings["services"] = cluster.values()["services"].take();
    settings["services"][0]["allowFrom"] = json!(["10.88.0.0/15"]);
    if settings["kind"].is_null() {
        settings["kind"] = json!("DaemonSet");
    }
    settings
}

/// For controls. A proxy that cannot read the API drains, here for a short time.
fn without_handover(mut settings: Value) -> Value {
    settings["rbac"] = json!({"create": false});
    settings["drain"] = json!({"deadline": "3s", "quietPeriod": "1s", "giveUpAfter": "2s"});
    settings
}

#[track_caller]
fn assert_handed_over(cluster: &Cluster, exits: &[Exit], to: &str) {
    assert_eq!(exits.len(), 2, "{exits:?}");
    for exit in exits {
        assert_eq!(exit.outcome(), "handover");
        assert_eq!(exit.report()["to"], to);
    }
    for selector in ["reason=FailedPreStopHook", "source=outfall"] {
        let events = cluster.list(&format!("events?fieldSelector={selector}"));
        assert!(events.is_empty(), "{events:?}");
    }
}
