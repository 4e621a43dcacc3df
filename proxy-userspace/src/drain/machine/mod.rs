//! Puts the three tests together, and ends the drain.

mod events;
mod report;
mod veto;
mod witnesses;

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use hyper::Uri;
use veto::Veto;

use super::{
    Action, Subject, Voice, bound,
    nodes::Nodes,
    pace::{Freshness, Pacer},
    service::{Scene, Service},
    track::Track,
    work::{self, Scans},
};
use crate::model::{
    ServiceName,
    drain::{Outcome, Report},
    settings::DrainSettings,
    witness::Token,
};

/// The pause between two searches for idle connections.
const CLOSE_EVERY: Duration = Duration::from_millis(500);
/// How long a deadline that has already passed waits for a first scan, to report on.
const FIRST_SCAN: Duration = Duration::from_millis(500);

pub struct Drain {
    pub(super) risk: f64,
    settings: DrainSettings,
    deadline_cap: Duration,
    reset_cost: Duration,
    reset_window: Option<Duration>,
    services: BTreeMap<ServiceName, Service>,
    /// Each Service's own `closeIdleAfter`, which its flows keep when it is removed.
    idle_limits: BTreeMap<ServiceName, Option<Duration>>,
    /// Where a new track's numbers start, so that no Service uses a row's share twice.
    first_row: u64,
    pacer: Pacer,
    nodes: Nodes,
    /// What each listed witness last said of itself.
    voices: HashMap<Uri, Voice>,
    scans: Scans,
    phase: Phase,
    /// When the drain was last opened.
    opened_at: Duration,
    /// `None` while a search for idle connections is under way.
    close_at: Option<Duration>,
    closed_idle: u64,
    udp_lingers: bool,
    /// The Service whose probes check the marker.
    sentinel: Option<ServiceName>,
    veto: Veto,
    resets_unready: bool,
    /// Open connections have had what time can be given them before the Pod turns unready.
    has_spared: bool,
}

#[derive(Clone, Copy)]
enum Phase {
    Waiting,
    /// Everything but the fresh rows has held `since` then. From `fresh` on they have too, and
    /// one more scan decides.
    Closing {
        since: Duration,
        fresh: Option<Duration>,
    },
    /// It had ended so, and now only waits to be empty.
    Reopened(Outcome),
    Finished(Outcome),
}

impl Drain {
    /// A drain that begins at time zero, with no Service yet.
    pub fn new(settings: DrainSettings) -> Self {
        Self {
            risk: bound::RISK,
            settings,
            deadline_cap: Duration::MAX,
            reset_cost: Duration::ZERO,
            reset_window: None,
            services: BTreeMap::new(),
            idle_limits: BTreeMap::new(),
            first_row: 1,
            pacer: Pacer::default(),
            nodes: Nodes::new(),
            voices: HashMap::new(),
            scans: Scans::default(),
            phase: Phase::Waiting,
            opened_at: Duration::ZERO,
            close_at: Some(Duration::ZERO),
            closed_idle: 0,
            udp_lingers: false,
            sentinel: None,
            veto: Veto::None,
            resets_unready: false,
            has_spared: false,
        }
    }

    /// Sets the Services. Those with an unchanged URL keep their evidence. The flows of one that
    /// is gone are still waited for.
    pub fn configure(
        &mut self,
        now: Duration,
        settings: DrainSettings,
        subjects: impl IntoIterator<Item = Subject>,
    ) {
        self.settings = settings;
        let last_row = self.services.values().filter_map(Service::last_row).max();
        self.first_row = self.first_row.max(last_row.map_or(1, |number| number + 1));
        let mut old = std::mem::take(&mut self.services);
        for subject in subjects {
            let url = subject.check.as_ref().map(|check| check.url.clone());
            let same = |old: &Service| old.check.as_ref().map(|it| &it.url) == url.as_ref();
            let kept = old.remove(&subject.name).filter(same);
            let mut service = kept.unwrap_or_else(|| Service::new(now, url));
            if let Some(check) = &subject.check {
                let blank = || Track::new(now, self.first_row, self.risk);
                service.follow(check, &self.settings.witnesses, blank);
            }
            self.idle_limits
                .insert(subject.name.clone(), subject.close_idle_after);
            self.services.insert(subject.name, service);
        }
        self.spread_cover(now);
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
        self.spare(now);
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

        let (closing, fresh) = match self.phase {
            Phase::Closing { since, fresh } => (Some(since), fresh),
            _ => (None, None),
        };
        let mut actions = Vec::from_iter(self.close_idle(now));
        if self.scans.ask(now, fresh) {
            let udp_window = self.settings.quiet_period;
            actions.push(Action::Census { udp_window });
        }
        if !matches!(self.phase, Phase::Reopened(_)) {
            actions.extend(self.nodes.poll(now).into_iter().map(Action::Call));
            let mut lanes = Vec::new();
            for (name, service) in &mut self.services {
                lanes.extend(service.lanes().map(|(url, track)| (name, url, track)));
            }
            let probes = self
                .pacer
                .poll(now, lanes, closing, self.settings.give_up_after);
            actions.extend(probes.into_iter().map(Action::Probe));
        }
        actions
    }

