//! What the reconciler does besides on a node's own network.

use std::{collections::BTreeSet, net::IpAddr, time::Instant};

use super::Reconciler;
use crate::{
    datapath::{
        Error,
        local_clients::{self, End, Steering},
        readings::Usage,
    },
    model::Protocol,
};

impl Reconciler {
    /// Reads the links and addresses, with the pair in place if it belongs there.
    pub(super) fn read_links(&mut self) -> Result<(), Error> {
        let netlink = &mut self.netlink;
        let mut links = netlink.links()?;
        self.addresses = netlink.addresses()?;
        if self.options.host_network && self.hooks.is_some() {
            let steering = match &mut self.steering {
                Some(steering) => steering,
                empty => empty.insert(Steering::adopt(netlink)?),
            };
            steering.follow_network(netlink, &self.options, &mut links, &self.addresses)?;
        }
        self.links = links;
        Ok(())
    }

    /// A node has addresses that are others' to serve, such as ClusterIPs and a DNS cache's.
    pub(super) fn served_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let own = self.steering.as_ref().map(Steering::addresses);
        let all = self.addresses.iter().map(|entry| entry.address);
        all.filter(move |it| it.is_loopback() || own.is_none_or(|own| own.contains(it)))
    }

    /// Refuses listen ports that cannot be steered, and notes those that the node listens on.
    pub(super) fn check_ports(&mut self) -> Result<(), Error> {
        if self.steering.is_some() {
            local_clients::check(&local_clients::listen_ports(&self.plan))?;
            let occupied = self.find_occupied();
            for port in occupied.difference(&self.occupied) {
                tracing::warn!("leaving TCP port {port} to the node's process that listens on it");
            }
            self.occupied = occupied;
        }
        Ok(())
    }

    /// The kernel announces no listening socket. This also retries steering that has failed.
    pub fn follow_sockets(&mut self) -> Result<(), Error> {
        match &self.steering {
            Some(steering) if steering.trouble().is_some() => self.follow_network(),
            Some(_) if self.find_occupied() != self.occupied => self.write_services(),
            _ => Ok(()),
        }
    }

    pub(super) fn steer(&mut self) -> Result<(), Error> {
        if let Some(steering) = &mut self.steering {
            let mut ports = local_clients::listen_ports(&self.plan);
            for port in &self.occupied {
                ports.remove(&(Protocol::Tcp, *port));
            }
            steering.steer(&mut self.netlink, &self.links, ports);
        } else if self.hooks.is_some() && End::Far.find(&self.links).is_some() {
            tracing::info!("removing what a predecessor with --host-network left");
            local_clients::remove(&mut self.netlink)?;
            self.links.retain(|link| End::of(link).is_none());
        }
        Ok(())
    }

    pub(super) fn release_ports(&mut self, usage: &Usage, cutoff: Instant) -> Result<(), Error> {
        let Some(steering) = &mut self.steering else {
            return Ok(());
        };
        steering.absorb(usage.listen_ports.iter().copied(), cutoff);
        self.steer()
    }

    fn find_occupied(&self) -> BTreeSet<u16> {
        let addresses = self.steering.as_ref().map_or(&[][..], Steering::addresses);
        let planned = local_clients::listen_ports(&self.plan);
        // A failed read must not take a port from the process that listens on it.
        let mut ports =
            local_clients::occupied_ports(addresses).unwrap_or_else(|_| self.occupied.clone());
        ports.retain(|port| planned.contains(&(Protocol::Tcp, *port)));
        ports
    }
}
