//! Open connections outlive the agents and the proxies, on the owner's node, the standby's and a third.

use std::net::{SocketAddr, TcpStream};

use outfall_tests::{
    Conversation, Signal, TARGET_PORT,
    cluster::{Cluster, Layout, Pod, until},
    floating::{Crowd, RunningCrowd},
};
use serde_json::json;

use super::scene::*;

const NODES: usize = 3;
/// The partner's port at which it is the first to speak.
const PUSH_PORT: u16 = TARGET_PORT + 2;

/// What one Pod has open.
struct Client {
    pod: Pod,
    crowd: RunningCrowd,
    /// Both ends of connections to a name, on which the Pod never sends.
    quiet: Vec<(TcpStream, TcpStream)>,
}

impl Client {
    fn start(scene: &Scene, pod: Pod) -> Self {
        scene.await_captured(&pod);
        scene.sh(&pod, "nslookup exact.partner.example.").success();
        let listener = scene.partner.listen(PUSH_PORT);
        let open = |to| {
            (
                pod.connect(SocketAddr::new(to, PUSH_PORT)),
                listener.accept().0,
            )
        };
        let fronts = scene.host("api.partner").into_iter();
        let fronts = Vec::from_iter(fronts.map(|to| SocketAddr::new(to, TARGET_PORT)));
        Self {
            quiet: scene.host("exact.partner").into_iter().map(open).collect(),
            crowd: Crowd::to(fronts).start(&pod),
            pod,
        }
    }

    #[track_caller]
    fn finish(self) {
        let census = self.crowd.stop();
        println!("on {}: {census}", self.pod.node);
        census.assert_none_lost();
    }
}

/// The partner is heard on each quiet connection, and the busy ones and new ones work.
#[track_caller]
fn all_work(scene: &Scene, clients: &[Client], after: &str) {
    for Client { pod, crowd, quiet } in clients {
        println!("the Pod on {} works after {after}", pod.node);
        for (near, far) in quiet {
            far.send_seeded(1, 10_000).unwrap();
            near.expect_seeded(1, 10_000).unwrap();
        }
        crowd.await_answers();
        assert_eq!(scene.sources(pod, "exact.partner"), scene.addresses);
    }
}

fn the_agents_roll(scene: &Scene) {
    let old = scene.agents();
    assert_eq!(old.len(), NODES);
    scene.cluster.kubectl(&format!("rollout restart {AGENTS}"));
    old.iter().for_each(|pod| scene.cluster.await_gone(pod));
    scene.cluster.await_rollout();
}

fn the_proxies_roll(scene: &Scene) {
    let old = scene.operator.proxies(GROUP);
    assert_eq!(old.len(), NODES);
    scene.patch("proxyclasses", json!({"labels": {"colour": "green"}}));
    old.iter().for_each(|pod| scene.cluster.await_gone(pod));
    await_whole_group(scene);
}

fn await_whole_group(scene: &Scene) {
    until("every proxy is ready", || {
        let proxies = scene.operator.proxies(GROUP);
        proxies.iter().filter(|pod| pod.is_ready()).count() == NODES
    });
    scene.operator.await_in_sync();
}

#[test]
#[ignore = "a long run"]
fn full_no_open_connection_is_lost_to_a_roll_or_to_the_owners_death() {
    let cluster = Cluster::laid_out(Layout {
        nodes: NODES as u8,
        dual_stack: true,
        ..layout()
    });
    let scene = Scene::new(&cluster);
    scene.set_policy(json!([
        {"cidr": "203.0.113.0/28"},
        {"cidr": "2001:db8::cb00:7100/124"},
        {"host": "exact.partner.example"},
    ]));
    await_whole_group(&scene);
    let pods = scene.start([0, 1, 2].map(|node| sleeper(&format!("on-{node}"), "billing", node)));
    let mut clients = Vec::from(pods.map(|pod| Client::start(&scene, pod)));
    all_work(&scene, &clients, "the start");

    the_agents_roll(&scene);
    all_work(&scene, &clients, "the agents' roll");
    the_proxies_roll(&scene);
    all_work(&scene, &clients, "the proxies' roll");

    let owner = scene.operator.await_in_sync().owner;
    cluster.signal(&scene.proxy(owner), "proxy", Signal::SIGKILL);
    until("another proxy is the owner", || {
        scene.operator.await_in_sync().owner != owner
    });
    all_work(&scene, &clients, "the owner's SIGKILL");

    await_whole_group(&scene);
    let owner = scene.operator.await_in_sync().owner;
    clients.remove(owner).finish();
    cluster.node(owner).switch_off();
    all_work(&scene, &clients, "the owner's power cut");

    clients.into_iter().for_each(Client::finish);
    scene.assert_no_leak("api.partner");
    scene.assert_no_leak("exact.partner");
}
