//! `outfall wait node`, `control-plane`, `config`, `rollout` and `group`: each makes a plan.

use std::{fs, path::PathBuf};

use hyper::Uri;

use super::{Tls, urls};
use crate::{
    cli::client::{DEFAULT_PORT, Via, object_name, parse_address, usual_address},
    config,
    k8s::lookup::Pods,
    net::{dialer::Dialer, proxies::Proxies},
    wait::{
        BadInput, Check, Plan,
        applied::{AtAddress, Selected, Wanted},
        control_plane,
        group::Group,
        node,
        rollout::Rollout,
        static_pod::Changed,
    },
};

#[derive(clap::Subcommand)]
pub enum Target {
    /// Wait for kubelet, then kube-proxy
    Node(Node),
    /// Wait for kubelet, then the API server, controller manager and scheduler
    ControlPlane(ControlPlane),
    /// Wait until proxies have applied a config
    Config(Config),
    /// Wait until each node of a DaemonSet runs a Pod of its current template
    Rollout(DaemonSet),
    /// Wait until every replica of a ProxyGroup has applied its current config
    Group(ProxyGroup),
}

impl Target {
    pub(super) async fn plan(&self, tls: &Tls) -> anyhow::Result<Plan> {
        match self {
            Self::Node(args) => Ok(args.plan(tls)?),
            Self::ControlPlane(args) => Ok(args.plan(tls).await?),
            Self::Config(args) => args.plan().await,
            Self::Rollout(args) => Ok(args.plan().await?),
            Self::Group(args) => Ok(args.plan().await?),
        }
    }
}

#[derive(clap::Args)]
struct Kubelet {
    /// kubelet's config file [default: /var/lib/kubelet/config.yaml, if it exists]
    #[arg(long, value_name = "FILE")]
    kubelet_config: Option<PathBuf>,
}

impl Kubelet {
    fn stage(&self) -> Result<Vec<Box<dyn Check>>, BadInput> {
        Ok(vec![node::kubelet(self.kubelet_config.as_deref())?])
    }
}

#[derive(clap::Args)]
struct Api {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, or the Pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The Pods' namespace [default: kube-system for static Pods, else the context's]
    #[arg(long, short, value_parser = object_name)]
    namespace: Option<String>,
}

impl Api {
    async fn pods(&self, usual_namespace: Option<&str>) -> Result<Pods, BadInput> {
        let namespace = self.namespace.as_deref().or(usual_namespace);
        let pods = Pods::open(self.kubeconfig.as_deref(), namespace).await;
        pods.map_err(BadInput::of)
    }
}

#[derive(clap::Args)]
pub struct Node {
    #[command(flatten)]
    kubelet: Kubelet,
    /// kube-proxy's health port
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:10256", value_parser = urls::url)]
    kube_proxy: Uri,
    /// Do not wait for kube-proxy, on a node that has none
    #[arg(long, conflicts_with = "kube_proxy")]
    no_kube_proxy: bool,
}

impl Node {
    fn plan(&self, tls: &Tls) -> Result<Plan, BadInput> {
        let mut plan = vec![self.kubelet.stage()?];
        if !self.no_kube_proxy {
            let dialer = Dialer {
                trust: tls.for_urls([&self.kube_proxy].into_iter())?,
                ..Dialer::default()
            };
            plan.push(vec![node::kube_proxy(self.kube_proxy.clone(), dialer)?]);
        }
        Ok(plan)
    }
}

#[derive(clap::Args)]
pub struct ControlPlane {
    #[command(flatten)]
    kubelet: Kubelet,
    /// The folder of the static Pod manifests
    #[arg(long, value_name = "DIR", default_value = "/etc/kubernetes/manifests")]
    manifests: PathBuf,
    /// First wait until a static Pod's config hash is no longer HASH. With no name, none of the
    /// three components may have it. Repeatable
    #[arg(long, value_name = "[NAME=]HASH", value_parser = old_hash)]
    changed_from: Vec<(Option<String>, String)>,
    /// The node of the static Pods [default: the host's name]
    #[arg(long, env = "NODE_NAME", value_name = "NAME", value_parser = object_name)]
    node_name: Option<String>,
    #[command(flatten)]
    api: Api,
}

impl ControlPlane {
    async fn plan(&self, tls: &Tls) -> Result<Plan, BadInput> {
        let kubeconfig = self.api.kubeconfig.as_deref();
        let components = control_plane::checks(&self.manifests, tls.chosen()?, kubeconfig)?;
        Ok(vec![
            self.kubelet.stage()?,
            self.changes().await?,
            components,
        ])
    }

