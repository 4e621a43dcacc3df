//! Records what the driver has found out.

use std::time::Duration;

use super::{CLOSE_EVERY, Drain, Event, ProbeId, nodes::Nodes, probes::Tracker};

impl Drain {
    pub fn handle(&mut self, now: Duration, event: Event) {
        match event {
            Event::Probed(id, answer) => {
                if let Some(tracker) = self.complete(id) {
                    tracker.record(now, id, answer);
                }
                self.check_canary(now);
            }
            Event::Relayed(id, answer, witness_info) => {
                if let Some(tracker) = self.complete(id) {
                    tracker.record(now, id, answer);
                    let witness = tracker.via.clone();
                    self.witness_infos
                        .extend(witness.map(|url| (url, witness_info)));
                }
            }
            Event::Declined(id) => {
                if let Some(tracker) = self.complete(id) {
                    tracker.decline(now, id);
                }
            }
            Event::Called(id, answer) => {
                let state = |nodes: &Nodes| (nodes.own_is_confirmed(), nodes.superseded());
                let before = state(&self.nodes);
                self.nodes.record(now, id, answer);
                if state(&self.nodes) != before {
                    self.update_coverage(now);
                }
            }
            Event::ClusterChanged(view) => {
                self.nodes.follow(now, view);
                self.update_coverage(now);
            }
            Event::Scanned(census) => {
                self.scans.record(now, census);
                self.udp_lingers |= self.has_lingering_udp();
            }
            Event::Closed(flows) => {
                self.closed_idle += flows as u64;
                self.close_at = Some(now + CLOSE_EVERY);
            }
        }
    }

    /// Frees a probe's slot, and finds its tracker if that still counts.
    fn complete(&mut self, id: ProbeId) -> Option<&mut Tracker> {
        let sent = self.scheduler.complete(id)?;
        let candidates = self.services.get_mut(&sent.service)?.candidates();
        let mut trackers = candidates.map(|(_, tracker)| tracker);
        trackers.find(|tracker| tracker.is_for(sent.family, sent.via.as_ref()))
    }

    fn has_lingering_udp(&self) -> bool {
        self.services.iter().any(|(name, service)| {
            let both = service.cleared_at().zip(self.scans.of_service(name));
            both.is_some_and(|(cleared, scan)| {
                service.check.is_some()
                    && scan.work.busy_udp > 0
                    && scan.at.saturating_sub(cleared) >= self.settings.quiet_period
            })
        })
    }
}
