//! A whole cluster, from its start to its end.

use std::{
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use serde_json::json;

use super::{
    BOX_IMAGE, Mode, Node, Pod, control_plane::ControlPlane, dist, images, janitor::Janitor,
    record::Record, switch::Switch, tools, until, until_some,
};
use crate::process::prepare_process;

/// A start keeps two cores busy. Several at once would starve the scenarios that are under way.
static STARTING: Mutex<()> = Mutex::new(());

/// The fields are dropped in this order.
pub(super) struct Site {
    pub clients: Vec<Pod>,
    pub record: Record,
    pub nodes: Vec<Node>,
    pub control_plane: ControlPlane,
    pub switch: Switch,
    images: [PathBuf; 2],
    mode: Mode,
    janitor: Janitor,
}

impl Site {
    pub fn start(mode: Mode, node_count: u8) -> Self {
        prepare_process();
        let _one_at_a_time = STARTING.lock().unwrap_or_else(PoisonError::into_inner);
        let outfall = dist("outfall-image.tar");
        let switch = Switch::new();
        let janitor = Janitor::spawn();
        let directory = janitor.directory();
        let mut control_plane = ControlPlane::start(&switch.netns, directory);
        let images = [images::build_box(directory), outfall];
        let boot = |number| Node::boot(&switch, number, directory, &images);
        let mut nodes = Vec::from_iter((1..=node_count).map(boot));
        control_plane.complete();
        for node in &mut nodes {
            node.join(mode);
        }
        let logs = nodes.iter().map(Node::pod_logs).collect();
        let mut site = Self {
            clients: Vec::new(),
            record: Record::start(&switch.netns, directory, logs),
            nodes,
            control_plane,
            switch,
            images,
            mode,
            janitor,
        };
        site.clients = site.start_clients();
        site.await_schedulable_nodes();
        site
    }

    pub fn directory(&self) -> &Path {
        self.janitor.directory()
    }

    pub fn add_node(&self, number: u8) -> Node {
        let mut node = Node::boot(&self.switch, number, self.directory(), &self.images);
        node.join(self.mode);
        node
    }

    /// Reads the API while the cluster starts, when any part of it may yet fail.
    fn look_up(&self, path: &str) -> Option<serde_json::Value> {
        self.control_plane.assert_running();
        self.nodes.iter().for_each(Node::revive_kubelet);
        self.nodes.iter().for_each(Node::assert_running);
        self.control_plane.get(&format!("/api/v1/{path}"))
    }

    fn start_clients(&self) -> Vec<Pod> {
        let name = |node: &Node| format!("client-{}", node.name());
        until_some("the default namespace admits Pods", || {
            self.look_up("namespaces/default/serviceaccounts/default")
        });
        let pods = self.nodes.iter().map(|node| {
            json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": name(node)},
                "spec": {
                    "nodeName": node.name(),
                    "automountServiceAccountToken": false,
                    "containers": [{"name": "box", "image": BOX_IMAGE}],
                },
            })
        });
        let mut create = tools::command(&self.switch.netns, self.directory(), "kubectl");
        create.args(["create", "--validate=false", "--filename=-"]);
        let list = json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(pods)});
        tools::succeed(create, &list.to_string());
        let running = |node| {
            let path = format!("namespaces/default/pods/{}", name(node));
            until_some("a client Pod runs", || {
                Pod::find(self.look_up(&path)?, &self.nodes)
            })
        };
        self.nodes.iter().map(running).collect()
    }

    /// A new node is tainted as not ready, and a DaemonSet would pass it over.
    fn await_schedulable_nodes(&self) {
        for node in &self.nodes {
            until("a node takes Pods", || {
                let object = self.look_up(&format!("nodes/{}", node.name()));
                object.is_some_and(|object| object["spec"]["taints"].is_null())
            });
        }
    }
}
