//! A proxy with three links to a plain router, and either Outfall or nftables as its NAT.
//!
//! ```text
//! client ──┐        ┌─ eth0, the route to the client ──┐
//! target ──┼─ node ─┼─ eth1, the route to the targets ─┼─ proxy
//! second ──┘        └─ eth2, spare ────────────────────┘
//! ```

use std::net::{IpAddr, SocketAddr};

use outfall_tests::{
    net::{Link, PacketCounter},
    raw::{Frame, Mac, Tap},
    *,
};
use serde_json::Value;

/// Where the Service `second` listens. The Service `first` has [`LISTEN_PORT`].
pub const SECOND_PORT: u16 = LISTEN_PORT + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nat {
    Outfall,
    Nftables,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn choose<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }

    /// Of addresses that are IPv4 and IPv6 in turn, the first of this family.
    pub fn pick(self, addresses: &[IpAddr]) -> IpAddr {
        addresses[self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    Client,
    Target,
}

pub const SIDES: [Side; 2] = [Side::Client, Side::Target];

impl Side {
    pub fn other(self) -> Self {
        SIDES[1 - self as usize]
    }

    /// The proxy's interface towards this side.
    pub fn device(self) -> &'static str {
        ["eth0", "eth1"][self as usize]
    }
}

/// A router as the proxy sees it.
#[derive(Clone, Debug)]
pub struct Hop {
    pub gateway: IpAddr,
    /// The proxy's interface.
    pub device: &'static str,
    /// The router's interface, in the node.
    pub port: String,
}

impl Hop {
    /// As `ip route` takes it.
    pub fn via(&self) -> String {
        format!("via {} dev {}", self.gateway, self.device)
    }
}

pub struct Site {
    pub nat: Nat,
    pub proxy: Proxy,
    pub lab: Lab,
    /// The target of the Service `second`.
    pub second: Host,
    /// The address that nftables gives flows. Outfall finds its own in the routes.
    pub snat_address: IpAddr,
    pub config: Config,
    families: [Family; 2],
    outer: Link,
    spare: Link,
}

impl Site {
    /// `families` are the client's and the targets'. Nothing forwards until [`Site::start`].
    pub fn new(nat: Nat, families: [Family; 2]) -> Self {
        let lab = Lab::wired(Wiring {
            dual_stack: true,
            ..Wiring::default()
        });
        let (proxy, second) = (lab.add_proxy(), lab.add_target());
        let (outer, spare) = (proxy.add_link("eth1"), proxy.add_link("eth2"));
        // Connection tracking would reassemble fragments on their way.
        lab.node().nft("flush ruleset");
        // The client has two addresses in each family, and sends from the first.
        let client = &lab.client;
        client.link().route(proxy.addresses(), client.addresses());
        let mut config = Config::default();
        for (name, port, host) in [
            ("first", LISTEN_PORT, &lab.target),
            ("second", SECOND_PORT, &second),
        ] {
            outer.route(host.addresses(), outer.addresses());
            let service = Service::new(name, families[1].pick(host.addresses()));
            config = config.service(service.tcp(port, TARGET_PORT).udp(port, TARGET_PORT));
        }
        Self {
            snat_address: families[1].pick(outer.addresses()),
            nat,
            proxy,
            lab,
            second,
            config,
            families,
            outer,
            spare,
        }
    }

    pub fn start(&mut self) {
        match self.nat {
            Nat::Outfall => self.proxy.start(&self.config),
            Nat::Nftables => self.start_nftables(),
        }
    }

