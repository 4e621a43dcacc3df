//! The release, the group, the partner and the namespace `shop`, with which every scenario begins.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, SocketAddr, TcpStream},
    path::PathBuf,
    thread,
    time::Duration,
};

use outfall_tests::{
    Conversation, Finished, HTTP_PORT, Netns, PATIENCE, Process, Server, TARGET_PORT,
    cluster::{
        BOX_IMAGE, CNI_BIN_DIR, CNI_CONF_DIR, Cluster, Layout, Operator, Partner, Pod, TOOLS_IMAGE,
        lan_addresses, until, until_some,
    },
    http::Call,
    proxy::Metrics,
};
use serde_json::{Value, json};

/// The name of the group, and of its class.
pub const GROUP: &str = "shared";
pub const POLICY: &str = "shop/partner";
pub const PODS: &str = "/api/v1/namespaces/shop/pods";
pub const POLICIES: &str = "/apis/outfall.dev/v1alpha1/namespaces/shop/egresspolicies";
pub const AGENTS: &str = "daemonset/outfall-agent";
const AGENT_PORT: u16 = 9009;
/// The partner's port that only [`Scene::try_source`] dials.
pub const PROBE_PORT: u16 = TARGET_PORT + 1;

pub struct Scene<'a> {
    pub cluster: &'a Cluster,
    pub operator: Operator<'a>,
    pub partner: Partner,
    /// The group's, one for each of the cluster's families.
    pub addresses: Vec<IpAddr>,
    probed: Server,
}

pub fn layout() -> Layout {
    Layout {
        furnished: true,
        ..Layout::default()
    }
}

pub fn values() -> Value {
    let mut values = Operator::values();
    let cni = json!({"binDir": CNI_BIN_DIR, "confDir": CNI_CONF_DIR});
    values["agent"] = json!({"enabled": true, "cni": cni});
    values["operator"]["replicas"] = json!(1);
    values["witness"] = json!({"enabled": false});
    values
}

/// The spec of a policy for the Pods with the label `app: billing`.
pub fn policy(to: Value) -> Value {
    json!({"proxyGroup": GROUP, "podSelector": {"matchLabels": {"app": "billing"}}, "to": to})
}

/// The entries of `to` for all of the partner's hosts but `open.partner`.
pub fn partner_networks() -> Value {
    let entry = |family: usize| json!({"cidr": Partner::NETWORKS[family], "except": [Partner::UPPER_HALVES[family]]});
    json!([entry(0), entry(1)])
}

/// The network plugin's own config on a node.
pub fn conflist(cluster: &Cluster, node: usize) -> PathBuf {
    cluster.node(node).file(CNI_CONF_DIR).join("lab.conflist")
}

/// A Pod that sleeps, with this value of the label `app`.
pub fn sleeper(name: &str, app: &str, node: usize) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": app}},
        "spec": {
            "nodeName": format!("n{}", node + 1),
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 1,
            "containers": [{"name": "main", "image": BOX_IMAGE}],
        },
    })
}

/// The same, with real clients that trust the partner's authority.
pub fn with_tools(mut pod: Value) -> Value {
    pod["spec"]["volumes"] = json!([{"name": "trust", "configMap": {"name": "trust"}}]);
    let container = &mut pod["spec"]["containers"][0];
    container["image"] = json!(TOOLS_IMAGE);
    container["volumeMounts"] = json!([{"name": "trust", "mountPath": "/etc/ssl/certs"}]);
    pod
}

