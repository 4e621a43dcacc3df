//! A config as understood: one spelling for each value, and every default written out.

use std::{fmt::Display, time::Duration};

use serde::{Serialize, Serializer, ser::SerializeMap};
use sha2::{Digest, Sha256};

use super::{MAX_BYTES, schema::VERSION};
use crate::model::settings::{Config, DrainSettings, Limits, PortMapping, Service, Timeouts};

/// JSON that loads again as the same config. It is indented unless that would make it too large.
pub fn to_json(config: &Config) -> String {
    let indented = serde_json::to_string_pretty(&Json(config)).expect(TEXT_KEYS);
    if indented.len() < MAX_BYTES {
        indented
    } else {
        compact(config)
    }
}

/// One item of `services`, on one line.
pub fn service_to_json(service: &Service) -> String {
    serde_json::to_string(&Json(service)).expect(TEXT_KEYS)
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
    serde_json::to_string(&Json(config)).expect(TEXT_KEYS)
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
