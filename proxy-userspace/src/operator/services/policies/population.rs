//! The labels of the cluster's Pods, and nothing else of them.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, PoisonError},
};

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{
    Api, ResourceExt,
    runtime::{watcher, watcher::Event},
};
use serde::Deserialize;
use tokio::sync::watch;

use crate::{
    k8s::informer,
    operator::{Context, names::Labels},
};

/// The Pods of one namespace that have the same labels.
pub struct Cohort {
    pub labels: Arc<Labels>,
    pub pods: usize,
}

/// The labels of the Pods that a policy can select, by namespace. Replicas share one copy.
#[derive(Default)]
pub struct Population(BTreeMap<String, Residents>);

#[derive(Default)]
struct Residents {
    by_name: HashMap<String, Arc<Labels>>,
    counts: BTreeMap<Arc<Labels>, usize>,
}

impl Population {
    /// `None` takes the Pod out. Says whether that changed anything.
    pub fn set(&mut self, namespace: String, name: String, labels: Option<Labels>) -> bool {
        let residents = self.0.entry(namespace.clone()).or_default();
        let is_news = residents.by_name.get(&name).map(Arc::as_ref) != labels.as_ref();
        if let Some(old) = residents.by_name.remove(&name)
            && let Some(count @ 2..) = residents.counts.remove(&old)
        {
            residents.counts.insert(old, count - 1);
        }
        if let Some(labels) = labels {
            let entry = residents.counts.entry(Arc::new(labels));
            residents.by_name.insert(name, entry.key().clone());
            *entry.or_default() += 1;
        } else if residents.by_name.is_empty() {
            self.0.remove(&namespace);
        }
        is_news
    }

    pub fn cohorts(&self) -> Vec<(String, Vec<Cohort>)> {
        let cohort = |(labels, pods): (&Arc<Labels>, &usize)| Cohort {
            labels: labels.clone(),
            pods: *pods,
        };
        let of = |residents: &Residents| residents.counts.iter().map(cohort).collect();
        (self.0.iter().map(|(name, all)| (name.clone(), of(all)))).collect()
    }
}

/// The first change is the first list.
pub fn watch_pods(context: &Context) -> (Arc<Mutex<Population>>, watch::Receiver<()>) {
    let population = Arc::<Mutex<Population>>::default();
    let (changed, changes) = watch::channel(());
    let (shared, mut listing) = (population.clone(), Population::default());
    let observe = move |event: Event<PodLabels>| {
        let population = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
        let is_news = match event {
            Event::Apply(pod) => pod.enter(population, true),
            Event::Delete(pod) => pod.enter(population, false),
            Event::Init => {
                listing = Population::default();
                false
            }
            Event::InitApply(pod) => {
                pod.enter(&mut listing, true);
                false
            }
            Event::InitDone => {
                *population = std::mem::take(&mut listing);
                true
            }
        };
        changed.send_if_modified(|()| is_news);
    };
    let (api, metrics) = (
        Api::all(context.kube.client.clone()),
        context.kube.metrics.clone(),
    );
    let selectable = "spec.hostNetwork!=true,status.phase!=Succeeded,status.phase!=Failed";
    let config = watcher::Config::default().fields(selectable).page_size(250);
    let failed = move || metrics.count_watch_error("Pod");
    tokio::spawn(informer::run(api, config, failed, observe));
    (population, changes)
}

#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = Pod)]
struct PodLabels {
    metadata: ObjectMeta,
}

impl PodLabels {
    fn enter(self, population: &mut Population, exists: bool) -> bool {
        let (namespace, name) = (self.namespace().unwrap_or_default(), self.name_any());
        let labels = exists.then(|| self.metadata.labels.unwrap_or_default());
        population.set(namespace, name, labels)
    }
}
