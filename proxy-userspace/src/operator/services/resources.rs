//! Reads requests and groups from the resources. The gateway's own loader judges their values, so
//! nothing gets into a config that a gateway would refuse.

use std::{collections::HashSet, net::IpAddr, num::NonZeroU32, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{self as k8s, Pod};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::{
    limits,
    request::{Group, Request, RequestedPort, cluster_service_name},
    topology::Topology,
};
use crate::{
    config,
    model::{
        Port, Protocol, ServiceName,
        settings::{Config, Service},
        tenancy::{Clients, Tenancy},
    },
    operator::{
        api::{
            Client, ClientPods, EgressService, GroupType, IngressService, NotReady, ProxyClass,
            ProxyGroup, ServicePort, ServiceType,
        },
        external,
    },
};

/// kubelet shows a Pod's address only once its containers have started and their hooks have run.
const REFUSE_AFTER: Duration = Duration::from_secs(60);

/// `home` is the operator's namespace. `None` for what no API server would have stored.
pub fn egress(resource: &EgressService, home: &str) -> Option<Request> {
    let spec = &resource.spec;
    let mut request = blank(resource, '/', &spec.proxy_group, &spec.ports)?;
    let own = [Client::Pods(ClientPods::default())];
    let (mut clients, mut networks) = (Vec::new(), Vec::new());
    let mut selectors = Vec::new();
    for (n, client) in spec
        .allow_from
        .as_deref()
        .unwrap_or(&own)
        .iter()
        .enumerate()
    {
        match client {
            Client::Pods(pods) => {
                let namespace = pods.namespace.as_ref().unwrap_or(&request.namespace);
                match &pods.pod_selector {
                    Some(selector) => selectors.push((n, selector)),
                    None if clients.contains(namespace) => {}
                    None => clients.push(namespace.clone()),
                }
            }
            other => networks.push(other),
        }
    }
    let entry = json!({
        "target": spec.target,
        "allowFrom": networks,
        "maxConnections": spec.max_connections,
        "via": spec.via,
        "sourceAddress": spec.source_address,
    });
    let checked = selectors.iter().try_for_each(|(n, selector)| {
        let invalid = |why| NotReady::new("Invalid", format!("allowFrom[{n}].podSelector.{why}"));
        selector.check().map_err(invalid)
    });
    request.selects_pods = !selectors.is_empty();
    request.settings = checked.and_then(|()| settings(&request, home, entry));
    if let Ok(service) = &mut request.settings
        && (request.selects_pods || !clients.is_empty())
    {
        service.refuse_after = Some(REFUSE_AFTER);
        service.clients = (!clients.is_empty()).then(|| Clients {
            namespaces: clients,
            networks: service.allow_from.clone().unwrap_or_default(),
        });
    }
    Some(request)
}

/// `service` is the one that the resource names, if it exists.
pub fn ingress(
    resource: &IngressService,
    service: Option<&k8s::Service>,
    home: &str,
) -> Option<Request> {
    let spec = &resource.spec;
    let offered = service.into_iter().flat_map(external::ports);
    let offered = Vec::from_iter(offered.filter_map(|port| {
        Some(ServicePort {
            name: None,
            protocol: Protocol::parse(port.protocol.as_deref()?)?,
            port: port.port.try_into().ok()?,
            target_port: None,
        })
    }));
    // One that was stored without ports keeps those that it has published, and gains none.
    let published = || resource.status.iter().flat_map(|status| &status.entrances);
    let mut kept = offered.clone();
    kept.retain(|port| {
        published().any(|open| (open.protocol, open.port) == (port.protocol, port.port))
    });
    let ports = spec.ports.as_ref().unwrap_or(&kept);
    let mut request = blank(resource, ':', &spec.proxy_group, ports)?;
    let name = format!("Service {}/{}", request.namespace, spec.service);
    let is_offered = |asked: &&RequestedPort| {
        let wanted = (asked.protocol, asked.target_port.get());
        offered
            .iter()
            .any(|port| (port.protocol, port.port) == wanted)
    };
    let invalid = |why: &str| Err(NotReady::new("Invalid", format!("{name} {why}")));
    let address = service.map(|service| {
        let text = service.spec.as_ref()?.cluster_ip.as_ref()?;
        text.parse::<IpAddr>().ok()
    });
    request.settings = match (address, request.ports.iter().find(|port| !is_offered(port))) {
        // Its old address may be another team's by now, so nothing is kept.
        (None, _) => Err(NotReady::new(
            "ServiceNotFound",
            format!("there is no {name}"),
        )),
        (Some(None), _) => {
            invalid("has no ClusterIP; name one that is neither headless nor an alias")
        }
        (_, Some(port)) => invalid(&format!(
            "has no {} port {}",
            port.protocol, port.target_port
        )),
        _ if ports.is_empty() => invalid("has no port that is published; set spec.ports"),
        (Some(Some(target)), None) => {
            let entry = json!({
                "target": target,
                "allowFrom": spec.allow_from,
                "maxConnections": spec.max_connections,
            });
            settings(&request, home, entry).map(|service| Service {
                target_service: Some(spec.service.clone()),
                ..service
            })
        }
    };
    Some(request)
}

/// As yet without clients and settings.
fn blank(
    resource: &impl Resource<DynamicType = ()>,
    separator: char,
    group: &str,
    ports: &[ServicePort],
) -> Option<Request> {
    let namespace = resource.namespace()?;
    let key = ServiceName::new(&format!("{namespace}{separator}{}", resource.name_any())).ok()?;
    Some(Request {
        cluster_service: cluster_service_name(key.as_str()),
        key,
        namespace,
        owner: resource.controller_owner_ref(&())?,
        generation: resource.meta().generation.unwrap_or_default(),
        group: group.to_owned(),
        ports: ports.iter().map(port).collect::<Option<_>>()?,
        selects_pods: false,
        settings: Err(NotReady::new("Invalid", "")),
    })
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

fn settings(request: &Request, home: &str, mut entry: Value) -> Result<Service, NotReady> {
    let mut names = HashSet::new();
    if let Some(port) = request.ports.iter().find(|port| !names.insert(&port.name)) {
        let why = format!("ports: two are named {}; rename one", port.name);
        return Err(NotReady::new("Invalid", why));
    }
    let (cluster_service, health) = (&request.cluster_service, request.health_port());
    entry["name"] = json!(request.key);
    entry["ports"] = json!([{"listenPort": 1}]);
    entry["healthCheck"] = format!("http://{cluster_service}.{home}.svc:{health}/healthz").into();
    let config = load(json!({"version": "v1", "services": [entry]})).map_err(|error| {
        // The line and the place in a config mean nothing to the resource's author.
        NotReady::new(
            "Invalid",
            error.placeless().trim_start_matches("services[0]."),
        )
    });
    let mut service = config?.services.remove(0);
    service.ports.clear();
    Ok(service)
}

pub fn load(config: Value) -> Result<Config, config::Error> {
    config::parse("spec", config.to_string().as_bytes())
}

/// `before` is its last config, which stands in for what cannot be read now.
pub fn group(
    resource: &ProxyGroup,
    class: Option<&ProxyClass>,
    before: &Config,
    pods: &[Arc<Pod>],
    (topology, cluster_domain): (&Topology, &str),
) -> Group {
    let spec = &resource.spec;
    let flows = match class {
        None if spec.proxy_class.is_some() => Some(before.limits.flows),
        class => class.and_then(|class| class.spec.flows),
    };
    let base = load(json!({"version": "v1", "drain": spec.drain, "limits": {"flows": flows}}));
    // An entry that cannot be read is one that no target can match.
    let rules = |list: &Vec<String>| {
        Vec::from_iter(list.iter().filter_map(|text| config::target_rule(text)))
    };
    let allowed_targets = spec.allowed_targets.as_ref().map(rules);
    let mut internal_targets = allowed_targets.clone().unwrap_or_default();
    internal_targets.retain(|rule| limits::names_the_inside(rule, cluster_domain));
    let egress_rules = (spec.r#type == GroupType::Egress).then(|| Tenancy {
        denied_targets: rules(&spec.denied_targets),
        cluster_networks: topology.all.clone(),
        internal_targets,
        untranslated_networks: match spec.host_network {
            true => topology.cluster_ips.clone(),
            false => Default::default(),
        },
    });
    let statuses = pods.iter().flat_map(|pod| &pod.status);
    let ips = statuses.flat_map(|status| status.pod_ips.iter().flatten());
    Group {
        name: resource.name_any(),
        kind: spec.r#type,
        host_network: spec.host_network,
        base: Config {
            tenancy: Some(egress_rules.unwrap_or_default()),
            ..base.unwrap_or_else(|_| Config {
                services: Vec::new(),
                drain: before.drain.clone(),
                floating: None,
                policies: None,
                tenancy: None,
                ..*before
            })
        },
        allowed_namespaces: spec.allowed_namespaces.clone(),
        allowed_targets,
        grants: spec.grants.clone(),
        has_balancer: spec.service_type() == ServiceType::LoadBalancer,
        protocols: spec
            .service
            .as_ref()
            .and_then(|service| service.protocols.clone()),
        max_connections: spec.max_connections.and_then(NonZeroU32::new),
        sees_clients: spec.is_local(),
        addresses: ips.filter_map(|entry| entry.ip.parse().ok()).collect(),
        floating_addresses: spec.floating_addresses(),
        announce: spec.announce.clone(),
        allows_policies: spec.allow_policies,
    }
}
