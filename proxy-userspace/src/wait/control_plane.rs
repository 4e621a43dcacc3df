//! The API server, controller manager and scheduler, where their static Pod manifests put them.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    str::FromStr,
};

use serde::Deserialize;

use super::{
    BadInput, Check,
    health::{Health, Skipped, local, url},
    read_object,
};
use crate::{
    model::container::Container,
    net::{dialer::Dialer, tls::Trust},
};

const API_SERVER: &str = "kube-apiserver";
const CONTROLLER_MANAGER: &str = "kube-controller-manager";
/// Each with its default `--secure-port`.
pub const COMPONENTS: [(&str, u16); 3] = [
    (API_SERVER, 6443),
    (CONTROLLER_MANAGER, 10257),
    ("kube-scheduler", 10259),
];
const EXTENSIONS: [&str; 4] = ["yaml", "yml", "json", "manifest"];

#[derive(Deserialize)]
struct Manifest {
    spec: Spec,
}

#[derive(Deserialize)]
struct Spec {
    containers: Vec<Container>,
}

/// Only the API server's certificate can be verified, by `api_trust`: the others sign their own
/// anew at each start.
pub fn checks(manifests: &Path, api_trust: Option<Trust>) -> Result<Vec<Box<dyn Check>>, BadInput> {
    let anyone = Trust::anyone().map_err(BadInput::of)?;
    let check = |(component, usual_port)| -> Result<Box<dyn Check>, BadInput> {
        let path = find(manifests, component)?;
        let manifest: Manifest = read_object(&path, "Pod")?;
        let address = listener(&manifest.spec.containers, component, usual_port);
        let address = address.map_err(|cause| BadInput::in_file(&path, cause))?;
        if address.port() == 0 {
            let reason = "its --secure-port is 0";
            return Ok(Box::new(Skipped { component, reason }));
        }
        let trust = api_trust.as_ref().filter(|_| component == API_SERVER);
        let dialer = Dialer {
            trust: Some(trust.unwrap_or(&anyone).clone()),
            ..Dialer::default()
        };
        let origin = format!("https://{address}");
        Ok(Box::new(match component {
            CONTROLLER_MANAGER => Health::new(component, url(&origin, "/healthz")?, dialer),
            _ => Health::livez(component, &origin, dialer)?,
        }))
    };
    COMPONENTS.into_iter().map(check).collect()
}

fn find(manifests: &Path, component: &str) -> Result<PathBuf, BadInput> {
    for extension in EXTENSIONS {
        let path = manifests.join(component).with_extension(extension);
        if (path.try_exists()).map_err(|cause| BadInput::in_file(&path, cause))? {
            return Ok(path);
        }
    }
    let cause =
        format!("there is no {component}.yaml; give the static Pods' folder as --manifests");
    Err(BadInput::in_file(manifests, cause))
}

fn listener(containers: &[Container], component: &str, usual: u16) -> Result<SocketAddr, String> {
    let container = (containers.iter().find(|it| it.name == component))
        .or_else(|| containers.iter().find(|it| it.runs(component)))
        .or_else(|| containers.first().filter(|_| containers.len() == 1))
        .ok_or_else(|| format!("no container is named {component} or runs it"))?;
    let port = flag(container, "secure-port", "a port")?.unwrap_or(usual);
    let bound: Option<IpAddr> = flag(container, "bind-address", "an IP address")?;
    let mut address = bound.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    // The advertised address is the one in the certificate. If only kubelet knows it, as with
    // `$(POD_IP)`, loopback serves.
    let advertised = container.flag("advertise-address");
    if address.is_unspecified() && advertised.is_some_and(|it| !it.starts_with('$')) {
        address = flag(container, "advertise-address", "an IP address")?.unwrap_or(address);
    }
    Ok(local(address, port))
}

fn flag<T: FromStr>(container: &Container, name: &str, what: &str) -> Result<Option<T>, String> {
    let text = container.flag(name).filter(|text| !text.is_empty());
    let parse = |text: &str| (text.parse()).map_err(|_| format!("--{name} {text:?} is not {what}"));
    text.map(parse).transpose()
}
