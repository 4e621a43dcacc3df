//! The API server, controller manager and scheduler, where their static Pod manifests put them.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    str::FromStr,
};

use serde::Deserialize;

use super::{
    BadInput, Check,
    health::{Health, Refused, Skipped, local, url},
    read_object,
};
use crate::{
    k8s::lookup::Pods,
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
/// anew at each start. It alone is shown the credentials of `kubeconfig`, if it asks for any.
pub fn checks(
    manifests: &Path,
    api_trust: Option<Trust>,
    kubeconfig: Option<&Path>,
) -> Result<Vec<Box<dyn Check>>, BadInput> {
    let anyone = Trust::anyone().map_err(BadInput::of)?;
    let dialer = |trust: Option<&Trust>| Dialer {
        trust: Some(trust.unwrap_or(&anyone).clone()),
        ..Dialer::default()
    };
    let check = |(component, usual_port)| -> Result<Box<dyn Check>, BadInput> {
        let path = find(manifests, component)?;
        let manifest: Manifest = read_object(&path, "Pod")?;
        let found = listener(&manifest.spec.containers, component, usual_port);
        let (address, name) = found.map_err(|cause| BadInput::in_file(&path, cause))?;
        if address.port() == 0 {
            let reason = "its --secure-port is 0";
            return Ok(Box::new(Skipped { component, reason }));
        }
        let origin = format!("https://{address}");
        Ok(Box::new(match component {
            API_SERVER => {
                let trust = api_trust
                    .clone()
                    .map(|trust| trust.expecting(&name.to_string()));
                let trust = trust.transpose().map_err(BadInput::of)?;
                let health = Health::livez(component, &origin, dialer(trust.as_ref()))?;
                health.if_refused(match kubeconfig {
                    Some(file) => {
                        let user = Pods::open_at(file, url(&origin, "/")?, trust);
                        Refused::AskAs(user.map_err(BadInput::of)?)
                    }
                    None => Refused::SuggestKubeconfig,
                })
            }
            CONTROLLER_MANAGER => Health::new(component, url(&origin, "/healthz")?, dialer(None)),
            _ => Health::livez(component, &origin, dialer(None))?,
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

/// Where the component is asked, and the address that its certificate is for.
fn listener(
    containers: &[Container],
    component: &str,
    usual: u16,
) -> Result<(SocketAddr, IpAddr), String> {
    let container = (containers
        .iter()
        .find(|container| container.name == component))
    .or_else(|| {
        containers
            .iter()
            .find(|container| container.runs(component))
    })
    .or_else(|| containers.first().filter(|_| containers.len() == 1))
    .ok_or_else(|| format!("no container is named {component} or runs it"))?;
    let port = flag(container, "secure-port", "a port")?.unwrap_or(usual);
    let bound: Option<IpAddr> = flag(container, "bind-address", "an IP address")?;
    let bound = bound.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    let address = local(bound, port);
    // The advertised address is the one in the certificate, unless only kubelet knows it, as with
    // `$(POD_IP)`. It is never dialled, since another node may hold it.
    let advertised = container.flag("advertise-address");
    let mut name = None;
    if bound.is_unspecified() && advertised.is_some_and(|address| !address.starts_with('$')) {
        name = flag::<IpAddr>(container, "advertise-address", "an IP address")?;
    }
    Ok((
        address,
        name.filter(|address| !address.is_unspecified())
            .unwrap_or(address.ip()),
    ))
}

fn flag<T: FromStr>(container: &Container, name: &str, what: &str) -> Result<Option<T>, String> {
    let text = container.flag(name).filter(|text| !text.is_empty());
    let parse = |text: &str| (text.parse()).map_err(|_| format!("--{name} {text:?} is not {what}"));
    text.as_deref().map(parse).transpose()
}
