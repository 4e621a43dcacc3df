//! `outfall flows`

use std::{process::ExitCode, time::Duration};

use anyhow::ensure;
use clap::ArgGroup;
use hyper::Method;
use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use k8s_openapi::api::core::v1::Pod;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    client::{Gateway, block_on},
    group::{self, Group, Replica},
    output::{bytes, count, list, print_as, seconds, table},
};
use crate::{
    model::{
        ServiceName,
        status::{FlowQuery, FlowStatus, Flows, RefusalStatus, Refusals},
        traffic::FlowState,
    },
    operator::inspect::Found,
};

/// For one replica of a group, so that one that hangs does not hold the report up for long.
const REPLICA_TIME: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(group = ArgGroup::new("pick").multiple(true))]
pub struct Args {
    #[command(flatten)]
    gateway: Gateway,
    #[command(flatten)]
    group: group::Args,
    /// Pick the flows of this Service or policy, by its name in the first column
    #[arg(long, group = "pick", value_name = "NAME", value_parser = ServiceName::new)]
    service: Option<ServiceName>,
    /// Pick the flows from this address or network
    #[arg(long, group = "pick", value_name = "ADDRESS|CIDR", value_parser = FlowQuery::parse_client)]
    client: Option<IpNet>,
    /// Reset the flows that --service, --client or --all picks
    #[arg(long, requires = "pick")]
    close: bool,
    /// Pick every flow
    #[arg(long, group = "pick", conflicts_with_all = ["service", "client"])]
    all: bool,
    /// List the flows that Pods asked for through the tunnel and did not get, of the last 10 minutes
    #[arg(long, conflicts_with = "close")]
    refused: bool,
    /// How many flows each gateway lists; --close resets the unlisted ones too
    #[arg(long, default_value_t = FlowQuery::DEFAULT_LIMIT, value_parser = FlowQuery::parse_limit)]
    limit: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Whom a request goes to.
enum Callee<'a> {
    Gateway(&'a Gateway),
    Replica(&'a Found, &'a Pod),
}

impl Callee<'_> {
    async fn call<T: DeserializeOwned>(&self, method: Method, path: &str) -> anyhow::Result<T> {
        match self {
            Self::Gateway(gateway) => gateway.call(method, path).await,
            Self::Replica(found, pod) => Ok(found.call(pod, method, path, REPLICA_TIME).await?),
        }
    }
}

