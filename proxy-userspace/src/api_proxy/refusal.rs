//! The proxy's own answers, in the form in which kubectl shows their message.

use http_body_util::BodyExt;
use hyper::{Response, StatusCode, header};
use serde_json::json;

use super::Body;
use crate::net::server::answer::{JSON, answer};

/// For a caller that hung up before its answer, as other proxies have it.
pub const HUNG_UP: StatusCode = match StatusCode::from_u16(499) {
    Ok(code) => code,
    Err(_) => unreachable!(),
};

#[derive(Clone, Debug)]
pub struct Refusal {
    pub code: StatusCode,
    pub message: String,
}

impl Refusal {
    pub fn new(code: StatusCode, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { code, message }
    }

    pub fn response(&self) -> Response<Body> {
        let status = json!({
            "kind": "Status",
            "apiVersion": "v1",
            "metadata": {},
            "status": "Failure",
            "message": format!("outfall: {}", self.message),
            "reason": self.code.canonical_reason().map(|reason| reason.replace(' ', "")),
            "code": self.code.as_u16(),
        });
        let mut response = answer(self.code, JSON, format!("{status}\n"));
        // These two are given only when nothing was sent on, so a client may try again.
        if matches!(self.code.as_u16(), 429 | 503) {
            response.headers_mut().insert(header::RETRY_AFTER, 1.into());
        }
        response.map(|body| body.map_err(Into::into).boxed_unsync())
    }
}
