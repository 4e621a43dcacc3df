//! Single requests about a group, for the commands that look at one from outside.

use std::time::Duration;

use hyper::Method;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::timeout;

use super::{
    api::{
        ClusterEgressPolicy, Condition, EgressPolicy, EgressService, GroupType, IngressService,
        ProxyGroup,
    },
    names,
    proxies::{self, Summary},
};
use crate::{
    config,
    k8s::{
        informer::Watched,
        lookup::{Error, Pods},
    },
    model::{
        settings::Config,
        status::{Problem, Status},
    },
    net::http::Request,
};

/// For a proxy's status, by way of the API server and kubelet.
const STATUS_TIME: Duration = Duration::from_secs(5);
const BODY_LIMIT: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("you may not use pods/portforward in the namespace {0}")]
    Forbidden(String),
    #[error("the API server cannot forward to it: {0}")]
    Forward(String),
    #[error("no answer within {0:?}")]
    TimedOut(Duration),
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Proxy(#[from] proxies::Error),
}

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
        let (map, text) = self.config_map().await?;
        let made_from = map.annotations().get(names::GROUP_GENERATION);
        if made_from.and_then(|text| text.parse().ok()) < self.group.metadata.generation {
            return Err(not_yet("the config is older than the group's spec".into()));
        }
        let origin = format!("ConfigMap {}", map.name_any());
        let summary = Summary::of(self.group.spec.r#type, &origin, &text);
        Ok(summary.map_err(|error| not_yet(error.to_string()))?.hash)
    }

    /// That of a group that has a data plane.
    pub async fn config(&self) -> Result<Config, Error> {
        let (map, text) = self.config_map().await?;
        config::parse(&map.name_any(), text.as_bytes()).map_err(|error| not_yet(error.to_string()))
    }

    async fn config_map(&self) -> Result<(ConfigMap, String), Error> {
        let name = names::of_group(&self.group.name_any());
        let maps = Api::<ConfigMap>::namespaced(self.client.clone(), &self.namespace);
        let mut map = maps.get_opt(&name).await?.unwrap_or_default();
        let text = (map.data.as_mut()).and_then(|data| data.remove(names::CONFIG_KEY));
        let text = text.ok_or_else(|| not_yet("the group has no config yet".into()))?;
        Ok((map, text))
    }

    /// Has the operator replace each Pod. `stamp` must differ from the last one.
    pub async fn restart(&self, stamp: &str) -> Result<(), Error> {
        let patch = json!({"metadata": {"annotations": {names::RESTARTED_AT: stamp}}});
        let groups = Api::<ProxyGroup>::all(self.client.clone());
        let (name, params) = (self.group.name_any(), PatchParams::default());
        groups.patch(&name, &params, &Patch::Merge(patch)).await?;
        Ok(())
    }

    /// Fails, with what is left to do, until every Pod is of the latest restart and ready.
    pub async fn check_restarted(&self) -> Result<(), Error> {
        let stamp = self.group.annotations().get(names::RESTARTED_AT);
        let is_done = |pod: &&Pod| {
            pod.annotations().get(names::RESTARTED_AT) == stamp && proxies::is_ready(pod)
        };
        let (pods, wanted) = (self.pods().await?, self.desired_replicas);
        let done = pods.iter().filter(is_done).count();
        let status = self.group.status.as_ref();
        let ready = status.and_then(|status| Condition::find(&status.conditions, Condition::READY));
        let progress = format!("{} of {wanted} Pods are new and ready", done.min(wanted));
        match ready.filter(|ready| !ready.holds() && wanted > 0) {
            Some(ready) => Err(not_yet(format!("{progress}; {}", ready.message))),
            None if done < pods.len().max(wanted) => Err(not_yet(progress)),
            None => Ok(()),
        }
    }

    /// With all that a proxy shows to loopback.
    pub async fn status(&self, pod: &Pod) -> Result<Status, CallError> {
        self.call(pod, Method::GET, "/status", STATUS_TIME).await
    }

    /// Calls a proxy through a port-forward, which arrives from its loopback. So whoever may forward
    /// to the Pod learns of its targets and clients, and no one else does.
    pub async fn call<T: DeserializeOwned>(
        &self,
        pod: &Pod,
        method: Method,
        path: &str,
        time_limit: Duration,
    ) -> Result<T, CallError> {
        let port = proxies::address(pod)
            .ok_or(proxies::Error::NoAddress)?
            .port();
        let url = format!("http://gateway{path}").parse();
        let request = Request::new(method, url.map_err(proxies::Error::Uid)?);
        let exchange = async {
            let pods = Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
            let forward = pods.portforward(&pod.name_any(), &[port]).await;
            let mut forward = forward.map_err(|cause| match cause {
                kube::Error::Api(status) if status.code == 403 => {
                    CallError::Forbidden(self.namespace.clone())
                }
                cause => CallError::Forward(Error::from(cause).to_string()),
            })?;
            let stream = forward.take_stream(port).ok_or(proxies::Error::NoAddress)?;
            let response = request.body_limit(BODY_LIMIT).send_over(stream).await;
            Ok::<_, CallError>(response.map_err(proxies::Error::Http)?)
        };
        let response = timeout(time_limit, exchange).await;
        let response = response.or(Err(CallError::TimedOut(time_limit)))??;
        if response.status().is_success() {
            return Ok(serde_json::from_slice(response.body()).map_err(proxies::Error::Body)?);
        }
        match serde_json::from_slice(response.body()) {
            Ok(Problem { error }) => Err(CallError::Refused(error)),
            Err(_) => Err(proxies::Error::Refused(response.status()).into()),
        }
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
