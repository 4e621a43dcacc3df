//! A proxy's client for the API server.
//!
//! kube's own client waits for ever, and heeds `Retry-After` only within one request. This one gives
//! each request a time limit, and pauses all of a process's requests when the server asks for that.

use std::{error::Error as _, time::Duration};

use hyper::{Request, Response};
use kube::{Client, client::Body, core::Status};
use tokio::time::{error::Elapsed, sleep, timeout};
use tower::{BoxError, service_fn};

use super::retry_after::RetryAfter;
pub use crate::net::outage::Outage;

/// A pause that the server has asked for counts towards it.
pub const TIME_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the service account cannot be used: {0}")]
    Credentials(#[from] kube::config::InClusterError),
    #[error("the API server answers {code}: {message}")]
    Refused { code: u16, message: String },
    #[error("the API server does not answer")]
    Silent,
    #[error("no valid answer from the API server: {0}")]
    Exchange(String),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused {
                code: status.code,
                message: status.message,
            },
            kube::Error::Service(cause) if cause.is::<Elapsed>() => Self::Silent,
            error => {
                // The outer errors name only layers of the client.
                let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
                Self::Exchange(root.unwrap_or(&error).to_string())
            }
        }
    }
}

/// Uses the Pod's service account, and never a kubeconfig. Sends nothing yet.
pub fn in_cluster(namespace: Option<String>) -> Result<Client, Error> {
    let mut config = kube::Config::incluster()?;
    // Each caller has its own backoff.
    config.default_retry = false;
    let namespace = namespace.unwrap_or_else(|| config.default_namespace.clone());
    let (client, retry_after) = (Client::try_from(config)?, RetryAfter::new());
    let service = service_fn(move |request| {
        let answer = send(client.clone(), retry_after.clone(), request);
        async { timeout(TIME_LIMIT, answer).await? }
    });
    Ok(Client::new(service, namespace))
}

async fn send(
    client: Client,
    retry_after: RetryAfter,
    request: Request<Body>,
) -> Result<Response<Body>, BoxError> {
    let pause = retry_after.left();
    if pause > TIME_LIMIT / 2 {
        let status = Status::failure(
            "it has asked for a pause, by Retry-After",
            "TooManyRequests",
        );
        return Err(kube::Error::Api(status.with_code(429).boxed()).into());
    } else if !pause.is_zero() {
        sleep(pause).await;
    }
    let is_watch = is_watch(&request);
    let response = client.send(request).await?;
    retry_after.note(&response);
    let (head, mut body) = response.into_parts();
    // Read here, so that the time limit covers it.
    if !(is_watch && head.status.is_success()) {
        body = body.collect_bytes().await?.into();
    }
    Ok(Response::from_parts(head, body))
}

pub(super) fn is_watch(request: &Request<Body>) -> bool {
    let query = request.uri().query().unwrap_or_default();
    query.split('&').any(|pair| pair == "watch=true")
}
