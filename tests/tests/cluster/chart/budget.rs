//! The disruption budget, as the API server enforces it.

use outfall_tests::{
    Finished, Process,
    cluster::{BOX_IMAGE, Cluster, Pod, RELEASE, until},
};
use serde_json::json;

fn evict(cluster: &Cluster, pod: &Pod) -> Finished {
    let path = format!(
        "/api/v1/namespaces/{}/pods/{}/eviction",
        cluster.namespace(),
        pod.name
    );
    let body =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}});
    let mut kubectl = cluster.command("kubectl");
    kubectl.args(["create", "--filename=-", "--raw", &path]);
    Process::spawn_with_input(kubectl, &body.to_string()).wait()
}

#[test]
#[ignore = "a long run"]
fn full_the_budget_lets_one_of_two_proxies_go_under_each_kind() {
    for kind in ["DaemonSet", "Deployment"] {
        let cluster = Cluster::shared();
        let mut values = cluster.values();
        values["kind"] = json!(kind);
        // Keeps the first one's successor from being ready by the second eviction.
        values["extraInitContainers"] =
            json!([{"name": "slow", "image": BOX_IMAGE, "command": ["sleep", "10"]}]);
        cluster.install(&values);
        let namespace = cluster.namespace();
        let budget =
            format!("/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets/{RELEASE}");
        until("the budget allows a disruption", || {
            cluster.api(&budget).unwrap()["status"]["disruptionsAllowed"] == 1
        });
        let proxies = cluster.proxies();

        evict(&cluster, &proxies[0]).success();
        let second = evict(&cluster, &proxies[1]);

        assert!(
            second.stderr.contains("disruption budget"),
            "{kind}: {second:?}"
        );
    }
}
