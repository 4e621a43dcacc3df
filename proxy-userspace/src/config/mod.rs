//! Reads the config file, and follows it as it changes.
//!
//! `yaml` reads the file into structs of [`key::Key`]s, by the `version` that it names. `schema`,
//! `drain`, `floating`, `policies`, `tenancy` and `api_proxy` list the keys and make the settings of
//! them, with the parsers in `values` and `addresses`. `canonical` writes them back, and hashes them.

mod addresses;
mod api_proxy;
mod canonical;
mod drain;
mod error;
mod floating;
mod follow;
mod key;
mod outline;
mod policies;
mod schema;
mod tags;
mod tenancy;
#[cfg(test)]
mod tests;
mod values;
mod version;
mod yaml;

use std::{fs::File, io::Read, path::Path};

pub use api_proxy::api_to_json;
pub use canonical::{
    clients_to_json, hash, policy_to_json, service_to_json, to_json, to_lines, v1_hash,
};
pub use error::Error;
use error::Fault;
pub use follow::follow;
pub use tenancy::target_rule;

use crate::model::settings::Config;

/// A new version of the config, or why it is bad.
pub type Edit<C = Config> = Result<C, Error>;
pub type Edits<C = Config> = tokio::sync::mpsc::Receiver<Edit<C>>;

/// A kind of config: the gateway's, or the API proxy's.
pub trait Format: Clone + Send + Sync + 'static {
    /// Validates a config. Errors name `origin` as their file.
    fn parse(origin: &str, bytes: &[u8]) -> Result<Self, Error>;

    /// The SHA-256 of the config's canonical form, in hex.
    fn hash(&self) -> String;

    /// Reads and validates a file.
    fn load(path: &Path) -> Result<Self, Error> {
        Self::parse(&path.display().to_string(), &read(path)?)
    }
}

impl Format for Config {
    fn parse(origin: &str, bytes: &[u8]) -> Result<Self, Error> {
        parse(origin, bytes)
    }

    fn hash(&self) -> String {
        hash(self)
    }
}

/// The largest config file.
pub const MAX_BYTES: usize = 4 << 20;

/// Reads and validates a gateway's config file.
pub fn load(path: &Path) -> Result<Config, Error> {
    Config::load(path)
}

/// Validates a gateway's config. Errors name `origin` as their file.
pub fn parse(origin: &str, bytes: &[u8]) -> Result<Config, Error> {
    parse_by(origin, bytes, |text| {
        // Most files are parsed only once: a wrong guess ends at the first key that is unknown.
        if let Some(keys) = yaml::try_read::<schema::ConfigKeys>(text)
            && **keys.version == *version::V1
        {
            return schema::config(&keys);
        }
        if let Some(keys) = yaml::try_read::<tenancy::TenancyKeys>(text)
            && **keys.version == *tenancy::VERSION
        {
            return tenancy::config(&keys);
        }
        let header = yaml::read::<version::Header>(text)?;
        if header.version.as_str() == Some(tenancy::VERSION) {
            return tenancy::config(&yaml::read(text)?);
        }
        let keys = version::v1_keys::<schema::ConfigKeys>(&header, text)?;
        schema::config(&keys)
    })
}

fn parse_by<C>(origin: &str, bytes: &[u8], read: fn(&str) -> Result<C, Fault>) -> Result<C, Error> {
    let config =
        yaml::decode(bytes).and_then(|text| read(&text).map_err(|fault| fault.locate(&text)));
    config.map_err(|fault| fault.in_file(origin))
}

/// The error of a ConfigMap that holds no config.
pub fn missing_key(origin: &str, key: &str) -> Error {
    let cure = "put the config in `data`, under the name of the mounted file";
    Fault::new(format!("there is no key {key:?}"), cure).in_file(origin)
}

/// Reads one byte past the limit at most, so that an endless file is refused like a large one.
fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| {
            Fault::new(
                format!("cannot read the file: {cause}"),
                "give the path of a YAML or JSON file that this user may read",
            )
            .in_file(&path.display().to_string())
        })?;
    Ok(bytes)
}
