//! Keeps a Service's connections from the proxies that lack its `via` or its `sourceAddress`.
//!
//! Readiness is for a whole Pod, so a proxy that serves such a Service gets a label for it. While
//! some Pod of the group lacks the label, the ClusterIP Service selects by it. At other times it
//! does not, and a Pod that is replaced while no operator runs gets its traffic as usual.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{reports::Report, request::Request};
use crate::model::status::ServiceState;

const PREFIX: &str = "outfall.dev/serves-";
pub const VALUE: &str = "true";

pub fn label(cluster_service: &str) -> String {
    format!("{PREFIX}{cluster_service}")
}

/// Whether only some of a group's proxies may be able to serve it.
pub fn needs_labels(request: &Request) -> bool {
    let mut settings = request.settings.iter();
    settings.any(|service| service.via.is_some() || !service.source_addresses.is_empty())
}

/// The uids of the Pods that its ClusterIP Service should select, if that is not all of them.
pub fn selected(request: &Request, pods: &[Arc<Pod>]) -> Option<Vec<String>> {
    let label = needs_labels(request).then(|| label(&request.cluster_service))?;
    let serving = pods.iter().filter(|pod| pod.labels().contains_key(&label));
    let uids = Vec::from_iter(serving.filter_map(|pod| pod.uid()));
    (1..pods.len()).contains(&uids.len()).then_some(uids)
}

/// The labels to set on a proxy's Pod, and with no value those to remove, by what it reports of
/// the `labelled` requests.
pub fn relabel(
    pod: &Pod,
    report: &Report,
    labelled: &[&Request],
) -> BTreeMap<String, Option<&'static str>> {
    let own = pod.labels().keys().filter(|key| key.starts_with(PREFIX));
    let mut changes = BTreeMap::from_iter(own.map(|key| (key.clone(), None)));
    for request in labelled {
        let label = label(&request.cluster_service);
        let state = report
            .services
            .get(&request.key)
            .map(|service| service.state);
        // A proxy that has just restarted in place keeps its label while it looks the target up.
        if matches!(state, Some(ServiceState::Up | ServiceState::Resolving))
            && changes.remove(&label).is_none()
            && state == Some(ServiceState::Up)
        {
            changes.insert(label, Some(VALUE));
        }
    }
    changes
}
