//! The API proxy's metrics. No label holds a caller's text.

use std::{fmt, time::Duration};

use prometheus_client::{
    encoding::prometheus_text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::state::{Proxy, lock};

type Label<T> = [(&'static str, T); 1];
type ByLabel<M> = Family<Label<&'static str>, M>;

pub struct Metrics {
    requests: Family<(Label<&'static str>, Label<u16>), Counter>,
    durations: ByLabel<Histogram>,
    refused: ByLabel<Counter>,
    reloads: ByLabel<Counter>,
}

impl Metrics {
    pub const CONTENT_TYPE: &str = prometheus_text::CONTENT_TYPE;

    pub fn new() -> Self {
        let histogram = || Histogram::new(exponential_buckets(0.001, 4.0, 9));
        let reloads = ByLabel::<Counter>::default();
        for result in ["ok", "error"] {
            drop(reloads.get_or_create(&[("result", result)]));
        }
        Self {
            requests: Family::default(),
            durations: Family::new_with_constructor(histogram),
            refused: Family::default(),
            reloads,
        }
    }

    pub fn count_request(&self, verb: &'static str, code: u16, took: Duration) {
        let verb = [("verb", verb)];
        self.requests.get_or_create(&(verb, [("code", code)])).inc();
        (self.durations.get_or_create(&verb)).observe(took.as_secs_f64());
    }

    pub fn count_refused(&self, reason: &'static str) {
        self.refused.get_or_create(&[("reason", reason)]).inc();
    }

    pub fn count_reload(&self, ok: bool) {
        let result = if ok { "ok" } else { "error" };
        self.reloads.get_or_create(&[("result", result)]).inc();
    }
}

/// The gauges, as they stand at one scrape.
#[derive(Default)]
struct Levels {
    audit_backlog: i64,
    connections: i64,
    requests: i64,
    certificate_expiry: i64,
    is_stale: bool,
    is_draining: bool,
}

pub fn scrape(proxy: &Proxy) -> Result<String, fmt::Error> {
    let is_stale = lock(&proxy.config_status).error.is_some();
    let levels = Levels {
        audit_backlog: proxy.audit.unwritten().into(),
        connections: proxy.traffic.connections.get().into(),
        requests: proxy.traffic.requests.get().into(),
        certificate_expiry: proxy.setup().server_tls.value.expiry,
        is_stale,
        is_draining: proxy.signalled.get(),
    };
    encode(&proxy.metrics, &levels)
}

fn encode(own: &Metrics, levels: &Levels) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("outfall");
    let help = "Requests, by RBAC's verb and the status of the answer";
    registry.register("api_requests", help, own.requests.clone());
    let help = "The time until the head of the answer";
    registry.register("api_request_duration_seconds", help, own.durations.clone());
    let help =
        "Connections that were closed before their first request, as limit, handshake or slow";
    registry.register("api_connections_refused", help, own.refused.clone());
    let help = "Edits of the config that were applied (ok) or refused (error)";
    registry.register("config_reloads", help, own.reloads.clone());
    let gauges: [(_, _, i64); 6] = [
        (
            "api_audit_backlog",
            "Audit lines that stdout has not taken",
            levels.audit_backlog,
        ),
        (
            "api_connections_active",
            "Open connections",
            levels.connections,
        ),
        (
            "api_requests_active",
            "Requests, watches and sessions in flight",
            levels.requests,
        ),
        (
            "api_certificate_expiry_timestamp_seconds",
            "When the proxy's own certificate ends",
            levels.certificate_expiry,
        ),
        (
            "config_stale",
            "1 while the latest edit or file is not in force",
            levels.is_stale.into(),
        ),
        (
            "draining",
            "1 from the first signal on",
            levels.is_draining.into(),
        ),
    ];
    for (name, help, value) in gauges {
        registry.register(name, help, ConstGauge::new(value));
    }
    let build = ByLabel::<Gauge>::default();
    (build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))])).set(1);
    registry.register("build_info", "Always 1", build);
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry)?;
    Ok(text)
}

/// A scrape with a series of every family.
#[cfg(test)]
pub fn specimen() -> String {
    let metrics = Metrics::new();
    metrics.count_request("get", 200, Duration::ZERO);
    metrics.count_refused("limit");
    encode(&metrics, &Levels::default()).unwrap()
}
