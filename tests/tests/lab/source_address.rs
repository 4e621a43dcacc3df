//! `sourceAddress` picks the address that a target sees.

use std::{io::ErrorKind, net::IpAddr};

use outfall_tests::{
    Config, Conversation, LISTEN_PORT, Lab, Service, TARGET_PORT, Wiring, eventually_eq,
};
use serde_json::json;

fn dual_stack() -> Lab {
    Lab::wired(Wiring {
        dual_stack: true,
        ..Wiring::default()
    })
}

/// A Service for each of the target's addresses, from `LISTEN_PORT` up.
fn services(lab: &Lab, sources: &[IpAddr]) -> Config {
    let targets = lab.target.addresses().iter().zip(LISTEN_PORT..);
    targets.fold(Config::default(), |config, (target, port)| {
        let service = Service::new(&target.to_string(), target).tcp(port, TARGET_PORT);
        config.service(service.set("sourceAddress", json!(sources)))
    })
}

#[test]
fn an_absent_source_address_troubles_only_its_service_and_only_until_it_appears() {
    let lab = dual_stack();
    let server = lab.target.echo(TARGET_PORT);
    let mut proxy = lab.add_proxy();
    let sources = proxy.link().add_addresses(77);
    for (source, length) in sources.iter().zip([24, 64]) {
        proxy.ip(&format!("address del {source}/{length} dev eth0"));
    }
    let plain = lab.service("plain").tcp(LISTEN_PORT + 2, TARGET_PORT);
    proxy.start(services(&lab, &sources).service(plain));

    lab.client
        .connect(proxy.at(LISTEN_PORT + 2))
        .echo(1, 100)
        .unwrap();
    for (source, port) in sources.iter().zip(LISTEN_PORT..) {
        let refusal = lab.client.try_connect(proxy.at(port)).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
        let cause = format!("sourceAddress {source} is not an address of the proxy");
        assert!(proxy.status().to_string().contains(&cause));
    }

    proxy.link().add_addresses(77);
    for (target, port) in lab.target.addresses().iter().zip(LISTEN_PORT..) {
        let labels = [("service", &*target.to_string())];
        let is_up = || proxy.metric("outfall_service_up", &labels);
        eventually_eq("the Service is up", Some(1.0), is_up);
        lab.client.connect(proxy.at(port)).echo(1, 100).unwrap();
    }
    let seen = Vec::from_iter(server.peers().iter().map(|peer| peer.ip()));
    assert_eq!(seen, [proxy.address(), sources[0], sources[1]]);
}

#[test]
fn routing_rules_for_a_source_address_are_honoured_also_by_a_successor() {
    let lab = dual_stack();
    let server = lab.target.echo(TARGET_PORT);
    let mut proxy = lab.add_proxy();
    let second = proxy.add_link("eth1");
    // The router takes each source address only on the link that it belongs to.
    lab.node().nft(&format!(
        "add chain inet node sources {{ type filter hook prerouting priority raw; }}
         add rule inet node sources iifname {} fib saddr . iif oif missing drop",
        proxy.name()
    ));
    for (source, router) in second.addresses().iter().zip(second.gateways()) {
        let ip = if source.is_ipv4() { "ip -4" } else { "ip -6" };
        proxy.exec(&format!("{ip} route add default via {router} table 7"));
        proxy.exec(&format!("{ip} rule add from {source} lookup 7"));
    }
    proxy.start(services(&lab, second.addresses()));

    let held = [0, 1].map(|n| lab.client.connect(proxy.at(LISTEN_PORT + n)));
    held.iter().for_each(|stream| stream.echo(1, 100).unwrap());
    let mut seen = Vec::from_iter(server.peers().iter().map(|peer| peer.ip()));
    seen.sort();
    assert_eq!(seen, second.addresses());

    proxy.kill();
    proxy.start(Config::default());
    held.iter().for_each(|stream| stream.echo(2, 100).unwrap());
}
