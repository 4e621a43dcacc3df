//! A node: containerd, kubelet and kube-proxy, in namespaces of their own.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, UdpSocket},
    path::{Path, PathBuf},
    process::Command,
    sync::{Mutex, MutexGuard, PoisonError},
};

use serde_json::json;

use super::{
    BOX_IMAGE, CNI_BIN_DIR, CNI_CONF_DIR, Layout, cni,
    control_plane::DNS_SERVICE,
    switch::{self, POD_RANGES, Switch},
    tools::{self, Daemon},
    until,
};
use crate::{Netns, Process, Signal, eventually};

/// kubelet would set these for the whole machine. It is shown files that hold what it wants.
const KERNEL_SETTINGS: [(&str, u32); 6] = [
    ("kernel/keys/root_maxbytes", 25_000_000),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
];

/// What outlasts a node's restart: each folder in its directory, and where the node sees that.
const DISK: [(&str, &str); 4] = [
    ("log", "/var/log"),
    ("cni-bin", CNI_BIN_DIR),
    ("cni", CNI_CONF_DIR),
    ("state", "/var/lib/outfall"),
];

pub struct Node {
    name: String,
    number: u8,
    layout: Layout,
    directory: PathBuf,
    netns: Netns,
    /// containerd, and then kubelet.
    daemons: Mutex<Vec<Daemon>>,
    kube_proxy: Option<Daemon>,
    /// The parent of the node's process 1, whose end is the end of every process in the node.
    power: Process,
}

impl Node {
    /// Brings up a node as far as it goes without an API server.
    pub(super) fn boot(switch: &Switch, number: u8, site: &Path, images: &[PathBuf]) -> Self {
        let name = format!("n{number}");
        let directory = site.join(&name);
        if !directory.exists() {
            for part in DISK.map(|(part, _)| part).into_iter().chain(["manifests"]) {
                fs::create_dir_all(directory.join(part)).expect("make a node's directory");
            }
            let (bin, conf) = (directory.join("cni-bin"), directory.join("cni"));
            cni::install(&switch.layout, number, &bin, &conf);
        }
        let netns = switch.plug_in(number);
        let mut unshare = tools::command(&netns, &directory, "unshare");
        // With SIGCHLD ignored, the kernel reaps the orphans that process 1 inherits.
        unshare
            .args("--mount --uts --pid --mount-proc --kill-child sh -c".split(' '))
            .arg("echo up; exec env --ignore-signal=CHLD sleep infinity");
        let power = Process::spawn(unshare);
        // Until then, to enter its namespaces would be to stay in the machine's.
        eventually("a node has its namespaces", || {
            assert!(power.is_running(), "unshare failed: {}", power.stderr());
            power.stdout() == "up\n"
        });
        let node = Self {
            name,
            number,
            layout: switch.layout,
            directory,
            netns,
            daemons: Mutex::default(),
            kube_proxy: None,
            power,
        };
        node.make_files_private();
        node.start_containerd();
        for image in images {
            node.load_image(image);
        }
        node
    }

    pub fn load_image(&self, image: &Path) {
        let mut import = self.command("ctr --namespace=k8s.io images import -");
        import.stdin(fs::File::open(image).expect("open an image"));
        let end = import.output().expect("run ctr");
        let stderr = String::from_utf8_lossy(&end.stderr);
        assert!(end.status.success(), "{}: {stderr}", image.display());
    }

    fn make_files_private(&self) {
        let mut script = format!(
            "echo {} >/proc/sys/kernel/hostname
             mount -t tmpfs run /run
             mount -t tmpfs lib /var/lib\n",
            self.name
        );
        for (part, place) in DISK {
            script += &format!("mkdir -p {place}\nmount --bind {part} {place}\n");
        }
        for (index, (key, value)) in KERNEL_SETTINGS.iter().enumerate() {
            let copy = format!("/run/setting{index}");
            script += &format!("echo {value} >{copy}\nmount --bind {copy} /proc/sys/{key}\n");
        }
        // kubelet needs shared mounts. These were cut off from the machine's by `unshare`.
        script += "mount --make-rshared /\n";
        tools::succeed(self.command("sh -e"), &script);
    }

