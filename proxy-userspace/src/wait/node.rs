//! kubelet and kube-proxy. They run on this host, so no proxy is used.

use std::{net::Ipv4Addr, path::Path};

use hyper::Uri;
use serde::Deserialize;

use super::{
    BadInput, Check,
    health::{Health, Skipped, local, url},
    read_object,
};
use crate::net::dialer::Dialer;

const USUAL_CONFIG: &str = "/var/lib/kubelet/config.yaml";
const KUBELET_PORT: u16 = 10248;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct KubeletConfig {
    healthz_bind_address: Option<String>,
    healthz_port: Option<i64>,
}

/// With no `config`, kubeadm's file is read if it is there, and else kubelet's defaults hold.
pub fn kubelet(config: Option<&Path>) -> Result<Box<dyn Check>, BadInput> {
    let path = config.unwrap_or(Path::new(USUAL_CONFIG));
    let config = match (config, path.try_exists()) {
        (None, Ok(false)) => KubeletConfig::default(),
        _ => read_object(path, "KubeletConfiguration")?,
    };
    let port = config.healthz_port.unwrap_or(KUBELET_PORT.into());
    let port = u16::try_from(port)
        .map_err(|_| BadInput::in_file(path, format!("healthzPort {port} is not a port")))?;
    if port == 0 {
        return Ok(Box::new(Skipped {
            component: "kubelet",
            reason: "its healthzPort is 0",
        }));
    }
    let address = match config.healthz_bind_address.as_deref() {
        None | Some("") => Ipv4Addr::LOCALHOST.into(),
        Some(text) => text.parse().map_err(|_| {
            BadInput::in_file(
                path,
                format!("healthzBindAddress {text:?} is not an IP address"),
            )
        })?,
    };
    let url = url(&format!("http://{}", local(address, port)), "/healthz")?;
    Ok(Box::new(Health::new("kubelet", url, Dialer::default())))
}

/// A URL with no path gets `/livez`, since `/healthz` also fails on a node that is being removed.
pub fn kube_proxy(url: Uri, dialer: Dialer) -> Result<Box<dyn Check>, BadInput> {
    Ok(Box::new(
        match url.path_and_query().map(|path| path.as_str()) {
            Some("/") => {
                Health::livez("kube-proxy", url.to_string().trim_end_matches('/'), dialer)?
            }
            _ => Health::new("kube-proxy", url, dialer),
        },
    ))
}