    /// The marker that another should follow.
    pub fn superseded(&self) -> Option<Token> {
        self.nodes.superseded()
    }

    /// Whether a successor answers, and no working Service would be left without one.
    pub fn successor_answers(&self) -> bool {
        let own = || self.services.values().flat_map(Service::own_tracks);
        let vouched = self.services.values().any(Service::is_vouched);
        (vouched || own().any(Track::successor_answers)) && !own().any(Track::is_stranded)
    }

    /// Whether failing readiness would move UDP flows that otherwise never leave.
    pub fn should_shed_udp(&self) -> bool {
        self.udp_lingers && self.successor_answers()
    }

    /// Whether every Service has passed the first two tests, or is given up.
    pub fn has_let_go(&self) -> bool {
        self.services.iter().all(|(name, service)| {
            let load = self.scans.load(name);
            load.is_some_and(|load| service.lets_go(&load, self.scene()))
        })
    }

    /// Moves between waiting and closing, and gives the outcome once closing is done.
    fn advance(&mut self, now: Duration) -> Option<Outcome> {
        // In this order, a tick that has to wait for the nodes looks at one Service only.
        if !(self.has_let_go() && self.is_empty(now)) {
            self.phase = Phase::Waiting;
            return None;
        }
        let (since, fresh) = match self.phase {
            Phase::Closing { since, fresh } => (since, fresh),
            _ => (now, None),
        };
        let freshness = Freshness::of(self.tracks());
        let stale = |t: &Track| t.cleared_at.is_some() && freshness.missing(t, since) > 0;
        let fresh = (!self.tracks().any(stale)).then(|| fresh.unwrap_or(now));
        self.phase = Phase::Closing { since, fresh };

        let proven = self.services.values().all(|it| it.is_proven(&self.nodes));
        let outcome = if proven { Outcome::Safe } else { Outcome::Idle };
        (self.scans.began()? >= fresh?).then_some(outcome)
    }

    fn is_empty(&self, now: Duration) -> bool {
        self.scans.census(now).is_ok_and(|census| {
            census.values().all(work::is_empty)
                && self.services.keys().all(|name| census.contains_key(name))
        })
    }

    /// Asks to reset idle connections of the Services whose clients would reconnect elsewhere.
    fn close_idle(&mut self, now: Duration) -> Option<Action> {
        self.close_at.filter(|&at| now >= at)?;
        let limits: BTreeMap<_, _> = (self.scans.census(now).ok()?.iter())
            .filter(|(_, work)| work.live_tcp > 0)
            .filter(|(name, _)| {
                self.services
                    .get(name)
                    .is_none_or(|s| s.cleared_at().is_some())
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
        let resets = self.reset_cost * connections;
        if self.reset_window.is_some_and(|window| resets > window) {
            return Duration::ZERO;
        }
        let end = self.settings.deadline.min(self.deadline_cap);
        end.saturating_sub(resets)
    }

    fn tracks(&self) -> impl Iterator<Item = &Track> {
        self.services.values().flat_map(Service::tracks)
    }

    fn scene(&self) -> Scene<'_> {
        Scene {
            settings: &self.settings,
            nodes: &self.nodes,
        }
    }
}
