//! The operator's health checks and metrics.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering},
};

use hyper::{Method, StatusCode, http::request::Parts};

use super::{
    Context,
    metrics::{Metrics, Resources},
};
use crate::net::server::{
    ConnectionSlot, Router,
    answer::{Answer, Refusal, TEXT, answer},
};

#[derive(Clone, Default)]
pub struct Routes {
    pub metrics: Arc<Metrics>,
    /// The lease can be read.
    pub lease_readable: Arc<AtomicBool>,
    /// It leads, but has yet to list something.
    pub listing: Arc<AtomicBool>,
    /// Only the leader has one, so each resource is reported once.
    pub context: Arc<OnceLock<Arc<Context>>>,
}

impl Routes {
    fn resources(&self) -> Resources {
        (self.context.get()).map_or_else(Resources::default, |context| Resources::read(context))
    }
}

impl Router for Routes {
    async fn answer(&self, request: &Parts, _: &ConnectionSlot) -> Answer {
        let unavailable = |cause| Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, cause));
        let result = match request.uri.path() {
            _ if ![Method::GET, Method::HEAD].contains(&request.method) => {
                Err(Refusal::wrong_method("GET"))
            }
            "/readyz" if !self.lease_readable.load(Ordering::Relaxed) => {
                unavailable("the lease cannot be read; see the log")
            }
            "/readyz" if self.listing.load(Ordering::Relaxed) => {
                unavailable("not all resources have been listed; see the log")
            }
            "/livez" | "/readyz" => Ok(answer(StatusCode::OK, TEXT, "ok")),
            "/metrics" => (self.metrics.text(self.resources()))
                .map(|text| answer(StatusCode::OK, Metrics::CONTENT_TYPE, text))
                .map_err(|error| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error)),
            _ => Err(Refusal::new(StatusCode::NOT_FOUND, "no such route")),
        };
        result.unwrap_or_else(Refusal::into_answer)
    }
}
