//! When may the proxy exit? A state machine with no I/O and no clock, so that a seeded simulation
//! (`tests/`) can run it on virtual time.
//!
//! Its caller gives it [`Event`]s, polls it every [`TICK`] and carries out the [`Action`]s. Times
//! count from the start of the drain. Three tests must hold at once, for every Service:
//!
//! 1. **Not routed:** `probes/` show it for this node, and `nodes/` for all that see the marker,
//!    unless probes `veto` that.
//! 2. **Quiet:** no new flow has come for a while. `service` joins this test with the first.
//! 3. **Empty:** `scans` of the flow table find no live flow.
//!
//! Floating addresses must also have moved, unless no other member can take them. Their flows go
//! along, and so leave the scans.
//!
//! [`Drain::advance`] takes the steps from there to the outcome, and `waits` puts into words what
//! is still missing. A further step is a [`Phase`], with an action and an event in `messages`.

pub mod cluster_view;
mod events;
mod messages;
mod nodes;
mod probes;
mod scans;
mod service;
#[cfg(test)]
mod tests;
mod veto;
mod waits;

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use cluster_view::MarkerRequest;
use hyper::Uri;
pub use messages::*;
use nodes::Nodes;
use probes::{
    Tracker,
    schedule::{FinalStreaks, ProbeScheduler},
    threshold,
};
use scans::Scans;
use service::{Context, Service};
use veto::Veto;

use crate::model::{
    ServiceName,
    drain::{Outcome, Report},
    floating::Departure,
    settings::DrainSettings,
};

/// How often [`Drain::poll`] is meant to be called.
pub const TICK: Duration = Duration::from_millis(10);
/// The pause between two searches for idle connections.
const CLOSE_EVERY: Duration = Duration::from_millis(500);
/// How long a deadline that has already passed waits for a first scan, to report on.
const FIRST_SCAN: Duration = Duration::from_millis(500);

pub struct Drain {
    risk: f64,
    settings: DrainSettings,
    deadline_cap: Duration,
    reset_cost: Duration,
    reset_window: Option<Duration>,
    services: BTreeMap<ServiceName, Service>,
    /// Each Service's own `closeIdleAfter`, which its flows keep when it is removed.
    idle_limits: BTreeMap<ServiceName, Option<Duration>>,
    /// Where a new tracker's numbers start, so that no Service uses a streak's share twice.
    first_streak: u64,
    scheduler: ProbeScheduler,
    nodes: Nodes,
    /// What each listed witness last said of itself.
    witness_infos: HashMap<Uri, WitnessInfo>,
    scans: Scans,
    phase: Phase,
    /// When the drain was last opened.
    opened_at: Duration,
    /// `None` while a search for idle connections is under way.
    close_at: Option<Duration>,
    closed_idle: u64,
    udp_lingers: bool,
    /// The Service whose probes check the marker.
    canary: Option<ServiceName>,
    veto: Veto,
    /// The Service proxy resets the connections of a Pod that turns unready.
    resets_unready: bool,
    /// Under such a Service proxy: waiting longer would save no open connection.
    may_turn_unready: bool,
    /// `None` without floating addresses.
    departure: Option<Departure>,
}

#[derive(Clone, Copy)]
enum Phase {
    /// One of the three tests fails.
    Waiting,
    /// They have held `since` then, and the final checks run. Those had passed at `checked_at`,
    /// and a scan begun from then on decides.
    Closing {
        since: Duration,
        checked_at: Option<Duration>,
    },
    /// It had ended so, and now only waits to be empty.
    Reopened(Outcome),
    Finished(Outcome),
}

impl Drain {
    /// A drain that begins at time zero, with no Service yet.
    pub fn new(settings: DrainSettings) -> Self {
        Self {
            risk: threshold::RISK,
            settings,
            deadline_cap: Duration::MAX,
            reset_cost: Duration::ZERO,
            reset_window: None,
            services: BTreeMap::new(),
            idle_limits: BTreeMap::new(),
            first_streak: 1,
            scheduler: ProbeScheduler::default(),
            nodes: Nodes::new(),
            witness_infos: HashMap::new(),
            scans: Scans::default(),
            phase: Phase::Waiting,
            opened_at: Duration::ZERO,
            close_at: Some(Duration::ZERO),
            closed_idle: 0,
            udp_lingers: false,
            canary: None,
            veto: Veto::None,
            resets_unready: false,
            may_turn_unready: false,
            departure: None,
        }
    }

