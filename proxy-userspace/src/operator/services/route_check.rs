//! Finds out when a Service can be reached the way a workload would reach it.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use hyper::Uri;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Api, api::ListParams};
use tokio::{
    sync::{Notify, Semaphore, watch},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{masquerade, request::Revision};
use crate::{
    model::ServiceName,
    net::{dns::Resolver, http::Request},
    operator::{names::SLICE_SERVICE, proxies},
};

/// What other nodes get to catch up with the operator's own. kube-proxy syncs once a second.
const SETTLE_TIME: Duration = Duration::from_secs(2);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(200))
    .with_factor(1.25)
    .with_max_delay(Duration::from_secs(3))
    .without_max_times();
const DIAL_LIMIT: Duration = Duration::from_millis(500);
const TIME_LIMIT: Duration = Duration::from_secs(10);
/// A failure is told only after this long, since the first few are expected.
const REPORT_AFTER: Duration = Duration::from_secs(30);
const AT_ONCE: usize = 16;

/// What leads to a Service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    pub revision: Revision,
    /// The full name that workloads use. Ingress has none.
    pub host: Option<String>,
    /// The Service that clients come by.
    pub service: String,
    /// At the ClusterIP Service's ClusterIP.
    pub health: SocketAddr,
    pub listen_ports: Vec<i32>,
    /// The uids of the group's ready Pods.
    pub proxies: Vec<String>,
    /// If it leads to these and not to the Pods, it has no health port to try.
    pub floating_addresses: Vec<IpAddr>,
    /// Its clients are admitted only if they keep their addresses on the way.
    pub needs_pod_addresses: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RouteState {
    Pending,
    Failing(String),
    /// It is reached, but the proxies see this address in place of the Pod's.
    Masqueraded(IpAddr),
    Routed,
}

pub struct RouteChecks {
    checks: HashMap<ServiceName, Check>,
    /// The revisions that have been reached.
    routed: HashMap<ServiceName, Revision>,
    prober: Arc<Prober>,
}

struct Check {
    path: Path,
    state: watch::Receiver<RouteState>,
    _task: JoinSet<()>,
}

struct Prober {
    slices: Api<EndpointSlice>,
    resolver: Resolver,
    permits: Semaphore,
    changed: Arc<Notify>,
}

impl RouteChecks {
    pub fn new(slices: Api<EndpointSlice>, changed: Arc<Notify>) -> Self {
        let (resolver, permits) = (Resolver::system(), Semaphore::new(AT_ONCE));
        Self {
            checks: HashMap::new(),
            routed: HashMap::new(),
            prober: Arc::new(Prober {
                slices,
                resolver,
                permits,
                changed,
            }),
        }
    }

    /// Takes a revision as routed, as the last leader's status says.
    pub fn trust(&mut self, name: ServiceName, revision: Revision) {
        self.routed.insert(name, revision);
    }

    /// Drops the checks and the results of all other Services.
    pub fn keep_only(&mut self, stays: impl Fn(&ServiceName) -> bool) {
        self.checks.retain(|name, _| stays(name));
        self.routed.retain(|name, _| stays(name));
    }

    pub fn is_routed(&self, name: &ServiceName, revision: &Revision) -> bool {
        self.routed.get(name) == Some(revision)
    }

    /// Begins a check of this path unless one runs, and says how it stands.
    pub fn check(&mut self, name: &ServiceName, path: Path) -> RouteState {
        if let Some(check) = self.checks.get(name).filter(|check| check.path == path) {
            let state = check.state.borrow().clone();
            if state == RouteState::Routed {
                self.checks.remove(name);
                self.trust(name.clone(), path.revision);
            }
            return state;
        }
        let (sender, state) = watch::channel(RouteState::Pending);
        let _task = JoinSet::from_iter([self.prober.clone().persist(path.clone(), sender)]);
        self.checks
            .insert(name.clone(), Check { path, state, _task });
        RouteState::Pending
    }
}

impl Prober {
    async fn persist(self: Arc<Self>, path: Path, sender: watch::Sender<RouteState>) {
        let began = Instant::now();
        for pause in BACKOFF.build() {
            sleep(pause).await;
            let _permit = self.permits.acquire().await;
            let outcome = timeout(TIME_LIMIT, self.attempt(&path)).await;
            match outcome.unwrap_or_else(|_| Err("DNS or the API gives no answer".into())) {
                Ok(None) => break,
                Ok(Some(seen)) => drop(sender.send_replace(RouteState::Masqueraded(seen))),
                Err(cause) if began.elapsed() > REPORT_AFTER => {
                    drop(sender.send_replace(RouteState::Failing(cause)))
                }
                Err(_) => {}
            }
        }
        sleep(SETTLE_TIME).await;
        sender.send_replace(RouteState::Routed);
        self.changed.notify_one();
    }

    /// The name comes last: asked for too early, its absence would be cached for the workloads too.
    /// Gives the address that the proxy saw, if that shuts the Service's clients out.
    async fn attempt(&self, path: &Path) -> Result<Option<IpAddr>, String> {
        let Path {
            host,
            service,
            health,
            ..
        } = path;
        if path.floating_addresses.is_empty() {
            let request = Request::get(Uri::from_static("http://service/healthz"));
            let request = request.time_limit(DIAL_LIMIT).headers_only();
            let answer = request.send_to(*health).await;
            let answer =
                answer.map_err(|_| format!("the operator gets no answer from {health}"))?;
            let seen = proxies::caller(answer.headers()).filter(|_| path.needs_pod_addresses);
            if let Some(seen) = seen.and_then(masquerade::foreign) {
                return Ok(Some(seen));
            }
        }

        // The health port may still answer by the rules for the former ports or group.
        let of_service = ListParams::default().labels(&format!("{SLICE_SERVICE}={service}"));
        let slices = self.slices.list(&of_service.match_any()).await;
        let slices = slices.map_err(|cause| format!("cannot list EndpointSlices: {cause}"))?;
        if !lead_to(&slices.items, path) {
            return Err(format!(
                "the EndpointSlices of Service {service} are not up to date"
            ));
        }

        let Some(host) = host else {
            return Ok(None);
        };
        let found: Vec<IpAddr> = (self.resolver.addresses(&format!("{host}.")).await)
            .map_err(|cause| format!("{host}: {cause}"))?;
        match found.contains(&health.ip()) {
            true => Ok(None),
            false => Err(format!("{host} does not resolve to {}", health.ip())),
        }
    }
}

/// Whether there is a ready endpoint, and each is one of the path's, with every listen port.
fn lead_to(slices: &[EndpointSlice], path: &Path) -> bool {
    let mut verdicts = Vec::new();
    for slice in slices {
        let has = |port: &i32| {
            slice
                .ports
                .iter()
                .flatten()
                .any(|listed| listed.port == Some(*port))
        };
        for endpoint in &slice.endpoints {
            let uid = endpoint
                .target_ref
                .as_ref()
                .and_then(|pod| pod.uid.as_ref());
            if endpoint
                .conditions
                .as_ref()
                .and_then(|conditions| conditions.ready)
                != Some(false)
            {
                let is_floating = |text: &String| {
                    (text.parse()).is_ok_and(|address| path.floating_addresses.contains(&address))
                };
                let is_wanted = match path.floating_addresses[..] {
                    [] => uid.is_some_and(|uid| path.proxies.contains(uid)),
                    _ => endpoint.addresses.iter().all(is_floating),
                };
                verdicts.push(is_wanted && path.listen_ports.iter().all(has));
            }
        }
    }
    !verdicts.is_empty() && !verdicts.contains(&false)
}
