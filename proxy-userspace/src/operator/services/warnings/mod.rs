//! Tells a team why connections fail although its resource is `Ready`.
//!
//! No target is dialled for this: a probe would show in a partner's logs, and would not take a
//! client's way. The proxies count what becomes of the clients' own attempts, `episodes` turns
//! those counts into steady verdicts, and `words` into conditions. Each condition exists only while
//! it is false, so a resource that works costs no write. The proxies' Events tell of cut `drains`.

pub mod drains;
mod episodes;
mod words;

use std::{
    collections::{BTreeMap, HashMap},
    time::Instant,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use self::{
    drains::Cuts,
    episodes::{Refusals, TargetHealth},
    words::{CLIENTS_ALLOWED, Kind, TARGET_ALLOWED, TARGET_REACHABLE},
};
use super::{
    desired::DesiredConfig,
    reports::ServiceReport,
    request::Revision,
    snapshot::{Resource, Snapshot},
};
use crate::{
    model::{
        ServiceName,
        status::ServiceState,
        symptoms::{Attempts, Denial},
    },
    operator::api::Condition,
};

/// Of the resources that have any.
pub type Warnings = HashMap<ServiceName, Vec<Condition>>;

/// What is known beside the snapshot.
pub struct Facts<'a> {
    pub configs: &'a BTreeMap<String, DesiredConfig>,
    pub cuts: &'a Cuts,
    pub has_namespace: &'a dyn Fn(&str) -> bool,
}

/// A Service or a policy.
struct Subject<'a> {
    key: &'a ServiceName,
    metadata: &'a ObjectMeta,
    group: &'a str,
    kind: Kind<'a>,
    /// As its status has them.
    conditions: &'a [Condition],
}

/// An edit may be the cure, so each generation starts afresh.
#[derive(Default)]
pub struct Histories(HashMap<Revision, History>);

#[derive(Default)]
struct History {
    /// The totals of each proxy, by its uid, that have been taken into account.
    counted: HashMap<String, Attempts>,
    target: TargetHealth,
    refusals: Refusals,
}

impl Histories {
    pub fn update(&mut self, snapshot: &Snapshot, facts: &Facts<'_>) -> Warnings {
        let (mut before, mut warnings) = (std::mem::take(&mut self.0), Warnings::new());
        for subject in subjects(snapshot) {
            let metadata = subject.metadata;
            let revision = (
                metadata.uid.clone().unwrap_or_default(),
                metadata.generation.unwrap_or_default(),
            );
            let known = before.remove(&revision);
            let mut history = known.unwrap_or_else(|| History::resume(&subject, snapshot.now));
            history.observe(&subject, snapshot, facts.configs);
            let conditions = [
                (history.target.failure()).map(|failure| words::target(&subject, failure)),
                (history.refusals.verdict()).map(|verdict| words::refusals(&subject, verdict)),
                words::missing_namespaces(&subject, facts.has_namespace),
                (facts.cuts.of(subject.key, metadata)).map(|cut| words::cut(&subject, cut)),
            ];
            let conditions = Vec::from_iter(conditions.into_iter().flatten());
            if !conditions.is_empty() {
                warnings.insert(subject.key.clone(), conditions);
            }
            self.0.insert(revision, history);
        }
        warnings
    }
}

fn subjects(snapshot: &Snapshot) -> impl Iterator<Item = Subject<'_>> {
    let services = snapshot.declared.iter().map(|declared| Subject {
        key: &declared.request.key,
        metadata: declared.resource.metadata(),
        group: &declared.request.group,
        kind: match &declared.resource {
            Resource::Egress(egress) => Kind::Egress(&egress.spec, &declared.request.ports),
            Resource::Ingress(ingress) => Kind::Ingress(&ingress.spec, &declared.request.ports),
        },
        conditions: (declared.resource.status()).map_or(&[], |status| &status.conditions),
    });
    let policies = snapshot.policies.iter().map(|declared| {
        let policy = declared.resource.view();
        Subject {
            key: &declared.request.key,
            metadata: policy.metadata,
            group: &policy.spec.proxy_group,
            kind: Kind::Policy,
            conditions: policy.status.map_or(&[], |status| &status.conditions),
        }
    });
    services.chain(policies)
}

impl History {
    /// Takes up what the last leader has found of this generation.
    fn resume(subject: &Subject<'_>, now: Instant) -> Self {
        let mut history = Self::default();
        let is_current =
            |one: &&Condition| Some(one.observed_generation) == subject.metadata.generation;
        for condition in subject.conditions.iter().filter(is_current) {
            match &*condition.r#type {
                TARGET_REACHABLE => history.target.fail(words::failure(condition), now),
                CLIENTS_ALLOWED | TARGET_ALLOWED => history.refusals.resume(condition, now),
                _ => {}
            }
        }
        history
    }

    fn observe(
        &mut self,
        subject: &Subject<'_>,
        snapshot: &Snapshot,
        configs: &BTreeMap<String, DesiredConfig>,
    ) {
        let (key, now, desired) = (subject.key, snapshot.now, configs.get(subject.group));
        // Any other proxy tells of an earlier generation, or of a fault that `Ready` has.
        let reports = snapshot.proxies.iter().filter_map(|(proxy, poll)| {
            let report = poll.report().filter(|_| proxy.group == subject.group)?;
            let service = report.services.get(key)?;
            (service.state == ServiceState::Up && desired?.is_current(key, &report.hash))
                .then_some((&proxy.uid, service))
        });
        let (mut before, mut growths) = (std::mem::take(&mut self.counted), Vec::new());
        for (uid, report) in reports {
            let known = before.remove_entry(uid);
            let (uid, mut counted) = known.unwrap_or_else(|| (uid.clone(), report.attempts));
            let growth = counted.advance(&report.attempts);
            self.counted.insert(uid, counted);
            self.note_refusals(subject, snapshot, report, &growth);
            growths.push(growth);
        }
        self.target.observe(&growths, now);
        self.refusals.settle(now);
    }

    fn note_refusals(
        &mut self,
        subject: &Subject<'_>,
        snapshot: &Snapshot,
        report: &ServiceReport,
        growth: &Attempts,
    ) {
        let has_refused = growth.not_allowed + growth.forbidden > 0;
        // A Pod that is kept waiting may give up before it is counted. An address that is no Pod's
        // may have been that of one that was admitted, and has ended since.
        let is_proven = |denial: &&Denial| {
            has_refused || (denial.pod.is_none() && snapshot.pods.all.contains(denial.client))
        };
        let mut denials = report.denials.iter().filter(is_proven).peekable();
        if has_refused || denials.peek().is_some() {
            let names = denials.map(|denial| words::denial(subject, denial, snapshot));
            self.refusals.note(names, snapshot.now);
        }
    }
}
