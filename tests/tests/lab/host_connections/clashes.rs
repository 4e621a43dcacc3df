//! Both orders of a clash, and what happens without the flag.

use super::*;

pub fn host_connections_come_second(site: &Site) {
    for case in Case::all() {
        let flow = site.flow(case);
        let direct = site.direct(case, PORT);

        assert_eq!(flow.seen_as.port(), PORT, "{case:?}");
        assert_ne!(direct.seen_as.port(), PORT, "{case:?}");
        all_work(case, &[&flow, &direct]);
    }
}

/// Of two ports, the host connection has one. So the first flow takes the other, and no second gets in.
fn flow_steps_aside(site: &Site, case: Case, direct: &Connection) {
    let flow = site.flow(case);
    let second = match case.kind {
        Kind::Tcp => site.lab.client.try_connect(site.front(case)).map(drop),
        Kind::Udp => traffic::echo_datagram(&site.lab.client.udp(site.front(case)), 1, 8),
    };

    let refused = Err(std::io::ErrorKind::ConnectionRefused);
    assert_eq!(second.map_err(|error| error.kind()), refused, "{case:?}");
    assert_eq!(
        [direct, &flow].map(|connection| connection.seen_as.port()),
        [PORT, PORT + 1],
        "{case:?}"
    );
    all_work(case, &[direct, &flow]);
}

pub fn host_connections_come_first(site: &Site) {
    for case in Case::all() {
        flow_steps_aside(site, case, &site.direct(case, PORT));
    }
}

#[test]
fn a_host_connection_that_wants_the_port_of_a_flow_gets_another() {
    for offloads in [true, false] {
        let mut site = Site::with_offloads(offloads);
        site.start(site.config(1));
        host_connections_come_second(&site);
    }
}

#[test]
fn a_flow_never_takes_the_port_of_a_host_connection() {
    let mut site = Site::new();
    site.start(site.config(2));
    host_connections_come_first(&site);
}

#[test]
fn both_orders_work_while_the_proxy_is_dead() {
    for (ports, clash) in [
        (1, host_connections_come_second as fn(&Site)),
        (2, host_connections_come_first),
    ] {
        let mut site = Site::new();
        site.start(site.config(ports));
        site.node.kill();
        clash(&site);
    }
}

#[test]
fn a_connection_that_was_idle_before_the_start_keeps_its_port() {
    let mut site = Site::new();
    let direct: Vec<_> = Case::all()
        .map(|case| (case, site.direct(case, PORT)))
        .collect();

    site.start(site.config(2));

    for (case, direct) in &direct {
        flow_steps_aside(&site, *case, direct);
    }
}

#[test]
fn a_connection_that_was_idle_before_its_target_was_added_keeps_its_port() {
    let mut site = Site::new();
    site.start(Config::default());
    let direct: Vec<_> = Case::of_pods()
        .map(|case| (case, site.direct(case, PORT)))
        .collect();

    site.node.rewrite_config(site.config(2));
    eventually("the Services are up", || {
        site.node
            .metric("outfall_service_up", &[("service", "case7")])
            == Some(1.0)
    });

    for (case, direct) in &direct {
        flow_steps_aside(&site, *case, direct);
    }
}

#[test]
fn a_host_connection_that_wants_the_port_that_another_was_remapped_to_is_remapped_too() {
    let mut site = Site::new();
    site.start(site.config(1));
    for case in Case::of_pods() {
        let (flow, first) = (site.flow(case), site.direct(case, PORT));

        let second = site.direct(case, first.seen_as.port());

        assert_ne!(second.seen_as, first.seen_as);
        all_work(case, &[&flow, &first, &second]);
    }
}

#[test]
fn a_pod_that_is_masqueraded_to_a_listen_port_gets_its_answers() {
    let mut site = Site::new();
    let elsewhere = site.lab.add_target();
    let dial = |site: &Site, case: Case, port: u16| {
        let (host, address) = site.home(case);
        let from = (address, LISTEN_PORT).into();
        let to = (case.address(&elsewhere), port + case.number).into();
        let connection = Connection::open(case.kind, (host, from), to, (&elsewhere, to));
        (
            case,
            connection.unwrap_or_else(|error| panic!("{case:?}: {error}")),
        )
    };
    let mut direct: Vec<_> = Case::of_pods().map(|case| dial(&site, case, 80)).collect();
    site.start(site.config(1));
    direct.extend(Case::of_pods().map(|case| dial(&site, case, 90)));

    for (case, direct) in &direct {
        assert_eq!(direct.seen_as.port(), LISTEN_PORT);
        all_work(*case, &[direct]);
    }
    assert_eq!(
        site.node.metrics().count("outfall_connections_total", &[]),
        0
    );
}

#[test]
fn without_the_flag_a_host_connection_and_a_flow_get_each_others_packets() {
    let mut site = Site::new();
    site.node.start(site.config(1));
    assert_eq!(site.node.tc_attachments("eth0").len(), 1);
    let mut udp = Case::of_pods().filter(|case| case.kind == Kind::Udp);

    // The flow comes first, and its client gets the answer to the Pod.
    let case = udp.next().unwrap();
    let (client, target) = site.flow(case).sockets();
    let pod = site.pod.bind_udp((case.address(&site.pod), PORT).into());
    pod.send_to(&traffic::seeded_bytes(1, 8), site.target(case))
        .unwrap();
    traffic::expect_datagram(&target, 1, 8).unwrap();
    target.send(&traffic::seeded_bytes(2, 8)).unwrap();
    traffic::expect_datagram(&client, 2, 8).unwrap();

    // The Pod comes first, and a client speaks in its name.
    let case = udp.next().unwrap();
    let (_pod, target) = site.direct(case, PORT).sockets();
    let client = site.lab.client.udp(site.front(case));
    client.send(&traffic::seeded_bytes(3, 8)).unwrap();
    traffic::expect_datagram(&target, 3, 8).unwrap();

    // A flow's SYN gets the Pod's idle connection reset.
    let case = Case::of_pods().next().unwrap();
    let (_pod, target) = site.direct(case, PORT).streams();
    let _client = site.lab.client.begin_connect(site.front(case));
    let error = target.expect_end().unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
}

#[test]
fn flows_and_masquerade_draw_from_one_small_range_at_once() {
    let mut site = Site::new();
    let case = Case::of_pods().next().unwrap();
    let _server = site.lab.target.echo(site.target(case).port());
    site.node.nft(&format!(
        "insert rule inet cni out tcp dport {TARGET_PORT} masquerade to :{PORT}-{} fully-random",
        PORT + 399
    ));
    site.start(site.config(400));
    let load = |to, count| Load {
        count,
        workers: 4,
        ..Load::to(to)
    };
    let (flows, direct) = (load(site.front(case), 600), load(site.target(case), 200));

    let (flows, direct) = std::thread::scope(|scope| {
        let direct = scope.spawn(|| direct.run(&site.pod));
        (flows.run(&site.lab.client), direct.join().unwrap())
    });

    assert_eq!(
        [flows.completed, direct.completed],
        [600, 200],
        "{flows:?} {direct:?}"
    );
}
