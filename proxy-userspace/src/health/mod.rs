//! The health routes of the gateway and the API proxy: their `checks`, put into `words`.

mod audience;
mod checks;
mod words;

use std::net::IpAddr;

pub use audience::Audience;
pub use checks::{Check, DrainFacts, Facts, Probe, Startup};
use hyper::{Method, StatusCode, header::HeaderValue};

use crate::{
    evidence::{DRAINING, POD_IPV4, POD_IPV6},
    net::server::answer::{Answer, Refusal, TEXT, answer},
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
    let (status, text) = match name {
        "" => words::all(route, &checks(probe), query),
        name => words::one(route, &checks(probe), name),
    };
    Ok(answer(status, TEXT, text))
}

/// The headers by which a drain's probe tells who has answered it.
pub struct Signature(Vec<(&'static str, HeaderValue)>);

impl Signature {
    pub fn new(pod_ips: &[IpAddr]) -> Self {
        let header = |name, of_family: fn(&IpAddr) -> bool| {
            let address = pod_ips.iter().copied().find(of_family)?;
            Some((name, HeaderValue::try_from(address.to_string()).ok()?))
        };
        let headers = [
            header(POD_IPV4, IpAddr::is_ipv4),
            header(POD_IPV6, IpAddr::is_ipv6),
        ];
        Self(headers.into_iter().flatten().collect())
    }

    pub fn sign(&self, result: Result<Answer, Refusal>, is_draining: bool) -> Answer {
        let mut answer = result.unwrap_or_else(Refusal::into_answer);
        let headers = answer.headers_mut();
        for (name, value) in &self.0 {
            headers.insert(*name, value.clone());
        }
        if is_draining {
            headers.insert(DRAINING, HeaderValue::from_static("true"));
        }
        answer
    }
}
