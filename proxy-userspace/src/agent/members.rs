//! Joins the node's sandboxes with the Pods that the API shows.
//!
//! Either may be there without the other. A watch may lag, and a Pod that is deleted by force runs
//! on for some seconds. So a sandbox keeps what was last known of its Pod.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use super::{
    sandbox::{Origin, Sandbox, Sandboxes},
    view::{Key, Labels, Pod, View},
};

/// All that selectors look at. `None` is not known.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub namespace: String,
    pub namespace_labels: Option<Arc<Labels>>,
    pub labels: Option<Arc<Labels>>,
}

/// A Pod with its sandbox.
#[derive(Clone, Debug)]
pub struct Member {
    pub uid: String,
    pub sandbox: Arc<Sandbox>,
    pub identity: Identity,
}

/// What the API has said of a sandbox's Pod.
#[derive(Clone, Default)]
pub struct Known {
    pub pod: Option<Arc<Pod>>,
    pub namespace_labels: Option<Arc<Labels>>,
}

impl Known {
    pub fn identity(&self, namespace: &str) -> Identity {
        Identity {
            namespace: namespace.into(),
            namespace_labels: self.namespace_labels.clone(),
            labels: self.pod.as_ref().map(|pod| pod.labels.clone()),
        }
    }
}

/// By container id.
#[derive(Default)]
pub struct Members(HashMap<String, Known>);

impl Members {
    /// Takes what was fetched for a sandbox ahead of the watches.
    pub fn learn(&mut self, container_id: &str, known: Known) {
        self.0.insert(container_id.into(), known);
    }

    /// One for each Pod, with its newest sandbox.
    pub fn join(&mut self, view: &View, sandboxes: &Sandboxes) -> Vec<Member> {
        self.0.retain(|id, _| sandboxes.contains_key(id));
        let mut oldest_first = Vec::from_iter(sandboxes);
        oldest_first.sort_by_key(|(_, sandbox)| sandbox.recorded);
        let mut members = BTreeMap::new();
        for (id, sandbox) in oldest_first {
            let (named, known) = (&sandbox.pod, self.0.entry(id.clone()).or_default());
            let pod = view.pods.get(&named.namespace, &named.name);
            // Where the runtime tells no UID, a later Pod of that name must not take the sandbox.
            let is_bound_elsewhere = |pod: &Pod| {
                named.uid.is_none() && (known.pod.as_ref()).is_some_and(|last| last.uid != pod.uid)
            };
            if let Some(pod) = pod.filter(|pod| pod.is(named) && !is_bound_elsewhere(pod)) {
                known.pod = Some(pod.clone());
            }
            if let Some(labels) = view.namespaces.get("", &named.namespace) {
                known.namespace_labels = Some(labels.clone());
            }
            let uid = known.pod.as_ref().map(|pod| &pod.uid);
            let member = Member {
                uid: uid.or(named.uid.as_ref()).unwrap_or(id).clone(),
                sandbox: sandbox.clone(),
                identity: known.identity(&named.namespace),
            };
            members.insert(member.uid.clone(), member);
        }
        members.into_values().collect()
    }
}

/// The Pods that have an address but no sandbox.
pub fn unplaced<'a>(view: &'a View, members: &[Member]) -> Vec<(&'a Key, &'a Arc<Pod>)> {
    let placed: HashSet<&String> = members.iter().map(|member| &member.uid).collect();
    let pods = view.pods.iter();
    pods.filter(|(_, pod)| !pod.addresses.is_empty() && !placed.contains(&pod.uid))
        .collect()
}

/// Whether a search went by an address that the Pod's status had left from an earlier sandbox.
pub fn is_mistaken(view: &View, sandbox: &Sandbox) -> bool {
    let (Origin::Address(address), named) = (&sandbox.origin, &sandbox.pod) else {
        return false;
    };
    let pod = view.pods.get(&named.namespace, &named.name);
    pod.is_some_and(|pod| {
        pod.is(named) && !pod.addresses.is_empty() && !pod.addresses.contains(address)
    })
}
