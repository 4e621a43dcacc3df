//! A namespace with one `eth0`, wired to the node.

use std::{
    net::{IpAddr, SocketAddr},
    ops::Deref,
    sync::Arc,
};

use super::{Link, Netns, Node, Role};

/// A client, a proxy's Pod or a target. All of [`Netns`] works on it.
pub struct Host {
    netns: Netns,
    node: Arc<Node>,
    role: Role,
    link: Link,
}

impl Host {
    /// Wires a new host that has `count` addresses of each family.
    pub(crate) fn new(node: &Arc<Node>, role: Role, count: u8) -> Self {
        let host = Self::behind(&node.netns, node, role, count);
        let link = host.name();
        node.netns.nft(&format!(
            r#"add element inet node hairpins {{ "{link}" . "{link}" }}"#
        ));
        host
    }

    fn behind(router: &Netns, node: &Arc<Node>, role: Role, count: u8) -> Self {
        let netns = Netns::create();
        let link = Link::new(node, role, count, router, &netns, "eth0");
        link.route_by_default();
        Self {
            netns,
            node: node.clone(),
            role,
            link,
        }
    }

    /// Makes it a router, and wires a new host to it. Its own link is then in the middle of that
    /// host's paths.
    pub fn add_host_behind(&self) -> Self {
        self.set_sysctl("ipv4/ip_forward", "1");
        self.set_sysctl("ipv6/conf/all/forwarding", "1");
        let host = Self::behind(self, &self.node, self.role, 1);
        let routes = host.addresses().iter().zip(self.addresses());
        let routes = routes.map(|(far, own)| format!("route add {far} via {own}\n"));
        self.node.netns.ip(&routes.collect::<String>());
        host
    }

    /// A further link to the node, with a network of its own and no route yet.
    pub fn add_link(&self, interface: &str) -> Link {
        Link::new(&self.node, self.role, 1, &self.node.netns, self, interface)
    }

    /// The link of its `eth0`.
    pub fn link(&self) -> &Link {
        &self.link
    }

    /// Its name, which is also that of its link's end in the node.
    pub fn name(&self) -> &str {
        self.link.name()
    }

    /// Its first IPv4 address.
    pub fn address(&self) -> IpAddr {
        self.addresses()[0]
    }

    /// Its first IPv6 address.
    pub fn address6(&self) -> IpAddr {
        let found = self.addresses().iter().find(|address| address.is_ipv6());
        *found.expect("IPv6 needs `Wiring::dual_stack`")
    }

    pub fn addresses(&self) -> &[IpAddr] {
        self.link.addresses()
    }

    /// A port at its first IPv4 address.
    pub fn at(&self, port: u16) -> SocketAddr {
        (self.address(), port).into()
    }

    /// Switches the offloads at both ends of its link.
    pub fn set_offloads(&self, on: bool) {
        self.link.set_offloads(on);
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
