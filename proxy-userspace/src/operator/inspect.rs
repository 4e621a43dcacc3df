//! Single reads of a group, for the commands that look at one from outside.

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{Api, Client, ResourceExt, api::ListParams};

use super::{
    api::{
        ClusterEgressPolicy, EgressPolicy, EgressService, GroupType, IngressService, ProxyGroup,
    },
    names,
    proxies::Summary,
};
use crate::k8s::{
    informer::Watched,
    lookup::{Error, Pods},
};

/// A group that the operator has seen. Callers set their own time limits.
pub struct Found {
    pub group: ProxyGroup,
    /// Where its Pods run.
    pub namespace: String,
    pub desired_replicas: usize,
    client: Client,
}

impl Found {
    pub async fn read(through: &Pods, name: &str) -> Result<Self, Error> {
        let client = through.client().await?;
        let group = Api::<ProxyGroup>::all(client.clone()).get_opt(name).await?;
        let group = group.ok_or_else(|| not_yet(format!("there is no ProxyGroup {name}")))?;
        let status = group.status.clone().unwrap_or_default();
        Ok(Self {
            namespace: (status.namespace).ok_or_else(|| unseen(&format!("ProxyGroup {name}")))?,
            desired_replicas: status.desired_replicas.try_into().unwrap_or_default(),
            group,
            client,
        })
    }

    /// Fails while the group or one of its Services or policies has an edit that the config cannot yet hold.
    pub async fn check_seen(&self) -> Result<(), Error> {
        let name = self.group.name_any();
        let status = self.group.status.as_ref();
        if status.and_then(|status| status.observed_generation) != self.group.metadata.generation {
            return Err(unseen(&format!("ProxyGroup {name}")));
        }
        if self.group.spec.allow_policies {
            self.check_all(|policy: &EgressPolicy| {
                let status = policy.status.as_ref();
                (
                    &policy.spec.proxy_group,
                    status.and_then(|status| status.observed_generation),
                )
            })
            .await?;
            self.check_all(|policy: &ClusterEgressPolicy| {
                let status = policy.status.as_ref();
                (
                    &policy.spec.common.proxy_group,
                    status.and_then(|status| status.observed_generation),
                )
            })
            .await?;
        }
        match self.group.spec.r#type {
            GroupType::Egress => {
                self.check_all(|service: &EgressService| {
                    let status = service.status.as_ref();
                    (
                        &service.spec.proxy_group,
                        status.and_then(|status| status.common.observed_generation),
                    )
                })
                .await
            }
            GroupType::Ingress => {
                self.check_all(|service: &IngressService| {
                    let status = service.status.as_ref();
                    (
                        &service.spec.proxy_group,
                        status.and_then(|status| status.common.observed_generation),
                    )
                })
                .await
            }
            GroupType::KubeApiserver => Ok(()),
        }
    }

    async fn check_all<K: Watched>(
        &self,
        group_and_observed: fn(&K) -> (&String, Option<i64>),
    ) -> Result<(), Error> {
        let is_unseen = |resource: &K| {
            let (group, observed) = group_and_observed(resource);
            *group == self.group.name_any() && observed != resource.meta().generation
        };
        let resources = Api::all(self.client.clone());
        let resources = resources.list(&ListParams::default()).await?;
        let Some(resource) = resources.into_iter().find(is_unseen) else {
            return Ok(());
        };
        let name = Vec::from_iter(
            resource
                .namespace()
                .into_iter()
                .chain([resource.name_any()]),
        );
        Err(unseen(&format!("{} {}", K::kind(&()), name.join("/"))))
    }

    /// The hash that a gateway reports once it has applied the group's ConfigMap.
    pub async fn config_hash(&self) -> Result<String, Error> {
        let name = names::of_group(&self.group.name_any());
        let maps = Api::<ConfigMap>::namespaced(self.client.clone(), &self.namespace);
        let map = maps.get_opt(&name).await?.unwrap_or_default();
        let text = map
            .data
            .as_ref()
            .and_then(|data| data.get(names::CONFIG_KEY));
        let text = text.ok_or_else(|| not_yet("the group has no config yet".into()))?;
        let made_from = map.annotations().get(names::GROUP_GENERATION);
        if made_from.and_then(|text| text.parse().ok()) < self.group.metadata.generation {
            return Err(not_yet("the config is older than the group's spec".into()));
        }
        let summary = Summary::of(self.group.spec.r#type, &format!("ConfigMap {name}"), text);
        Ok(summary.map_err(|error| not_yet(error.to_string()))?.hash)
    }

    /// In the order of their names, also those that terminate.
    pub async fn pods(&self) -> Result<Vec<Pod>, Error> {
        let params = ListParams::default().labels(&names::selector_text(&self.group.name_any()));
        let pods = Api::namespaced(self.client.clone(), &self.namespace);
        Ok(pods.list(&params).await?.items)
    }
}

fn not_yet(cause: String) -> Error {
    Error::Passing(cause)
}

fn unseen(what: &str) -> Error {
    not_yet(format!("the operator has not seen {what} as it now is"))
}
