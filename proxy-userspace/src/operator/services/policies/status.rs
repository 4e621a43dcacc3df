//! The status of a policy. The agents act on its `number`, so that waits for no proxy.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use k8s_openapi::jiff::Timestamp;

use super::{
    Verdict,
    census::Findings,
    request::{Declared, Resource},
};
use crate::{
    model::capture::Action,
    operator::{
        Context,
        api::{Condition, NotReady, PolicyStatus},
        events,
        services::{
            desired::DesiredConfig,
            floating::Ownership,
            readiness::Readiness,
            reports::{Poll, Proxy},
            snapshot::Snapshot,
            source,
            writes::Write,
        },
    },
};

const OVERLAPPED: &str = "Overlapped";

pub struct Reporter<'a> {
    pub snapshot: &'a Snapshot,
    pub configs: &'a BTreeMap<String, DesiredConfig>,
    /// Why a group's config could not be written.
    pub unwritten: &'a HashMap<String, String>,
    /// Why the agents' keys could not.
    pub keys_failure: Option<&'a str>,
    pub findings: &'a Findings,
}

/// What a reconcile reads once for each group.
struct GroupView<'a> {
    ready: Vec<&'a (Proxy, Poll)>,
    ownership: Ownership,
}

impl<'a> Reporter<'a> {
    /// Takes one verdict for each policy, and gives the statuses that differ.
    pub fn changes(
        &self,
        verdicts: &[Verdict],
        now: Timestamp,
    ) -> Vec<(&'a Declared, PolicyStatus)> {
        let groups = self.snapshot.groups.values();
        let groups = groups.filter(|group| group.has_tunnel()).map(|group| {
            let view = GroupView {
                ready: self.snapshot.ready(&group.name),
                ownership: Ownership::of(group, self.snapshot),
            };
            (group.name.as_str(), view)
        });
        let groups = HashMap::from_iter(groups);
        let change = |(declared, verdict): (&'a Declared, &Verdict)| {
            let status = self.status(declared, verdict, &groups, now);
            (declared.resource.view().status != Some(&status)).then_some((declared, status))
        };
        let policies = self.snapshot.policies.iter();
        policies.zip(verdicts).filter_map(change).collect()
    }

    fn status(
        &self,
        declared: &Declared,
        verdict: &Verdict,
        groups: &HashMap<&str, GroupView<'_>>,
        now: Timestamp,
    ) -> PolicyStatus {
        let policy = declared.resource.view();
        let (group, generation) = (&policy.spec.proxy_group, policy.metadata.generation);
        let before = policy.status.map_or(&[][..], |status| &status.conditions);
        let (number, ready) = match verdict {
            Err(why) => (None, Condition::not_ready(why)),
            Ok(entry) => {
                let number = entry.number.get();
                let is_told = matches!(policy.action(), Action::Policy { number: told, .. } if told == number);
                let last = Condition::find(before, Condition::READY).filter(|_| is_told);
                match self.unwritten.get(group) {
                    Some(why) if !is_told => (
                        None,
                        Condition::not_ready(&NotReady::new("WriteFailed", why)),
                    ),
                    _ => (Some(number), self.ready(declared, &groups[&**group], last)),
                }
            }
        };
        let (pods, overlapped) = match self.findings.get(&declared.request.revision) {
            Some(finding) => (
                finding.pods.try_into().unwrap_or(i32::MAX),
                (finding.loss.as_ref())
                    .map(|how| Condition::new(OVERLAPPED, true, "Outranked", how)),
            ),
            None => (
                policy.status.map_or(0, |status| status.pods),
                Condition::find(before, OVERLAPPED).cloned(),
            ),
        };
        let warnings = self.snapshot.warnings.get(&declared.request.key);
        let warnings = warnings.into_iter().flatten().cloned();
        let conditions = [ready].into_iter().chain(warnings).chain(overlapped);
        let carried = verdict.as_ref().ok().zip(self.snapshot.groups.get(group));
        PolicyStatus {
            observed_generation: generation,
            conditions: Condition::stamped(conditions, before, generation, now),
            pods,
            source: carried.and_then(|(entry, group)| {
                source::list(entry.sources(group.configured_addresses()))
            }),
            number,
        }
    }

    /// `last` is the condition as it stands, if that is about this generation and number.
    fn ready(
        &self,
        declared: &Declared,
        view: &GroupView<'_>,
        last: Option<&Condition>,
    ) -> Condition {
        let group = &declared.resource.view().spec.proxy_group;
        let (key, desired) = (&declared.request.key, &self.configs[group]);
        let readiness = Readiness::count(key, &[], desired, &view.ready);
        if let Some(last) = last.filter(|_| readiness.awaited > 0) {
            return last.clone();
        }
        let pending = |what: &str| NotReady::new("Pending", format!("waiting for {what}"));
        let lacks_key = !self.snapshot.agents.keys.contains_key(group);
        let no_key = lacks_key.then(|| match self.keys_failure {
            Some(why) => NotReady::new(
                "WriteFailed",
                format!("cannot write the agents' keys: {why}"),
            ),
            None => pending(&format!("the key of ProxyGroup {group}")),
        });
        // A proxy that joins later makes no thousand writes.
        let is_served = readiness.is_current() || last.is_some_and(Condition::holds);
        let lag = (!is_served).then(|| {
            pending(&format!(
                "each ready proxy of ProxyGroup {group} to program it"
            ))
        });
        let is_heard = readiness.awaited == 0 && !view.ready.is_empty();
        let no_owner = view.ownership.fault(group).filter(|_| is_heard);
        match no_owner.or(readiness.fault(group)).or(no_key).or(lag) {
            Some(why) => Condition::not_ready(&why),
            None => Condition::serving(group),
        }
    }
}

/// Whether the agents will act on this change.
pub fn is_urgent((declared, new): &(&Declared, PolicyStatus)) -> bool {
    let told = |status: &PolicyStatus| (status.observed_generation, status.number);
    declared.resource.view().status.map(told) != Some(told(new))
}

pub fn write(context: &Arc<Context>, (declared, status): (&Declared, PolicyStatus)) -> Write {
    let (context, resource) = (context.clone(), declared.resource.clone());
    let before = resource
        .view()
        .status
        .map_or(&[][..], |status| &status.conditions);
    let notices = events::notices(before, &status.conditions);
    let work = async move {
        match resource {
            Resource::Namespaced(policy) => {
                (context.report(&context.policies, &policy, &status, notices)).await
            }
            Resource::Cluster(policy) => {
                (context.report(&context.cluster_policies, &policy, &status, notices)).await
            }
        }
    };
    let title = format!("the status of {}", declared.request.key);
    Write::new(title, None, (), work)
}
