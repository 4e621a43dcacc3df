//! Reads requests and groups from the resources. The gateway's own loader judges their values, so
//! nothing gets into a config that a gateway would refuse.

use std::{collections::HashSet, net::IpAddr, num::NonZeroU32, time::Duration};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::request::{Group, Request, RequestedPort, backing_name};
use crate::{
    config,
    model::{
        Port, ServiceName,
        settings::{Config, Service},
    },
    operator::api::{Client, EgressService, GroupType, ProxyClass, ProxyGroup, ServicePort},
};

/// Long enough for a new Pod to be admitted before its repeated SYN is refused.
const REFUSE_AFTER: Duration = Duration::from_secs(3);

/// `home` is the operator's namespace. `None` for what no API server would have stored.
pub fn request(resource: &EgressService, home: &str) -> Option<Request> {
    let (namespace, spec) = (resource.namespace()?, &resource.spec);
    let key = ServiceName::new(&format!("{namespace}/{}", resource.name_any())).ok()?;
    let own = [Client::Namespace {
        namespace: namespace.clone(),
    }];
    let (mut clients, mut networks) = (Vec::new(), Vec::new());
    for client in spec.allow_from.as_deref().unwrap_or(&own) {
        match client {
            Client::Namespace { namespace } if clients.contains(namespace) => {}
            Client::Namespace { namespace } => clients.push(namespace.clone()),
            other => networks.push(other),
        }
    }
    let mut request = Request {
        backing: backing_name(key.as_str()),
        key,
        namespace,
        owner: resource.controller_owner_ref(&())?,
        generation: resource.metadata.generation.unwrap_or_default(),
        group: spec.proxy_group.clone(),
        ports: spec.ports.iter().map(port).collect::<Option<_>>()?,
        clients,
        settings: Err(String::new()),
    };
    let (backing, health) = (&request.backing, request.health_port());
    let mut entry = json!({
        "name": request.key,
        "target": spec.target,
        "ports": [{"listenPort": 1}],
        "healthCheck": format!("http://{backing}.{home}.svc:{health}/healthz"),
        "allowFrom": networks,
        "maxConnections": spec.max_connections,
    });
    for (key, value) in [("via", &spec.via), ("sourceAddress", &spec.source_address)] {
        if let Some(value) = value {
            entry[key] = json!(value);
        }
    }
    request.settings = settings(&request, entry);
    Some(request)
}

fn port(port: &ServicePort) -> Option<RequestedPort> {
    let default = || format!("{}-{}", port.protocol, port.port).to_lowercase();
    Some(RequestedPort {
        name: port.name.clone().unwrap_or_else(default),
        protocol: port.protocol,
        port: port.port,
        target_port: Port::new(port.target_port.unwrap_or(port.port))?,
    })
}

fn settings(request: &Request, entry: Value) -> Result<Service, String> {
    let mut names = HashSet::new();
    if let Some(port) = request.ports.iter().find(|it| !names.insert(&it.name)) {
        return Err(format!("ports: two are named {}; rename one", port.name));
    }
    let mut service = load(json!({"version": "v1", "services": [entry]}))?
        .services
        .remove(0);
    service.ports.clear();
    service.refuse_after = (!request.clients.is_empty()).then_some(REFUSE_AFTER);
    Ok(service)
}

fn load(config: Value) -> Result<Config, String> {
    config::parse("spec", config.to_string().as_bytes()).map_err(|error| {
        // The line and the place in a config mean nothing to the resource's author.
        let text = error.to_string();
        text.split_once("services[0].")
            .map_or(&*text, |it| it.1)
            .to_owned()
    })
}

/// `before` is the base of its last config, which stands in for what cannot be read now.
pub fn group<'a>(
    resource: &ProxyGroup,
    class: Option<&ProxyClass>,
    before: &Config,
    pods: impl IntoIterator<Item = &'a Pod>,
) -> Group {
    let spec = &resource.spec;
    let flows = match class {
        None if spec.proxy_class.is_some() => Some(before.limits.flows),
        class => class.and_then(|it| it.spec.flows),
    };
    let base = load(json!({"version": "v1", "drain": spec.drain, "limits": {"flows": flows}}));
    let network = |text: &String| {
        text.parse()
            .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
            .ok()
    };
    // A network that cannot be read allows nothing.
    let networks = |list: &Vec<String>| {
        list.iter()
            .filter_map(network)
            .map(|it| it.trunc())
            .collect()
    };
    let ips = pods
        .into_iter()
        .flat_map(|it| &it.status)
        .flat_map(|it| it.pod_ips.iter().flatten());
    Group {
        name: resource.name_any(),
        host_network: spec.host_network,
        base: base.unwrap_or_else(|_| before.clone()),
        allowed_namespaces: spec.allowed_namespaces.clone(),
        allowed_targets: spec.allowed_targets.as_ref().map(networks),
        max_connections: spec.max_connections.and_then(NonZeroU32::new),
        unfit: (spec.r#type != GroupType::Egress)
            .then(|| format!("is of type {}, not egress", spec.r#type.as_str())),
        addresses: ips.filter_map(|it| it.ip.parse().ok()).collect(),
    }
}
