//! Targets behind a tun device, which comes and goes. The default route leads to them as well.

use std::io::{ErrorKind, Write};

use outfall_tests::net::Tunnel;

use super::*;

fn only_by_tunnel(lab: &Lab) -> Config {
    services(&lab.target)
        .set("services.0.via", Tunnel::DEVICE)
        .set("services.1.via", Tunnel::DEVICE)
}

fn await_services_up(proxy: &Proxy, count: u64) {
    eventually_eq("the Services that are up", count, || {
        total(proxy, "outfall_service_up", &[])
    });
}

fn assert_new_flows_are_refused(lab: &Lab, proxy: &Proxy) {
    await_services_up(proxy, 0);
    let before = drops(proxy, "no_route");
    for pairing in pairings() {
        let front = pairing.front(proxy);
        let tcp = lab.client.try_connect(front).unwrap_err();
        let udp = echo_datagram(&lab.client.udp(front), 1, 100).unwrap_err();
        assert_eq!([tcp.kind(), udp.kind()], [ErrorKind::ConnectionRefused; 2]);
    }
    assert!(drops(proxy, "no_route") >= before + 8);
}

fn transfers_cross_a_tunnel(offloads: bool, wide: u32, icmp: bool) {
    let lab = dual_stack(offloads);
    let server = lab.target.echo(TARGET_PORT);
    let mut proxy = lab.add_proxy();
    lab.client.link().set_mtu(wide);
    proxy.link().set_mtu(wide);
    if !icmp {
        lab.node().drop_icmp_errors();
    }
    let _tunnel = Tunnel::open(&proxy, &lab.target, 1280);
    proxy.start(services(&lab.target));

    for pairing in pairings() {
        let stream = lab.client.connect(pairing.front(&proxy));
        stream.echo(1, TEN_MEGABYTES).unwrap();
        stream.finish().unwrap();
        let socket = lab.client.udp(pairing.front(&proxy));
        for length in [0, 1_200, wide as usize + 2_500, 60_000] {
            echo_datagram(&socket, 1, length).unwrap();
        }
    }

    for peer in server.peers() {
        assert!(Tunnel::addresses().contains(&peer.ip()), "{peer}");
    }
    assert_lab_undamaged(&lab);
}

#[test]
fn ten_megabytes_and_large_datagrams_cross_a_tunnel_with_icmp_dropped() {
    transfers_cross_a_tunnel(true, 1500, false);
}

#[test]
#[ignore = "a long run"]
fn full_transfers_cross_a_tunnel_from_every_kind_of_link() {
    for offloads in [true, false] {
        for (wide, icmp) in [(1500, true), (1500, false), (9000, true), (9000, false)] {
            transfers_cross_a_tunnel(offloads, wide, icmp);
        }
    }
}

#[test]
fn a_via_service_follows_its_tunnel_as_it_comes_and_goes_and_leaks_nothing() {
    let lab = dual_stack(true);
    let server = lab.target.echo(TARGET_PORT);
    let mut proxy = lab.add_proxy();
    let leaked = count_to_target(&lab, proxy.link());
    proxy.launch(only_by_tunnel(&lab));
    eventually("the datapath is up", || {
        proxy
            .try_get("/healthz")
            .is_some_and(|answer| answer.status == 200)
    });
    eventually("the Services are known", || {
        proxy.metric("outfall_service_up", &[]).is_some()
    });
    assert_new_flows_are_refused(&lab, &proxy);
    assert_eq!(proxy.get("/readyz").status, 503);

    let tunnel = Tunnel::open(&proxy, &lab.target, 1400);
    eventually_eq("the proxy is ready", 200, || proxy.get("/readyz").status);
    await_source(&lab, &proxy, &server, &Tunnel::addresses());
    let held = Held::in_all_pairings(&lab, &proxy);
    // What a held connection sends into an outage arrives after it.
    let outage = |seed| {
        for Held { stream, socket } in &held {
            stream.send_seeded(seed, 100).unwrap();
            socket.send(&seeded_bytes(1, 100)).unwrap();
        }
        assert_new_flows_are_refused(&lab, &proxy);
    };
    let recovery = |seed| {
        await_source(&lab, &proxy, &server, &Tunnel::addresses());
        for held in &held {
            held.stream.expect_seeded(seed, 100).unwrap();
            held.works();
        }
    };

    tunnel.down();
    outage(2);
    tunnel.up();
    recovery(2);

    tunnel.close();
    outage(3);
    let _tunnel = Tunnel::open(&proxy, &lab.target, 1400);
    recovery(3);

    assert_eq!(leaked.packets(), 0);
}

#[test]
fn without_via_traffic_takes_the_default_route_when_the_tunnel_goes() {
    let lab = dual_stack(true);
    let server = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(services(&lab.target));
    let tunnel = Tunnel::open(&proxy, &lab.target, 1400);
    await_source(&lab, &proxy, &server, &Tunnel::addresses());
    let leaked = count_to_target(&lab, proxy.link());

    tunnel.close();

    await_source(&lab, &proxy, &server, proxy.addresses());
    assert!(leaked.packets() >= 4);
}

#[test]
#[ignore = "a long run"]
fn full_a_via_service_leaks_nothing_when_its_tunnel_goes_after_the_proxy() {
    let lab = dual_stack(true);
    let _server = lab.target.echo(TARGET_PORT);
    let mut proxy = lab.add_proxy();
    let leaked = count_to_target(&lab, proxy.link());
    let tunnel = Tunnel::open(&proxy, &lab.target, 1400);
    proxy.start(only_by_tunnel(&lab));
    let held = Held::in_all_pairings(&lab, &proxy);

    proxy.kill();
    tunnel.close();

    // Past the 3 s for which the programs trust the next hops of a silent proxy.
    throughout(Duration::from_secs(5), "nothing leaks", || {
        for (held, pairing) in held.iter().zip(pairings()) {
            // A refusal would do as well as silence.
            let _ = (&held.stream).write(&[0]);
            let _ = held.socket.send(&[0]);
            lab.client.udp(pairing.front(&proxy)).send(&[0]).unwrap();
        }
        leaked.packets() == 0
    });
}
