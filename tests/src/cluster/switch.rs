//! The network between the nodes, and the hosts outside.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    ops::Deref,
};

use crate::Netns;

/// The switch's address, at which the API server and cluster DNS listen.
pub(super) const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 88, 0, 1);
pub(super) const POD_RANGE: &str = "10.89.0.0/16";
pub(super) const SERVICE_RANGE: &str = "10.90.0.0/16";
/// The nodes that every cluster has. They reach the Pods of any other through the switch.
const NODE_NUMBERS: [u8; 2] = [1, 2];

pub(super) fn node_address(number: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 88, 0, 10 + number)
}

pub(super) fn pod_range(number: u8) -> String {
    format!("10.89.{number}.0/24")
}

pub(super) struct Switch {
    pub netns: Netns,
}

/// A host outside the cluster. It sees Pods by their nodes' addresses. All of [`Netns`] works on it.
pub struct Outside {
    netns: Netns,
    address: Ipv4Addr,
}

impl Switch {
    pub fn new() -> Self {
        let netns = Netns::create();
        netns.set_sysctl("ipv4/ip_forward", "1");
        // Without an address of its own, a bridge changes it as ports come and go.
        netns.ip(&format!(
            "link add name lan address 02:00:00:00:00:01 up type bridge
             address add {ADDRESS}/24 dev lan
             route add {SERVICE_RANGE} via {}",
            node_address(NODE_NUMBERS[0])
        ));
        Self { netns }
    }

    /// Wires a node, with routes to the other nodes' Pods and NAT for what leaves the cluster.
    pub fn plug_in(&self, number: u8) -> Netns {
        let route = |to: u8| format!("route add {} via {}\n", pod_range(to), node_address(to));
        let node = Netns::create();
        node.set_sysctl("ipv4/ip_forward", "1");
        self.netns.veth(&format!("node{number}"), &node, "eth0");
        self.netns.ip(&format!(
            "link set node{number} master lan\n{}",
            route(number)
        ));
        let others = NODE_NUMBERS.into_iter().filter(|&other| other != number);
        node.ip(&format!(
            "address add {}/24 dev eth0\nroute add default via {ADDRESS}\n{}",
            node_address(number),
            others.map(route).collect::<String>()
        ));
        node.nft(&format!(
            "add table ip lab
             add chain ip lab leaving {{ type nat hook postrouting priority srcnat + 10; }}
             add rule ip lab leaving ip saddr {POD_RANGE} ip daddr != {POD_RANGE} masquerade"
        ));
        node
    }

    pub fn outside(&self, address: Ipv4Addr) -> Outside {
        let link = format!("out{:08x}", address.to_bits());
        let netns = Netns::create();
        self.netns.veth(&link, &netns, "eth0");
        self.netns.ip(&format!("route add {address} dev {link}"));
        netns.ip(&format!(
            "address add {address}/32 dev eth0
             route add default via {ADDRESS} dev eth0 onlink"
        ));
        Outside { netns, address }
    }
}

impl Outside {
    pub fn address(&self) -> IpAddr {
        self.address.into()
    }

    /// A port at its address.
    pub fn at(&self, port: u16) -> SocketAddr {
        (self.address, port).into()
    }
}

impl Deref for Outside {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.netns
    }
}