impl<'a> Scene<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self::with_values(cluster, &values())
    }

    pub fn with_values(cluster: &'a Cluster, values: &Value) -> Self {
        let partner = Partner::start(cluster);
        let scene = Self {
            probed: partner.echo(PROBE_PORT),
            operator: Operator::install_with(cluster, values),
            addresses: cluster.layout().in_use(lan_addresses(50)),
            partner,
            cluster,
        };
        let flow_log = json!({"name": "OUTFALL_FLOW_LOG", "value": "true"});
        let class = json!({"flows": 16_384, "env": [flow_log]});
        scene.operator.apply("ProxyClass", GROUP, class);
        let group = json!({
            "perNode": true, "hostNetwork": true, "proxyClass": GROUP,
            "addresses": scene.addresses, "allowPolicies": true,
        });
        scene.operator.apply("ProxyGroup", GROUP, group);
        cluster.kubectl("create namespace shop");
        let trust = json!({"metadata": {"name": "trust"}, "data": {"ca-certificates.crt": scene.partner.ca()}});
        cluster.write("POST", "/api/v1/namespaces/shop/configmaps", &trust);
        until("the namespace admits Pods", || {
            let account = "/api/v1/namespaces/shop/serviceaccounts/default";
            cluster.api(account).is_some()
        });
        scene.operator.await_ready("ProxyGroup", GROUP);
        scene
    }

    /// Changes a ProxyGroup or its class, whose plural is `kind`.
    pub fn patch(&self, kind: &str, spec: Value) {
        let path = format!("/apis/outfall.dev/v1alpha1/{kind}/{GROUP}");
        self.cluster.write("PATCH", &path, &json!({"spec": spec}));
    }

    /// Makes or replaces [`POLICY`], and waits until it is ready.
    #[track_caller]
    pub fn set_policy(&self, to: Value) {
        self.operator.apply("EgressPolicy", POLICY, policy(to));
        self.operator.await_ready("EgressPolicy", POLICY);
    }

    /// Starts Pods in `shop`, and waits until they are ready.
    #[track_caller]
    pub fn start<const N: usize>(&self, pods: [Value; N]) -> [Pod; N] {
        for pod in &pods {
            self.cluster.write("POST", PODS, pod);
        }
        let name = |pod: Value| format!("shop/{}", pod["metadata"]["name"].as_str().unwrap());
        pods.map(|pod| self.cluster.pod(&name(pod)))
    }

    pub fn label(&self, pod: &Pod, app: &str) {
        let patch = json!({"metadata": {"labels": {"app": app}}});
        (self.cluster).write("PATCH", &format!("{PODS}/{}", pod.name), &patch);
    }

    /// Runs a script in a Pod of `shop`, up to its first command that fails.
    #[track_caller]
    pub fn sh(&self, pod: &Pod, script: &str) -> Finished {
        let mut kubectl = self.cluster.command("kubectl");
        kubectl.args(["--namespace=shop", "exec", &pod.name, "--", "sh", "-ec"]);
        kubectl.arg(script);
        self.cluster.run(kubectl)
    }

    /// From where the partner sees one new connection come.
    pub fn try_source(&self, pod: &Netns, to: IpAddr, limit: Duration) -> io::Result<IpAddr> {
        let stream = pod.run(|| TcpStream::connect_timeout(&(to, PROBE_PORT).into(), limit))?;
        stream.set_read_timeout(Some(limit))?;
        stream.echo(1, 100).and_then(|()| stream.finish())?;
        Ok(self.probed.peers().last().unwrap().ip())
    }

    /// The same for each family of a name such as `api.partner`, with no lookup. It must connect.
    #[track_caller]
    pub fn sources(&self, pod: &Netns, name: &str) -> Vec<IpAddr> {
        let mut sources = Vec::new();
        for to in self.host(name) {
            match self.try_source(pod, to, PATIENCE) {
                Ok(source) => sources.push(source),
                Err(error) => panic!("cannot connect to {name} at {to}: {error}"),
            }
        }
        sources
    }

    /// Waits until a Pod's new connections to a name's addresses come from `sources`.
    #[track_caller]
    pub fn await_sources(&self, pod: &Pod, name: &str, sources: &[IpAddr]) {
        for (to, source) in self.host(name).into_iter().zip(sources) {
            until(&format!("{name} sees {} as {source}", pod.name), || {
                let seen = self.try_source(pod, to, Duration::from_secs(1));
                seen.is_ok_and(|seen| seen == *source)
            });
        }
    }

    /// Waits until the agent has seen a policy that covers `spare.partner`, which is the one host
    /// that may see a packet from before then.
    #[track_caller]
    pub fn await_captured(&self, pod: &Pod) {
        self.await_sources(pod, "spare.partner", &self.addresses);
    }

    /// A name's addresses in the cluster's families.
    pub fn host(&self, name: &str) -> Vec<IpAddr> {
        self.cluster.layout().in_use(Partner::host(name))
    }

    /// Packets have come for the name's addresses, and each had the group's address as its source.
    #[track_caller]
    pub fn assert_no_leak(&self, name: &str) {
        let group = BTreeSet::from_iter(self.addresses.iter().copied());
        assert_eq!(self.partner.sources_at(name), group, "at {name}");
    }

    /// The running agents, in the order of nodes.
    pub fn agents(&self) -> Vec<Pod> {
        self.cluster.pods("app.kubernetes.io/component=agent")
    }

    #[track_caller]
    pub fn agent_metrics(&self, node: usize) -> Metrics {
        Metrics(self.ask(node, AGENT_PORT, "/metrics").unwrap())
    }

    pub fn proxy(&self, node: usize) -> Pod {
        let name = self.cluster.node(node).name();
        until_some(&format!("{name} has a proxy"), || {
            let mut pods = self.operator.proxies(GROUP).into_iter();
            pods.find(|pod| pod.node == name)
        })
    }

    /// Reads a page on a node's loopback.
    pub fn ask(&self, node: usize, port: u16, path: &str) -> io::Result<String> {
        let at = SocketAddr::from(([127, 0, 0, 1], port));
        let call = self.cluster.node(node).netns().call("GET", at, path);
        Ok(call.and_then(Call::try_response)?.body)
    }

    fn print_evidence(&self) {
        eprintln!("---- the partner saw\n{:?}", self.partner.seen());
        let script = "alias kubectl='kubectl --request-timeout=5s'
            kubectl get --all-namespaces outfall --output=jsonpath='{range .items[*]}{.kind} {.metadata.name} {.status}{\"\\n\"}{end}' | head -20
            kubectl --namespace=shop events --types=Warning | tail -20";
        let resources = Process::spawn(self.cluster.shell(script)).wait();
        eprintln!("---- resources\n{}{}", resources.stdout, resources.stderr);
        for node in 0..self.cluster.layout().nodes.into() {
            let pages = [HTTP_PORT, AGENT_PORT].map(|port| self.ask(node, port, "/metrics"));
            let pages: String = pages.into_iter().flatten().collect();
            let is_telling = |line: &&str| {
                let names = [
                    "outfall_drops",
                    "outfall_connections_total",
                    "outfall_agent",
                ];
                names.iter().any(|name| line.starts_with(name)) && !line.ends_with(" 0")
            };
            let lines = Vec::from_iter(pages.lines().filter(is_telling));
            eprintln!("---- counters on n{}\n{}", node + 1, lines.join("\n"));
        }
    }
}

impl Drop for Scene<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.print_evidence();
        }
    }
}
