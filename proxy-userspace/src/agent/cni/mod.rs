//! The chained CNI plugin, which holds a new Pod back until its programs are in force.
//!
//! `plugin` is what the runtime calls. `install` keeps it in the runtime's `config_dir`, by edits to
//! a `conflist` that change only the `spans` of its own entry.

pub mod config_dir;
mod conflist;
pub mod install;
pub mod plugin;
mod spans;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use super::files::Dirs;

/// The plugin's `type`, and so the name of its file.
const NAME: &str = "outfall";
/// Chains began with 0.3.0.
const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];

/// The plugin's entry in a conflist.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename = "outfall", rename_all = "camelCase")]
pub struct Entry {
    #[serde(flatten)]
    pub dirs: Dirs,
    /// How long one ADD waits for the agent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait_seconds: Option<u16>,
}
