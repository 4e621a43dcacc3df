//! One scrape. Nothing is kept between scrapes: each is encoded from fresh readings.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use prometheus_client::{
    collector::Collector,
    encoding::{
        DescriptorEncoder, EncodeGaugeValue, MetricEncoder, NoLabelSet, prometheus_text, text,
    },
    metrics::MetricType,
    registry::Registry,
};

use crate::model::{
    drain::{Outcome, Wait},
    floating::{FloatingStatus, Role},
    status::DrainStatus,
    traffic::{ByDirection, ByProtocol, Condition, ServiceReading},
};

/// The drops that turn a new flow away, and so have an alert. They are shown from zero, since
/// `increase` cannot see the first sample of a series. Other reasons appear as they occur, which
/// keeps a scrape of thousands of Services short.
const REFUSALS: [&str; 5] = [
    "max_connections",
    "no_route",
    "not_allowed",
    "ports_exhausted",
    "table_full",
];
/// Likewise, for a policy.
const POLICY_REFUSALS: [&str; 3] = ["bad_seal", "clock_skew", "forbidden"];

/// What a scrape shows.
#[derive(Debug, Default)]
pub struct Scrape {
    /// `None` if the data plane cannot be read. Its series are then absent, never zero.
    pub readings: Option<Vec<ServiceReading>>,
    pub capacity: u32,
    pub drain: DrainStatus,
    pub drains: BTreeMap<Outcome, u64>,
    pub reloads_ok: u64,
    pub reloads_failed: u64,
    pub config_stale: bool,
    /// `None` without a flow log.
    pub flow_log_losses: Option<u64>,
    /// `None` without floating addresses.
    pub floating: Option<FloatingStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    OpenMetrics,
    /// The older text format, and the only one that promtool reads.
    Prometheus,
}

impl Format {
    /// OpenMetrics for callers whose `Accept` header names it, as Prometheus's does.
    pub fn accepted(header: &str) -> Self {
        if header.contains("application/openmetrics-text") {
            Self::OpenMetrics
        } else {
            Self::Prometheus
        }
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
            Self::Prometheus => prometheus_text::CONTENT_TYPE,
        }
    }
}

impl Scrape {
    pub fn into_text(self, format: Format) -> Result<String, fmt::Error> {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(self));
        let mut body = String::new();
        match format {
            Format::OpenMetrics => text::encode(&mut body, &registry)?,
            Format::Prometheus => prometheus_text::encode(&mut body, &registry)?,
        }
        Ok(body)
    }

    fn encode_drain(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let drain = &self.drain;
        let help = "1 from the start of a drain until it is cancelled.";
        gauge(out, "outfall_draining", help, u32::from(drain.draining))?;

        let running = drain
            .progress
            .as_ref()
            .map(|progress| progress.elapsed_seconds);
        let seconds = running.or(drain.report.as_ref().map(|report| report.duration_seconds));
        let (name, help) = (
            "outfall_drain_duration_seconds",
            "How long the drain has run, or how long the last one took.",
        );
        gauge(out, name, help, seconds.unwrap_or(0.0))?;

        // A Pod exits too soon after its deadline for the outcome to be scraped. This shows it coming.
        if let Some(progress) = &drain.progress {
            let (name, help) = (
                "outfall_drain_remaining_seconds",
                "The time to the deadline while a drain waits, and otherwise absent.",
            );
            gauge(out, name, help, progress.remaining_seconds)?;
        }

        let awaited = drain
            .progress
            .as_ref()
            .map(|progress| progress.nodes.awaited.count);
        let help = "Nodes whose witness has not confirmed a drain, which is all of them until the proxy \
        is withdrawn. It is 0 outside a drain.";
        gauge(
            out,
            "outfall_drain_nodes_awaited",
            help,
            awaited.unwrap_or(0) as u32,
        )?;

        // One Service can wait for the same reason in both families.
        let waits = drain.progress.iter().flat_map(|progress| &progress.waiting);
        let waits: BTreeSet<_> = waits.map(wait_labels).collect();
        let help = "1 for each Service and reason that holds a drain back, and otherwise absent. The \
        reason is routed, arrivals, connections or unknown.";
        let mut family = gauges(out, "outfall_drain_waiting", help)?;
        for labels in &waits {
            family.encode_family(labels)?.encode_gauge(&1_u32)?;
        }

        let mut family = counters(
            out,
            "outfall_drains",
            "Drains that have ended as safe, idle, deadline or cancelled, without dry runs.",
        )?;
        for (outcome, total) in &self.drains {
            count(&mut family, [("outcome", outcome.as_str())], *total)?;
        }
        Ok(())
    }

    fn encode_process(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let help = "Edits of the config that were applied (ok) or refused (error).";
        let mut family = counters(out, "outfall_config_reloads", help)?;
        count(&mut family, [("result", "ok")], self.reloads_ok)?;
        count(&mut family, [("result", "error")], self.reloads_failed)?;
        let help = "1 while the latest edit of the config is not in force.";
        let stale = u32::from(self.config_stale);
        gauge(out, "outfall_config_stale", help, stale)?;
        if let Some(lost) = self.flow_log_losses {
            let help = "Lines that the flow log lacks. It is absent without a flow log.";
            counters(out, "outfall_flow_log_lost", help)?
                .encode_counter::<NoLabelSet, _, u64>(&lost, None)?;
        }
        // A gauge, because Prometheus's own format, and so promtool, has no type `info`.
        gauges(out, "outfall_build_info", "Always 1.")?
            .encode_family(&[("version", env!("CARGO_PKG_VERSION"))])?
            .encode_gauge(&1_u32)
    }
}

