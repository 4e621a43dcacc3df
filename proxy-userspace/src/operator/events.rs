//! Tells of each change of a resource's conditions by an Event, within a budget.
//!
//! An Event that is over the budget, or that the API server refuses, is lost. Its condition stays.

use std::{
    collections::VecDeque,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use kube::Resource;
use tracing::warn;

use super::{
    api::{Condition, Truth},
    cache::ApiClient,
};

/// The most Events in one period, with one reason on one resource, in a namespace, and in all.
const PERIOD: Duration = Duration::from_secs(600);
const MOST_ALIKE: usize = 3;
const MOST_IN_NAMESPACE: usize = 50;
const MOST: usize = 500;

#[derive(Debug, PartialEq, Eq)]
pub struct Notice {
    /// Of the condition.
    reason: String,
    /// `None` if the condition has cleared.
    warning: Option<String>,
}

#[derive(Default)]
pub struct Recorder(Mutex<Budget>);

/// The Events of the last period, the oldest first.
#[derive(Default)]
struct Budget(VecDeque<Sent>);

struct Sent {
    at: Instant,
    namespace: String,
    /// The resource's uid, the condition's reason, and whether it warned.
    kind: (String, String, bool),
}

/// What is news in the conditions `after`.
pub fn notices(before: &[Condition], after: &[Condition]) -> Vec<Notice> {
    let warns = |one: &&Condition| one.status == Truth::False && one.reason != "Pending";
    let (before, after) = (before.iter().filter(warns), after.iter().filter(warns));
    let raised = after.clone().filter(|new| {
        !(before.clone()).any(|old| (&old.reason, &old.message) == (&new.reason, &new.message))
    });
    let cleared = (before.clone()).filter(|old| after.clone().all(|new| new.r#type != old.r#type));
    let notice = |condition: &Condition, warning| Notice {
        reason: condition.reason.clone(),
        warning,
    };
    let raised = raised.map(|new| notice(new, Some(new.message.clone())));
    raised.chain(cleared.map(|old| notice(old, None))).collect()
}

impl Recorder {
    pub async fn record(
        &self,
        kube: &ApiClient,
        resource: &impl Resource<DynamicType = ()>,
        notices: Vec<Notice>,
    ) {
        let about = resource.object_ref(&());
        for notice in notices {
            let sent = Sent {
                at: Instant::now(),
                // Where Kubernetes keeps the Events of cluster-wide objects.
                namespace: about.namespace.as_deref().unwrap_or("default").to_owned(),
                kind: (
                    about.uid.clone().unwrap_or_default(),
                    notice.reason.clone(),
                    notice.warning.is_some(),
                ),
            };
            let event = event(&about, &sent.namespace, notice);
            let is_allowed = (self.0.lock().unwrap_or_else(PoisonError::into_inner)).spend(sent);
            if is_allowed && let Err(cause) = kube.create(&event).await {
                let (namespace, name) = (&about.namespace, &about.name);
                warn!(namespace, name, "cannot create an Event: {cause}");
            }
        }
    }
}

impl Budget {
    fn spend(&mut self, new: Sent) -> bool {
        self.0.retain(|old| new.at - old.at < PERIOD);
        let neighbours = self.0.iter().filter(|old| old.namespace == new.namespace);
        let alike = neighbours.clone().filter(|old| old.kind == new.kind);
        let is_allowed = self.0.len() < MOST
            && neighbours.count() < MOST_IN_NAMESPACE
            && alike.count() < MOST_ALIKE;
        self.0.extend(is_allowed.then_some(new));
        is_allowed
    }
}

fn event(about: &ObjectReference, namespace: &str, notice: Notice) -> Event {
    let Notice { reason, warning } = notice;
    let (kind, message, reason) = match warning {
        Some(message) => ("Warning", message, reason),
        None => (
            "Normal",
            format!("{reason} no longer applies"),
            "Cleared".into(),
        ),
    };
    let name = format!("{:.56}", about.name.as_deref().unwrap_or_default());
    let now = Some(Time(Timestamp::now()));
    Event {
        metadata: ObjectMeta {
            generate_name: Some(format!("{}-", name.trim_end_matches(['-', '.']))),
            namespace: Some(namespace.to_owned()),
            ..ObjectMeta::default()
        },
        involved_object: about.clone(),
        type_: Some(kind.into()),
        reason: Some(reason),
        message: Some(message),
        source: Some(EventSource {
            component: Some("outfall-operator".into()),
            host: None,
        }),
        first_timestamp: now.clone(),
        last_timestamp: now,
        count: Some(1),
        ..Event::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_warning_that_comes_changes_or_goes_is_news() {
        let ready = |holds, reason, message| [Condition::new("Ready", holds, reason, message)];
        let told = |before: &[Condition], after: &[Condition]| {
            let notices = notices(before, after).into_iter();
            Vec::from_iter(notices.map(|notice| (notice.reason, notice.warning)))
        };
        let (pending, serving) = (ready(false, "Pending", ""), ready(true, "Serving", ""));
        let (bad, worse) = (ready(false, "Invalid", "a"), ready(false, "Invalid", "b"));
        assert_eq!(told(&[], &pending), []);
        assert_eq!(told(&pending, &serving), []);
        assert_eq!(told(&bad, &bad), []);
        assert_eq!(told(&pending, &bad), [("Invalid".into(), Some("a".into()))]);
        assert_eq!(told(&bad, &worse), [("Invalid".into(), Some("b".into()))]);
        assert_eq!(told(&bad, &serving), [("Invalid".into(), None)]);
    }

    #[test]
    fn a_storm_is_cut_short_and_leaves_room_for_other_resources_and_namespaces() {
        let (mut budget, start) = (Budget::default(), Instant::now());
        let mut sent = |at, namespace: usize, uids: &mut dyn Iterator<Item = usize>| {
            let event = |uid: usize| Sent {
                at,
                namespace: namespace.to_string(),
                kind: (uid.to_string(), "NoAnswer".into(), true),
            };
            uids.filter(|uid| budget.spend(event(*uid))).count()
        };
        assert_eq!(sent(start, 0, &mut [0; 100].into_iter()), MOST_ALIKE);
        assert_eq!(
            sent(start, 0, &mut (1..999)),
            MOST_IN_NAMESPACE - MOST_ALIKE
        );
        let others = (1..99).map(|namespace| sent(start, namespace, &mut (0..99)));
        assert_eq!(others.sum::<usize>(), MOST - MOST_IN_NAMESPACE);
        assert_eq!(sent(start + PERIOD, 0, &mut (0..1)), 1);
    }
}
