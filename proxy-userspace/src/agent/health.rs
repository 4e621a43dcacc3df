//! Readiness, metrics and their routes.

use std::{
    collections::BTreeMap,
    fmt::{self, Display},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use hyper::{Method, StatusCode, http::request::Parts};
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};

use crate::net::server::{
    ConnectionSlot, Router,
    answer::{Answer, Refusal, TEXT, answer},
};

/// What must hold before the agent is ready.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Plugin,
    Plan,
}

pub struct Health {
    pub metrics: Metrics,
    pending: Mutex<BTreeMap<Part, String>>,
}

impl Default for Health {
    fn default() -> Self {
        let pending = [
            (Part::Plugin, "the CNI plugin is being installed".into()),
            (Part::Plan, "no plan is in force yet".into()),
        ];
        Self {
            metrics: Metrics::default(),
            pending: Mutex::new(pending.into()),
        }
    }
}

impl Health {
    pub fn report(&self, part: Part, problem: Option<impl Display>) {
        match problem {
            Some(problem) => self.pending().insert(part, problem.to_string()),
            None => self.pending().remove(&part),
        };
    }

    /// The error names all that is pending.
    pub fn readiness(&self) -> Result<(), String> {
        match Vec::from_iter(self.pending().values().cloned()) {
            pending if pending.is_empty() => Ok(()),
            pending => Err(pending.join("; ")),
        }
    }

    fn pending(&self) -> MutexGuard<'_, BTreeMap<Part, String>> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Router for Arc<Health> {
    async fn answer(&self, request: &Parts, _: &ConnectionSlot) -> Answer {
        let ok = || answer(StatusCode::OK, TEXT, "ok");
        let result = match request.uri.path() {
            _ if ![Method::GET, Method::HEAD].contains(&request.method) => {
                Err(Refusal::wrong_method("GET"))
            }
            "/livez" => Ok(ok()),
            "/readyz" => (self.readiness().map(|()| ok()))
                .map_err(|pending| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, pending)),
            "/metrics" => (self.metrics.text(self.readiness().is_ok()))
                .map(|text| answer(StatusCode::OK, prometheus_text::CONTENT_TYPE, text))
                .map_err(|error| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error)),
            _ => Err(Refusal::new(StatusCode::NOT_FOUND, "no such route")),
        };
        result.unwrap_or_else(Refusal::into_answer)
    }
}

type By<M> = Family<[(&'static str, String); 1], M>;

#[derive(Default)]
pub struct Metrics {
    pub cni_repairs: Counter,
    pub unreadable_policies: Gauge,
    pub plans: Counter,
    pub plan_seconds: Counter<f64>,
    pods: By<Gauge>,
    cni_requests: By<Counter>,
    watch_errors: By<Counter>,
}

impl Metrics {
    pub fn set_pods(&self, state: &str, count: usize) {
        let gauge = self.pods.get_or_create(&[("state", state.into())]);
        gauge.set(count as i64);
    }

    pub fn count_cni_request(&self, result: &str) {
        self.cni_requests
            .get_or_create(&[("result", result.into())])
            .inc();
    }

    pub fn count_watch_error(&self, kind: &str) {
        self.watch_errors
            .get_or_create(&[("kind", kind.into())])
            .inc();
    }

    fn text(&self, is_ready: bool) -> Result<String, fmt::Error> {
        let mut registry = Registry::with_prefix("outfall_agent");
        let help = "1 while the CNI plugin is installed and a plan is in force";
        registry.register("ready", help, ConstGauge::new(i64::from(is_ready)));
        registry.register(
            "pods",
            "The node's Pods that need programs. They are captured, or attaching has failed, or \
        their network namespace is not_found",
            self.pods.clone(),
        );
        let help = "Policies whose stored version this release cannot read";
        registry.register(
            "unreadable_policies",
            help,
            self.unreadable_policies.clone(),
        );
        registry.register(
            "plans",
            "Plans made of the policies and the node's Pods",
            self.plans.clone(),
        );
        let help = "Time spent to make and apply plans";
        registry.register("plan_seconds", help, self.plan_seconds.clone());
        let help = "Answers to the CNI plugin about a Pod's start, as done, later or failed";
        registry.register("cni_requests", help, self.cni_requests.clone());
        let help = "Times that the chained CNI config had to be written again";
        registry.register("cni_repairs", help, self.cni_repairs.clone());
        let help = "Lists and watches that failed";
        registry.register("watch_errors", help, self.watch_errors.clone());
        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry).map(|()| text)
    }
}

/// A scrape with a series of every family.
#[cfg(test)]
pub fn specimen() -> String {
    let metrics = Metrics::default();
    metrics.set_pods("captured", 1);
    metrics.count_cni_request("done");
    metrics.count_watch_error("Pod");
    metrics.text(true).unwrap()
}
