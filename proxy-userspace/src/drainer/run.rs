//! One run of the drain, and the handle of those who wait for it.

use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::{Plan, survey::Line};
use crate::{
    drain::{Drain, Event},
    evidence::Prober,
    model::drain::{Outcome, Report},
};

/// A claim on a run's report. Dropping it cancels nothing.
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
    pub survey: Option<Line>,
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
            survey: None,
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
        let subjects = plan.resolved(prober);
        self.survey.iter().for_each(|line| line.brief(&subjects));
        self.machine
            .configure(self.now(), plan.settings.clone(), subjects);
    }

    /// Tells the machine what the survey has found meanwhile, and the survey what it must do.
    pub fn hear_survey(&mut self) {
        if let Some((line, token)) = self.survey.as_ref().zip(self.machine.superseded()) {
            line.supersede(token);
        }
        if let Some(survey) = self.survey.as_mut().and_then(Line::news) {
            self.machine.handle(self.now(), Event::Surveyed(survey));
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
        self.survey = None;
        self.report.send_replace(Some(report.clone()));
        self.outcome.replace(report.outcome)
    }

    pub fn reopen(&mut self) {
        // A new channel, so that an earlier caller who has yet to read its report still gets it.
        self.report = watch::Sender::new(None);
        self.machine.reopen(self.now());
    }
}