impl Collector for Scrape {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        if let Some(readings) = &self.readings {
            encode_counters(&mut out, readings)?;
            encode_gauges(&mut out, readings)?;
        }
        let help = "The size of the flow table.";
        gauge(&mut out, "outfall_flows_capacity", help, self.capacity)?;
        if let Some(floating) = &self.floating {
            encode_floating(&mut out, floating)?;
        }
        self.encode_drain(&mut out)?;
        self.encode_process(&mut out)
    }
}

fn encode_counters(out: &mut DescriptorEncoder, readings: &[ServiceReading]) -> fmt::Result {
    let mut table = PerService { out, readings };
    let help = "Flows opened, by tcp or udp. A policy's pings count as udp.";
    table.counter("outfall_connections", help, "protocol", |service| {
        by_protocol(service.opened)
    })?;
    let help = "Flows that ended by staying silent for their timeout.";
    table.counter("outfall_flows_expired", help, "protocol", |service| {
        by_protocol(service.expired)
    })?;
    table.counter(
        "outfall_packets",
        "Packets forwarded to_target and to_client.",
        "direction",
        |service| by_direction(service.packets),
    )?;
    table.counter(
        "outfall_bytes",
        "Bytes forwarded to_target and to_client.",
        "direction",
        |service| by_direction(service.bytes),
    )?;
    let help = "Packets dropped or refused. The reasons that have an alert start at 0, and the \
        others appear once they occur.";
    table.counter("outfall_drops", help, "reason", |service| {
        drops(&service.drops, service.policy.is_some())
    })?;
    let help = "Connections that the target did not accept, as refused, timeout or unreachable.";
    table.counter("outfall_connect_failures", help, "reason", |service| {
        service.connect_failures
    })
}

fn encode_gauges(out: &mut DescriptorEncoder, readings: &[ServiceReading]) -> fmt::Result {
    let mut family = gauges(
        out,
        "outfall_connections_active",
        "Live flows, without a member's copies of the owner's.",
    )?;
    for reading in readings {
        for (protocol, live) in by_protocol(reading.active) {
            let labels = [("service", reading.name.as_str()), ("protocol", protocol)];
            family.encode_family(&labels)?.encode_gauge(&live)?;
        }
    }
    let help = "The addresses of the Service's target that new flows go to (up) or avoid (down). It \
        is absent for a policy.";
    let mut family = gauges(out, "outfall_target_addresses", help)?;
    for reading in readings
        .iter()
        .filter(|reading| reading.condition != Condition::Removed && reading.policy.is_none())
    {
        let (up, down) = (reading.targets.len(), reading.down_addresses.len());
        for (state, count) in [("up", up), ("down", down)] {
            let labels = [("service", reading.name.as_str()), ("state", state)];
            family
                .encode_family(&labels)?
                .encode_gauge(&(count as u64))?;
        }
    }
    let help = "Live flows in the table, copies of another member's included.";
    gauge(out, "outfall_flows", help, live_flows(readings))?;

    let mut table = PerService { out, readings };
    let help = "The share of source ports in use, at the Service's busiest target and port.";
    table.gauge("outfall_source_ports_used_ratio", help, |service| {
        Some(service.source_ports_used)
    })?;
    // A removed Service is not down, and should fire no alert.
    let help = "1 if the target is resolved and routed. It is absent for a removed Service.";
    table.gauge("outfall_service_up", help, |service| {
        (service.condition != Condition::Removed)
            .then(|| u32::from(service.condition == Condition::Up))
    })
}

