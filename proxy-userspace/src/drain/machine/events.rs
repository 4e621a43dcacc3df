//! Books what the drain's caller has found out.

use std::time::Duration;

use super::{CLOSE_EVERY, Drain};
use crate::drain::{Event, ProbeId, nodes::Nodes, track::Track};

impl Drain {
    pub fn handle(&mut self, now: Duration, event: Event) {
        match event {
            Event::Probed(id, answer) => {
                if let Some(track) = self.settle(id) {
                    track.record(now, id, answer);
                }
                self.hear_sentinel(now);
            }
            Event::Relayed(id, answer, voice) => {
                if let Some(track) = self.settle(id) {
                    track.record(now, id, answer);
                    let witness = track.via.clone();
                    self.voices.extend(witness.map(|url| (url, voice)));
                }
            }
            Event::Declined(id) => {
                if let Some(track) = self.settle(id) {
                    track.decline(now, id);
                }
            }
            Event::Called(id, testimony) => {
                let state = |nodes: &Nodes| (nodes.own_is_confirmed(), nodes.superseded());
                let before = state(&self.nodes);
                self.nodes.record(now, id, testimony);
                if state(&self.nodes) != before {
                    self.spread_cover(now);
                }
            }
            Event::Surveyed(survey) => {
                self.nodes.follow(now, survey);
                self.spread_cover(now);
            }
            Event::Counted(census) => {
                self.scans.record(now, census);
                self.udp_lingers |= self.has_lingering_udp();
            }
            Event::Closed(flows) => {
                self.closed_idle += flows as u64;
                self.close_at = Some(now + CLOSE_EVERY);
            }
        }
    }

    /// Frees a probe's slot, and finds its track if that still counts.
    fn settle(&mut self, id: ProbeId) -> Option<&mut Track> {
        let ticket = self.pacer.settle(id)?;
        let lanes = self.services.get_mut(&ticket.service)?.lanes();
        let mut tracks = lanes.map(|(_, track)| track);
        tracks.find(|track| track.is_for(ticket.family, ticket.via.as_ref()))
    }

    fn has_lingering_udp(&self) -> bool {
        self.services.iter().any(|(name, service)| {
            let both = service.cleared_at().zip(self.scans.load(name));
            both.is_some_and(|(cleared, load)| {
                service.check.is_some()
                    && load.work.busy_udp > 0
                    && load.at.saturating_sub(cleared) >= self.settings.quiet_period
            })
        })
    }
}
