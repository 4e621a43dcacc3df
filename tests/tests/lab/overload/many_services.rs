//! Below the limits that the manual states, everything works.

use std::{
    net::{IpAddr, Ipv4Addr},
    ops::Range,
};

use outfall_tests::dns::NameServer;
use socket2::{Domain, Socket, Type};

use super::*;

/// The target answers on all of it.
const TARGET_NETWORK: Ipv4Addr = Ipv4Addr::new(10, 83, 128, 0);

fn widen_target(lab: &Lab) {
    let (network, host) = (format!("{TARGET_NETWORK}/17"), lab.target.address());
    lab.target.ip(&format!("route add local {network} dev lo"));
    lab.node().ip(&format!("route add {network} via {host}"));
}

fn target_address(number: u16) -> IpAddr {
    Ipv4Addr::from_bits(TARGET_NETWORK.to_bits() + 1 + u32::from(number)).into()
}

/// YAML for `count` Services with consecutive listen ports. `keys` gives each one's other keys.
fn config(count: u16, keys: impl Fn(u16) -> String) -> String {
    let service = |number| {
        let ports = format!(
            "[{{listenPort: {}, targetPort: {TARGET_PORT}}}]",
            LISTEN_PORT + number
        );
        format!("  - {{{}, ports: {ports}}}\n", keys(number))
    };
    let services: String = (0..count).map(service).collect();
    format!("version: v1\nservices:\n{services}")
}

/// An unoptimized build is slow to read the largest configs.
const LONG_PATIENCE: Duration = Duration::from_secs(180);

#[track_caller]
fn start(proxy: &mut Proxy, config: &str) {
    proxy.launch(config);
    within(LONG_PATIENCE, "the proxy is ready", || {
        assert!(proxy.is_running(), "the proxy exited");
        proxy
            .try_get("/readyz")
            .filter(|answer| answer.status == 200)
    });
}

#[track_caller]
fn reload(proxy: &Proxy, config: &str) {
    let logged = proxy.log().len();
    proxy.rewrite_config(config);
    within(LONG_PATIENCE, "the edit is applied", || {
        let news = proxy.log().split_off(logged);
        assert!(!news.contains("ERROR") && !news.contains("WARN"), "{news}");
        news.contains("applied the edited config").then_some(())
    });
}

/// Makes and closes one connection through each Service. Gives the address that each reached, and
/// leaves out those that were refused.
fn reach(
    lab: &Lab,
    from: IpAddr,
    proxy: &Proxy,
    target: &Listener,
    services: Range<u16>,
) -> Vec<IpAddr> {
    let through = |number| {
        let near = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        near.bind(&SocketAddr::new(from, 0).into()).unwrap();
        match near.connect_timeout(&proxy.at(LISTEN_PORT + number).into(), stretched(PATIENCE)) {
            Ok(()) => {
                let (far, _) = target.accept();
                // Unlike a FIN, this leaves the client's port free.
                TcpStream::from(near).reset();
                Some(far.local_addr().unwrap().ip().to_canonical())
            }
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => None,
            Err(error) => panic!("Service {number}: {error}"),
        }
    };
    lab.client.run(|| services.filter_map(through).collect())
}

#[test]
fn six_hundred_services_of_thirty_two_addresses_all_work() {
    const SERVICES: u16 = 600;
    let lab = Lab::new();
    widen_target(&lab);
    let target = lab.target.listen(TARGET_PORT);
    let dns = NameServer::start(&lab.target, Duration::from_secs(3600));
    let name = |number| format!("db{number}.in.a.zone.example.test");
    let addresses = |number| -> Vec<_> {
        (32 * number..32 * (number + 1))
            .map(target_address)
            .collect()
    };
    (0..SERVICES).for_each(|number| dns.set(&name(number), &addresses(number)));

    let config = config(SERVICES, |n| format!("name: db{n}, target: {}", name(n)));
    let proxy = lab.start_proxy(dns.launch(config));

    eventually_eq("the Services that are up", SERVICES.into(), || {
        proxy.metrics().count("outfall_service_up", &[])
    });
    let reached = reach(&lab, lab.client.address(), &proxy, &target, 0..SERVICES);
    assert_eq!(reached.len(), usize::from(SERVICES));
    for (number, address) in (0..).zip(reached) {
        assert!(
            addresses(number).contains(&address),
            "db{number}: {address}"
        );
    }
}

