//! The source address that a target sees, as a status shows it.

use std::{collections::BTreeSet, net::IpAddr};

use super::{
    reports::{Poll, Proxy},
    request::{Group, Request},
};

/// A longer list would change with every node, and fill every status.
const MOST_LISTED: usize = 4;

pub fn list(addresses: impl IntoIterator<Item = IpAddr>) -> Option<String> {
    let texts = Vec::from_iter(addresses.into_iter().map(|address| address.to_string()));
    (!texts.is_empty()).then(|| texts.join(","))
}

/// By the word of the proxies that get its connections, since their routes decide.
pub fn of(request: &Request, group: &Group, ready: &[&(Proxy, Poll)]) -> Option<String> {
    let service = request.settings.as_ref().ok()?;
    let is_chosen = service.via.is_some() || !service.source_addresses.is_empty();
    // The network plugin may masquerade a Pod's address, and no proxy would know.
    if !group.host_network && !is_chosen {
        return Some("proxy Pods or their nodes".into());
    }
    let reports = (ready.iter()).filter_map(|(_, poll)| poll.report()?.services.get(&request.key));
    let sources: BTreeSet<_> = reports.flat_map(|report| &report.sources).collect();
    match &service.via {
        _ if sources.len() <= MOST_LISTED => list(sources.into_iter().copied()),
        Some(via) => Some(format!("each proxy's {via}")),
        None => Some("the proxies' nodes".into()),
    }
}
