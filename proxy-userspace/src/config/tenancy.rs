//! Version `v1.1`: a whole `v1` section, and beside it the rules for a gateway that teams share.
//! A release that knows only `v1` reads that section and passes over the rest.

use std::collections::HashMap;

use serde::Deserialize;

use super::{
    Fault, addresses,
    error::quoted,
    key::{Key, List, Text},
    schema::{self, ConfigKeys},
};
use crate::model::{
    Target,
    settings::Config,
    tenancy::{Clients, TargetRule, Tenancy},
};

pub(super) const VERSION: &str = "v1.1";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct TenancyKeys {
    pub version: Text,
    v1: Key<ConfigKeys>,
    denied_targets: List,
    cluster_networks: List,
    internal_targets: List,
    untranslated_networks: List,
    target_services: List<TargetServiceKeys>,
    clients: List<ClientKeys>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TargetServiceKeys {
    service: Text,
    name: Text,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ClientKeys {
    service: Text,
    namespaces: List,
    networks: List,
}

pub(super) fn config(keys: &Key<TenancyKeys>) -> Result<Config, Fault> {
    let mut config = schema::config(keys.require("v1", &keys.v1, "{}")?)?;
    config.tenancy = Some(Tenancy {
        denied_targets: keys.denied_targets.parse_each(rule)?,
        cluster_networks: keys.cluster_networks.parse_each(addresses::network)?,
        internal_targets: keys.internal_targets.parse_each(rule)?,
        untranslated_networks: keys.untranslated_networks.parse_each(addresses::network)?,
    });
    let mut services: HashMap<_, _> = (config.services.iter_mut())
        .map(|service| (service.name.to_string(), service))
        .collect();
    for entry in keys.target_services.iter() {
        let name = entry.require("service", &entry.service, "shop:web")?;
        let Some(service) = services.get_mut(name.as_str()) else {
            let problem = format!("{} is no Service", quoted(name));
            return Err(name.fault(problem, "name a Service of the `v1` section"));
        };
        let target = entry.require("name", &entry.name, "web")?;
        service.target_service = Some(target.as_str().to_owned());
    }
    for entry in keys.clients.iter() {
        let name = entry.require("service", &entry.service, "shop/orders-db")?;
        let Some(service) = services.remove(name.as_str()) else {
            let problem = format!("{} is no Service, or is listed twice", quoted(name));
            return Err(name.fault(problem, "name a Service of the `v1` section, once"));
        };
        if service.allow_from.is_none() {
            let cure = "give it an `allowFrom`, which holds until the Pods are listed";
            return Err(name.fault("this Service admits anyone", cure));
        }
        service.clients = Some(Clients {
            namespaces: entry.namespaces.parse_each(|text| Ok(text.to_owned()))?,
            networks: entry.networks.parse_each(addresses::network)?,
        });
    }
    Ok(config)
}

/// A network, an address, a DNS name, or `*.DOMAIN`.
pub fn target_rule(text: &str) -> Option<TargetRule> {
    rule(text).ok()
}

fn rule(text: &str) -> Result<TargetRule, Fault> {
    addresses::network(text)
        .map(TargetRule::Network)
        .or_else(|fault| {
            let domain = text.strip_prefix("*.");
            let Ok(Target::Name(name)) = addresses::target(domain.unwrap_or(text)) else {
                return Err(fault);
            };
            let name = name.trim_end_matches('.').to_owned();
            Ok(match domain {
                Some(_) => TargetRule::Domain(name),
                None => TargetRule::Name(name),
            })
        })
}
