//! What is kept of a Pod.

use std::{net::IpAddr, sync::Arc};

use k8s_openapi::{api::core::v1, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{Resource, ResourceExt};
use serde::Deserialize;

use super::Labels;
use crate::{
    agent::sandbox::PodRef,
    k8s::addresses::{PodSpec, PodStatus},
};

/// On a static Pod's mirror, the UID under which kubelet runs it.
const MIRROR: &str = "kubernetes.io/config.mirror";

#[derive(Debug, PartialEq)]
pub struct Pod {
    pub uid: String,
    static_uid: Option<String>,
    pub labels: Arc<Labels>,
    /// None once it has ended, since another Pod may have them by then.
    pub addresses: Vec<IpAddr>,
    pub is_terminating: bool,
}

impl Pod {
    /// `None` for a Pod on the host's network.
    pub fn of(object: PodObject) -> Option<Self> {
        (!object.spec.host_network).then(|| Self {
            uid: object.uid().unwrap_or_default(),
            static_uid: object.annotations().get(MIRROR).cloned(),
            labels: object.labels().clone().into(),
            addresses: object.status.held_addresses(),
            is_terminating: object.metadata.deletion_timestamp.is_some(),
        })
    }

    /// For a Pod of the same name, which may be an earlier or a later one of a StatefulSet.
    pub fn is(&self, named: &PodRef) -> bool {
        (named.uid.as_ref()).is_none_or(|uid| *uid == self.uid || named.uid == self.static_uid)
    }
}

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = v1::Pod)]
pub struct PodObject {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: PodSpec,
    #[serde(default)]
    status: PodStatus,
}