#[test]
fn the_most_services_all_work_after_they_are_renamed_twice() {
    const SERVICES: u16 = 4096;
    let lab = Lab::new();
    let target = lab.target.listen(TARGET_PORT);
    let address = lab.target.address();
    let named = |prefix| {
        config(SERVICES, |n| {
            format!("name: {prefix}-{n}, target: {address}")
        })
    };
    let proxy = lab.start_proxy(&named("first"));
    let working = || reach(&lab, lab.client.address(), &proxy, &target, 0..SERVICES).len();

    reload(&proxy, &named("second"));
    reload(&proxy, &named("third"));
    assert_eq!(working(), usize::from(SERVICES));

    // Each of these Services leaves a closed flow behind.
    for prefix in ["fourth", "fifth"] {
        reload(&proxy, &named(prefix));
        assert_eq!(working(), usize::from(SERVICES), "under the {prefix} names");
    }
    let opened = proxy
        .metrics()
        .count("outfall_connections_total", &[("service", "fifth-0")]);
    assert_eq!(opened, 1);
}

#[test]
fn a_long_allow_from_that_thousands_of_services_share_is_replaced_and_survives_a_restart() {
    const SERVICES: u16 = 2700;
    let lab = Lab::new();
    let target = lab.target.listen(TARGET_PORT);
    let clients = [0, 1].map(|n| lab.client.addresses()[n]);
    let admitting = |client: usize| {
        // No two are neighbours, so the list has no shorter form.
        let others: String = (1..200).map(|n| format!(", 10.{client}.{n}.1")).collect();
        config(SERVICES, |n| {
            let list = match n {
                0 => format!("&clients [{}{others}]", clients[client]),
                _ => "*clients ".to_owned(),
            };
            format!(
                "name: db{n}, target: {}, allowFrom: {list}",
                lab.target.address()
            )
        })
    };
    let admitted =
        |proxy: &Proxy| clients.map(|from| reach(&lab, from, proxy, &target, 0..SERVICES).len());
    let mut proxy = lab.add_proxy();
    start(&mut proxy, &admitting(0));

    reload(&proxy, &admitting(1));
    assert_eq!(admitted(&proxy), [0, SERVICES.into()]);

    proxy.kill();
    start(&mut proxy, &admitting(0));
    assert_eq!(admitted(&proxy), [SERVICES.into(), 0]);
}

#[test]
fn an_unrelated_route_costs_thousands_of_services_little_more_than_it_costs_a_few() {
    const CHANGES: usize = 20;
    let lab = Lab::new();
    widen_target(&lab);
    let target = lab.target.listen(TARGET_PORT);
    let proxies = [4, 4000].map(|count| {
        lab.start_proxy(&config(count, |n| {
            format!("name: db{n}, target: {}", target_address(n))
        }))
    });
    let work = |step: &dyn Fn(&Proxy, usize)| {
        let before = proxies.each_ref().map(Proxy::processor_time);
        paced(CHANGES, 10).for_each(|n| proxies.iter().for_each(|proxy| step(proxy, n)));
        [0, 1].map(|n| proxies[n].processor_time() - before[n])
    };
    let route = |proxy: &Proxy, verb: &str, network: &str| {
        proxy.ip(&format!(
            "route {verb} {network} via {}",
            proxy.link().gateways()[0]
        ));
    };

    let [_, many_at_rest] = work(&|_, _| ());
    let [few, many] = work(&|proxy, n| route(proxy, ["add", "del"][n % 2], "192.0.2.0/24"));

    assert!(
        many < 3 * (few + many_at_rest),
        "4,000 Services took {many:?}, and {many_at_rest:?} at rest; 4 took {few:?}"
    );
    let many = &proxies[1];
    many.ip(&format!("route add unreachable {}", target_address(1)));
    eventually_eq("a route that matters is followed", 3999, || {
        many.metrics().count("outfall_service_up", &[])
    });
    let reached = reach(&lab, lab.client.address(), many, &target, 0..3);
    assert_eq!(reached, [0, 2].map(target_address));
}
