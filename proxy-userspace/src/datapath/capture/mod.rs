//! The programs inside Pods and their maps, seen from the agent.
//!
//! [`Capture`] is the whole interface. It makes the maps and the Pods' filters match a [`Plan`].
//! All of that outlives the process, and the next one adopts it.
//!
//! - `pods`, `departures`, `upkeep`: a Pod comes or changes; a Pod or a rule goes; periodic work
//! - `compile`, `routes`: from entries to tables for the longest match, and to the rules of flows
//! - `forecast`: what those tables decide for one flow, for `outfall explain`
//! - `names`: DNS answers, and the addresses that they add
//! - `node`, `gateways`, `endpoints`, `selections`, `destinations`, `flows`: the maps
//! - `programs`, `sandbox`, `sockets`, `loopback`: a Pod's filters, namespace, sockets and way in
//! - `downloads`: GRO on the node, for the replies
//! - `close`: tells the proxy and the Pod that a flow is over

mod close;
mod compile;
mod departures;
mod destinations;
mod downloads;
mod endpoints;
mod flows;
pub mod forecast;
mod gateways;
mod loopback;
mod names;
mod node;
mod pods;
mod programs;
mod routes;
mod sandbox;
mod selections;
mod sockets;
mod upkeep;

use std::{
    collections::BTreeMap,
    mem,
    path::{Path, PathBuf},
    time::Instant,
};

use departures::Departure;
use destinations::Destinations;
use downloads::Downloads;
use endpoints::Endpoints;
use flows::Flows;
use names::Names;
use node::Node;
use pods::{Memo, Pod};
use programs::{Inheritance, Programs};
use proxy_common::capture::Owner;
use sandbox::{Sandbox, Site};
use selections::Selections;
use upkeep::Schedule;

use super::{Error, kernel::Object, privileges};
use crate::model::capture::{Action, Entry, Plan};

/// The capture of one node's Pods. Calls block. Dropping it leaves the programs in force.
pub struct Capture {
    programs: Programs,
    node: Node,
    endpoints: Endpoints,
    selections: Selections,
    /// The selection of a Pod whose own could not be written.
    refusal: Owner,
    flows: Flows,
    downloads: Downloads,
    names: Names,
    /// By UID.
    pods: BTreeMap<String, Pod>,
    /// By index.
    departures: BTreeMap<u16, Departure>,
    /// Pods that still run on maps which this process has not adopted.
    strays: Vec<Sandbox>,
    /// Whether a wrapped flow may have been outdated since the flows were last read.
    must_review: bool,
    schedule: Schedule,
}

impl Capture {
    /// `state_dir` keeps learnt names. `known` are the namespaces and interfaces of the node's Pods,
    /// in which it looks for a predecessor's programs and maps to adopt. Until the first plan, the
    /// Pods that it finds keep their entries, and get their DNS answers.
    pub fn open(state_dir: &Path, known: &[(PathBuf, String)]) -> Result<Self, Error> {
        privileges::require()?;
        let inheritance = Inheritance::find(known);
        let mut object = Object::for_pods(inheritance.maps.as_ref())?;
        let endpoints = Endpoints::open(&object)?;
        let (destinations, mut tables) = Destinations::open(&object)?;
        let exempt = tables.remove(&Owner::NODE).unwrap_or_default();
        let node = Node::open(&object, destinations.clone(), exempt)?;
        let mut shared = tables.split_off(&Owner(Owner::FIRST_SELECTION));
        for owner in endpoints.selections() {
            shared.entry(owner).or_default();
        }
        let mut selections = Selections::new(destinations.clone(), shared);
        let journals = state_dir.join("names");
        let mut capture = Self {
            programs: Programs::load(&mut object)?,
            refusal: selections.select(&compile::refusal())?,
            flows: Flows::open(&object)?,
            downloads: Downloads::open(&mut object)?,
            names: Names::open(&journals, destinations, tables, &node.dns_servers())?,
            node,
            endpoints,
            selections,
            pods: BTreeMap::new(),
            departures: BTreeMap::new(),
            strays: inheritance.strays,
            must_review: true,
            schedule: Schedule::new(Instant::now()),
        };
        capture.inherit(inheritance.pods);
        Ok(capture)
    }

