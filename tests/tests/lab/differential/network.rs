//! Networks that follow from a seed.

use fastrand::Rng;

use crate::networks::site::{Family, Hop, Nat, SIDES, Side, Site};

const MTUS: [usize; 5] = [1_280, 1_400, 1_500, 1_500, 9_000];

/// What leads from the proxy to one side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextHop {
    /// The router that the side's packets come from.
    Same,
    OtherRouter,
    OtherLink,
    Multipath,
    Onlink,
    LinkLocal,
}

const NEXT_HOPS: [NextHop; 6] = [
    NextHop::Same,
    NextHop::OtherRouter,
    NextHop::OtherLink,
    NextHop::Multipath,
    NextHop::Onlink,
    NextHop::LinkLocal,
];

#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub next_hop: NextHop,
    pub mtu: Option<usize>,
    /// The route's `src` is a second address of the proxy's.
    pub src: bool,
    pub permanent_neighbour: bool,
}

#[derive(Clone, Debug)]
pub struct Network {
    pub family: Family,
    /// Of the links towards the client and the target, and of the spare one.
    pub link_mtus: [usize; 3],
    pub routes: [Route; 2],
}

impl Network {
    /// Any twelve seeds in a row give each side every kind of next hop in both families.
    pub fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let turn = (seed / 2) as usize;
        let route = |place: usize| Route {
            next_hop: NEXT_HOPS[place % NEXT_HOPS.len()],
            mtu: (rng.u8(..3) == 0).then(|| rng.usize(1_280..1_400)),
            src: rng.u8(..3) == 0,
            permanent_neighbour: rng.bool(),
        };
        let mut network = Self {
            family: [Family::V4, Family::V6][seed as usize % 2],
            routes: [turn, turn + turn / NEXT_HOPS.len()].map(route),
            link_mtus: [(); 3].map(|()| MTUS[rng.usize(..MTUS.len())]),
        };
        for side in SIDES {
            let link = network.link_mtu_to(side);
            network.routes[side as usize].mtu.take_if(|mtu| *mtu > link);
        }
        network
    }

    /// The longest packet that a side can send to the proxy.
    pub fn mtu_from(&self, side: Side) -> usize {
        self.link_mtus[side as usize]
    }

    /// The longest packet that the proxy may send to a side.
    pub fn mtu_to(&self, side: Side) -> usize {
        let route = self.routes[side as usize];
        route.mtu.unwrap_or(self.link_mtu_to(side))
    }

    fn link_mtu_to(&self, side: Side) -> usize {
        match self.routes[side as usize].next_hop {
            NextHop::OtherLink => self.link_mtus[2],
            _ => self.mtu_from(side),
        }
    }

    /// A site that is not started yet, and the routers that its route to each side names.
    pub fn build(&self, nat: Nat) -> (Site, [Vec<Hop>; 2]) {
        let mut site = Site::new(nat, [self.family; 2]);
        let [inner, outer] = SIDES.map(|side| site.link(side));
        for (link, mtu) in [inner, outer, site.spare_link()].iter().zip(self.link_mtus) {
            link.set_mtu(mtu as u32);
            // So that what the proxy's own stack sends has its checksum.
            link.set_offloads(false);
        }
        for (key, value) in [
            ("ipv4/fib_multipath_hash_policy", "1"),
            ("ipv6/fib_multipath_hash_policy", "1"),
            // No ICMP error is held back for coming soon after another.
            ("ipv4/icmp_ratemask", "0"),
            ("ipv6/icmp/ratemask", "0"),
        ] {
            site.proxy.set_sysctl(key, value);
        }
        let hops = SIDES.map(|side| self.add_route(&mut site, side));
        (site, hops)
    }

    fn add_route(&self, site: &mut Site, side: Side) -> Vec<Hop> {
        let route = self.routes[side as usize];
        let with_gateway = |gateway: &str| {
            let (mut hop, prefix) = (site.hop(side), if gateway.contains(':') { 64 } else { 32 });
            let command = format!("address add {gateway}/{prefix} dev {}", hop.port);
            site.lab.node().ip(&command);
            hop.gateway = gateway.parse().unwrap();
            hop
        };
        let hops = match route.next_hop {
            NextHop::Same => vec![site.hop(side)],
            NextHop::OtherRouter => vec![site.add_hop(side)],
            NextHop::OtherLink => vec![site.spare_hop(side)],
            NextHop::Multipath => vec![site.hop(side), site.add_hop(side)],
            NextHop::Onlink => vec![with_gateway(self.family.choose("192.0.2.1", "2001:db8::1"))],
            NextHop::LinkLocal => vec![with_gateway("fe80::1")],
        };

        let mut source = site.own_address(side);
        let mut words = Vec::new();
        if route.src {
            source = self.family.pick(&site.link(side).add_addresses(9));
            words.push(format!("src {source}"));
        } else if route.next_hop == NextHop::OtherLink {
            source = self.family.pick(site.spare_link().addresses());
        }
        words.extend(route.mtu.map(|mtu| format!("mtu {mtu}")));
        for hop in &hops {
            let Hop {
                gateway, device, ..
            } = hop;
            words.push(match route.next_hop {
                NextHop::Multipath => format!("nexthop {}", hop.via()),
                NextHop::Onlink => format!("{} onlink", hop.via()),
                NextHop::LinkLocal => format!("via inet6 {gateway} dev {device}"),
                _ => hop.via(),
            });
            if route.permanent_neighbour {
                let mac = site.lab.node().mac(&hop.port);
                let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
                site.proxy.ip(&format!(
                    "neighbour replace {gateway} dev {device} lladdr {mac} nud permanent"
                ));
            }
        }
        site.route(side, &words.join(" "));
        if side == Side::Target {
            site.snat_address = source;
        }
        hops
    }
}
