//! Which alerts the faults of a scenario have fired, in both set-ups of Prometheus.

use std::{
    collections::BTreeSet,
    thread,
    time::{Duration, Instant},
};

use outfall_tests::cluster::Cluster;

use super::prometheus::Prometheus;

const PATIENCE: Duration = Duration::from_secs(90);

pub struct Watch {
    pub both: [Prometheus; 2],
    since: Instant,
    awaited: BTreeSet<String>,
    missed: Vec<String>,
}

impl Watch {
    pub fn start(cluster: &Cluster) -> Self {
        Self {
            both: Prometheus::both(cluster),
            since: Instant::now(),
            awaited: BTreeSet::new(),
            missed: Vec::new(),
        }
    }

    /// What has fired until now counts no more.
    pub fn begin(&mut self) {
        self.since = Instant::now();
    }

    /// Repeats `meanwhile` until each alert has fired with labels that its matchers select. One that
    /// does not fails the scenario only at the end, so that a run tells of all.
    pub fn await_firing(&mut self, alerts: &[(&str, &str)], mut meanwhile: impl FnMut()) {
        let series = |(name, matchers): &(&str, &str)| {
            format!(r#"ALERTS{{alertstate="firing", alertname="Outfall{name}", {matchers}}}"#)
        };
        let (mut silent, start) = (Vec::from_iter(alerts.iter().map(series)), Instant::now());
        while !silent.is_empty() && start.elapsed() < PATIENCE {
            meanwhile();
            thread::sleep(Duration::from_secs(1));
            silent.retain(|series| {
                let window = self.since.elapsed().as_millis();
                let query = format!("last_over_time({series}[{window}ms])");
                let has_fired = |one: &Prometheus| !one.labels(&query, "alertname").is_empty();
                let is_silent = !self.both.iter().all(has_fired);
                if !is_silent {
                    println!("fired within {:.0?}: {series}", self.since.elapsed());
                }
                is_silent
            });
        }
        if !silent.is_empty() {
            let active = self.both.each_ref().map(Prometheus::alerts);
            eprintln!("silent: {silent:#?}\nactive: {active:#?}");
        }
        self.missed.extend(silent);
        (self.awaited).extend(alerts.iter().map(|(name, _)| format!("Outfall{name}")));
    }

    #[track_caller]
    pub fn assert_every_alert_has_fired(&self) {
        assert!(self.missed.is_empty(), "silent: {:#?}", self.missed);
        for prometheus in &self.both {
            assert_eq!(self.awaited, prometheus.healthy_rules());
        }
    }
}
