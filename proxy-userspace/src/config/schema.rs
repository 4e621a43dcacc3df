//! The gateway's keys in version `v1`, and the rules that span several of them.
//!
//! Each section is a struct that lists its keys, and a function that makes the settings of them.

use std::collections::HashMap;

use serde::Deserialize;

use super::{
    Fault,
    addresses::{self, Sources, networks},
    drain::{self, DrainKeys},
    error::quoted,
    floating::{self, FloatingKeys},
    key::{Key, List, Text},
    policies::{self, PolicyKeys, TUNNEL_PORT},
    values::{self, positive_duration},
    version,
};
use crate::model::{
    Port, Protocol, ServiceName,
    floating::Floating,
    settings::{Config, DrainSettings, Limits, PortMapping, Service, Timeouts},
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct ConfigKeys {
    pub version: Text,
    services: List<ServiceKeys>,
    drain: Key<DrainKeys>,
    limits: Key<LimitKeys>,
    timeouts: Key<TimeoutKeys>,
    floating: Key<FloatingKeys>,
    policies: List<PolicyKeys>,
}

pub(super) fn config(keys: &ConfigKeys) -> Result<Config, Fault> {
    version::check(&keys.version)?;
    let (count, most) = (keys.services.len(), Config::MAX_SERVICES);
    if count > most {
        return Err(keys.services.too_long(
            format!("{count} Services are over the limit of {most}"),
            "split them among several gateways",
        ));
    }
    let (drain, mut taken) = (drain::settings(&keys.drain)?, Taken::default());
    let services = keys.services.iter();
    let services: Vec<_> =
        Result::from_iter(services.map(|keys| service(keys, &drain, &mut taken)))?;
    drain::check_probe_count(&keys.drain, &services)?;
    let floating = keys.floating.given().map(floating::settings).transpose()?;
    if let Some(floating) = &floating {
        for (keys, service) in keys.services.iter().zip(&services) {
            check_can_float(keys, service, floating)?;
        }
    }
    let policies = keys.policies.given().map(|list| {
        policies::settings(list, floating.as_ref(), |key| {
            name(key, "policy", &mut taken)
        })
    });
    let policies = policies.transpose()?;
    if policies.is_some() {
        for (keys, service) in keys.services.iter().zip(&services) {
            check_spares_tunnel(keys, service)?;
        }
    }
    let is_listen_port = |port| taken.has_port(port) || (policies.is_some() && port == TUNNEL_PORT);
    Ok(Config {
        services,
        drain,
        limits: limits(&keys.limits, is_listen_port, floating.is_some())?,
        timeouts: timeouts(&keys.timeouts)?,
        floating,
        policies,
        tenancy: None,
    })
}

/// The names and listen ports seen so far, each with its line.
#[derive(Default)]
struct Taken {
    names: HashMap<ServiceName, (&'static str, u64)>,
    ports: HashMap<(Protocol, Port), (ServiceName, u64)>,
}

impl Taken {
    fn has_port(&self, port: Port) -> bool {
        let is_taken = |protocol| self.ports.contains_key(&(protocol, port));
        is_taken(Protocol::Tcp) || is_taken(Protocol::Udp)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct ServiceKeys {
    name: Text,
    target: Text,
    ports: List<PortKeys>,
    health_check: Text,
    allow_from: List,
    refuse_after: Text,
    allowed_targets: List,
    via: Text,
    source_address: Key<Sources>,
    max_connections: Text,
    close_idle_after: Text,
}

fn service(
    keys: &Key<ServiceKeys>,
    drain: &DrainSettings,
    taken: &mut Taken,
) -> Result<Service, Fault> {
    let name = name(
        keys.require("name", &keys.name, "orders-db")?,
        "Service",
        taken,
    )?;
    let target = keys.require("target", &keys.target, "192.0.2.10")?;
    let target = target.parse(addresses::target)?;
    let example = "[{listenPort: 10001, targetPort: 5432}]";
    let ports = keys.require("ports", &keys.ports, example)?;
    let via = keys.via.restriction("name an interface")?;
    let close_idle_after = |text: &str| match values::duration_or_never(text)? {
        None if drain.close_idle_after.is_some() => Err(Fault::new(
            "`never` cannot undo drain.closeIdleAfter",
            "write a time longer than drain.deadline",
        )),
        own => Ok(own),
    };
    Ok(Service {
        ports: port_mappings(ports, &name, taken)?,
        health_check: keys.health_check.read(addresses::health_check)?,
        allow_from: networks(&keys.allow_from, "list networks, or write [] for nobody")?,
        target_service: None,
        clients: None,
        refuse_after: keys.refuse_after.read(positive_duration)?,
        allowed_targets: networks(&keys.allowed_targets, "list networks, or write [] for none")?,
        via: via.map(|via| via.parse(values::interface)).transpose()?,
        source_addresses: addresses::sources(&keys.source_address, Some(&target))?,
        max_connections: keys.max_connections.read(values::flow_count)?,
        close_idle_after: keys.close_idle_after.read_or(close_idle_after, None)?,
        name,
        target,
    })
}

fn check_can_float(
    keys: &Key<ServiceKeys>,
    service: &Service,
    floating: &Floating,
) -> Result<(), Fault> {
    if service.allow_from.is_none() {
        let problem = "with `floating` it is required, since the targets' network can reach the \
                       addresses too";
        let cure = "list the clients' networks, as in `allowFrom: [10.0.0.0/8]`";
        return Err(keys.fault(problem, cure).under("allowFrom"));
    }
    floating::check_target(floating, &service.target).map_err(|fault| keys.target.place(fault))?;
    floating::check_sources(floating, &service.source_addresses)
        .map_err(|fault| keys.source_address.place(fault))?;
    for (keys, mapping) in keys.ports.iter().zip(&service.ports) {
        floating::check_listen_port(floating, mapping.listen_port)
            .map_err(|fault| keys.listen_port.place(fault))?;
    }
    Ok(())
}

fn check_spares_tunnel(keys: &Key<ServiceKeys>, service: &Service) -> Result<(), Fault> {
    for (keys, mapping) in keys.ports.iter().zip(&service.ports) {
        if (mapping.protocol, mapping.listen_port) == (Protocol::Udp, TUNNEL_PORT) {
            return Err(keys.listen_port.fault(
                format!("with `policies`, UDP port {TUNNEL_PORT} is the tunnel's"),
                "choose another listenPort; targetPort can stay the same",
            ));
        }
    }
    Ok(())
}

/// Services and policies share their names. `kind` says which of them this is.
fn name(key: &Text, kind: &'static str, taken: &mut Taken) -> Result<ServiceName, Fault> {
    let name = ServiceName::new(key)
        .map_err(|why| key.fault(why.to_string(), "write a short name on one line"))?;
    match taken.names.insert(name.clone(), (kind, key.line())) {
        None => Ok(name),
        Some((other, line)) => Err(key.fault(
            format!("the {other} on line {line} is also named {}", quoted(key)),
            match kind {
                "Service" => "rename one, or list all the ports under one Service",
                _ => "rename one",
            },
        )),
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct PortKeys {
    protocol: Text,
    listen_port: Text,
    target_port: Text,
}

fn port_mappings(
    list: &List<PortKeys>,
    service: &ServiceName,
    taken: &mut Taken,
) -> Result<Vec<PortMapping>, Fault> {
    let most = Config::MAX_PORTS;
    if list.is_empty() {
        let cure = "add one, as in `- listenPort: 5432`";
        return Err(list.fault("the Service has no port", cure));
    }
    if taken.ports.len() + list.len() > most {
        return Err(list.too_long(
            format!("the config is over the limit of {most} ports"),
            "split its Services among several gateways",
        ));
    }
    let mapping = |keys: &Key<PortKeys>| {
        let protocol = keys.protocol.read_or(values::protocol, Protocol::Tcp)?;
        let listen = keys.require("listenPort", &keys.listen_port, "10001")?;
        let listen_port = listen.parse(values::port)?;
        let claim = (service.clone(), listen.line());
        if let Some((owner, line)) = taken.ports.insert((protocol, listen_port), claim) {
            let owner = quoted(owner.as_str());
            return Err(listen.fault(
                format!("{protocol} port {listen_port} already belongs to {owner} on line {line}"),
                "choose another listenPort; targetPort can stay the same",
            ));
        }
        Ok(PortMapping {
            protocol,
            listen_port,
            target_port: keys.target_port.read_or(values::port, listen_port)?,
        })
    };
    list.iter().map(mapping).collect()
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct LimitKeys {
    flows: Text,
    source_ports: Text,
}

fn limits(
    keys: &LimitKeys,
    is_listen_port: impl Fn(Port) -> bool + Copy,
    is_floating: bool,
) -> Result<Limits, Fault> {
    let source_ports = |text: &str| {
        let range = values::port_range(text)?;
        let mut ports = (range.first.get()..=range.last.get()).filter_map(Port::new);
        if ports.all(is_listen_port) {
            return Err(Fault::new(
                format!("every port of {range} is a listen port"),
                "choose a range apart from the listen ports",
            ));
        }
        if is_floating {
            floating::check_source_ports(range, is_listen_port)?;
        }
        Ok(range)
    };
    let flows = |text: &str| values::number(text, Limits::FLOWS);
    Ok(Limits {
        flows: keys.flows.read_or(flows, Limits::default().flows)?,
        source_ports: keys.source_ports.read(source_ports)?,
    })
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct TimeoutKeys {
    tcp_established: Text,
    tcp_handshake: Text,
    tcp_half_closed: Text,
    udp: Text,
}

fn timeouts(keys: &TimeoutKeys) -> Result<Timeouts, Fault> {
    let default = Timeouts::default();
    let time = |key: &Text, default| key.read_or(positive_duration, default);
    Ok(Timeouts {
        tcp_established: time(&keys.tcp_established, default.tcp_established)?,
        tcp_handshake: time(&keys.tcp_handshake, default.tcp_handshake)?,
        tcp_half_closed: time(&keys.tcp_half_closed, default.tcp_half_closed)?,
        udp: time(&keys.udp, default.udp)?,
    })
}
