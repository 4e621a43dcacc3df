//! `outfall status`

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
    time::Duration,
};

use hyper::Method;
use serde::Serialize;

use super::{
    client::{Gateway, Via, block_on},
    drain::{progress_text, report_text},
    group, group_status,
    output::{bytes, count, list, print, print_as, seconds, table},
};
use crate::model::{
    floating::FloatingStatus,
    status::{DrainStatus, PortStatus, ServiceStatus, Status},
};

const REFRESH: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    gateway: Gateway,
    #[command(flatten)]
    group: group::Args,
    /// How the group's Pods are reached [default: api with a kubeconfig, pod with a service account]
    #[arg(long, requires = "group")]
    via: Option<Via>,
    /// Refresh every second until interrupted, also through the gateway's restarts
    #[arg(long, short)]
    watch: bool,
    /// Print JSON; with --watch, a line for each refresh
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    block_on(async {
        if let Some(group) = args.group.open().await? {
            let read = async || group_status::read(&group, args.via).await;
            show(&args, read, group_status::text).await?;
        } else {
            let read = async || args.gateway.call(Method::GET, "/status").await;
            show(&args, read, status_text).await?;
        }
        Ok(ExitCode::SUCCESS)
    })
}

async fn show<T: Serialize>(
    args: &Args,
    read: impl AsyncFn() -> anyhow::Result<T>,
    text: fn(&T) -> String,
) -> anyhow::Result<()> {
    let first = read().await?;
    if !args.watch {
        return print_as(args.json, &first, text).map(drop);
    }
    let mut latest = anyhow::Ok(first);
    loop {
        let frame = match (&latest, args.json) {
            (Ok(status), true) => serde_json::to_string(status)?,
            (Ok(status), false) => text(status),
            (Err(error), true) => serde_json::json!({"error": format!("{error:#}")}).to_string(),
            (Err(error), false) => format!("{error:#}"),
        };
        let frame = match (args.json, io::stdout().is_terminal()) {
            (true, _) => frame,
            (false, true) => format!("{CLEAR_SCREEN}{frame}"),
            (false, false) => frame + "\n",
        };
        if !print(&frame)? {
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
        latest = read().await;
    }
}

fn status_text(status: &Status) -> String {
    let Status {
        config, dataplane, ..
    } = status;
    let process = format!(
        "{}, version {}, up {}, at {}",
        if status.ready { "ready" } else { "not ready" },
        status.version,
        seconds(status.uptime_seconds),
        list(&status.pod_ips),
    );
    let used = (dataplane.flows).map_or("unknown".to_owned(), |flows| flows.to_string());
    let (capacity, interfaces) = (dataplane.capacity, list(&dataplane.interfaces));
    let mut lines = match &status.api_mode {
        None => vec![
            format!("Gateway:    {process}"),
            format!("Data plane: on {interfaces}; {used} of {capacity} flows"),
        ],
        Some(mode) => vec![
            format!("API proxy:  {process}"),
            format!("Mode:       {mode}; {used} of {capacity} connections"),
        ],
    };
    lines.extend(
        dataplane
            .error
            .iter()
            .map(|error| format!("  failing: {error}")),
    );
    lines.push(format!("Config:     {}", config.hash));
    lines.extend(
        config
            .error
            .iter()
            .map(|error| format!("  last edit refused: {error}")),
    );
    lines.extend(
        config
            .needs_restart
            .iter()
            .map(|note| format!("  needs a restart: {note}")),
    );
    lines.extend(status.floating.iter().flat_map(floating_lines));
    lines.push(format!("Drain:      {}", drain_text(&status.drain)));
    if status.api_mode.is_some() {
        return lines.join("\n");
    }
    lines.push(String::new());
    let head = [
        "SERVICE",
        "STATE",
        "PORTS",
        "TARGET",
        "TCP",
        "UDP",
        "OPENED",
        "FAILED",
        "DROPS",
        "TO TARGET",
        "TO CLIENT",
    ];
    lines.push(table(head, status.services.iter().map(row)));
    lines.extend(status.services.iter().flat_map(service_faults));
    lines.join("\n")
}

/// Why a Service, or an address of its target, is down.
pub fn service_faults(service: &ServiceStatus) -> Vec<String> {
    let down = service.down_addresses.iter();
    let down = down.filter(|down| service.detail.as_ref() != Some(&down.reason));
    let down = down.map(|down| format!("{} is down: {}", down.address, down.reason));
    let faults = service.detail.iter().cloned().chain(down);
    (faults.map(|fault| format!("{}: {fault}", service.name))).collect()
}

fn floating_lines(floating: &FloatingStatus) -> Vec<String> {
    let member = floating.member.map_or("not a member".into(), |member| {
        let flows = count(floating.flows as usize, "flow");
        format!("{member}, {}, with {flows}", floating.role)
    });
    let owner = match floating.owner {
        None => "none".into(),
        Some(owner) if floating.announced => owner.to_string(),
        Some(owner) => format!("{owner}, not announced yet"),
    };
    let standby = match (floating.standby, floating.replication_lag_seconds) {
        (None, _) => "none".into(),
        (Some(standby), _) if !floating.in_sync => format!("{standby}, not in sync"),
        (Some(standby), None) => format!("{standby}, in sync"),
        (Some(standby), Some(lag)) => format!("{standby}, in sync, lag {:.1}ms", lag * 1e3),
    };
    let mut lines = vec![
        format!("Floating:   {}", list(&floating.addresses)),
        format!("  this proxy: {member}"),
        format!("  owner:      {owner}"),
        format!("  standby:    {standby}"),
    ];
    let rejected = floating.rejected.iter().filter(|(_, total)| **total > 0);
    let rejected = rejected.map(|(reason, total)| format!("{total} ({})", reason.as_str()));
    let rejected = Vec::from_iter(rejected);
    if !rejected.is_empty() {
        lines.push(format!("  rejected:   {}", list(rejected)));
    }
    lines.extend((floating.problem.iter()).map(|problem| format!("  problem:    {problem}")));
    lines
}

pub fn drain_text(drain: &DrainStatus) -> String {
    match (&drain.progress, &drain.report) {
        (Some(progress), _) => progress_text(progress),
        (None, Some(report)) if drain.draining => report_text(report),
        (None, Some(report)) => format!("none; the last ended {}", report.outcome),
        (None, None) if drain.draining => "beginning".to_owned(),
        (None, None) => "none".to_owned(),
    }
}

fn row(service: &ServiceStatus) -> [String; 11] {
    const PORTS_SHOWN: usize = 3;
    let more = service.ports.len().saturating_sub(PORTS_SHOWN);
    let ports = service.ports.iter().take(PORTS_SHOWN).map(port_text);
    [
        service.name.to_string(),
        service.state.as_str().to_owned(),
        list(ports.chain((more > 0).then(|| format!("{more} more")))),
        (service.policy).map_or_else(
            || list(&service.target),
            |number| format!("policy {number}"),
        ),
        service.active.tcp.to_string(),
        service.active.udp.to_string(),
        service
            .opened
            .tcp
            .saturating_add(service.opened.udp)
            .to_string(),
        service.connect_failures.to_string(),
        service.drops.to_string(),
        bytes(service.bytes.to_target),
        bytes(service.bytes.to_client),
    ]
}

fn port_text(port: &PortStatus) -> String {
    let target = port
        .target_port
        .map(|to| format!("->{to}"))
        .unwrap_or_default();
    format!("{}{target}/{}", port.listen_port, port.protocol)
}
