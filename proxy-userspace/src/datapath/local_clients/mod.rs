//! Policy routing that brings a node's own clients to the programs.
//!
//! kube-proxy translates the packets of the node's Pods and processes after every TC hook, and the
//! kernel then delivers them locally. So `rules` send the listen ports to a `table` that leads into
//! a veth `pair`, with a program at its far end. Replies come back through the pair, and thus pass
//! conntrack. All of it belongs to the namespace and outlives the process.

mod occupied;
mod pair;
mod reserved;
mod rules;
mod runs;
mod table;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Instant,
};

pub use occupied::occupied_ports;
pub use pair::End;
use reserved::Reserved;
pub use runs::{ListenPort, check, listen_ports};

use super::{
    Options,
    error::Error,
    network::{Link, LinkAddress, Netlink},
};

pub struct LocalClients {
    /// Those of the Pod's addresses that the namespace has.
    addresses: Vec<IpAddr>,
    /// The addresses that the tables were last cleared for.
    routed: Option<Vec<IpAddr>>,
    planned: BTreeSet<ListenPort>,
    /// Ports that flows may still use, and when that was last known.
    held: BTreeMap<ListenPort, Instant>,
    reserved: Reserved,
    /// Why the pair is not as it should be, and why the way into it is not.
    faults: [Option<String>; 2],
}

impl LocalClients {
    /// Keeps the previous process's ports until a scan shows that no flow needs them.
    pub fn adopt(netlink: &mut Netlink) -> Result<Self, Error> {
        let now = Instant::now();
        let present = rules::routed(netlink)?.into_iter();
        let ports = present.flat_map(runs::Run::ports);
        Ok(Self {
            addresses: Vec::new(),
            routed: None,
            planned: BTreeSet::new(),
            held: ports.map(|port| (port, now)).collect(),
            reserved: Reserved::default(),
            faults: [None, None],
        })
    }

    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    pub fn fault(&self) -> Option<String> {
        self.faults.iter().flatten().next().cloned()
    }

    /// Makes or mends the pair, and leaves in `links` what the node then has.
    pub fn follow_network(
        &mut self,
        netlink: &mut Netlink,
        options: &Options,
        links: &mut Vec<Link>,
        assigned: &[LinkAddress],
    ) -> Result<(), Error> {
        let mended = pair::ensure(netlink, links, assigned);
        if !matches!(mended, Ok(false)) {
            *links = netlink.links()?;
        }
        self.note(0, mended.map(drop));
        self.addresses = served_addresses(netlink, options, links, assigned)?;
        Ok(())
    }

    /// Makes the rules and tables lead the planned ports, and those still in use, into the pair.
    pub fn route(&mut self, netlink: &mut Netlink, links: &[Link], planned: BTreeSet<ListenPort>) {
        let now = Instant::now();
        let dropped = self.planned.difference(&planned);
        self.held.extend(dropped.map(|port| (*port, now)));
        self.planned = planned;
        if let [Some(near), Some(far)] = End::BOTH.map(|end| end.find(links)) {
            let result = self.write(netlink, near, far);
            self.note(1, result);
        }
    }

    /// Lets go of the ports that were dropped before `cutoff`, unless flows use them.
    pub fn release_unused(&mut self, used: impl Iterator<Item = ListenPort>, cutoff: Instant) {
        self.held.retain(|_, since| *since > cutoff);
        for port in used.filter(runs::can_be_routed) {
            self.held.entry(port).or_insert(cutoff);
        }
    }

    fn write(&mut self, netlink: &mut Netlink, near: &Link, far: &Link) -> Result<(), Error> {
        if self.routed.as_ref() != Some(&self.addresses) {
            table::keep_only(netlink, &self.addresses)?;
            self.routed = Some(self.addresses.clone());
        }
        table::fill(netlink, &self.addresses, near, far)?;
        let ports = self.planned.iter().chain(self.held.keys()).copied();
        let ports = ports.collect();
        self.reserved.hold(&ports);
        rules::ensure(netlink, &self.addresses, &runs::of(&ports))
    }

    fn note(&mut self, part: usize, result: Result<(), Error>) {
        let fault = result.err().map(|error| error.to_string());
        if let Some(cause) = fault.as_ref().filter(|_| fault != self.faults[part]) {
            tracing::error!("{cause}");
        }
        self.faults[part] = fault;
    }
}

/// Returns the addresses to serve at, and marks the links that lead to Pods as not ordinary.
///
/// A program there would take packets from under the network policies, and on a bridge also those
/// that kube-proxy has already translated, whose replies must pass conntrack.
pub fn served_addresses(
    netlink: &mut Netlink,
    options: &Options,
    links: &mut [Link],
    assigned: &[LinkAddress],
) -> Result<Vec<IpAddr>, Error> {
    let mut addresses = match options.pod_ips.as_slice() {
        [] => netlink.default_addresses()?,
        given => given.iter().map(IpAddr::to_canonical).collect(),
    };
    addresses.retain(|address| assigned.iter().any(|entry| entry.address == *address));
    let uplinks = assigned
        .iter()
        .filter(|entry| addresses.contains(&entry.address));
    let uplinks: Vec<u32> = uplinks.map(|entry| entry.interface).collect();
    for link in links.iter_mut().filter(|link| link.may_lead_to_pods) {
        link.ordinary &= uplinks.contains(&link.index);
    }
    Ok(addresses)
}

/// Removes the rules, and the pair with its routes. True if there were any.
pub fn remove(netlink: &mut Netlink) -> Result<bool, Error> {
    Ok(rules::remove(netlink)? | pair::remove(netlink)?)
}
