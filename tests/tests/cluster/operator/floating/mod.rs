//! A group with floating addresses on three nodes, and the database sessions that outlive each.

mod clients;
mod scene;

use outfall_tests::{
    Conversation, Signal, TARGET_PORT,
    cluster::{Cluster, Mode, until},
};
use serde_json::json;

use self::{clients::Clients, scene::*};
use super::postgres;

/// The group serves all the while, and none of its Pods restarts.
fn addresses_come_go_and_come_again(scene: &Scene) {
    let (containers, key) = (scene.containers(), scene.key());
    let held = Vec::from_iter(
        scene
            .clients
            .iter()
            .map(|client| client.connect(scene.echo)),
    );
    let load = scene.short_connections();

    scene.set_addresses(&[ADDRESS, GRANTED]);
    let mut spec = scene.echo_spec();
    spec["sourceAddress"] = json!(GRANTED);
    scene.operator.apply("EgressService", "default/own", spec);
    scene.operator.await_ready("EgressService", "default/own");
    let own = scene.operator.front("default/own", TARGET_PORT);
    scene.await_source(scene.echo, |source| source == ADDRESS);
    scene.await_source(own, |source| source == GRANTED);
    (scene.cluster).kubectl("--namespace=default delete egressservice own");

    scene.set_addresses(&[]);
    scene.await_source(scene.echo, |source| scene.nodes().contains(&source));
    scene.set_addresses(&[ADDRESS]);
    scene.await_source(scene.echo, |source| source == ADDRESS);

    assert_nothing_lost(load);
    for stream in held {
        stream
            .echo(1, 1000)
            .expect("it is older than the addresses");
        stream.finish().unwrap();
    }
    assert_eq!((scene.containers(), scene.key()), (containers, key));
}

fn each_node_is_drained_while_it_is_the_owner(scene: &Scene, clients: &Clients) {
    for node in 0..NODES {
        scene.move_to(node);
        let name = scene.cluster.node(node).name();
        (scene.cluster).kubectl(&format!("drain {name} --ignore-daemonsets --force"));
        until("the addresses leave the node", || {
            scene.await_in_sync().owner != node
        });
        clients.work(&format!("the drain of {name}"));
        scene.cluster.kubectl(&format!("uncordon {name}"));
        scene.await_ready();
    }
}

fn the_group_is_upgraded(scene: &Scene, clients: &Clients) {
    let (old, before) = (scene.containers(), scene.await_in_sync());
    let image = scene.cluster.second_tag(&scene.proxy(0));
    scene
        .operator
        .apply("ProxyClass", GROUP, json!({"image": image}));
    until("every proxy has a new container", || {
        let new = scene.containers();
        new.len() == NODES && new.is_disjoint(&old)
    });
    scene.await_ready();
    clients.work("an upgrade");
    let last = scene.exits().pop().unwrap();
    assert_eq!(last.node, scene.cluster.node(before.owner).name());
}

fn the_owner_is_replaced(scene: &Scene, clients: &Clients) {
    let node = scene.await_in_sync().owner;
    let pod = scene.proxy(node);
    scene.cluster.kubectl(&format!("delete pod {}", pod.name));
    assert_ne!(scene.await_ready().owner, node);
    clients.work("a member's replacement");
}

fn the_owner_is_killed(scene: &Scene, clients: &Clients) {
    let before = scene.await_in_sync();
    (scene.cluster).signal(&scene.proxy(before.owner), "proxy", Signal::SIGKILL);
    clients.work("a SIGKILL");
    assert_ne!(scene.await_ready().owner, before.owner);
    clients.work("the killed proxy's return");
}

fn the_addresses_move_and_the_owner_is_killed_with_no_api_server(scene: &Scene, clients: &Clients) {
    let next = scene.await_in_sync().standby;
    let proxy = scene.proxy(next);
    scene.cluster.without_api_server(|| {
        scene.move_to(next);
        clients.work("a move with no API server");
        scene.cluster.signal(&proxy, "proxy", Signal::SIGKILL);
        clients.work("a SIGKILL with no API server");
    });
    assert_ne!(scene.await_ready().owner, next);
    clients.work("the API server's return");
}

fn the_owners_node_loses_power(scene: &Scene, clients: &mut Clients) {
    let node = scene.await_in_sync().owner;
    clients.finish_on(scene.cluster.node(node).name());
    scene.cluster.node(node).switch_off();
    clients.work("a power cut");
    until("the status names another node", || {
        let now = scene.status()["addresses"][0]["node"].take();
        now.is_string() && now != scene.cluster.node(node).name()
    });
}

fn sessions_outlive_their_nodes(mode: Mode) {
    let cluster = Cluster::with_nodes(mode, NODES as u8);
    let _servers = (
        postgres::serve(&cluster.target),
        cluster.target.echo(TARGET_PORT),
    );
    let scene = Scene::new(&cluster);
    addresses_come_go_and_come_again(&scene);
    let mut clients = Clients::start(&scene);
    let endpoints = scene.endpoint_versions();

    let load = scene.short_connections();
    each_node_is_drained_while_it_is_the_owner(&scene, &clients);
    the_group_is_upgraded(&scene, &clients);
    the_owner_is_replaced(&scene, &clients);
    assert_nothing_lost(load);
    let outcomes = Vec::from_iter(scene.exits().iter().map(|exit| exit.outcome()));
    assert_eq!(outcomes, ["handover"; NODES + 1]);

    // A crash may reset the youngest connections, so only the lasting ones go on from here.
    the_owner_is_killed(&scene, &clients);
    the_addresses_move_and_the_owner_is_killed_with_no_api_server(&scene, &clients);
    the_owners_node_loses_power(&scene, &mut clients);
    clients.finish();
    assert_eq!(scene.endpoint_versions(), endpoints);
}

#[test]
#[ignore = "a long run"]
fn full_database_sessions_outlive_their_nodes_in_nftables_mode() {
    sessions_outlive_their_nodes(Mode::Nftables);
}

#[test]
#[ignore = "a long run"]
fn full_database_sessions_outlive_their_nodes_in_iptables_mode() {
    sessions_outlive_their_nodes(Mode::Iptables);
}
