//! Says what the witnesses have and have not proven.

use std::{collections::HashSet, time::Duration};

use hyper::Uri;

use super::Drain;
use crate::{
    drain::{nodes::Cover, track::Track},
    model::{
        ServiceName,
        drain::{NodeTally, Reason, Wait},
        survey::Standing,
    },
};

impl Drain {
    /// The rows that are not complete, the nodes that are awaited, and what keeps a marker back.
    pub(super) fn unproven(&self, now: Duration) -> Vec<Wait> {
        let mut waits = Vec::new();
        let mut lacks_marker = false;
        for (name, service) in &self.services {
            let open = service.tracks().filter(|track| track.cleared_at.is_none());
            waits.extend(open.map(|track| self.track_wait(name, track, track.explain())));
            waits.extend(
                service
                    .sentinels()
                    .filter(|it| !it.has_checked())
                    .map(|track| {
                        let why = (Reason::Routed, "probes are checking the marker".into());
                        self.track_wait(name, track, why)
                    }),
            );
            match (service.cover, self.nodes.standing(name)) {
                // While probes do not clear it either, they say as much.
                (Cover::Missing, Some(Standing::Listed(cause))) => {
                    let wait = Wait::new(Some(name), Reason::Routed, cause.clone());
                    waits.extend(service.cleared_at().map(|_| wait));
                }
                (Cover::Missing, _) => lacks_marker = true,
                _ => {}
            }
        }
        waits.extend(lacks_marker.then(|| self.lack()));
        if self.relies_on_marker() {
            waits.extend(self.nodes.waits(now));
        }
        waits
    }

    fn lack(&self) -> Wait {
        if !self.is_marker_vetoed() {
            return self.nodes.lack();
        }
        let detail = match self.resets_unready && !self.has_spared {
            true => {
                "the Service proxy resets an unready Pod's connections, so this one still serves"
            }
            false => "the Service proxy may route here until this Pod fails its readiness probe",
        };
        Wait::new(None, Reason::Routed, detail.into())
    }

    /// A wait for one row. That of a witness names its node, and its kube-proxy's health.
    pub(super) fn track_wait(
        &self,
        name: &ServiceName,
        track: &Track,
        (reason, mut detail): (Reason, String),
    ) -> Wait {
        let voice = track.via.as_ref().and_then(|url| self.voices.get(url));
        if let Some(voice) = voice.filter(|_| reason == Reason::Routed) {
            detail += &format!("; {}", voice.kube_proxy);
        }
        Wait {
            family: track.family,
            node: track.via.as_ref().map(|url| self.node_of(url)),
            ..Wait::new(Some(name), reason, detail)
        }
    }

    pub(super) fn tally(&self) -> NodeTally {
        let mut tally = self.nodes.tally(self.relies_on_marker());
        let mut unmatched =
            self.services
                .keys()
                .filter_map(|name| match self.nodes.standing(name) {
                    Some(Standing::Unmatched(cause)) => Some((name, cause)),
                    _ => None,
                });
        if let Some((name, cause)) = unmatched.next() {
            let others = match unmatched.count() {
                0 => String::new(),
                others => format!(" and {others} more"),
            };
            tally.note = Some(format!("no marker speaks for {name}{others}: {cause}"));
        }

        let open = self.tracks().filter(|track| track.cleared_at.is_none());
        let awaited: HashSet<_> = open.filter_map(|track| track.via.as_ref()).collect();
        let any_rows = self.tracks().any(|track| track.via.is_some());
        for url in self.settings.witnesses.iter() {
            let list = match (any_rows, awaited.contains(url)) {
                (false, _) => &mut tally.unconfirmed,
                (true, true) => &mut tally.awaited,
                (true, false) => &mut tally.confirmed,
            };
            list.add(&self.node_of(url));
        }
        if any_rows && !self.nodes.are_known() {
            tally.note = None;
        }
        tally
    }

    fn relies_on_marker(&self) -> bool {
        self.services.values().any(|it| it.cover != Cover::None)
    }

    /// What a listed witness calls its node, or until it has answered its address.
    fn node_of(&self, witness: &Uri) -> String {
        let own = self.voices.get(witness).map(|voice| voice.node.as_str());
        let address = witness.authority().map(|it| it.as_str());
        let name = own.filter(|name| !name.is_empty()).or(address);
        name.unwrap_or_default().to_owned()
    }
}
