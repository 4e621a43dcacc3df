//! A namespace with one `eth0`, wired to the node.

use std::{
    net::{IpAddr, SocketAddr},
    ops::Deref,
    sync::Arc,
};

use super::{Netns, Node, Role};

/// A client, a proxy's Pod or a target. All of [`Netns`] works on it.
pub struct Host {
    netns: Netns,
    node: Arc<Node>,
    link: String,
    addresses: Vec<IpAddr>,
}

impl Host {
    /// Wires a new host that has `count` addresses of each family.
    pub(crate) fn new(node: &Arc<Node>, role: Role, count: u8) -> Self {
        let number = node.next_number();
        let link = format!("{role:?}{number}").to_lowercase();
        let netns = Netns::create();
        node.netns.veth(&link, &netns, "eth0");

        let assign = |address: IpAddr, device: &str| {
            let prefix = if address.is_ipv4() { 24 } else { 64 };
            format!("address add {address}/{prefix} dev {device}\n")
        };
        let addresses: Vec<_> = (0..count)
            .flat_map(|n| node.in_use(role.addresses(number, 2 + n)))
            .collect();
        let mut inside: String = addresses.iter().map(|&own| assign(own, "eth0")).collect();
        let mut outside = String::new();
        for router in node.in_use(role.addresses(number, 1)) {
            outside += &assign(router, &link);
            inside += &format!("route add default via {router}\n");
        }
        node.netns.ip(&outside);
        netns.ip(&inside);
        node.netns.nft(&format!(
            r#"add element inet node hairpins {{ "{link}" . "{link}" }}"#
        ));

        let host = Self {
            netns,
            node: node.clone(),
            link,
            addresses,
        };
        if !node.wiring.offloads {
            host.set_offloads(false);
        }
        host
    }

    /// Its name, which is also that of its link's end in the node.
    pub fn name(&self) -> &str {
        &self.link
    }

    /// Its first IPv4 address.
    pub fn address(&self) -> IpAddr {
        self.addresses[0]
    }

    /// Its first IPv6 address.
    pub fn address6(&self) -> IpAddr {
        let found = self.addresses.iter().find(|address| address.is_ipv6());
        *found.expect("IPv6 needs `Wiring::dual_stack`")
    }

    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    /// A port at its first IPv4 address.
    pub fn at(&self, port: u16) -> SocketAddr {
        (self.address(), port).into()
    }

    /// Switches the offloads at both ends of its link.
    pub fn set_offloads(&self, on: bool) {
        self.netns.set_interface_offloads("eth0", on);
        self.node.netns.set_interface_offloads(&self.link, on);
    }

    /// Drops, without an answer, whatever comes for a port.
    pub fn silence(&self, port: u16) {
        self.nft(&format!(
            "add table inet silence
             add chain inet silence input {{ type filter hook input priority filter; }}
             add rule inet silence input meta l4proto {{ tcp, udp }} th dport {port} drop"
        ));
    }

    /// Cuts it off, as when a Pod's sandbox is torn down. The node keeps its route, so that a
    /// connection balanced to here stays bound to the dead address, as it does in a cluster.
    pub fn unplug(&self) {
        self.netns.ip("link set eth0 down");
    }
}

impl Deref for Host {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.netns
    }
}
