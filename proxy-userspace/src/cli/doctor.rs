//! `outfall doctor`

use std::{net::IpAddr, path::PathBuf, process::ExitCode};

use anyhow::Context;
use clap::builder::BoolishValueParser;
use futures_util::{StreamExt, stream};

use super::{
    client::block_on,
    output::{print_as, table},
};
use crate::{
    config,
    datapath::{self, Finding, Level, Options, Plan, PlannedService},
    model::{Target, settings::Config},
    net::dns::Resolver,
    proxy::{Pod, usable_address, usable_addresses},
};

const LOOKUPS_AT_ONCE: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// Also check the name and the route of each target in this config
    #[arg(long, env = "OUTFALL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// An interface that `outfall run` is given; repeatable [default: all but loopback]
    #[arg(
        long,
        env = "OUTFALL_INTERFACE",
        value_name = "NAME",
        value_delimiter = ','
    )]
    interface: Vec<String>,
    /// Check a node's own network, as `outfall run --host-network` would use it
    #[arg(long, env = "OUTFALL_HOST_NETWORK", value_parser = BoolishValueParser::new())]
    host_network: bool,
    /// The Pod's addresses on that network [default: those of the default route's interface]
    #[arg(long, env = "POD_IPS", value_name = "ADDRESSES", value_delimiter = ',')]
    pod_ip: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let plan = match &args.config {
        Some(path) => Some(block_on(plan(config::load(path)?))?),
        None => None,
    };
    let mut interfaces = args.interface;
    interfaces.retain(|name| !name.is_empty());
    let pod_ips = args
        .pod_ip
        .iter()
        .map(|text| text.trim())
        .filter(|text| !text.is_empty());
    let parse = |text: &str| text.parse().with_context(|| format!("--pod-ip {text:?}"));
    let options = Options {
        interfaces,
        host_network: args.host_network,
        pod_ips: pod_ips.map(parse).collect::<Result<_, _>>()?,
        ..Options::default()
    };
    let findings = datapath::diagnose(&options, plan.as_ref());
    print_as(args.json, &findings, |findings| {
        table(
            ["RESULT", "CHECK", "DETAIL"],
            findings.iter().flat_map(rows),
        )
    })?;
    let failed = findings
        .iter()
        .any(|finding| finding.level == Level::Failed);
    Ok(ExitCode::from(u8::from(failed)))
}

async fn plan(config: Config) -> anyhow::Result<Plan> {
    let resolver = Resolver::system();
    let own = Pod::new(&[], ([0; 4], 0).into()).own_addresses();
    let services = stream::iter(config.services).map(async |service| PlannedService {
        addresses: addresses(&service.target, &resolver, &own).await,
        service,
    });
    Ok(Plan {
        services: services.buffered(LOOKUPS_AT_ONCE).collect().await,
        limits: config.limits,
        timeouts: config.timeouts,
        ..Plan::default()
    })
}

async fn addresses(
    target: &Target,
    resolver: &Resolver,
    own: &[IpAddr],
) -> Result<Vec<IpAddr>, String> {
    let name = match target {
        Target::Address(address) => return usable_address(*address, own),
        Target::Name(name) => name.as_str(),
    };
    let found = resolver
        .addresses(name)
        .await
        .map_err(|error| error.to_string());
    found
        .and_then(|found| usable_addresses(&found, own))
        .map_err(|cause| format!("{name}: {cause}"))
}

fn rows(finding: &Finding) -> impl Iterator<Item = [String; 3]> {
    let level = match finding.level {
        Level::Ok => "ok",
        Level::Warning => "warning",
        Level::Failed => "FAILED",
    };
    let cure = |cure| [String::new(), String::new(), format!("cure: {cure}")];
    [[level, finding.check, &finding.detail].map(String::from)]
        .into_iter()
        .chain(finding.cure.iter().map(cure))
}
