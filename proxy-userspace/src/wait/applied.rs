//! Proxies that must have applied a config.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashSet},
    net::SocketAddr,
    time::Duration,
};

use futures_util::{StreamExt, future::LocalBoxFuture, stream};
use serde::Deserialize;

use super::{
    Check, Miss, Subject,
    health::{evaluate, url},
    runner::UNANSWERED,
    within,
};
use crate::{
    k8s::lookup::{Pod, Pods},
    model::status::ConfigStatus,
    net::{dialer::Dialer, http::Request},
};

const STATUS_BYTES: usize = 64 << 20;
const PODS_AT_ONCE: usize = 32;

/// The config's hash, and the way to proxies.
#[derive(Clone)]
pub struct Wanted {
    pub hash: String,
    pub dialer: Dialer,
}

/// No more of `/status` than is needed, so that other versions can be read.
#[derive(Deserialize)]
struct Status {
    version: String,
    ready: bool,
    config: ConfigStatus,
    drain: Drain,
}

#[derive(Deserialize)]
struct Drain {
    draining: bool,
}

impl Wanted {
    fn subject(&self, component: String, url: String) -> Subject {
        let goal = format!("config {} is applied", short(&self.hash));
        Subject {
            component,
            url,
            goal,
        }
    }

    async fn ask(&self, address: &str, limit: Duration) -> Result<(), Miss> {
        let url = url(&format!("http://{address}"), "/status");
        let request = Request::get(url.map_err(|cause| Miss::Never(cause.0))?);
        let request = request.time_limit(limit).body_limit(STATUS_BYTES);
        let answer = request.send_by(&self.dialer).await?;
        evaluate(&answer)?;
        self.evaluate(answer.body())
    }

    fn evaluate(&self, status: &[u8]) -> Result<(), Miss> {
        let status: Status = serde_json::from_slice(status)
            .map_err(|cause| Miss::NotYet(format!("the answer is no gateway's status: {cause}")))?;
        let (has, wanted) = (&status.config.hash, &self.hash);
        if has == wanted {
            // A gateway shows its first config's hash before it has programmed the Services.
            return match status.ready || status.drain.draining {
                true => Ok(()),
                false => Err(Miss::NotYet("it has the config, but is not ready".into())),
            };
        }
        let mut cause = format!("it has config {}, not {}", short(has), short(wanted));
        if status.version != env!("CARGO_PKG_VERSION") {
            cause += &format!("; its version, {}, may hash otherwise", status.version);
        }
        if let Some(error) = status.config.error {
            cause += &format!("; it refused an edit: {error}");
        }
        Err(Miss::NotYet(cause))
    }
}

fn short(hash: &str) -> &str {
    hash.get(..12).unwrap_or(hash)
}

/// One proxy, at `HOST:PORT`.
pub struct AtAddress {
    pub wanted: Wanted,
    pub address: String,
}

impl Check for AtAddress {
    fn subject(&self) -> Subject {
        let url = format!("http://{}/status", self.address);
        self.wanted.subject("proxy".into(), url)
    }

    fn attempt(&self, limit: Duration) -> LocalBoxFuture<'_, Result<(), Miss>> {
        Box::pin(self.wanted.ask(&self.address, limit))
    }
}

/// The proxies that a label selector picks. They are listed anew for each attempt.
pub struct Selected {
    pub wanted: Wanted,
    pub pods: Pods,
    pub selector: String,
    /// Through the API server, for a caller that cannot reach Pods.
    pub relayed: bool,
    /// For a Pod whose spec does not show its `--listen`.
    pub usual_port: u16,
    pub progress: RefCell<Progress>,
}

/// By the Pods' uids.
#[derive(Default)]
pub struct Progress {
    done: HashSet<String>,
    behind: BTreeMap<String, (Subject, String)>,
}

impl Selected {
    fn port(&self, pod: &Pod) -> u16 {
        // An application beside a sidecar may have a `--listen` of its own.
        let listen = pod.containers().find_map(|container| {
            let is_gateway = container.runs("run") && container.flag("config").is_some();
            let flag = container.flag("listen").filter(|_| is_gateway);
            flag.or_else(|| container.variable("OUTFALL_LISTEN").map(str::to_owned))
        });
        let port = listen.and_then(|listen| listen.rsplit(':').next()?.parse().ok());
        port.unwrap_or(self.usual_port)
    }

    fn route(&self, pod: &Pod) -> String {
        format!("{}:{}/proxy/status", pod.name(), self.port(pod))
    }

    fn address(&self, pod: &Pod) -> Option<SocketAddr> {
        Some(SocketAddr::new(pod.address()?, self.port(pod)))
    }

    fn subject_of(&self, pod: &Pod) -> Subject {
        let url = match self.address(pod) {
            Some(address) if !self.relayed => format!("http://{address}/status"),
            _ => format!("{}/{}", self.pods.url(), self.route(pod)),
        };
        self.wanted.subject(format!("Pod {}", pod.name()), url)
    }

    async fn ask(&self, pod: &Pod, limit: Duration) -> Result<(), Miss> {
        match self.address(pod) {
            None => Err(Miss::NotYet("it has no address yet".into())),
            Some(_) if self.relayed => {
                let status = within(limit, self.pods.relay(&self.route(pod))).await?;
                self.wanted.evaluate(status.as_bytes())
            }
            Some(address) => self.wanted.ask(&address.to_string(), limit).await,
        }
    }

    /// Leaves the Pods that are still to be asked, and forgets those that have gone.
    fn keep_behind(&self, pods: &mut Vec<Pod>) {
        let mut progress = self.progress.borrow_mut();
        pods.retain(|pod| !progress.done.contains(pod.uid()));
        let mut before = std::mem::take(&mut progress.behind);
        for pod in pods {
            let error = before
                .remove(pod.uid())
                .map_or(UNANSWERED.into(), |known| known.1);
            (progress.behind).insert(pod.uid().into(), (self.subject_of(pod), error));
        }
    }

    fn note(&self, pod: &Pod, verdict: Result<(), Miss>) {
        let (mut progress, uid) = (self.progress.borrow_mut(), pod.uid().to_owned());
        if let Err(miss) = verdict {
            (progress.behind).insert(uid, (self.subject_of(pod), miss.to_string()));
        } else {
            progress.behind.remove(&uid);
            progress.done.insert(uid);
        }
    }
}

impl Check for Selected {
    fn subject(&self) -> Subject {
        let url = format!("{}?labelSelector={}", self.pods.url(), self.selector);
        self.wanted.subject("proxies".into(), url)
    }

    fn attempt(&self, limit: Duration) -> LocalBoxFuture<'_, Result<(), Miss>> {
        Box::pin(async move {
            let mut pods = super::active_pods(&self.pods, &self.selector, limit).await?;
            let all = pods.len();
            self.keep_behind(&mut pods);
            let ask = |pod| async move { self.note(pod, self.ask(pod, limit).await) };
            (stream::iter(&pods).for_each_concurrent(PODS_AT_ONCE, ask)).await;
            match self.progress.borrow().behind.len() {
                _ if all == 0 => Err(Miss::NotYet("the selector picks no Pod".into())),
                0 => Ok(()),
                behind => Err(Miss::NotYet(format!("waiting for {behind} of {all}"))),
            }
        })
    }

    fn pending_parts(&self) -> Vec<(Subject, String)> {
        let mut all: Vec<_> = self.progress.borrow().behind.values().cloned().collect();
        all.sort_by(|a, b| a.0.component.cmp(&b.0.component));
        all
    }
}
