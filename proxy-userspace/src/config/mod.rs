//! Reads the config file, and follows it as it changes.
//!
//! Bytes become text (`text`), text becomes a tree that knows its lines (`tree`), and `schema`
//! walks the tree with a `cursor`, reading each value with `values` or `addresses`.

mod addresses;
mod cursor;
mod drain;
mod error;
mod follow;
mod lookahead;
mod schema;
mod syntax;
#[cfg(test)]
mod tests;
mod text;
mod tree;
mod understood;
mod values;

use std::{fs::File, io::Read, path::Path};

pub use error::Error;
use error::Fault;
pub use follow::follow;
pub use understood::{hash, service_to_json, to_json};

use crate::model::settings::Config;

/// A new version of the config, or why it is bad.
pub type Edit = Result<Config, Error>;
pub type Edits = tokio::sync::mpsc::Receiver<Edit>;

/// The largest config file.
pub const MAX_BYTES: usize = 4 << 20;

/// Reads and validates a config file.
pub fn load(path: &Path) -> Result<Config, Error> {
    parse(&path.display().to_string(), &read(path)?)
}

/// Validates a config. Errors name `origin` as their file.
pub fn parse(origin: &str, bytes: &[u8]) -> Result<Config, Error> {
    text::decode(bytes)
        .and_then(|text| tree::Tree::parse(&text))
        .and_then(|tree| schema::config(cursor::Cursor::root(&tree)))
        .map_err(|fault| fault.in_file(origin))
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