#[derive(Serialize)]
struct Report<T> {
    group: String,
    replicas: Vec<Replica<T>>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    block_on(async {
        match args.refused {
            true => show(&args, refusals, refusals_text).await,
            false => show(&args, pick, |picked| flows_text(picked, args.close)).await,
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

async fn show<T: Serialize>(
    args: &Args,
    read: impl AsyncFn(&Args, Callee<'_>) -> anyhow::Result<T>,
    text: impl Fn(&T) -> String,
) -> anyhow::Result<()> {
    let Some(group) = args.group.open().await? else {
        let answer = read(args, Callee::Gateway(&args.gateway)).await?;
        return print_as(args.json, &answer, text).map(drop);
    };
    let ask = async |found: &Found, pod: &Pod| read(args, Callee::Replica(found, pod)).await;
    let (_, replicas) = group.ask_all(ask).await?;
    let (all, Group { name, .. }) = (replicas.len(), group);
    let silent = replicas.iter().filter(|one| one.answer.is_none()).count();
    ensure!(all > 0, "ProxyGroup {name} has no Pods");
    let section = |replica: &Replica<T>| {
        let body = replica.answer.as_ref().map(&text);
        let body = body.unwrap_or_else(|| format!("unreachable: {}", list(&replica.error)));
        format!("Pod {}, on {}:\n{body}", replica.pod, list(&replica.node))
    };
    let report = Report {
        group: name,
        replicas,
    };
    print_as(args.json, &report, |report| {
        Vec::from_iter(report.replicas.iter().map(section)).join("\n\n")
    })?;
    // A list may lack a Pod and say so, but flows that were to be closed must not live on unnoticed.
    let has_failed = silent == all || (args.close && silent > 0);
    ensure!(!has_failed, "{silent} of {all} Pods did not answer");
    Ok(())
}

async fn refusals(args: &Args, callee: Callee<'_>) -> anyhow::Result<Refusals> {
    let query = FlowQuery {
        service: args.service.clone(),
        client: args.client,
        limit: args.limit,
    };
    callee.call(Method::GET, &query.refused_path()).await
}

async fn pick(args: &Args, callee: Callee<'_>) -> anyhow::Result<Flows> {
    let method = if args.close {
        Method::DELETE
    } else {
        Method::GET
    };
    // The gateway closes nothing without a filter, so "all" is each family's whole network.
    let clients = if args.close && args.all {
        vec![
            Some(Ipv4Net::default().into()),
            Some(Ipv6Net::default().into()),
        ]
    } else {
        vec![args.client]
    };
    let mut picked = Flows {
        flows: Vec::new(),
        total: 0,
    };
    for client in clients {
        let query = FlowQuery {
            service: args.service.clone(),
            client,
            limit: args.limit.saturating_sub(picked.flows.len()),
        };
        let part: Flows = callee.call(method.clone(), &query.path()).await?;
        picked.flows.extend(part.flows);
        picked.total += part.total;
    }
    Ok(picked)
}

/// `verb` is empty, or starts with a space.
fn summary(listed: usize, total: u64, verb: &str) -> String {
    let summary = count(total as usize, "flow") + verb;
    match listed < total as usize {
        true => format!("{summary}, {listed} listed"),
        false => summary,
    }
}

fn refusals_text(Refusals { refused, total }: &Refusals) -> String {
    let summary = summary(refused.len(), *total, " refused");
    if refused.is_empty() {
        return summary;
    }
    let head = [
        "SERVICE",
        "PROTOCOL",
        "POD",
        "CLIENT",
        "DESTINATION",
        "REASON",
        "AGE",
    ];
    let row = |RefusalStatus {
                   refusal,
                   age_seconds,
               }: &RefusalStatus| {
        [
            list(&refusal.service),
            refusal.protocol.to_string(),
            refusal.pod.to_string(),
            refusal.client.to_string(),
            refusal.destination.to_string(),
            refusal.reason.clone(),
            seconds(*age_seconds),
        ]
    };
    format!("{}\n{summary}", table(head, refused.iter().map(row)))
}

fn flows_text(Flows { flows, total }: &Flows, closed: bool) -> String {
    let summary = summary(flows.len(), *total, if closed { " closed" } else { "" });
    if flows.is_empty() {
        return summary;
    }
    // The last column is blank without them, and a blank at the end of a line is not printed.
    let has_pods = flows.iter().any(|flow| flow.pod.is_some());
    let head = [
        "SERVICE",
        "PROTOCOL",
        "STATE",
        "CLIENT",
        "SEEN AS",
        "TARGET",
        "AGE",
        "IDLE",
        "TO TARGET",
        "TO CLIENT",
        if has_pods { "POD" } else { "" },
    ];
    let rows = flows.iter().map(|flow| row(flow, has_pods));
    format!("{}\n{summary}", table(head, rows))
}

fn row(flow: &FlowStatus, has_pods: bool) -> [String; 11] {
    let state = match flow.state {
        FlowState::Opening => "opening",
        FlowState::Established => "established",
        FlowState::HalfClosed => "half-closed",
    };
    [
        flow.service.to_string(),
        flow.protocol.to_string(),
        state.to_owned(),
        list(flow.path.map(|path| path.client)),
        list(flow.path.map(|path| path.source)),
        list(flow.path.map(|path| path.target)),
        seconds(flow.age_seconds),
        seconds(flow.idle_seconds),
        bytes(flow.bytes.to_target),
        bytes(flow.bytes.to_client),
        if has_pods {
            list(&flow.pod)
        } else {
            String::new()
        },
    ]
}
