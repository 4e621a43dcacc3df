//! What the operator knows of the agents, and the Secret that gives them each group's tunnel key.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::{ByteString, api::apps::v1::DaemonSet};
use kube::ResourceExt;
use serde_json::json;

use super::{snapshot::Snapshot, writes::Write};
use crate::{
    floating::Keys,
    operator::{
        Context,
        names::{self, AGENT_KEYS, COMPONENT, KEY},
    },
};

/// By group.
type TunnelKeys = BTreeMap<String, ByteString>;

#[derive(Default)]
pub struct Agents {
    /// The installation has some.
    pub are_on: bool,
    /// Each node that should have one has a ready one.
    pub are_ready: bool,
    /// As they stand in their Secret.
    pub keys: TunnelKeys,
}

impl Agents {
    pub fn read(context: &Context) -> Self {
        let is_ready = |set: &Arc<DaemonSet>| {
            let component = set.labels().get(COMPONENT);
            component.is_some_and(|component| component == "agent")
                && set.status.as_ref().is_some_and(|status| {
                    status.number_ready >= status.desired_number_scheduled.max(1)
                })
        };
        let secret = context.secrets.get(&context.settings.namespace, AGENT_KEYS);
        Self {
            are_on: context.settings.has_agents,
            are_ready: context.daemon_sets.all().iter().any(is_ready),
            keys: (secret.and_then(|secret| secret.data.clone())).unwrap_or_default(),
        }
    }
}

/// The first key of each group that allows policies. While a group's `key_file` is missing or
/// cannot be read, its proxies keep their keys, and so do the agents.
pub fn tunnel_keys(
    snapshot: &Snapshot,
    key_file: impl Fn(&str) -> Option<ByteString>,
) -> TunnelKeys {
    let key = |group: &String| {
        let keys = key_file(group).and_then(|file| Keys::from_bytes(&file.0).ok());
        let first = keys.map(|keys| ByteString(keys.tunnel_keys()[0].into()));
        let key = first.or_else(|| snapshot.agents.keys.get(group).cloned());
        Some((group.clone(), key?))
    };
    let groups = snapshot.groups.values();
    let groups = groups.filter(|group| snapshot.agents.are_on && group.allows_policies);
    groups.filter_map(|group| key(&group.name)).collect()
}

/// How messages name the Secret.
pub fn title() -> String {
    format!("Secret {AGENT_KEYS}")
}

/// `None` if the Secret already is so.
pub fn write(context: &Arc<Context>, snapshot: &Snapshot) -> Option<Write> {
    let home = &context.settings.namespace;
    let keys = tunnel_keys(snapshot, |group| {
        let secret = context.secrets.get(home, &names::suffixed(group, KEY))?;
        secret.data.as_ref()?.get(KEY).cloned()
    });
    (keys != snapshot.agents.keys).then(|| {
        let secret = json!({"metadata": {"name": AGENT_KEYS, "namespace": home}, "data": keys});
        let context = context.clone();
        let work = async move { context.secrets.apply(&secret).await.map(drop) };
        Write::new(title(), None, (), work)
    })
}
