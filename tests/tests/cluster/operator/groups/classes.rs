//! Classes that cannot be used, edits by hand, and deletion.

use outfall_tests::{HTTP_PORT, eventually, eventually_eq, throughout};

use super::*;

const OWNED: &str = "statefulsets,poddisruptionbudgets,configmaps,services,pods";
const WORKLOAD: &str = "/apis/apps/v1/namespaces/egress/statefulsets/group-main";
const BUDGET: &str = "/apis/policy/v1/namespaces/egress/poddisruptionbudgets/group-main";
const METRICS: &str = "/api/v1/namespaces/egress/services/group-main-metrics";

#[test]
#[ignore = "a long run"]
fn full_bad_classes_and_edits_by_hand_restart_no_pod_and_deletion_leaves_nothing() {
    let drain = json!({"quietPeriod": "1s", "giveUpAfter": "3s"});
    let cluster = Cluster::exclusive(Mode::Nftables);
    let scene = Scene::new(&cluster, json!({"drain": drain}));
    let (before, load) = (containers(&scene.proxies()), scene.load());
    the_status_describes_the_pods(&scene);
    bad_classes_change_nothing(&scene);
    edits_are_undone(&scene);
    nothing_is_written(&scene);
    assert_eq!(containers(&scene.proxies()), before);
    finish(load).assert_nothing_lost();

    let left = || cluster.kubectl(&format!("get {OWNED} -o name -l outfall.dev/group=main"));
    cluster.kubectl("delete statefulset/group-main");
    until("new Pods run", || {
        let now = containers(&scene.proxies());
        now.len() == 2 && now.iter().all(|id| !before.contains(id))
    });
    scene.settle("the workload is back", 2, |_| true);
    assert!(left().contains("poddisruptionbudget"));
    cluster.kubectl("delete egressservice/echo --namespace=default");
    cluster.kubectl("delete proxygroup/main --timeout=10s");
    until("nothing of the group is left", || left().trim().is_empty());
}

fn the_status_describes_the_pods(scene: &Scene) {
    let proxies = scene.proxies();
    let mut addresses: Vec<_> = proxies.iter().map(Pod::address).collect();
    addresses.sort();
    assert_eq!(scene.status()["sourceAddresses"], json!(addresses));
    eventually("both have the config that the status names", || {
        let status = scene.status();
        let has_it = |pod: &Pod| {
            let answer = pod.http("GET", pod.at(HTTP_PORT), "/status");
            answer.json()["config"]["hash"] == status["configHash"]
        };
        status["configuredReplicas"] == 2 && proxies.iter().all(has_it)
    });
}

fn bad_classes_change_nothing(scene: &Scene) {
    let (cluster, operator) = (scene.cluster, &scene.operator);
    let generation = || cluster.api(WORKLOAD).unwrap()["metadata"]["generation"].take();
    let first = generation();
    let says = |reason, cause| {
        let message = operator.await_reason("ProxyGroup", MAIN, reason);
        assert!(message.contains(cause), "{message}");
        assert_eq!(generation(), first);
    };
    let tunnel = json!({"name": "wg", "image": "wg", "securityContext": {"privileged": true}});
    operator.apply("ProxyClass", MAIN, json!({"extraContainers": [tunnel]}));
    says("InvalidClass", "restartPolicy: Always");
    operator.apply("ProxyClass", MAIN, json!({"tolerations": [{"kee": "a"}]}));
    says("WorkloadRefused", "kee");
    nothing_is_written(scene);
    cluster.kubectl("delete proxyclass/main");
    says("ClassNotFound", "ProxyClass main");

    operator.apply("ProxyGroup", "early", with_class(json!({"replicas": 0})));
    operator.await_reason("ProxyGroup", "early", "ClassNotFound");
    let early = || cluster.api(&WORKLOAD.replace("main", "early"));
    assert_eq!(early(), None);
    operator.apply("ProxyClass", MAIN, json!({"metrics": {"enabled": true}}));
    eventually("the waiting group starts", || early().is_some());
    operator.await_ready("ProxyGroup", MAIN);
    assert_eq!(generation(), first);
}

fn edits_are_undone(scene: &Scene) {
    let cluster = scene.cluster;
    for (path, edit) in [
        (
            WORKLOAD,
            "set env statefulset/group-main OUTFALL_KEEP_DATAPLANE=true",
        ),
        (WORKLOAD, "set image statefulset/group-main proxy=another"),
        (
            BUDGET,
            r#"patch pdb/group-main --patch={"spec":{"maxUnavailable":2}}"#,
        ),
        (BUDGET, "delete pdb/group-main"),
        (METRICS, "set selector service/group-main-metrics a=b"),
        (METRICS, "delete service/group-main-metrics"),
    ] {
        let spec = || cluster.api(path).map(|mut object| object["spec"].take());
        let before = spec();
        assert!(before.is_some(), "{path}");
        cluster.kubectl(edit);
        eventually_eq(edit, before, spec);
    }
    scene.operator.apply("ProxyClass", MAIN, json!({}));
    eventually_eq("metrics are off", None, || cluster.api(METRICS));
}

fn nothing_is_written(scene: &Scene) {
    let operator = &scene.operator;
    let leader = operator.leader();
    let writes = || {
        let metrics = operator.metrics(&leader).0;
        let counts = metrics
            .lines()
            .filter(|line| line.contains("writes_total{"));
        let mut counts: Vec<_> = counts.map(str::to_owned).collect();
        counts.sort();
        counts
    };
    std::thread::sleep(Duration::from_secs(3));
    let first = writes();
    assert!(!first.is_empty());
    throughout(Duration::from_secs(5), "nothing is written", || {
        writes() == first
    });
}
