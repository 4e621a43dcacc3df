//! Schemas of values that several resources have.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use crate::model::{Protocol, floating::Floating};

pub const LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
pub const DOMAIN: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";
pub const INTERFACE: &str = "^[-A-Za-z0-9_.]{1,15}$";
/// An address, with or without a prefix length.
pub const NETWORK: &str =
    r"^([0-9]{1,3}(\.[0-9]{1,3}){3}|[0-9A-Fa-f]*:[0-9A-Fa-f:.]+)(/[0-9]{1,3})?$";
/// A DNS name or a wildcard. The last label begins with a letter, so a mistyped address is none.
const NAME: &str =
    "^([*][.])?([a-z0-9_]([-a-z0-9_]{0,61}[a-z0-9_])?[.])*[a-z]([-a-z0-9]{0,61}[a-z0-9])?[.]?$";

/// A part of a Pod, as it was written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Raw(pub Map<String, Value>);

impl Raw {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, serde_json::Error> {
        T::deserialize(&self.0)
    }
}

impl JsonSchema for Raw {
    fn schema_name() -> Cow<'static, str> {
        "Raw".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    }
}

pub fn distinct_ports() -> Value {
    json!([
        {
            "rule": "self.all(a, self.exists_one(b, a.port == b.port && a.protocol == b.protocol))",
            "message": "a port is listed twice with one protocol",
        },
        {
            "rule": "self.all(a, !has(a.name) || self.exists_one(b, has(b.name) && a.name == b.name))",
            "message": "two ports have one name",
        },
    ])
}

pub fn default_protocol() -> Protocol {
    Protocol::Tcp
}

pub fn protocol(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "enum": ["TCP", "UDP"]})
}

pub fn protocols(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "minItems": 1, "maxItems": 2, "items": protocol(generator)})
}

/// Go's spelling, so that CEL can compare it. The gateway's config reads it too.
pub fn duration(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "string",
        "maxLength": 32,
        "pattern": r"^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$",
        "x-kubernetes-validations": [{
            "rule": "duration(self) <= duration('720h')",
            "message": "write a time of at most 720h, as in 90s or 1m30s",
        }],
    })
}

const IS_CIDR: &str = "(isCIDR(self) && cidr(self) == cidr(self).masked())";

pub fn networks(_: &mut SchemaGenerator) -> Schema {
    let message = "write an address, or a CIDR with no bits beyond its prefix";
    texts(49, &format!("isIP(self) || {IS_CIDR}"), message)
}

pub fn cidr(_: &mut SchemaGenerator) -> Schema {
    text(49, IS_CIDR, "write a CIDR with no bits beyond its prefix")
}

pub fn cidrs(generator: &mut SchemaGenerator) -> Schema {
    list(cidr(generator))
}

/// What follows a bad host in a message.
pub const NO_HOST: &str =
    " is no DNS name; write it as in api.example.com or *.example.com, and an address as a cidr";

pub fn host(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "string",
        "maxLength": 253,
        "x-kubernetes-validations": [{
            "rule": format!("self.lowerAscii().matches('{NAME}')"),
            "messageExpression": format!("self + '{NO_HOST}'"),
        }],
    })
}

pub fn addresses(_: &mut SchemaGenerator) -> Schema {
    texts(45, "isIP(self)", "write one IP address")
}

pub fn floating_addresses(_: &mut SchemaGenerator) -> Schema {
    let message = "write one IP address that is not loopback, link-local, multicast or unspecified";
    let mut list = texts(45, "isIP(self) && ip(self).isGlobalUnicast()", message);
    list.insert("maxItems".into(), Floating::MAX_ADDRESSES.into());
    list
}

pub fn targets(_: &mut SchemaGenerator) -> Schema {
    let message = "write an address, a CIDR with no bits beyond its prefix, or a name in lower \
                   case like db.example.com or *.example.com";
    let rule = format!("isIP(self) || {IS_CIDR} || self.matches('{NAME}')");
    texts(253, &rule, message)
}

fn texts(longest: usize, rule: &str, message: &str) -> Schema {
    list(text(longest, rule, message))
}

fn list(items: Schema) -> Schema {
    json_schema!({"type": "array", "maxItems": 256, "items": items})
}

fn text(longest: usize, rule: &str, message: &str) -> Schema {
    json_schema!({
        "type": "string",
        "maxLength": longest,
        "x-kubernetes-validations": [{"rule": rule, "message": message}],
    })
}