    fn start_nftables(&self) {
        let family = self.family(Side::Target);
        let table = family.choose("ip", "ip6");
        let dnat = |port: u16, host: &Host| {
            let target = SocketAddr::new(family.pick(host.addresses()), TARGET_PORT);
            format!(
                "fib daddr type local meta l4proto {{ tcp, udp }} th dport {port} dnat to {target}"
            )
        };
        let first = dnat(LISTEN_PORT, &self.lab.target);
        let second = dnat(SECOND_PORT, &self.second);
        let source = self.snat_address;
        self.proxy.set_sysctl("ipv4/ip_forward", "1");
        self.proxy.set_sysctl("ipv6/conf/all/forwarding", "1");
        self.proxy.nft(&format!(
            "table {table} nat {{
                chain prerouting {{
                    type nat hook prerouting priority dstnat
                    {first}
                    {second}
                }}
                chain postrouting {{
                    type nat hook postrouting priority srcnat
                    ct status dnat snat to {source}
                }}
            }}"
        ));
    }

    pub fn family(&self, side: Side) -> Family {
        self.families[side as usize]
    }

    pub fn host(&self, side: Side) -> &Host {
        [&self.lab.client, &self.lab.target][side as usize]
    }

    pub fn address(&self, side: Side) -> IpAddr {
        self.family(side).pick(self.host(side).addresses())
    }

    pub fn second_address(&self) -> IpAddr {
        self.family(Side::Target).pick(self.second.addresses())
    }

    /// The proxy's link towards a side.
    pub fn link(&self, side: Side) -> &Link {
        [self.proxy.link(), &self.outer][side as usize]
    }

    pub fn spare_link(&self) -> &Link {
        &self.spare
    }

    /// The proxy's address towards a side.
    pub fn own_address(&self, side: Side) -> IpAddr {
        self.family(side).pick(self.link(side).addresses())
    }

    /// Where the client reaches a listen port.
    pub fn frontend(&self, port: u16) -> SocketAddr {
        (self.own_address(Side::Client), port).into()
    }

    /// The router that leads to a side at first.
    pub fn hop(&self, side: Side) -> Hop {
        self.hop_on(self.link(side), side.device(), side)
    }

    /// The router on the spare link, in a side's family.
    pub fn spare_hop(&self, side: Side) -> Hop {
        self.hop_on(&self.spare, "eth2", side)
    }

    fn hop_on(&self, link: &Link, device: &'static str, side: Side) -> Hop {
        Hop {
            gateway: self.family(side).pick(link.gateways()),
            device,
            port: link.name().to_owned(),
        }
    }

    /// Puts a second router, with a MAC of its own, on the link towards a side.
    pub fn add_hop(&self, side: Side) -> Hop {
        let Hop {
            gateway,
            device,
            port: parent,
        } = self.hop(side);
        let gateway: IpAddr = format!("{gateway}00").parse().unwrap();
        let port = format!("{parent}b");
        let prefix = self.family(side).choose(24, 64);
        // Each of the node's interfaces answers ARP only for its own address.
        self.lab.node().set_sysctl("ipv4/conf/all/arp_ignore", "1");
        self.lab
            .node()
            .set_sysctl("ipv4/conf/all/arp_announce", "2");
        self.lab.node().ip(&format!(
            "link add {port} link {parent} up type macvlan
             address add {gateway}/{prefix} dev {port} metric 2000"
        ));
        Hop {
            gateway,
            device,
            port,
        }
    }

    /// Replaces the proxy's route to a side's host.
    pub fn route(&self, side: Side, attributes: &str) {
        let to = self.address(side);
        self.proxy.ip(&format!("route replace {to} {attributes}"));
    }

    /// Counts what a router gets for a side's host, of the packets that fit an nftables match.
    pub fn count(&self, hop: &Hop, side: Side, condition: &str) -> PacketCounter {
        let (port, to) = (&hop.port, self.address(side));
        let ip = self.family(side).choose("ip", "ip6");
        let rule = format!("iifname {port} {ip} daddr {to} {condition}");
        self.lab.node().count_packets(&[rule])
    }

    /// A way to hand packets to the proxy as the router on one side does.
    pub fn injector(&self, side: Side) -> Injector {
        let (node, port) = (self.lab.node(), self.link(side).name());
        Injector {
            tap: node.tap(port),
            from: node.mac(port),
            to: self.proxy.mac(side.device()),
        }
    }

    /// How many packets Outfall has dropped for a reason.
    pub fn drops(&self, reason: &str) -> u64 {
        let labels = [("reason", reason)];
        let total = self.proxy.metric("outfall_drops_total", &labels);
        total.unwrap_or_default() as u64
    }

    /// What Outfall's status says of the Service `first`.
    pub fn status(&self) -> Value {
        self.proxy.status()["services"][0].clone()
    }
}

pub struct Injector {
    pub tap: Tap,
    from: Mac,
    to: Mac,
}

impl Injector {
    pub fn frame(&self, packet: &[u8]) -> Frame {
        Frame {
            to: self.to,
            from: self.from,
            tag: None,
            packet: packet.to_vec(),
        }
    }

    pub fn send(&self, packet: &[u8]) {
        self.tap.send(&self.frame(packet));
    }
}
