//! Where a Service's health port leads.
//!
//! A gateway's HTTP port shows all of a group's Services, so the health port leads to the one that
//! has only the checks. But an older gateway lacks that, and drains need every proxy to answer.

use k8s_openapi::{api::core::v1::Service, apimachinery::pkg::util::intstr::IntOrString};

use super::reports::{Poll, Proxy};
use crate::operator::names::{CHECKS_PORT, HTTP_PORT};

/// The name of a container's port. While a proxy has not been heard, the `live` choice stands.
pub fn target(ready: &[&(Proxy, Poll)], live: Option<&Service>) -> &'static str {
    let heard = Vec::from_iter(ready.iter().filter_map(|(_, poll)| poll.report()));
    let is_unsure = heard.is_empty() || heard.len() < ready.len();
    let ports = live.and_then(|service| service.spec.as_ref()?.ports.as_ref());
    let http = Some(IntOrString::String(HTTP_PORT.into()));
    let leads_to_http = ports
        .into_iter()
        .flatten()
        .any(|port| port.target_port == http);
    if heard.iter().any(|report| !report.has_checks_port) || (is_unsure && leads_to_http) {
        HTTP_PORT
    } else {
        CHECKS_PORT
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{from_value, json};

    use super::{
        super::{reports::Report, tests},
        *,
    };

    fn choice(answers: &[Option<bool>], live: &str) -> &'static str {
        let proxy = |poll: &Option<bool>| {
            let said = |has_checks_port| {
                Poll::Answered(Arc::new(Report {
                    has_checks_port,
                    ..Report::default()
                }))
            };
            (tests::proxy(), poll.map_or(Poll::Pending, said))
        };
        let proxies = Vec::from_iter(answers.iter().map(proxy));
        let live = from_value(json!({"spec": {"ports": [{"port": 9002, "targetPort": live}]}}));
        target(&Vec::from_iter(&proxies), Some(&live.unwrap()))
    }

    #[test]
    fn the_health_port_moves_once_every_ready_proxy_is_known_to_have_the_checks_port() {
        for live in [HTTP_PORT, CHECKS_PORT] {
            assert_eq!(choice(&[Some(true), Some(true)], live), CHECKS_PORT);
            assert_eq!(choice(&[Some(true), Some(false)], live), HTTP_PORT);
            assert_eq!(choice(&[Some(true), None], live), live);
            assert_eq!(choice(&[], live), live);
        }
    }
}
