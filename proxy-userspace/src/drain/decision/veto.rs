//! Lets probes veto a marker, and says when the Pod should stop serving.
//!
//! A marker shows that a node has read the withdrawals, not what it made of them. kube-router goes
//! on routing to a terminating Pod until that stops serving. So once this Pod's node is confirmed,
//! one Service, the canary, still needs a streak of probes.

use std::time::Duration;

use super::{Drain, nodes::Coverage, probes::Tracker};
use crate::model::drain::ServiceProxy;

/// How long before the deadline a Pod stops serving, even if that resets connections. It lets the
/// nodes send new ones elsewhere before the exit.
const UNREADY_BEFORE_DEADLINE: Duration = Duration::from_secs(10);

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
    pub fn set_service_proxy(&mut self, now: Duration, proxy: ServiceProxy) {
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
        self.successor_answers() && (!self.resets_unready || self.may_turn_unready)
    }

    /// Notes the moment from which turning unready is the lesser harm. There is no going back.
    pub(super) fn update_may_turn_unready(&mut self, now: Duration) {
        if self.resets_unready && !self.may_turn_unready {
            let is_unused = self.scans.census(now).is_ok() && self.scans.live_tcp() == 0;
            let deadline = self.deadline();
            let is_late = now >= deadline - UNREADY_BEFORE_DEADLINE.min(deadline / 2);
            self.may_turn_unready = (is_unused || is_late) && self.successor_answers();
        }
    }

    pub(super) fn check_canary(&mut self, now: Duration) {
        let Some(service) = (self.canary.as_ref()).and_then(|name| self.services.get(name)) else {
            return;
        };
        if service.canaries().any(Tracker::answers_here) {
            self.raise(now, Veto::Refuted);
        } else if service
            .canaries()
            .any(|canary| canary.last_break().is_some())
        {
            self.raise(now, Veto::WhileServing);
        }
    }

    pub(super) fn is_marker_vetoed(&self) -> bool {
        self.veto != Veto::None && self.nodes.marker_is_serving()
    }

    /// Tells each Service what the marker does for it now.
    pub(super) fn update_coverage(&mut self, now: Duration) {
        let may_suffice = self.nodes.own_is_confirmed() && self.veto != Veto::Refuted;
        let is_vetoed = self.is_marker_vetoed();
        self.canary = None;
        for (name, service) in &mut self.services {
            let check = service.check.as_ref();
            let coverage =
                match check.map_or(Coverage::None, |check| self.nodes.coverage(name, check)) {
                    Coverage::Marked if is_vetoed => Coverage::Missing,
                    coverage => coverage,
                };
            let suffices = coverage == Coverage::Marked && may_suffice;
            let is_canary = suffices && self.canary.is_none();
            if is_canary {
                self.canary = Some(name.clone());
            }
            service.set_coverage(now, coverage, suffices, is_canary);
        }
    }

    fn raise(&mut self, now: Duration, veto: Veto) {
        if veto > self.veto {
            self.veto = veto;
            self.update_coverage(now);
        }
    }
}
