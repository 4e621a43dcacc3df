//! A group's Pods, and what their gateways say.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use hyper::{HeaderMap, StatusCode};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{api::GroupType, names};
use crate::{
    config::{self, Format},
    model::{
        api_proxy::ApiConfig,
        settings::Config,
        status::{CALLER_HEADER, Status},
    },
    net::http::{self, Request},
};

pub const TIME_LIMIT: Duration = Duration::from_secs(3);
const BODY_LIMIT: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it has no address yet")]
    NoAddress,
    #[error(transparent)]
    Http(#[from] http::Error),
    #[error("its UID cannot stand in a URL")]
    Uid(#[from] hyper::http::uri::InvalidUri),
    #[error("it answers {0}")]
    Refused(StatusCode),
    #[error("it does not answer as a gateway does: {0}")]
    Body(#[from] serde_json::Error),
}

/// What the operator needs of a group's config.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    /// What a proxy reports once it has applied it.
    pub hash: String,
    /// What one reports that reads only its `v1` section.
    pub v1_hash: Option<String>,
    /// `None` without a data plane.
    pub flows: Option<u32>,
    pub deadline: Duration,
    pub floating_addresses: Vec<IpAddr>,
}

impl Summary {
    pub fn of(kind: GroupType, origin: &str, text: &str) -> Result<Self, config::Error> {
        let mut floating_addresses = Vec::new();
        let (hash, v1_hash, flows, drain) = match kind {
            GroupType::KubeApiserver => {
                let config = ApiConfig::parse(origin, text.as_bytes())?;
                (config.hash(), None, None, config.drain)
            }
            GroupType::Egress | GroupType::Ingress => {
                let config = Config::parse(origin, text.as_bytes())?;
                let (v1_hash, flows) = (config::v1_hash(&config), config.limits.flows);
                floating_addresses
                    .extend(config.floating.iter().flat_map(|block| &block.addresses));
                (config.hash(), Some(v1_hash), Some(flows), config.drain)
            }
        };
        Ok(Self {
            hash,
            v1_hash,
            flows,
            deadline: drain.deadline,
            floating_addresses,
        })
    }

    /// Whether a proxy that reports this hash has applied all that it can read.
    pub fn is_applied(&self, hash: &str) -> bool {
        self.hash == hash || self.v1_hash.as_deref() == Some(hash)
    }
}

pub fn is_of(pod: &Pod, group: &str) -> bool {
    let wanted = names::selector(group);
    (wanted.iter()).all(|(key, value)| pod.labels().get(key) == Some(value))
}

/// Whether its `Ready` condition holds, as it may while the Pod terminates.
pub fn is_ready(pod: &Pod) -> bool {
    let conditions = pod.status.iter().flat_map(|status| &status.conditions);
    (conditions.flatten()).any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// Where its gateway serves HTTP.
pub fn address(pod: &Pod) -> Option<SocketAddr> {
    let ip: IpAddr = pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()?;
    let containers = &pod.spec.as_ref()?.containers;
    let proxy = containers
        .iter()
        .find(|container| container.name == names::CONTAINER)?;
    let mut ports = proxy.ports.iter().flatten();
    let port = ports.find(|port| port.name.as_deref() == Some(names::HTTP_PORT))?;
    Some((ip, port.container_port.try_into().ok()?).into())
}

/// The Pod's UID is the key to its status.
pub fn status_path(pod: &Pod) -> String {
    format!("/status?key={}", pod.uid().unwrap_or_default())
}

/// Asks its gateway. The answer lacks what is shown to loopback only.
pub async fn status(pod: &Pod) -> Result<Status, Error> {
    Ok(status_and_caller(pod).await?.0)
}

/// Also gives the address from which the gateway saw the request come.
pub async fn status_and_caller(pod: &Pod) -> Result<(Status, Option<IpAddr>), Error> {
    let address = address(pod).ok_or(Error::NoAddress)?;
    let request = Request::get(format!("http://gateway{}", status_path(pod)).parse()?)
        .time_limit(TIME_LIMIT)
        .body_limit(BODY_LIMIT)
        .then_reset();
    let response = request.send_to(address).await?;
    match response.status() {
        StatusCode::OK => Ok((
            serde_json::from_slice(response.body())?,
            caller(response.headers()),
        )),
        other => Err(Error::Refused(other)),
    }
}

pub fn caller(answer: &HeaderMap) -> Option<IpAddr> {
    answer.get(CALLER_HEADER)?.to_str().ok()?.parse().ok()
}
