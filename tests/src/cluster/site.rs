//! A whole cluster, from its start to its end.

use std::{
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use serde_json::{Value, json};

use super::{
    BOX_IMAGE, Layout, Node, Pod,
    control_plane::{ControlPlane, DNS_SERVICE},
    dist, images,
    janitor::Janitor,
    record::Record,
    switch::{self, Switch},
    tools, until, until_some,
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
    images: Vec<PathBuf>,
    janitor: Janitor,
}

impl Site {
    pub fn start(layout: Layout) -> Self {
        prepare_process();
        let _one_at_a_time = STARTING.lock().unwrap_or_else(PoisonError::into_inner);
        let outfall = dist("outfall-image.tar");
        let switch = Switch::new(layout);
        let janitor = Janitor::spawn();
        let directory = janitor.directory();
        let mut control_plane = ControlPlane::start(&switch, directory);
        let mut images = vec![images::build_box(directory), outfall];
        images.extend(layout.furnished.then(|| images::build_tools(directory)));
        let boot = |number| Node::boot(&switch, number, directory, &images);
        let mut nodes = Vec::from_iter((1..=layout.nodes).map(boot));
        control_plane.complete();
        for node in &mut nodes {
            node.join();
        }
        let logs = nodes.iter().map(Node::pod_logs).collect();
        let mut site = Self {
            clients: Vec::new(),
            record: Record::start(&switch.netns, directory, logs),
            nodes,
            control_plane,
            switch,
            images,
            janitor,
        };
        site.clients = site.start_clients();
        site.await_schedulable_nodes();
        if layout.furnished {
            site.add_dns_service();
            site.publish_pod_ranges();
        }
        site
    }

    pub fn directory(&self) -> &Path {
        self.janitor.directory()
    }

    pub fn add_node(&self, number: u8) -> Node {
        let mut node = Node::boot(&self.switch, number, self.directory(), &self.images);
        node.join();
        node
    }

    /// Reads the API while the cluster starts, when any part of it may yet fail.
    fn look_up(&self, path: &str) -> Option<Value> {
        self.control_plane.assert_running();
        self.nodes.iter().for_each(Node::revive_kubelet);
        self.nodes.iter().for_each(Node::assert_running);
        self.control_plane.get(&format!("/api/v1/{path}"))
    }

    fn kubectl(&self, line: &str, input: &str) {
        let mut kubectl = tools::command(&self.switch.netns, self.directory(), "kubectl");
        kubectl.args(line.split(' '));
        tools::succeed(kubectl, input);
    }

    fn create(&self, objects: Vec<Value>) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        self.kubectl("create --validate=false --filename=-", &list.to_string());
    }

    /// It leads to CoreDNS on the switch.
    fn add_dns_service(&self) {
        let ports = [("dns", "UDP"), ("dns-tcp", "TCP")]
            .map(|(name, protocol)| json!({"name": name, "protocol": protocol, "port": 53}));
        let metadata = json!({
            "namespace": "kube-system",
            "name": "kube-dns",
            "labels": {"kubernetes.io/service-name": "kube-dns"},
        });
        self.create(vec![
            json!({
                "apiVersion": "v1", "kind": "Service", "metadata": metadata,
                "spec": {"clusterIP": DNS_SERVICE, "ports": ports},
            }),
            json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata,
                "addressType": "IPv4", "ports": ports,
                "endpoints": [{"addresses": [switch::ADDRESS]}],
            }),
        ]);
    }

    fn publish_pod_ranges(&self) {
        for (node, number) in self.nodes.iter().zip(1..) {
            let ranges = self.switch.layout.in_use(switch::pod_ranges(number));
            let patch = json!({"spec": {"podCIDR": ranges[0], "podCIDRs": ranges}});
            self.kubectl(&format!("patch node {} --patch={patch}", node.name()), "");
        }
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
        self.create(pods.collect());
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