fn encode_floating(out: &mut DescriptorEncoder, floating: &FloatingStatus) -> fmt::Result {
    for (name, role) in [
        ("outfall_address_owner", Role::Owner),
        ("outfall_address_standby", Role::Standby),
    ] {
        let help = format!("1 while this proxy is the floating address's {role}.");
        let mut family = gauges(out, name, &help)?;
        for address in &floating.addresses {
            family
                .encode_family(&[("address", address.to_string())])?
                .encode_gauge(&u32::from(floating.role == role))?;
        }
    }
    let help = "1 while the owner has a standby with all of its flows.";
    let in_sync = u32::from(floating.in_sync);
    gauge(out, "outfall_replication_in_sync", help, in_sync)?;
    if let Some(lag) = floating.replication_lag_seconds {
        let help = "How long the other member takes to confirm a change of a flow. It is absent with no \
        member to replicate to.";
        gauge(out, "outfall_replication_lag_seconds", help, lag)?;
    }

    let help = "Times that this process has taken the floating addresses. The reasons election and \
        failover are unplanned, and drain, cordon and request are planned.";
    let mut family = counters(out, "outfall_address_moves", help)?;
    for (reason, total) in &floating.moves {
        count(&mut family, [("reason", reason.as_str())], *total)?;
    }
    let help = "Heartbeats and replication connections that were ignored, as stranger, key, replay, \
        malformed or version.";
    let mut family = counters(out, "outfall_floating_rejected", help)?;
    for (reason, total) in &floating.rejected {
        count(&mut family, [("reason", reason.as_str())], *total)?;
    }
    Ok(())
}

/// All that take room in the table.
pub fn live_flows(readings: &[ServiceReading]) -> u64 {
    let flows = |reading: &ServiceReading| reading.active.tcp + reading.active.udp + reading.copies;
    readings.iter().map(flows).sum()
}

/// Encodes families with a `service` label.
struct PerService<'a, 'e> {
    out: &'a mut DescriptorEncoder<'e>,
    readings: &'a [ServiceReading],
}

impl<'a> PerService<'a, '_> {
    fn counter<I: IntoIterator<Item = (&'static str, u64)>>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        series: impl Fn(&'a ServiceReading) -> I,
    ) -> fmt::Result {
        let mut family = counters(self.out, name, help)?;
        for reading in self.readings {
            for (value, total) in series(reading) {
                let labels = [("service", reading.name.as_str()), (label, value)];
                count(&mut family, labels, total)?;
            }
        }
        Ok(())
    }

    fn gauge<V: EncodeGaugeValue>(
        &mut self,
        name: &str,
        help: &str,
        value: impl Fn(&ServiceReading) -> Option<V>,
    ) -> fmt::Result {
        let mut family = gauges(self.out, name, help)?;
        for reading in self.readings {
            if let Some(value) = value(reading) {
                let labels = [("service", reading.name.as_str())];
                family.encode_family(&labels)?.encode_gauge(&value)?;
            }
        }
        Ok(())
    }
}

fn drops(occurred: &[(&'static str, u64)], is_policy: bool) -> BTreeMap<&'static str, u64> {
    let mut drops = BTreeMap::from(REFUSALS.map(|reason| (reason, 0)));
    if is_policy {
        drops.extend(POLICY_REFUSALS.map(|reason| (reason, 0)));
    }
    drops.extend(occurred.iter().copied());
    drops
}

fn wait_labels(wait: &Wait) -> [(&str, &str); 2] {
    let service = wait.service.as_ref().map_or("", |name| name.as_str());
    [("service", service), ("reason", wait.reason.as_str())]
}

fn by_protocol(counts: ByProtocol) -> [(&'static str, u64); 2] {
    [("tcp", counts.tcp), ("udp", counts.udp)]
}

fn by_direction(counts: ByDirection) -> [(&'static str, u64); 2] {
    [
        ("to_target", counts.to_target),
        ("to_client", counts.to_client),
    ]
}

type Family<'a> = Result<MetricEncoder<'a>, fmt::Error>;

/// The encoder adds `_total` to the name.
fn counters<'a>(out: &'a mut DescriptorEncoder, name: &'a str, help: &str) -> Family<'a> {
    out.encode_descriptor(name, help, None, MetricType::Counter)
}

fn gauges<'a>(out: &'a mut DescriptorEncoder, name: &'a str, help: &str) -> Family<'a> {
    out.encode_descriptor(name, help, None, MetricType::Gauge)
}

fn gauge(
    out: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    value: impl EncodeGaugeValue,
) -> fmt::Result {
    gauges(out, name, help)?.encode_gauge(&value)
}

fn count<const N: usize>(
    family: &mut MetricEncoder,
    labels: [(&str, &str); N],
    total: u64,
) -> fmt::Result {
    family
        .encode_family(&labels)?
        .encode_counter::<NoLabelSet, _, u64>(&total, None)
}

#[cfg(test)]
mod tests;
#[cfg(test)]
pub use tests::specimen;
