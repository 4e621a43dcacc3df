//! The API proxy's validated config, and the names that it may act under.

use std::{path::PathBuf, time::Duration};

use hyper::Uri;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{settings::DrainSettings, spelling::duration};

/// A relative path in it is relative to the config's folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiConfig {
    /// `None` in mode `noauth`.
    pub auth: Option<Auth>,
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    /// `None` is the API server of the cluster that the proxy runs in.
    pub upstream: Option<Uri>,
    /// `None` is that cluster's CA, or with an `upstream` the system's.
    pub ca_file: Option<PathBuf>,
    pub health_check: Option<Uri>,
    /// How long it serves after a signal before the drain begins.
    pub shutdown_delay: Duration,
    pub drain: DrainSettings,
    pub limits: ApiLimits,
}

/// All that mode `auth` needs, and that mode `noauth` therefore cannot send.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Auth {
    pub client_ca_file: PathBuf,
    /// `None` is the Pod's own token, which goes to its own cluster only.
    pub token_file: Option<PathBuf>,
    pub grants: Vec<Grant>,
    /// The `system:` users and groups that a caller may be.
    pub allow_system: Vec<String>,
}

/// More groups for some callers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    /// It applies to a certificate with one of these as its CN.
    #[serde(default)]
    pub users: Vec<String>,
    /// It applies to a certificate with one of these as an O.
    #[serde(default)]
    pub groups: Vec<String>,
    pub add_groups: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ApiLimits {
    /// Of a request's line and headers together.
    pub header_bytes: u32,
    pub connections: u32,
    /// In flight, watches and sessions included.
    pub requests: u32,
    /// For the handshake, for the first request after it, and for each part of a body.
    #[serde(serialize_with = "duration")]
    pub client_timeout: Duration,
    /// For a connection with no request, and for one whose client takes no data.
    #[serde(serialize_with = "duration")]
    pub idle_timeout: Duration,
}

impl Default for ApiLimits {
    fn default() -> Self {
        Self {
            header_bytes: 64 << 10,
            connections: 4096,
            requests: 4096,
            client_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(120),
        }
    }
}

impl ApiConfig {
    pub fn mode(&self) -> &'static str {
        if self.auth.is_some() {
            "auth"
        } else {
            "noauth"
        }
    }
}

/// Why the proxy will not act under a name. It prints as the end of "the name ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadName {
    #[error("is empty")]
    Empty,
    #[error("is longer than {} bytes", Auth::NAME_BYTES)]
    TooLong,
    #[error("holds a line break or another control character")]
    Control,
    /// A header's value is read without it, which would give another name.
    #[error("begins or ends with white space")]
    Padded,
    #[error("is Kubernetes' own, and is not listed in allowSystem")]
    System,
}

impl Auth {
    const NAME_BYTES: usize = 1024;

    /// Whether a user or a group can be impersonated as it is written, and may be.
    pub fn check(&self, name: &str) -> Result<(), BadName> {
        Self::check_spelling(name)?;
        if name.starts_with("system:") && !self.allow_system.iter().any(|allowed| allowed == name) {
            return Err(BadName::System);
        }
        Ok(())
    }

    pub fn check_spelling(name: &str) -> Result<(), BadName> {
        if name.is_empty() {
            Err(BadName::Empty)
        } else if name.len() > Self::NAME_BYTES {
            Err(BadName::TooLong)
        } else if name.contains(|c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}')) {
            Err(BadName::Control)
        } else if name.trim() != name {
            Err(BadName::Padded)
        } else {
            Ok(())
        }
    }
}
