//! What the gateway shows of itself. Every function here reads the data plane, and so blocks.

use std::{cell::Cell, collections::HashMap};

use super::{
    metrics::{self, Scrape},
    state::Gateway,
    targets::down_cause,
};
use crate::{
    datapath,
    health::{Audience, Probe},
    model::{
        settings::Service,
        status::{
            ConfigStatus, DataplaneStatus, FlowQuery, FlowStatus, Flows, PortStatus, Refusals,
            ServiceState, ServiceStatus, Status,
        },
        symptoms::Attempts,
        tenancy::Veto,
        traffic::{Condition, Flow, ServiceReading},
    },
};

/// `has_key` says that the caller has shown a status key, and is not merely spared one.
pub fn status(gateway: &Gateway, audience: Audience, has_key: bool) -> Status {
    // The hash is read first, so that it is never newer than what is shown beside it.
    let config_status = config_status(gateway, audience);
    let config = gateway.config();
    let resolving = gateway.state().resolving.clone();

    let (facts, readings) = (gateway.facts(audience), gateway.datapath.readings());
    let unreadable = readings.as_ref().err();
    let unreadable = unreadable.map(|cause| audience.tell("the counters cannot be read", cause));
    let dataplane = DataplaneStatus {
        error: facts.dataplane_fault.clone().or(unreadable),
        interfaces: gateway.datapath.interfaces(),
        flows: readings.as_deref().ok().map(metrics::live_flows),
        capacity: gateway.datapath.capacity(),
    };

    let settings: HashMap<_, _> = config
        .services
        .iter()
        .map(|service| (&service.name, service))
        .collect();
    let is_trusted = has_key || audience.is_local();
    let has_denied = readings.iter().flatten().any(has_denied);
    let denials = (is_trusted && has_denied).then(|| gateway.datapath.denials());
    let unread = |cause: &_| tracing::debug!("cannot read the denials: {cause}");
    let denials = denials.and_then(|denials| denials.inspect_err(unread).ok());
    let mut denials = denials.unwrap_or_default();
    let describe = |mut reading: ServiceReading| {
        let settings = settings.get(&reading.name).copied();
        let resolving = resolving.contains(&reading.name);
        reading.sources.retain(|_| is_trusted);
        ServiceStatus {
            denials: denials.take(&reading.name),
            ..service(reading, settings, resolving, audience)
        }
    };
    let mut services: Vec<_> = readings.into_iter().flatten().map(describe).collect();
    services.sort_by(|a, b| a.name.cmp(&b.name));

    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        uptime_seconds: gateway.started.elapsed().as_secs_f64(),
        pod_ips: gateway.pod.ips.get(),
        ready: Probe::Readyz.passes(&facts),
        config: config_status,
        dataplane,
        api_mode: None,
        checks_port: gateway.pod.checks_port,
        services,
        drain: gateway.drain_status(),
        floating: gateway.floating.status(),
    }
}

/// What `outfall wait config` needs, and nothing of the Services. It reads only memory.
pub fn brief_status(gateway: &Gateway) -> serde_json::Value {
    let ready = Probe::Readyz.passes(&gateway.facts(Audience::Anyone));
    serde_json::json!({
        "version": env!("CARGO_PKG_VERSION"),
        "ready": ready,
        "drain": {"draining": gateway.is_draining()},
        "config": config_status(gateway, Audience::Anyone),
    })
}

fn config_status(gateway: &Gateway, audience: Audience) -> ConfigStatus {
    let mut status = gateway.state().config_status.clone();
    status.error = (status.error).map(|cause| audience.tell("the latest edit was refused", cause));
    status
}

