//! Runs the decision against the clock, the network and the flow table.
//!
//! Hooks, signals and observers can all ask for a drain at once, and must share one. The
//! [`Drainer`] holds that one `run`, and `task` drives it. Each method in this file takes effect
//! before it returns, and none of them waits.

mod event;
mod grace_period;
mod plan;
mod run;
mod shutdown;
mod signals;
mod task;
pub mod termination_message;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

pub use grace_period::Hook;
pub use plan::Plan;
use run::Current;
pub use run::Run;
pub use shutdown::ShutdownTasks;
pub use signals::{Signalled, Signals};
use tokio::{sync::mpsc, task::JoinHandle};

use super::{
    FlowTable,
    decision::Drain,
    evidence::{EndpointWatch, MarkerPorts, Prober, replacement},
    handover::HandoverCheck,
};
use crate::{
    k8s::Cluster,
    model::{
        drain::{Outcome, Progress, Report},
        status::DrainStatus,
    },
    net::{dns::Resolver, own::OwnAddresses},
};

/// What asks for a drain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    /// `POST /drain`, or `/preshutdown` of a deleted Pod.
    Hook,
    /// SIGTERM or SIGINT: the process exits afterwards.
    Signal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CancelError {
    #[error("no drain is under way")]
    NotDraining,
    #[error("the gateway was told to exit, so its drain cannot be cancelled")]
    Terminating,
}

/// The drain at one instant. An observing run shows only in `observation`.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    /// From the start of a drain until a cancel, so also after it has finished.
    pub draining: bool,
    /// Present while a drain waits.
    pub progress: Option<Progress>,
    /// Present while an observing run waits.
    pub observation: Option<Progress>,
    /// Of the drain under way, else of the last one, else zero.
    pub duration: Duration,
    /// Finished drains. Every outcome has an entry.
    pub outcomes: BTreeMap<Outcome, u64>,
    pub last_report: Option<Report>,
}

/// A handle to a process's one drain. Clones share it.
#[derive(Clone)]
pub struct Drainer(Arc<Shared>);

struct Shared {
    table: Arc<dyn FlowTable>,
    prober: Prober,
    pod_ips: OwnAddresses,
    marker_ports: MarkerPorts,
    cluster: Cluster,
    handover: HandoverCheck,
    /// Outside the lock, since every answer of `/healthz` reads it.
    draining: AtomicBool,
    inner: Mutex<Inner>,
}

struct Inner {
    plan: Plan,
    current: Option<Current>,
    /// Counts runs, so that the task of an earlier one knows to stop.
    generation: u64,
    terminating: bool,
    outcomes: BTreeMap<Outcome, u64>,
    last_report: Option<Report>,
    /// No run goes on past it, whatever its deadline.
    end_by: Option<Instant>,
    /// What it takes to end one connection at the exit.
    reset_cost: Duration,
    /// How many wait, by [`Hook`].
    hooks: [usize; 2],
    listener: Option<mpsc::Sender<Report>>,

    /// The last drain's endpoint watch, which outlasts it to remove its marker.
    endpoint_task: Option<JoinHandle<()>>,
}

impl Drainer {
    /// `pod_ips` are the addresses that `/healthz` gives in its headers. This call, `begin` and
    /// `observe` need a tokio runtime.
    pub fn new(
        table: Arc<dyn FlowTable>,
        pod_ips: impl Into<OwnAddresses>,
        plan: Plan,
        cluster: Cluster,
    ) -> Self {
        let pod_ips = pod_ips.into();
        tokio::spawn(replacement::follow(cluster.clone()));
        let shared = Arc::new(Shared {
            table,
            prober: Prober::new(pod_ips.clone(), Resolver::system()),
            pod_ips,
            marker_ports: MarkerPorts::default(),
            handover: HandoverCheck::new(cluster.clone()),
            cluster,
            draining: AtomicBool::new(false),
            inner: Mutex::new(Inner {
                plan: plan.clone(),
                current: None,
                generation: 0,
                terminating: false,
                outcomes: Outcome::ALL.map(|outcome| (outcome, 0)).into(),
                last_report: None,
                end_by: None,
                reset_cost: Duration::ZERO,
                hooks: [0; 2],
                listener: None,

                endpoint_task: None,
            }),
        });
        // Looked up while all is well, so that a drain starts with their addresses.
        shared.prober.prepare(plan.urls());
        shared.marker_ports.avoid(&plan.listen_ports);
        Self(shared)
    }

    /// Follows a changed config, also in mid-drain. Call it once the datapath has the change.
    pub fn reconfigure(&self, plan: Plan) {
        let mut inner = self.0.lock();
        self.0.prober.prepare(plan.urls());
        self.0.marker_ports.avoid(&plan.listen_ports);
        if let Some(current) = &mut inner.current {
            current.configure(&plan, &self.0.prober);
        }
        inner.plan = plan;
    }

    /// Begins a drain, or joins the one that is under way or finished. A signal after a finished
    /// drain repeats only the test for live flows, within the same deadline.
    pub fn begin(&self, trigger: Trigger) -> Run {
        let mut inner = self.0.lock();
        self.0.draining.store(true, Ordering::SeqCst);
        inner.terminating |= trigger == Trigger::Signal;
        let current = match inner.current.take() {
            Some(mut current) if !current.observing => {
                if trigger == Trigger::Signal && current.is_finished() {
                    tracing::info!("the drain has finished; checking once more for live flows");
                    current.reopen();
                    self.spawn(&mut inner);
                }
                current
            }
            observer => {
                tracing::info!(?trigger, "draining");
                if self.0.table.departure(true).is_none() {
                    inner.plan.warn_of_unchecked();
                }
                self.spawn(&mut inner);
                // Those who observed get the real drain's report, and the probes are sent once.
                let mut current = Current::new(&inner.plan, &self.0.prober, false);
                let (watch, task) = EndpointWatch::start(
                    &self.0.cluster,
                    self.0.pod_ips.get(),
                    &inner.plan.resolved(&self.0.prober),
                    self.0.marker_ports.clone(),
                );
                (current.endpoints, inner.endpoint_task) = (Some(watch), task);
                current.sync_endpoints();
                current.inherit(observer)
            }
        };
        inner.current.insert(current).subscribe()
    }

