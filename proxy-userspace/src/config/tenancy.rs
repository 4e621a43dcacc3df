//! Version `v1.1`: a whole `v1` section, and beside it the rules for a gateway that teams share.
//! A release that knows only `v1` reads that section and passes over the rest.

use std::collections::HashMap;

use super::{
    Fault, addresses,
    cursor::{Cursor, Fields},
    error::quoted,
    tree::Shape,
};
use crate::model::{
    Target,
    settings::Config,
    tenancy::{Clients, TargetRule, Tenancy},
};

pub(super) const VERSION: &str = "v1.1";

/// Adds the keys beside the `v1` section to the config that was read from it.
pub(super) fn extend(root: &Cursor<'_>, config: &mut Config) -> Result<(), Fault> {
    let version = root.any_fields()?.written("version")?;
    if !version.is_some_and(|it| matches!(it.shape(), Shape::Text(text) if text == VERSION)) {
        return Ok(());
    }
    let fields = root.fields(&[
        "version",
        "v1",
        "deniedTargets",
        "clusterNetworks",
        "internalTargets",
        "untranslatedNetworks",
        "clients",
    ])?;
    config.tenancy = Some(Tenancy {
        denied_targets: list(&fields, "deniedTargets", rule)?,
        cluster_networks: list(&fields, "clusterNetworks", addresses::network)?,
        internal_targets: list(&fields, "internalTargets", rule)?,
        untranslated_networks: list(&fields, "untranslatedNetworks", addresses::network)?,
    });
    let Some(entries) = fields.optional("clients")? else {
        return Ok(());
    };
    let services = config.services.iter_mut();
    let mut services: HashMap<_, _> = services.map(|it| (it.name.to_string(), it)).collect();
    for entry in entries.items()? {
        let fields = entry.fields(&["service", "namespaces", "networks"])?;
        let name = fields.required("service", "shop/orders-db")?;
        let Some(service) = services.remove(name.text()?) else {
            let problem = format!("{} is no Service, or is listed twice", quoted(name.text()?));
            return Err(name.fault(problem, "name a Service of the `v1` section, once"));
        };
        if service.allow_from.is_none() {
            let cure = "give it an `allowFrom`, which holds until the Pods are listed";
            return Err(name.fault("this Service admits anyone", cure));
        }
        service.clients = Some(Clients {
            namespaces: list(&fields, "namespaces", |text| Ok(text.to_owned()))?,
            networks: list(&fields, "networks", addresses::network)?,
        });
    }
    Ok(())
}

fn list<T, L: FromIterator<T> + Default>(
    fields: &Fields<'_>,
    key: &str,
    read: fn(&str) -> Result<T, Fault>,
) -> Result<L, Fault> {
    match fields.optional(key)? {
        Some(list) => list.items()?.map(|item| item.read(read)).collect(),
        None => Ok(L::default()),
    }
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
