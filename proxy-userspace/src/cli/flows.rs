//! `outfall flows`

use std::process::ExitCode;

use clap::ArgGroup;
use hyper::Method;
use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::{
    client::{Gateway, block_on},
    output::{bytes, count, list, print_as, seconds, table},
};
use crate::model::{
    ServiceName,
    status::{FlowQuery, FlowStatus, Flows},
    traffic::FlowState,
};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("pick").multiple(true))]
pub struct Args {
    #[command(flatten)]
    gateway: Gateway,
    /// Only the flows of this Service
    #[arg(long, group = "pick", value_name = "NAME", value_parser = ServiceName::new)]
    service: Option<ServiceName>,
    /// Only the flows from this address or network
    #[arg(long, group = "pick", value_name = "ADDRESS|CIDR", value_parser = FlowQuery::parse_client)]
    client: Option<IpNet>,
    /// Reset the flows that --service, --client or --all picks
    #[arg(long, requires = "pick")]
    close: bool,
    /// Pick every flow
    #[arg(long, group = "pick", conflicts_with_all = ["service", "client"])]
    all: bool,
    /// How many flows to list; --close resets the unlisted ones too
    #[arg(long, default_value_t = FlowQuery::DEFAULT_LIMIT, value_parser = FlowQuery::parse_limit)]
    limit: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let picked = block_on(pick(&args))?;
    print_as(args.json, &picked, |picked| flows_text(picked, args.close))?;
    Ok(ExitCode::SUCCESS)
}

async fn pick(args: &Args) -> anyhow::Result<Flows> {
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
        let part: Flows = args.gateway.call(method.clone(), &query.path()).await?;
        picked.flows.extend(part.flows);
        picked.total += part.total;
    }
    Ok(picked)
}

fn flows_text(picked: &Flows, closed: bool) -> String {
    let (listed, total) = (picked.flows.len(), picked.total as usize);
    let mut summary = count(total, "flow") + if closed { " closed" } else { "" };
    if listed < total {
        summary += &format!(", {listed} listed");
    }
    if listed == 0 {
        return summary;
    }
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
    ];
    format!("{}\n{summary}", table(head, picked.flows.iter().map(row)))
}

fn row(flow: &FlowStatus) -> [String; 10] {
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
    ]
}
