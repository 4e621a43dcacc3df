//! The destinations that no policy may reach.
//!
//! A Service's target is judged when it is resolved. A policy's is known only with a flow's first
//! packet, so the same rules are turned into a set of networks that the programs can search.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::tenancy::{METADATA, Networks, PodNetworks, TargetRule, Tenancy};

/// What [`check_target`](super::settings::check_target) refuses, and IPv4 written as IPv6.
const NO_TARGETS: [IpNet; 10] = [
    v4(Ipv4Addr::UNSPECIFIED, 32),
    v4(Ipv4Addr::new(127, 0, 0, 0), 8),
    v4(Ipv4Addr::new(169, 254, 0, 0), 16),
    v4(Ipv4Addr::new(224, 0, 0, 0), 4),
    v4(Ipv4Addr::BROADCAST, 32),
    v6(0, 128),
    v6(1, 128),
    v6(0xffff << 32, 96),
    v6(0xfe80 << 112, 10),
    v6(0xff << 120, 8),
];
/// The well-known prefix of RFC 6052.
const NAT64: u128 = 0x64_ff9b << 96;

const fn v4(address: Ipv4Addr, bits: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(address), bits)
}

const fn v6(address: u128, bits: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::from_bits(address)), bits)
}

/// The addresses that [`Tenancy::judge`] or `check_target` refuses, and `others`.
pub fn destinations(
    tenancy: &Tenancy,
    pods: &PodNetworks,
    others: impl IntoIterator<Item = IpAddr>,
) -> Networks {
    let excepted = Vec::from_iter(networks(&tenancy.internal_targets));
    let metadata = METADATA.map(IpNet::from).into_iter();
    let inside = [&tenancy.cluster_networks, &pods.all].map(Networks::as_slice);
    let inside = Networks::from_iter(inside.concat());
    let inside = inside.without(&excepted.iter().copied().collect());

    let mut all = Vec::from(NO_TARGETS);
    all.extend(others.into_iter().map(IpNet::from));
    all.extend(networks(&tenancy.denied_targets));
    all.extend(metadata.filter(|address| !excepted.contains(address)));
    all.extend(inside.as_slice());
    all.extend(tenancy.untranslated_networks.as_slice());
    (all.iter().copied())
        .chain(all.iter().filter_map(through_nat64))
        .collect()
}

fn networks(rules: &[TargetRule]) -> impl Iterator<Item = IpNet> {
    rules.iter().filter_map(TargetRule::network)
}

fn through_nat64(network: &IpNet) -> Option<IpNet> {
    let IpNet::V4(network) = network else {
        return None;
    };
    let address = NAT64 | u128::from(network.network().to_bits());
    Some(v6(address, 96 + network.prefix_len()))
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::model::{Target, settings::check_target};

    /// Near the edge of some fixed rule, or in a range so small that random rules meet.
    fn address(random: &mut Rng) -> IpAddr {
        let edges =
            (NO_TARGETS.iter()).flat_map(|network| [network.network(), network.broadcast()]);
        let near = match random.bool() {
            true => random
                .choice(Vec::from_iter(edges.chain(METADATA)))
                .unwrap(),
            false => [10, 0, 0, random.u8(..32)].into(),
        };
        let step = random.i32(-1..=1);
        match near {
            IpAddr::V4(near) => {
                let bits = near.to_bits().wrapping_add_signed(step);
                match random.u8(..4) {
                    0 => Ipv6Addr::from_bits(NAT64 | u128::from(bits)).into(),
                    _ => Ipv4Addr::from_bits(bits).into(),
                }
            }
            IpAddr::V6(near) => {
                Ipv6Addr::from_bits(near.to_bits().wrapping_add_signed(step.into())).into()
            }
        }
    }

    fn some<C: FromIterator<T>, T>(random: &mut Rng, most: usize, make: fn(IpNet) -> T) -> C {
        let count = random.usize(..=most);
        let network = |_| {
            let host = IpNet::from(address(random));
            let bits = host.prefix_len() - random.u8(..4);
            make(IpNet::new_assert(host.addr(), bits).trunc())
        };
        (0..count).map(network).collect()
    }

    fn is_no_target(address: IpAddr) -> bool {
        let inner = match address {
            IpAddr::V6(long) if long.to_bits() >> 32 == NAT64 >> 32 => {
                Ipv4Addr::from_bits(long.to_bits() as u32).into()
            }
            _ => address,
        };
        address != address.to_canonical() || check_target(inner).is_err()
    }

    #[test]
    fn a_destination_is_forbidden_exactly_if_it_could_be_no_services_target() {
        let (random, mut verdicts) = (&mut Rng::with_seed(1), [0; 2]);
        for _ in 0..300 {
            let tenancy = Tenancy {
                denied_targets: some(random, 2, TargetRule::Network),
                cluster_networks: some(random, 6, |network| network),
                internal_targets: some(random, 12, TargetRule::Network),
                untranslated_networks: some(random, 1, |network| network),
            };
            let pods = PodNetworks {
                all: some(random, 6, |network| network),
                ..PodNetworks::default()
            };
            let forbidden = destinations(&tenancy, &pods, []);
            for address in (0..100).map(|_| address(random)) {
                let veto = tenancy.judge(&Target::Address(address), address, &pods);
                let expected = veto.is_err() || is_no_target(address);
                assert_eq!(
                    forbidden.contains(address),
                    expected,
                    "{address} {tenancy:?}"
                );
                verdicts[usize::from(expected)] += 1;
            }
        }
        assert!(verdicts.iter().all(|count| *count > 5_000), "{verdicts:?}");
    }

    #[test]
    fn no_exception_opens_the_proxys_own_address() {
        let tenancy = Tenancy {
            internal_targets: vec![TargetRule::Network("0.0.0.0/0".parse().unwrap())],
            ..Tenancy::default()
        };
        let forbidden = destinations(&tenancy, &PodNetworks::default(), [[192, 0, 2, 1].into()]);
        let is_forbidden = |text: &str| forbidden.contains(text.parse().unwrap());
        assert!(is_forbidden("192.0.2.1") && is_forbidden("64:ff9b::192.0.2.1"));
        assert!(!is_forbidden("192.0.2.2"));
    }
}
