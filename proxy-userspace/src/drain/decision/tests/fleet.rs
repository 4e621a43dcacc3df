//! The nodes of a cluster on virtual time, with their witnesses and the API's view of them.

use std::{collections::BTreeMap, net::Ipv4Addr, ops::Range, sync::Arc};

use super::world::{NEVER, World, pick, planned};
use crate::{
    drain::decision::{
        Call, WitnessAnswer,
        cluster_view::{ClusterView, EndpointState, Marker, NodeList, Snapshot, WitnessPod},
    },
    model::{Family, witness::Token},
};

/// How long after a withdrawal its marker is published.
const PUBLISHING: f64 = 0.05;

pub type Epoch = (Option<Token>, Option<Token>, usize);

#[derive(Clone, Debug)]
pub struct Node {
    /// How far its rules are behind the API.
    pub lag: f64,
    /// When its rules stand still.
    pub stuck: Range<f64>,
    /// When calls to its witness hang, and when it has none.
    pub dead: Range<f64>,
    pub no_witness: Range<f64>,
    pub present: Range<f64>,
    pub exempt: bool,
    /// How long its first sync goes on, after the marker and before the withdrawal.
    pub sync: f64,
}

/// Node 0 is the proxy's own.
#[derive(Clone, Debug)]
pub struct Fleet {
    pub nodes: Vec<Node>,
    /// When the API shows this Pod withdrawn. Each spell has its own marker.
    pub withdrawn: Vec<Range<f64>>,
    pub outage: Range<f64>,
    pub services: usize,
    /// The last so many Services have no EndpointSlices.
    pub unmatched: usize,
    pub families: Vec<Family>,
    /// For controls: the first marker stays in force for ever.
    pub never_voids: bool,
    /// When the API shows that this Pod has stopped serving.
    pub unready_at: f64,
    /// The nodes route to a terminating Pod until then, as kube-router does.
    pub routes_to_terminating: bool,
    /// Probes that are routed to this Pod arrive.
    pub hairpin: bool,
    /// When the first marker was followed by a second.
    pub superseded_at: f64,
    /// When the watch of slices is dead, and the drain sees no change.
    pub dead_watch: Range<f64>,
    pub verified: Option<Token>,
}

impl Default for Node {
    fn default() -> Self {
        Self {
            lag: 0.0,
            stuck: 0.0..0.0,
            dead: 0.0..0.0,
            no_witness: 0.0..0.0,
            present: 0.0..NEVER,
            exempt: false,
            sync: 0.0,
        }
    }
}

impl Fleet {
    /// Healthy nodes, and one Service that withdraws this Pod at once.
    pub fn of(nodes: usize) -> Self {
        Self {
            nodes: vec![Node::default(); nodes],
            withdrawn: Vec::from_iter(Some(0.0..NEVER)),
            outage: 0.0..0.0,
            services: 1,
            unmatched: 0,
            families: vec![Family::V4],
            never_voids: false,
            unready_at: NEVER,
            routes_to_terminating: false,
            hairpin: true,
            superseded_at: NEVER,
            dead_watch: 0.0..0.0,
            verified: None,
        }
    }

    pub fn with(mut self, node: usize, change: impl FnOnce(&mut Node)) -> Self {
        change(&mut self.nodes[node]);
        self
    }

    /// A world in which probes meet the rules of node 0.
    pub fn world(&self) -> World {
        let mut world = World::new(self.services, |_, _, rng| pick(rng, 3, false));
        world.fleet = Some(self.clone());
        world.rules = Some(self.clone());
        world
    }

    /// Whether a node sends new connections here.
    pub fn routes(&self, node: usize, time: f64) -> bool {
        let applied = self.applied_until(node, time);
        let is_listed = self.spell(applied - self.nodes[node].sync).is_none()
            || (self.routes_to_terminating && applied < self.unready_at);
        self.nodes[node].present.contains(&time) && is_listed
    }

    /// The time up to which a node has applied the API's changes.
    fn applied_until(&self, node: usize, time: f64) -> f64 {
        let Node { lag, stuck, .. } = &self.nodes[node];
        (if stuck.contains(&time) {
            stuck.start
        } else {
            time
        }) - lag
    }

    fn spell(&self, time: f64) -> Option<usize> {
        self.withdrawn
            .iter()
            .position(|spell| spell.contains(&time))
    }