    /// The drain that is under way or finished, if there is one.
    pub fn join(&self) -> Option<Run> {
        self.0.lock().drain().map(|current| current.subscribe())
    }

    /// Joins the drain if there is one, and otherwise the shared run that changes nothing.
    pub fn observe(&self) -> Run {
        let mut inner = self.0.lock();
        let current = inner.current.take().unwrap_or_else(|| {
            self.spawn(&mut inner);
            Current::new(&inner.plan, &self.0.prober, true)
        });
        inner.current.insert(current).subscribe()
    }

    /// Goes back to serving, also after a finished drain. Those who wait get `cancelled`.
    pub fn cancel(&self) -> Result<(), CancelError> {
        let mut inner = self.0.lock();
        if inner.terminating {
            return Err(CancelError::Terminating);
        }
        let current = inner.drain().ok_or(CancelError::NotDraining)?;
        if let Some(report) = current.machine.cancel(current.now()) {
            inner.finish(report);
        }
        inner.current = None;
        self.0.draining.store(false, Ordering::SeqCst);
        Ok(())
    }

    /// Ends the drain's wait as its deadline would.
    pub fn force_deadline(&self) {
        if let Some(current) = self.0.lock().drain() {
            current.machine.cap_deadline(current.now());
        }
    }

    /// Brings the deadline forward to `time` where that is sooner, also for runs yet to begin.
    pub fn cap_deadline(&self, time: Instant) {
        let end_by = &mut self.0.lock().end_by;
        *end_by = Some(end_by.map_or(time, |earlier| earlier.min(time)));
    }

    /// Each drain's report from now on, and once more if a signal changes its outcome. There is
    /// one listener, which misses reports if it falls far behind.
    fn reports(&self) -> mpsc::Receiver<Report> {
        let (sender, receiver) = mpsc::channel(8);
        self.0.lock().listener = Some(sender);
        receiver
    }

    pub fn handover(&self) -> &HandoverCheck {
        &self.0.handover
    }

    /// [`State::draining`], with no lock taken.
    pub fn is_draining(&self) -> bool {
        self.0.draining.load(Ordering::SeqCst)
    }

    /// Whether the drain's probes show a proxy that would take this one's traffic, and the Pod may
    /// turn unready.
    pub fn may_withdraw(&self) -> bool {
        self.ask(Drain::may_withdraw)
    }

    /// Whether deletion alone may not withdraw the Pod.
    pub fn is_routed_while_serving(&self) -> bool {
        self.ask(Drain::is_routed_while_serving)
    }

    /// Whether the drain has nothing left to wait for but live flows.
    pub fn is_unrouted_and_quiet(&self) -> bool {
        self.ask(Drain::is_unrouted_and_quiet)
    }

    /// Whether `/servingz` should fail, so that kube-proxy moves UDP flows that were still busy a
    /// quiet period after routing left. It is true only while a successor answers.
    pub fn should_shed_udp(&self) -> bool {
        self.ask(Drain::should_shed_udp)
    }

    /// Outside a drain the answer is no.
    fn ask(&self, question: fn(&Drain) -> bool) -> bool {
        (self.0.lock().drain()).is_some_and(|current| question(&current.machine))
    }

    pub fn state(&self) -> State {
        let inner = self.0.lock();
        let progress = |observing| {
            let current = inner.current.as_ref()?;
            (current.observing == observing && !current.is_finished())
                .then(|| current.machine.progress(current.now()))
        };
        let (progress, observation) = (progress(false), progress(true));
        let seconds = (progress.as_ref().map(|progress| progress.elapsed_seconds)).or(inner
            .last_report
            .as_ref()
            .map(|report| report.duration_seconds));
        State {
            draining: self.is_draining(),
            progress,
            observation,
            duration: Duration::from_secs_f64(seconds.unwrap_or(0.0)),
            outcomes: inner.outcomes.clone(),
            last_report: inner.last_report.clone(),
        }
    }

    /// For `/drain` and `/status`.
    pub fn status(&self) -> DrainStatus {
        let state = self.state();
        DrainStatus {
            draining: state.draining,
            progress: state.progress,
            dry_run: state.observation,
            report: state.last_report,
        }
    }

    /// Starts the task of the run that the caller stores before it unlocks.
    fn spawn(&self, inner: &mut Inner) {
        inner.generation += 1;
        tokio::spawn(task::drive(self.0.clone(), inner.generation));
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Inner {
    /// The current run, unless it only observes.
    fn drain(&mut self) -> Option<&mut Current> {
        self.current.as_mut().filter(|current| !current.observing)
    }

    /// Records the current run's report and hands it to those who wait.
    fn finish(&mut self, mut report: Report) {
        let Some(current) = &mut self.current else {
            return;
        };
        report.dry_run = current.observing;
        let earlier = current.publish(&report);
        if current.observing {
            self.current = None;
            return;
        }
        if earlier != Some(report.outcome) {
            *self.outcomes.entry(report.outcome).or_default() += 1;
            if let Some(listener) = &self.listener {
                let _ = listener.try_send(report.clone());
            }
        }
        tracing::info!(outcome = %report.outcome, seconds = report.duration_seconds, "drain ended");
        self.last_report = Some(report);
    }
}
