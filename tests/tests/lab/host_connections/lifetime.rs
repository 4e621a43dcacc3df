//! Tuples that change hands, and host connections that outlive a proxy.

use std::time::Duration;

use super::*;

fn tcp_cases() -> impl Iterator<Item = Case> {
    Case::all().filter(|case| case.kind == Kind::Tcp)
}

/// Leaves no TIME_WAIT at either end.
fn abort(connection: Connection) {
    let (near, far) = connection.streams();
    near.reset();
    far.expect_end().unwrap_err();
}

#[test]
fn a_closed_flow_frees_its_port_for_a_host_connection_and_the_other_way_round() {
    let mut site = Site::new();
    site.start(site.config(1));
    for case in tcp_cases() {
        abort(site.flow(case));

        let direct = site.direct(case, PORT);
        assert_eq!(direct.seen_as.port(), PORT, "{case:?}");
        all_work(case, &[&direct]);
        abort(direct);

        all_work(case, &[&site.flow(case)]);
    }
}

#[test]
fn closing_a_flow_resets_its_ends_and_spares_the_remapped_host_connection() {
    let mut site = Site::new();
    site.start(site.config(1));
    let pairs: Vec<_> = tcp_cases()
        .map(|case| (case, site.flow(case), site.direct(case, PORT)))
        .collect();

    site.node.cli(&["flows", "--close", "--all"]).success();

    for (case, flow, direct) in pairs {
        for end in <[_; 2]>::from(flow.streams()) {
            let error = end.expect_end().unwrap_err();
            assert_eq!(
                error.kind(),
                std::io::ErrorKind::ConnectionReset,
                "{case:?}"
            );
        }
        all_work(case, &[&direct]);
    }
}

#[test]
fn remapped_host_connections_outlive_a_restart_and_a_growth_of_the_table() {
    let mut site = Site::new();
    site.start(site.config(1).set("limits.flows", 1024));
    let pairs: Vec<_> = Case::all()
        .map(|case| (case, site.flow(case), site.direct(case, PORT)))
        .collect();

    for flows in [1024, 4096] {
        site.node.kill();
        site.start(site.config(1).set("limits.flows", flows));

        assert_eq!(site.node.tc_attachments("eth0").len(), 2);
        for (case, flow, direct) in &pairs {
            all_work(*case, &[flow, direct]);
        }
    }
}

#[test]
fn the_egress_program_goes_with_the_flag_and_with_cleanup() {
    let mut site = Site::new();
    site.start(site.config(1));
    site.node.kill();
    site.node.start(site.config(1));
    assert_eq!(site.node.tc_attachments("eth0").len(), 1);

    site.node.kill();
    site.start(site.config(1));
    assert_eq!(site.node.tc_attachments("eth0").len(), 2);

    site.node.kill();
    site.node.cli(&["cleanup"]).success();
    for interface in ["eth0", site.pod.name()] {
        assert_eq!(site.node.tc_attachments(interface), [""; 0]);
    }
}

#[test]
#[ignore = "waits for over a minute"]
fn full_closed_host_connections_are_swept_and_open_ones_stay() {
    let mut site = Site::new();
    site.start(site.config(1));
    let mut pairs: Vec<_> = tcp_cases()
        .map(|case| (case, site.flow(case), site.direct(case, PORT)))
        .collect();
    // The capacities and value sizes of the maps of host connections and of remapped ports.
    let maps = [(1 << 17, 8), (1 << 15, 4)];
    let counts = || maps.map(|(capacity, size)| raw::count_keys(&site.node, capacity, size));
    assert_eq!(counts(), [4, 4]);

    pairs.drain(..2).for_each(|(_, _, direct)| abort(direct));
    let (near, far) = pairs.pop().unwrap().2.streams();
    drop(near);
    far.finish().unwrap();

    within(Duration::from_secs(100), "three are swept", || {
        (counts() == [1, 1]).then_some(())
    });
    for (case, flow, direct) in &pairs {
        all_work(*case, &[flow, direct]);
    }
}

#[test]
fn a_plain_ingress_qdisc_matters_only_where_filters_hang_on_it() {
    let mut site = Site::new();
    site.node.exec("tc qdisc add dev eth0 ingress");

    site.node
        .launch(Launch::new(site.config(1)).flags(&["--host-network"]));

    let answer = eventually_some("it is ready, or says why not", || {
        let answer = site.node.try_get("/readyz?verbose")?;
        (answer.status == 200 || answer.body.contains("no egress hook")).then_some(answer)
    });
    let filters = site.node.exec("tc filter show dev eth0 ingress");
    assert!(!filters.contains("outfall_egress"), "{filters}");
    assert_eq!(answer.status == 200, filters.is_empty(), "{filters}");
}