    fn token(&self, time: f64) -> Option<Token> {
        let spell = self
            .spell(time)
            .filter(|&at| time >= self.withdrawn[at].start + PUBLISHING)?;
        let after_outage = !self.outage.is_empty() && time >= self.outage.end;
        let changes = [
            after_outage,
            time >= self.unready_at,
            time >= self.superseded_at,
        ];
        let append = |bits, change| bits << 1 | u128::from(change);
        Some(Token(changes.into_iter().fold(spell as u128, append)))
    }

    /// The time up to which the drain's watch has shown the API's changes.
    fn watched(&self, time: f64) -> f64 {
        if self.dead_watch.contains(&time) {
            self.dead_watch.start
        } else {
            time
        }
    }

    /// Changes whenever the drain's view does.
    pub fn epoch(&self, time: f64) -> Epoch {
        let time = self.watched(time);
        let of_nodes = self
            .nodes
            .iter()
            .flat_map(|node| [&node.present, &node.no_witness]);
        let spells = of_nodes.chain(&self.withdrawn).chain([&self.outage]);
        let passed =
            |spell: &Range<f64>| usize::from(spell.start <= time) + usize::from(spell.end <= time);
        (self.token(time), self.verified, spells.map(passed).sum())
    }

    pub fn view(&self, time: f64) -> ClusterView {
        let time = self.watched(time);
        let first = self.withdrawn.first().filter(|_| self.never_voids);
        let told = first.map_or(time, |first| time.min(first.start + 2.0 * PUBLISHING));
        let in_outage = self.outage.contains(&time);
        let mut services = BTreeMap::new();
        let mut covers = BTreeMap::new();
        for (index, planned) in (0..self.services).map(planned).enumerate() {
            let endpoint_state = match self.spell(told) {
                _ if index + self.unmatched >= self.services => {
                    EndpointState::Unmatched("none".into())
                }
                None => EndpointState::Listed("this Pod is ready".into()),
                Some(_) => {
                    covers.extend(planned.check.map(|check| (planned.name.clone(), check)));
                    EndpointState::Withdrawn
                }
            };
            services.insert(planned.name, endpoint_state);
        }
        let families = self.families.clone();
        let token = self.token(told).filter(|_| !in_outage);
        let witness = |(index, node): (usize, &Node)| {
            let witness = match () {
                _ if node.exempt => WitnessPod::Exempt,
                _ if node.no_witness.contains(&time) => WitnessPod::Missing,
                _ => WitnessPod::At((Ipv4Addr::from_bits(index as u32), 9003).into()),
            };
            node.present
                .contains(&time)
                .then(|| (format!("n{index}").into(), witness))
        };
        ClusterView::Known(Snapshot {
            services: Arc::new(services),
            is_verified: token.is_some() && token == self.verified,
            marker: token.map(|token| {
                Arc::new(Marker {
                    token,
                    series: Token(token.0 & !1),
                    is_serving: told < self.unready_at,
                    families,
                    covers,
                    has_external_service: false,
                })
            }),
            node_list: Arc::new(NodeList {
                own: Some("n0".into()),
                nodes: self.nodes.iter().enumerate().filter_map(witness).collect(),
            }),
            trouble: in_outage.then(|| "the API server does not answer".into()),
        })
    }

    /// A witness's answer, and how many seconds it takes. As a real one does, it goes on dialling
    /// for a while before it says no.
    pub fn answer(&self, call: &Call, time: f64) -> (f64, WitnessAnswer) {
        let node = call.node[1..].parse::<usize>().unwrap();
        if self.nodes[node].dead.contains(&time) {
            return (
                call.time_limit.as_secs_f64(),
                WitnessAnswer::Silent("timed out".into()),
            );
        }
        // A second marker waits for the sync that brought the first.
        let sync = self.nodes[node].sync;
        let is_behind = call.query.token.0 & 1 == 1 && self.spell(time - sync).is_none();
        let sees = |after: &f64| {
            !is_behind
                && self.token(self.applied_until(node, time + after)) == Some(call.query.token)
        };
        match (0..8).map(|dial| f64::from(dial) * 0.1).find(sees) {
            Some(after) if sync > 0.0 => (after + 0.002, WitnessAnswer::SeenMidSync),
            Some(after) => (after + 0.002, WitnessAnswer::Seen),
            None => (0.8, WitnessAnswer::Unseen("kube-proxy is unhealthy".into())),
        }
    }
}
