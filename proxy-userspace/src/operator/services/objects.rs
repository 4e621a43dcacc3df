//! The two Services of a request. The one in the team's namespace is an alias (`ExternalName`) of a
//! ClusterIP Service that selects the group's Pods, so Kubernetes alone writes the EndpointSlices.
//! Ingress has its `external_ports` in place of the alias.

use std::net::IpAddr;

use k8s_openapi::{api::core::v1::Service, apimachinery::pkg::util::intstr::IntOrString};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    allocator::Claim,
    request::{Request, RequestedPort, cluster_service_name, kind_of},
    rotation,
};
use crate::{
    model::{Port, Protocol},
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

pub fn alias(request: &Request, settings: &Settings) -> Value {
    json!({
        "metadata": {
            "name": request.owner.name,
            "namespace": request.namespace,
            "annotations": {SERVES: request.key},
            "ownerReferences": [request.owner],
        },
        "spec": {
            "type": "ExternalName",
            "externalName": host(&settings.namespace, &request.cluster_service, settings),
            "ports": Vec::from_iter(request.ports.iter().map(|asked| port(asked, asked.port))),
        },
    })
}

/// No owner reference can cross namespaces, so it is swept instead. One that `is_narrow` selects
/// only the proxies that are in its [`rotation`].
pub fn cluster_service(
    request: &Request,
    listen_ports: &[Port],
    is_narrow: bool,
    health: &str,
    settings: &Settings,
) -> Value {
    let mut selector = names::selector(&request.group);
    selector.extend(is_narrow.then(|| {
        (
            rotation::label(&request.cluster_service),
            rotation::VALUE.into(),
        )
    }));
    let own = request
        .ports
        .iter()
        .zip(listen_ports)
        .map(|(asked, listen)| port(asked, listen.get()));
    let health = json!({"name": "health", "protocol": "TCP", "port": request.health_port(), "targetPort": health});
    let component = format!("{}-service", kind_of(request.key.as_str()).as_str());
    json!({
        "metadata": {
            "name": request.cluster_service,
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
    let is_alias = key.split_once('/') == Some((namespace, name));
    (is_alias || is_cluster_service(service, home)).then_some(key)
}

pub fn is_cluster_service(service: &Service, home: &str) -> bool {
    let key = service.annotations().get(SERVES);
    service.metadata.namespace.as_deref() == Some(home)
        && is_ours(service)
        && key.is_some_and(|key| service.metadata.name == Some(cluster_service_name(key)))
}

/// Whether a Service with the name of the request's alias is that alias.
pub fn is_alias(service: &Service, request: &Request) -> bool {
    let serves = service.annotations().get(SERVES).map(String::as_str);
    is_ours(service)
        && (serves == Some(request.key.as_str()) || resolves_to_request(service, request))
}

pub fn resolves_to_request(alias: &Service, request: &Request) -> bool {
    let name = alias
        .spec
        .as_ref()
        .and_then(|spec| spec.external_name.as_ref());
    name.is_some_and(|host| host.split('.').next() == Some(&request.cluster_service))
}

/// Where a ClusterIP Service leads now.
#[derive(Debug, Default)]
pub struct Route {
    pub group: Option<String>,
    pub ports: Vec<(Claim, Port)>,
    pub cluster_ip: Option<IpAddr>,
}

impl Route {
    pub fn of(cluster_service: &Service) -> Self {
        let Some(spec) = &cluster_service.spec else {
            return Self::default();
        };
        let ports = spec.ports.iter().flatten().filter_map(|port| {
            let IntOrString::Int(listen) = port.target_port.as_ref()? else {
                return None;
            };
            let claim = Claim {
                owner: cluster_service.name_any(),
                protocol: Protocol::parse(port.protocol.as_deref()?)?,
                port: port.port.try_into().ok()?,
            };
            Some((claim, Port::new((*listen).try_into().ok()?)?))
        });
        Self {
            group: spec
                .selector
                .as_ref()
                .and_then(|selector| selector.get(names::GROUP).cloned()),
            ports: ports.collect(),
            cluster_ip: spec.cluster_ip.as_ref().and_then(|text| text.parse().ok()),
        }
    }

    pub fn is_as_asked(&self, request: &Request, listen_ports: &[Port]) -> bool {
        let asked = request
            .ports
            .iter()
            .map(|port| request.claim(port))
            .zip(listen_ports.iter().copied());
        self.group.as_ref() == Some(&request.group) && asked.eq(self.ports.iter().cloned())
    }
}
