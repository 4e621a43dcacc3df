//! Turns entries into a table in which the longest match gives the entry of the highest rank.
//!
//! A trie knows only prefix lengths, but a wide entry may outrank a narrow one, and `except` cuts
//! holes. So each network that an entry mentions is given the decision that holds within it.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use proxy_common::{
    address,
    capture::{Decision, GatewayId},
    tunnel::{Header, Rule},
};

use super::gateways::GatewayIds;
use crate::model::{
    Port, Protocol,
    capture::{Action, Entry, Plan, Scope, To},
};

/// Link-local, multicast and broadcast addresses.
const NEVER_ROUTED: [&str; 5] = [
    "169.254.0.0/16",
    "224.0.0.0/4",
    "255.255.255.255/32",
    "fe80::/10",
    "ff00::/8",
];

/// One owner's entries of `DESTINATIONS`.
pub type Table = BTreeMap<Prefix, Decision>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Prefix {
    pub network: IpNet,
    pub plane: Plane,
}

/// The flows that are looked up together: those to one port, or by default all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Plane {
    pub protocol: u8,
    pub port: u16,
}

/// A decision for a network, wherever no higher claim holds.
#[derive(Clone, Copy)]
pub struct Claim<'a> {
    network: IpNet,
    except: &'a [IpNet],
    ports: &'a [(Protocol, Port)],
    decision: Decision,
}

impl Plane {
    pub const LAST: Self = Self {
        protocol: u8::MAX,
        port: u16::MAX,
    };

    pub fn of(&(protocol, port): &(Protocol, Port)) -> Self {
        let address::Protocol(protocol) = match protocol {
            Protocol::Tcp => address::Protocol::TCP,
            Protocol::Udp => address::Protocol::UDP,
        };
        let port = port.get();
        Self { protocol, port }
    }
}

impl<'a> Claim<'a> {
    /// Of an entry for a name, which has led to this address.
    pub fn of_host(address: IpAddr, entry: &'a Entry, gateways: &GatewayIds) -> Self {
        Self {
            ports: &entry.ports,
            ..Self::plain(address.into(), decision(entry, gateways))
        }
    }

    fn of_network(entry: &'a Entry, gateways: &GatewayIds) -> Option<Self> {
        let To::Network { cidr, except } = &entry.to else {
            return None;
        };
        Some(Self {
            network: cidr.trunc(),
            except,
            ports: &entry.ports,
            decision: decision(entry, gateways),
        })
    }

    fn plain(network: IpNet, decision: Decision) -> Self {
        Self {
            network: network.trunc(),
            except: &[],
            ports: &[],
            decision,
        }
    }

    fn spares(&self, network: &IpNet) -> bool {
        self.except.iter().any(|hole| hole.contains(network))
    }
}

/// The table of the Pods that have these entries. Names have no part in it.
pub fn selection(entries: &[Entry], gateways: &GatewayIds) -> Table {
    table((entries.iter()).filter_map(|entry| Claim::of_network(entry, gateways)))
}

/// The table that holds for all Pods.
pub fn node(plan: &Plan, gateways: &GatewayIds) -> Table {
    let direct = Decision {
        rank: Scope::EXEMPT_RANK,
        action: Decision::DIRECT,
        ..Decision::default()
    };
    let hosts = plan.gateways.values().flat_map(|group| &group.addresses);
    let exempt = (hosts.chain(&plan.dns_servers))
        .map(|address| IpNet::from(*address))
        .chain(plan.exempt.iter().copied())
        .chain(NEVER_ROUTED.iter().flat_map(|text| text.parse()));
    let shared = (plan.shared.iter())
        .filter_map(|entry| Claim::of_network(entry, gateways))
        .map(|mut claim| {
            // A Pod's own entry wins a tie.
            claim.decision.rank -= 1;
            claim
        });
    table((exempt.map(|network| Claim::plain(network, direct))).chain(shared))
}

/// Refuses all that the node's table does not decide.
pub fn refusal() -> Table {
    let refuse = Decision {
        rank: Scope::EXEMPT_RANK - 1,
        action: Decision::REFUSE,
        ..Decision::default()
    };
    let everywhere = ["0.0.0.0/0", "::/0"].into_iter().flat_map(str::parse);
    table(everywhere.map(|network| Claim::plain(network, refuse)))
}

/// Where an action's flows are wrapped to, and under what. `None` if they are not.
pub fn route(action: &Action, gateways: &GatewayIds) -> Option<(GatewayId, Rule)> {
    let (gateway, number, flags) = match action {
        Action::Policy { gateway, number } => (gateway, *number, 0),
        Action::Service {
            gateway,
            listen_port,
            is_admitted,
        } => {
            let admitted = if *is_admitted { Header::ADMITTED } else { 0 };
            (gateway, listen_port.get(), Header::SERVICE | admitted)
        }
        Action::Refuse | Action::Wait => return None,
    };
    let rule = Rule {
        number,
        flags,
        zero: 0,
    };
    Some((gateways.get(gateway)?, rule))
}

fn decision(entry: &Entry, gateways: &GatewayIds) -> Decision {
    let (action, (gateway, rule)) = match route(&entry.action, gateways) {
        Some(route) => (Decision::WRAP, route),
        None if entry.action == Action::Wait => (Decision::WAIT, Default::default()),
        None => (Decision::REFUSE, Default::default()),
    };
    Decision {
        rank: entry.rank(),
        action,
        gateway,
        rule,
    }
}

/// Of two claims with the same rank, the earlier wins.
pub fn table<'a>(claims: impl Iterator<Item = Claim<'a>>) -> Table {
    let claims: Vec<Claim> = claims.collect();
    // For each network that is mentioned, the claims that are for just that network.
    let mut mentions: BTreeMap<(Plane, IpNet), Vec<usize>> = BTreeMap::new();
    for (index, claim) in claims.iter().enumerate() {
        let any = claim.ports.is_empty().then(Plane::default);
        for plane in claim.ports.iter().map(Plane::of).chain(any) {
            let same = mentions.entry((plane, claim.network)).or_default();
            same.push(index);
            for hole in claim.except {
                mentions.entry((plane, hole.trunc())).or_default();
            }
        }
    }

    // In this order each network comes after those that contain it, which are then on the stack.
    let mut enclosing: Vec<(Prefix, Vec<usize>, Decision)> = Vec::new();
    let mut table = Table::new();
    for ((plane, network), own) in mentions {
        enclosing.retain(|(outer, ..)| outer.plane == plane && outer.network.contains(&network));
        let inherited = enclosing.last().map(|(.., decision)| *decision);
        let covering = (enclosing.iter().flat_map(|(_, claims, _)| claims)).chain(&own);
        let decision = covering
            .filter(|index| !claims[**index].spares(&network))
            .max_by_key(|index| (claims[**index].decision.rank, !**index))
            .map_or_else(Decision::default, |index| claims[*index].decision);
        let prefix = Prefix { network, plane };
        if decision != inherited.unwrap_or_default() {
            table.insert(prefix, decision);
        }
        enclosing.push((prefix, own, decision));
    }
    table
}

#[cfg(test)]
mod tests;
