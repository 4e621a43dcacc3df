//! What is captured, and what is left alone.

use socket2::{Domain, Protocol, Socket, Type};

use super::*;

fn carry_all(rig: &Rig) {
    let leaks = count_leaks(rig);
    for to in rig.echoes() {
        let stream = rig.pod.connect(to);
        stream.echo(1, 3_000_000).unwrap();
        stream.finish().unwrap();
        echo_datagram(&rig.pod.udp(to), 2, 1000).unwrap();
        rig.pod.ping(to.ip(), 56).unwrap();
    }
    rig.group.assert_target_saw_only_the_floating_addresses();
    assert_eq!(leaks.packets(), 0);
    eventually_eq("the connections have closed", 0, || rig.group.active(0));
}

#[test]
fn tcp_udp_and_ping_leave_from_the_floating_addresses() {
    let rig = Rig::capturing(1);
    carry_all(&rig);

    let flows = flows(&rig);
    let listed = |protocol| {
        flows
            .iter()
            .filter(move |flow| flow["protocol"] == protocol)
    };
    assert_eq!(
        (listed("UDP").count(), listed("ICMP").count()),
        (2, 2),
        "{flows:?}"
    );
    assert!(flows.iter().all(|flow| flow["service"] == Rig::POLICY));
}

#[test]
fn the_same_holds_with_no_masquerade_no_offloads_and_strict_reverse_path_filters() {
    let mut rig = Rig::new(1);
    for host in [&rig.pod, rig.node(), rig.target(), &rig.group.members[0]] {
        host.set_offloads(false);
        host.set_sysctl("ipv4/conf/all/rp_filter", "1");
    }
    rig.start(rig.config());
    rig.select(Rig::everything());
    carry_all(&rig);
}

#[test]
fn bulk_transfers_are_segmented_rightly_wherever_offloads_end() {
    let rig = Rig::capturing(1);
    for host in [&rig.pod, rig.node(), rig.target(), &rig.group.members[0]] {
        host.set_offloads(false);
        carry_all(&rig);
        host.set_offloads(true);
    }
    for host in [&rig.pod, rig.target()] {
        assert_eq!(host.counter("TcpInCsumErrors"), 0);
    }
}

#[test]
fn the_proxy_merges_wrapped_segments_and_leaves_no_device_behind() {
    let rig = Rig::capturing(1);
    let member = &rig.group.members[0];
    member.link().finish_packets_for_host();
    member.exec("ethtool -K eth0 gro on");
    let merged = rig.target().count_packets(&["meta length > 3000".into()]);
    carry_all(&rig);
    assert!(merged.packets() > 0);

    member.signal(Signal::SIGTERM);
    member.wait_for_exit();
    member.cli(&["cleanup"]).success();
    assert!(!member.ip("link").contains("outfall"));
}

#[test]
fn only_the_selected_pods_listed_destinations_and_ports_are_captured() {
    let mut rig = Rig::started(1);
    let other = rig.node().add_host_behind();
    let (target, floating, node) = (
        rig.target().address(),
        rig.group.addresses[0],
        rig.node().address(),
    );
    let mut https = entry(format!("{target}/32"), Rig::NUMBER);
    https["ports"] = json!([["TCP", 443]]);
    rig.select([https]);

    assert_eq!(seen_as(&rig, &rig.pod, (target, 443).into()), floating);
    assert_eq!(seen_as(&rig, &rig.pod, (target, 80).into()), node);
    assert_eq!(seen_as(&rig, &other, (target, 443).into()), node);
    let over_ipv6 = (rig.target().address6(), 443).into();
    assert!(
        rig.node()
            .addresses()
            .contains(&seen_as(&rig, &rig.pod, over_ipv6))
    );

    let mut plan = rig.plan().pod(Rig::UID, &rig.pod, Rig::everything());
    plan.exempt.push(format!("{target}/32"));
    rig.agent.apply(&plan);
    assert_eq!(seen_as(&rig, &rig.pod, (target, 443).into()), node);
    assert_eq!(seen_as(&rig, &rig.pod, over_ipv6), rig.group.addresses[1]);
}

#[test]
fn inbound_connections_and_older_ones_stay_direct() {
    let mut rig = Rig::started(1);
    let _server = rig.pod.echo(80);
    let older = rig
        .echoes()
        .map(|to| (rig.pod.connect(to), rig.pod.udp(to)));
    rig.select(Rig::everything());

    for (stream, socket) in &older {
        stream.echo(1, 100_000).unwrap();
        echo_datagram(socket, 2, 100).unwrap();
    }
    for &pod in rig.pod.addresses() {
        let to = (pod, 80).into();
        rig.target().connect(to).echo(3, 100_000).unwrap();
        echo_datagram(&rig.target().udp(to), 4, 4000).unwrap();
        rig.target().ping(pod, 4000).unwrap();
        assert_refused(rig.target(), (pod, 81).into());
    }
    assert_eq!(flows(&rig), [Value::Null; 0]);
}

#[test]
fn another_protocol_and_an_error_about_a_reply_never_leave_the_pod() {
    const GRE: i32 = 47;
    let rig = Rig::capturing(1);
    let leaks = count_leaks(&rig);
    for to in rig.echoes() {
        let open = || {
            Socket::new(
                Domain::for_address(to),
                Type::RAW,
                Some(Protocol::from(GRE)),
            )
        };
        let socket = rig.pod.run(open).unwrap();
        socket.connect(&SocketAddr::new(to.ip(), 0).into()).unwrap();
        socket.send(&[0; 40]).unwrap();
        eventually("it is refused", || socket.take_error().unwrap().is_some());

        let far = rig.target().bind_udp((to.ip(), 7100).into());
        let near = rig.pod.udp(far.local_addr().unwrap());
        near.send(b"bye").unwrap();
        rig.pod.close_udp(near);
        far.send_to(b"late", far.recv_from(&mut [0; 3]).unwrap().1)
            .unwrap();
    }
    eventually_eq("the Pod has objected", 2, || {
        rig.pod.counter("UdpNoPorts") + rig.pod.counter("Udp6NoPorts")
    });
    echo_datagram(&rig.pod.udp(rig.echoes()[0]), 1, 10).unwrap();
    assert_eq!(leaks.packets(), 0);
}

#[test]
fn the_targets_refusals_reach_the_pod() {
    let rig = Rig::capturing(1);
    for to in rig.echoes() {
        assert_refused(&rig.pod, (to.ip(), 1).into());
    }
}

#[test]
fn an_idle_connection_stays_wrapped_however_many_flows_come_after_it() {
    let rig = Rig::capturing(1);
    let (leaks, to) = (count_leaks(&rig), rig.echoes()[0]);
    let idle = rig.pod.connect(to);
    idle.echo(1, 10).unwrap();

    // Twice as many as the Pod's programs remember, and the node lets none of them through.
    rig.drop_at_node(&format!("udp dport {TUNNEL_PORT}"));
    let socket = rig.pod.bind_udp(rig.pod.at(0));
    for flow in 0..1_u32 << 17 {
        let [_, _, high, low] = (flow >> 1).to_be_bytes();
        let to = SocketAddr::from(([198, 18, high, low], 100 + flow as u16 % 2));
        socket.send_to(&[], to).unwrap();
    }
    rig.stop_dropping_at_node();

    idle.echo(2, 10).unwrap();
    assert_eq!(leaks.packets(), 0);
}
