//! A cluster that runs the last release, as its manual says, is upgraded with connections open.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpStream},
    os::unix::fs::symlink,
    path::PathBuf,
    time::Duration,
};

use outfall_tests::{
    Conversation, TARGET_PORT,
    cluster::{BOX_IMAGE, Cluster, Mode, Operator, Pod, chart, dist, until},
    throughout,
};
use serde_json::json;

use crate::chart::{load_from_both_nodes, losses, shell_blocks};

/// The target of the manual's examples.
const TARGET: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 10);
const PORT: u16 = 5432;

/// A file that `cargo xtask released` makes.
fn released(name: &str) -> PathBuf {
    dist(&format!("../released/dist/{name}"))
}

/// Runs the first block of a page's quick start, with the last release's image and chart.
fn install(cluster: &Cluster, page: &str) {
    // The manual makes this namespace itself.
    cluster.kubectl("delete namespace egress");
    let image = released("outfall-image.tar");
    (0..2).for_each(|node| cluster.node(node).load_image(&image));
    let target = cluster.directory().join("target");
    fs::create_dir(&target).unwrap();
    symlink(image.parent().unwrap(), target.join("dist")).unwrap();
    let manual = fs::read_to_string(released(page)).unwrap();
    let script = shell_blocks(&manual, "Quick start")[0];
    cluster.sh(&format!("set -e\n{script}")).success();
}

fn upgrade(cluster: &Cluster, arguments: &str) {
    cluster.helm(&format!(
        "upgrade outfall {} {arguments}",
        chart().display()
    ));
}

fn is_released(pod: &Pod) -> bool {
    let image = &pod.object["status"]["containerStatuses"][0]["image"];
    image.as_str().is_none_or(|name| name.contains("released"))
}

/// Enough connections from both nodes that every proxy has some.
fn hold(cluster: &Cluster, front: SocketAddr) -> Vec<TcpStream> {
    for client in [0, 1].map(|node| cluster.client(node)) {
        until("the Service forwards", || client.reaches(front));
    }
    let held = Vec::from_iter((0..16).map(|number| cluster.client(number % 2).connect(front)));
    all_echo(&held);
    held
}

#[track_caller]
fn all_echo(held: &[TcpStream]) {
    for stream in held {
        stream.echo(1, 10_000).expect("an open connection goes on");
    }
}

#[test]
#[ignore = "a long run"]
fn full_the_charts_proxies_are_upgraded_with_no_connection_cut() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let target = cluster.outside(TARGET);
    let _server = target.echo(PORT);
    install(&cluster, "deploying.md");
    let (old, front) = (cluster.proxies(), cluster.service("orders-db", PORT));
    assert!(old.len() == 2 && old.iter().all(is_released));
    let held = hold(&cluster, front);
    let loads = load_from_both_nodes(&cluster, front);

    upgrade(
        &cluster,
        &format!("--values={}/egress.yaml", cluster.directory().display()),
    );
    until("a new proxy is ready, and an old one drains", || {
        let serving = cluster.proxies();
        serving
            .iter()
            .any(|pod| pod.is_ready() && !is_released(pod))
            && serving.iter().filter(|pod| is_released(pod)).count() < 2
    });
    all_echo(&held);
    drop(held);

    for pod in &old {
        assert_ne!(cluster.await_exit(pod, "proxy").outcome(), "deadline");
    }
    cluster.await_rollout();
    assert_eq!(losses(loads), 0);
}

#[test]
#[ignore = "a long run"]
fn full_groups_are_upgraded_and_what_the_new_defaults_forbid_says_what_to_set() {
    const WEB: &str = "egress/web";
    let cluster = Cluster::exclusive(Mode::Nftables);
    let target = cluster.outside(TARGET);
    let _server = target.echo(PORT);
    install(&cluster, "operator.md");
    let operator = Operator::of(&cluster);
    operator.await_ready("ProxyGroup", "shared");

    // The ingress group of the manual, which named no namespaces, and a Service with no `ports`.
    let door = json!({"type": "ingress", "replicas": 1, "service": {"type": "NodePort"}});
    operator.apply("ProxyGroup", "door", door);
    cluster.kubectl(&format!("run web --image={BOX_IMAGE}"));
    cluster.kubectl(&format!("expose pod web --port={TARGET_PORT}"));
    let _web = cluster.pod("web").echo(TARGET_PORT);
    let exposed = json!({"proxyGroup": "door", "service": "web"});
    operator.apply("IngressService", WEB, exposed);
    operator.await_ready("IngressService", WEB);
    let entrance = || -> SocketAddr {
        let status = &operator.get("IngressService", WEB).unwrap()["status"];
        let address = status["entrances"][0]["address"].as_str();
        address.expect("an entrance").parse().unwrap()
    };
    let door = entrance();
    let mut held = hold(&cluster, operator.front("default/orders-db", PORT));
    held.push(cluster.target.connect(door));
    all_echo(&held);
    let loads = load_from_both_nodes(&cluster, operator.front("default/orders-db", PORT));

    upgrade(
        &cluster,
        "--set operator.enabled=true --set proxies.enabled=false",
    );
    until("the ingress says what to set", || {
        let ready = operator.condition("IngressService", WEB, "Ready");
        ready.is_some_and(|ready| {
            ready["status"] == "False"
                && (ready["message"].as_str())
                    .is_some_and(|text| text.contains("allowedNamespaces"))
        })
    });
    until("new connections through it are refused", || {
        let stream = cluster.target.try_connect(door);
        stream.and_then(|stream| stream.echo(1, 100)).is_err()
    });
    until("an old proxy drains", || {
        operator.proxies("shared").len() < 2
    });
    // For longer than its quiet period, after which only these connections hold it.
    throughout(Duration::from_secs(15), "open connections go on", || {
        held.iter().all(|stream| stream.echo(1, 1000).is_ok())
    });
    drop(held);

    // The changelog's upgrade step.
    let patch = json!({"spec": {"allowedNamespaces": ["egress"]}});
    cluster.kubectl(&format!(
        "patch proxygroup door --type=merge --patch={patch}"
    ));
    operator.await_ready("IngressService", WEB);
    assert_eq!(entrance().port(), door.port());
    until("the ingress carries connections again", || {
        let stream = cluster.target.try_connect(entrance());
        stream.and_then(|stream| stream.echo(1, 100)).is_ok()
    });
    until("every proxy runs the new release", || {
        let proxies = operator.proxies("shared");
        proxies.len() == 2
            && proxies
                .iter()
                .all(|pod| pod.is_ready() && !is_released(pod))
    });
    operator.await_ready("EgressService", "default/orders-db");
    assert_eq!(losses(loads), 0);
}
