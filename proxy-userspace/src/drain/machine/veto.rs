//! Lets probes veto a marker, and says when the Pod should stop serving.
//!
//! A marker shows that a node has read the withdrawals, not what it made of them. kube-router goes
//! on routing to a terminating Pod until that stops serving. So once this Pod's node is confirmed,
//! one Service, the sentinel, still needs a row of probes.

use std::time::Duration;

use super::Drain;
use crate::{
    drain::{nodes::Cover, track::Track},
    model::survey::ServiceProxy,
};

/// How long before the deadline a Pod stops serving, even if that resets connections. It lets the
/// nodes send new ones elsewhere before the exit.
const LAST_CALL: Duration = Duration::from_secs(10);

/// What is held against markers, for the rest of the drain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Veto {
    None,
    /// Only a marker from after the Pod has stopped serving counts. A lost probe is reason enough,
    /// since without hairpin NAT that is how a Pod's probes of itself end.
    WhileServing,
    /// This Pod has answered on a confirmed node. So every Service needs its probes too.
    Refuted,
}

impl Drain {
    /// Takes what is known of the cluster's Service proxy.
    pub fn expect(&mut self, now: Duration, proxy: ServiceProxy) {
        self.resets_unready = proxy.resets_unready;
        if proxy.routes_to_terminating {
            self.raise(now, Veto::WhileServing);
        }
    }

    /// Whether the Service proxy may route here for as long as the Pod is serving.
    pub fn is_routed_while_serving(&self) -> bool {
        self.veto != Veto::None
    }

    /// Whether the Pod may turn unready: a successor answers, and no connection is lost by it
    /// that waiting could save.
    pub fn may_withdraw(&self) -> bool {
        self.successor_answers() && (!self.resets_unready || self.has_spared)
    }

    /// Notes the moment from which turning unready is the lesser harm. There is no going back.
    pub(super) fn spare(&mut self, now: Duration) {
        if self.resets_unready && !self.has_spared {
            let is_unused = self.scans.census(now).is_ok() && self.scans.live_tcp() == 0;
            let deadline = self.deadline();
            let is_late = now >= deadline - LAST_CALL.min(deadline / 2);
            self.has_spared = (is_unused || is_late) && self.successor_answers();
        }
    }

    pub(super) fn hear_sentinel(&mut self, now: Duration) {
        let Some(service) = (self.sentinel.as_ref()).and_then(|name| self.services.get(name))
        else {
            return;
        };
        if service.sentinels().any(Track::answers_here) {
            self.raise(now, Veto::Refuted);
        } else if service.sentinels().any(|it| it.last_break().is_some()) {
            self.raise(now, Veto::WhileServing);
        }
    }

    pub(super) fn is_marker_vetoed(&self) -> bool {
        self.veto != Veto::None && self.nodes.marker_is_serving()
    }

    /// Tells each Service what the marker does for it now.
    pub(super) fn spread_cover(&mut self, now: Duration) {
        let may_vouch = self.nodes.own_is_confirmed() && self.veto != Veto::Refuted;
        let is_vetoed = self.is_marker_vetoed();
        self.sentinel = None;
        for (name, service) in &mut self.services {
            let check = service.check.as_ref();
            let cover = match check.map_or(Cover::None, |check| self.nodes.cover(name, check)) {
                Cover::Marked if is_vetoed => Cover::Missing,
                cover => cover,
            };
            let vouches = cover == Cover::Marked && may_vouch;
            let is_sentinel = vouches && self.sentinel.is_none();
            if is_sentinel {
                self.sentinel = Some(name.clone());
            }
            service.take_cover(now, cover, vouches, is_sentinel);
        }
    }

    fn raise(&mut self, now: Duration, veto: Veto) {
        if veto > self.veto {
            self.veto = veto;
            self.spread_cover(now);
        }
    }
}
