//! `outfall operator`.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    process::ExitCode,
};

use anyhow::Context;
use clap::builder::NonEmptyStringValueParser as Text;
use ipnet::IpNet;

use super::output::print;
use crate::{
    operator::{self, Settings, Witnesses, api},
    wait::BadInput,
};

#[derive(clap::Args)]
#[command(subcommand_negates_reqs = true, args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,

    /// The proxies' image, unless their class has one
    #[arg(long, env = "OUTFALL_IMAGE", required = true, value_parser = Text::new())]
    image: Option<String>,

    /// When kubelet pulls the proxies' image
    #[arg(long, env = "OUTFALL_IMAGE_PULL_POLICY", value_name = "POLICY")]
    #[arg(default_value = "IfNotPresent", value_parser = ["Always", "IfNotPresent", "Never"])]
    image_pull_policy: String,

    /// A Secret to pull the proxies' image with; repeatable
    #[arg(long, value_name = "NAME", value_parser = Text::new())]
    image_pull_secret: Vec<String>,

    /// The proxies' ServiceAccount
    #[arg(long, env = "OUTFALL_SERVICE_ACCOUNT", value_name = "NAME")]
    #[arg(default_value = "outfall-groups", value_parser = Text::new())]
    service_account: String,

    /// The account that may impersonate, for API proxies in mode auth [default: none may run]
    #[arg(long, env = "OUTFALL_IMPERSONATING_ACCOUNT", value_name = "NAME")]
    #[arg(value_parser = Text::new())]
    impersonating_account: Option<String>,

    /// The proxies' PriorityClass, unless their class names one [default: none]
    #[arg(long, env = "OUTFALL_PRIORITY_CLASS", value_name = "NAME", value_parser = Text::new())]
    priority_class: Option<String>,

    /// The witnesses' DaemonSet [default: no witnesses]
    #[arg(long, env = "OUTFALL_WITNESS_DAEMON_SET", value_name = "NAME")]
    #[arg(requires = "marker_service")]
    witness_daemon_set: Option<String>,

    /// The Service that the witnesses dial
    #[arg(long, env = "OUTFALL_MARKER_SERVICE", value_name = "NAME")]
    #[arg(requires = "witness_daemon_set")]
    marker_service: Option<String>,

    /// Let groups with allowPolicies carry policies, since agents run on the nodes
    #[arg(long, env = "OUTFALL_AGENTS")]
    agents: bool,

    /// The cluster's DNS domain [default: by the search list, else cluster.local]
    #[arg(long, env = "OUTFALL_CLUSTER_DOMAIN", value_name = "DOMAIN", value_parser = Text::new())]
    cluster_domain: Option<String>,

    /// Networks of the cluster that its API does not show; egress groups refuse targets there
    #[arg(long, env = "OUTFALL_CLUSTER_CIDRS", value_name = "CIDR,...")]
    #[arg(value_delimiter = ',', value_parser = network)]
    cluster_cidrs: Vec<IpNet>,

    /// Where the groups and the lease live [default: the service account's]
    #[arg(long, env = "POD_NAMESPACE", value_name = "NAME", value_parser = Text::new())]
    namespace: Option<String>,

    /// How the lease names this operator
    #[arg(long, env = "POD_NAME", value_name = "NAME", default_value = "outfall")]
    pod_name: String,

    /// Where to serve /livez, /readyz and /metrics
    #[arg(long, env = "OUTFALL_LISTEN", value_name = "ADDRESS:PORT")]
    #[arg(default_value = "[::]:9004")]
    listen: SocketAddr,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print the CustomResourceDefinitions
    Crds,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(Command::Crds) = args.command {
        print(api::manifest()?.trim_end())?;
        return Ok(ExitCode::SUCCESS);
    }
    // Two threads, so that a long pass does not keep the lease from being renewed.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .context("cannot start the runtime")?;
    let result = runtime.block_on(operate(args));
    runtime.shutdown_background();
    result.map(|()| ExitCode::SUCCESS)
}

async fn operate(args: Args) -> anyhow::Result<()> {
    // It dials Pods, so it runs in one, and never takes a kubeconfig that happens to lie about.
    let config = kube::Config::incluster().map_err(|cause| {
        BadInput(format!(
            "there is no service account ({cause}); run it in a Pod, as the chart does"
        ))
    })?;
    let searched = || searched_domain(&fs::read_to_string("/etc/resolv.conf").ok()?);
    let domain = args.cluster_domain.or_else(searched);
    let domain = domain.as_deref().unwrap_or("cluster.local");
    if args.impersonating_account.as_ref() == Some(&args.service_account) {
        let why = "--impersonating-account is every group's --service-account; make it its own";
        return Err(BadInput(why.into()).into());
    }
    let witnesses = args.witness_daemon_set.zip(args.marker_service);
    let settings = Settings {
        namespace: (args.namespace).unwrap_or_else(|| config.default_namespace.clone()),
        cluster_domain: domain.trim_end_matches('.').to_owned(),
        cluster_cidrs: args.cluster_cidrs,
        has_agents: args.agents,
        json_logs: super::log::is_json(),
        image: args.image.context("--image is missing")?,
        image_pull_policy: args.image_pull_policy,
        image_pull_secrets: args.image_pull_secret,
        service_account: args.service_account,
        priority_class: args.priority_class,
        impersonating_account: args.impersonating_account,
        witnesses: witnesses.map(|(daemon_set, marker_service)| Witnesses {
            daemon_set,
            marker_service,
        }),
    };
    let options = operator::Options {
        listen: args.listen,
        name: args.pod_name,
        settings,
    };
    let client = config.try_into().context("cannot make a client")?;
    Ok(operator::run(client, options).await?)
}

pub fn network(text: &str) -> Result<IpNet, &'static str> {
    let text = text.trim();
    let network = text.parse().or(text.parse::<IpAddr>().map(IpNet::from));
    (network.map(|network| network.trunc())).or(Err("write it as in 10.42.0.0/16 or fd00::/64"))
}

/// kubelet's search list is `NAMESPACE.svc.DOMAIN svc.DOMAIN DOMAIN`, and then the node's.
fn searched_domain(resolv_conf: &str) -> Option<String> {
    let list = (resolv_conf.lines()).find_map(|line| line.strip_prefix("search"))?;
    let domain = list.split_whitespace().nth(1)?.strip_prefix("svc.")?;
    Some(domain.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_domain_is_read_from_kubelets_search_list_and_no_other() {
        let kubelets = "nameserver 10.96.0.10\nsearch svc.svc.k8s.test svc.k8s.test k8s.test\n";
        assert_eq!(searched_domain(kubelets).as_deref(), Some("k8s.test"));
        assert_eq!(searched_domain("search corp.test lab.test\n"), None);
    }
}
