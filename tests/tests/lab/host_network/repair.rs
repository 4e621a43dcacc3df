//! The pair, rules and routes are mended, and leave no trace.

use std::time::{Duration, Instant};

use nix::{time::ClockId, unistd::Pid};
use outfall_tests::{Load, Signal, throughout};

use super::*;

/// Once the kernel has finished bringing up what the test made.
fn settled_state(node: &Netns) -> Vec<String> {
    eventually("every link has its link-local address", || {
        let links = node.exec("ip -brief address");
        links
            .lines()
            .skip(1)
            .all(|line| line.contains(" UP ") && line.contains("fe80:"))
    });
    node.network_state()
}

#[test]
fn an_exit_and_a_cleanup_leave_the_node_as_it_was() {
    let mut site = Site::new();
    site.node
        .ip("rule add priority 0 fwmark 7 lookup 7\nrule add priority 9 lookup 9");
    let before = settled_state(&site.node);

    site.start(site.config());
    site.assert_all_are_served();
    let rules = site.node.exec("ip rule");
    assert!(rules.find("lookup local") < rules.find("fwmark"), "{rules}");
    site.node.signal(Signal::SIGTERM);
    assert!(site.node.wait_for_exit().success());
    assert_eq!(site.node.network_state(), before);

    site.start(site.config());
    site.node.kill();
    assert_ne!(site.node.network_state(), before);
    assert!(site.node.cli(&["cleanup"]).status.success());
    assert_eq!(site.node.network_state(), before);
}

#[test]
fn whatever_is_taken_away_is_put_back() {
    let site = Site::started();
    let held = site.connect_all(LISTEN_PORT);
    let state = || {
        let mut lines = site.node.network_state();
        lines.retain(|line| line.contains("outfall") || line.contains("lookup"));
        lines.sort();
        lines
    };
    eventually("both ends are up", || {
        state().concat().matches(" UP ").count() == 4
    });
    let whole = state();

    for harm in [
        "ip rule del priority 0 iif outfall-hook",
        "ip -6 rule del priority 0 ipproto 6",
        "ip route flush table 262209537",
        "ip address flush dev outfall-node",
        "ip link set outfall-hook down",
        "ip link del outfall-node",
    ] {
        site.node.exec(harm);
        eventually(harm, || {
            let links = site.node.exec("ip -brief link");
            links
                .lines()
                .filter(|link| link.starts_with("outfall") && link.contains(" UP "))
                .count()
                == 2
        });
        eventually_eq(harm, whole.clone(), state);
        assert_all_echo(&held);
        site.connect_all(LISTEN_PORT);
    }
    let setting = "ipv4/conf/outfall-node/rp_filter";
    site.node.set_sysctl(setting, "1");
    eventually_eq("rp_filter is loose again", "2".to_owned(), || {
        site.node.sysctl(setting)
    });
}

#[test]
fn anothers_interface_of_the_same_name_is_left_alone() {
    let mut site = Site::new();
    site.node
        .ip(&format!("link add {FAR_END} type veth peer name theirs"));

    site.node.launch(on_host(site.config()));

    eventually("the proxy says why it is not ready", || {
        let answer = site.node.try_get("/readyz?verbose");
        answer.is_some_and(|answer| answer.status == 503 && answer.body.contains("rename it"))
    });
    site.node.kill();
    assert!(site.node.cli(&["cleanup"]).status.success());
    site.node.ip("link del theirs");
}

#[test]
#[ignore = "a long run"]
fn full_five_hundred_pods_come_and_go_under_load() {
    let site = Site::started();
    let pods = Netns::create();
    // A fast machine opens more connections in this time than the client has ports.
    site.pod.set_sysctl("ipv4/tcp_max_tw_buckets", "0");
    let load = Load::to(site.lab.front()).start(&site.pod);
    let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(site.node.process().id().cast_signed()));
    let cpu_time = || Duration::from(clock.and_then(ClockId::now).unwrap());
    let (start, idle) = (Instant::now(), cpu_time());

    for number in 0..500 {
        site.node
            .veth(&format!("pod{number}"), &pods, &format!("eth{number}"));
    }
    let (took, cpu) = (start.elapsed(), cpu_time() - idle);
    eprintln!("500 links came in {took:.1?}, which cost the proxy {cpu:.1?}");
    assert!(site.node.tc_attachments("pod0").is_empty());
    let (period, busy) = (Duration::from_secs(5), cpu_time());
    throughout(period, "the proxy runs", || site.node.is_running());
    eprintln!("{period:?} beside them cost it {:.1?}", cpu_time() - busy);
    for number in 0..500 {
        site.node.ip(&format!("link del pod{number}"));
    }

    let stats = load.stop();
    assert!(stats.completed > 0 && stats.lost == 0, "{stats:?}");
}
