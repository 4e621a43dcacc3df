//! Which ports flows may take.

use std::{fs, ops::RangeInclusive, sync::Mutex};

use proxy_common::{floating::PORT_SHARES, tunnel};

use super::{Plan, lock};
use crate::model::floating::Floating;

const _: () = assert!(Floating::PORT_SHARES == PORT_SHARES);

pub const UNPRIVILEGED: RangeInclusive<u16> = 1024..=65_535;
pub const NODE_PORTS: RangeInclusive<u16> = 30_000..=32_767;
const USUAL_EPHEMERAL: RangeInclusive<u16> = 32_768..=60_999;
/// Nodes exempt UDP to their tunnels' ports from connection tracking, or filter it. A reply to one
/// of them would not be translated back by a node that masquerades.
pub const TUNNEL_PORTS: [u16; 15] = [
    4500,   // IPsec through NAT
    4754,   // GRE in UDP
    4789,   // VXLAN
    4790,   // VXLAN-GPE
    4800,   // Submariner's VXLAN
    6081,   // Geneve
    6635,   // MPLS in UDP
    6783,   // Weave Net
    6784,   // Weave Net's VXLAN
    7471,   // STT
    8285,   // flannel's UDP backend
    8472,   // VXLAN by Linux's default, as in Cilium and flannel
    51_820, // WireGuard
    51_821, // WireGuard for IPv6, in Calico and flannel
    51_871, // Cilium's WireGuard
];
/// With fewer left beside the ephemeral range, sharing it is the lesser evil.
const FEWEST: usize = 1000;

/// The range from which this namespace's own sockets draw, as it could last be read.
pub fn ephemeral() -> RangeInclusive<u16> {
    static KNOWN: Mutex<RangeInclusive<u16>> = Mutex::new(USUAL_EPHEMERAL);
    let mut known = lock(&KNOWN);
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    if let [Ok(first), Ok(last)] = text.split_whitespace().map(str::parse).collect::<Vec<_>>()[..] {
        *known = first..=last;
    }
    known.clone()
}

/// The ports, in rising order. With floating addresses it has the first of each whole run of shares.
pub fn choose(plan: &Plan, ephemeral: &RangeInclusive<u16>) -> Vec<u16> {
    // No socket has a floating address, so none draws a port on it.
    if plan.floating.is_none() && plan.limits.source_ports.is_none() {
        let apart = usable(plan, Some(ephemeral));
        if apart.len() >= FEWEST {
            return apart;
        }
    }
    let ports = usable(plan, None);
    if plan.floating.is_none() {
        return ports;
    }
    let runs = ports.chunk_by(|a, b| a / PORT_SHARES == b / PORT_SHARES);
    let whole = runs.filter(|run| run.len() == usize::from(PORT_SHARES));
    whole.map(|run| run[0]).collect()
}

/// A range from the config is used as it stands, but for the proxy's own ports.
fn usable(plan: &Plan, ephemeral: Option<&RangeInclusive<u16>>) -> Vec<u16> {
    let mut is_free = vec![false; 1 << 16];
    let mut mark = |ports: &RangeInclusive<u16>, free: bool| {
        is_free[usize::from(*ports.start())..=usize::from(*ports.end())].fill(free);
    };
    if let Some(range) = plan.limits.source_ports {
        mark(&(range.first.get()..=range.last.get()), true);
    } else {
        mark(&UNPRIVILEGED, true);
        let tunnels = TUNNEL_PORTS.map(|port| port..=port);
        for ports in tunnels.iter().chain([&NODE_PORTS]).chain(ephemeral) {
            mark(ports, false);
        }
    }
    let mappings = (plan.services.iter()).flat_map(|planned| &planned.service.ports);
    let own = (mappings.map(|mapping| mapping.listen_port))
        .chain(plan.reserved_ports.iter().copied())
        .map(u16::from)
        .chain(plan.tunnel.as_ref().map(|_| tunnel::PORT.get()));
    for port in own {
        is_free[usize::from(port)] = false;
    }
    let ports = 0..=u16::MAX;
    ports.filter(|port| is_free[usize::from(*port)]).collect()
}

/// Puts `wanted` in a random order that keeps each port of `current` in its place where it can,
/// so that an edit does not bring recently used ports up again.
pub fn arrange(current: &[u16], wanted: &[u16]) -> Vec<u16> {
    let mut pending = vec![false; 1 << 16];
    wanted
        .iter()
        .for_each(|&port| pending[usize::from(port)] = true);
    let mut order: Vec<u16> = current
        .iter()
        .copied()
        .filter(|&port| std::mem::take(&mut pending[usize::from(port)]))
        .collect();
    let kept = order.len();
    order.extend(wanted.iter().filter(|&&port| pending[usize::from(port)]));
    fastrand::shuffle(&mut order[kept..]);
    order
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{datapath::PlannedTunnel, model::Port};

    #[test]
    fn the_default_leaves_out_ephemeral_node_tunnel_and_reserved_ports() {
        let plan = Plan {
            reserved_ports: vec![Port::new(9002).unwrap()],
            ..Plan::default()
        };
        let ports = choose(&plan, &USUAL_EPHEMERAL);
        assert_eq!(ports.len(), (29_999 - 1023) - 1 - 12 + (65_535 - 60_999));
        assert!(
            [4789, 6081, 8472, 9002, 30_000, 40_000]
                .iter()
                .all(|port| !ports.contains(port))
        );
    }

    #[test]
    fn the_tunnel_keeps_its_port() {
        let mut plan = Plan::default();
        assert!(choose(&plan, &USUAL_EPHEMERAL).contains(&9008));
        plan.tunnel = Some(PlannedTunnel {
            policies: Vec::new(),
            forbidden: Default::default(),
        });
        assert!(!choose(&plan, &USUAL_EPHEMERAL).contains(&9008));
    }

    #[test]
    fn an_ephemeral_range_that_covers_everything_is_shared() {
        let ports = choose(&Plan::default(), &UNPRIVILEGED);
        assert!(ports.contains(&40_000) && !ports.contains(&51_820));
    }

    #[test]
    fn an_edit_keeps_the_order_of_the_ports_that_stay() {
        assert_eq!(arrange(&[7, 3, 9, 5], &[3, 4, 5, 7]), [7, 3, 5, 4]);
    }
}
