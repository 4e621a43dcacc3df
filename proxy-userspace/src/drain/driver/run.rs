//! One run of the drain, and the handle of those who wait for it.

use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::Plan;
use crate::{
    drain::{
        decision::{Drain, Event},
        evidence::{EndpointWatch, Prober},
    },
    model::drain::{Outcome, Report},
};

/// A handle to a run's report. Dropping it cancels nothing.
#[derive(Clone, Debug)]
pub struct Run(watch::Receiver<Option<Report>>);

impl Run {
    /// Waits until the run ends.
    pub async fn wait(mut self) -> Report {
        let report = self.0.wait_for(Option::is_some).await;
        match report.ok().and_then(|report| report.clone()) {
            Some(report) => report,
            // A run is dropped with no report only as the runtime shuts down.
            None => std::future::pending().await,
        }
    }
}

pub(super) struct Current {
    pub machine: Drain,
    pub observing: bool,
    /// Only a real drain has one, until it ends.
    pub endpoints: Option<EndpointWatch>,
    began: Instant,
    report: watch::Sender<Option<Report>>,
    /// The outcome last published, which a reopened run keeps.
    outcome: Option<Outcome>,
}

impl Current {
    pub fn new(plan: &Plan, prober: &Prober, observing: bool) -> Self {
        let mut current = Self {
            machine: Drain::new(plan.settings.clone()),
            observing,
            endpoints: None,
            began: Instant::now(),
            report: watch::Sender::new(None),
            outcome: None,
        };
        current.configure(plan, prober);
        current
    }

    /// Takes over those who wait for `other`.
    pub fn inherit(mut self, other: Option<Self>) -> Self {
        if let Some(other) = other {
            self.report = other.report;
        }
        self
    }

    pub fn now(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn cap_deadline(&mut self, time: Instant) {
        let since_start = time.saturating_duration_since(self.began);
        self.machine.cap_deadline(since_start);
    }

    /// Tells the machine the Services, and the families that their health URLs have by now.
    pub fn configure(&mut self, plan: &Plan, prober: &Prober) {
        let services = plan.resolved(prober);
        if let Some(watch) = &self.endpoints {
            watch.set_services(&services);
        }
        self.machine
            .configure(self.now(), plan.settings.clone(), services);
    }

    /// Tells the endpoint watch what the machine needs, and the machine what the watch has found.
    pub fn sync_endpoints(&mut self) {
        let Some(watch) = &mut self.endpoints else {
            return;
        };
        watch.set_marker_request(self.machine.marker_request());
        if let Some(view) = watch.changed() {
            self.machine.handle(self.now(), Event::ClusterChanged(view));
        }
    }

    pub fn subscribe(&self) -> Run {
        Run(self.report.subscribe())
    }

    pub fn is_finished(&self) -> bool {
        self.report.borrow().is_some()
    }

    /// Returns the outcome that this run had before it was reopened.
    pub fn publish(&mut self, report: &Report) -> Option<Outcome> {
        self.endpoints = None;
        self.report.send_replace(Some(report.clone()));
        self.outcome.replace(report.outcome)
    }

    pub fn reopen(&mut self) {
        // A new channel, so that an earlier caller who has yet to read its report still gets it.
        self.report = watch::Sender::new(None);
        self.machine.reopen(self.now());
    }
}
