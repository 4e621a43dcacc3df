use std::net::{Ipv4Addr, Ipv6Addr};

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use super::*;
use crate::model::capture::{Gateway, Key};

const HTTPS: (Protocol, Port) = (Protocol::Tcp, Port::new(443).unwrap());
const QUIC: (Protocol, Port) = (Protocol::Udp, Port::new(443).unwrap());
const SSH: (Protocol, Port) = (Protocol::Tcp, Port::new(22).unwrap());

fn gateways() -> GatewayIds {
    [("shared", GatewayId(3))].into_iter().collect()
}

/// What the programs do: the highest of the longest matches, for the port and for any.
fn look_up(tables: &[&Table], address: IpAddr, port: (Protocol, Port)) -> Decision {
    let longest = |table: &Table, plane: Plane| {
        let covers = |prefix: &Prefix| prefix.plane == plane && prefix.network.contains(&address);
        let matches = table.iter().filter(|(prefix, _)| covers(prefix));
        let found = matches.max_by_key(|(prefix, _)| prefix.network.prefix_len());
        found.map(|(_, decision)| *decision).unwrap_or_default()
    };
    let planes = [Plane::of(&port), Plane::default()];
    let found = (tables.iter()).flat_map(|table| planes.map(|plane| longest(table, plane)));
    found.max_by_key(|decision| decision.rank).unwrap()
}

fn search(entries: &[Entry], address: IpAddr, port: (Protocol, Port)) -> Decision {
    let covers = |entry: &&Entry| {
        matches!(&entry.to, To::Network { cidr, except }
            if cidr.contains(&address) && !except.iter().any(|hole| hole.contains(&address)))
            && (entry.ports.is_empty() || entry.ports.contains(&port))
    };
    let best = (entries.iter().rev().filter(covers)).max_by_key(|entry| entry.rank());
    best.map_or_else(Decision::default, |entry| decision(entry, &gateways()))
}

/// One of 32 addresses of each family, which differ in their first bits.
fn address(is_v4: bool, top: u8) -> IpAddr {
    if is_v4 {
        Ipv4Addr::from(u32::from(top) << 27).into()
    } else {
        Ipv6Addr::from(u128::from(top) << 123).into()
    }
}

fn networks() -> impl Strategy<Value = IpNet> {
    let lengths = select(vec![0, 1, 2, 3, 4, 5, 32]);
    (any::<bool>(), 0..32_u8, lengths)
        .prop_map(|(is_v4, top, len)| IpNet::new(address(is_v4, top), len).unwrap())
}

fn entries() -> impl Strategy<Value = Entry> {
    let scopes = select(vec![Scope::Namespace, Scope::Cluster, Scope::Service]);
    let ports = vec(select(vec![HTTPS, QUIC]), 0..3);
    let parts = (networks(), vec(networks(), 0..4), ports, scopes, 0..2_u32);
    (parts, any::<u16>()).prop_map(|((cidr, except, ports, scope, created), number)| Entry {
        to: To::Network { cidr, except },
        ports,
        scope,
        created,
        action: policy("shared", number),
    })
}

fn policy(gateway: &str, number: u16) -> Action {
    let gateway = gateway.to_owned();
    Action::Policy { gateway, number }
}

fn entry(cidr: &str, scope: Scope, action: Action) -> Entry {
    let (cidr, except) = (cidr.parse().unwrap(), Vec::new());
    Entry {
        to: To::Network { cidr, except },
        ports: Vec::new(),
        scope,
        created: 0,
        action,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_longest_match_is_what_a_plain_search_finds(entries in vec(entries(), 0..12)) {
        let table = selection(&entries, &gateways());
        for address in (0..64).map(|n| address(n < 32, n % 32)) {
            for port in [HTTPS, QUIC, SSH] {
                prop_assert_eq!(look_up(&[&table], address, port), search(&entries, address, port));
            }
        }
    }
}

#[test]
fn a_policy_for_everywhere_leaves_what_is_exempt_alone() {
    let gateway = Gateway {
        addresses: vec!["192.0.2.50".parse().unwrap()],
        key: Key([0; 16]),
    };
    let plan = Plan {
        gateways: [("shared".to_owned(), gateway)].into(),
        exempt: vec!["10.0.0.0/8".parse().unwrap()],
        dns_servers: vec!["198.51.100.53".parse().unwrap()],
        ..Plan::default()
    };
    let all = ["0.0.0.0/0", "::/0"].map(|cidr| entry(cidr, Scope::Cluster, policy("shared", 1)));
    let node = node(&plan, &gateways());
    let exempt = "192.0.2.50 10.1.2.3 198.51.100.53 169.254.20.10 239.1.1.1 255.255.255.255 \
                  fe80::1 ff02::1";
    for (own, captured) in [
        (selection(&all, &gateways()), Decision::WRAP),
        (refusal(), Decision::REFUSE),
    ] {
        let action = |address: &str| look_up(&[&node, &own], address.parse().unwrap(), SSH).action;
        for address in exempt.split_whitespace() {
            assert_eq!(action(address), Decision::DIRECT, "{address}");
        }
        assert_eq!(["192.0.2.51", "2001:db8::1"].map(action), [captured; 2]);
    }
}

#[test]
fn a_shared_service_holds_within_the_cluster_and_yields_to_a_pods_own_entry() {
    let service = |is_admitted| Entry {
        ports: vec![HTTPS],
        ..entry(
            "10.96.0.7/32",
            Scope::Service,
            Action::Service {
                gateway: "shared".into(),
                listen_port: SSH.1,
                is_admitted,
            },
        )
    };
    let plan = Plan {
        exempt: vec!["10.96.0.0/12".parse().unwrap()],
        shared: vec![service(false)],
        ..Plan::default()
    };
    let (node, address) = (node(&plan, &gateways()), "10.96.0.7".parse().unwrap());
    let own = selection(&[service(true)], &gateways());
    let flags = |tables: &[&Table]| look_up(tables, address, HTTPS).rule.flags;
    assert_eq!(flags(&[&node]), Header::SERVICE);
    assert_eq!(flags(&[&own, &node]), Header::SERVICE | Header::ADMITTED);
    assert_eq!(look_up(&[&node], address, QUIC).action, Decision::DIRECT);
}

#[test]
fn an_entry_whose_gateway_is_absent_refuses() {
    let action = |action| decision(&entry("::/0", Scope::Cluster, action), &gateways()).action;
    assert_eq!(action(policy("shared", 1)), Decision::WRAP);
    assert_eq!(action(policy("other", 1)), Decision::REFUSE);
    assert_eq!(action(Action::Wait), Decision::WAIT);
}
