//! What the parts of a running gateway share.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use super::Pod;
use crate::{
    config,
    datapath::Datapath,
    drain::{Drainer, FlowTable, Run, Signalled, Trigger},
    floating::Member,
    health::{Audience, DrainFacts, Facts, Startup},
    k8s::Cluster,
    model::{
        ServiceName,
        floating::Departure,
        settings::Config,
        status::{ConfigStatus, DrainStatus},
        traffic::{Census, Flow},
    },
};

pub struct Gateway {
    pub pod: Pod,
    pub datapath: Arc<Datapath>,
    pub floating: Arc<Member>,
    pub drainer: Drainer,
    pub cluster: Cluster,
    pub started: Instant,
    signalled: Signalled,
    state: Mutex<State>,
}

/// What changes while the gateway runs. The checks take its lock, so nothing slow happens under it.
#[derive(Default)]
pub struct State {
    /// The config in force.
    pub config: Arc<Config>,
    pub config_status: ConfigStatus,
    pub reloads_ok: u64,
    pub reloads_failed: u64,
    /// Services whose target's first lookup has not ended.
    pub resolving: BTreeSet<ServiceName>,
    pub startup: Startup,
}

impl Gateway {
    pub fn new(
        pod: Pod,
        datapath: Arc<Datapath>,
        floating: Arc<Member>,
        cluster: Cluster,
        config: Config,
        signalled: Signalled,
    ) -> Self {
        let mut state = State::default();
        state.config_status.hash = config::hash(&config);
        state.config = Arc::new(config);
        Self {
            drainer: Drainer::new(
                Arc::new(Traffic(datapath.clone(), floating.clone())),
                pod.ips.clone(),
                (&*state.config).into(),
                cluster.clone(),
            ),
            pod,
            datapath,
            floating,
            cluster,
            started: Instant::now(),
            signalled,
            state: Mutex::new(state),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn config(&self) -> Arc<Config> {
        self.state().config.clone()
    }

    pub fn is_draining(&self) -> bool {
        self.signalled.get() || self.drainer.is_draining()
    }

    /// Begins or joins a drain. It is the moment to learn of a deletion that the watch has missed.
    pub fn drain(&self, trigger: Trigger) -> Run {
        self.cluster.recheck_pod();
        self.drainer.begin(trigger)
    }

    pub fn facts(&self, audience: Audience) -> Facts {
        let fault = self.datapath.health().err();
        let drain = DrainFacts {
            draining: self.is_draining(),
            successor: self.drainer.may_withdraw(),
            routed_while_serving: self.drainer.is_routed_while_serving(),
            udp_lingers: self.drainer.should_shed_udp(),
        };
        let state = self.state();
        Facts {
            dataplane_fault: fault.map(|cause| audience.tell("it is not attached", cause)),
            startup: state.startup.clone(),
            drain,
            cluster: self.cluster.facts(),
        }
    }

    pub fn drain_status(&self) -> DrainStatus {
        DrainStatus {
            draining: self.is_draining(),
            ..self.drainer.status()
        }
    }
}

/// What a drain sees of the proxy.
struct Traffic(Arc<Datapath>, Arc<Member>);

impl FlowTable for Traffic {
    fn census(&self, udp_window: Duration) -> Result<Census, String> {
        // A scan fails only in reading a map, so its error names no address and anyone may see it.
        (self.0.census(udp_window)).map_err(|cause| cause.to_string())
    }

    fn close_idle(&self, pick: &dyn Fn(&Flow) -> bool) -> Result<usize, String> {
        let closed = self
            .0
            .close(pick, true)
            .map_err(|cause| cause.to_string())?;
        Ok(closed.len())
    }

    fn departure(&self, is_leaving: bool) -> Option<Departure> {
        self.1.departure(is_leaving)
    }
}
