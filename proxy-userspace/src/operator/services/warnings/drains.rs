//! The connections that drains have cut.
//!
//! Such a proxy is gone before it could be asked, and the operator may be leaving the same node.
//! So this reads the Event that the proxy has left.

use std::collections::HashMap;

use k8s_openapi::{
    api::core::v1::Event,
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;

use crate::model::{ServiceName, drain::OPEN_FLOWS_ANNOTATION};

const SHOWN_FOR: SignedDuration = SignedDuration::from_mins(15);

pub struct Cut {
    pub at: Timestamp,
    /// As in "2 open TCP connections".
    pub flows: String,
}

/// The latest of each Service and policy.
#[derive(Default)]
pub struct Cuts(HashMap<String, Cut>);

impl Cuts {
    pub fn read<'a>(events: impl IntoIterator<Item = &'a Event>, now: Timestamp) -> Self {
        let read = |event: &Event| {
            let at = event.last_timestamp.as_ref()?.0;
            let text = event.annotations().get(OPEN_FLOWS_ANNOTATION);
            let text = text.filter(|_| now.duration_since(at) < SHOWN_FOR)?;
            Some((at, serde_json::from_str(text).ok()?))
        };
        let mut drains: Vec<(_, HashMap<_, _>)> = events.into_iter().filter_map(read).collect();
        drains.sort_by_key(|(at, _)| *at);
        let cuts = drains.into_iter().flat_map(|(at, open)| {
            (open.into_iter()).map(move |(service, flows)| (service, Cut { at, flows }))
        });
        Self(cuts.collect())
    }

    /// One from before the resource was made is that of another with its name.
    pub fn of(&self, key: &ServiceName, resource: &ObjectMeta) -> Option<&Cut> {
        let created = resource.creation_timestamp.as_ref();
        (self.0.get(key.as_str())).filter(|cut| created.is_none_or(|created| created.0 <= cut.at))
    }
}