    /// Sets the Services. Those with an unchanged URL keep their evidence. The flows of one that
    /// is gone are still waited for.
    pub fn configure(
        &mut self,
        now: Duration,
        settings: DrainSettings,
        services: impl IntoIterator<Item = ServicePlan>,
    ) {
        self.settings = settings;
        let last_streak = self
            .services
            .values()
            .filter_map(Service::last_streak)
            .max();
        self.first_streak = self
            .first_streak
            .max(last_streak.map_or(1, |number| number + 1));
        let mut old = std::mem::take(&mut self.services);
        for planned in services {
            let url = planned.check.as_ref().map(|check| check.url.clone());
            let same = |old: &Service| old.check.as_ref().map(|check| &check.url) == url.as_ref();
            let kept = old.remove(&planned.name).filter(same);
            let mut service = kept.unwrap_or_else(|| Service::new(now, url));
            if let Some(check) = &planned.check {
                let blank = || Tracker::new(now, self.first_streak, self.risk);
                service.follow(check, &self.settings.witnesses, blank);
            }
            self.idle_limits
                .insert(planned.name.clone(), planned.close_idle_after);
            self.services.insert(planned.name, service);
        }
        self.update_coverage(now);
    }

    /// Brings the deadline forward to `time`, if that is sooner.
    pub fn cap_deadline(&mut self, time: Duration) {
        self.deadline_cap = self.deadline_cap.min(time);
    }

    /// Brings the deadline forward by `cost` for each open connection, so that the last is reset
    /// in time. With a `window`, it has come as soon as the resets would take longer than that.
    pub fn allow_for_resets(&mut self, cost: Duration, window: Option<Duration>) {
        (self.reset_cost, self.reset_window) = (cost, window);
    }

    pub fn set_departure(&mut self, departure: Option<Departure>) {
        self.departure = departure;
    }

    /// Ends the drain as `cancelled`, unless it has ended.
    pub fn cancel(&mut self, now: Duration) -> Option<Report> {
        let running = !matches!(self.phase, Phase::Finished(_));
        running.then(|| self.finish(now, Outcome::Cancelled))
    }

    /// Makes a finished drain wait once more until it is empty, within the same deadline.
    /// Actions from before must not be answered any more.
    pub fn reopen(&mut self, now: Duration) {
        if let Phase::Finished(outcome) = self.phase {
            self.phase = Phase::Reopened(outcome);
            self.opened_at = now;
            self.scans = Scans::default();
            self.close_at = Some(now);
        }
    }

    /// What to do now.
    pub fn poll(&mut self, now: Duration) -> Vec<Action> {
        self.update_may_turn_unready(now);
        let verdict = match self.phase {
            Phase::Finished(_) => return Vec::new(),
            Phase::Reopened(outcome) => self.is_empty(now).then_some(outcome),
            Phase::Waiting | Phase::Closing { .. } => self.advance(now),
        };
        let can_report = self.scans.began().is_some() || now >= self.opened_at + FIRST_SCAN;
        let late = (now >= self.deadline() && can_report).then_some(Outcome::Deadline);
        if let Some(outcome) = verdict.or(late) {
            return vec![Action::Finish(self.finish(now, outcome))];
        }

        let (closing, checked_at) = match self.phase {
            Phase::Closing { since, checked_at } => (Some(since), checked_at),
            _ => (None, None),
        };
        let mut actions = Vec::from_iter(self.close_idle(now));
        if self.scans.ask(now, checked_at) {
            let udp_window = self.settings.quiet_period;
            actions.push(Action::Scan { udp_window });
        }
        if !matches!(self.phase, Phase::Reopened(_)) {
            actions.extend(self.nodes.poll(now).into_iter().map(Action::Call));
            let mut candidates = Vec::new();
            for (name, service) in &mut self.services {
                candidates.extend(
                    service
                        .candidates()
                        .map(|(url, tracker)| (name, url, tracker)),
                );
            }
            let probes = self
                .scheduler
                .poll(now, candidates, closing, self.settings.give_up_after);
            actions.extend(probes.into_iter().map(Action::Probe));
        }
        actions
    }

    /// What the endpoint watch is to do with its marker.
    pub fn marker_request(&self) -> Option<MarkerRequest> {
        self.nodes.marker_request()
    }

