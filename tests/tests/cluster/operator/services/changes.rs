//! Edits of a Service that is in use.

use std::{net::Ipv4Addr, time::Duration};

use outfall_tests::{eventually, throughout};

use super::*;

#[test]
#[ignore = "a full run"]
fn full_nothing_is_lost_through_a_new_port_a_new_target_and_a_move_to_another_group() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let next = cluster.outside(Ipv4Addr::new(192, 0, 2, 10));
    let (_server, next_server) = (cluster.target.echo(TARGET_PORT), next.echo(TARGET_PORT));
    let operator = Operator::install(&cluster);
    let old = add_group(&operator, GROUP, 2);
    let front = serve(&operator, ECHO, json!({}));
    let ports = listen_ports(&operator, ECHO);
    let load = Load {
        workers: 8,
        per_second: Some(100),
        long: 4,
        ..Load::to(front)
    };
    let loads = [0, 1].map(|node| load.start_in(cluster.client(node)));
    let held = cluster.client(0).connect(front);

    // This number is also the health port's, which must step aside.
    let mut edit = spec(&operator, json!({}));
    edit["ports"]
        .as_array_mut()
        .unwrap()
        .push(json!({"port": HTTP_PORT, "targetPort": TARGET_PORT}));
    serve(&operator, ECHO, edit.clone());
    assert_carries(&cluster, (front.ip(), HTTP_PORT).into());

    edit["target"] = json!(next.address());
    serve(&operator, ECHO, edit.clone());
    assert!(!next_server.peers().is_empty());

    // The new group comes only after the edit, and one node hears of the move late.
    edit["proxyGroup"] = json!("other");
    declare(&operator, ECHO, edit.clone());
    operator.await_reason(KIND, ECHO, "GroupNotFound");
    cluster.node(1).stop_kube_proxy();
    let new = add_group(&operator, "other", 1);
    until("the move begins", || {
        cluster_services(&cluster)[0]["spec"]["selector"]["outfall.dev/group"] == "other"
    });
    let is_listed = |proxy: &Pod| status(proxy)["services"][0]["state"] == "up";
    throughout(Duration::from_secs(20), "the old group keeps it", || {
        std::thread::sleep(Duration::from_millis(500));
        old.iter().all(is_listed)
    });
    cluster.node(1).resume_kube_proxy();
    assert_eq!(serve(&operator, ECHO, edit), front);
    until("the old group lets go", || !old.iter().any(is_listed));
    assert!(status(&new[0])["services"][0]["opened"]["tcp"].as_u64() > Some(0));
    assert_eq!(listen_ports(&operator, ECHO)[..2], ports);
    held.echo(1, 100).unwrap();
    loads.into_iter().for_each(assert_nothing_lost);

    // The control: the same move by hand, with nothing to wait for the proxies.
    operator.stop();
    let control = load.start_in(cluster.client(0));
    eventually("it works without the operator", || {
        control.stats().completed > 50
    });
    assert_eq!(control.stats().lost, 0);
    let name = cluster_services(&cluster)[0]["metadata"]["name"].clone();
    let patch = json!({"spec": {"selector": {"outfall.dev/group": GROUP}}});
    cluster.kubectl(&format!(
        "patch service {} --patch={patch}",
        name.as_str().unwrap()
    ));
    eventually("connections are lost", || control.stats().lost > 0);
}
