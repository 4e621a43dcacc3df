//! The operator's own metrics.

use std::{fmt, time::Duration};

use prometheus_client::{
    encoding::text,
    metrics::{counter::Counter, family::Family, gauge::Gauge, info::Info},
    registry::Registry,
};

type Counters<const N: usize> = Family<[(&'static str, String); N], Counter>;
type Seconds = Family<[(&'static str, String); 1], Counter<f64>>;

#[derive(Default)]
pub struct Metrics {
    pub leader: Gauge,
    writes: Counters<2>,
    watch_errors: Counters<1>,
    passes: Counters<2>,
    pass_seconds: Seconds,
}

impl Metrics {
    pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

    pub fn count_write(&self, kind: &str, ok: bool) {
        let labels = [("kind", kind.to_owned()), result(ok)];
        self.writes.get_or_create(&labels).inc();
    }

    pub fn count_watch_error(&self, kind: &str) {
        let labels = [("kind", kind.to_owned())];
        self.watch_errors.get_or_create(&labels).inc();
    }

    pub fn count_reconcile(&self, controller: &str, took: Duration, ok: bool) {
        let name = ("controller", controller.to_owned());
        self.passes.get_or_create(&[name.clone(), result(ok)]).inc();
        (self.pass_seconds.get_or_create(&[name])).inc_by(took.as_secs_f64());
    }

    pub fn text(&self) -> Result<String, fmt::Error> {
        let mut registry = Registry::with_prefix("outfall");
        let version = Info::new([("version", env!("CARGO_PKG_VERSION"))]);
        registry.register("build", "The version", version);
        let own = registry.sub_registry_with_prefix("operator");
        own.register("leader", "Whether it holds the lease", self.leader.clone());
        let help = "Requests that write, but for those to the lease";
        own.register("writes", help, self.writes.clone());
        let help = "Lists and watches that failed";
        own.register("watch_errors", help, self.watch_errors.clone());
        own.register("passes", "Reconciles of a controller", self.passes.clone());
        let help = "Time spent in those reconciles";
        own.register("pass_seconds", help, self.pass_seconds.clone());
        let mut out = String::new();
        text::encode(&mut out, &registry).map(|()| out)
    }
}

fn result(ok: bool) -> (&'static str, String) {
    ("result", if ok { "ok" } else { "error" }.to_owned())
}
