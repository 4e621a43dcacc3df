//! The network between the nodes, and the hosts outside.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::Deref,
};

use super::Layout;
use crate::Netns;

/// The switch's address, at which the API server and cluster DNS listen.
pub(super) const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 88, 0, 1);
pub(super) const POD_RANGES: [&str; 2] = ["10.89.0.0/16", "fd00:89::/48"];
pub(super) const SERVICE_RANGES: [&str; 2] = ["10.90.0.0/16", "fd00:90::/112"];
/// The nodes that every cluster has. They reach the Pods of any other through the switch.
const NODE_NUMBERS: [u8; 2] = [1, 2];

/// A host of the nodes' network, in both families. Those from 50 up are free for floating addresses.
pub fn lan_addresses(host: u8) -> [IpAddr; 2] {
    [
        Ipv4Addr::new(10, 88, 0, host).into(),
        Ipv6Addr::new(0xfd00, 0x88, 0, 0, 0, 0, 0, host.into()).into(),
    ]
}

pub(super) fn node_addresses(number: u8) -> [IpAddr; 2] {
    lan_addresses(10 + number)
}

pub(super) fn pod_ranges(number: u8) -> [String; 2] {
    [
        format!("10.89.{number}.0/24"),
        format!("fd00:89:0:{number}::/64"),
    ]
}

fn overlay_addresses(number: u8) -> [IpAddr; 2] {
    [
        Ipv4Addr::new(10, 89, 0, number).into(),
        Ipv6Addr::new(0xfd00, 0x89, 0, 0, 0, 0, 0, number.into()).into(),
    ]
}

/// An outside host's address in both families. The IPv6 one ends in the IPv4 one.
pub(super) fn outside_addresses(address: Ipv4Addr) -> [IpAddr; 2] {
    let prefix = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0).to_bits();
    let twin = Ipv6Addr::from_bits(prefix | u128::from(address.to_bits()));
    [address.into(), twin.into()]
}

pub(super) struct Switch {
    pub netns: Netns,
    pub layout: Layout,
}

/// A host outside the cluster. It sees Pods by their nodes' addresses. All of [`Netns`] works on it.
pub struct Outside {
    netns: Netns,
    addresses: Vec<IpAddr>,
}

impl Switch {
    pub fn new(layout: Layout) -> Self {
        let switch = Self {
            netns: router(&layout),
            layout,
        };
        // Without an address of its own, a bridge changes it as ports come and go.
        switch.netns.ip(&format!(
            "link add name lan address 02:00:00:00:00:01 up type bridge\n{}{}",
            switch.assign(lan_addresses(1), "lan"),
            switch.routes(SERVICE_RANGES, node_addresses(NODE_NUMBERS[0]))
        ));
        switch
    }

    fn assign(&self, addresses: [IpAddr; 2], device: &str) -> String {
        let [v4, v6] = addresses;
        let lines = [
            format!("address add {v4}/24 dev {device}\n"),
            format!("address add {v6}/64 dev {device} nodad\n"),
        ];
        self.layout.in_use(lines).concat()
    }

    fn routes(&self, to: [impl AsRef<str>; 2], via: [IpAddr; 2]) -> String {
        let line = |family: usize| {
            format!(
                "route replace {} via {}\n",
                to[family].as_ref(),
                via[family]
            )
        };
        self.layout.in_use([0, 1].map(line)).concat()
    }

    /// Wires a node, with routes to the other nodes' Pods and NAT for what leaves the cluster.
    pub fn plug_in(&self, number: u8) -> Netns {
        let route = |to: u8| self.routes(pod_ranges(to), node_addresses(to));
        let node = router(&self.layout);
        self.netns.veth(&format!("node{number}"), &node, "eth0");
        self.netns.ip(&format!(
            "link set node{number} master lan\n{}",
            route(number)
        ));
        let others = NODE_NUMBERS.into_iter().filter(|&other| other != number);
        node.ip(&format!(
            "{}{}{}",
            self.assign(node_addresses(number), "eth0"),
            self.routes(["0.0.0.0/0", "::/0"], lan_addresses(1)),
            others.map(route).collect::<String>()
        ));
        if self.layout.overlay {
            self.lay_overlay(&node, number);
        }
        if !self.layout.ip_masq {
            let tables = [("ip", POD_RANGES[0]), ("ip6", POD_RANGES[1])].map(|(ip, pods)| {
                format!(
                    "add table {ip} lab
                     add chain {ip} lab leaving {{ type nat hook postrouting priority srcnat + 10; }}
                     add rule {ip} lab leaving {ip} saddr {pods} {ip} daddr != {pods} masquerade\n"
                )
            });
            node.nft(&self.layout.in_use(tables).concat());
        }
        node
    }

    pub fn unplug(&self, number: u8) {
        self.netns.ip(&format!("link delete node{number}"));
    }

    /// As flannel does, and on its port.
    fn lay_overlay(&self, node: &Netns, number: u8) {
        node.ip(&format!(
            "link add overlay mtu {} up type vxlan id 1 dstport 8472 local {}\n{}",
            self.layout.pod_mtu(),
            node_addresses(number)[0],
            self.assign(overlay_addresses(number), "overlay")
        ));
        for other in (1..=self.layout.nodes).filter(|&other| other != number) {
            let [peer, _] = node_addresses(other);
            node.exec(&format!(
                "bridge fdb append 00:00:00:00:00:00 dev overlay dst {peer}"
            ));
            node.ip(&self.routes(pod_ranges(other), overlay_addresses(other)));
        }
    }

    /// A host with these addresses. It sends from the first unless it is answering.
    pub fn outside(&self, addresses: &[Ipv4Addr]) -> Outside {
        let link = format!("out{:08x}", addresses[0].to_bits());
        let netns = Netns::create();
        self.netns.veth(&link, &netns, "eth0");
        let in_use = |address: &Ipv4Addr| self.layout.in_use(outside_addresses(*address));
        let own = in_use(&addresses[0]);
        let (mut here, mut there) = (String::new(), String::new());
        for address in addresses.iter().flat_map(in_use) {
            here += &format!("route add {address} dev {link}\n");
            let flag = if address.is_ipv6() { "nodad" } else { "" };
            there += &format!("address add {address} dev eth0 {flag}\n");
        }
        there += &format!("route add default via {ADDRESS} dev eth0 onlink\n");
        if let Some(source) = own.get(1) {
            here += &format!("address add fe80::1/64 dev {link} nodad\n");
            there += &format!("route add default via fe80::1 dev eth0 src {source}\n");
        }
        self.netns.ip(&here);
        netns.ip(&there);
        Outside {
            netns,
            addresses: own,
        }
    }
}

fn router(layout: &Layout) -> Netns {
    let netns = Netns::create();
    for key in layout.in_use(["ipv4/ip_forward", "ipv6/conf/all/forwarding"]) {
        netns.set_sysctl(key, "1");
    }
    netns
}

impl Outside {
    pub fn address(&self) -> IpAddr {
        self.addresses[0]
    }

    /// One for each of the cluster's families.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    /// A port at its address.
    pub fn at(&self, port: u16) -> SocketAddr {
        (self.address(), port).into()
    }
}

impl Deref for Outside {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.netns
    }
}
