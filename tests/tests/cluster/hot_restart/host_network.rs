//! On the host's network a Pod hands over to the next, or else leaves its node as it found it.

use std::time::Instant;

use outfall_tests::{
    Conversation, Server, TARGET_PORT,
    cluster::{BOX_IMAGE, Carried, Mode, PROXY_SELECTOR, Pod, RELEASE, until, until_some},
    proxy::binary,
};

use super::*;

/// A release on the host's network.
struct Fixture {
    old: Vec<Pod>,
    values: Value,
    /// What each node showed before.
    rules: [String; 2],
    _server: Server,
    cluster: Cluster,
}

impl Fixture {
    fn new(mode: Mode, mut settings: Value) -> Self {
        let cluster = Cluster::exclusive(mode);
        settings["hostNetwork"] = json!(true);
        let values = values(&cluster, settings);
        let rules = [0, 1].map(|node| cluster.node(node).netns().exec("ip rule"));
        cluster.install(&values);
        Self {
            old: cluster.proxies(),
            values,
            rules,
            _server: cluster.target.echo(TARGET_PORT),
            cluster,
        }
    }

    fn with_short_drains() -> Self {
        let drain = json!({"quietPeriod": "1s", "giveUpAfter": "5s"});
        Self::new(Mode::Nftables, json!({"drain": drain}))
    }

    fn roll(&self) -> (Vec<Exit>, Carried) {
        let (cluster, start) = (&self.cluster, Instant::now());
        let workload = HELD_THROUGHOUT.start(cluster);
        cluster.kubectl("rollout restart daemonset");
        cluster.await_rollout();
        let exits = self.old.iter().map(|pod| cluster.await_exit(pod, "proxy"));
        let (exits, carried) = (exits.collect(), workload.finish());
        println!("after {:.1?}: {carried:?}", start.elapsed());
        (exits, carried)
    }

    /// Returns the node that has a datapath and, for some seconds, no process.
    fn begin_a_slow_handover(&self) -> usize {
        let slow = json!({"name": "slow", "image": BOX_IMAGE, "command": ["sleep", "10"]});
        let mut values = self.values.clone();
        values["extraInitContainers"] = json!([slow]);
        self.cluster.upgrade(&values);
        let exit = until_some("a proxy exits", || self.cluster.exits().into_iter().next());
        assert_eq!(exit.outcome(), "handover");
        usize::from(exit.node == "n2")
    }

    /// What `outfall cleanup` finds.
    fn leftovers(&self, node: usize) -> String {
        let line = format!("{} cleanup", binary().display());
        self.cluster.node(node).netns().exec(&line)
    }

    #[track_caller]
    fn assert_clean(&self, node: usize) {
        let netns = self.cluster.node(node).netns();
        assert_eq!(netns.exec("ip rule"), self.rules[node]);
        let found = self.leftovers(node);
        assert!(found.starts_with("nothing of Outfall's"), "{found}");
    }

    fn await_no_proxy(&self) {
        until("no proxy is left", || {
            let pods = format!("pods?labelSelector={PROXY_SELECTOR}");
            self.cluster.list(&pods).is_empty()
        });
    }

    #[track_caller]
    fn assert_both_clean_once_the_pods_are_gone(&self) {
        self.await_no_proxy();
        (0..2).for_each(|node| self.assert_clean(node));
    }
}

fn roll_losing_nothing(mode: Mode, hook: &str) {
    let fixture = Fixture::new(mode, json!({"preStop": hook}));
    let (exits, carried) = fixture.roll();
    carried.assert_nothing_lost();
    assert_handed_over(&fixture.cluster, &exits, "pod");
}

#[test]
#[ignore = "a long run"]
fn full_a_rollout_cuts_and_refuses_no_connection() {
    roll_losing_nothing(Mode::Nftables, "exec");
}

#[test]
#[ignore = "a long run"]
fn full_a_rollout_with_the_http_hook_in_iptables_mode_cuts_and_refuses_no_connection() {
    roll_losing_nothing(Mode::Iptables, "httpGet");
}

#[test]
#[ignore = "a control"]
fn full_a_rollout_cuts_connections_when_the_api_cannot_be_read() {
    let (exits, carried) = Fixture::new(Mode::Nftables, without_handover(json!({}))).roll();
    assert!(exits.iter().all(|exit| exit.outcome() == "deadline"));
    assert!(carried.transfers.lost >= 2, "{carried:?}");
}

#[test]
#[ignore = "a long run"]
fn full_a_node_that_is_no_longer_selected_or_used_as_the_network_is_drained_and_left_clean() {
    let mut fixture = Fixture::new(Mode::Nftables, json!({}));
    let cluster = &fixture.cluster;
    let short = Workload {
        transfers: None,
        ..HELD_THROUGHOUT
    };
    let workload = short.start(cluster);

    cluster.kubectl("taint node n1 other=work:NoSchedule");
    cluster.kubectl(&format!("delete pod {}", fixture.old[0].name));
    let exit = cluster.await_exit(&fixture.old[0], "proxy");
    assert_eq!(exit.outcome(), "safe");
    assert_eq!(exit.report()["nodes"]["confirmed"]["count"], 2);
    fixture.assert_clean(0);

    fixture.values["hostNetwork"] = json!(false);
    cluster.upgrade(&fixture.values);
    assert_eq!(
        cluster.await_exit(&fixture.old[1], "proxy").outcome(),
        "safe"
    );
    fixture.assert_clean(1);
    workload.finish().assert_nothing_lost();
}

#[test]
#[ignore = "a long run"]
fn full_an_uninstall_in_the_middle_of_a_handover_leaves_both_nodes_clean() {
    let fixture = Fixture::with_short_drains();
    let cluster = &fixture.cluster;
    let held = cluster.client(0).connect(cluster.front());
    fixture.begin_a_slow_handover();

    cluster.helm(&format!("uninstall {RELEASE}"));

    held.echo(1, 1000).expect("it outlives the release");
    held.finish().unwrap();
    fixture.assert_both_clean_once_the_pods_are_gone();
    assert_eq!(cluster.kubectl("get jobs -o name").trim(), "");
}

#[test]
#[ignore = "a control"]
fn full_the_same_uninstall_without_its_hook_leaves_a_datapath_for_cleanup() {
    let fixture = Fixture::with_short_drains();
    let node = fixture.begin_a_slow_handover();
    fixture
        .cluster
        .helm(&format!("uninstall {RELEASE} --no-hooks"));
    fixture.await_no_proxy();
    assert!(fixture.leftovers(node).contains("eth0"));
    fixture.assert_clean(node);
}

#[test]
#[ignore = "a long run"]
fn full_deleting_the_namespace_leaves_both_nodes_clean() {
    let fixture = Fixture::with_short_drains();
    fixture
        .cluster
        .kubectl("delete namespace egress --wait=false");
    fixture.assert_both_clean_once_the_pods_are_gone();
}
