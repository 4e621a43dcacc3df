//! Whose new Pods must wait for the agent.
//!
//! A CNI call names a Pod's namespace but not its labels. So while the agent or the API is down,
//! the plugin goes by this list of namespaces, which the agent keeps on disk.
//!
//! A policy may arrive just as a Pod starts. The plugin writes its record and then reads the list,
//! and the agent writes the list and then reads the records, so at least one sees the other.

use std::{collections::BTreeSet, fs, io};

use serde::{Deserialize, Serialize};

use super::{
    files::{self, Dirs, FileError, Survives, cannot},
    view::{Labels, Resources, Table},
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Waiting {
    Only(BTreeSet<String>),
    /// A cluster policy may select a namespace that does not exist yet.
    AllBut(BTreeSet<String>),
}

impl Waiting {
    pub fn of(resources: &Resources, namespaces: &Table<Labels>) -> Self {
        let with_policies = resources.policies.iter().map(|(key, _)| &*key.namespace);
        let admitted = (resources.services.values()).flat_map(|service| service.namespaces());
        let named: BTreeSet<&str> = with_policies.chain(admitted).collect();
        if resources.cluster_policies.values().next().is_none() {
            return Self::Only(named.into_iter().map(String::from).collect());
        }
        let is_selected = |labels: &Labels| {
            let policies = resources.cluster_policies.values();
            let mut selectors = policies.flat_map(|policy| &policy.namespace_selector);
            selectors.any(|selector| selector.matches(labels))
        };
        let free = (namespaces.iter())
            .filter(|(key, labels)| !named.contains(&*key.name) && !is_selected(labels));
        Self::AllBut(free.map(|(key, _)| key.name.clone()).collect())
    }

    pub fn includes(&self, namespace: &str) -> bool {
        match self {
            Self::Only(waiting) => waiting.contains(namespace),
            Self::AllBut(free) => !free.contains(namespace),
        }
    }

    /// With no file nothing is known yet, and nothing waits. With one that cannot be read, all do.
    pub fn load(dirs: &Dirs) -> Self {
        match fs::read(dirs.waiting()) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Self::Only(BTreeSet::new()),
            read => (read
                .ok()
                .and_then(|json| serde_json::from_slice(&json).ok()))
            .unwrap_or(Self::AllBut(BTreeSet::new())),
        }
    }

    pub fn store(&self, dirs: &Dirs) -> Result<(), FileError> {
        let path = dirs.waiting();
        let json = serde_json::to_vec(self).map_err(io::Error::from);
        let json = json.map_err(cannot("write", &path))?;
        files::replace(&path, json.as_slice(), 0o600, Survives::PowerLoss)
    }
}
