//! kubelet's own eviction, whose grace period no object shows.

use std::fs;

use outfall_tests::{TARGET_PORT, cluster::until};

use super::*;

/// It gives the hook 1 s, as a hard eviction does, and leaves no condition on the node.
#[test]
#[ignore = "a full run"]
fn full_an_eviction_for_the_pods_own_disk_limit_resets_both_ends() {
    let cluster = Cluster::shared();
    let listener = cluster.target.listen(TARGET_PORT);
    let proxy = install_one(&cluster, |values| {
        values["extraVolumes"] = json!([{"name": "small", "emptyDir": {"sizeLimit": "1Mi"}}]);
        values["extraVolumeMounts"] = json!([{"name": "small", "mountPath": "/small"}]);
    });
    let client = cluster.client(0).connect(cluster.front());
    let (target, _) = listener.accept();

    let file = format!("/proc/{}/root/small/file", proxy.process("outfall"));
    fs::write(file, vec![1; 2 << 20]).unwrap();

    until("it has ended", || {
        let pod = cluster.get(&format!("pods/{}", proxy.name));
        pod.is_some_and(|pod| pod["status"]["phase"] != "Running")
    });
    assert_reset(&client);
    assert_reset(&target);
    // kubelet may remove an evicted container before it has read how it ended, so the log must tell.
    let log = cluster.log(&proxy, "proxy");
    let (_, last_words) = log.split_once("drain report: ").expect(&log);
    assert!(last_words.contains(r#""outcome":"deadline""#), "{log}");
    for exit in cluster.exits().iter().filter(|exit| exit.pod == proxy.name) {
        assert_eq!(exit.outcome(), "deadline");
    }
    until("an Event tells why", || {
        cluster.kubectl("events").contains("Evicted")
    });
}