    /// Whether a successor answers, and no working Service would be left without one.
    pub fn successor_answers(&self) -> bool {
        let own = || self.services.values().flat_map(Service::own_trackers);
        let suffices = self.services.values().any(Service::marker_suffices);
        (suffices || own().any(Tracker::successor_answers))
            && !own().any(Tracker::has_only_draining_backends)
    }

    /// Whether failing readiness would move UDP flows that otherwise never leave.
    pub fn should_shed_udp(&self) -> bool {
        self.udp_lingers && self.successor_answers()
    }

    /// Whether every Service has passed the first two tests, or is given up.
    pub fn is_unrouted_and_quiet(&self) -> bool {
        self.services.iter().all(|(name, service)| {
            let scan = self.scans.of_service(name);
            scan.is_some_and(|scan| service.is_unrouted_and_quiet(&scan, self.context()))
        })
    }

    /// Moves between waiting and closing, and gives the outcome once closing is done.
    fn advance(&mut self, now: Duration) -> Option<Outcome> {
        // In this order, a tick that has to wait for the nodes looks at one Service only.
        if !(self.is_unrouted_and_quiet() && self.is_empty(now)) {
            self.phase = Phase::Waiting;
            if self.nodes.abandon_verification() {
                self.update_coverage(now);
            }
            return None;
        }
        let (since, checked_at) = match self.phase {
            Phase::Closing { since, checked_at } => (since, checked_at),
            _ => (now, None),
        };
        let is_proven = (self.services.values()).all(|service| service.is_proven(&self.nodes));

        // Routing may have come back, so the probes must be recent.
        let final_streaks = FinalStreaks::of(self.trackers());
        let has_final_streaks = (self
            .trackers()
            .filter(|tracker| tracker.cleared_at.is_some()))
        .all(|tracker| final_streaks.missing(tracker, since) == 0);
        // A dead watch would not have told of that, so `safe` never rests on an unverified marker.
        if has_final_streaks && is_proven && self.relies_on_marker() {
            self.nodes.ask_for_verification();
        }
        let is_checked = has_final_streaks && !self.nodes.awaits_verification();
        let checked_at = is_checked.then(|| checked_at.unwrap_or(now));
        self.phase = Phase::Closing { since, checked_at };

        // A flow may have come meanwhile, so a scan has the last say.
        let outcome = if is_proven && self.departure != Some(Departure::NoSuccessor) {
            Outcome::Safe
        } else {
            Outcome::Idle
        };
        (self.scans.began()? >= checked_at?).then_some(outcome)
    }

    fn is_moving(&self) -> bool {
        matches!(self.departure, Some(Departure::Moving(_)))
    }

    fn is_empty(&self, now: Duration) -> bool {
        !self.is_moving()
            && self.scans.census(now).is_ok_and(|census| {
                census
                    .values()
                    .all(|work| work.live_tcp == 0 && work.busy_udp == 0)
                    && self.services.keys().all(|name| census.contains_key(name))
            })
    }

    /// Asks to reset idle connections of the Services whose clients would reconnect elsewhere.
    fn close_idle(&mut self, now: Duration) -> Option<Action> {
        self.close_at.filter(|&at| now >= at && !self.is_moving())?;
        let limits: BTreeMap<_, _> = (self.scans.census(now).ok()?.iter())
            .filter(|(_, work)| work.live_tcp > 0)
            .filter(|(name, _)| {
                self.services
                    .get(name)
                    .is_none_or(|service| service.cleared_at().is_some())
            })
            .filter_map(|(name, _)| {
                let own = self.idle_limits.get(name).copied().flatten();
                Some((name.clone(), own.or(self.settings.close_idle_after)?))
            })
            .collect();
        (!limits.is_empty()).then(|| {
            self.close_at = None;
            Action::CloseIdle(limits)
        })
    }

    fn deadline(&self) -> Duration {
        let connections = u32::try_from(self.scans.live_tcp()).unwrap_or(u32::MAX);
        // Connections that a standby has are never reset.
        let resets = self.reset_cost * connections * u32::from(!self.is_moving());
        if self.reset_window.is_some_and(|window| resets > window) {
            return Duration::ZERO;
        }
        let end = self.settings.deadline.min(self.deadline_cap);
        end.saturating_sub(resets)
    }

    fn trackers(&self) -> impl Iterator<Item = &Tracker> {
        self.services.values().flat_map(Service::trackers)
    }

    fn context(&self) -> Context<'_> {
        Context {
            settings: &self.settings,
            nodes: &self.nodes,
            has_floating: self.departure.is_some(),
        }
    }
}
