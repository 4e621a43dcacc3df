//! Lets one file serve two releases: under a `version` that it does not know, a release reads the
//! section `v1` and passes over the other keys.

use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::Value;

use super::{
    Fault,
    error::excerpt,
    key::{Key, Text},
    yaml,
};

pub(super) const V1: &str = "v1";

/// The keys of the root that say how the rest is to be read.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Header {
    pub version: Key<Value>,
    v1: Key<IgnoredAny>,
    api_version: Key<IgnoredAny>,
}

#[derive(Default, Deserialize)]
struct Newer<K: Default> {
    v1: Key<K>,
}

/// The keys of `v1`, from the root or from that section.
pub(super) fn v1_keys<K>(header: &Key<Header>, text: &str) -> Result<Key<K>, Fault>
where
    K: DeserializeOwned + Default,
{
    if !header.version.is_written() && header.api_version.is_written() {
        let cure = "give the config itself, which begins with `version: v1`";
        return Err((header.api_version).fault("this is a Kubernetes manifest", cure));
    }
    if !header.version.is_written() && !header.v1.is_written() {
        // A misspelt `version` is an unknown key.
        yaml::read::<K>(text)?;
    }
    let version = header.require("version", &header.version, V1)?;
    match (version.as_str().is_some_and(is_v1), header.v1.is_written()) {
        (true, false) => yaml::read(text),
        (false, true) => {
            header.require(V1, &header.v1, "{}")?;
            Ok(yaml::read::<Newer<K>>(text)?.into_value().v1)
        }
        (true, true) => Err(header.v1.fault(
            "a `v1` section stands beside `version: v1`",
            "move its keys to the root, or give the root its newer version",
        )),
        (false, false) => Err(version.fault(
            format!("version {} is unknown", excerpt(&version.to_string())),
            "write `version: v1`, or add a `v1` section for this release to read",
        )),
    }
}

/// A `v1` section need not have a `version` of its own.
pub(super) fn check(version: &Text) -> Result<(), Fault> {
    match version.given() {
        Some(other) if !is_v1(other) => {
            Err(other.fault("the `v1` section names another version", "remove this key"))
        }
        _ => Ok(()),
    }
}

fn is_v1(version: &str) -> bool {
    version.trim().eq_ignore_ascii_case(V1)
}
