//! Asks the name servers for the addresses of one complete name.

use std::{net::IpAddr, pin::pin, time::Duration};

use futures_util::future::{Either, select};
use hickory_resolver::{
    TokioResolver,
    config::{ResolveHosts, ResolverConfig, ResolverOpts},
    net::{DnsError, NetError, runtime::TokioRuntimeProvider},
    proto::{
        op::ResponseCode,
        rr::{Name, RecordType},
    },
};
use tokio::time::timeout;

/// The longest wait for one server. The question is sent several times within it.
const TIME_LIMIT: Duration = Duration::from_secs(2);
/// How long a telling reply waits for the other family's. Some firewalls drop AAAA questions.
const STRAGGLER: Duration = Duration::from_millis(500);

/// What was learned about one family.
#[derive(Clone, Debug)]
pub(super) enum Reply {
    Addresses(Vec<IpAddr>, Duration),
    /// NXDOMAIN, or an empty answer for a name that `exists`.
    Denied {
        exists: bool,
        ttl: Option<Duration>,
    },
    /// A server has said that it cannot or will not tell.
    Error(String),
    /// No server was reached.
    Silence(String),
}

/// One client for each server. Given several, hickory races them, and then a public fallback's
/// NXDOMAIN can outrun cluster DNS.
pub(super) struct Servers(Vec<(IpAddr, TokioResolver)>);

impl Servers {
    pub fn new(config: &ResolverConfig, mut options: ResolverOpts) -> Result<Self, NetError> {
        options.timeout = options.timeout.clamp(Duration::from_secs(1), TIME_LIMIT);
        // The callers retry and remember.
        (options.attempts, options.cache_size) = (0, 0);
        options.use_hosts_file = ResolveHosts::Never;
        // hickory's own choice ranges over the listen ports too.
        options.os_port_selection = true;
        let clients = config.name_servers().iter().map(|server| {
            let config = ResolverConfig::from_name_servers(vec![server.clone()]);
            let builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::new());
            Ok((server.ip, builder.with_options(options.clone()).build()?))
        });
        clients.collect::<Result<_, _>>().map(Self)
    }

    /// The replies for IPv4 and IPv6, from the first server that knows either.
    pub async fn ask(&self, name: Name) -> [Reply; 2] {
        let mut replies = [(); 2].map(|()| Reply::Silence("there is no name server".into()));
        for (server, client) in &self.0 {
            let latest = ask_both(*server, client, &name).await;
            let knows = |it: &Reply| matches!(it, Reply::Addresses(..) | Reply::Denied { .. });
            if latest.iter().any(knows) {
                return latest;
            }
            // An error outranks silence, since only silence ends a search.
            if matches!(replies[0], Reply::Silence(_)) {
                replies = latest;
            }
        }
        replies
    }
}

async fn ask_both(server: IpAddr, client: &TokioResolver, name: &Name) -> [Reply; 2] {
    let v4 = pin!(ask_one(server, client, name, RecordType::A));
    let v6 = pin!(ask_one(server, client, name, RecordType::AAAA));
    let late = |_| Reply::Silence(format!("{server} answers for one family only"));
    match select(v4, v6).await {
        Either::Left((v4 @ (Reply::Addresses(..) | Reply::Denied { exists: false, .. }), v6)) => {
            [v4, timeout(STRAGGLER, v6).await.unwrap_or_else(late)]
        }
        Either::Right((v6 @ Reply::Addresses(..), v4)) => {
            [timeout(STRAGGLER, v4).await.unwrap_or_else(late), v6]
        }
        Either::Left((v4, v6)) => [v4, v6.await],
        Either::Right((v6, v4)) => [v4.await, v6],
    }
}

async fn ask_one(server: IpAddr, client: &TokioResolver, name: &Name, kind: RecordType) -> Reply {
    let seconds = |ttl: u32| Duration::from_secs(ttl.into());
    match client.lookup(name.clone(), kind).await {
        Ok(lookup) => {
            // The aliases that lead to the addresses expire too.
            let ttl = lookup.answers().iter().map(|it| it.ttl).min();
            let records = lookup
                .answers()
                .iter()
                .filter(|it| it.record_type() == kind);
            let addresses: Vec<_> = records.filter_map(|it| it.data.ip_addr()).collect();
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
        Err(error) if error.is_transport_error() => Reply::Silence(format!("{server}: {error}")),
        Err(error) => Reply::Error(format!("{server}: {error}")),
    }
}
