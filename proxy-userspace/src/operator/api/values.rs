//! Schemas of values that several resources have.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

pub const LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
pub const DOMAIN: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";
/// An address, with or without a prefix length.
pub const NETWORK: &str =
    r"^([0-9]{1,3}(\.[0-9]{1,3}){3}|[0-9A-Fa-f]*:[0-9A-Fa-f:.]+)(/[0-9]{1,3})?$";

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

pub fn protocol(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "enum": ["TCP", "UDP"]})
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

pub fn networks(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "array",
        "maxItems": 256,
        "items": {
            "type": "string",
            "maxLength": 49,
            "x-kubernetes-validations": [{
                "rule": "isIP(self) || (isCIDR(self) && cidr(self) == cidr(self).masked())",
                "message": "write an address, or a CIDR with no bits beyond its prefix",
            }],
        },
    })
}
