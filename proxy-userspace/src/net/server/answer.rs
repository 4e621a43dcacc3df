//! The shapes of answers.

use std::fmt::Display;

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    StatusCode,
    header::{self, HeaderValue},
};
use serde::Serialize;

use super::slots::ConnectionSlot;
use crate::model::status::Problem;

pub type Answer = hyper::Response<Full<Bytes>>;

pub const JSON: &str = "application/json";
pub const TEXT: &str = "text/plain; charset=utf-8";

pub fn answer(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Answer {
    let mut answer = Answer::new(Full::new(body.into()));
    *answer.status_mut() = status;
    let content_type = HeaderValue::from_static(content_type);
    answer
        .headers_mut()
        .insert(header::CONTENT_TYPE, content_type);
    answer
}

/// One line of JSON.
pub fn to_json(message: &impl Serialize) -> Result<Vec<u8>, Refusal> {
    let mut body = serde_json::to_vec(message)
        .map_err(|error| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
    body.push(b'\n');
    Ok(body)
}

pub fn json(status: StatusCode, message: &impl Serialize) -> Result<Answer, Refusal> {
    Ok(answer(status, JSON, to_json(message)?))
}

/// A request that was refused or has failed.
#[derive(Debug)]
pub struct Refusal {
    status: StatusCode,
    problem: Problem,
    allow: Option<&'static str>,
}

impl Refusal {
    pub fn new(status: StatusCode, cause: impl Display) -> Self {
        Self {
            status,
            problem: Problem {
                error: cause.to_string(),
            },
            allow: None,
        }
    }

    pub fn bad_request(cause: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, cause)
    }

    pub fn wrong_method(allow: &'static str) -> Self {
        let cause = format!("this route takes {allow}");
        Self {
            allow: Some(allow),
            ..Self::new(StatusCode::METHOD_NOT_ALLOWED, cause)
        }
    }

    /// For the routes that make a caller wait.
    pub fn if_greedy(slot: &ConnectionSlot) -> Result<(), Self> {
        if slot.is_greedy() {
            let cause = "too many requests from this address are waiting";
            return Err(Self::new(StatusCode::TOO_MANY_REQUESTS, cause));
        }
        Ok(())
    }

    pub fn into_answer(self) -> Answer {
        let body = to_json(&self.problem).unwrap_or_default();
        let mut answer = answer(self.status, JSON, body);
        if let Some(allow) = self.allow {
            let allow = HeaderValue::from_static(allow);
            answer.headers_mut().insert(header::ALLOW, allow);
        }
        answer
    }
}
