//! A config in canonical form: one spelling for each value, and every default written out.
//!
//! Releases compare the hash of this form, so neither the order of its keys nor their spelling may
//! change. Both come from the `Serialize` derives in `model::settings`.

use ipnet::IpNet;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{MAX_BYTES, tenancy, version::V1};
use crate::model::settings::{Config, Policy, Service};

const TEXT_KEYS: &str = "every key is a text, so the config can be written as JSON";

/// JSON that loads again as the same config. It is indented unless that would make it too large.
pub fn to_json(config: &Config) -> String {
    let indented = serde_json::to_string_pretty(&root(config)).expect(TEXT_KEYS);
    if indented.len() < MAX_BYTES {
        indented
    } else {
        compact(root(config))
    }
}

/// YAML that loads again as the same config, with a line for each key, Service and policy. It is
/// hardly larger than the compact JSON, and can still be read.
pub fn to_lines(config: &Config) -> String {
    let frame = Config {
        services: Vec::new(),
        drain: config.drain.clone(),
        floating: config.floating.clone(),
        policies: None,
        tenancy: config.tenancy.clone(),
        ..*config
    };
    let services = config.services.iter().map(service_to_json).collect();
    let indent = if config.tenancy.is_some() { "  " } else { "" };
    let mut section = lines(v1(&frame), indent, ("services", services));
    if let Some(policies) = &config.policies {
        let policies = policies.iter().map(policy_to_json).collect();
        section += &lines((), indent, ("policies", policies));
    }
    if config.tenancy.is_none() {
        return section;
    }
    let clients = config.services.iter().filter_map(clients_to_json).collect();
    let mut text = lines(root(&frame), "", ("clients", clients));
    let targets = target_services(config);
    if !targets.is_empty() {
        text += &format!("targetServices: {}\n", compact(targets));
    }
    text + "v1:\n" + &section
}

/// The keys of a mapping but for its `v1` section, and last one list with the given items.
fn lines(mapping: impl Serialize, indent: &str, (list, items): (&str, Vec<String>)) -> String {
    let mapping = serde_json::to_value(mapping).expect(TEXT_KEYS);
    let mut text = String::new();
    for (key, value) in mapping.as_object().into_iter().flatten() {
        if key != V1 && key != list {
            text += &format!("{indent}{key}: {value}\n");
        }
    }
    let rest = if items.is_empty() { ": []\n" } else { ":\n" };
    text.extend([indent, list, rest]);
    for item in items {
        text.extend([indent, "- ", &item, "\n"]);
    }
    text
}

/// One item of `services`, on one line.
pub fn service_to_json(service: &Service) -> String {
    compact(service)
}

/// One item of `policies`, on one line.
pub fn policy_to_json(policy: &Policy) -> String {
    compact(policy)
}

/// One item of `clients`, on one line.
pub fn clients_to_json(service: &Service) -> Option<String> {
    clients(service).map(compact)
}

/// The SHA-256 of the canonical form, in hex. Comments, layout and spelling play no part.
pub fn hash(config: &Config) -> String {
    digest(root(config))
}

/// The [`hash`] of the `v1` section alone, which a release that reads no more of it reports.
pub fn v1_hash(config: &Config) -> String {
    digest(v1(config))
}

pub(super) fn digest(value: impl Serialize) -> String {
    let digest = Sha256::digest(compact(value));
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn compact(value: impl Serialize) -> String {
    serde_json::to_string(&value).expect(TEXT_KEYS)
}

/// A config in the lowest version that holds all of it.
#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum Root<'a> {
    V1(Section<'a>),
    Tenancy {
        version: &'static str,
        denied_targets: Vec<String>,
        cluster_networks: &'a [IpNet],
        internal_targets: Vec<String>,
        untranslated_networks: &'a [IpNet],
        #[serde(skip_serializing_if = "Vec::is_empty")]
        target_services: Vec<TargetService<'a>>,
        clients: Vec<Clients<'a>>,
        v1: Section<'a>,
    },
}

#[derive(Serialize)]
struct Section<'a> {
    version: &'static str,
    #[serde(flatten)]
    config: &'a Config,
}

#[derive(Serialize)]
struct Clients<'a> {
    service: &'a str,
    namespaces: &'a [String],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    networks: &'a [IpNet],
}

#[derive(Serialize)]
struct TargetService<'a> {
    service: &'a str,
    name: &'a str,
}

fn target_services(config: &Config) -> Vec<TargetService<'_>> {
    let entries = config.services.iter().filter_map(|service| {
        Some(TargetService {
            service: service.name.as_str(),
            name: service.target_service.as_deref()?,
        })
    });
    entries.collect()
}

fn root(config: &Config) -> Root<'_> {
    let Some(rules) = &config.tenancy else {
        return Root::V1(v1(config));
    };
    Root::Tenancy {
        version: tenancy::VERSION,
        denied_targets: Vec::from_iter(rules.denied_targets.iter().map(ToString::to_string)),
        cluster_networks: rules.cluster_networks.as_slice(),
        internal_targets: Vec::from_iter(rules.internal_targets.iter().map(ToString::to_string)),
        untranslated_networks: rules.untranslated_networks.as_slice(),
        target_services: target_services(config),
        clients: config.services.iter().filter_map(clients).collect(),
        v1: v1(config),
    }
}

fn v1(config: &Config) -> Section<'_> {
    let version = V1;
    Section { version, config }
}

fn clients(service: &Service) -> Option<Clients<'_>> {
    service.clients.as_ref().map(|clients| Clients {
        service: service.name.as_str(),
        namespaces: &clients.namespaces,
        networks: &clients.networks,
    })
}