    async fn changes(&self) -> Result<Vec<Box<dyn Check>>, BadInput> {
        let mut checks: Vec<Box<dyn Check>> = Vec::new();
        if self.changed_from.is_empty() {
            return Ok(checks);
        }
        let pods = self.api.pods(Some("kube-system")).await?;
        let node = self.node_name.clone().map_or_else(host_name, Ok)?;
        for (name, hash) in &self.changed_from {
            let all = control_plane::COMPONENTS.map(|(name, _)| name);
            for component in name.as_deref().map_or(all.to_vec(), |name| vec![name]) {
                checks.push(Box::new(Changed {
                    pods: pods.clone(),
                    component: component.to_owned(),
                    node: node.clone(),
                    old_hash: hash.clone(),
                }));
            }
        }
        Ok(checks)
    }
}

#[derive(clap::Args)]
pub struct Config {
    /// The config, as YAML or JSON
    file: PathBuf,
    /// A proxy's HTTP address; repeatable [default: as for `outfall status`]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = parse_address)]
    #[arg(conflicts_with_all = ["selector", "kubeconfig", "namespace", "via"])]
    address: Vec<String>,
    /// A label selector for the proxies' Pods
    #[arg(long, short = 'l', value_parser = clap::builder::NonEmptyStringValueParser::new())]
    selector: Option<String>,
    /// How the Pods are reached [default: api with a kubeconfig, pod with a service account]
    #[arg(long, requires = "selector")]
    via: Option<Via>,
    #[command(flatten)]
    api: Api,
}

impl Config {
    async fn plan(&self) -> anyhow::Result<Plan> {
        let wanted = Wanted {
            hash: config::hash(&config::load(&self.file)?),
            dialer: Dialer {
                proxies: Proxies::from_env().map_err(BadInput::of)?,
                trust: None,
            },
        };
        let Some(selector) = self.selector.clone() else {
            return Ok(vec![self.addresses(&wanted)?]);
        };
        let pods = self.api.pods(None).await?;
        Ok(vec![vec![Box::new(Selected {
            wanted,
            relayed: Via::is_relayed(self.via, &pods),
            pods,
            selector,
            usual_port: DEFAULT_PORT,
            progress: Default::default(),
        })]])
    }

    fn addresses(&self, wanted: &Wanted) -> Result<Vec<Box<dyn Check>>, BadInput> {
        if self.api.kubeconfig.is_some() || self.api.namespace.is_some() {
            return Err(BadInput::of("--kubeconfig and --namespace need --selector"));
        }
        urls::fits_a_stage(self.address.len())?;
        let mut addresses = self.address.clone();
        if addresses.is_empty() {
            addresses.push(usual_address().map_err(BadInput::of)?);
        }
        let check = |address| -> Box<dyn Check> {
            let wanted = wanted.clone();
            Box::new(AtAddress { wanted, address })
        };
        Ok(addresses.into_iter().map(check).collect())
    }
}

#[derive(clap::Args)]
pub struct DaemonSet {
    /// The DaemonSet's name
    #[arg(value_parser = object_name)]
    name: String,
    #[command(flatten)]
    api: Api,
}

impl DaemonSet {
    async fn plan(&self) -> Result<Plan, BadInput> {
        let (pods, name) = (self.api.pods(None).await?, self.name.clone());
        Ok(vec![vec![Box::new(Rollout { pods, name })]])
    }
}

#[derive(clap::Args)]
pub struct ProxyGroup {
    /// The ProxyGroup's name
    #[arg(value_parser = object_name)]
    name: String,
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, or the Pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// How the Pods are reached [default: api with a kubeconfig, pod with a service account]
    #[arg(long)]
    via: Option<Via>,
}

impl ProxyGroup {
    async fn plan(&self) -> Result<Plan, BadInput> {
        let pods = Pods::open(self.kubeconfig.as_deref(), None).await;
        let pods = pods.map_err(BadInput::of)?;
        Ok(vec![vec![Box::new(Group {
            name: self.name.clone(),
            relayed: Via::is_relayed(self.via, &pods),
            pods,
            usual_port: DEFAULT_PORT,
            replicas: Default::default(),
        })]])
    }
}

/// kubelet names its node so, unless it is told otherwise.
fn host_name() -> Result<String, BadInput> {
    let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    object_name(&name.trim().to_lowercase())
        .map_err(|_| BadInput::of("the host's name is not a node's; give --node-name"))
}

/// An empty or garbled hash, as a failed `$(kubectl ...)` leaves, would count as changed at once.
fn old_hash(text: &str) -> Result<(Option<String>, String), &'static str> {
    let (name, hash) = text.split_once('=').unzip();
    let hash = hash.unwrap_or(text);
    if hash.is_empty() || !hash.chars().all(|c| c.is_ascii_alphanumeric()) {
        return Err("the hash is the value of the Pod's annotation kubernetes.io/config.hash");
    }
    Ok((name.map(object_name).transpose()?, hash.to_owned()))
}
