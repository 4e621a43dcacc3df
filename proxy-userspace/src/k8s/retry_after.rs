//! Honours the API server's `Retry-After`, for all of a process's requests.
//!
//! The client's own retries would do so only within one request, whose time limit is shorter than
//! the pause that an overloaded server may ask for.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use hyper::{Response, header::RETRY_AFTER};
use tokio::time::Instant;

/// One wrong header must not keep a proxy from the API for good.
const LONGEST: Duration = Duration::from_secs(60);

/// The time before which no request is sent. Clones share it.
#[derive(Clone)]
pub struct RetryAfter(Arc<Mutex<Instant>>);

impl RetryAfter {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Instant::now())))
    }

    /// Kubernetes gives the header in seconds, and never as a date.
    pub fn note<B>(&self, response: &Response<B>) {
        let header = response.headers().get(RETRY_AFTER);
        if let Some(seconds) = header.and_then(|value| value.to_str().ok()?.parse().ok()) {
            let mut until = self.lock();
            *until = (Instant::now() + Duration::from_secs(seconds).min(LONGEST)).max(*until);
        }
    }

    pub fn left(&self) -> Duration {
        self.lock().saturating_duration_since(Instant::now())
    }

    fn lock(&self) -> MutexGuard<'_, Instant> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
