//! The parts of a `ProxyGroup` that are about floating addresses.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

// It serializes as `floating.announce` of a gateway's config.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "has(self.table) == (self.mode == 'Route')",
        "message": "mode Route needs table, and no other mode takes it",
    },
    {
        "rule": "has(self.url) == (self.mode == 'Webhook')",
        "message": "mode Webhook needs url, and no other mode takes it",
    },
    {
        "rule": "!has(self.table) || !(self.table in [253, 254, 255])",
        "message": "the tables 253 to 255 are the kernel's; choose another",
    },
]))]
pub struct Announce {
    /// L2 answers ARP and neighbour solicitations, Route keeps host routes for a routing daemon
    /// to export, and Webhook posts to url.
    #[serde(default)]
    pub mode: AnnounceMode,
    /// The routing table of mode Route.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 4_294_967_295u32), extend("format" = "int64"))]
    pub table: Option<u32>,
    /// Where mode Webhook posts each address that a proxy takes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 2048), regex(pattern = "^https?://[!-~]+$"))]
    pub url: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AnnounceMode {
    #[default]
    L2,
    Route,
    Webhook,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FloatingAddress {
    pub address: String,
    /// The node of the proxy that owns it, while one does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}
