//! Finds out when a Service can be reached the way a workload would reach it.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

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
    operator::proxies,
};

/// What other nodes get to catch up with the operator's own. kube-proxy syncs once a second.
const SETTLING: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
const DIAL_LIMIT: Duration = Duration::from_millis(500);
const TIME_LIMIT: Duration = Duration::from_secs(10);
/// A failure is told only after this long, since the first few are expected.
const DISCRETION: Duration = Duration::from_secs(30);
const AT_ONCE: usize = 16;

/// What leads to a Service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Way {
    pub revision: Revision,
    /// The full name that workloads use. Ingress has none.
    pub host: Option<String>,
    /// The Service that clients come by.
    pub service: String,
    /// At the backing Service's ClusterIP.
    pub health: SocketAddr,
    pub listen_ports: Vec<i32>,
    /// The uids of the group's ready Pods.
    pub proxies: Vec<String>,
    /// Its clients are admitted only if they keep their addresses on the way.
    pub needs_pod_addresses: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reach {
    Unproven,
    Failing(String),
    /// It is reached, but the proxies see this address in place of the Pod's.
    Masqueraded(IpAddr),
    Proven,
}

pub struct Trials {
    trials: HashMap<ServiceName, Trial>,
    /// The revisions that have been reached.
    proven: HashMap<ServiceName, Revision>,
    tools: Arc<Tools>,
}

struct Trial {
    way: Way,
    reach: watch::Receiver<Reach>,
    _task: JoinSet<()>,
}

struct Tools {
    slices: Api<EndpointSlice>,
    resolver: Resolver,
    turns: Semaphore,
    changed: Arc<Notify>,
}

impl Trials {
    pub fn new(slices: Api<EndpointSlice>, changed: Arc<Notify>) -> Self {
        let (resolver, turns) = (Resolver::system(), Semaphore::new(AT_ONCE));
        Self {
            trials: HashMap::new(),
            proven: HashMap::new(),
            tools: Arc::new(Tools {
                slices,
                resolver,
                turns,
                changed,
            }),
        }
    }

    /// Takes a predecessor's word.
    pub fn trust(&mut self, name: ServiceName, revision: Revision) {
        self.proven.insert(name, revision);
    }

    /// Drops the trials and the proofs of all other Services.
    pub fn keep_only(&mut self, stays: impl Fn(&ServiceName) -> bool) {
        self.trials.retain(|name, _| stays(name));
        self.proven.retain(|name, _| stays(name));
    }

    pub fn is_proven(&self, name: &ServiceName, revision: &Revision) -> bool {
        self.proven.get(name) == Some(revision)
    }

    /// Begins a trial of this way unless one runs, and says how it stands.
    pub fn try_out(&mut self, name: &ServiceName, way: Way) -> Reach {
        if let Some(trial) = self.trials.get(name).filter(|it| it.way == way) {
            let reach = trial.reach.borrow().clone();
            if reach == Reach::Proven {
                self.trials.remove(name);
                self.trust(name.clone(), way.revision);
            }
            return reach;
        }
        let (tell, reach) = watch::channel(Reach::Unproven);
        let _task = JoinSet::from_iter([self.tools.clone().persist(way.clone(), tell)]);
        self.trials
            .insert(name.clone(), Trial { way, reach, _task });
        Reach::Unproven
    }
}

impl Tools {
    async fn persist(self: Arc<Self>, way: Way, tell: watch::Sender<Reach>) {
        let (began, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            sleep(pause).await;
            let _turn = self.turns.acquire().await;
            let outcome = timeout(TIME_LIMIT, self.attempt(&way)).await;
            match outcome.unwrap_or_else(|_| Err("DNS or the API gives no answer".into())) {
                Ok(None) => break,
                Ok(Some(seen)) => drop(tell.send_replace(Reach::Masqueraded(seen))),
                Err(cause) if began.elapsed() > DISCRETION => {
                    drop(tell.send_replace(Reach::Failing(cause)))
                }
                Err(_) => {}
            }
            pause = (pause * 5 / 4).min(LONGEST_PAUSE);
        }
        sleep(SETTLING).await;
        tell.send_replace(Reach::Proven);
        self.changed.notify_one();
    }

    /// The name comes last: asked for too early, its absence would be cached for the workloads too.
    /// Gives the address that the proxy saw, if that shuts the Service's clients out.
    async fn attempt(&self, way: &Way) -> Result<Option<IpAddr>, String> {
        let Way {
            host,
            service,
            health,
            ..
        } = way;
        let request = Request::get(Uri::from_static("http://service/healthz"));
        let answer = request
            .time_limit(DIAL_LIMIT)
            .headers_only()
            .send_to(*health)
            .await;
        let answer = answer.map_err(|_| format!("the operator gets no answer from {health}"))?;
        let seen = proxies::caller(answer.headers()).filter(|_| way.needs_pod_addresses);
        if let Some(seen) = seen.and_then(masquerade::foreign) {
            return Ok(Some(seen));
        }

        // The health port may still answer by the rules for the former ports or group.
        let of_service =
            ListParams::default().labels(&format!("kubernetes.io/service-name={service}"));
        let slices = self.slices.list(&of_service.match_any()).await;
        let slices = slices.map_err(|cause| format!("cannot list EndpointSlices: {cause}"))?;
        if !lead_to(&slices.items, way) {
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

/// Whether there is a ready endpoint, and each is one of the group's Pods with every listen port.
fn lead_to(slices: &[EndpointSlice], way: &Way) -> bool {
    let mut verdicts = Vec::new();
    for slice in slices {
        let has = |port: &i32| {
            slice
                .ports
                .iter()
                .flatten()
                .any(|it| it.port == Some(*port))
        };
        for endpoint in &slice.endpoints {
            let uid = endpoint.target_ref.as_ref().and_then(|it| it.uid.as_ref());
            if endpoint.conditions.as_ref().and_then(|it| it.ready) != Some(false) {
                verdicts.push(
                    uid.is_some_and(|it| way.proxies.contains(it))
                        && way.listen_ports.iter().all(has),
                );
            }
        }
    }
    !verdicts.is_empty() && !verdicts.contains(&false)
}
