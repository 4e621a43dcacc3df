//! A URL that must answer with a 2xx status.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use futures_util::future::LocalBoxFuture;
use hyper::{StatusCode, Uri, header::LOCATION};

use super::{BadInput, Check, Miss, Subject, within};
use crate::{
    k8s::lookup::Pods,
    net::{
        dialer::Dialer,
        http::{Request, Response},
    },
};

pub struct Health {
    component: String,
    url: Uri,
    /// Asked when `url` does not exist.
    older: Option<Uri>,
    dialer: Dialer,
    refused: Refused,
}

/// What to do when a request with no credentials gets 401 or 403.
pub enum Refused {
    Report,
    SuggestKubeconfig,
    AskAs(Pods),
}

impl Health {
    pub fn new(component: &str, url: Uri, dialer: Dialer) -> Self {
        Self {
            component: component.to_owned(),
            url,
            older: None,
            dialer,
            refused: Refused::Report,
        }
    }

    /// A Kubernetes component's `/livez`, or `/healthz` in a version that has none.
    pub fn livez(component: &str, origin: &str, dialer: Dialer) -> Result<Self, BadInput> {
        Ok(Self {
            older: Some(url(origin, "/healthz")?),
            ..Self::new(component, url(origin, "/livez")?, dialer)
        })
    }

    pub fn if_refused(self, refused: Refused) -> Self {
        Self { refused, ..self }
    }

    async fn ask(&self, url: &Uri, limit: Duration) -> Result<Response, Miss> {
        let request = Request::get(url.clone()).error_body_only();
        Ok(request.time_limit(limit).send_by(&self.dialer).await?)
    }
}

impl Check for Health {
    fn subject(&self) -> Subject {
        let proxy = self.dialer.proxies.to(&self.url);
        let through = proxy.map(|proxy| format!(", through the proxy {proxy}"));
        Subject {
            component: self.component.clone(),
            url: self.url.to_string(),
            goal: format!("it answers 2xx{}", through.unwrap_or_default()),
        }
    }

    fn attempt(&self, limit: Duration) -> LocalBoxFuture<'_, Result<(), Miss>> {
        Box::pin(async move {
            let answer = self.ask(&self.url, limit).await?;
            match (answer.status().as_u16(), &self.refused) {
                (401 | 403, Refused::AskAs(user)) => {
                    return within(limit, user.text(self.url.path())).await.map(drop);
                }
                (401 | 403, Refused::SuggestKubeconfig) => {
                    let why = "it takes no anonymous request; give --kubeconfig";
                    return Err(Miss::NotYet(format!("status {}: {why}", answer.status())));
                }
                _ => {}
            }
            match &self.older {
                Some(older) if answer.status() == StatusCode::NOT_FOUND => {
                    let verdict = self
                        .ask(older, limit)
                        .await
                        .and_then(|answer| evaluate(&answer));
                    verdict.map_err(|miss| Miss::NotYet(format!("at {}: {miss}", older.path())))
                }
                _ => evaluate(&answer),
            }
        })
    }
}

/// Passes a 2xx answer. Of any other it keeps what says why.
pub(super) fn evaluate(answer: &Response) -> Result<(), Miss> {
    let status = answer.status();
    if status.is_success() {
        return Ok(());
    }
    let body = String::from_utf8_lossy(answer.body());
    // Kubernetes' programs list every check, and mark the failed ones so.
    let failed: Vec<_> = body
        .lines()
        .filter(|line| line.starts_with("[-]"))
        .collect();
    let location = answer.headers().get(LOCATION);
    let detail = match location.and_then(|value| value.to_str().ok()) {
        Some(location) => format!("redirects are not followed, and this one is to {location}"),
        None if failed.is_empty() => body.trim().to_owned(),
        None => failed.join(", "),
    };
    let colon = if detail.is_empty() { "" } else { ": " };
    Err(Miss::NotYet(format!("status {status}{colon}{detail}")))
}

/// A component that has no health port.
pub struct Skipped {
    pub component: &'static str,
    pub reason: &'static str,
}

impl Check for Skipped {
    fn subject(&self) -> Subject {
        Subject {
            component: self.component.into(),
            url: String::new(),
            goal: self.reason.into(),
        }
    }

    fn attempt(&self, _: Duration) -> LocalBoxFuture<'_, Result<(), Miss>> {
        Box::pin(async { Ok(()) })
    }

    fn is_skipped(&self) -> bool {
        true
    }
}

pub(super) fn url(origin: &str, path: &str) -> Result<Uri, BadInput> {
    let text = format!("{origin}{path}");
    text.parse()
        .map_err(|cause| BadInput(format!("{text}: {cause}")))
}

/// Where a server that is bound to `address` is reached from its own host.
pub(super) fn local(address: IpAddr, port: u16) -> SocketAddr {
    match address {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, port).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, port).into(),
        _ => (address, port).into(),
    }
}
