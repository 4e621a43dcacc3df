//! A view that is fed as the watches feed it, and what it keeps.

use std::{collections::BTreeMap, sync::Arc};

use kube::{Resource, runtime::watcher::Event};
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

use super::{table::Rows, *};
use crate::model::capture::Action;

fn put<K: Resource + DeserializeOwned, D: PartialEq>(
    table: &mut Table<D>,
    object: Value,
    digest: fn(K, Option<&D>) -> Option<D>,
) -> bool {
    if !table.is_listed() {
        table.replace(Rows::new());
    }
    table.observe(
        Event::Apply(from_value(object).unwrap()),
        &mut Rows::new(),
        digest,
    )
}

pub fn table<D: PartialEq>(name: &str, digest: D) -> Table<D> {
    let mut table = Table::default();
    table.replace([(Key::new("", name), Arc::new(digest))].into());
    table
}

/// An accepted policy of the group `shared`. One with no namespace selects them by `tier: gold`.
pub fn policy(namespace: Option<&str>, number: u16, pod_labels: Value) -> Value {
    let mut policy = json!({
        "metadata": {"namespace": namespace, "name": format!("p{number}"), "uid": "u", "generation": 1},
        "spec": {
            "proxyGroup": "shared",
            "podSelector": {"matchLabels": pod_labels},
            "to": [{"cidr": "203.0.113.0/24"}],
        },
        "status": {"observedGeneration": 1, "number": number},
    });
    if namespace.is_none() {
        policy["spec"]["namespaceSelector"] = json!({"matchLabels": {"tier": "gold"}});
    }
    policy
}

impl View {
    /// With the group `shared` and its key.
    pub fn with_group() -> Self {
        let mut view = Self::default();
        let status = json!({"addresses": [{"address": "192.0.2.50"}]});
        let group = json!({"metadata": {"name": "shared"}, "spec": {}, "status": status});
        put(&mut view.resources.groups, group, Group::of);
        let keys = BTreeMap::from([("shared".into(), capture::Key([7; 16]))]);
        view.resources.keys = table("keys", keys);
        view
    }

    pub fn put_policy(&mut self, policy: Value) -> bool {
        let Resources {
            policies,
            cluster_policies,
            ..
        } = &mut self.resources;
        match policy["metadata"]["namespace"].is_string() {
            true => put(policies, policy, Policy::of_namespace),
            false => put(cluster_policies, policy, Policy::of_cluster),
        }
    }

    /// `db/pg`, at 10.96.0.9:5432 and the listen port 10001.
    pub fn put_service(&mut self, allow_from: Value, wrapped: bool) {
        let service = json!({
            "metadata": {"namespace": "db", "name": "pg"},
            "spec": {"proxyGroup": "next", "target": "db.example", "ports": [], "allowFrom": allow_from},
            "status": {
                "wrapped": wrapped, "proxyGroup": "shared", "clusterIPs": ["10.96.0.9"],
                "ports": [{"protocol": "TCP", "port": 5432, "listenPort": 10001}],
            },
        });
        put(&mut self.resources.services, service, Service::of);
    }

    pub fn put_namespace(&mut self, name: &str, labels: Value) {
        let namespace = json!({"metadata": {"name": name, "labels": labels}});
        let digest = |object: PodObject, _: Option<&Labels>| object.meta().labels.clone();
        put(&mut self.namespaces, namespace, digest);
    }

    /// Its UID is its name.
    pub fn put_pod(&mut self, namespace: &str, name: &str, labels: Value) {
        let metadata = json!({"namespace": namespace, "name": name, "uid": name, "labels": labels});
        self.put_pod_object(json!({"metadata": metadata}));
    }

    pub fn put_pod_object(&mut self, pod: Value) {
        put(&mut self.pods, pod, |pod, _| Pod::of(pod));
    }

    fn actions(&self) -> Vec<Action> {
        let entries = self
            .resources
            .policies
            .values()
            .flat_map(|policy| &policy.entries);
        entries.map(|entry| entry.action.clone()).collect()
    }
}

fn wrap(number: u16) -> Action {
    let gateway = "shared".into();
    Action::Policy { gateway, number }
}

#[test]
fn a_list_counts_only_once_it_is_whole() {
    let (mut pods, mut listing) = (Table::default(), Rows::new());
    let pod = |name: &str| from_value::<PodObject>(json!({"metadata": {"name": name}})).unwrap();
    let mut names_after = |event| {
        pods.observe(event, &mut listing, |pod, _| Pod::of(pod));
        let names = pods.iter().map(|(key, _)| key.name.as_str());
        pods.is_listed().then(|| String::from_iter(names))
    };
    assert_eq!(names_after(Event::Init), None);
    assert_eq!(names_after(Event::InitApply(pod("a"))), None);
    assert_eq!(names_after(Event::InitDone).unwrap(), "a");
    // An outage cuts one list short, and the next is whole.
    for event in [
        Event::Init,
        Event::InitApply(pod("b")),
        Event::Init,
        Event::InitApply(pod("c")),
    ] {
        assert_eq!(names_after(event).unwrap(), "a");
    }
    assert_eq!(names_after(Event::InitDone).unwrap(), "c");
    assert_eq!(names_after(Event::Delete(pod("c"))).unwrap(), "");
}

#[test]
fn readiness_names_what_has_not_been_read() {
    let pending = View::with_group().check_whole().unwrap_err();
    assert!(
        pending.contains("EgressPolicies") && !pending.contains("ProxyGroups"),
        "{pending}"
    );
}

#[test]
fn a_new_count_of_pods_in_a_status_is_no_change() {
    let (mut view, mut object) = (View::default(), policy(Some("shop"), 1, json!({})));
    assert!(view.put_policy(object.clone()));
    let before = view.clone();
    object["status"]["pods"] = json!(9);
    assert!(!view.put_policy(object.clone()) && view.resources == before.resources);
    object["status"]["number"] = json!(2);
    assert!(view.put_policy(object) && view.resources != before.resources);
}

#[test]
fn an_edit_waits_for_the_operator_only_where_it_is_new() {
    let after = |edit: &dyn Fn(&mut Value)| {
        let (mut view, mut object) = (View::default(), policy(Some("shop"), 1, json!({})));
        view.put_policy(object.clone());
        object["metadata"]["generation"] = json!(2);
        object["spec"]["to"] = json!([{"host": "new.example"}, {"cidr": "203.0.113.0/24"}]);
        edit(&mut object);
        view.put_policy(object);
        view.actions()
    };
    let waits = [Action::Wait, Action::Wait];
    assert_eq!(after(&|_| {}), [Action::Wait, wrap(1)]);
    assert_eq!(
        after(&|edit| edit["spec"]["proxyGroup"] = json!("other")),
        waits
    );
    assert_eq!(
        after(&|edit| edit["metadata"]["uid"] = json!("made anew")),
        waits
    );
    let refused = after(&|edit| edit["status"] = json!({"observedGeneration": 2}));
    assert_eq!(refused, [Action::Refuse, Action::Refuse]);
}
