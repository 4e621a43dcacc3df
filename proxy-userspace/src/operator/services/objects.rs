//! The two Services of a request. The *front* has its name and is an alias of the *backing*, a
//! ClusterIP that selects the group's Pods. So Kubernetes alone writes the EndpointSlices. Ingress
//! has its `entrances` in place of a front.

use std::net::IpAddr;

use k8s_openapi::{api::core::v1::Service, apimachinery::pkg::util::intstr::IntOrString};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    ledger::{self, Claim},
    request::{Request, RequestedPort, backing_name, kind_of},
    rotation,
};
use crate::{
    model::Port,
    operator::{Settings, cache::is_ours, names},
};

/// The annotation that holds the key of the resource.
const SERVES: &str = "outfall.dev/serves";

pub fn host(namespace: &str, name: &str, settings: &Settings) -> String {
    format!(
        "{name}.{namespace}.svc.{}",
        settings.cluster_domain.trim_end_matches('.')
    )
}

fn port(port: &RequestedPort, target: u16) -> Value {
    json!({"name": port.name, "protocol": port.protocol, "port": port.port, "targetPort": target})
}

pub fn front(request: &Request, settings: &Settings) -> Value {
    json!({
        "metadata": {
            "name": request.owner.name,
            "namespace": request.namespace,
            "annotations": {SERVES: request.key},
            "ownerReferences": [request.owner],
        },
        "spec": {
            "type": "ExternalName",
            "externalName": host(&settings.namespace, &request.backing, settings),
            "ports": Vec::from_iter(request.ports.iter().map(|it| port(it, it.port))),
        },
    })
}

/// No owner reference can cross namespaces, so it is swept instead. One that `is_narrow` selects
/// only the proxies that are in its [`rotation`].
pub fn backing(
    request: &Request,
    listen_ports: &[Port],
    is_narrow: bool,
    health: &str,
    settings: &Settings,
) -> Value {
    let mut selector = names::selector(&request.group);
    selector.extend(is_narrow.then(|| (rotation::label(&request.backing), rotation::VALUE.into())));
    let own = request
        .ports
        .iter()
        .zip(listen_ports)
        .map(|(it, listen)| port(it, listen.get()));
    let health = json!({"name": "health", "protocol": "TCP", "port": request.health_port(), "targetPort": health});
    let component = format!("{}-service", kind_of(request.key.as_str()).as_str());
    json!({
        "metadata": {
            "name": request.backing,
            "namespace": settings.namespace,
            "labels": {"app.kubernetes.io/component": component, names::GROUP: request.group},
            "annotations": {SERVES: request.key},
        },
        "spec": {
            "type": "ClusterIP",
            "ipFamilyPolicy": "PreferDualStack",
            "selector": selector,
            "ports": Vec::from_iter(own.chain([health])),
        },
    })
}

/// The resource that a Service was made for. A copy under another name was made for none.
pub fn served_by<'a>(service: &'a Service, home: &str) -> Option<&'a str> {
    let key = service
        .annotations()
        .get(SERVES)
        .filter(|_| is_ours(service))?;
    let (namespace, name) = (
        service.metadata.namespace.as_deref()?,
        service.metadata.name.as_deref()?,
    );
    let is_front = key.split_once('/') == Some((namespace, name));
    (is_front || is_backing(service, home)).then_some(key)
}

pub fn is_backing(service: &Service, home: &str) -> bool {
    let key = service.annotations().get(SERVES);
    service.metadata.namespace.as_deref() == Some(home)
        && is_ours(service)
        && key.is_some_and(|key| service.metadata.name == Some(backing_name(key)))
}

/// Whether a Service with the name of the request's front is that front.
pub fn is_front(service: &Service, request: &Request) -> bool {
    let serves = service.annotations().get(SERVES).map(String::as_str);
    is_ours(service) && (serves == Some(request.key.as_str()) || is_alias(service, request))
}

pub fn is_alias(front: &Service, request: &Request) -> bool {
    let alias = front.spec.as_ref().and_then(|it| it.external_name.as_ref());
    alias.is_some_and(|it| it.split('.').next() == Some(&request.backing))
}

/// Where a backing Service leads now.
#[derive(Debug, Default)]
pub struct Route {
    pub group: Option<String>,
    pub ports: Vec<(Claim, Port)>,
    pub cluster_ip: Option<IpAddr>,
}

impl Route {
    pub fn of(backing: &Service) -> Self {
        let Some(spec) = &backing.spec else {
            return Self::default();
        };
        let ports = spec.ports.iter().flatten().filter_map(|it| {
            let IntOrString::Int(listen) = it.target_port.as_ref()? else {
                return None;
            };
            let claim = Claim {
                owner: backing.name_any(),
                protocol: ledger::protocol(it.protocol.as_deref()?)?,
                port: it.port.try_into().ok()?,
            };
            Some((claim, Port::new((*listen).try_into().ok()?)?))
        });
        Self {
            group: spec
                .selector
                .as_ref()
                .and_then(|it| it.get(names::GROUP).cloned()),
            ports: ports.collect(),
            cluster_ip: spec.cluster_ip.as_ref().and_then(|it| it.parse().ok()),
        }
    }

    pub fn is_as_asked(&self, request: &Request, listen_ports: &[Port]) -> bool {
        let asked = request
            .ports
            .iter()
            .map(|it| request.claim(it))
            .zip(listen_ports.iter().copied());
        self.group.as_ref() == Some(&request.group) && asked.eq(self.ports.iter().cloned())
    }
}
