//! The health port's routes. Nothing on that port leads to the API server.

use std::sync::Arc;

use hyper::{Method, StatusCode, http::request::Parts};

use super::{
    metrics::{self, Metrics},
    state::{Proxy, lock},
};
use crate::{
    health::{self, Audience, Check, Probe, Signature},
    model::status::{DataplaneStatus, DrainStatus, Status},
    net::server::{
        ConnectionSlot, Router,
        answer::{Answer, Refusal, answer, json},
    },
};

pub struct Routes {
    proxy: Arc<Proxy>,
    signature: Signature,
}

impl Router for Routes {
    async fn answer(&self, request: &Parts, slot: &ConnectionSlot) -> Answer {
        let (method, uri) = (&request.method, &request.uri);
        let result = match uri.path() {
            _ if ![Method::GET, Method::HEAD].contains(method) => Err(Refusal::wrong_method("GET")),
            "/metrics" => self.scrape(),
            "/status" => json(StatusCode::OK, &self.status(Audience::of(slot.peer()))),
            "/drain" => json(StatusCode::OK, &self.drain()),
            path => health::route(method, path, uri.query().unwrap_or_default(), |probe| {
                self.checks(probe)
            }),
        };
        self.signature.sign(result, self.proxy.signalled.get())
    }
}

impl Routes {
    pub fn new(proxy: Arc<Proxy>) -> Self {
        let signature = Signature::new(proxy.pod_ips.clone().into());
        Self { proxy, signature }
    }

    /// None of them asks the API server: its outage would take all proxies out, and help nobody.
    fn checks(&self, probe: Probe) -> Vec<Check> {
        let mut checks = probe.plain_checks(&self.proxy.facts());
        let audit = &self.proxy.audit;
        // A restart would lose the lines that wait, so a stuck reader only sends callers elsewhere.
        let is_stuck = audit.is_stuck() && matches!(probe, Probe::Readyz | Probe::Servingz);
        checks.push(Check {
            name: "audit",
            failure: (audit.has_failed() || is_stuck).then(|| "stdout cannot be written".into()),
        });
        checks
    }

    fn scrape(&self) -> Result<Answer, Refusal> {
        let text = metrics::scrape(&self.proxy);
        let text = text.map_err(|error| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
        Ok(answer(StatusCode::OK, Metrics::CONTENT_TYPE, text))
    }

    fn drain(&self) -> DrainStatus {
        DrainStatus {
            draining: self.proxy.signalled.get(),
            ..self.proxy.drainer.status()
        }
    }

    /// In a gateway's form, so that the same commands read it. Connections stand for flows.
    fn status(&self, audience: Audience) -> Status {
        let proxy = &self.proxy;
        let mut config = lock(&proxy.config_status).clone();
        config.error =
            (config.error).map(|error| audience.tell("an edit or a file was refused", error));
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: proxy.started.elapsed().as_secs_f64(),
            pod_ips: proxy.pod_ips.clone(),
            ready: (self.checks(Probe::Readyz).iter()).all(|check| check.failure.is_none()),
            config,
            dataplane: DataplaneStatus {
                error: None,
                interfaces: Vec::new(),
                flows: Some(proxy.traffic.connections.get().into()),
                capacity: proxy.limits().connections,
            },
            checks_port: None,
            floating: None,
            api_mode: Some(proxy.setup().config.mode().into()),
            services: Vec::new(),
            drain: self.drain(),
        }
    }
}
