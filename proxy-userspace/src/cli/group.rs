//! `outfall status --group`: every replica of a ProxyGroup, whether it answers or not.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, anyhow};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Serialize;
use tokio::time::timeout;

use super::{
    client::{Via, object_name},
    output::{list, table},
};
use crate::{
    k8s::lookup::Pods,
    model::{
        floating::{FloatingStatus, Role},
        status::{ServiceState, ServiceStatus, Status},
    },
    operator::{api::Condition, inspect::Found, proxies},
    wait::BadInput,
};

const API_TIME: Duration = Duration::from_secs(30);
const PODS_AT_ONCE: usize = 32;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Show all replicas of this ProxyGroup, in place of the gateway at --address
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    group: Option<String>,
    /// [default: $KUBECONFIG, ~/.kube/config, or else the Pod's service account]
    #[arg(long, value_name = "FILE", requires = "group")]
    kubeconfig: Option<PathBuf>,
    /// How the Pods are reached [default: api with a kubeconfig, pod with a service account]
    #[arg(long, requires = "group")]
    via: Option<Via>,
}

impl Args {
    pub async fn open(&self) -> Result<Option<Group>, BadInput> {
        let Some(name) = self.group.clone() else {
            return Ok(None);
        };
        let pods = Pods::open(self.kubeconfig.as_deref(), None).await;
        let pods = pods.map_err(BadInput::of)?;
        let relayed = Via::is_relayed(self.via, &pods);
        Ok(Some(Group {
            name,
            pods,
            relayed,
        }))
    }
}

pub struct Group {
    name: String,
    pods: Pods,
    relayed: bool,
}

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

#[derive(Serialize)]
struct Replica {
    pod: String,
    node: Option<String>,
    terminating: bool,
    #[serde(flatten)]
    answer: Answer,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
enum Answer {
    Status(Box<Status>),
    Error(String),
}

impl Group {
    pub async fn read(&self) -> anyhow::Result<Report> {
        let objects = async {
            let found = Found::read(&self.pods, &self.name).await?;
            anyhow::Ok((found.pods().await?, found.config_hash().await.ok(), found))
        };
        let objects = timeout(API_TIME, objects).await;
        let (pods, config_hash, found) = objects.context("the API server does not answer")??;
        let replica = async |pod: &Pod| Replica {
            pod: pod.name_any(),
            node: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()),
            terminating: pod.metadata.deletion_timestamp.is_some(),
            answer: match self.ask(pod, &found.namespace).await {
                Ok(status) => Answer::Status(status.into()),
                Err(error) => Answer::Error(error.to_string()),
            },
        };
        let replicas = stream::iter(&pods).map(replica).buffered(PODS_AT_ONCE);
        Ok(Report {
            replicas: replicas.collect().await,
            group: self.name.clone(),
            namespace: found.namespace,
            conditions: found.group.status.unwrap_or_default().conditions,
            desired_replicas: found.desired_replicas,
            config_hash,
        })
    }

    async fn ask(&self, pod: &Pod, namespace: &str) -> anyhow::Result<Status> {
        if !self.relayed {
            return Ok(proxies::status(pod).await?);
        }
        let address = proxies::address(pod).ok_or(proxies::Error::NoAddress)?;
        let path = proxies::status_path(pod);
        let route = format!("{}:{}/proxy{path}", pod.name_any(), address.port());
        let pods = self.pods.of_namespace(namespace);
        let text = timeout(proxies::TIME_LIMIT, pods.relay(&route)).await;
        let text = text.map_err(|_| anyhow!("no answer within {:?}", proxies::TIME_LIMIT))??;
        Ok(serde_json::from_str(&text).map_err(proxies::Error::Body)?)
    }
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
    for Replica { pod, answer, .. } in replicas {
        let errors = match answer {
            Answer::Error(error) => vec![error],
            Answer::Status(status) => {
                for service in &status.services {
                    services
                        .entry(service.name.to_string())
                        .or_default()
                        .push(service);
                }
                let floating = status.floating.as_ref();
                lines.extend(floating.and_then(|floating| role(pod, floating)));
                (status.config.error.iter())
                    .chain(&status.dataplane.error)
                    .chain(floating.and_then(|floating| floating.problem.as_ref()))
                    .collect()
            }
        };
        lines.extend(errors.iter().map(|error| format!("{pod}: {error}")));
    }

    let head = ["SERVICE", "UP", "TCP", "UDP", "OPENED", "FAILED", "DROPS"];
    let rows = services
        .into_iter()
        .map(|(name, all)| sums(name, &all, replicas.len()));
    lines.push(format!("\n{}", table(head, rows)));
    lines.join("\n")
}

fn role(pod: &str, floating: &FloatingStatus) -> Option<String> {
    match floating.role {
        Role::Owner => Some(format!("{pod}: owns {}", list(&floating.addresses))),
        Role::Standby if floating.in_sync => Some(format!("{pod}: standby, in sync")),
        Role::Standby => Some(format!("{pod}: standby, not in sync")),
        Role::Yielding => Some(format!("{pod}: yielding")),
        Role::Backup => None,
    }
}

fn row(replica: &Replica, hash: Option<&String>) -> [String; 7] {
    let status = match &replica.answer {
        Answer::Status(status) => Some(status),
        Answer::Error(_) => None,
    };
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
