//! An API group's config, its Service within the cluster, and the files that its Pods mount.

use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    config::Format,
    model::api_proxy::ApiConfig,
    operator::{
        api::{ApiMode, ProxyGroup},
        names::{self, HTTP_PORT},
    },
};

/// The Services' port, and the name and number of the container's.
pub const PORT: i32 = 443;
pub const PORT_NAME: &str = "https";
pub const CONTAINER_PORT: u16 = 8443;
pub const TLS: &str = "tls";
const API: &str = "api";
const HEALTH_PORT: u16 = 9002;

pub fn host(group: &ProxyGroup, namespace: &str) -> String {
    format!(
        "{}.{namespace}.svc",
        names::suffixed(&group.name_any(), API)
    )
}

/// The Secret with the proxies' certificate: the group's choice, or else the operator's.
pub fn tls_secret(group: &ProxyGroup) -> String {
    let given = group.spec.api_server().tls_secret.clone();
    given.unwrap_or_else(|| names::suffixed(&group.name_any(), TLS))
}

pub fn port() -> Value {
    json!({"name": PORT_NAME, "protocol": "TCP", "port": PORT, "targetPort": PORT_NAME})
}

pub fn service(group: &ProxyGroup, namespace: &str) -> Value {
    let health =
        json!({"name": "health", "protocol": "TCP", "port": HEALTH_PORT, "targetPort": HTTP_PORT});
    json!({
        "metadata": names::suffixed_metadata(group, namespace, API),
        "spec": {
            "type": "ClusterIP",
            "ipFamilyPolicy": "PreferDualStack",
            "selector": names::selector(&group.name_any()),
            "ports": [port(), health],
        },
    })
}

/// The config's text, or why a proxy would refuse it.
pub fn config(group: &ProxyGroup, namespace: &str) -> Result<String, String> {
    let spec = group.spec.api_server();
    let mut config = json!({
        "version": "v1",
        "mode": spec.mode,
        "tls": {"certFile": "tls.crt", "keyFile": "tls.key"},
        "healthCheck": format!("http://{}:{HEALTH_PORT}/healthz", host(group, namespace)),
        "drain": group.spec.drain,
    });
    if spec.mode == ApiMode::Auth {
        config["clientCAFile"] = "clients.crt".into();
        config["grants"] = json!(spec.grants);
        config["allowSystem"] = json!(spec.allow_system);
    }
    let text = format!("{config:#}\n");
    match ApiConfig::parse("spec", text.as_bytes()) {
        Ok(_) => Ok(text),
        Err(error) => Err(format!("kubeAPIServer.{}", error.placeless())),
    }
}

/// The sources of the config's folder. Keys are listed, so that no CA's key is mounted.
pub fn files(group: &ProxyGroup) -> Value {
    let item = |key: &str, path: &str| json!({"key": key, "path": path});
    let pair = ["tls.crt", "tls.key"].map(|file| item(file, file));
    let mut sources = vec![
        json!({"configMap": {"name": names::of_group(&group.name_any())}}),
        json!({"secret": {"name": tls_secret(group), "items": pair}}),
    ];
    if let Some(name) = &group.spec.api_server().client_ca_secret {
        sources.push(json!({"secret": {"name": name, "items": [item("ca.crt", "clients.crt")]}}));
    }
    json!({"sources": sources})
}
