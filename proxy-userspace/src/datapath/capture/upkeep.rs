//! The periodic work. A Pod's start may wait behind it, so each call does only a share.

use std::{
    collections::BTreeMap,
    mem,
    ops::Bound,
    time::{Duration, Instant},
};

use proxy_common::{address::Protocol, flow::Tuple};

use super::{Capture, departures::Departure, pods::Pod, sockets};
use crate::datapath::Error;

const PODS_PER_CALL: usize = 25;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(5);
const SWEEP_INTERVAL: Duration = Duration::from_secs(180);

pub struct Schedule {
    next_expiry: Instant,
    next_sweep: Instant,
    /// The UID of the Pod that was checked last.
    checked: String,
}

impl Schedule {
    /// The first sweep is soon, since connections may have died while no agent ran.
    pub fn new(now: Instant) -> Self {
        Self {
            next_expiry: now,
            next_sweep: now + EXPIRY_INTERVAL,
            checked: String::new(),
        }
    }
}

fn is_due(next: &mut Instant, interval: Duration, now: Instant) -> bool {
    let is_due = now >= *next;
    if is_due {
        *next = now + interval;
    }
    is_due
}

impl Capture {
    /// Call about once a second. One failure stops no other work, and the first is returned.
    pub fn maintain(&mut self) -> Result<(), Error> {
        let now = Instant::now();
        let mut outcome = self.node.set_clock().and(self.collect_selections(now));
        outcome = outcome.and(self.downloads.follow(now));
        self.release(self.departures.keys().copied().collect(), now);
        if is_due(&mut self.schedule.next_expiry, EXPIRY_INTERVAL, now) {
            outcome = outcome.and(self.names.expire(now));
        }
        if is_due(&mut self.schedule.next_sweep, SWEEP_INTERVAL, now) {
            outcome = outcome.and(self.begin_sweep());
        }
        for uid in self.next_to_check() {
            outcome = outcome.and(self.check(uid));
        }
        outcome
    }

    pub(super) fn collect_selections(&mut self, now: Instant) -> Result<(), Error> {
        let in_use = self.endpoints.selections().chain([self.refusal]).collect();
        self.selections.collect(&in_use, now)
    }

    /// The connections are listed before the sockets, so none is too young to have one.
    fn begin_sweep(&mut self) -> Result<(), Error> {
        let mut by_index: BTreeMap<u16, Vec<Tuple>> = BTreeMap::new();
        for tuple in self.flows.established()? {
            by_index.entry(tuple.zone).or_default().push(tuple);
        }
        for pod in self.pods.values_mut() {
            pod.unchecked = by_index.remove(&pod.index).unwrap_or_default();
        }
        by_index.retain(|index, _| !self.departures.contains_key(index));
        (by_index.values().flatten()).try_for_each(|ownerless| self.flows.forget(ownerless))
    }

    fn next_to_check(&mut self) -> Vec<String> {
        let after = (Bound::Excluded(&self.schedule.checked), Bound::Unbounded);
        let round = (self.pods.range::<String, _>(after)).chain(&self.pods);
        let uids = round.take(PODS_PER_CALL.min(self.pods.len()));
        let uids: Vec<String> = uids.map(|(uid, _)| uid.clone()).collect();
        self.schedule.checked = uids.last().cloned().unwrap_or_default();
        uids
    }

    fn check(&mut self, uid: String) -> Result<(), Error> {
        let Some(mut pod) = self.pods.remove(&uid) else {
            return Ok(());
        };
        let checked = self.repair(&uid, &mut pod).and(self.sweep(&mut pod));
        if pod.site.sandbox.exists() {
            self.pods.insert(uid, pod);
            return checked;
        }
        self.names.stop(pod.index);
        (self.departures).insert(pod.index, Departure::new(Some(pod.site.sandbox)));
        Ok(())
    }

    /// The network plugin removes the interface of a Pod that ends, before its namespace goes.
    fn repair(&mut self, uid: &str, pod: &mut Pod) -> Result<(), Error> {
        if let Some(mut interface) = pod.site.sandbox.visit()?
            && self.attach(pod, &mut interface)?
        {
            tracing::warn!(uid, "a Pod had lost its filters, and has them again");
        }
        Ok(())
    }

    fn sweep(&self, pod: &mut Pod) -> Result<(), Error> {
        let tuples = mem::take(&mut pod.unchecked);
        if tuples.is_empty() {
            return Ok(());
        }
        let open = sockets::connected(&pod.site.sandbox, Protocol::TCP)?;
        (tuples.iter())
            .filter(|tuple| !open.contains(&(tuple.sender(), tuple.receiver())))
            .try_for_each(|tuple| self.flows.forget(tuple))
    }
}
