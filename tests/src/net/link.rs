//! A veth pair between a host and its router.

use std::net::IpAddr;

use super::{Netns, Node, Role};

/// Each link has a network of its own in each family that the lab uses.
pub struct Link {
    host: Netns,
    interface: String,
    addresses: Vec<IpAddr>,
    router: Netns,
    name: String,
    gateways: Vec<IpAddr>,
}

impl Link {
    pub(super) fn new(
        node: &Node,
        role: Role,
        count: u8,
        router: &Netns,
        host: &Netns,
        interface: &str,
    ) -> Self {
        let number = node.next_number();
        let link = Self {
            host: host.clone(),
            interface: interface.to_owned(),
            addresses: (0..count)
                .flat_map(|n| node.in_use(role.addresses(number, 2 + n)))
                .collect(),
            router: router.clone(),
            name: format!("{role:?}{number}").to_lowercase(),
            gateways: node.in_use(role.addresses(number, 1)).collect(),
        };
        router.veth(&link.name, host, interface);
        router.ip(&assign(&link.gateways, &link.name));
        host.ip(&assign(&link.addresses, interface));
        if !node.wiring.offloads {
            link.set_offloads(false);
        }
        link
    }

    /// The name of the router's end.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The addresses of the host's end, IPv4 and IPv6 in turn.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    /// The addresses of the router's end.
    pub fn gateways(&self) -> &[IpAddr] {
        &self.gateways
    }

    pub(crate) fn route_by_default(&self) {
        let route = |gateway| format!("route add default via {gateway}\n");
        self.host
            .ip(&self.gateways.iter().map(route).collect::<String>());
    }

    /// Has the host reach `destinations` over this link, from those `sources` of their family.
    pub fn route(&self, destinations: &[IpAddr], sources: &[IpAddr]) {
        let route = |to: &IpAddr| {
            let (gateway, source) = (like(*to, &self.gateways), like(*to, sources));
            format!("route replace {to} via {gateway} src {source}\n")
        };
        self.host
            .ip(&destinations.iter().map(route).collect::<String>());
    }

    /// Gives the host's end one more address of each family, and returns them.
    pub fn add_addresses(&self, last_byte: u8) -> Vec<IpAddr> {
        let sibling = |gateway: &IpAddr| match gateway {
            IpAddr::V4(address) => IpAddr::from(ending_in(address.octets(), last_byte)),
            IpAddr::V6(address) => IpAddr::from(ending_in(address.octets(), last_byte)),
        };
        let added: Vec<_> = self.gateways.iter().map(sibling).collect();
        self.host.ip(&assign(&added, &self.interface));
        added
    }

    /// Sets the MTU of both ends.
    pub fn set_mtu(&self, mtu: u32) {
        for (netns, device) in self.ends() {
            netns.ip(&format!("link set {device} mtu {mtu}"));
        }
    }

    /// Switches the offloads of both ends.
    pub fn set_offloads(&self, on: bool) {
        for (netns, device) in self.ends() {
            netns.set_interface_offloads(device, on);
        }
    }

    /// Has the router cut up, and finish the checksums of, all that it sends to the host. The
    /// host then verifies them, and keeps its own offloads.
    pub fn finish_packets_for_host(&self) {
        self.router.set_interface_offloads(&self.name, false);
        self.router
            .exec(&format!("ethtool -K {} tx-udp-segmentation off", self.name));
    }

    fn ends(&self) -> [(&Netns, &str); 2] {
        [(&self.host, &self.interface), (&self.router, &self.name)]
    }
}

fn ending_in<const N: usize>(mut bytes: [u8; N], last: u8) -> [u8; N] {
    bytes[N - 1] = last;
    bytes
}

/// The first of `choices` that has the family of `address`.
pub(super) fn like(address: IpAddr, choices: &[IpAddr]) -> IpAddr {
    let mut choices = choices.iter();
    *choices
        .find(|choice| choice.is_ipv4() == address.is_ipv4())
        .expect("an address of the same family")
}

/// The `ip` commands that put addresses on a device.
pub(super) fn assign(addresses: &[IpAddr], device: &str) -> String {
    let command = |address: &IpAddr| match address {
        IpAddr::V4(_) => format!("address replace {address}/24 dev {device}\n"),
        IpAddr::V6(_) => format!("address replace {address}/64 dev {device} nodad\n"),
    };
    addresses.iter().map(command).collect()
}
