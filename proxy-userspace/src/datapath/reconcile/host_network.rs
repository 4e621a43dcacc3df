//! On a node's own network, the node's Pods and processes are clients too, and share our ports.

use std::collections::BTreeSet;

use super::network::Network;
use crate::{
    datapath::{
        Error, Plan,
        host_ports::HostPorts,
        kernel::{Control, Object},
        local_clients::{self, End, LocalClients},
        network::Netlink,
    },
    model::Protocol,
};

pub struct HostNetwork {
    pub clients: LocalClients,
    pub ports: HostPorts,
    /// The TCP listen ports on which a process of the node listens.
    pub occupied: BTreeSet<u16>,
}

impl HostNetwork {
    pub fn open(object: &Object, control: Control, netlink: &mut Netlink) -> Result<Self, Error> {
        Ok(Self {
            clients: LocalClients::adopt(netlink)?,
            ports: HostPorts::open(object, control)?,
            occupied: BTreeSet::new(),
        })
    }

    /// Refuses listen ports that no `ip rule` can match, and notes those that the node listens on.
    pub fn check_ports(&mut self, plan: &Plan) -> Result<(), Error> {
        local_clients::check(&local_clients::listen_ports(plan))?;
        let occupied = self.find_occupied(plan);
        for port in occupied.difference(&self.occupied) {
            tracing::warn!("leaving TCP port {port} to the node's process that listens on it");
        }
        self.occupied = occupied;
        Ok(())
    }

    pub fn find_occupied(&self, plan: &Plan) -> BTreeSet<u16> {
        let planned = local_clients::listen_ports(plan);
        // A failed read must not take a port from the process that listens on it.
        let found = local_clients::occupied_ports(self.clients.addresses());
        let mut ports = found.unwrap_or_else(|_| self.occupied.clone());
        ports.retain(|port| planned.contains(&(Protocol::Tcp, *port)));
        ports
    }

    pub fn route_clients(&mut self, network: &mut Network, plan: &Plan) {
        let mut ports = local_clients::listen_ports(plan);
        for port in &self.occupied {
            ports.remove(&(Protocol::Tcp, *port));
        }
        (self.clients).route(&mut network.netlink, &network.links, ports);
    }
}

/// For a gateway that is not on the host's network.
pub fn remove_leftovers(network: &mut Network) -> Result<(), Error> {
    if End::Far.find(&network.links).is_some() {
        tracing::info!("removing what the previous process with --host-network left");
        local_clients::remove(&mut network.netlink)?;
        network.links.retain(|link| End::of(link).is_none());
    }
    Ok(())
}
