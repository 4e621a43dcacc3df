//! Asks each proxy what it has programmed: often while it has catching up to do, else seldom.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tokio::{
    sync::{Notify, Semaphore, watch},
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::debug;

use super::{masquerade, request::backing_name};
use crate::{
    model::{
        ServiceName,
        status::{ServiceState, Status},
        tenancy::Veto,
    },
    operator::{names, proxies},
};

const EAGER: Duration = Duration::from_millis(50);
const IDLE: Duration = Duration::from_secs(3);
/// A report stands through this many failures to renew it.
const FORGIVEN: u32 = 2;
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
pub enum Word {
    #[default]
    Awaited,
    Silent,
    Said(Arc<Report>),
}

#[derive(Debug, Default, PartialEq)]
pub struct Report {
    /// Of the config in force.
    pub hash: String,
    pub services: HashMap<ServiceName, Sight>,
    /// All that it listens on.
    pub ports: HashSet<u16>,
    /// The Services with live flows, by the names of their backing Services.
    pub with_flows: HashMap<String, ServiceName>,
    /// The address from which it sees the operator come, if that is not the operator's.
    pub masquerade: Option<IpAddr>,
    pub has_checks_port: bool,
}

/// One Service on one proxy.
#[derive(Clone, Debug, PartialEq)]
pub struct Sight {
    pub state: ServiceState,
    /// Why it refuses the target.
    pub veto: Option<Veto>,
    pub ports: Vec<u16>,
    pub opened: u64,
    /// When `opened` was last seen to grow.
    pub last_arrival: Option<Instant>,
}

impl Proxy {
    fn of(pod: &Pod) -> Option<Self> {
        let group = pod.labels().get(names::GROUP);
        Some(Self {
            group: group.filter(|it| proxies::is_of(pod, it))?.clone(),
            uid: pod.uid()?,
            address: proxies::address(pod)?,
            ready: proxies::is_ready(pod) && pod.metadata.deletion_timestamp.is_none(),
        })
    }
}

impl Word {
    pub fn report(&self) -> Option<&Report> {
        match self {
            Self::Said(report) => Some(report),
            _ => None,
        }
    }
}

pub struct Reports {
    polls: HashMap<Proxy, Poll>,
    turns: Arc<Semaphore>,
    changed: Arc<Notify>,
}

struct Poll {
    wanted: watch::Sender<[String; 2]>,
    word: watch::Receiver<Word>,
    _task: JoinSet<()>,
}

impl Reports {
    pub fn new(changed: Arc<Notify>) -> Self {
        let (polls, turns) = (HashMap::new(), Arc::new(Semaphore::new(AT_ONCE)));
        Self {
            polls,
            turns,
            changed,
        }
    }

    /// Asks the proxies among these Pods from now on, and returns the latest word of each.
    pub fn hear(&mut self, pods: Vec<Arc<Pod>>) -> Vec<(Proxy, Word)> {
        let mut before = std::mem::take(&mut self.polls);
        let hear = |pod: Arc<Pod>| {
            let proxy = Proxy::of(&pod)?;
            let poll = before.remove(&proxy).unwrap_or_else(|| {
                let ((wanted, hash), (tell, word)) = (
                    watch::channel(Default::default()),
                    watch::channel(Word::Awaited),
                );
                let task = poll(pod, hash, tell, self.turns.clone(), self.changed.clone());
                let _task = JoinSet::from_iter([task]);
                Poll {
                    wanted,
                    word,
                    _task,
                }
            });
            let word = poll.word.borrow().clone();
            self.polls.insert(proxy.clone(), poll);
            Some((proxy, word))
        };
        pods.into_iter().filter_map(hear).collect()
    }

    /// Says which config a group's proxies are about to report.
    pub fn expect(&self, group: &str, hashes: [String; 2]) {
        for (_, poll) in self.polls.iter().filter(|(it, _)| it.group == group) {
            if *poll.wanted.borrow() != hashes {
                poll.wanted.send_replace(hashes.clone());
            }
        }
    }
}

async fn poll(
    pod: Arc<Pod>,
    mut wanted: watch::Receiver<[String; 2]>,
    tell: watch::Sender<Word>,
    turns: Arc<Semaphore>,
    changed: Arc<Notify>,
) {
    let (mut failures, mut eager) = (0, EAGER);
    loop {
        let turn = turns.acquire().await;
        let began = Instant::now();
        let before = tell.borrow().clone();
        let word = match ask(&pod).await {
            Ok((status, caller)) => {
                failures = 0;
                Word::Said(Arc::new(digest(status, caller, before.report())))
            }
            Err(cause) => {
                debug!(pod = pod.name_any(), "a proxy gives no status: {cause}");
                failures += 1;
                if failures > FORGIVEN {
                    Word::Silent
                } else {
                    before.clone()
                }
            }
        };
        drop(turn);
        let is_settled = word.report().is_some_and(|it| {
            let is_resolving = |it: &Sight| it.state == ServiceState::Resolving;
            wanted.borrow_and_update().contains(&it.hash) && !it.services.values().any(is_resolving)
        });
        if word != before {
            tell.send_replace(word);
            changed.notify_one();
        }
        // A long answer costs both sides, so it is asked for less often.
        sleep((began.elapsed() * 2).clamp(EAGER, IDLE)).await;
        eager = (eager * 3 / 2).min(IDLE);
        if timeout(if is_settled { IDLE } else { eager }, wanted.changed())
            .await
            .is_ok()
        {
            eager = EAGER;
        }
    }
}

async fn ask(pod: &Pod) -> Result<(Status, Option<IpAddr>), String> {
    let (status, caller) = proxies::status_and_caller(pod)
        .await
        .map_err(|it| it.to_string())?;
    match status.dataplane.flows {
        Some(_) => Ok((status, caller)),
        None => Err("it cannot read its counters".into()),
    }
}

fn digest(status: Status, caller: Option<IpAddr>, before: Option<&Report>) -> Report {
    let now = Instant::now();
    let ports = status.services.iter().flat_map(|it| &it.ports);
    let ports = ports.map(|it| it.listen_port.get()).collect();
    let with_flows = status
        .services
        .iter()
        .filter(|it| it.active.tcp + it.active.udp > 0);
    let with_flows = with_flows
        .map(|service| (backing_name(service.name.as_str()), service.name.clone()))
        .collect();
    let services = status.services.into_iter().map(|it| {
        let opened = it.opened.tcp + it.opened.udp;
        let old = before.and_then(|before| before.services.get(&it.name));
        let sight = Sight {
            state: it.state,
            veto: it.detail.as_deref().and_then(Veto::ending),
            ports: it.ports.iter().map(|it| it.listen_port.get()).collect(),
            opened,
            last_arrival: old
                .and_then(|old| (opened > old.opened).then_some(now).or(old.last_arrival)),
        };
        (it.name, sight)
    });
    Report {
        hash: status.config.hash,
        services: services.collect(),
        ports,
        with_flows,
        masquerade: caller.and_then(masquerade::foreign),
        has_checks_port: status.checks_port.is_some(),
    }
}
