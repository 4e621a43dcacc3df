//! Counts the Pods that each policy selects, and finds the overlaps among those with common Pods.
//!
//! That may take long, and no traffic waits for it, so it runs beside the reconciles. Each finding
//! costs a write that every agent hears of, so it hands out only a few changes at a time.

use std::{
    collections::HashMap,
    sync::{Arc, PoisonError},
    time::Duration,
};

use kube::ResourceExt;
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::{
    overlap,
    population::{Cohort, watch_pods},
    request::Resource,
};
use crate::operator::{
    Context, api::AnyPolicy, cache::Changes, names::Labels, services::request::Revision,
};

const LEAST_REST: Duration = Duration::from_secs(1);
/// How many changes a round hands out. The first finding of a generation does not count.
pub const CHANGES_AT_ONCE: usize = 10;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Finding {
    pub pods: usize,
    /// What it loses to another policy.
    pub loss: Option<String>,
}

/// What has been handed out, each with the round in which it was.
#[derive(Clone, Default)]
pub struct Findings {
    by_revision: HashMap<Revision, (Finding, u64)>,
    round: u64,
}

impl Findings {
    pub fn get(&self, revision: &Revision) -> Option<&Finding> {
        Some(&self.by_revision.get(revision)?.0)
    }

    /// Takes the changes that have waited longest, and says whether that was all of them.
    pub fn update(&mut self, found: Vec<(Revision, Finding)>) -> bool {
        self.round += 1;
        let mut before = std::mem::take(&mut self.by_revision);
        let mut changes = Vec::new();
        for (revision, finding) in found {
            let last = before.remove(&revision);
            let last = last.unwrap_or_else(|| (finding.clone(), self.round));
            if last.0 != finding {
                changes.push((last.1, revision.clone(), finding));
            }
            self.by_revision.insert(revision, last);
        }
        changes.sort_by_key(|(round, ..)| *round);
        let is_all = changes.len() <= CHANGES_AT_ONCE;
        for (_, revision, finding) in changes.into_iter().take(CHANGES_AT_ONCE) {
            self.by_revision.insert(revision, (finding, self.round));
        }
        is_all
    }
}

/// One finding for each policy. They come oldest first.
pub fn take(
    policies: &[AnyPolicy<'_>],
    cohorts: &[(String, Vec<Cohort>)],
    labels_of: impl Fn(&str) -> Labels,
) -> Vec<Finding> {
    let count: usize = cohorts.iter().map(|(_, cohorts)| cohorts.len()).sum();
    // For each policy, its Pods and a bit for each cohort.
    let mut selected = vec![(0, vec![0u64; count.div_ceil(64)]); policies.len()];
    let mut first = 0;
    for (namespace, cohorts) in cohorts {
        let labels = labels_of(namespace);
        let covering = policies.iter().zip(&mut selected);
        for (policy, (pods, bits)) in covering.filter(|(one, _)| one.covers(namespace, &labels)) {
            for (n, cohort) in (first..).zip(cohorts) {
                if policy.spec.pod_selector.matches(&cohort.labels) {
                    *pods += cohort.pods;
                    bits[n / 64] |= 1 << (n % 64);
                }
            }
        }
        first += cohorts.len();
    }
    let share_pods = |one: usize, other: usize| {
        let mut words = selected[one].1.iter().zip(&selected[other].1);
        words.any(|(ours, theirs)| ours & theirs != 0)
    };
    let losses = overlap::losses(policies, share_pods).into_iter();
    let finding = |(loss, &(pods, _))| Finding { pods, loss };
    losses.zip(&selected).map(finding).collect()
}

/// Never ends. It watches no Pod before there is a policy.
pub async fn run(context: Arc<Context>, findings: watch::Sender<Arc<Findings>>) {
    let of_policies = || {
        [
            context.policies.subscribe(),
            context.cluster_policies.subscribe(),
        ]
    };
    let mut changes = Changes::of(of_policies());
    while Resource::all(&context).is_empty() {
        changes.next().await;
    }
    let namespaces = &context.namespaces;
    let (population, mut pod_changes) = watch_pods(&context);
    let _ = pod_changes.changed().await;
    let others = [pod_changes, namespaces.subscribe()];
    let mut changes = Changes::of(of_policies().into_iter().chain(others));
    loop {
        let (began, resources, namespaces) =
            (Instant::now(), Resource::all(&context), namespaces.clone());
        let cohorts = (population.lock().unwrap_or_else(PoisonError::into_inner)).cohorts();
        let found = spawn_blocking(move || {
            let labels_of = |name: &str| Some(namespaces.get("", name)?.labels().clone());
            let policies = Vec::from_iter(resources.iter().map(Resource::view));
            let found = take(&policies, &cohorts, |name| {
                labels_of(name).unwrap_or_default()
            });
            Vec::from_iter(resources.iter().map(Resource::revision).zip(found))
        });
        let Ok(found) = found.await else {
            return;
        };
        let mut next = Findings::clone(&findings.borrow());
        let is_settled = next.update(found);
        findings.send_replace(next.into());
        sleep((began.elapsed() * 4).max(LEAST_REST)).await;
        if is_settled {
            changes.next().await;
        }
    }
}
