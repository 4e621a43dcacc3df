//! The health routes of the gateway and the API proxy: their `checks`, as `text`.

mod audience;
mod checks;
mod text;

pub use audience::Audience;
pub use checks::{Check, DrainFacts, Facts, Probe, Startup};
use hyper::{Method, StatusCode, header::HeaderValue};

use crate::{
    drain::{DRAINING, POD_IPV4, POD_IPV6},
    net::{
        own::OwnAddresses,
        server::answer::{Answer, Refusal, TEXT, answer},
    },
};

/// Answers `/ROUTE` and `/ROUTE/NAME`, and refuses any other path.
pub fn route(
    method: &Method,
    path: &str,
    query: &str,
    checks: impl FnOnce(Probe) -> Vec<Check>,
) -> Result<Answer, Refusal> {
    let path = path.trim_start_matches('/');
    let (route, name) = path.split_once('/').unwrap_or((path, ""));
    let probe = Probe::named(route);
    let probe = probe.ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, "no such route"))?;
    if ![Method::GET, Method::HEAD].contains(method) {
        return Err(Refusal::wrong_method("GET"));
    }
    let (status, body) = match name {
        "" => text::all(route, &checks(probe), query),
        name => text::one(route, &checks(probe), name),
    };
    Ok(answer(status, TEXT, body))
}

/// The headers by which a drain's probe tells who has answered it.
pub struct Signature(OwnAddresses);

impl Signature {
    pub fn new(pod_ips: OwnAddresses) -> Self {
        Self(pod_ips)
    }

    pub fn sign(&self, result: Result<Answer, Refusal>, is_draining: bool) -> Answer {
        let mut answer = result.unwrap_or_else(Refusal::into_answer);
        let headers = answer.headers_mut();
        let pod_ips = self.0.get();
        for (name, is_ipv4) in [(POD_IPV4, true), (POD_IPV6, false)] {
            if let Some(address) = pod_ips.iter().find(|address| address.is_ipv4() == is_ipv4)
                && let Ok(value) = HeaderValue::try_from(address.to_string())
            {
                headers.insert(name, value);
            }
        }
        if is_draining {
            headers.insert(DRAINING, HeaderValue::from_static("true"));
        }
        answer
    }
}
