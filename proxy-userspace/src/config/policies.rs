//! The keys under `policies`, which turn the tunnel on.

use std::collections::HashMap;

use proxy_common::tunnel;
use serde::Deserialize;

use super::{
    Fault,
    addresses::{self, Sources},
    floating,
    key::{Key, List, Text},
    values,
};
use crate::model::{
    Port, ServiceName,
    floating::Floating,
    settings::{Config, Policy},
};

pub(super) const TUNNEL_PORT: Port = Port::new(tunnel::PORT.get()).unwrap();

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct PolicyKeys {
    name: Text,
    number: Text,
    allowed_targets: List,
    source_address: Key<Sources>,
}

/// `name` reads a name, and refuses one that is taken.
pub(super) fn settings(
    list: &List<PolicyKeys>,
    floating: Option<&Floating>,
    mut name: impl FnMut(&Text) -> Result<ServiceName, Fault>,
) -> Result<Vec<Policy>, Fault> {
    let Some(floating) = floating else {
        let problem = "Pods send their wrapped packets to a floating address, and there is none";
        return Err((list.fault(problem, "add `floating`, or remove `policies`")).about_list());
    };
    if floating.port == TUNNEL_PORT {
        let problem = format!("the tunnel needs port {TUNNEL_PORT}, which is floating.port");
        return Err((list.fault(problem, "choose another floating.port")).about_list());
    }
    let (count, most) = (list.len(), Config::MAX_POLICIES);
    if count > most {
        return Err(list.too_long(
            format!("{count} policies are over the limit of {most}"),
            "split them among several gateways",
        ));
    }
    let mut lines = HashMap::new();
    let policy = |keys: &Key<PolicyKeys>| {
        let name = name(keys.require("name", &keys.name, "partner")?)?;
        let key = keys.require("number", &keys.number, "1")?;
        // It has the range of a port.
        let number = key.parse(values::port)?;
        if let Some(line) = lines.insert(number, key.line()) {
            let problem = format!("the policy on line {line} also has the number {number}");
            return Err(key.fault(problem, "give each policy a number of its own"));
        }
        let source_addresses = addresses::sources(&keys.source_address, None)?;
        floating::check_sources(floating, &source_addresses)
            .map_err(|fault| keys.source_address.place(fault))?;
        let cure = "list networks, or write [] for none";
        Ok(Policy {
            name,
            number,
            allowed_targets: addresses::networks(&keys.allowed_targets, cure)?,
            source_addresses,
        })
    };
    list.iter().map(policy).collect()
}
