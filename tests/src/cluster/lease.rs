//! A scenario's hold on a cluster.

use std::{
    fs,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU8, Ordering},
    },
    thread,
};

use super::{Layout, Mode, Node, Outside, Pod, site::Site, until};
use crate::{Netns, Process};

static SHARED: Mutex<Option<Arc<Site>>> = Mutex::new(None);
static LEASES: AtomicU8 = AtomicU8::new(1);

/// A cluster, with a Kubernetes namespace and an outside target for this scenario alone.
/// If the scenario fails, the Pods' logs and the events are printed.
pub struct Cluster {
    /// A host outside the cluster. Start servers on it.
    pub target: Outside,
    namespace: String,
    directory: PathBuf,
    pub(super) site: Arc<Site>,
    is_shared: bool,
}

impl Cluster {
    /// The cluster that scenarios use side by side, in nftables mode. It is for those that leave
    /// the nodes alone.
    pub fn shared() -> Self {
        let site = SHARED
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get_or_insert_with(|| Arc::new(Site::start(Layout::default())))
            .clone();
        let number = LEASES.fetch_add(1, Ordering::Relaxed);
        let namespace = format!("egress-{number}");
        Self::new(site, true, namespace, number)
    }

    /// A fresh cluster for this scenario alone. Its namespace is `egress`.
    pub fn exclusive(mode: Mode) -> Self {
        Self::with_nodes(mode, 2)
    }

    /// The same, with more than the usual two nodes.
    pub fn with_nodes(mode: Mode, nodes: u8) -> Self {
        Self::laid_out(Layout {
            mode,
            nodes,
            ..Layout::default()
        })
    }

    /// The same, in any shape.
    pub fn laid_out(layout: Layout) -> Self {
        // Even at rest a cluster costs processor time, so the shared one goes while it is unused.
        let unused = SHARED
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take_if(|site| Arc::strong_count(site) == 1);
        drop(unused);
        Self::new(Arc::new(Site::start(layout)), false, "egress".into(), 1)
    }

    fn new(site: Arc<Site>, is_shared: bool, namespace: String, number: u8) -> Self {
        let directory = site.directory().join(&namespace);
        fs::create_dir(&directory).expect("make a scenario's directory");
        site.control_plane
            .write_kubeconfig(&directory.join("kubeconfig"), &namespace);
        let cluster = Self {
            target: site.switch.outside(&[Ipv4Addr::new(198, 51, 100, number)]),
            namespace,
            directory,
            site,
            is_shared,
        };
        cluster.kubectl(&format!("create namespace {}", cluster.namespace));
        until("the namespace admits Pods", || {
            cluster.get("serviceaccounts/default").is_some()
        });
        cluster
    }

    /// The Kubernetes namespace in which its `kubectl` and `helm` work by default.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub fn layout(&self) -> Layout {
        self.site.switch.layout
    }

    /// Scratch space. It is the home and the working directory of its commands.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// From here the API server, Pods, ClusterIPs and outside hosts can be reached.
    pub fn switch(&self) -> &Netns {
        &self.site.switch.netns
    }

    /// One more host outside the cluster, at an address such as 192.0.2.10.
    pub fn outside(&self, address: Ipv4Addr) -> Outside {
        self.site.switch.outside(&[address])
    }

    /// A Pod on node 0 (`n1`) or 1 (`n2`) to send traffic from. It is named `client-n1` or
    /// `client-n2`, lies in the namespace `default`, and has busybox.
    pub fn client(&self, node: usize) -> &Pod {
        &self.site.clients[node]
    }

    /// A node's network, and the folder with its `kubelet.json` and its static Pods' `manifests`.
    pub fn host(&self, index: usize) -> (&Netns, &Path) {
        let node = &self.site.nodes[index];
        (node.netns(), node.directory())
    }

    /// Node 0 (`n1`) or 1 (`n2`), to do harm to.
    #[track_caller]
    pub fn node(&self, index: usize) -> &Node {
        &self.own_site().nodes[index]
    }

    /// Starts the node `n3`, and does not wait for it to register. It has no client, and its Pods
    /// cannot be looked up.
    #[track_caller]
    pub fn add_third_node(&self) -> Node {
        self.own_site().add_node(3)
    }

    /// Cuts a node's power, and boots it again. It keeps its CNI directories and
    /// `/var/lib/outfall`. From then on its Pods cannot be looked up.
    #[track_caller]
    #[must_use = "dropping a node switches it off"]
    pub fn restart_node(&self, index: usize) -> Node {
        let (old, number) = (self.node(index), index as u8 + 1);
        old.switch_off();
        old.set_logs_aside();
        self.site.switch.unplug(number);
        self.site.add_node(number)
    }

    /// Kills the API server, runs `meanwhile`, and waits until a new one is ready.
    #[track_caller]
    pub fn without_api_server(&self, meanwhile: impl FnOnce()) {
        let site = self.own_site();
        site.control_plane.stop_api_server();
        meanwhile();
        site.control_plane.start_api_server();
        site.control_plane.await_api_server();
        site.record.resume(self.switch(), site.directory());
    }

    #[track_caller]
    fn own_site(&self) -> &Site {
        assert!(
            !self.is_shared,
            "the nodes and the control plane are only for a scenario with `Cluster::exclusive`"
        );
        &self.site
    }

    /// Frees the shared cluster of this scenario's Pods, without waiting for their drains.
    fn vacate(&self) {
        let script = format!(
            "kubectl delete daemonsets,deployments --all --wait=false
             kubectl delete pods --all --grace-period=1 --wait=false
             kubectl delete namespace {} --wait=false",
            self.namespace
        );
        Process::spawn(self.shell(&script)).wait_quietly();
    }

    fn print_evidence(&self) {
        for line in ["get pods --all-namespaces --output=wide", "events"] {
            let mut kubectl = self.command("kubectl");
            kubectl.args(line.split(' ')).arg("--request-timeout=10s");
            let process = Process::spawn(kubectl);
            process.wait_quietly();
            let (output, errors) = (process.stdout(), process.stderr());
            eprintln!("---- kubectl {line}\n{output}{errors}");
        }
        self.site.record.print(&self.namespace);
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            self.print_evidence();
        }
        if self.is_shared {
            self.vacate();
        }
    }
}
