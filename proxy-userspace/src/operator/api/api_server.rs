//! The settings of a group of type `kube-apiserver`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values;
use crate::model::api_proxy::Grant;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.mode == 'auth' || !(has(self.clientCASecret) || has(self.grants) || has(self.allowSystem))",
    "message": "mode noauth checks no certificate; remove clientCASecret, grants and allowSystem",
}]))]
pub struct KubeApiServer {
    /// With auth a client certificate tells who calls, and with noauth the caller's own token. It
    /// cannot be changed.
    #[serde(default)]
    pub mode: ApiMode,
    /// The names or addresses by which callers reach the group. The first goes into status.url,
    /// and all go into the certificate that the operator issues.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(
        length(max = 32),
        inner(length(max = 253), regex(pattern = "^[-A-Za-z0-9.:]+$"))
    )]
    pub hostnames: Vec<String>,
    /// A Secret in the operator's namespace with tls.crt, tls.key and perhaps ca.crt. Without it
    /// the operator issues a certificate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = values::DOMAIN))]
    pub tls_secret: Option<String>,
    /// A Secret in the operator's namespace whose ca.crt vouches for callers. Mode auth needs it.
    #[serde(
        default,
        rename = "clientCASecret",
        skip_serializing_if = "Option::is_none"
    )]
    #[schemars(length(max = 253), regex(pattern = values::DOMAIN))]
    pub client_ca_secret: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024))]
    pub grants: Vec<Grant>,
    /// The users and groups that begin with "system:" and that a caller may be all the same.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub allow_system: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ApiMode {
    #[default]
    Auth,
    Noauth,
}
