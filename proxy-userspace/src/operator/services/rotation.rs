//! Keeps a Service's connections from the proxies that lack its `via` or its `sourceAddress`.
//!
//! Readiness is for a whole Pod, so a proxy that serves such a Service gets a label for it. While
//! some Pod of the group lacks the label, the backing Service selects by it. At other times it
//! does not, and a Pod that is replaced while no operator runs gets its traffic as usual.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{reports::Report, request::Request};
use crate::model::status::ServiceState;

const PREFIX: &str = "outfall.dev/serves-";
pub const VALUE: &str = "true";

pub fn label(backing: &str) -> String {
    format!("{PREFIX}{backing}")
}

/// Whether only some of a group's proxies may be able to serve it.
pub fn is_choosy(request: &Request) -> bool {
    let mut settings = request.settings.iter();
    settings.any(|it| it.via.is_some() || !it.source_addresses.is_empty())
}

/// The uids of the Pods that its backing Service should select, if that is not all of them.
pub fn chosen(request: &Request, pods: &[Arc<Pod>]) -> Option<Vec<String>> {
    let label = is_choosy(request).then(|| label(&request.backing))?;
    let serving = pods.iter().filter(|it| it.labels().contains_key(&label));
    let uids = Vec::from_iter(serving.filter_map(|it| it.uid()));
    (1..pods.len()).contains(&uids.len()).then_some(uids)
}

/// The labels to set on a proxy's Pod, and with no value those to remove, by what it reports of
/// the `choosy` requests.
pub fn relabel(
    pod: &Pod,
    report: &Report,
    choosy: &[&Request],
) -> BTreeMap<String, Option<&'static str>> {
    let own = pod.labels().keys().filter(|it| it.starts_with(PREFIX));
    let mut changes = BTreeMap::from_iter(own.map(|it| (it.clone(), None)));
    for request in choosy {
        let label = label(&request.backing);
        let state = report.services.get(&request.key).map(|it| it.state);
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
