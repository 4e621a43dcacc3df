//! Asks each proxy what it has programmed: often while it has catching up to do, else seldom.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tokio::{
    sync::{Notify, Semaphore, watch},
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::debug;

use super::{masquerade, request::cluster_service_name};
use crate::{
    model::{
        ServiceName,
        floating::FloatingStatus,
        status::{ServiceState, Status},
        symptoms::{Attempts, Denial, DownCause},
        tenancy::Veto,
    },
    operator::{names, proxies},
};

const EAGER: Duration = Duration::from_millis(50);
const IDLE: Duration = Duration::from_secs(3);
const CATCH_UP: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(EAGER)
    .with_factor(1.5)
    .with_max_delay(IDLE)
    .without_max_times();
/// A report stands through this many failures to renew it.
const TOLERATED_FAILURES: u32 = 2;
const AT_ONCE: usize = 16;

/// A proxy's Pod. When any of this changes, what it said before no longer counts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Proxy {
    pub group: String,
    pub uid: String,
    pub address: SocketAddr,
    /// Ready, and not being deleted.
    pub ready: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Poll {
    #[default]
    Pending,
    Unanswered,
    Answered(Arc<Report>),
}

#[derive(Debug, Default, PartialEq)]
pub struct Report {
    /// Of the config in force.
    pub hash: String,
    pub services: HashMap<ServiceName, ServiceReport>,
    /// All that it listens on.
    pub ports: HashSet<u16>,
    /// The Services with live flows, by the names of their ClusterIP Services.
    pub with_flows: HashMap<String, ServiceName>,
    /// The address from which it sees the operator come, if that is not the operator's.
    pub masquerade: Option<IpAddr>,
    pub has_checks_port: bool,
    /// Without its counts, so that traffic alone makes no reconcile.
    pub floating: FloatingStatus,
}

/// One Service on one proxy.
#[derive(Clone, Debug, PartialEq)]
pub struct ServiceReport {
    pub state: ServiceState,
    /// Why it refuses the target.
    pub veto: Option<Veto>,
    pub cause: Option<DownCause>,
    pub ports: Vec<u16>,
    pub opened: u64,
    /// When `opened` was last seen to grow.
    pub last_arrival: Option<Instant>,
    pub attempts: Attempts,
    pub denials: Vec<Denial>,
    pub sources: Vec<IpAddr>,
}

impl Proxy {
    fn of(pod: &Pod) -> Option<Self> {
        let group = pod.labels().get(names::GROUP);
        Some(Self {
            group: group.filter(|name| proxies::is_of(pod, name))?.clone(),
            uid: pod.uid()?,
            address: proxies::address(pod)?,
            ready: proxies::is_ready(pod) && pod.metadata.deletion_timestamp.is_none(),
        })
    }
}

impl Poll {
    pub fn report(&self) -> Option<&Report> {
        match self {
            Self::Answered(report) => Some(report),
            _ => None,
        }
    }
}

pub struct Reports {
    polls: HashMap<Proxy, Poller>,
    permits: Arc<Semaphore>,
    changed: Arc<Notify>,
}

struct Poller {
    wanted: watch::Sender<[String; 2]>,
    poll: watch::Receiver<Poll>,
    _task: JoinSet<()>,
}

impl Reports {
    pub fn new(changed: Arc<Notify>) -> Self {
        let (polls, permits) = (HashMap::new(), Arc::new(Semaphore::new(AT_ONCE)));
        Self {
            polls,
            permits,
            changed,
        }
    }

    /// Asks the proxies among these Pods from now on, and returns the latest answer of each.
    pub fn poll_all(&mut self, pods: Vec<Arc<Pod>>) -> Vec<(Proxy, Poll)> {
        let mut before = std::mem::take(&mut self.polls);
        let track = |pod: Arc<Pod>| {
            let proxy = Proxy::of(&pod)?;
            let poller = before.remove(&proxy).unwrap_or_else(|| {
                let (wanted, hash) = watch::channel(Default::default());
                let (sender, poll) = watch::channel(Poll::Pending);
                let task = keep_polling(
                    pod,
                    hash,
                    sender,
                    self.permits.clone(),
                    self.changed.clone(),
                );
                let _task = JoinSet::from_iter([task]);
                Poller {
                    wanted,
                    poll,
                    _task,
                }
            });
            let poll = poller.poll.borrow().clone();
            self.polls.insert(proxy.clone(), poller);
            Some((proxy, poll))
        };
        pods.into_iter().filter_map(track).collect()
    }

