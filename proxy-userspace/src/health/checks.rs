//! What `/livez`, `/healthz`, `/readyz` and `/servingz` check, as functions of plain facts.

use crate::k8s;

/// Everything that the checks depend on.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    /// Why the data plane is not attached where it should be.
    pub dataplane_fault: Option<String>,
    pub startup: Startup,
    pub drain: DrainFacts,
    pub cluster: k8s::Facts,
}

impl Facts {
    /// Whether new connections should go to proxies on other nodes.
    pub fn sheds(&self) -> bool {
        cordon(self).failure.is_some()
    }
}

/// What the gateway still awaits from its start. Once empty it stays so, whatever is edited later.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Startup {
    /// Services whose target's first lookup has not ended.
    pub resolving: usize,
    /// `via` interfaces that have not come up yet.
    pub interfaces: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct DrainFacts {
    pub draining: bool,
    /// Another proxy answers, and is not draining, and this one may leave its Services to it.
    pub successor: bool,
    /// The Service proxy may route to a terminating Pod until that stops serving.
    pub routed_while_serving: bool,
    /// UDP flows are still busy a quiet period after new flows stopped being routed here.
    pub udp_lingers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    Livez,
    Healthz,
    Readyz,
    Servingz,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    pub name: &'static str,
    /// Why it fails. Any caller may read this.
    pub failure: Option<String>,
}

impl Probe {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "livez" => Some(Self::Livez),
            "healthz" => Some(Self::Healthz),
            "readyz" => Some(Self::Readyz),
            "servingz" => Some(Self::Servingz),
            _ => None,
        }
    }

    pub fn checks(self, facts: &Facts) -> Vec<Check> {
        let checks: &[fn(&Facts) -> Check] = match self {
            Self::Livez => &[ping],
            Self::Healthz => &[ping, dataplane, node],
            Self::Readyz => &[ping, dataplane, services, interfaces, drain],
            // Failing this one takes the Pod out of its Services, which would cut the last
            // replica off. So after the start it fails only where another proxy takes over.
            Self::Servingz => &[ping, services, interfaces, handover, udp, cordon],
        };
        checks.iter().map(|check| check(facts)).collect()
    }

    /// For a proxy with no data plane.
    pub fn plain_checks(self, facts: &Facts) -> Vec<Check> {
        let checks: &[fn(&Facts) -> Check] = match self {
            Self::Livez => &[ping],
            Self::Healthz => &[ping, node],
            Self::Readyz => &[ping, drain],
            Self::Servingz => &[ping, handover, cordon],
        };
        checks.iter().map(|check| check(facts)).collect()
    }

    pub fn passes(self, facts: &Facts) -> bool {
        self.checks(facts)
            .iter()
            .all(|check| check.failure.is_none())
    }
}

fn fails_if(name: &'static str, failing: bool, cause: &str) -> Check {
    Check {
        name,
        failure: failing.then(|| cause.to_owned()),
    }
}

fn ping(_: &Facts) -> Check {
    Check {
        name: "ping",
        failure: None,
    }
}

fn dataplane(facts: &Facts) -> Check {
    Check {
        name: "dataplane",
        failure: facts.dataplane_fault.clone(),
    }
}

fn node(facts: &Facts) -> Check {
    let leaving = facts.cluster.node_leaving;
    fails_if("node", leaving, "the node is being removed")
}

fn services(facts: &Facts) -> Check {
    let count = facts.startup.resolving;
    Check {
        name: "services",
        failure: (count > 0).then(|| format!("Services that await a name lookup: {count}")),
    }
}

fn interfaces(facts: &Facts) -> Check {
    let names = &facts.startup.interfaces;
    Check {
        name: "interfaces",
        failure: (!names.is_empty()).then(|| format!("not up yet: {}", names.join(", "))),
    }
}

fn drain(facts: &Facts) -> Check {
    fails_if("drain", facts.drain.draining, "the proxy is draining")
}

/// kube-proxy withdraws a Pod for its deletion. Any other drain has to withdraw itself.
fn handover(Facts { drain, cluster, .. }: &Facts) -> Check {
    let is_withdrawn = cluster.pod_deleted && !drain.routed_while_serving;
    let failing = drain.draining && drain.successor && !is_withdrawn;
    fails_if("handover", failing, "draining, and a successor answers")
}

/// kube-proxy moves UDP flows only when their endpoint stops serving.
fn udp(Facts { drain, .. }: &Facts) -> Check {
    let failing = drain.draining && drain.successor && drain.udp_lingers;
    fails_if("udp", failing, "busy UDP flows should move to a successor")
}

fn cordon(Facts { cluster, .. }: &Facts) -> Check {
    let failing = (cluster.node_cordoned || cluster.node_leaving) && cluster.has_replacement;
    let cause = "the node is cordoned or leaving, and a proxy on another is ready";
    fails_if("cordon", failing, cause)
}

#[cfg(test)]
mod tests {
    use super::{Probe::*, *};

    fn failing(change: impl Fn(&mut Facts)) -> Vec<Probe> {
        let mut facts = Facts::default();
        change(&mut facts);
        let probes = [Livez, Healthz, Readyz, Servingz].into_iter();
        probes.filter(|probe| !probe.passes(&facts)).collect()
    }

    fn with_successor(facts: &mut Facts) {
        facts.drain.draining = true;
        facts.drain.successor = true;
    }

    #[test]
    fn a_proxy_is_unready_until_names_and_interfaces_have_settled() {
        assert_eq!(failing(|_| {}), []);
        assert_eq!(failing(|f| f.startup.resolving = 1), [Readyz, Servingz]);
        let tunnel = |f: &mut Facts| f.startup.interfaces.push("wg0".into());
        assert_eq!(failing(tunnel), [Readyz, Servingz]);
    }

    #[test]
    fn a_detached_data_plane_fails_health_but_not_liveness() {
        let detached = |f: &mut Facts| f.dataplane_fault = Some("detached".into());
        assert_eq!(failing(detached), [Healthz, Readyz]);
    }

    #[test]
    fn the_last_replica_keeps_serving_through_its_drain() {
        let alone = |f: &mut Facts| (f.drain.draining, f.drain.udp_lingers) = (true, true);
        assert_eq!(failing(alone), [Readyz]);
        assert_eq!(failing(with_successor), [Readyz, Servingz]);
    }

    #[test]
    fn a_deleted_pod_stops_serving_only_to_move_udp() {
        for (udp_lingers, expected) in [(false, &[Readyz][..]), (true, &[Readyz, Servingz])] {
            let deleted = |facts: &mut Facts| {
                with_successor(facts);
                facts.cluster.pod_deleted = true;
                facts.drain.udp_lingers = udp_lingers;
            };
            assert_eq!(failing(deleted), expected);
        }
    }

    #[test]
    fn a_doomed_node_sheds_traffic_only_when_another_can_take_it() {
        assert_eq!(failing(|f| f.cluster.node_cordoned = true), []);
        assert_eq!(failing(|f| f.cluster.node_leaving = true), [Healthz]);
        let replaced =
            |f: &mut Facts| (f.cluster.node_cordoned, f.cluster.has_replacement) = (true, true);
        assert_eq!(failing(replaced), [Servingz]);
    }
}
