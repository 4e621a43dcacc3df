//! `outfall status --group`

use std::collections::BTreeMap;

use anyhow::anyhow;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Serialize;
use tokio::time::timeout;

use super::{
    client::{API_TIME, Via},
    group::{self, Group},
    output::{list, table},
    status::{drain_text, service_faults},
};
use crate::{
    model::{
        floating::{FloatingStatus, Role},
        status::{ServiceState, ServiceStatus, Status},
    },
    operator::{
        api::Condition,
        inspect::{CallError, Found},
        proxies,
    },
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    group: String,
    namespace: String,
    conditions: Vec<Condition>,
    desired_replicas: usize,
    /// Of the group's ConfigMap. `None` if that cannot be read, or is out of date.
    config_hash: Option<String>,
    replicas: Vec<Replica>,
}

type Replica = group::Replica<Answer>;

#[derive(Serialize)]
struct Answer {
    status: Status,
    /// Why it lacks what a proxy shows only to loopback.
    #[serde(skip_serializing_if = "Option::is_none")]
    abridged: Option<String>,
}

pub async fn read(group: &Group, via: Option<Via>) -> anyhow::Result<Report> {
    let is_relayed = Via::is_relayed(via, &group.pods);
    let ask = async |found: &Found, pod: &Pod| {
        let (status, abridged) = match is_relayed {
            false => (proxies::status(pod).await?, Some("give --via=api".into())),
            true => match found.status(pod).await {
                Err(cause @ (CallError::Forbidden(_) | CallError::Forward(_))) => {
                    let status = by_proxy(group, found, pod).await;
                    let status = status.map_err(|other| anyhow!("{cause}; {other}"))?;
                    (status, Some(cause.to_string()))
                }
                answer => (answer?, None),
            },
        };
        Ok(Answer { status, abridged })
    };
    let (found, replicas) = group.ask_all(ask).await?;
    let config_hash = timeout(API_TIME, found.config_hash()).await;
    Ok(Report {
        replicas,
        group: group.name.clone(),
        config_hash: config_hash.ok().and_then(Result::ok),
        namespace: found.namespace,
        conditions: found.group.status.unwrap_or_default().conditions,
        desired_replicas: found.desired_replicas,
    })
}

/// By `pods/proxy`, which arrives from the API server's address.
async fn by_proxy(group: &Group, found: &Found, pod: &Pod) -> anyhow::Result<Status> {
    let address = proxies::address(pod).ok_or(proxies::Error::NoAddress)?;
    let path = proxies::status_path(pod);
    let route = format!("{}:{}/proxy{path}", pod.name_any(), address.port());
    let pods = group.pods.of_namespace(&found.namespace);
    let text = timeout(proxies::TIME_LIMIT, pods.relay(&route)).await;
    let text = text.map_err(|_| anyhow!("no answer within {:?}", proxies::TIME_LIMIT))??;
    Ok(serde_json::from_str(&text).map_err(proxies::Error::Body)?)
}

