//! The two Services of a request. The one in the team's namespace is an alias (`ExternalName`) of a
//! ClusterIP Service that selects the group's Pods, so Kubernetes alone writes the EndpointSlices.
//! With floating addresses it has no selector, and the operator writes its `slices`.
//! Ingress has its `external_ports` in place of the alias.

use std::net::IpAddr;

use k8s_openapi::{api::core::v1::Service, apimachinery::pkg::util::intstr::IntOrString};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    allocator::Claim,
    request::{Request, RequestedPort, cluster_service_name, kind_of},
    rotation, slices,
};
use crate::{
    model::{Port, Protocol},
    operator::{Settings, cache::is_ours, names},
};

/// The annotation that holds the key of the resource.
const SERVES: &str = "outfall.dev/serves";
/// The one that holds the floating addresses that a ClusterIP Service leads to.
const ADDRESSES: &str = "outfall.dev/addresses";

/// What a ClusterIP Service leads to.
#[derive(Clone, Hash)]
pub enum Endpoints {
    Pods {
        /// Only those that are in its [`rotation`].
        is_narrow: bool,
        /// The name of their port that its health port leads to.
        health: &'static str,
    },
    /// They serve only listen ports, so it has no health port.
    Floating(Vec<IpAddr>),
}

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

/// No owner reference can cross namespaces, so it is swept instead.
pub fn cluster_service(
    request: &Request,
    listen_ports: &[Port],
    endpoints: &Endpoints,
    settings: &Settings,
) -> Value {
    let ports = request.ports.iter().zip(listen_ports);
    let mut ports = Vec::from_iter(ports.map(|(asked, listen)| port(asked, listen.get())));
    let mut annotations = json!({SERVES: request.key});
    let mut spec = json!({"type": "ClusterIP", "ipFamilyPolicy": "PreferDualStack"});
    match endpoints {
        Endpoints::Pods { is_narrow, health } => {
            spec["selector"] = json!(names::selector(&request.group));
            if *is_narrow {
                spec["selector"][rotation::label(&request.cluster_service)] =
                    rotation::VALUE.into();
            }
            let port = request.health_port();
            ports.push(
                json!({"name": "health", "protocol": "TCP", "port": port, "targetPort": health}),
            );
        }
        Endpoints::Floating(addresses) => {
            let texts = Vec::from_iter(addresses.iter().map(IpAddr::to_string));
            annotations[ADDRESSES] = texts.join(",").into();
            // A ClusterIP of the other family would refuse whoever found it in DNS.
            if let [family] = slices::families(addresses)[..] {
                spec["ipFamilyPolicy"] = "SingleStack".into();
                spec["ipFamilies"] = json!([family]);
            }
        }
    }
    spec["ports"] = ports.into();
    let component = format!("{}-service", kind_of(request.key.as_str()).as_str());
    json!({
        "metadata": {
            "name": request.cluster_service,
            "namespace": settings.namespace,
            "labels": {"app.kubernetes.io/component": component, names::GROUP: request.group},
            "annotations": annotations,
        },
        "spec": spec,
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
    /// With none, it leads to the group's Pods.
    pub floating_addresses: Vec<IpAddr>,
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
        let floating = cluster_service.annotations().get(ADDRESSES);
        let floating = floating.filter(|_| spec.selector.is_none());
        let labels = (spec.selector.as_ref()).or(floating.map(|_| cluster_service.labels()));
        let texts = floating.into_iter().flat_map(|list| list.split(','));
        Self {
            group: labels.and_then(|labels| labels.get(names::GROUP).cloned()),
            floating_addresses: texts.filter_map(|text| text.parse().ok()).collect(),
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
