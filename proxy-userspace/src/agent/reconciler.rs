//! The thread that owns the programs. It plans again on each change and once a second, and answers
//! all the calls that came before a plan once that plan is in force.

use std::{
    collections::BTreeMap,
    mem,
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use tokio::sync::{oneshot, watch};
use tracing::{info, warn};

use super::{
    Error,
    coverage::Coverage,
    files::{Dirs, FileError},
    health::{Health, Part},
    members::{self, Known, Member, Members},
    message::Reply,
    plan::{Planner, Settings},
    sandbox::{NETNS_DIR, Origin, PodRef, Records, Sandboxes},
    search::Search,
    view::{Labels, Resources, Table, View},
    waiting::Waiting,
};
use crate::{datapath::Capture, model::capture::Plan, net::outage::Outage};

const TICK: Duration = Duration::from_secs(1);
/// Changes come in bursts. A call of the plugin does not wait for this.
const DEBOUNCE: Duration = Duration::from_millis(20);

pub enum Job {
    /// The view has changed.
    Replan,
    Start(Start, oneshot::Sender<Reply>),
    /// The sandbox with this network namespace is being torn down.
    End(PathBuf, oneshot::Sender<Reply>),
    Stop,
}

pub struct Start {
    pub container_id: String,
    pub pod: PodRef,
    pub known: Known,
}

pub struct Reconciler {
    dirs: Dirs,
    health: Arc<Health>,
    capture: Capture,
    sandboxes: Sandboxes,
    members: Members,
    search: Search,
    planner: Planner,
    coverage: Coverage,
    /// What the list on disk was made of.
    listed: (Resources, Table<Labels>),
    applied: Option<Plan>,
    /// Why Pods of that plan lack their programs, by UID.
    failures: BTreeMap<String, String>,
}

/// Adopts a predecessor's programs, and changes none of them.
pub fn open_capture(dirs: &Dirs) -> Result<Capture, Error> {
    let sandboxes = Records::of(dirs).read(&Sandboxes::new())?;
    let places = sandboxes.values();
    let places = places.map(|sandbox| (sandbox.netns.path.clone(), sandbox.interface.clone()));
    Ok(Capture::open(&dirs.capture(), &Vec::from_iter(places))?)
}

impl Reconciler {
    pub fn new(dirs: Dirs, capture: Capture, settings: Settings, health: Arc<Health>) -> Self {
        Self {
            dirs,
            health,
            capture,
            sandboxes: Sandboxes::new(),
            members: Members::default(),
            search: Search::default(),
            planner: Planner::new(settings),
            coverage: Coverage::default(),
            listed: Default::default(),
            applied: None,
            failures: BTreeMap::new(),
        }
    }

    /// Blocks until [`Job::Stop`], and gives the programs back.
    pub fn run(mut self, jobs: &Receiver<Job>, view: &watch::Receiver<View>) -> Capture {
        let mut planning = Outage::of("bring a plan into force".into(), "the last one stands");
        let mut upkeep = Outage::of("maintain the programs".into(), "they may go stale");
        let mut next_tick = Instant::now();
        while let Some(calls) = gather(jobs, next_tick) {
            let is_tick = Instant::now() >= next_tick;
            let view = view.borrow().clone();
            calls.iter().for_each(|call| self.take_note(call));
            let result = view.check_whole().and_then(|()| {
                let result = self.reconcile(&view, is_tick);
                (result.inspect(|()| planning.worked()))
                    .inspect_err(|cause| planning.failed(cause))
                    .map_err(|cause| cause.to_string())
            });
            self.health.report(Part::Plan, result.as_ref().err());
            calls
                .into_iter()
                .for_each(|call| self.answer(call, &view, &result));
            if is_tick {
                match self.capture.maintain() {
                    Ok(()) => upkeep.worked(),
                    Err(cause) => upkeep.failed(&cause),
                }
                next_tick = Instant::now() + TICK;
            }
        }
        self.capture
    }

    fn take_note(&mut self, call: &Job) {
        match call {
            Job::Start(start, _) => self.members.learn(&start.container_id, start.known.clone()),
            Job::End(netns, _) => {
                self.search.pass_over(netns.clone());
                // The plugin has removed its own record, but does not know what a search has found.
                for (id, sandbox) in &self.sandboxes {
                    if sandbox.netns.path == *netns && matches!(sandbox.origin, Origin::Address(_))
                    {
                        // Otherwise it goes with the namespace.
                        let _ = Records::of(&self.dirs).remove(id);
                    }
                }
            }
            Job::Replan | Job::Stop => {}
        }
    }

    fn reconcile(&mut self, view: &View, retries: bool) -> Result<(), Error> {
        let began = Instant::now();
        // This comes before the records are read. If the disk is full, the plan still applies.
        let stored = self.store_waiting(view);
        let members = self.find_members(view)?;
        let plan = self.planner.plan(view, &members);
        if self.applied.as_ref() != Some(&plan) || retries && !self.failures.is_empty() {
            let is_first = self.applied.take().is_none();
            let failures = self.capture.apply(&plan)?;
            let failures = failures
                .into_iter()
                .map(|(uid, cause)| (uid, cause.to_string()));
            let before = mem::replace(&mut self.failures, failures.collect());
            for Member { uid, sandbox, .. } in &members {
                if let Some(cause) = self.failures.get(uid).filter(|_| !before.contains_key(uid)) {
                    let PodRef {
                        namespace, name, ..
                    } = &sandbox.pod;
                    warn!(namespace, pod = name, "cannot capture a Pod: {cause}");
                }
            }
            if is_first {
                info!(pods = plan.pods.len(), "the plan is in force");
            }
        }
        let metrics = &self.health.metrics;
        metrics.set_pods(
            "captured",
            plan.pods.len().saturating_sub(self.failures.len()),
        );
        metrics.set_pods("failed", self.failures.len());
        if retries {
            self.coverage
                .review(view, &members, &self.planner, &plan, metrics);
        }
        metrics.plans.inc();
        metrics.plan_seconds.inc_by(began.elapsed().as_secs_f64());
        self.applied = Some(plan);
        Ok(stored?)
    }

    fn store_waiting(&mut self, view: &View) -> Result<(), FileError> {
        let sources = (view.resources.clone(), view.namespaces.clone());
        if self.listed != sources {
            let waiting = Waiting::of(&view.resources, &view.namespaces);
            if waiting != Waiting::load(&self.dirs) || !self.dirs.waiting().exists() {
                waiting.store(&self.dirs)?;
            }
            self.listed = sources;
        }
        Ok(())
    }

    fn find_members(&mut self, view: &View) -> Result<Vec<Member>, FileError> {
        let records = Records::of(&self.dirs);
        self.sandboxes = records.read(&self.sandboxes)?;
        for (id, _) in (self.sandboxes).extract_if(.., |_, found| members::is_mistaken(view, found))
        {
            records.remove(&id)?;
        }
        let members = self.members.join(view, &self.sandboxes);
        let found = self
            .search
            .run(&members::unplaced(view, &members), &self.sandboxes)?;
        if found.is_empty() {
            return Ok(members);
        }
        info!(
            pods = found.len(),
            "found Pods that started without the plugin"
        );
        for (id, sandbox) in found {
            // A full disk must not hold up the plan of the others.
            match records.put(&id, &sandbox) {
                Ok(()) => drop(self.sandboxes.insert(id, sandbox)),
                Err(cause) => warn!("{cause}"),
            }
        }
        Ok(self.members.join(view, &self.sandboxes))
    }

    fn answer(&self, call: Job, view: &View, result: &Result<(), String>) {
        let (reply, sender) = match call {
            Job::Start(start, sender) => (self.verdict(&start, view, result), sender),
            Job::End(_, sender) => (Reply::Done, sender),
            Job::Replan | Job::Stop => return,
        };
        // A plugin that need not wait has gone by now.
        let _ = sender.send(reply);
    }

    fn verdict(&self, start: &Start, view: &View, result: &Result<(), String>) -> Reply {
        let namespace = &start.pod.namespace;
        let uid = start.known.pod.as_ref().map(|pod| &pod.uid);
        let fault = match result {
            // The list on disk may be what has failed.
            Err(why) if Waiting::of(&view.resources, &view.namespaces).includes(namespace) => {
                return Reply::Failed(format!("the agent has no plan in force: {why}"));
            }
            Err(why) => return Reply::Later(why.clone()),
            Ok(()) if !self.sandboxes.contains_key(&start.container_id) => Some(format!(
                "the agent does not see the Pod's network namespace in {NETNS_DIR}"
            )),
            Ok(()) => uid.and_then(|uid| self.failures.get(uid)).cloned(),
        };
        // A Pod that nothing names has programs only so that its refusals can be logged by name.
        match fault.filter(|_| self.planner.is_selected(&start.known.identity(namespace))) {
            Some(why) => Reply::Failed(format!("cannot capture the Pod: {why}")),
            None => Reply::Done,
        }
    }
}

/// Waits until a plan is due, and returns the calls that it must answer. `None` means stop.
fn gather(jobs: &Receiver<Job>, mut due: Instant) -> Option<Vec<Job>> {
    let mut calls = Vec::new();
    loop {
        match jobs.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Ok(Job::Replan) => due = due.min(Instant::now() + DEBOUNCE),
            Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => return None,
            Ok(call) => {
                calls.push(call);
                due = Instant::now();
            }
            Err(RecvTimeoutError::Timeout) => return Some(calls),
        }
    }
}
