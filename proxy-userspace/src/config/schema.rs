//! The keys of version `v1`, their defaults, and the rules that span several of them.

use std::{collections::HashMap, time::Duration};

use ipnet::IpNet;

use super::{
    Fault, addresses,
    cursor::{Cursor, Fields},
    drain,
    error::quoted,
    tenancy,
    tree::Shape,
    values,
};
use crate::model::{
    Port, Protocol, ServiceName,
    settings::{Config, DrainSettings, Limits, PortMapping, Service, Timeouts},
};

pub(super) const VERSION: &str = "v1";

pub(super) fn config(root: Cursor<'_>) -> Result<Config, Fault> {
    let fields = versioned(
        root.clone(),
        &["version", "services", "drain", "limits", "timeouts"],
    )?;
    let mut config = Config::default();
    let drain_section = fields.optional("drain")?;
    if let Some(value) = &drain_section {
        config.drain = drain::settings(value)?;
    }
    if let Some(value) = fields.optional("timeouts")? {
        config.timeouts = timeouts(&value)?;
    }
    let mut taken = Taken::default();
    if let Some(value) = fields.optional("services")? {
        config.services = services(&value, &config.drain, &mut taken)?;
    }
    if let Some(value) = &drain_section {
        drain::check_cost(value, &config)?;
    }
    if let Some(value) = fields.optional("limits")? {
        config.limits = limits(&value, &taken)?;
    }
    tenancy::extend(&root, &mut config)?;
    Ok(config)
}

/// The keys that this build is to read, which must be among the `known`.
pub(super) fn versioned<'a>(root: Cursor<'a>, known: &[&str]) -> Result<Fields<'a>, Fault> {
    let fields = section(root)?.fields(known)?;
    if let Some(version) = fields.optional("version")?
        && !is_ours(&version)
    {
        return Err(version.fault("the `v1` section names another version", "remove this key"));
    }
    Ok(fields)
}

/// The root, or its `v1` section when the root is of a version that this build does not know.
fn section(root: Cursor<'_>) -> Result<Cursor<'_>, Fault> {
    if matches!(root.shape(), Shape::Blank) {
        return Err(root.fault("the config is empty", "begin it with `version: v1`"));
    }
    let fields = root.any_fields()?;
    if fields.written("version")?.is_none() {
        if let Some(kind) = fields.written("apiVersion")? {
            let cure = "give the config itself, which begins with `version: v1`";
            return Err(kind.fault("this is a Kubernetes manifest", cure));
        }
        if let Some(near) = fields.misspelled("version") {
            return Err(near.fault("unknown key", "did you mean `version`?"));
        }
    }
    let version = fields.required("version", VERSION)?;
    match (is_ours(&version), fields.written(VERSION)?) {
        (true, None) => Ok(root),
        (false, Some(section)) => Ok(section),
        (true, Some(section)) => Err(section.fault(
            "a `v1` section stands beside `version: v1`",
            "move its keys to the root, or give the root its newer version",
        )),
        (false, None) => Err(version.fault(
            format!("version {} is unknown", quoted(version.text()?)),
            "write `version: v1`, or add a `v1` section for this release to read",
        )),
    }
}

fn is_ours(version: &Cursor<'_>) -> bool {
    matches!(version.shape(), Shape::Text(text) if text.trim().eq_ignore_ascii_case(VERSION))
}

/// The names and listen ports seen so far, each with its line.
#[derive(Default)]
struct Taken {
    names: HashMap<ServiceName, u32>,
    ports: HashMap<(Protocol, Port), (ServiceName, u32)>,
}

fn services(
    list: &Cursor<'_>,
    drain: &DrainSettings,
    taken: &mut Taken,
) -> Result<Vec<Service>, Fault> {
    let items = list.items()?;
    if items.len() > Config::MAX_SERVICES {
        let (count, most) = (items.len(), Config::MAX_SERVICES);
        return Err(list.fault(
            format!("{count} Services are over the limit of {most}"),
            "split them among several gateways",
        ));
    }
    items.map(|item| service(&item, drain, taken)).collect()
}

fn service(item: &Cursor<'_>, drain: &DrainSettings, taken: &mut Taken) -> Result<Service, Fault> {
    let fields = item.fields(&[
        "name",
        "target",
        "ports",
        "healthCheck",
        "allowFrom",
        "refuseAfter",
        "allowedTargets",
        "via",
        "sourceAddress",
        "maxConnections",
        "closeIdleAfter",
    ])?;
    let name = name(&fields.required("name", "orders-db")?, taken)?;
    let target = fields.required("target", "192.0.2.10")?;
    let ports = fields.required("ports", "[{listenPort: 10001, targetPort: 5432}]")?;
    let allow_from = networks(
        &fields,
        "allowFrom",
        "list networks, or write [] for nobody",
    )?;
    let allowed_targets = networks(
        &fields,
        "allowedTargets",
        "list networks, or write [] for none",
    )?;
    let via = restriction(&fields, "via", "name an interface")?;
    let sources = restriction(
        &fields,
        "sourceAddress",
        "write one of the proxy's addresses",
    )?;
    let target = target.read(addresses::target)?;
    let sources = sources.map(|value| addresses::sources(&value, &target));
    Ok(Service {
        target,
        source_addresses: sources.transpose()?.unwrap_or_default(),
        ports: port_mappings(&ports, &name, taken)?,
        health_check: fields.read("healthCheck", addresses::health_check)?,
        allow_from,
        clients: None,
        refuse_after: fields.read("refuseAfter", values::positive_duration)?,
        allowed_targets,
        via: via.map(|via| via.read(values::interface)).transpose()?,
        max_connections: fields.read("maxConnections", values::flow_count)?,
        close_idle_after: own_close_idle_after(&fields, drain)?,
        name,
    })
}

fn name(value: &Cursor<'_>, taken: &mut Taken) -> Result<ServiceName, Fault> {
    let name = ServiceName::new(value.text()?)
        .map_err(|why| value.fault(why.to_string(), "write a short name on one line"))?;
    match taken.names.insert(name.clone(), value.line()) {
        None => Ok(name),
        Some(line) => Err(value.fault(
            format!(
                "the Service on line {line} is also named {}",
                quoted(name.as_str())
            ),
            "rename one, or list all the ports under one Service",
        )),
    }
}

/// A key that restricts traffic. Left blank, as by an unset template variable, it must not be
/// taken to allow everything.
fn restriction<'a>(
    fields: &Fields<'a>,
    key: &str,
    cure: &str,
) -> Result<Option<Cursor<'a>>, Fault> {
    match fields.written(key)? {
        Some(value) if matches!(value.shape(), Shape::Blank) => Err(value.fault(
            "the key has no value",
            format!("{cure}; remove the key for no restriction"),
        )),
        _ => fields.optional(key),
    }
}

