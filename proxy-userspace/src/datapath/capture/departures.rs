//! Ends the flows that have lost their Pod or their rule, and lets go of the Pods that have left.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::{Duration, Instant},
};

use proxy_common::{
    address::Protocol,
    capture::{Captured, Endpoint, GatewayId},
    tunnel::{PodId, Rule},
};

use super::{
    Capture, close,
    compile::Table,
    flows::Flow,
    programs,
    routes::Routes,
    sandbox::Sandbox,
    sockets::{self, Connection},
};
use crate::{datapath::Error, model::capture::Plan};

/// How long a Pod that has left keeps its programs for the sake of its wrapped connections. Filters
/// in a namespace that can no longer be entered have their index to themselves for as long.
const LINGER: Duration = Duration::from_secs(60);

/// A Pod that has an index and is not in force under the plan: it has left, or is inherited.
pub struct Departure {
    /// `None` for an inherited one that was in none of the known namespaces.
    pub sandbox: Option<Sandbox>,
    /// `None` while it has its entries and flows, as a plan may yet claim it.
    until: Option<Instant>,
    /// Those that were wrapped. Without the programs, their segments would go out directly.
    connections: Vec<Connection>,
}

impl Departure {
    pub fn new(sandbox: Option<Sandbox>) -> Self {
        Self {
            sandbox,
            until: None,
            connections: Vec::new(),
        }
    }
}

impl Capture {
    /// The index that this very Pod has had, with its flows. `class` is that of its filter.
    pub(super) fn reclaim(
        &mut self,
        id: PodId,
        sandbox: &Sandbox,
        class: Option<u16>,
    ) -> Option<u16> {
        let (&index, _) = self.departures.iter().find(|(index, departure)| {
            let is_here = |known: &Sandbox| known.is_same(sandbox);
            self.endpoints.get(**index).id == id
                && (class == Some(**index) || departure.sandbox.as_ref().is_some_and(is_here))
        })?;
        self.departures.remove(&index);
        self.must_review = true;
        Some(index)
    }

    /// Closes what the plan no longer provides for. It reads the flows only if something has left.
    pub(super) fn settle(&mut self, plan: &Plan) -> Result<(), Error> {
        // A Pod that could not be visited keeps what it has.
        let unreached: HashSet<PodId> = (plan.pods.keys())
            .filter(|uid| !self.pods.contains_key(*uid))
            .map(|uid| PodId::of(uid))
            .collect();
        let leaving: BTreeSet<u16> = (self.departures.iter())
            .filter(|(_, departure)| departure.until.is_none())
            .map(|(index, _)| *index)
            .filter(|index| !unreached.contains(&self.endpoints.get(*index).id))
            .collect();
        if leaving.is_empty() && !self.must_review {
            return Ok(());
        }

        for &index in &leaving {
            let endpoint = Endpoint {
                selection: self.selections.select(&Table::new())?,
                holds_answers: 0,
                ..self.endpoints.get(index)
            };
            self.endpoints.set(index, endpoint)?;
            self.names.forget(index)?;
        }
        let mut connections = self.end_flows(&leaving)?;
        self.must_review = false;
        self.reset(&connections);

        let now = Instant::now();
        for (index, departure) in &mut self.departures {
            if leaving.contains(index) {
                departure.until = Some(now + LINGER);
                departure.connections = connections.remove(index).unwrap_or_default();
            }
        }
        self.release(leaving, now);
        let kept = plan.pods.keys().map(|uid| PodId::of(uid)).collect();
        self.names.remove_journals_except(&kept)
    }

