//! Behind other Pod networks, beside a plugin that rewrites its config, and after an uninstall.

use std::{collections::BTreeMap, fs, net::SocketAddr, path::PathBuf, time::Duration};

use outfall_tests::{
    Conversation, Netns, TARGET_PORT,
    cluster::{CNI_BIN_DIR, CNI_CONF_DIR, Cluster, Layout, Mode, Plugin, Pod, RELEASE, until},
    eventually, eventually_eq,
    traffic::echo_datagram,
};
use serde_json::Value;

use super::{first_acts, scene::*};

const BULK: usize = 8 << 20;

fn set_offloads(netns: &Netns, on: bool) {
    let links: Value = serde_json::from_str(&netns.exec("ip -json link show type veth")).unwrap();
    for link in links.as_array().unwrap() {
        netns.set_interface_offloads(link["ifname"].as_str().unwrap(), on);
    }
}

/// Bulk TCP, small packets, and packets that fill the Pod's MTU and so leave the wrapper no room.
fn all_is_carried(scene: &Scene, pods: &[Pod], how: &str) {
    let mtu = scene.cluster.layout().pod_mtu() as usize;
    for pod in pods {
        for to in scene.host("api.partner") {
            println!("from {} to {to}, {how}", pod.node);
            let at = SocketAddr::new(to, TARGET_PORT);
            let stream = pod.connect(at);
            stream.echo(1, BULK).and_then(|()| stream.finish()).unwrap();
            echo_datagram(&pod.udp(at), 1, 1200).unwrap();
            pod.ping(to, 1200).unwrap();
            // The first ones may only teach each end the path's MTU.
            let socket = pod.udp(at);
            socket
                .set_read_timeout(Some(Duration::from_secs(1)))
                .unwrap();
            eventually("a large datagram is echoed", || {
                echo_datagram(&socket, 2, mtu - 48).is_ok()
            });
        }
    }
    scene.assert_no_leak("api.partner");
}

fn every_setting_of_the_links_works(scene: &Scene, pods: &[Pod]) {
    let cluster = scene.cluster;
    let nodes = [0, 1].map(|node| cluster.node(node).netns());
    let inside = || nodes.into_iter().chain(pods.iter().map(|pod| &**pod));
    inside().for_each(|netns| netns.set_sysctl("ipv4/conf/all/rp_filter", "1"));
    all_is_carried(scene, pods, "with offloads");
    set_offloads(cluster.switch(), false);
    for node in nodes {
        node.set_interface_offloads("eth0", false);
    }
    all_is_carried(scene, pods, "segmented between the nodes");
    (inside().chain([&*scene.partner])).for_each(|netns| set_offloads(netns, false));
    all_is_carried(scene, pods, "with no offloads");
}

/// The paths in the nodes' CNI directories, with the text of each config.
fn cni_files(cluster: &Cluster) -> BTreeMap<PathBuf, Option<String>> {
    let mut files = BTreeMap::new();
    for node in [0, 1].map(|node| cluster.node(node)) {
        for directory in [CNI_BIN_DIR, CNI_CONF_DIR] {
            for entry in fs::read_dir(node.file(directory)).unwrap().flatten() {
                let text = (directory == CNI_CONF_DIR).then(|| fs::read_to_string(entry.path()));
                files.insert(entry.path(), text.and_then(Result::ok));
            }
        }
    }
    files
}

/// The runtime takes the first config by name.
fn config_in_use(cluster: &Cluster, node: usize) -> String {
    let directory = cluster.node(node).file(CNI_CONF_DIR);
    let is_config = |path: &PathBuf| {
        path.starts_with(&directory) && path.extension().is_some_and(|end| end == "conflist")
    };
    let first = cni_files(cluster)
        .into_iter()
        .find(|(path, _)| is_config(path));
    first.and_then(|(_, text)| text).unwrap_or_default()
}

fn a_rewritten_conflist_is_noticed(scene: &Scene, originals: &[String; 2]) {
    const KEY: &str = "disableCheck";
    let repairs = |node| {
        scene
            .agent_metrics(node)
            .count("outfall_agent_cni_repairs_total", &[])
    };
    let edited = originals
        .each_ref()
        .map(|text| text.replacen('{', &format!(r#"{{"{KEY}":true,"#), 1));
    let files = [0, 1].map(|node| conflist(scene.cluster, node));
    for (texts, first_acts) in [(&edited, 0..4), (originals, 4..8)] {
        let before = [0, 1].map(repairs);
        // One plugin writes in place, and another renames a new file.
        fs::write(&files[0], &texts[0]).unwrap();
        fs::write(files[1].with_extension("new"), &texts[1]).unwrap();
        fs::rename(files[1].with_extension("new"), &files[1]).unwrap();
        for node in 0..2 {
            until("the runtime has the new config, with the plugin", || {
                let text = config_in_use(scene.cluster, node);
                let is_new = text.contains(KEY) == texts[node].contains(KEY);
                is_new && text.contains("outfall") && repairs(node) > before[node]
            });
        }
        first_acts::succeed(scene, first_acts);
    }
    scene.assert_no_leak("api.partner");
}

fn from_install_to_uninstall(layout: Layout, values: &Value) {
    let cluster = Cluster::laid_out(layout);
    let untouched = cni_files(&cluster);
    let originals = [0, 1].map(|node| fs::read_to_string(conflist(&cluster, node)).unwrap());
    let scene = Scene::with_values(&cluster, values);
    let pods = scene.start([0, 1].map(|node| sleeper(&format!("on-{node}"), "billing", node)));
    let state = |pod: &Pod| pod.network_state();
    let as_started = pods.each_ref().map(state);
    scene.set_policy(partner_networks());
    pods.iter().for_each(|pod| scene.await_captured(pod));
    assert_ne!(pods.each_ref().map(state), as_started);

    every_setting_of_the_links_works(&scene, &pods);
    a_rewritten_conflist_is_noticed(&scene, &originals);

    let agents = scene.agents();
    cluster.helm(&format!("uninstall {RELEASE}"));
    agents.iter().for_each(|agent| cluster.await_gone(agent));
    assert_eq!(cni_files(&cluster), untouched);
    eventually_eq("the Pods are as before", as_started, || {
        pods.each_ref().map(state)
    });
    let later = scene.start([0, 1].map(|node| sleeper(&format!("later-{node}"), "billing", node)));
    for (index, pod) in pods.iter().chain(&later).enumerate() {
        let node = cluster.node(index % 2);
        assert_eq!(scene.sources(pod, "api.partner"), node.addresses());
    }
}

#[test]
#[ignore = "a long run"]
fn full_it_works_behind_bridge_and_an_overlay_and_an_uninstall_restores_the_nodes() {
    from_install_to_uninstall(
        Layout {
            plugin: Plugin::Bridge,
            ip_masq: true,
            overlay: true,
            dual_stack: true,
            ..layout()
        },
        &values(),
    );
}

#[test]
#[ignore = "a long run"]
fn full_it_works_behind_ptp_with_its_config_edited_in_place_and_an_uninstall_restores_that() {
    let mut values = values();
    values["agent"]["cni"]["ownFile"] = false.into();
    from_install_to_uninstall(
        Layout {
            mode: Mode::Iptables,
            ip_masq: true,
            dual_stack: true,
            ..layout()
        },
        &values,
    );
}
