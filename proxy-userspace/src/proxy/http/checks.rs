//! The routes behind a Service's health port.
//!
//! Every client of a Service can reach that port, so it has the checks and nothing that would tell
//! one team of another's Services.

use std::sync::Arc;

use hyper::http::request::Parts;

use super::routes::name_caller;
use crate::{
    health::{self, Audience, Signature},
    net::server::{ConnectionSlot, Router, answer::Answer},
    proxy::state::Gateway,
};

pub struct Checks {
    gateway: Arc<Gateway>,
    signature: Signature,
}

impl Checks {
    pub fn new(gateway: Arc<Gateway>) -> Self {
        let signature = Signature::new(gateway.pod.ips.clone());
        Self { gateway, signature }
    }
}

impl Router for Checks {
    async fn answer(&self, request: &Parts, slot: &ConnectionSlot) -> Answer {
        let (path, query) = (request.uri.path(), request.uri.query().unwrap_or_default());
        let result = health::route(&request.method, path, query, |probe| {
            probe.checks(&self.gateway.facts(Audience::Anyone))
        });
        let answer = self.signature.sign(result, self.gateway.is_draining());
        name_caller(answer, slot)
    }
}