pub fn text(report: &Report) -> String {
    let Report {
        group,
        namespace,
        desired_replicas,
        replicas,
        ..
    } = report;
    let mut lines = vec![format!(
        "Group: {group}, in {namespace}; replicas wanted: {desired_replicas}"
    )];
    let explain = |condition: &Condition| {
        format!(
            "  {}: {:?} ({}) {}",
            condition.r#type, condition.status, condition.reason, condition.message
        )
    };
    lines.extend(report.conditions.iter().map(explain));

    let head = [
        "POD",
        "NODE",
        "STATE",
        "ADDRESSES",
        "VERSION",
        "CONFIG",
        "FLOWS",
    ];
    let rows = replicas
        .iter()
        .map(|replica| row(replica, report.config_hash.as_ref()));
    lines.push(format!("\n{}", table(head, rows)));
    let mut services: BTreeMap<_, Vec<_>> = BTreeMap::new();
    // Each with the Pods that tell of it, since most are the same on all.
    let mut faults: BTreeMap<String, Vec<&String>> = BTreeMap::new();
    for replica in replicas {
        let pod = &replica.pod;
        lines.extend(replica.error.iter().map(|error| format!("{pod}: {error}")));
        let Some(Answer { status, abridged }) = &replica.answer else {
            continue;
        };
        lines.extend(notes(status).iter().map(|note| format!("{pod}: {note}")));
        for service in &status.services {
            let name = service.name.to_string();
            let is_down = service.state != ServiceState::Up;
            let hidden = abridged.iter().filter(|_| is_down).map(|why| {
                let state = service.state.as_str();
                format!("{name}: {state}, and only a port-forward shows why: {why}")
            });
            for fault in service_faults(service).into_iter().chain(hidden) {
                faults.entry(fault).or_default().push(pod);
            }
            services.entry(name).or_default().push(service);
        }
    }

    let head = ["SERVICE", "UP", "TCP", "UDP", "OPENED", "FAILED", "DROPS"];
    let rows = services
        .into_iter()
        .map(|(name, all)| sums(name, &all, replicas.len()));
    lines.push(format!("\n{}", table(head, rows)));
    lines.extend(faults.into_iter().map(|(fault, pods)| match pods.len() {
        all if all == replicas.len() => fault,
        _ => format!("{fault} (on {})", list(pods)),
    }));
    lines.join("\n")
}

/// What a replica has to tell beyond its row.
fn notes(status: &Status) -> Vec<String> {
    let (floating, drain) = (status.floating.as_ref(), &status.drain);
    let errors = (status.config.error.iter())
        .chain(&status.dataplane.error)
        .chain(floating.and_then(|floating| floating.problem.as_ref()));
    let drain = (drain.draining).then(|| format!("drain: {}", drain_text(drain)));
    let role = floating.and_then(role).into_iter();
    role.chain(errors.cloned()).chain(drain).collect()
}

fn role(floating: &FloatingStatus) -> Option<String> {
    match floating.role {
        Role::Owner => Some(format!("owns {}", list(&floating.addresses))),
        Role::Standby if floating.in_sync => Some("standby, in sync".into()),
        Role::Standby => Some("standby, not in sync".into()),
        Role::Yielding => Some("yielding".into()),
        Role::Backup => None,
    }
}

fn row(replica: &Replica, hash: Option<&String>) -> [String; 7] {
    let status = replica.answer.as_ref().map(|answer| &answer.status);
    let state = match status {
        None => "unreachable",
        Some(status) if status.drain.draining => "draining",
        Some(_) if replica.terminating => "terminating",
        Some(status) if status.ready => "ready",
        Some(_) => "not ready",
    };
    let is_current = status
        .zip(hash)
        .map(|(status, hash)| status.config.hash == *hash);
    [
        replica.pod.clone(),
        list(&replica.node),
        state.to_owned(),
        list(status.iter().flat_map(|status| &status.pod_ips)),
        list(status.map(|status| &status.version)),
        list(is_current.map(|current| if current { "current" } else { "behind" })),
        list(status.and_then(|status| status.dataplane.flows)),
    ]
}

/// One Service's counts, over the replicas that answered.
fn sums(name: String, all: &[&ServiceStatus], replicas: usize) -> [String; 7] {
    let sum = |count: fn(&ServiceStatus) -> u64| {
        let counts = all.iter().map(|service| count(service));
        counts.fold(0, u64::saturating_add).to_string()
    };
    [
        name,
        format!(
            "{}/{replicas}",
            sum(|service| (service.state == ServiceState::Up).into())
        ),
        sum(|service| service.active.tcp),
        sum(|service| service.active.udp),
        sum(|service| service.opened.tcp.saturating_add(service.opened.udp)),
        sum(|service| service.connect_failures),
        sum(|service| service.drops),
    ]
}
