//! Names and labels of what the operator makes. A change here would orphan running Pods.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Resource, ResourceExt};
use sha2::{Digest, Sha256};

use super::api::ProxyGroup;

pub type Labels = BTreeMap<String, String>;

/// The field manager, and the value of [`MANAGED_BY`].
pub const MANAGER: &str = "outfall-operator";
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const COMPONENT: &str = "app.kubernetes.io/component";
/// The labels of an EndpointSlice that name who writes it, and its Service.
pub const SLICE_MANAGER: &str = "endpointslice.kubernetes.io/managed-by";
pub const SLICE_SERVICE: &str = "kubernetes.io/service-name";
/// The label that holds a group's name.
pub const GROUP: &str = "outfall.dev/group";
/// The annotation of a ConfigMap with the generation of the group that it was made from.
pub const GROUP_GENERATION: &str = "outfall.dev/group-generation";
/// The annotation of a ProxyGroup that its Pods get too, so that each new value replaces them.
pub const RESTARTED_AT: &str = "outfall.dev/restarted-at";
/// The key of the config in a group's ConfigMap.
pub const CONFIG_KEY: &str = "config.yaml";
/// The suffix of the Secret with a group's key, its one entry, and the name of the file.
pub const KEY: &str = "key";
/// The Secret from which the agents read each group's tunnel key.
pub const AGENT_KEYS: &str = "outfall-agent-keys";
/// Where a proxy has the key that the members of its group share.
pub const KEY_FILE: &str = "/etc/outfall/key";
/// The proxy's container, and the name of its HTTP port.
pub const CONTAINER: &str = "proxy";
pub const HTTP_PORT: &str = "http";
/// The name of the port where a gateway serves only its checks.
pub const CHECKS_PORT: &str = "outfall-checks";

/// A StatefulSet's name must leave room for a revision's suffix within a label.
const LONGEST: usize = 52;

/// The name of a group's workload, ConfigMap and disruption budget. It is a valid name for a
/// Service too, also with a suffix of up to 11 characters.
pub fn of_group(group: &str) -> String {
    let plain = format!("group-{group}");
    if plain.len() < LONGEST {
        return plain;
    }
    // Only these are of full length, so none equals a plain one.
    format!("{plain:.41}-{:.10}", digest(group))
}

/// The name of a group's object of which there is more than one of a kind. No suffix ends in
/// another, so no two groups share such a name.
pub fn suffixed(group: &str, suffix: &str) -> String {
    format!("{}-{suffix}", of_group(group))
}

/// The labels that select a group's Pods.
pub fn selector(group: &str) -> Labels {
    [(COMPONENT, "proxy"), (GROUP, group)]
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .into()
}

/// The same, as in `a=b,c=d`.
pub fn selector_text(group: &str) -> String {
    let pairs = selector(group).into_iter();
    let pairs: Vec<_> = pairs.map(|(key, value)| format!("{key}={value}")).collect();
    pairs.join(",")
}

/// The labels of a group's objects and Pods.
pub fn labels(group: &str) -> Labels {
    let mut labels = selector(group);
    labels.insert("app.kubernetes.io/name".into(), "outfall".into());
    labels.insert(MANAGED_BY.into(), MANAGER.into());
    labels
}

/// The metadata of an object that is named after a group, and goes with it.
pub fn metadata(group: &ProxyGroup, namespace: &str) -> ObjectMeta {
    let name = group.name_any();
    ObjectMeta {
        name: Some(of_group(&name)),
        namespace: Some(namespace.to_owned()),
        labels: Some(labels(&name)),
        owner_references: group.controller_owner_ref(&()).map(|owner| vec![owner]),
        ..Default::default()
    }
}

/// The same, for an object with a [`suffixed`] name. The suffix is its component too.
pub fn suffixed_metadata(group: &ProxyGroup, namespace: &str, suffix: &str) -> ObjectMeta {
    let mut metadata = metadata(group, namespace);
    metadata.name = Some(suffixed(&group.name_any(), suffix));
    let labels = metadata.labels.get_or_insert_default();
    labels.insert(COMPONENT.into(), suffix.into());
    metadata
}

/// That of a group's ConfigMap.
pub fn config_metadata(group: &ProxyGroup, namespace: &str) -> ObjectMeta {
    let generation = group.metadata.generation.unwrap_or_default().to_string();
    ObjectMeta {
        annotations: Some([(GROUP_GENERATION.into(), generation)].into()),
        ..metadata(group, namespace)
    }
}

/// SHA-256, in hexadecimal.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    let sum = Sha256::digest(bytes);
    sum.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn groups_of_every_length_get_short_names_of_their_own() {
        let names: BTreeSet<_> = (1..=63)
            .map(|length| of_group(&"a".repeat(length)))
            .collect();
        assert_eq!(names.len(), 63);
        assert!(names.iter().all(|name| name.len() <= LONGEST));
        assert_eq!(of_group("shared"), "group-shared");
    }
}
