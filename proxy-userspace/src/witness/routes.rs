//! Which request gets which answer.

use std::{path::Path, sync::Arc};

use hyper::{Method, StatusCode, http::request::Parts};

use super::{
    kube_proxy::Health,
    marker::{Finding, Marker},
    metrics::Metrics,
    probes::{NotSent, Probes},
};
use crate::{
    model::witness::{MarkerQuery, MarkerReply, ProbeQuery, ProbeReply},
    net::server::{
        ConnectionSlot, Router,
        answer::{Answer, Refusal, TEXT, answer, json},
    },
};

pub struct Routes {
    pub node: String,
    pub marker: Option<Marker>,
    pub probes: Option<Arc<Probes>>,
    pub kube_proxy: Arc<Health>,
    pub metrics: Arc<Metrics>,
}

impl Router for Routes {
    async fn answer(&self, request: &Parts, slot: &ConnectionSlot) -> Answer {
        let query = request.uri.query().unwrap_or_default();
        let count_refusal = |_: &Refusal| self.metrics.count_answer("refused");
        let result = match request.uri.path() {
            _ if ![Method::GET, Method::HEAD].contains(&request.method) => {
                Err(Refusal::wrong_method("GET"))
            }
            "/marker" => self.marker(query, slot).await.inspect_err(count_refusal),
            "/probe" => self.probe(query, slot).await.inspect_err(count_refusal),
            "/livez" => Ok(answer(StatusCode::OK, TEXT, "ok")),
            "/readyz" => self.readiness(),
            "/metrics" => self.scrape(),
            _ => Err(not_found("no such route")),
        };
        result.unwrap_or_else(Refusal::into_answer)
    }
}

impl Routes {
    async fn marker(&self, query: &str, slot: &ConnectionSlot) -> Result<Answer, Refusal> {
        let query = MarkerQuery::parse(query).map_err(Refusal::bad_request)?;
        let marker = self.marker.as_ref();
        let marker = marker.ok_or_else(|| not_found("this witness runs without --marker"))?;
        let finding = marker.look_for(query, slot.peer()).await;
        let (seen, error) = match finding.map_err(unavailable)? {
            Finding::Seen => (true, None),
            Finding::NotSeen { error } => (false, error),
        };
        let result = if seen { "seen" } else { "not_seen" };
        self.metrics.count_answer(result);
        let reply = MarkerReply {
            node: self.node.clone(),
            seen,
            error,
            // Every network namespace has this file once the module is loaded.
            ipvs: Path::new("/proc/net/ip_vs").exists(),
            kube_proxy: self.kube_proxy.latest(),
        };
        json(StatusCode::OK, &reply)
    }

    async fn probe(&self, query: &str, slot: &ConnectionSlot) -> Result<Answer, Refusal> {
        let query = ProbeQuery::parse(query).map_err(Refusal::bad_request)?;
        let probes = self.probes.as_ref();
        let probes = probes.ok_or_else(|| not_found("this witness runs without --config"))?;
        Refusal::if_greedy(slot)?;
        let result = probes.send(&query, slot.peer()).await;
        let result = result.map_err(|not_sent| match not_sent {
            NotSent::Unknown => Refusal::new(StatusCode::NOT_FOUND, not_sent),
            NotSent::Busy => Refusal::new(StatusCode::TOO_MANY_REQUESTS, not_sent),
        })?;
        self.metrics.count_dial("probe");
        self.metrics.count_answer("probed");
        let reply = ProbeReply {
            node: self.node.clone(),
            answer: result,
            kube_proxy: self.kube_proxy.latest(),
        };
        json(StatusCode::OK, &reply)
    }

    /// So that a roll keeps the old witness until the new one knows what to dial.
    fn readiness(&self) -> Result<Answer, Refusal> {
        let addresses = self.marker.as_ref().map(Marker::addresses);
        addresses.transpose().map_err(unavailable)?;
        Ok(answer(StatusCode::OK, TEXT, "ok"))
    }

    fn scrape(&self) -> Result<Answer, Refusal> {
        let text = self.metrics.text(self.kube_proxy.latest().state);
        let text = text.map_err(|error| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
        Ok(answer(StatusCode::OK, Metrics::CONTENT_TYPE, text))
    }
}

fn not_found(cause: &str) -> Refusal {
    Refusal::new(StatusCode::NOT_FOUND, cause)
}

fn unavailable(cause: String) -> Refusal {
    Refusal::new(StatusCode::SERVICE_UNAVAILABLE, cause)
}
