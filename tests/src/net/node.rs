//! The router in the middle of a lab, and the lab's address plan.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::atomic::{AtomicU8, Ordering},
};

use super::Netns;

/// How a lab's hosts are wired.
#[derive(Clone, Copy, Debug)]
pub struct Wiring {
    /// Checksum and segmentation offloads on every link. On by default.
    pub offloads: bool,
    /// IPv6 addresses and routes beside the IPv4 ones. Off by default.
    pub dual_stack: bool,
}

impl Default for Wiring {
    fn default() -> Self {
        Self {
            offloads: true,
            dual_stack: false,
        }
    }
}

/// Each role has the networks `10.ROLE.0.0/16` and `fd00:ROLE::/32`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    Client = 81,
    Proxy = 82,
    Target = 83,
    Tunnel = 84,
    ClusterIp = 96,
}

impl Role {
    pub fn addresses(self, link: u8, host: u8) -> [IpAddr; 2] {
        let role = self as u8;
        [
            Ipv4Addr::new(10, role, link, host).into(),
            Ipv6Addr::new(0xfd00, role.into(), link.into(), 0, 0, 0, 0, host.into()).into(),
        ]
    }

    /// nftables matches, one for each family, on `saddr` or `daddr` being of this role.
    pub fn matches(self, field: &str) -> [String; 2] {
        let [v4, v6] = self.addresses(0, 0);
        [
            format!("ip {field} {v4}/16"),
            format!("ip6 {field} {v6}/32"),
        ]
    }
}

pub(crate) struct Node {
    pub netns: Netns,
    pub wiring: Wiring,
    numbers: AtomicU8,
}

impl Node {
    pub fn new(wiring: Wiring) -> Self {
        let netns = Netns::create();
        netns.set_sysctl("ipv4/ip_forward", "1");
        netns.set_sysctl("ipv6/conf/all/forwarding", "1");
        let [from_target4, from_target6] = Role::Target.matches("saddr");
        let [to_target4, to_target6] = Role::Target.matches("daddr");
        let [unserved4, unserved6] = Role::ClusterIp.matches("daddr");
        // Targets' traffic is only routed, so a target sees just what the proxy sent. For the
        // rest the node acts as kube-proxy does: it refuses a ClusterIP with no backend, drops
        // what conntrack finds invalid, and masquerades a Pod that is balanced to itself.
        netns.nft(&format!(
            "table inet node {{
                set hairpins {{ type ifname . ifname; }}
                chain untracked {{
                    type filter hook prerouting priority raw;
                    {from_target4} notrack; {from_target6} notrack
                    {to_target4} notrack; {to_target6} notrack
                }}
                chain unserved {{
                    type filter hook prerouting priority filter;
                    {unserved4} goto refuse; {unserved6} goto refuse
                }}
                chain refuse {{
                    meta l4proto tcp reject with tcp reset
                    reject
                }}
                chain firewall {{
                    type filter hook forward priority filter;
                    ct state invalid counter drop
                }}
                chain hairpin {{
                    type nat hook postrouting priority srcnat;
                    ct status dnat iifname . oifname @hairpins masquerade
                }}
            }}"
        ));
        Self {
            netns,
            wiring,
            numbers: AtomicU8::new(1),
        }
    }

    /// A number that no other link or ClusterIP of this lab has.
    pub fn next_number(&self) -> u8 {
        self.numbers
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| n.checked_add(1))
            .expect("a lab has room for 254 hosts and ClusterIPs")
    }

    /// Those of a pair of addresses that this lab uses.
    pub fn in_use(&self, pair: [IpAddr; 2]) -> impl Iterator<Item = IpAddr> + use<> {
        pair.into_iter()
            .take(if self.wiring.dual_stack { 2 } else { 1 })
    }
}
