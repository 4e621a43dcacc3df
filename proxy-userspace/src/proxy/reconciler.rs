//! Keeps the data plane in step with the config and with the addresses of its targets.

use std::{
    collections::HashMap,
    fmt::Display,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{task, time};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::{
    moved_ports::MovedPorts,
    state::Gateway,
    targets::{Resolved, Targets},
};
use crate::{
    config::{self, Edit, Edits},
    datapath::{Datapath, Plan},
    floating::Settings,
    health::Startup,
    model::{settings::Config, traffic::Condition},
};

/// How often to look at names and interfaces while the gateway is not ready yet, and afterwards.
const STARTING_TICK: Duration = Duration::from_millis(100);
const TICK: Duration = Duration::from_millis(500);
/// How long a gateway that teams share stays unready for names and interfaces. One that never
/// comes must not keep the other teams' Services from the new proxy.
const SHARED_STARTUP: Duration = Duration::from_secs(15);
/// The pause after a costly change of addresses.
const LONGEST_REST: Duration = Duration::from_secs(1);

pub struct Reconciler {
    gateway: Arc<Gateway>,
    targets: Targets,
    moved_ports: MovedPorts,
    /// What the data plane was last given in full.
    applied: Resolved,
    /// An `apply` failed, perhaps halfway, so the data plane may differ from `applied`.
    unsettled: bool,
    /// The config's file.
    path: PathBuf,
    /// An edit that was refused only for its key file, which may come a moment later.
    awaits_key: Option<Arc<Config>>,
}

impl Reconciler {
    /// Takes over from the start, which has applied `applied`.
    pub async fn new(
        gateway: Arc<Gateway>,
        targets: Targets,
        applied: Resolved,
        path: PathBuf,
    ) -> Self {
        log_changes(&Plan::default(), &applied.plan);
        let this = Self {
            gateway,
            targets,
            moved_ports: MovedPorts::default(),
            applied,
            unsettled: false,
            path,
            awaits_key: None,
        };
        this.note_limits();
        this.publish(true).await;
        this
    }

    /// Runs until `stop` is cancelled, and never stops in the middle of a change.
    pub async fn run(mut self, mut edits: Edits, stop: CancellationToken) {
        // While thousands of first answers trickle in, a plan for each tick would starve the lookups.
        let mut rest = Duration::ZERO;
        loop {
            let tick = if self.is_starting() {
                STARTING_TICK
            } else {
                TICK
            };
            tokio::select! {
                () = stop.cancelled() => return,
                Some(edit) = edits.recv() => self.reload(edit).await,
                () = time::sleep(tick.max(rest)) => {
                    let began = Instant::now();
                    let has_key = |config: &mut Arc<Config>| Settings::load(config, &self.path).is_ok();
                    if let Some(config) = self.awaits_key.take_if(has_key) {
                        self.reload(Ok(Arc::unwrap_or_clone(config))).await;
                    }
                    self.refresh().await;
                    rest = (4 * began.elapsed()).min(LONGEST_REST);
                }
            }
            self.publish(self.is_starting()).await;
        }
    }

    fn is_starting(&self) -> bool {
        self.gateway.state().startup != Startup::default()
    }

    async fn reload(&mut self, edit: Edit) {
        self.awaits_key = None;
        let result = match edit {
            Ok(config) => self.adopt(Arc::new(config)).await,
            Err(error) => Err(error.to_string()),
        };
        self.targets.keep_only(&self.gateway.config());
        let mut state = self.gateway.state();
        match &result {
            Ok(()) => {
                state.reloads_ok += 1;
                let (services, hash) = (state.config.services.len(), &state.config_status.hash);
                info!(services, %hash, "applied the edited config");
            }
            Err(cause) => {
                state.reloads_failed += 1;
                error!("keeping the last good config: {cause}");
            }
        }
        state.config_status.error = result.err();
    }

    async fn adopt(&mut self, config: Arc<Config>) -> Result<(), String> {
        let fit = self.gateway.pod.check(&config);
        fit.map_err(|clash| format!("{}: {clash}", self.path.display()))?;
        let floating = Settings::load(&config, &self.path).map_err(|cause| {
            self.awaits_key = Some(config.clone());
            format!("{}: floating.keyFile: {cause}", self.path.display())
        })?;
        self.targets.prepare(&config).await;
        let before = self.moved_ports.clone();
        if self.gateway.cluster.has_config_map() && config.tenancy.is_none() {
            (self.moved_ports).record(&self.gateway.config(), &config, Instant::now());
        }
        let mut applied = self.apply(&config).await;
        // The old ports may be what takes it past a limit.
        if applied.is_err() && !std::mem::take(&mut self.moved_ports).is_empty() {
            applied = self.apply(&config).await;
        }
        if let Err(cause) = applied {
            self.moved_ports = before;
            self.refresh().await;
            return Err(format!("cannot apply {}: {cause}", self.path.display()));
        }
        self.note_limits();
        if floating.is_some() || self.gateway.config().floating.is_some() {
            let member = self.gateway.floating.clone();
            let configured = self.blocking(move |_| member.configure(floating)).await;
            configured.map_err(|cause| format!("cannot serve the floating addresses: {cause}"))?;
        }
        self.gateway.drainer.reconfigure((&*config).into());
        let hash = config::hash(&config);
        let mut state = self.gateway.state();
        (state.config, state.config_status.hash) = (config, hash);
        Ok(())
    }

    /// Follows the names, and mends what a failed `apply` left behind.
    async fn refresh(&mut self) {
        let (config, was_unsettled) = (self.gateway.config(), self.unsettled);
        let has_expired = self.moved_ports.expire(Instant::now());
        if (was_unsettled
            || has_expired
            || self.targets.is_outdated(&self.applied, &self.gateway.pod))
            && let Err(cause) = self.apply(&config).await
            && !was_unsettled
        {
            error!("cannot update the data plane, and will keep trying: {cause}");
        }
    }

    async fn apply(&mut self, config: &Config) -> Result<(), String> {
        let config = self.moved_ports.applied_to(config);
        let resolved = self.targets.resolve(&config, &self.gateway.pod);
        if self.unsettled || resolved.plan != self.applied.plan {
            let plan = resolved.plan.clone();
            self.unsettled = true;
            self.blocking(|datapath| datapath.apply(plan)).await?;
            self.unsettled = false;
            log_changes(&self.applied.plan, &resolved.plan);
        }
        self.applied = resolved;
        Ok(())
    }

    fn note_limits(&self) {
        let wanted = self.applied.plan.limits.flows;
        let capacity = self.gateway.datapath.capacity();
        let note = (wanted != capacity).then(|| {
            format!("limits.flows is {wanted}, but the table holds {capacity} until a restart")
        });
        let notes = Vec::from_iter(note);
        let status = &mut self.gateway.state().config_status;
        if status.needs_restart != notes {
            notes.iter().for_each(|note| warn!("{note}"));
            status.needs_restart = notes;
        }
    }

    /// Tells the routes what is still awaited.
    async fn publish(&self, starting: bool) {
        let pending = &self.applied.pending;
        self.gateway.state().resolving.clone_from(pending);
        if !starting {
            return;
        }
        // An interface is awaited until it has been seen to be up.
        let vias = self.applied.plan.services.iter();
        let mut interfaces: Vec<_> = vias
            .filter_map(|planned| planned.service.via.clone())
            .collect();
        if !interfaces.is_empty()
            && let Ok(readings) = self.blocking(Datapath::readings).await
        {
            let awaited = readings
                .into_iter()
                .filter_map(|reading| match reading.condition {
                    Condition::AwaitingInterface(name) => Some(name),
                    _ => None,
                });
            interfaces = awaited.collect();
        }
        interfaces.sort();
        interfaces.dedup();
        let mut startup = Startup {
            resolving: pending.len(),
            interfaces,
        };
        let is_shared = self.gateway.config().tenancy.is_some();
        if is_shared && self.gateway.started.elapsed() > SHARED_STARTUP {
            let Startup {
                resolving,
                interfaces,
            } = std::mem::take(&mut startup);
            warn!(resolving, ?interfaces, "no longer waiting for these");
        }
        if startup == Startup::default() {
            info!(services = self.applied.plan.services.len(), "ready");
        }
        self.gateway.state().startup = startup;
    }

    async fn blocking<T: Send + 'static, E: Display>(
        &self,
        call: impl FnOnce(&Datapath) -> Result<T, E> + Send + 'static,
    ) -> Result<T, String> {
        let datapath = self.gateway.datapath.clone();
        let work = move || call(&datapath).map_err(|error| error.to_string());
        let done = task::spawn_blocking(work).await;
        done.map_err(|error| error.to_string())?
    }
}

/// Logs the Services that have lost or regained their addresses.
fn log_changes(before: &Plan, after: &Plan) {
    let before = before.services.iter();
    let before: HashMap<_, _> = before
        .map(|planned| (&planned.service.name, &planned.addresses))
        .collect();
    for planned in &after.services {
        let service = planned.service.name.as_str();
        match (before.get(&planned.service.name), &planned.addresses) {
            (Some(old), new) if *old == new => {}
            (_, Err(cause)) if after.unanswered.contains(&planned.service.name) => {
                warn!(
                    service,
                    "only adopted addresses, if any, take new flows: {cause}"
                );
            }
            (_, Err(cause)) => warn!(service, "refusing new flows: {cause}"),
            (Some(_), Ok(addresses)) => info!(service, ?addresses, "the target has changed"),
            (None, Ok(_)) => {}
        }
    }
}
