//! A config as understood: one spelling for each value, and every default written out.

use std::{fmt::Display, time::Duration};

use serde::{Serialize, Serializer, ser::SerializeMap};
use sha2::{Digest, Sha256};

use super::{MAX_BYTES, schema::VERSION, tenancy};
use crate::model::{
    settings::{Config, DrainSettings, Limits, PortMapping, Service, Timeouts},
    tenancy::{Clients, Tenancy},
};

/// JSON that loads again as the same config. It is indented unless that would make it too large.
pub fn to_json(config: &Config) -> String {
    let indented = serde_json::to_string_pretty(&Root(config)).expect(TEXT_KEYS);
    if indented.len() < MAX_BYTES {
        indented
    } else {
        compact(config)
    }
}

/// YAML that loads again as the same config, with a line for each key and each Service. It is
/// hardly larger than the compact JSON, and can still be read.
pub fn to_lines(config: &Config) -> String {
    let frame = Config {
        services: Vec::new(),
        drain: config.drain.clone(),
        tenancy: config.tenancy.clone(),
        ..*config
    };
    let services = config.services.iter().map(service_to_json).collect();
    let mut text = String::new();
    let mut indent = "";
    if config.tenancy.is_some() {
        let clients = config.services.iter().filter_map(clients_to_json).collect();
        text = lines(Root(&frame), "", ("clients", clients)) + "v1:\n";
        indent = "  ";
    }
    text + &lines(Json(&frame), indent, ("services", services))
}

/// The keys of a mapping but for its `v1` section, and last one list with the given items.
fn lines(mapping: impl Serialize, indent: &str, (list, items): (&str, Vec<String>)) -> String {
    let mapping = serde_json::to_value(mapping).expect(TEXT_KEYS);
    let mut text = String::new();
    for (key, value) in mapping.as_object().into_iter().flatten() {
        if key != VERSION && key != list {
            text += &format!("{indent}{key}: {value}\n");
        }
    }
    text.extend([
        indent,
        list,
        if items.is_empty() { ": []\n" } else { ":\n" },
    ]);
    for item in items {
        text.extend([indent, "- ", &item, "\n"]);
    }
    text
}

/// One item of `services`, on one line.
pub fn service_to_json(service: &Service) -> String {
    serde_json::to_string(&Json(service)).expect(TEXT_KEYS)
}

/// One item of `clients`, on one line.
pub fn clients_to_json(service: &Service) -> Option<String> {
    let entry = (service, service.clients.as_ref()?);
    Some(serde_json::to_string(&Json(&entry)).expect(TEXT_KEYS))
}

/// The [`hash`] of the `v1` section alone, which a release that reads no more of it reports.
pub fn v1_hash(config: &Config) -> String {
    digest(&serde_json::to_string(&Json(config)).expect(TEXT_KEYS))
}

/// The SHA-256 of the config as understood, in hex. Comments, layout and spelling play no part.
pub fn hash(config: &Config) -> String {
    digest(&compact(config))
}

pub(super) fn digest(text: &str) -> String {
    let digest = Sha256::digest(text);
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

const TEXT_KEYS: &str = "every key is a text, so the config can be written as JSON";

fn compact(config: &Config) -> String {
    serde_json::to_string(&Root(config)).expect(TEXT_KEYS)
}

/// A config in the lowest version that holds all of it.
struct Root<'a>(&'a Config);

impl Serialize for Root<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0.tenancy {
            Some(tenancy) => Json(&(self.0, tenancy)).serialize(serializer),
            None => Json(self.0).serialize(serializer),
        }
    }
}

/// Serializes a part of the config in place. A `serde_json::Value` of 4,096 Services would take
/// more memory than the rest of the process.
pub(super) struct Json<'a, T>(pub &'a T);

/// Implements `Serialize` as a mapping of the given keys. A key whose value is `None` is left out.
macro_rules! mapping {
    ($type:ty, |$it:ident| { $($key:literal: $value:expr,)* }) => {
        impl Serialize for Json<'_, $type> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let $it = self.0;
                let mut map = serializer.serialize_map(None)?;
                $(if let Some(value) = $value {
                    map.serialize_entry($key, &value)?;
                })*
                map.end()
            }
        }
    };
}

mapping!((&Config, &Tenancy), |both| {
    "version": Some(tenancy::VERSION),
    "deniedTargets": Some(Vec::from_iter(both.1.denied_targets.iter().map(text))),
    "clusterNetworks": Some(both.1.cluster_networks.as_slice()),
    "internalTargets": Some(Vec::from_iter(both.1.internal_targets.iter().map(text))),
    "untranslatedNetworks": Some(both.1.untranslated_networks.as_slice()),
    "clients": Some(Json(&&both.0.services[..])),
    "v1": Some(Json(both.0)),
});

/// The `clients` of those Services that have any.
impl Serialize for Json<'_, &[Service]> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let entries = self.0.iter();
        let entries = Vec::from_iter(entries.filter_map(|it| Some((it, it.clients.as_ref()?))));
        serializer.collect_seq(entries.iter().map(Json))
    }
}

mapping!((&Service, &Clients), |both| {
    "service": Some(both.0.name.as_str()),
    "namespaces": Some(&both.1.namespaces),
    "networks": Some(&both.1.networks).filter(|it| !it.is_empty()),
});

mapping!(Config, |config| {
    "version": Some(VERSION),
    "services": Some(config.services.iter().map(Json).collect::<Vec<_>>()),
    "drain": Some(Json(&config.drain)),
    "limits": Some(Json(&config.limits)),
    "timeouts": Some(Json(&config.timeouts)),
});

mapping!(Service, |service| {
    "name": Some(service.name.as_str()),
    "target": Some(text(&service.target)),
    "ports": Some(service.ports.iter().map(Json).collect::<Vec<_>>()),
    "healthCheck": service.health_check.as_ref().map(text),
    "allowFrom": &service.allow_from,
    "refuseAfter": service.refuse_after.map(time),
    "allowedTargets": &service.allowed_targets,
    "via": &service.via,
    "sourceAddress": Some(&service.source_addresses).filter(|it| !it.is_empty()),
    "maxConnections": service.max_connections,
    "closeIdleAfter": service.close_idle_after.map(time),
});

mapping!(PortMapping, |port| {
    "protocol": Some(port.protocol),
    "listenPort": Some(port.listen_port),
    "targetPort": Some(port.target_port),
});

mapping!(DrainSettings, |drain| {
    "deadline": Some(time(drain.deadline)),
    "quietPeriod": Some(time(drain.quiet_period)),
    "giveUpAfter": Some(time(drain.give_up_after)),
    "closeIdleAfter": drain.close_idle_after.map(time),
    "witnesses": Some(Vec::from_iter(drain.witnesses.iter().map(text))).filter(|it| !it.is_empty()),
});

mapping!(Limits, |limits| {
    "flows": Some(limits.flows),
    "sourcePorts": limits.source_ports.map(text),
});

mapping!(Timeouts, |timeouts| {
    "tcpEstablished": Some(time(timeouts.tcp_established)),
    "tcpHandshake": Some(time(timeouts.tcp_handshake)),
    // Left out at its default, so that a file without it has the same hash in every release.
    "tcpHalfClosed": Some(timeouts.tcp_half_closed)
        .filter(|timeout| *timeout != Timeouts::default().tcp_half_closed)
        .map(time),
    "udp": Some(time(timeouts.udp)),
});

fn text(value: impl Display) -> String {
    value.to_string()
}

pub(super) fn time(duration: Duration) -> String {
    text(humantime::format_duration(duration)).replace(' ', "")
}