    fn inherit(&mut self, mut found: BTreeMap<u16, Sandbox>) {
        for index in self.endpoints.indexes() {
            let (endpoint, sandbox) = (self.endpoints.get(index), found.remove(&index));
            if let Some(sandbox) = sandbox.as_ref().filter(|_| endpoint.holds_answers != 0) {
                let resumed = sandbox.interface().and_then(|interface| {
                    let site = Site::new(sandbox.clone(), &interface);
                    (self.names).attend((index, endpoint.id), &site, None, &self.node.ids)
                });
                if let Err(error) = resumed {
                    tracing::warn!("a Pod's lookups wait until its policies are known: {error}");
                }
            }
            self.departures.insert(index, Departure::new(sandbox));
        }
        self.strays.extend(found.into_values());
    }

    /// In force when it returns. A Pod that has left the plan loses its programs, and its flows are
    /// closed at the proxy. One Pod's failure does not stop the others: failures come back by UID,
    /// and the next call tries those Pods again.
    pub fn apply(&mut self, plan: &Plan) -> Result<BTreeMap<String, Error>, Error> {
        self.prepare(plan)?;
        // A full trie must not keep a smaller plan from making room.
        let mut outcome = self.collect_selections(Instant::now());
        outcome = outcome.and(self.node.write_exemptions());

        let (mut failures, mut memo) = (BTreeMap::new(), Memo::new());
        for (uid, mut pod) in mem::take(&mut self.pods) {
            let sandbox = &pod.site.sandbox;
            match (plan.pods.get(&uid)).filter(|wanted| sandbox.is_at(wanted) && sandbox.exists()) {
                Some(wanted) => {
                    let failure = self.update(&mut pod, wanted, &mut memo).err();
                    failures.extend(failure.map(|error| (uid.clone(), error)));
                    self.pods.insert(uid, pod);
                }
                None => {
                    (self.departures).insert(pod.index, Departure::new(Some(pod.site.sandbox)));
                }
            }
        }
        outcome = outcome.and(self.node.write_table());
        for (uid, wanted) in &plan.pods {
            if !self.pods.contains_key(uid) {
                let failure = self.add(uid, wanted, &mut memo).err();
                failures.extend(failure.map(|error| (uid.clone(), error)));
            }
        }
        failures.extend(self.without_gateway(plan));

        // Flows are closed under their gateway's key, so that goes last.
        self.settle(plan)?;
        self.node.gateways.retain(&self.node.ids)?;
        outcome.and(self.detach_strays(plan)).map(|()| failures)
    }

    /// Closes all flows, and takes the programs from every Pod at once.
    pub fn remove(mut self) -> Result<(), Error> {
        let applied = self.apply(&Plan::default());
        applied.and(self.release_all())
    }

    fn prepare(&mut self, plan: &Plan) -> Result<(), Error> {
        self.node.set_dns_servers(&plan.dns_servers)?;
        self.names.set_servers(&plan.dns_servers)?;
        let (ids, routes) = (self.node.ids.clone(), self.node.routes.clone());
        self.node.prepare(plan)?;
        self.must_review |= self.node.routes.outdates(&routes);
        if self.node.ids != ids {
            self.pods.values_mut().for_each(|pod| pod.entries = None);
        }
        Ok(())
    }

    /// The Pods whose flows are refused since their gateway has found no room.
    fn without_gateway(&self, plan: &Plan) -> Vec<(String, Error)> {
        let is_left_out = |name: &&String| self.node.ids.get(name).is_none();
        let left_out: Vec<&String> = plan.gateways.keys().filter(is_left_out).collect();
        let needs_one = |entry: &Entry| match &entry.action {
            Action::Policy { gateway, .. } | Action::Service { gateway, .. } => {
                left_out.contains(&gateway)
            }
            Action::Refuse | Action::Wait => false,
        };
        let limit = || Error::Limit("this node is to use more than 256 ProxyGroups");
        (plan.pods.iter())
            .filter(|(_, pod)| !left_out.is_empty() && pod.entries.iter().any(needs_one))
            .map(|(uid, _)| (uid.clone(), limit()))
            .collect()
    }
}
