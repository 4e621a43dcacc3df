//! One name server, and whether it has fallen silent.

use std::{
    net::IpAddr,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures_util::future::{Either, select};
use hickory_resolver::{
    TokioResolver,
    config::{NameServerConfig, ResolveHosts, ResolverConfig, ResolverOpts},
    net::{DnsError, NetError, runtime::TokioRuntimeProvider},
    proto::{
        op::ResponseCode,
        rr::{Name, RecordType},
    },
};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use super::conf::Conf;

/// One name with no answer may lie in a broken zone. So many, and the server is at fault.
const SILENT_AFTER: usize = 2;
/// Questions at once on a TCP connection: more than all lookups can have open.
const PIPELINE: usize = 256;
/// How long a conclusive reply waits for the other family's. Some firewalls drop AAAA questions.
const OTHER_FAMILY_WAIT: Duration = Duration::from_millis(500);

/// What was learned about one family.
#[derive(Clone, Debug)]
pub(super) enum Reply {
    Addresses(Vec<IpAddr>, Duration),
    /// NXDOMAIN, or an empty answer for a name that `exists`.
    Denied {
        exists: bool,
        ttl: Option<Duration>,
    },
    /// SERVFAIL, or an answer that cannot be used.
    Error(String),
    /// Any other error code: the server will not tell.
    Refusal(String),
    /// No server was reached.
    Silence(String),
}

impl Reply {
    pub fn is_conclusive(&self) -> bool {
        matches!(self, Self::Addresses(..) | Self::Denied { .. })
    }

    pub fn is_silence(&self) -> bool {
        matches!(self, Self::Silence(_))
    }
}

pub(super) struct Server {
    address: IpAddr,
    client: TokioResolver,
    no_aaaa: bool,
    liveness: Mutex<Liveness>,
    /// For the one question that stays open in full while the server is silent.
    probing: Arc<Semaphore>,
}

#[derive(Default)]
struct Liveness {
    last_reply: Option<Instant>,
    /// The first names that it has left unanswered since.
    unanswered: Vec<Name>,
}

impl Server {
    pub fn new(address: IpAddr, conf: &Conf) -> Result<Self, NetError> {
        let mut options = ResolverOpts::default();
        // A question over UDP is sent several times within the time-out.
        (options.timeout, options.edns0) = (conf.timeout, conf.edns0);
        // The callers retry and remember.
        (options.attempts, options.cache_size) = (0, 0);
        options.use_hosts_file = ResolveHosts::Never;
        // hickory's own choice ranges over the listen ports too.
        options.os_port_selection = true;
        options.max_active_requests = PIPELINE;
        let config = ResolverConfig::from_name_servers(vec![match conf.use_vc {
            true => NameServerConfig::tcp(address),
            false => NameServerConfig::udp_and_tcp(address),
        }]);
        let builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::new());
        Ok(Self {
            address,
            client: builder.with_options(options).build()?,
            no_aaaa: conf.no_aaaa,
            liveness: Mutex::default(),
            probing: Arc::new(Semaphore::new(1)),
        })
    }

    /// The replies for IPv4 and IPv6.
    pub async fn ask(&self, name: &Name) -> [Reply; 2] {
        let replies = if self.no_aaaa {
            let v4 = ask_one(self.address, &self.client, name, RecordType::A).await;
            let v6 = match v4 {
                Reply::Addresses(..) => Reply::Denied {
                    exists: true,
                    ttl: None,
                },
                _ => v4.clone(),
            };
            [v4, v6]
        } else {
            ask_both(self.address, &self.client, name).await
        };
        if !replies.iter().all(Reply::is_silence) {
            let mut liveness = self.liveness();
            liveness.last_reply = Some(Instant::now());
            liveness.unanswered.clear();
        }
        replies
    }

    pub fn is_silent_on(&self, name: &Name) -> bool {
        let unanswered = &self.liveness().unanswered;
        unanswered.len() >= SILENT_AFTER || unanswered.contains(name)
    }

    /// It counts against the server only if no other question has had a reply since `asked`.
    pub fn note_no_answer(&self, name: &Name, asked: Instant) {
        let mut liveness = self.liveness();
        if liveness.last_reply < Some(asked)
            && liveness.unanswered.len() < SILENT_AFTER
            && !liveness.unanswered.contains(name)
        {
            liveness.unanswered.push(name.clone());
        }
    }

    /// Asks with no one waiting, so that a reply which misses a short head start is still heard.
    pub fn probe(self: &Arc<Self>, name: &Name) {
        if let Ok(permit) = self.probing.clone().try_acquire_owned() {
            let (server, name) = (self.clone(), name.clone());
            tokio::spawn(async move {
                server.ask(&name).await;
                drop(permit);
            });
        }
    }

    fn liveness(&self) -> MutexGuard<'_, Liveness> {
        self.liveness.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn ask_both(server: IpAddr, client: &TokioResolver, name: &Name) -> [Reply; 2] {
    let v4 = pin!(ask_one(server, client, name, RecordType::A));
    let v6 = pin!(ask_one(server, client, name, RecordType::AAAA));
    let late = |_| Reply::Silence(format!("{server} answers for one family only"));
    match select(v4, v6).await {
        Either::Left((v4 @ (Reply::Addresses(..) | Reply::Denied { exists: false, .. }), v6)) => [
            v4,
            timeout(OTHER_FAMILY_WAIT, v6).await.unwrap_or_else(late),
        ],
        Either::Right((v6 @ Reply::Addresses(..), v4)) => [
            timeout(OTHER_FAMILY_WAIT, v4).await.unwrap_or_else(late),
            v6,
        ],
        Either::Left((v4, v6)) => [v4, v6.await],
        Either::Right((v6, v4)) => [v4.await, v6],
    }
}

async fn ask_one(server: IpAddr, client: &TokioResolver, name: &Name, kind: RecordType) -> Reply {
    let seconds = |ttl: u32| Duration::from_secs(ttl.into());
    match client.lookup(name.clone(), kind).await {
        Ok(lookup) => {
            // The aliases that lead to the addresses expire too.
            let ttl = lookup.answers().iter().map(|record| record.ttl).min();
            let records = lookup
                .answers()
                .iter()
                .filter(|record| record.record_type() == kind);
            let addresses: Vec<_> = records.filter_map(|record| record.data.ip_addr()).collect();
            match ttl {
                Some(ttl) if !addresses.is_empty() => Reply::Addresses(addresses, seconds(ttl)),
                _ => Reply::Error(format!("{server} gives an answer that cannot be used")),
            }
        }
        Err(NetError::Dns(DnsError::NoRecordsFound(denial))) => {
            let exists = denial.response_code != ResponseCode::NXDomain;
            if exists && denial.soa.is_none() && denial.ns.is_some() {
                return Reply::Error(format!("{server} only refers to other servers"));
            }
            let ttl = denial.negative_ttl.map(seconds);
            Reply::Denied { exists, ttl }
        }
        Err(NetError::Dns(DnsError::ResponseCode(code))) if code != ResponseCode::ServFail => {
            Reply::Refusal(format!("{server}: {code}"))
        }
        Err(error) if error.is_transport_error() => Reply::Silence(format!("{server}: {error}")),
        Err(error) => Reply::Error(format!("{server}: {error}")),
    }
}
