//! One contestant's way from the client to the target: two veth pairs, and no bridge.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    sync::atomic::{AtomicU8, Ordering},
};

use nix::net::if_::if_nametoindex;

use super::Contestant;
use crate::{Lab, Netns, Process, Proxy};

pub const LISTEN_PORT: u16 = 10_000;
pub const TARGET_PORT: u16 = 7000;
/// The link addresses at the two ends of each veth pair. Across the lane they swap places, so that
/// a frame is valid on the far side even when the wire passes it on unchanged.
pub const MACS: [[u8; 6]; 2] = [[2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Family {
    #[value(name = "4")]
    V4,
    #[value(name = "6")]
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn name(self) -> &'static str {
        ["IPv4", "IPv6"][self as usize]
    }

    pub fn ethertype(self) -> u16 {
        [0x0800, 0x86dd][self as usize]
    }

    /// As nftables calls it.
    pub fn table(self) -> &'static str {
        ["ip", "ip6"][self as usize]
    }

    pub fn iptables(self) -> &'static str {
        ["iptables", "ip6tables"][self as usize]
    }

    pub fn listen_port(self) -> u16 {
        LISTEN_PORT + self as u16
    }
}

pub struct Lane {
    pub contestant: Contestant,
    /// The namespace in the middle, with the interfaces `in` and `out`.
    pub middle: Proxy,
    /// A contestant that is a process, other than Outfall.
    pub(super) daemon: Option<Process>,
    number: u8,
}

/// Sets up the two hosts that all lanes share.
pub fn prepare(lab: &Lab) {
    [&lab.client, &lab.target]
        .into_iter()
        .for_each(|host| spare_ports(host));
}

/// A race opens more connections in a minute than a host has ports.
pub(super) fn spare_ports(host: &Netns) {
    host.set_sysctl("ipv4/tcp_max_tw_buckets", "0");
}

impl Lane {
    /// The error says why this machine cannot field the contestant.
    pub fn new(lab: &Lab, contestant: Contestant) -> Result<Self, String> {
        let mut lane = Self::empty(lab, contestant);
        contestant.enter(&mut lane)?;
        Ok(lane)
    }

    /// Wired, with nothing in the middle yet.
    pub fn empty(lab: &Lab, contestant: Contestant) -> Self {
        Self::wired(lab, contestant, 1)
    }

    /// As [`Lane::empty`], but no interface has the [`Lane::proxy_addresses`], so they can float.
    pub fn floating(lab: &Lab, contestant: Contestant) -> Self {
        Self::wired(lab, contestant, 3)
    }

    /// The middle's own addresses end in `middle_host`.
    fn wired(lab: &Lab, contestant: Contestant, middle_host: u8) -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(1);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let lane = Self {
            contestant,
            middle: lab.add_proxy(),
            daemon: None,
            number,
        };
        for (side, host, name) in [(0, &lab.client, "in"), (1, &lab.target, "out")] {
            let outer = lane.outer_name();
            let [near, far] =
                [side, 1 - side].map(|end| MACS[end].map(|byte| format!("{byte:02x}")).join(":"));
            lane.middle.veth(name, host, &outer);
            let (mut inside, mut outside) = (
                format!("link set {name} address {near}"),
                format!("link set {outer} address {far}"),
            );
            for (family, bits) in [(Family::V4, 24), (Family::V6, 64)] {
                let (proxy, own) = (lane.address(family, side, 1), lane.address(family, side, 2));
                let middle = lane.address(family, side, middle_host);
                inside += &format!("\naddress add {middle}/{bits} dev {name}");
                inside += &format!("\nneighbour add {own} lladdr {far} dev {name}");
                let nodad = ["", " nodad"][family as usize];
                outside += &format!("\naddress add {own} dev {outer} noprefixroute{nodad}");
                // A host talks to the proxy on some lanes and to the far host on others. Both must
                // cost it the same, so each is a neighbour, with a route that names its source.
                for peer in [proxy, lane.address(family, 1 - side, 2)] {
                    outside += &format!(
                        "\nneighbour add {peer} lladdr {near} dev {outer}\
                         \nroute add {peer} dev {outer} src {own}"
                    );
                }
            }
            lane.middle.ip(&inside);
            host.ip(&outside);
        }
        lane
    }

    /// Its interface in the client, and that in the target.
    pub fn outer_name(&self) -> String {
        format!("lane{}", self.number)
    }

    fn address(&self, family: Family, side: usize, host: u8) -> IpAddr {
        let network = 101 + side as u8;
        match family {
            Family::V4 => [10, network, self.number, host].into(),
            Family::V6 => Ipv6Addr::new(
                0xfd00,
                network.into(),
                self.number.into(),
                0,
                0,
                0,
                0,
                host.into(),
            )
            .into(),
        }
    }

    pub fn client(&self, family: Family) -> IpAddr {
        self.address(family, 0, 2)
    }

    pub fn proxy(&self, family: Family) -> IpAddr {
        self.address(family, 0, 1)
    }

    /// What the target sees of a gateway that translates.
    pub fn source(&self, family: Family) -> IpAddr {
        self.address(family, 1, 1)
    }

    /// What the client dials and what the target sees, in both families.
    pub fn proxy_addresses(&self) -> Vec<IpAddr> {
        let of_side = |side| Family::BOTH.map(|family| self.address(family, side, 1));
        [of_side(0), of_side(1)].concat()
    }

    pub fn target(&self, family: Family) -> SocketAddr {
        (self.address(family, 1, 2), TARGET_PORT).into()
    }

    /// What the client dials.
    pub fn front(&self, family: Family) -> SocketAddr {
        if self.contestant.translates() {
            (self.proxy(family), family.listen_port()).into()
        } else {
            self.target(family)
        }
    }

    pub fn interface(&self, name: &str) -> u32 {
        self.middle
            .run(|| if_nametoindex(name))
            .expect("a lane's interface")
    }
}
