use std::{net::IpAddr, num::NonZeroU32, time::Duration};

use ipnet::IpNet;
use proptest::{collection::vec, option, prelude::*, sample::Index, test_runner::RngSeed};

use super::{EXAMPLE, accepted};
use crate::{
    config::{parse, to_json},
    model::{Port, PortRange, Protocol, ServiceName, Target, settings::*},
};

fn duration() -> impl Strategy<Value = Duration> {
    (1..=MAX_DURATION.as_nanos() as u64).prop_map(Duration::from_nanos)
}

fn address() -> impl Strategy<Value = IpAddr> {
    any::<IpAddr>()
        .prop_map(|address| address.to_canonical())
        .prop_filter("a target", |&address| check_target(address).is_ok())
}

prop_compose! {
    fn service()(
        name in vec(any::<char>().prop_filter("text", |c| !c.is_control()), 1..30),
        target in prop_oneof![
            address().prop_map(Target::Address),
            (0..999).prop_map(|n| Target::Name(format!("{n}.example"))),
        ],
        udp in any::<bool>(),
        target_port in any::<Port>(),
        checked in any::<bool>(),
        networks in option::of(vec((address(), 0..=32u8), 0..3)),
        via in option::of(0..99u8),
        sources in option::of((address(), address())),
        max_connections in option::of(1..=*Limits::FLOWS.end()),
        close_idle_after in option::of(duration()),
    ) -> Service {
        let protocol = if udp { Protocol::Udp } else { Protocol::Tcp };
        let network = |(address, bits)| IpNet::new(address, bits).unwrap().trunc();
        let source_addresses = match sources {
            Some((v4 @ IpAddr::V4(_), v6 @ IpAddr::V6(_))) => vec![v4, v6],
            Some((only, _)) if matches!(target, Target::Name(_)) => vec![only],
            _ => Vec::new(),
        };
        Service {
            source_addresses,
            target_service: None,
clients: None,
            refuse_after: None,
            allowed_targets: None,
            name: ServiceName::new(&String::from_iter(name)).unwrap(),
            target,
            ports: vec![PortMapping { protocol, listen_port: Port::MIN, target_port }],
            health_check: checked.then(|| "http://[fd00::1]:9/a?b".parse().unwrap()),
            allow_from: networks.map(|list| list.into_iter().map(network).collect()),
            via: via.map(|n| n.to_string()),
            max_connections: max_connections.and_then(NonZeroU32::new),
            close_idle_after,
        }
    }
}

prop_compose! {
    fn config()(
        mut services in vec(service(), 0..5),
        times in vec(duration(), 6),
        close_idle_after in option::of(duration()),
        flows in Limits::FLOWS,
        first in option::of(any::<Port>()),
    ) -> Config {
        services.sort_by(|a, b| a.name.cmp(&b.name));
        services.dedup_by(|a, b| a.name == b.name);
        for (n, service) in (0..).zip(&mut services) {
            service.ports[0].listen_port = Port::MIN.saturating_add(n);
        }
        Config {
            services,
            drain: DrainSettings {
                deadline: times[0],
                quiet_period: times[1],
                give_up_after: times[2],
                close_idle_after,
                witnesses: (0..flows % 3)
                    .map(|n| format!("http://w{n}:9003/").parse().unwrap())
                    .collect(),
            },
            limits: Limits {
                flows,
                source_ports: first.map(|first| PortRange { first, last: Port::MAX }),
            },
            floating: None,
policies: None,
            tenancy: None,
            timeouts: Timeouts {
                tcp_established: times[3],
                tcp_handshake: times[4],
                tcp_half_closed: times[0],
                udp: times[5],
            },
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_config_loads_again_from_its_json(config in config()) {
        prop_assert_eq!(accepted(to_json(&config)), config);
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_with_a_line(
        damage in vec((any::<Index>(), 0..6usize, any::<Index>()), 1..4),
    ) {
        let marks = b" \t\n\r:-,[]{}&*!|>'\"#%?<\\.09x\xc3\xff";
        let mut bytes = EXAMPLE.as_bytes().to_vec();
        for (at, cut, mark) in damage {
            let at = at.index(bytes.len());
            bytes.splice(at..bytes.len().min(at + cut), [*mark.get(marks)]);
        }
        match parse("f", &bytes) {
            Ok(config) => prop_assert_eq!(accepted(to_json(&config)), config),
            Err(error) => {
                prop_assert!(error.line().is_some_and(|line| line > 0), "{}", error);
                prop_assert!(!error.to_string().contains('\n'), "{}", error);
            }
        }
    }
}
