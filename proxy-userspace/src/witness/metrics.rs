//! A witness's metrics. No label holds a caller's text.

use std::fmt;

use prometheus_client::{
    encoding::prometheus_text,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::model::witness::KubeProxyState;

type ByWord<M> = Family<[(&'static str, &'static str); 1], M>;

pub struct Metrics {
    registry: Registry,
    answers: ByWord<Counter>,
    dials: ByWord<Counter>,
    kube_proxy: ByWord<Gauge>,
}

impl Metrics {
    pub const CONTENT_TYPE: &str = prometheus_text::CONTENT_TYPE;

    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("outfall_witness");
        let (answers, dials, kube_proxy) = <(ByWord<_>, ByWord<_>, ByWord<_>)>::default();
        registry.register(
            "answers",
            "Answers to drains, as seen, not_seen, probed or refused",
            answers.clone(),
        );
        registry.register("dials", "Dials of a marker or a probe", dials.clone());
        let help =
            "1 for the state of the node's kube-proxy, which is healthy, unhealthy or absent";
        registry.register("kube_proxy", help, kube_proxy.clone());
        Self {
            registry,
            answers,
            dials,
            kube_proxy,
        }
    }

    pub fn count_answer(&self, result: &'static str) {
        self.answers.get_or_create(&[("result", result)]).inc();
    }

    pub fn count_dial(&self, kind: &'static str) {
        self.dials.get_or_create(&[("kind", kind)]).inc();
    }

    pub fn text(&self, kube_proxy: KubeProxyState) -> Result<String, fmt::Error> {
        for state in KubeProxyState::ALL {
            let gauge = self.kube_proxy.get_or_create(&[("state", state.as_str())]);
            gauge.set((state == kube_proxy).into());
        }
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry)?;
        Ok(text)
    }
}

/// A scrape with a series of every family.
#[cfg(test)]
pub fn specimen() -> String {
    let metrics = Metrics::new();
    metrics.count_answer("probed");
    metrics.count_dial("marker");
    metrics.text(KubeProxyState::Healthy).unwrap()
}
