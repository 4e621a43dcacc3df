//! `--group`: asks every replica of a ProxyGroup, whether it answers or not.

use anyhow::Context;
use clap::ArgGroup;
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Serialize;
use tokio::time::timeout;

use super::client::{API_TIME, Cluster, object_name};
use crate::{k8s::lookup::Pods, operator::inspect::Found, wait::BadInput};

const PODS_AT_ONCE: usize = 32;

#[derive(clap::Args)]
#[group(skip)]
#[command(group = ArgGroup::new("api").args(["kubeconfig", "context"]).multiple(true).requires("group"))]
pub struct Args {
    /// Ask all replicas of this ProxyGroup, in place of the gateway at --address
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    group: Option<String>,
    #[command(flatten)]
    cluster: Cluster,
}

impl Args {
    pub async fn open(&self) -> Result<Option<Group>, BadInput> {
        let Some(name) = self.group.clone() else {
            return Ok(None);
        };
        let pods = self.cluster.open().await?;
        Ok(Some(Group { name, pods }))
    }
}

pub struct Group {
    pub name: String,
    pub pods: Pods,
}

/// `T` is a struct, whose fields stand beside the others in JSON.
#[derive(Serialize)]
pub struct Replica<T> {
    pub pod: String,
    pub node: Option<String>,
    pub terminating: bool,
    #[serde(flatten)]
    pub answer: Option<T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Group {
    pub async fn ask_all<T>(
        &self,
        ask: impl AsyncFn(&Found, &Pod) -> anyhow::Result<T>,
    ) -> anyhow::Result<(Found, Vec<Replica<T>>)> {
        let objects = async {
            let found = Found::read(&self.pods, &self.name).await?;
            anyhow::Ok((found.pods().await?, found))
        };
        let objects = timeout(API_TIME, objects).await;
        let (pods, found) = objects.context("the API server does not answer")??;
        let replica = async |pod: &Pod| {
            let answer = ask(&found, pod).await;
            Replica {
                pod: pod.name_any(),
                node: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()),
                terminating: pod.metadata.deletion_timestamp.is_some(),
                error: answer.as_ref().err().map(ToString::to_string),
                answer: answer.ok(),
            }
        };
        let replicas = stream::iter(&pods).map(replica).buffered(PODS_AT_ONCE);
        let replicas = replicas.collect().await;
        Ok((found, replicas))
    }
}
