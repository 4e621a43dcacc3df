//! The namespace's links and addresses, as last read.

use std::{collections::HashSet, net::IpAddr};

use ipnet::IpNet;

use crate::datapath::{
    Error, Options, Plan,
    local_clients::LocalClients,
    network::{Link, LinkAddress, Netlink},
};

pub struct Network {
    pub netlink: Netlink,
    pub links: Vec<Link>,
    pub addresses: Vec<LinkAddress>,
    /// Whether some `ip rule` goes by ports.
    pub has_port_rules: bool,
    /// The interfaces that have been seen running. A `via` that was is down, and no longer awaited.
    pub seen: HashSet<String>,
}

impl Network {
    pub fn new(netlink: Netlink) -> Self {
        Self {
            netlink,
            links: Vec::new(),
            addresses: Vec::new(),
            has_port_rules: false,
            seen: HashSet::new(),
        }
    }

    /// Reads it all again, and returns the addresses at which frontends are served. On a node,
    /// `clients` gets its veth pair in place first.
    pub fn read(
        &mut self,
        options: &Options,
        plan: &Plan,
        clients: Option<&mut LocalClients>,
    ) -> Result<Vec<IpAddr>, Error> {
        let mut links = self.netlink.links()?;
        self.addresses = self.netlink.addresses()?;
        let mut served = Vec::from_iter(self.addresses.iter().map(|entry| entry.address));
        if let Some(clients) = clients {
            clients.follow_network(&mut self.netlink, options, &mut links, &self.addresses)?;
            // A node has addresses that are others' to serve, such as ClusterIPs and a DNS cache's.
            served.retain(|address| address.is_loopback() || clients.addresses().contains(address));
        }
        let running = links.iter().filter(|link| link.running);
        self.seen.extend(running.map(|link| link.name.clone()));
        let vias = plan
            .services
            .iter()
            .flat_map(|planned| &planned.service.via);
        let known: HashSet<&String> = links.iter().map(|link| &link.name).chain(vias).collect();
        self.seen.retain(|name| known.contains(name));
        self.links = links;
        self.has_port_rules = self.netlink.has_port_rules()?;
        Ok(served)
    }

    /// The link that has this address.
    pub fn link_with(&self, address: IpAddr) -> Option<&Link> {
        let own = self.addresses.iter().find(|own| own.address == address)?;
        self.links.iter().find(|link| link.index == own.interface)
    }

    pub fn has_address_in(&self, networks: &[IpNet]) -> bool {
        let is_inside = |own: &LinkAddress| {
            networks
                .iter()
                .any(|network| network.contains(&own.address))
        };
        self.addresses.iter().any(is_inside)
    }
}