fn service(
    reading: ServiceReading,
    settings: Option<&Service>,
    resolving: bool,
    audience: Audience,
) -> ServiceStatus {
    let (local, attempts) = (audience.is_local(), Attempts::of(&reading));
    let (state, detail) = match reading.condition {
        Condition::Up => (ServiceState::Up, None),
        Condition::Removed => (ServiceState::Removed, None),
        Condition::Down(cause) if resolving => (ServiceState::Resolving, Some(cause)),
        Condition::Down(cause) => (ServiceState::Down, Some(cause)),
        Condition::AwaitingInterface(name) => (
            ServiceState::AwaitingInterface,
            Some(format!("{name} has not come up yet")),
        ),
    };
    let ports = settings.iter().flat_map(|service| &service.ports);
    let ports = ports.map(|port| PortStatus {
        protocol: port.protocol,
        listen_port: port.listen_port,
        target_port: local.then_some(port.target_port),
    });
    let sum = |counts: &[(&str, u64)]| counts.iter().map(|(_, count)| count).sum();
    ServiceStatus {
        name: reading.name,
        policy: reading.policy,
        state,
        cause: (detail.as_deref().filter(|_| state == ServiceState::Down)).map(down_cause),
        detail: match detail {
            // Whoever set the limit must learn of it, and this much names no address.
            Some(cause) if !local => Veto::ending(&cause).map(|veto| format!("the target {veto}")),
            detail => detail,
        },
        target: settings
            .filter(|_| local)
            .map(|service| service.target.to_string()),
        addresses: if local { reading.targets } else { Vec::new() },
        down_addresses: if local {
            reading.down_addresses
        } else {
            Vec::new()
        },
        ports: ports.collect(),
        active: reading.active,
        opened: reading.opened,
        packets: reading.packets,
        bytes: reading.bytes,
        drops: sum(&reading.drops),
        connect_failures: sum(&reading.connect_failures),
        attempts,
        sources: reading.sources,
        denials: Vec::new(),
    }
}

fn has_denied(reading: &ServiceReading) -> bool {
    let reasons = ["deferred", "not_allowed", "forbidden"];
    reasons.iter().any(|reason| reading.dropped(reason) > 0)
}

pub fn flows(
    gateway: &Gateway,
    query: &FlowQuery,
    audience: Audience,
) -> Result<Flows, datapath::Error> {
    // The scan goes on past the limit, to count, but keeps no more flows.
    let total = Cell::new(0);
    let pick = |flow: &Flow| {
        query.picks(flow) && {
            total.set(total.get() + 1);
            total.get() <= query.limit
        }
    };
    let flows = gateway.datapath.flows(pick, usize::MAX)?;
    Ok(listing(flows, total.get(), audience))
}

pub fn refusals(gateway: &Gateway, query: &FlowQuery) -> Result<Refusals, datapath::Error> {
    let mut refused = gateway.datapath.refusals()?;
    refused.retain(|entry| query.picks_refusal(&entry.refusal));
    let total = refused.len() as u64;
    refused.truncate(query.limit);
    Ok(Refusals { refused, total })
}

/// Ends the picked flows, and shows which.
pub fn close_flows(gateway: &Gateway, query: &FlowQuery) -> Result<Flows, datapath::Error> {
    let mut flows = gateway.datapath.close(|flow| query.picks(flow), false)?;
    let total = flows.len();
    tracing::info!(flows = total, query = %query.path(), "closed flows on request");
    flows.truncate(query.limit);
    Ok(listing(flows, total, Audience::Loopback))
}

/// The oldest come first.
fn listing(mut flows: Vec<Flow>, total: usize, audience: Audience) -> Flows {
    flows.sort_by(|a, b| b.age_seconds.total_cmp(&a.age_seconds));
    let show = |flow| FlowStatus::new(flow, audience.is_local());
    Flows {
        flows: flows.into_iter().map(show).collect(),
        total: total as u64,
    }
}

pub fn scrape(gateway: &Gateway) -> Scrape {
    let readings = gateway.datapath.readings();
    let readings = readings.inspect_err(|cause| tracing::warn!("cannot read counters: {cause}"));
    let (drain, drains) = (gateway.drain_status(), gateway.drainer.state().outcomes);
    let capacity = gateway.datapath.capacity();
    let flow_log_losses = gateway.datapath.flow_log_losses();
    let floating = gateway.floating.status();
    let state = gateway.state();
    Scrape {
        readings: readings.ok(),
        capacity,
        drain,
        drains,
        flow_log_losses,
        floating,
        reloads_ok: state.reloads_ok,
        reloads_failed: state.reloads_failed,
        config_stale: state.config_status.error.is_some(),
    }
}
