//! A group's config, and what its gateways last said of it.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::ResourceExt;

use super::{floating, member};
use crate::{
    model::floating::{FloatingStatus, Role},
    operator::{
        api::GroupType,
        names::CONFIG_KEY,
        proxies::{self, Summary},
    },
};

/// A config may change with every Pod of a client's namespace, and reading one has its cost.
const SPACING: Duration = Duration::from_secs(1);
const PODS_AT_ONCE: usize = 32;

struct Report {
    hash: String,
    ready: bool,
}

#[derive(Default)]
pub struct Reports {
    /// `None` while there is no good config.
    pub config: Option<Summary>,
    config_version: Option<String>,
    /// What the owner of the floating addresses says, or else the member that knows most.
    pub floating: FloatingStatus,
    /// By the id of the container that gave it.
    said: HashMap<String, Report>,
    refreshed: Option<Instant>,
}

impl Reports {
    /// Asks only the gateways that are behind or unready, and the owner of floating addresses.
    pub async fn refresh(
        &mut self,
        kind: GroupType,
        config_map: Option<&ConfigMap>,
        pods: &[Arc<Pod>],
    ) {
        let is_recent = self.refreshed.is_some_and(|time| time.elapsed() < SPACING);
        if is_recent && self.config.is_some() {
            return;
        }
        self.refreshed = Some(Instant::now());
        let version = config_map.and_then(ResourceExt::resource_version);
        if version != self.config_version {
            let text = config_map.and_then(|map| map.data.as_ref()?.get(CONFIG_KEY));
            self.config = text.and_then(|text| Summary::of(kind, CONFIG_KEY, text).ok());
            self.config_version = version;
        }
        let (mut kept, mut questions) = (HashMap::new(), Vec::new());
        for pod in pods.iter().filter(|pod| member::is_running(pod)) {
            let id = member::container_id(pod).unwrap_or_default().to_owned();
            if proxies::is_ready(pod) && self.has_config(pod) {
                kept.extend(self.said.remove_entry(&id));
            } else if pod.metadata.deletion_timestamp.is_none() {
                questions.push(ask(id, pod.clone()));
            }
        }
        let mut answers = stream::iter(questions).buffer_unordered(PODS_AT_ONCE);
        while let Some(answer) = answers.next().await {
            kept.extend(answer);
        }
        self.said = kept;
        self.floating = self.find_owner(pods).await.unwrap_or_default();
    }

    /// Those of the config.
    pub fn floating_addresses(&self) -> &[IpAddr] {
        (self.config.as_ref()).map_or(&[], |config| &config.floating_addresses)
    }

    /// No object shows a move, so the last owner is asked each time, and all once it is no more.
    async fn find_owner(&self, pods: &[Arc<Pod>]) -> Option<FloatingStatus> {
        if self.floating_addresses().is_empty() {
            return None;
        }
        let mut running = pods.to_vec();
        running.retain(|pod| member::is_running(pod));
        if let Some(owner) = (running.iter()).find(|pod| floating::is_owner(pod, &self.floating))
            && let Some(said) = ask_member(owner.clone()).await
            && said.role == Role::Owner
        {
            return Some(said);
        }
        let questions = Vec::from_iter(running.into_iter().map(ask_member));
        let answers = stream::iter(questions).buffered(PODS_AT_ONCE);
        let answers: Vec<_> = answers.collect().await;
        answers.into_iter().flatten().max_by_key(|said| {
            let knows = (said.owner.is_some(), said.epoch, said.problem.is_some());
            (said.role == Role::Owner, knows)
        })
    }

    /// Whether its `/readyz` passed.
    pub fn works(&self, pod: &Pod) -> bool {
        self.of(pod).is_some_and(|report| report.ready)
    }

    /// A gateway shows its first config's hash before it has programmed the Services.
    pub fn has_config(&self, pod: &Pod) -> bool {
        let both = self.of(pod).zip(self.config.as_ref());
        both.is_some_and(|(report, config)| report.ready && config.is_applied(&report.hash))
    }

    fn of(&self, pod: &Pod) -> Option<&Report> {
        self.said.get(member::container_id(pod)?)
    }
}

async fn ask_member(pod: Arc<Pod>) -> Option<FloatingStatus> {
    proxies::status(&pod).await.ok()?.floating
}

async fn ask(id: String, pod: Arc<Pod>) -> Option<(String, Report)> {
    let status = proxies::status(&pod).await.ok()?;
    let (hash, ready) = (status.config.hash, status.ready);
    Some((id, Report { hash, ready }))
}
