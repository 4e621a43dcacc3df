//! Gives each port of each Service a listen port, which is unique over all groups and protocols.
//!
//! A node that lags may still send to a released port, and would reach its next holder. So a
//! released port first stays in quarantine.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt::Write,
    ops::RangeInclusive,
};

use crate::model::{Port, Protocol};

/// Below the node ports and the ephemeral ones.
const PORTS: RangeInclusive<u16> = 10_000..=29_999;
/// kubelet, kube-proxy and the control plane listen here.
const NODE_PORTS: RangeInclusive<u16> = 10_248..=10_259;
/// The room that a new run of ports looks for.
const BLOCK: u16 = 256;
/// How long a released port is kept from others, at least.
pub const QUARANTINE_SECONDS: u64 = 120;

/// One port of one Service.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Claim {
    /// The name of the ClusterIP Service, which is short enough for all allocations to fit a ConfigMap.
    pub owner: String,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Allocation {
    claim: Claim,
    /// In seconds of Unix time.
    released: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortAllocator {
    allocations: BTreeMap<u16, Allocation>,
    by_claim: HashMap<Claim, u16>,
    /// The namespace of each owner. The record has no room for it, so a new leader learns it anew.
    namespaces: HashMap<String, String>,
}

impl PortAllocator {
    pub fn port_of(&self, claim: &Claim) -> Option<Port> {
        let port = *self.by_claim.get(claim)?;
        Port::new(port).filter(|_| self.allocations[&port].released.is_none())
    }

    /// Whether the claim has a port, be it in quarantine.
    pub fn knows(&self, claim: &Claim) -> bool {
        self.by_claim.contains_key(claim)
    }

    /// How many ports are neither held nor in quarantine.
    pub fn free(&self) -> usize {
        PORTS.len() - NODE_PORTS.len() - self.allocations.len()
    }

    /// How many ports each namespace holds or has left in quarantine. `known` has the namespaces
    /// of some owners, which are remembered for as long as those have a port.
    pub fn usage<'a>(
        &mut self,
        known: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> HashMap<String, usize> {
        for (owner, namespace) in known {
            if !self.namespaces.contains_key(owner) {
                self.namespaces.insert(owner.into(), namespace.into());
            }
        }
        let mut by_owner: HashMap<&str, usize> = HashMap::new();
        for allocation in self.allocations.values() {
            *by_owner.entry(&allocation.claim.owner).or_default() += 1;
        }
        self.namespaces
            .retain(|owner, _| by_owner.contains_key(owner.as_str()));
        let mut usage = HashMap::new();
        for (owner, namespace) in &self.namespaces {
            *usage.entry(namespace.clone()).or_default() += by_owner[owner.as_str()];
        }
        usage
    }

    pub fn owner_of(&self, port: Port) -> Option<&str> {
        Some(&self.allocations.get(&port.get())?.claim.owner)
    }

    /// Notes a port that is already in use. The first entry for a port or a claim wins.
    pub fn restore(&mut self, port: u16, claim: Claim) {
        self.insert(port, claim, None);
    }

    /// Takes in what [`PortAllocator::text`] wrote, and passes over any other line.
    pub fn restore_text(&mut self, text: &str) {
        for (port, allocation) in text.lines().filter_map(parse_line) {
            self.insert(port, allocation.claim, allocation.released);
        }
    }

    /// Quarantines a port whose holder is not known.
    pub fn quarantine(&mut self, port: u16, now: u64) {
        let claim = Claim {
            owner: "unknown".into(),
            protocol: Protocol::Tcp,
            port,
        };
        self.insert(port, claim, Some(now));
    }

    /// After the record was lost, any gap between the ports in use may have been in quarantine.
    pub fn quarantine_gaps(&mut self, now: u64) {
        let last = self.allocations.keys().next_back().copied().unwrap_or(0);
        (*PORTS.start()..last).for_each(|port| self.quarantine(port, now));
    }

    fn insert(&mut self, port: u16, claim: Claim, released: Option<u64>) {
        if self.is_free(port) && !self.by_claim.contains_key(&claim) {
            self.by_claim.insert(claim.clone(), port);
            self.allocations
                .insert(port, Allocation { claim, released });
        }
    }

    fn is_free(&self, port: u16) -> bool {
        PORTS.contains(&port)
            && !NODE_PORTS.contains(&port)
            && !self.allocations.contains_key(&port)
    }

    /// Gives a claim a port, unless none is left, and adds it to `neighbours`. A claim gets its own
    /// port back from quarantine. A new one adjoins `neighbours` where it can, since on the host's
    /// network each run of ports costs a routing rule.
    pub fn assign(&mut self, claim: &Claim, neighbours: &mut BTreeSet<u16>) {
        if let Some(port) = self.by_claim.get(claim) {
            self.allocations
                .entry(*port)
                .and_modify(|allocation| allocation.released = None);
            neighbours.insert(*port);
            return;
        }
        let is_free = |port: &u16| self.is_free(*port);
        let is_empty_block = |first: &u16| {
            self.allocations
                .range(*first..first + BLOCK)
                .next()
                .is_none()
        };
        let port = (neighbours.iter().rev().map(|port| port + 1).find(is_free))
            .or_else(|| {
                PORTS
                    .step_by(BLOCK.into())
                    .filter(is_free)
                    .find(is_empty_block)
            })
            .or_else(|| PORTS.into_iter().find(is_free));
        if let Some(port) = port {
            self.insert(port, claim.clone(), None);
            neighbours.insert(port);
        }
    }

    /// Releases the ports that are not `needed`, and frees those whose quarantine is over, unless
    /// a proxy is still `busy` with them.
    pub fn release(
        &mut self,
        now: u64,
        needed: impl Fn(u16, &Claim) -> bool,
        busy: impl Fn(u16, &Claim) -> bool,
    ) {
        self.allocations.retain(|&port, allocation| {
            if needed(port, &allocation.claim) {
                allocation.released = None;
                return true;
            }
            let released = *allocation.released.get_or_insert(now);
            let stays =
                now.saturating_sub(released) < QUARANTINE_SECONDS || busy(port, &allocation.claim);
            if !stays {
                self.by_claim.remove(&allocation.claim);
            }
            stays
        });
    }

    /// A line for each port: `LISTEN_PORT OWNER PROTOCOL PORT [RELEASED]`.
    pub fn text(&self) -> String {
        let mut text = String::new();
        for (listen, Allocation { claim, released }) in &self.allocations {
            let _ = write!(
                text,
                "{listen} {} {} {}",
                claim.owner, claim.protocol, claim.port
            );
            if let Some(released) = released {
                let _ = write!(text, " {released}");
            }
            text.push('\n');
        }
        text
    }
}

fn parse_line(line: &str) -> Option<(u16, Allocation)> {
    let mut words = line.split(' ');
    let listen = words.next()?.parse().ok()?;
    let claim = Claim {
        owner: words.next()?.into(),
        protocol: Protocol::parse(words.next()?)?,
        port: words.next()?.parse().ok()?,
    };
    let released = words.next().map(str::parse).transpose().ok()?;
    Some((listen, Allocation { claim, released }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(number: usize) -> Claim {
        Claim {
            owner: format!("egress-{:016x}", number / 2),
            protocol: [Protocol::Tcp, Protocol::Udp][number % 2],
            port: u16::MAX,
        }
    }

    #[test]
    fn through_churn_and_restarts_a_port_is_stable_unshared_and_never_handed_on_early() {
        let mut handed_on = 0;
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut allocator, mut now) = (PortAllocator::default(), 1_000);
            let mut held: HashMap<Claim, u16> = HashMap::new();
            // For each port, its last holder and when that let go.
            let mut past: HashMap<u16, (Claim, u64)> = HashMap::new();
            let mut flows: BTreeSet<u16> = BTreeSet::new();
            for _ in 0..300 {
                now += random.u64(..30);
                let picked = claim(random.usize(..24));
                match (random.u8(..8), held.get(&picked).copied()) {
                    (0, _) => {
                        let text = std::mem::take(&mut allocator).text();
                        allocator.restore_text(&text);
                    }
                    (1, _) => drop(flows.pop_first()),
                    (kind, Some(port)) => {
                        held.remove(&picked);
                        past.insert(port, (picked, now));
                        flows.extend((kind == 2).then_some(port));
                    }
                    (_, None) => {
                        allocator.assign(&picked, &mut held.values().copied().collect());
                        let port = allocator.port_of(&picked).unwrap().get();
                        assert!(!held.values().any(|&other| other == port), "seed {seed}");
                        if let Some((_, released)) = past.get(&port).filter(|last| last.0 != picked)
                        {
                            assert!(now - released >= QUARANTINE_SECONDS, "seed {seed}");
                            assert!(!flows.contains(&port), "seed {seed}");
                            handed_on += 1;
                        }
                        held.insert(picked, port);
                    }
                }
                allocator.release(
                    now,
                    |_, claim| held.contains_key(claim),
                    |port, _| flows.contains(&port),
                );
                for (picked, &port) in &held {
                    assert_eq!(allocator.port_of(picked), Port::new(port), "seed {seed}");
                }
            }
            for time in [now, now + QUARANTINE_SECONDS] {
                allocator.release(time, |_, _| false, |_, _| false);
            }
            assert_eq!(allocator, PortAllocator::default());
        }
        assert!(handed_on > 100, "only {handed_on} ports changed hands");
    }

    #[test]
    fn a_full_allocator_spares_the_nodes_ports_refuses_more_and_fits_a_config_map() {
        let (mut allocator, mut neighbours) = (PortAllocator::default(), BTreeSet::new());
        (0..19_990).for_each(|n| allocator.assign(&claim(n), &mut neighbours));
        assert_eq!(neighbours.len(), 19_988);
        assert!(!neighbours.contains(&10_250) && allocator.port_of(&claim(19_989)).is_none());
        allocator.release(4_000_000_000, |_, _| false, |_, _| false);
        assert!(allocator.text().len() < 1 << 20);
    }

    #[test]
    fn groups_that_grow_in_turn_each_keep_one_run() {
        let (mut allocator, mut groups) =
            (PortAllocator::default(), [BTreeSet::new(), BTreeSet::new()]);
        (0..200).for_each(|n| allocator.assign(&claim(n), &mut groups[n % 2]));
        for ports in groups {
            assert_eq!(ports.last().unwrap() - ports.first().unwrap(), 99);
        }
    }

    #[test]
    fn a_damaged_record_gives_no_port_to_two_claims() {
        let mut allocator = PortAllocator::default();
        allocator
            .restore_text("10001 a TCP 1\n10001 b TCP 1\n10002 a TCP 1\n22 c TCP 1\nnonsense\n");
        assert_eq!(allocator.text(), "10001 a TCP 1\n");
    }
}
