//! The operator's metrics: its own, and those of the `resources`.

mod resources;

use std::{fmt, time::Duration};

use prometheus_client::{
    encoding::text,
    metrics::{counter::Counter, family::Family, gauge::Gauge, info::Info},
    registry::Registry,
};

pub use self::resources::Resources;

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

    pub fn text(&self, resources: Resources) -> Result<String, fmt::Error> {
        let mut registry = Registry::with_prefix("outfall");
        let version = Info::new([("version", env!("CARGO_PKG_VERSION"))]);
        registry.register("build", "Always 1", version);
        resources.register(&mut registry);
        let own = registry.sub_registry_with_prefix("operator");
        own.register(
            "leader",
            "1 while this process holds the lease",
            self.leader.clone(),
        );
        let help = "Writes to the API, as ok or error, without those to the lease. They stand still once \
        all is settled";
        own.register("writes", help, self.writes.clone());
        let help = "Lists and watches that failed";
        own.register("watch_errors", help, self.watch_errors.clone());
        own.register(
            "passes",
            "Reconciles of the controllers groups and services",
            self.passes.clone(),
        );
        let help = "Time spent in reconciles";
        own.register("pass_seconds", help, self.pass_seconds.clone());
        let mut out = String::new();
        text::encode(&mut out, &registry).map(|()| out)
    }
}

fn result(ok: bool) -> (&'static str, String) {
    ("result", if ok { "ok" } else { "error" }.to_owned())
}

/// A scrape with a series of every family.
#[cfg(test)]
pub fn specimen() -> String {
    use super::api::{ProxyGroup, ProxyGroupStatus};

    let (metrics, resources) = (Metrics::default(), Resources::default());
    metrics.count_write("Service", true);
    metrics.count_watch_error("Service");
    metrics.count_reconcile("groups", Duration::ZERO, true);
    let spec = serde_json::from_str("{}").unwrap();
    let mut group = ProxyGroup::new("shared", spec);
    group.status = Some(ProxyGroupStatus::default());
    resources.add_group(&group);
    metrics.text(resources).unwrap()
}

#[cfg(test)]
mod tests {
    use crate::{agent, api_proxy, proxy, witness};

    /// A misspelt or renamed metric makes an alert that never fires, and no error.
    #[test]
    fn the_alerts_and_the_dashboard_read_only_metrics_that_the_job_has() {
        let jobs = [
            ("outfall", proxy::metrics::specimen()),
            ("outfall-api-proxy", api_proxy::metrics::specimen()),
            ("outfall-operator", super::specimen()),
            ("outfall-agent", agent::health::specimen()),
            ("outfall-witness", witness::metrics::specimen()),
        ];
        let files = [
            include_str!("../../../../deploy/chart/files/alerts.yaml"),
            include_str!("../../../../deploy/chart/files/dashboard.json"),
        ];
        for file in files {
            let selectors = Vec::from_iter(file.split("outfall_").skip(1));
            assert!(selectors.len() > 20);
            for (name, matchers) in selectors.iter().filter_map(|rest| rest.split_once("{job")) {
                let named = matchers.split('"').nth(1).unwrap().trim_end_matches('\\');
                for job in named.split('|').filter(|_| !name.contains(' ')) {
                    let (_, scrape) = jobs.iter().find(|(known, _)| *known == job).unwrap();
                    let has = |end| scrape.contains(&format!("\noutfall_{name}{end}"));
                    assert!(has('{') || has(' '), "{job} has no outfall_{name}");
                }
            }
        }
    }
}
