//! `outfall agent`.

use std::{
    net::{IpAddr, Ipv6Addr},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Context;
use ipnet::IpNet;

use super::{operator::network, output::print};
use crate::{
    agent::{self, Dirs, Installation, Key, cni::Entry},
    k8s::api,
    wait::BadInput,
};

const OBJECT: &str = "NAMESPACE/NAME";

#[derive(clap::Args)]
pub struct Args {
    /// The name of the node that the agent runs on
    #[arg(long, env = "NODE_NAME", value_name = "NAME", value_parser = name)]
    #[arg(required_unless_present = "uninstall")]
    node: Option<String>,

    /// The Secret in which the operator keeps the groups' keys
    #[arg(long, value_name = OBJECT, value_parser = object)]
    #[arg(required_unless_present = "uninstall")]
    keys_secret: Option<Key>,

    /// The agent's own DaemonSet, whose deletion makes it clean the node [default: it never does]
    #[arg(long, value_name = OBJECT, value_parser = object)]
    daemon_set: Option<Key>,

    /// Where the container runtime finds CNI plugins
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/bin")]
    cni_bin_dir: PathBuf,

    /// Where the container runtime finds network configs
    #[arg(long, value_name = "DIR", default_value = "/etc/cni/net.d")]
    cni_conf_dir: PathBuf,

    /// Edit the network's conflist [default: keep a chained copy, which a rewrite does not touch]
    #[arg(long)]
    cni_edit_in_place: bool,

    /// How long one attempt to start a Pod waits for the agent [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u16).range(..=200))]
    cni_wait: Option<u16>,

    /// Where the agent keeps what must survive a restart of the node; the same path as on the host
    #[arg(long, value_name = "DIR", default_value = "/var/lib/outfall", value_parser = absolute)]
    state_dir: PathBuf,

    /// Where the agent keeps its socket; the same path as on the host
    #[arg(long, value_name = "DIR", default_value = "/run/outfall", value_parser = absolute)]
    run_dir: PathBuf,

    /// A network of the cluster that its API does not show, and no policy captures; repeatable
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = network)]
    cluster_cidr: Vec<IpNet>,

    /// The Service of the cluster's DNS, whose answers count for names
    #[arg(long, value_name = OBJECT, default_value = "kube-system/kube-dns", value_parser = object)]
    dns_service: Key,

    /// Another server whose answers count, such as a node-local cache; repeatable
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    dns_server: Vec<IpAddr>,

    /// Where to serve /livez, /readyz and /metrics
    #[arg(long, value_name = "PORT", default_value_t = 9009)]
    http_port: u16,

    /// Take plugin, programs and files off a node on which no agent runs, and exit
    #[arg(long)]
    uninstall: bool,

    /// Leave the plugin's file, which CRI-O needs to tear down the Pods that started with it
    #[arg(long, requires = "uninstall")]
    keep_plugin: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let installation = Installation {
        bin_dir: args.cni_bin_dir,
        conf_dir: args.cni_conf_dir,
        edits_in_place: args.cni_edit_in_place,
        entry: Entry {
            dirs: Dirs {
                state_dir: args.state_dir,
                run_dir: args.run_dir,
            },
            wait_seconds: args.cni_wait,
        },
    };
    if args.uninstall {
        return uninstall(&installation, args.keep_plugin);
    }
    let options = agent::Options {
        node: args.node.context("--node is missing")?,
        keys_secret: args.keys_secret.context("--keys-secret is missing")?,
        daemon_set: args.daemon_set,
        dns_service: args.dns_service,
        dns_servers: args.dns_server,
        cluster_cidrs: args.cluster_cidr,
        listen: (Ipv6Addr::UNSPECIFIED, args.http_port).into(),
        installation,
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the runtime")?;
    let result = runtime.block_on(async {
        let client = api::in_cluster(None)
            .map_err(|cause| BadInput(format!("{cause}; run it in a Pod, as the chart does")))?;
        anyhow::Ok(agent::run(client, options).await?)
    });
    runtime.shutdown_background();
    result.map(|()| ExitCode::SUCCESS)
}

fn uninstall(installation: &Installation, keeps_plugin: bool) -> anyhow::Result<ExitCode> {
    let was_chained = agent::uninstall(installation, keeps_plugin)?;
    let (dir, program) = (installation.conf_dir.display(), installation.program());
    if was_chained || !program.exists() {
        print("the agent is uninstalled from this node")?;
    } else {
        print(&format!(
            "the Pods' programs and the agent's state are gone, but no file in {dir} names the \
             plugin; if that is the runtime's directory, delete {}",
            program.display()
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// It becomes part of a field selector.
fn name(text: &str) -> Result<String, &'static str> {
    let is_allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
    let fits = (1..=253).contains(&text.len()) && text.bytes().all(is_allowed);
    let name = fits.then(|| text.to_owned());
    name.ok_or("a name has 1 to 253 lower-case letters, digits, dashes and dots")
}

fn object(text: &str) -> Result<Key, &'static str> {
    let (namespace, rest) = text.split_once('/').ok_or("write NAMESPACE/NAME")?;
    Ok(Key::new(&name(namespace)?, &name(rest)?))
}

/// The plugin gets it too, and runs in another directory.
fn absolute(text: &str) -> Result<PathBuf, &'static str> {
    let path = text.starts_with('/').then(|| text.into());
    path.ok_or("write a path that begins with /")
}
