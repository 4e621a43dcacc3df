//! The ways from a Pod to a target. Each has namespaces of its own, with the same addresses.
//!
//! ```text
//! pod ── node ── gateway ── target
//! ```

use std::{
    fs,
    net::{IpAddr, Ipv6Addr},
};

use serde::Serialize;
use serde_json::json;
use tempfile::TempDir;

use crate::{
    Config, Lab, Netns, Proxy,
    bench::lane::Family,
    eventually,
    floating::KEY,
    tunnel::{Agent, Plan, entry},
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Way {
    /// The node masquerades, and the target is its neighbour.
    Direct,
    /// Likewise, with a plain router where the others have a gateway.
    Routed,
    /// nftables marks the Pod's packets on the node, and a rule routes them into a vxlan device.
    /// The gateway masquerades them.
    Vxlan,
    Outfall,
}

impl Way {
    pub const ALL: [Self; 4] = [Self::Direct, Self::Routed, Self::Vxlan, Self::Outfall];
}

/// The networks, from the Pod's to the target's, and the one inside the vxlan tunnel.
const POD: u8 = 111;
const NODES: u8 = 112;
const OUTSIDE: u8 = 113;
const OVERLAY: u8 = 114;
/// The last byte of a floating address.
const FLOATING: u8 = 50;

pub struct Path {
    pub way: Way,
    pub pod: Netns,
    pub target: Netns,
    node: Netns,
    gateway: Proxy,
    agent: Agent,
    keys: TempDir,
}

fn address(family: Family, network: u8, host: u8) -> IpAddr {
    match family {
        Family::V4 => [10, network, 0, host].into(),
        Family::V6 => Ipv6Addr::new(0xfd00, network.into(), 0, 0, 0, 0, 0, host.into()).into(),
    }
}

fn prefix(family: Family, network: u8, host: u8) -> String {
    let bits = [24, 64][family as usize];
    format!("{}/{bits}", address(family, network, host))
}

/// Runs `ip` commands for each family.
fn in_both(netns: &Netns, commands: impl Fn(Family) -> String) {
    netns.ip(&Family::BOTH.map(commands).join("\n"));
}

/// The near end is host 2 of the network, and the far end host 1.
fn wire(network: u8, near: (&Netns, &str), far: (&Netns, &str)) {
    near.0.veth(near.1, far.0, far.1);
    for ((netns, device), host) in [(near, 2), (far, 1)] {
        in_both(netns, |family| {
            format!("address add {} dev {device}", prefix(family, network, host))
        });
    }
}

fn route(netns: &Netns, to: u8, network: u8, host: u8, rest: &str) {
    in_both(netns, |family| {
        format!(
            "route add {} via {} {rest}",
            prefix(family, to, 0),
            address(family, network, host)
        )
    });
}

fn forward(netns: &Netns) {
    netns.set_sysctl("ipv4/ip_forward", "1");
    netns.set_sysctl("ipv6/conf/all/forwarding", "1");
}

/// With random ports, as most network plugins ask for.
fn masquerade(netns: &Netns) {
    forward(netns);
    netns.nft(
        "table inet nat { chain out {
            type nat hook postrouting priority srcnat
            oif \"out\" fib saddr type != local masquerade random
        }; }",
    );
}

impl Path {
    pub fn new(lab: &Lab, way: Way) -> Self {
        let node = Netns::create();
        let mut path = Self {
            way,
            pod: Netns::create(),
            target: Netns::create(),
            gateway: lab.add_proxy(),
            agent: Agent::on(&node),
            keys: TempDir::with_prefix("outfall-keys-").expect("make a directory"),
            node,
        };
        wire(POD, (&path.pod, "eth0"), (&path.node, "pod"));
        in_both(&path.pod, |family| {
            format!("route add default via {}", address(family, POD, 1))
        });
        if way == Way::Direct {
            wire(OUTSIDE, (&path.node, "out"), (&path.target, "eth0"));
        } else {
            wire(NODES, (&path.node, "out"), (&path.gateway, "in"));
            wire(OUTSIDE, (&path.gateway, "out"), (&path.target, "eth0"));
            route(&path.node, OUTSIDE, NODES, 1, "");
            route(&path.target, NODES, OUTSIDE, 2, "");
        }
        masquerade(&path.node);
        match way {
            Way::Direct => {}
            Way::Routed => forward(&path.gateway),
            Way::Vxlan => path.mark_and_tunnel(),
            Way::Outfall => path.start_outfall(),
        }
        path
    }

