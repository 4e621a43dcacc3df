//! What the parts of a running API proxy share.

use std::{
    net::IpAddr,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

use nix::sys::resource::{Resource, getrlimit};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{audit::Audit, metrics::Metrics, setup::Setup, unauthenticated::Unauthenticated};
use crate::{
    drain::{Drainer, FlowTable, HealthCheck, Plan, ServicePlan, Signalled},
    health::{DrainFacts, Facts},
    k8s::Cluster,
    model::{
        ServiceName,
        api_proxy::{ApiConfig, ApiLimits},
        status::ConfigStatus,
        traffic::{Census, Flow, Work},
    },
};

/// Descriptors for idle connections to the API server, for files and for the drain.
const SPARE_FILES: u64 = 96;

pub struct Proxy {
    pub pod_ips: Vec<IpAddr>,
    pub started: Instant,
    pub setup: Mutex<Arc<Setup>>,
    pub config_status: Mutex<ConfigStatus>,
    pub traffic: Arc<Traffic>,
    /// True while a drain waits only for the connections that are here already.
    pub closing: watch::Sender<bool>,
    /// Cancelled when the drain is over, and no answer can be waited for.
    pub exiting: CancellationToken,
    pub signalled: Signalled,
    pub drainer: Drainer,
    pub cluster: Cluster,
    pub audit: Audit,
    pub metrics: Metrics,
}

impl Proxy {
    pub fn setup(&self) -> Arc<Setup> {
        lock(&self.setup).clone()
    }

    /// The config's, as far as the limit on open files allows. A connection and a request take a
    /// descriptor each, and the health port may take a quarter of all.
    pub fn limits(&self) -> ApiLimits {
        let files = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        let each = (files - files / 4).saturating_sub(SPARE_FILES) / 2;
        let each = u32::try_from(each.max(files / 8)).unwrap_or(u32::MAX);
        let limits = self.setup().config.limits;
        ApiLimits {
            connections: limits.connections.min(each),
            requests: limits.requests.min(each),
            ..limits
        }
    }

    pub fn facts(&self) -> Facts {
        Facts {
            drain: DrainFacts {
                draining: self.signalled.get(),
                successor: self.drainer.may_withdraw(),
                routed_while_serving: self.drainer.is_routed_while_serving(),
                udp_lingers: false,
            },
            cluster: self.cluster.facts(),
            ..Facts::default()
        }
    }

    /// Waits until clients should go elsewhere.
    pub async fn until_closing(&self) {
        // `self` holds the sender, so the wait cannot fail.
        let _ = self.closing.subscribe().wait_for(|closing| *closing).await;
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The work in flight. A connection lasts as long as its last request or session, so it is what
/// a drain counts.
#[derive(Default)]
pub struct Traffic {
    pub connections: Count,
    pub unauthenticated: Unauthenticated,
    pub requests: Count,
    /// Those of the requests that came with no credential.
    pub anonymous_requests: Count,
    pub last_arrival: Mutex<Option<Instant>>,
}

#[derive(Default)]
pub struct Count(Arc<AtomicU32>);

/// Counts as one in a [`Count`], until it is dropped.
pub struct Permit(Arc<AtomicU32>);

impl Count {
    pub fn get(&self) -> u32 {
        self.0.load(Ordering::SeqCst)
    }

    pub fn take(&self, limit: u32) -> Option<Permit> {
        let (before, permit) = (
            self.0.fetch_add(1, Ordering::SeqCst),
            Permit(self.0.clone()),
        );
        (before < limit).then_some(permit)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

/// What a drain's report calls the one thing that is served here.
fn service() -> ServiceName {
    ServiceName::new("api").expect("a short, plain name")
}

/// Without a `healthCheck` there is no routing to test, and `shutdownDelay` stands in for it.
pub fn plan(config: &ApiConfig) -> Plan {
    let subject = |url| ServicePlan {
        name: service(),
        check: Some(HealthCheck::unresolved(url)),
        close_idle_after: None,
    };
    Plan {
        settings: config.drain.clone(),
        services: Vec::from_iter(config.health_check.clone().map(subject)),
        listen_ports: Vec::new(),
    }
}

impl FlowTable for Traffic {
    fn census(&self, _: Duration) -> Result<Census, String> {
        let work = Work {
            live_tcp: self.connections.get().into(),
            busy_udp: 0,
            since_arrival: lock(&self.last_arrival).map(|arrival| arrival.elapsed()),
        };
        Ok([(service(), work)].into())
    }

    /// Idle connections are closed in any case, and in good command.
    fn close_idle(&self, _: &dyn Fn(&Flow) -> bool) -> Result<usize, String> {
        Ok(0)
    }
}