    /// Returns the TCP connections that it has ended, by the Pod's index.
    fn end_flows(&self, leaving: &BTreeSet<u16>) -> Result<BTreeMap<u16, Vec<Connection>>, Error> {
        let routes: BTreeMap<u16, _> = (self.pods.values())
            .map(|pod| (pod.index, &pod.routes))
            .collect();
        let holds = |(tuple, captured): &Flow, test: fn(&Routes, (GatewayId, Rule)) -> bool| {
            let route = (captured.gateway, captured.header.rule());
            (routes.get(&tuple.zone)).map(|own| test(own, route) || test(&self.node.routes, route))
        };
        let is_over = |flow: &Flow| {
            leaving.contains(&flow.0.zone) || holds(flow, Routes::provides) == Some(false)
        };
        // A sender of datagrams would keep the header that the proxy refuses for as long as it tries.
        let is_outdated = |flow: &Flow| {
            flow.0.protocol != Protocol::TCP && holds(flow, Routes::newly_admits) == Some(true)
        };
        let mut flows = self.flows.wrapped(|flow @ (tuple, captured)| {
            captured.pod == self.endpoints.get(tuple.zone).id
                && (is_over(flow) || is_outdated(flow))
        })?;
        flows.iter().try_for_each(|flow| self.flows.revoke(flow))?;

        flows.retain(is_over);
        flows.retain(|(_, captured): &Flow| {
            !(captured.has(Captured::FIN_SENT) && captured.has(Captured::FIN_RECEIVED))
        });
        let mut connections: BTreeMap<u16, Vec<Connection>> = BTreeMap::new();
        for (tuple, _) in (flows.iter()).filter(|(tuple, _)| tuple.protocol == Protocol::TCP) {
            let of_pod = connections.entry(tuple.zone).or_default();
            of_pod.push((tuple.sender(), tuple.receiver()));
        }
        flows.retain(|(_, captured)| !captured.has(Captured::REVOKED));
        close::at_proxies(&mut flows, &self.node.gateways);
        Ok(connections)
    }

    /// A connection that this misses is reset when the Pod next sends on it.
    fn reset(&self, connections: &BTreeMap<u16, Vec<Connection>>) {
        let staying = (self.pods.values()).map(|pod| (&pod.index, &pod.site.sandbox));
        let leaving = (self.departures.iter())
            .filter_map(|(index, departure)| Some((index, departure.sandbox.as_ref()?)));
        for (index, sandbox) in staying.chain(leaving) {
            if let Some(connections) = connections.get(index)
                && let Err(error) = close::in_pod(sandbox, connections)
                && sandbox.exists()
            {
                tracing::warn!("{error}");
            }
        }
    }

    /// Takes the programs from those of these Pods that no longer need them.
    pub(super) fn release(&mut self, indexes: BTreeSet<u16>, now: Instant) {
        for index in indexes {
            if let Err(error) = self.release_one(index, now) {
                tracing::warn!("a Pod that has left keeps its programs for now: {error}");
            }
        }
    }

    fn release_one(&mut self, index: u16, now: Instant) -> Result<(), Error> {
        let Some(departure) = self.departures.get(&index) else {
            return Ok(());
        };
        let sandbox = (departure.sandbox.as_ref()).filter(|sandbox| sandbox.exists());
        if sandbox.is_none() {
            self.names.stop(index);
        }
        let is_over = match (departure.until, sandbox) {
            (None, _) => false,
            (Some(until), Some(sandbox)) if now < until => {
                !has_any(sandbox, &departure.connections)?
            }
            (Some(until), _) => now >= until,
        };
        if is_over {
            sandbox.map_or(Ok(()), |sandbox| programs::detach(sandbox, Some(index)))?;
            self.endpoints.free(index)?;
            self.departures.remove(&index);
        }
        Ok(())
    }

    /// As [`Self::release`], for all and with no wait.
    pub(super) fn release_all(&mut self) -> Result<(), Error> {
        let indexes: Vec<u16> = self.departures.keys().copied().collect();
        let end = Instant::now() + LINGER;
        let outcomes = (indexes.into_iter()).map(|index| self.release_one(index, end));
        outcomes.collect::<Vec<_>>().into_iter().collect()
    }

    /// Takes the programs of another layout from the Pods that the plan lacks.
    pub(super) fn detach_strays(&mut self, plan: &Plan) -> Result<(), Error> {
        let mut outcome = Ok(());
        self.strays.retain(|stray| {
            if (self.pods.values()).any(|pod| pod.site.sandbox.is_same(stray)) {
                return false;
            }
            plan.pods.values().any(|wanted| stray.is_at(wanted))
                || (programs::detach(stray, None).map_err(|error| outcome = Err(error))).is_err()
        });
        outcome
    }
}

fn has_any(sandbox: &Sandbox, connections: &[Connection]) -> Result<bool, Error> {
    if connections.is_empty() {
        return Ok(false);
    }
    let open = sockets::connected(sandbox, Protocol::TCP)?;
    Ok(connections.iter().any(|ends| open.contains(ends)))
}