    fn start_containerd(&self) {
        let config = format!(
            r#"version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{BOX_IMAGE}"
            disable_apparmor = true
            disable_cgroup = true
            restrict_oom_score_adj = true
            [plugins."io.containerd.grpc.v1.cri".cni]
            bin_dir = "{CNI_BIN_DIR}"
            conf_dir = "{CNI_CONF_DIR}""#
        );
        tools::write(&self.directory.join("containerd.toml"), config);
        let containerd = self.launch("containerd", "--config=containerd.toml", "containerd.log");
        self.daemons().push(containerd);
        until("containerd listens", || {
            self.assert_running();
            self.file("run/containerd/containerd.sock").exists()
        });
    }

    /// Starts kubelet and kube-proxy.
    pub(super) fn join(&mut self) {
        let layout = self.layout;
        let dns = if layout.furnished {
            DNS_SERVICE
        } else {
            switch::ADDRESS
        };
        let config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [dns],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "maxPods": 300,
            "staticPodPath": self.directory.join("manifests"),
            // The machine is not kubelet's to manage.
            "protectKernelDefaults": true,
            "cgroupsPerQOS": false,
            "enforceNodeAllocatable": [],
            "failSwapOn": false,
            "oomScoreAdj": 0,
            "maxOpenFiles": 0,
            "evictionHard": {"memory.available": "1Mi"},
            "volumeStatsAggPeriod": "5s",
            "imageGCHighThresholdPercent": 100,
            "volumePluginDir": "/run/volume-plugins",
        });
        tools::write(&self.directory.join("kubelet.json"), config);
        let kubelet = self.start_kubelet("kubelet.log");
        self.daemons().push(kubelet);

        // It needs only the node's network. As a child of this process it is easy to signal.
        let mut kube_proxy = tools::command(&self.netns, &self.directory, "kube-proxy");
        let mode = format!("{:?}", layout.mode).to_lowercase();
        let flags = format!(
            "{} --proxy-mode={mode} --cluster-cidr={} --bind-address={}
             --conntrack-max-per-core=0 --oom-score-adj=0",
            self.identity(),
            layout.in_use(POD_RANGES).join(","),
            self.address()
        );
        kube_proxy.args(flags.split_whitespace());
        let log = self.directory.join("kube-proxy.log");
        self.kube_proxy = Some(Daemon::start(kube_proxy, log));
    }

    fn identity(&self) -> String {
        format!(
            "--kubeconfig=../kubeconfig --hostname-override={}",
            self.name
        )
    }

    fn start_kubelet(&self, log: &str) -> Daemon {
        let addresses = Vec::from_iter(self.addresses().iter().map(IpAddr::to_string));
        let (identity, addresses) = (self.identity(), addresses.join(","));
        // A container that is created and not yet running counts as dead. With room for only one,
        // a collection at that instant takes its predecessor, whose exit is then never reported.
        let kept = "--maximum-dead-containers-per-container=2";
        let flags = format!("{identity} --config=kubelet.json --node-ip={addresses} {kept}");
        self.launch("kubelet", &flags, log)
    }

    /// kubelet can crash in its first seconds, and a real node would start it again. This does so
    /// once, and says so.
    pub(super) fn revive_kubelet(&self) {
        const LOG: &str = "kubelet-again.log";
        if let [_, kubelet] = &mut self.daemons()[..]
            && let Some(cause) = kubelet.crash()
            && !self.directory.join(LOG).exists()
        {
            eprintln!("starting the kubelet of {} again: {cause}", self.name);
            *kubelet = self.start_kubelet(LOG);
        }
    }

    fn daemons(&self) -> MutexGuard<'_, Vec<Daemon>> {
        self.daemons.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn launch(&self, program: &str, arguments: &str, log: &str) -> Daemon {
        tools::find(program);
        let command = self.command(&format!("{program} {arguments}"));
        Daemon::start(command, self.directory.join(log))
    }

    /// A command line, split at spaces, that will run inside the node.
    pub fn command(&self, line: &str) -> Command {
        assert!(self.power.is_running(), "{} is off", self.name);
        let id = self.power.id();
        let mut command = tools::command(&self.netns, &self.directory, "nsenter");
        command
            .args([
                format!("--target={id}"),
                format!("--pid=/proc/{id}/ns/pid_for_children"),
            ])
            .args(["--mount", "--uts", "--wd"])
            .args(line.split_whitespace());
        command
    }

    /// A path of the node's, as seen from outside.
    pub fn file(&self, path: &str) -> PathBuf {
        let path = path.trim_start_matches('/');
        format!("/proc/{}/root/{path}", self.power.id()).into()
    }

    #[track_caller]
    pub(super) fn assert_running(&self) {
        let daemons = self.daemons();
        (daemons.iter().chain(&self.kube_proxy)).for_each(Daemon::assert_running);
    }

    pub(super) fn directory(&self) -> &Path {
        &self.directory
    }

    pub(super) fn pod_logs(&self) -> PathBuf {
        self.directory.join("log/pods")
    }

    /// The network namespace, a Pod's or its own, that has an address.
    pub(super) fn netns_with(&self, address: IpAddr) -> Option<Netns> {
        // A namespace that has no route yet lets a socket bind to any IPv4 address.
        let has_it = || UdpSocket::bind((address, 0))?.connect((address, 1));
        let sandboxes = fs::read_dir(self.file("run/netns")).ok()?.flatten();
        sandboxes
            .filter_map(|entry| Netns::open(&entry.path()).ok())
            .chain([self.netns.clone()])
            .find(|netns| netns.run(has_it).is_ok())
    }

    /// As in `n1`.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn address(&self) -> IpAddr {
        self.addresses()[0]
    }

    /// One for each of the cluster's families.
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.layout.in_use(switch::node_addresses(self.number))
    }

    pub fn netns(&self) -> &Netns {
        &self.netns
    }

    /// Has its `host-local` plugin, which goes round its range, give this address next.
    #[track_caller]
    pub fn give_next(&self, address: IpAddr) {
        let IpAddr::V4(address) = address else {
            panic!("{address} is not of the cluster's first family")
        };
        let last = Ipv4Addr::from_bits(address.to_bits() - 1);
        tools::write(
            &self.file("/var/lib/cni/networks/lab/last_reserved_ip.0"),
            last,
        );
    }

    /// Freezes the node's Service rules as they are.
    pub fn stop_kube_proxy(&self) {
        self.signal_kube_proxy(Signal::SIGSTOP);
    }

    pub fn resume_kube_proxy(&self) {
        self.signal_kube_proxy(Signal::SIGCONT);
    }

    fn signal_kube_proxy(&self, signal: Signal) {
        let daemon = self.kube_proxy.as_ref().expect("the node has joined");
        daemon.process.signal(signal);
    }

    /// Cuts the power: no process gets a warning, and no packet leaves.
    pub fn switch_off(&self) {
        self.netns.ip("link set eth0 down");
        self.power.signal(Signal::SIGKILL);
        self.signal_kube_proxy(Signal::SIGKILL);
    }

    /// Clears the way for its next boot.
    pub(super) fn set_logs_aside(&self) {
        until("the node's processes are gone", || {
            !(self.daemons().iter()).any(|daemon| daemon.process.is_running())
        });
        for program in ["containerd", "kubelet", "kube-proxy"] {
            let log = self.directory.join(format!("{program}.log"));
            fs::rename(&log, log.with_extension("log.old")).expect("set a log aside");
        }
    }
}