    /// Says which config a group's proxies are about to report.
    pub fn expect(&self, group: &str, hashes: [String; 2]) {
        for (_, poll) in self.polls.iter().filter(|(proxy, _)| proxy.group == group) {
            if *poll.wanted.borrow() != hashes {
                poll.wanted.send_replace(hashes.clone());
            }
        }
    }
}

async fn keep_polling(
    pod: Arc<Pod>,
    mut wanted: watch::Receiver<[String; 2]>,
    sender: watch::Sender<Poll>,
    permits: Arc<Semaphore>,
    changed: Arc<Notify>,
) {
    let (mut failures, mut backoff) = (0, CATCH_UP.build());
    loop {
        let permit = permits.acquire().await;
        let began = Instant::now();
        let before = sender.borrow().clone();
        let poll = match ask(&pod).await {
            Ok((status, caller)) => {
                failures = 0;
                Poll::Answered(Arc::new(summarise(status, caller, before.report())))
            }
            Err(cause) => {
                debug!(pod = pod.name_any(), "a proxy gives no status: {cause}");
                failures += 1;
                if failures > TOLERATED_FAILURES {
                    Poll::Unanswered
                } else {
                    before.clone()
                }
            }
        };
        drop(permit);
        let is_settled = poll.report().is_some_and(|report| {
            let is_resolving = |service: &ServiceReport| service.state == ServiceState::Resolving;
            wanted.borrow_and_update().contains(&report.hash)
                && !report.services.values().any(is_resolving)
                && (report.floating.announced || report.floating.addresses.is_empty())
        });
        if poll != before {
            sender.send_replace(poll);
            changed.notify_one();
        }
        // A long answer costs both sides, so it is asked for less often.
        sleep((began.elapsed() * 2).clamp(EAGER, IDLE)).await;
        let pause = backoff.next().filter(|_| !is_settled).unwrap_or(IDLE);
        if timeout(pause, wanted.changed()).await.is_ok() {
            backoff = CATCH_UP.build();
        }
    }
}

async fn ask(pod: &Pod) -> Result<(Status, Option<IpAddr>), String> {
    let (status, caller) = proxies::status_and_caller(pod)
        .await
        .map_err(|cause| cause.to_string())?;
    match status.dataplane.flows {
        Some(_) => Ok((status, caller)),
        None => Err("it cannot read its counters".into()),
    }
}

fn summarise(status: Status, caller: Option<IpAddr>, before: Option<&Report>) -> Report {
    let now = Instant::now();
    let ports = status.services.iter().flat_map(|service| &service.ports);
    let ports = ports.map(|port| port.listen_port.get()).collect();
    let with_flows = status
        .services
        .iter()
        .filter(|service| service.active.tcp + service.active.udp > 0);
    let with_flows = with_flows
        .map(|service| {
            (
                cluster_service_name(service.name.as_str()),
                service.name.clone(),
            )
        })
        .collect();
    let services = status.services.into_iter().map(|service| {
        let opened = service.opened.tcp + service.opened.udp;
        let old = before.and_then(|before| before.services.get(&service.name));
        let reported = ServiceReport {
            state: service.state,
            veto: service.detail.as_deref().and_then(Veto::ending),
            ports: service
                .ports
                .iter()
                .map(|port| port.listen_port.get())
                .collect(),
            cause: service.cause,
            attempts: service.attempts,
            denials: service.denials,
            sources: service.sources,
            opened,
            last_arrival: old
                .and_then(|old| (opened > old.opened).then_some(now).or(old.last_arrival)),
        };
        (service.name, reported)
    });
    Report {
        hash: status.config.hash,
        services: services.collect(),
        ports,
        with_flows,
        masquerade: caller.and_then(masquerade::foreign),
        has_checks_port: status.checks_port.is_some(),
        floating: FloatingStatus {
            flows: 0,
            replication_lag_seconds: None,
            rejected: Default::default(),
            ..status.floating.unwrap_or_default()
        },
    }
}