    fn mark_and_tunnel(&self) {
        for (netns, own, other) in [(&self.node, 2, 1), (&**self.gateway, 1, 2)] {
            let [local, remote] = [own, other].map(|host| address(Family::V4, NODES, host));
            netns.ip(&format!(
                "link add vx up mtu 1450 type vxlan id 1 local {local} remote {remote} dstport 4789"
            ));
            in_both(netns, |family| {
                format!("address add {} dev vx", prefix(family, OVERLAY, own))
            });
        }
        let [pod4, pod6] = Family::BOTH.map(|family| address(family, POD, 2));
        let [to4, to6] = Family::BOTH.map(|family| prefix(family, OUTSIDE, 0));
        self.node.nft(&format!(
            "table inet marks {{ chain chosen {{
                type filter hook prerouting priority mangle
                ip saddr {pod4} ip daddr {to4} meta mark set 1
                ip6 saddr {pod6} ip6 daddr {to6} meta mark set 1
            }}; }}"
        ));
        self.node.exec("ip -4 rule add fwmark 1 table 100");
        self.node.exec("ip -6 rule add fwmark 1 table 100");
        route(&self.node, OUTSIDE, OVERLAY, 1, "table 100");
        route(&self.gateway, POD, OVERLAY, 2, "");
        masquerade(&self.gateway);
        self.pod.ip("link set eth0 mtu 1450");
    }

    fn start_outfall(&mut self) {
        let key_file = self.keys.path().join("key");
        fs::write(&key_file, KEY).expect("write a key file");
        let floating = |network| Family::BOTH.map(|family| address(family, network, FLOATING));
        let addresses = [floating(NODES), floating(OUTSIDE)].concat();
        let members = [self.gateway.address()];
        let policy = json!({"name": "all", "number": 1, "sourceAddress": floating(OUTSIDE)});
        let config = Config::default()
            .set(
                "floating",
                json!({"addresses": addresses, "members": members, "keyFile": key_file}),
            )
            .set("policies", json!([policy]));
        self.gateway.start(config);
        eventually("the gateway is the owner", || {
            self.gateway.status()["floating"]["announced"] == true
        });
        let entries = Family::BOTH.map(|family| entry(prefix(family, OUTSIDE, 0), 1));
        (self.agent).apply(&Plan::new(&addresses, KEY).pod("pod", &self.pod, entries));
    }

    pub fn target_address(family: Family) -> IpAddr {
        address(family, OUTSIDE, 1)
    }

    /// The source that shows the target that a packet has come this way.
    pub fn source(&self, family: Family) -> IpAddr {
        match self.way {
            Way::Direct | Way::Vxlan => address(family, OUTSIDE, 2),
            Way::Routed => address(family, NODES, 2),
            Way::Outfall => address(family, OUTSIDE, FLOATING),
        }
    }

    /// Has the node and its neighbour cut up what they send each other, and merge what they can of
    /// what they receive, as they do with real cards.
    pub fn segment_between_nodes(&self) {
        let neighbour = match self.way {
            Way::Direct => (&self.target, "eth0"),
            _ => (&**self.gateway, "in"),
        };
        for (netns, device) in [(&self.node, "out"), neighbour] {
            netns.exec(&format!(
                "ethtool -K {device} tso off tx-udp_tnl-segmentation off \
                 tx-udp_tnl-csum-segmentation off gro on"
            ));
        }
    }
}
