//! Groups with a proxy on each node.

use outfall_tests::eventually_eq;

use super::*;

#[test]
#[ignore = "a long run"]
fn full_a_proxy_on_each_node_rolls_and_loses_no_connection() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let scene = Scene::new(&cluster, json!({"perNode": true, "replicas": 1}));
    let proxies = scene.proxies();
    assert_eq!(proxies.len(), 2);
    assert_ne!(proxies[0].node, proxies[1].node);
    let load = scene.load();
    scene.change_class(&load);
    finish(load).assert_nothing_lost();
    assert_eq!(scene.outcomes(), ["safe"; 2]);
}

#[test]
#[ignore = "a long run"]
fn full_a_group_on_the_host_s_network_hands_over_and_leaves_its_nodes_clean() {
    let drain = json!({"quietPeriod": "1s", "giveUpAfter": "5s"});
    let cluster = Cluster::exclusive(Mode::Nftables);
    let scene = Scene::new(
        &cluster,
        json!({"perNode": true, "hostNetwork": true, "drain": drain}),
    );
    let nodes = [0, 1].map(|index| cluster.node(index));
    let addresses = json!(nodes.map(|node| node.address()));
    assert_eq!(scene.status()["sourceAddresses"], addresses);

    let (operator, load) = (&scene.operator, scene.load());
    operator.apply("ProxyClass", MAIN, json!({"labels": {"colour": "green"}}));
    scene.settle("the Pods are green", 2, is_green);
    finish(load).assert_nothing_lost();
    assert_eq!(scene.outcomes(), ["handover"; 2]);

    let steered = || nodes.map(|node| node.netns().exec("ip link").contains("outfall-node"));
    assert_eq!(steered(), [true; 2]);
    cluster.kubectl("delete proxygroup/main");
    until("both have exited", || scene.outcomes().len() == 4);
    eventually_eq("the nodes are clean", [false; 2], steered);
}