fn networks(fields: &Fields<'_>, key: &str, cure: &str) -> Result<Option<Vec<IpNet>>, Fault> {
    let read = |list: Cursor<'_>| {
        list.items()?
            .map(|item| item.read(addresses::network))
            .collect()
    };
    restriction(fields, key, cure)?.map(read).transpose()
}

fn own_close_idle_after(
    fields: &Fields<'_>,
    drain: &DrainSettings,
) -> Result<Option<Duration>, Fault> {
    let own = fields.read("closeIdleAfter", |text| {
        match values::duration_or_never(text)? {
            None if drain.close_idle_after.is_some() => Err(Fault::new(
                "`never` cannot undo drain.closeIdleAfter",
                "write a time longer than drain.deadline",
            )),
            own => Ok(own),
        }
    })?;
    Ok(own.flatten())
}

fn port_mappings(
    list: &Cursor<'_>,
    service: &ServiceName,
    taken: &mut Taken,
) -> Result<Vec<PortMapping>, Fault> {
    let items = list.items()?;
    if items.len() == 0 {
        return Err(list.fault(
            "the Service has no port",
            "add one, as in `- listenPort: 5432`",
        ));
    }
    if taken.ports.len() + items.len() > Config::MAX_PORTS {
        return Err(list.fault(
            format!(
                "the config is over the limit of {} ports",
                Config::MAX_PORTS
            ),
            "split its Services among several gateways",
        ));
    }
    let mapping = |item: Cursor<'_>| {
        let fields = item.fields(&["protocol", "listenPort", "targetPort"])?;
        let protocol = fields
            .read("protocol", values::protocol)?
            .unwrap_or(Protocol::Tcp);
        let listen = fields.required("listenPort", "10001")?;
        let listen_port = listen.read(values::port)?;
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
            target_port: fields
                .read("targetPort", values::port)?
                .unwrap_or(listen_port),
        })
    };
    items.map(mapping).collect()
}

fn limits(value: &Cursor<'_>, taken: &Taken) -> Result<Limits, Fault> {
    let fields = value.fields(&["flows", "sourcePorts"])?;
    let flows = fields.read("flows", |text| values::number(text, Limits::FLOWS))?;
    let source_ports = fields.read("sourcePorts", |text| {
        let range = values::port_range(text)?;
        let listens = |port| {
            [Protocol::Tcp, Protocol::Udp]
                .iter()
                .any(|&p| taken.ports.contains_key(&(p, port)))
        };
        if (range.first.get()..=range.last.get())
            .filter_map(Port::new)
            .all(listens)
        {
            let problem = format!("every port of {range} is a listen port");
            return Err(Fault::new(
                problem,
                "choose a range apart from the listen ports",
            ));
        }
        Ok(range)
    })?;
    Ok(Limits {
        flows: flows.unwrap_or(Limits::default().flows),
        source_ports,
    })
}

fn timeouts(value: &Cursor<'_>) -> Result<Timeouts, Fault> {
    let fields = value.fields(&["tcpEstablished", "tcpHandshake", "tcpHalfClosed", "udp"])?;
    let default = Timeouts::default();
    let time = |key| fields.read(key, values::positive_duration);
    Ok(Timeouts {
        tcp_established: time("tcpEstablished")?.unwrap_or(default.tcp_established),
        tcp_handshake: time("tcpHandshake")?.unwrap_or(default.tcp_handshake),
        tcp_half_closed: time("tcpHalfClosed")?.unwrap_or(default.tcp_half_closed),
        udp: time("udp")?.unwrap_or(default.udp),
    })
}
