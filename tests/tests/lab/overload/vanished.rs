//! Flows whose ends went away and said nothing.

use std::net::Shutdown;

use outfall_tests::{http::Call, traffic::talk};
use socket2::SockRef;

use super::*;

fn patient(lab: &Lab) -> Config {
    lab.config().set("drain.giveUpAfter", "1m")
}

/// Takes `old` out of the balancer, and drains it as the `exec` hook does.
fn drain(lab: &Lab, [old, new]: &[Proxy; 2]) -> Call {
    lab.balancer.route(&[new]);
    old.begin("POST", "/drain?wait")
}

#[test]
fn a_new_connection_on_a_vanished_ones_tuple_counts_as_new_and_is_spared_while_busy() {
    const IDLE: Duration = Duration::from_secs(3);
    let lab = Lab::new();
    let target = lab.target.listen(TARGET_PORT);
    let proxies = lab.start_proxies(patient(&lab).set("drain.closeIdleAfter", "3s"));
    let (from, front) = (lab.client.at(20_000), proxies[0].at(LISTEN_PORT));
    let connect = || {
        // A child that another thread has just forked may hold the last socket for a moment.
        let near = eventually_some("it connects", || lab.client.connect_from(from, front).ok());
        (near, target.accept().0)
    };
    let (near, far) = connect();
    talk(&near, &far);
    near.vanish();
    far.vanish();
    // Initial sequence numbers follow a clock, which takes them out of the old window meanwhile.
    thread::sleep(Duration::from_secs(1));

    let (near, far) = connect();
    let hook = drain(&lab, &proxies);

    throughout(2 * IDLE, "the busy connection holds the drain", || {
        talk(&near, &far);
        talk(&far, &near);
        !hook.is_answered()
    });
    let opened = proxies[0].metrics().count("outfall_connections_total", &[]);
    assert_eq!((opened, proxies[0].active("echo")), (2, 1));
    drop(far);
    near.finish().unwrap();
    let report = hook.response().json();
    assert_eq!(report["outcome"], "safe");
    assert_eq!(report["closedIdle"], 0);
}

#[test]
fn a_half_closed_flow_ends_by_its_timeout_unless_it_carries_data() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let lab = Lab::new();
    let target = lab.target.listen(TARGET_PORT);
    let proxies = lab.start_proxies(patient(&lab).set("timeouts.tcpHalfClosed", "2s"));
    let old = &proxies[0];
    let pair = || (lab.client.connect(old.at(LISTEN_PORT)), target.accept().0);
    let half_close = |(closing, open): (TcpStream, TcpStream)| {
        closing.shutdown(Shutdown::Write).unwrap();
        open.expect_end().unwrap();
        // A FIN that had to be repeated would draw a RST from an end that has vanished.
        SockRef::from(&open).set_tcp_quickack(true).unwrap();
        (closing, open)
    };
    let by_target = |(near, far)| half_close((far, near));
    let silent = pair();
    let busy = [by_target(pair()), half_close(pair())];
    let keep_busy = || busy.iter().for_each(|(closed, open)| talk(open, closed));
    let start = Instant::now();
    let _abandoned = [by_target(pair()), half_close(pair())].map(|(closed, open)| {
        open.vanish();
        closed
    });
    let hook = drain(&lab, &proxies);

    eventually_eq("the abandoned flows have ended", 3, || {
        keep_busy();
        old.active("echo")
    });
    assert!(start.elapsed() >= TIMEOUT, "too early");
    throughout(TIMEOUT, "the others stay", || {
        keep_busy();
        old.active("echo") == 3
    });
    assert_eq!(old.metrics().count("outfall_flows_expired_total", &[]), 2);
    talk(&silent.0, &silent.1);
    drop((silent, busy));
    assert_eq!(hook.response().json()["outcome"], "safe");
}

#[test]
fn half_closed_flows_get_two_minutes_by_default() {
    let lab = Lab::new();
    let (pod, file) = (lab.add_proxy(), tempfile::NamedTempFile::new().unwrap());
    let understood = |config: Config| {
        std::fs::write(&file, config.to_string()).unwrap();
        pod.cli(&["check-config", "--json", file.path().to_str().unwrap()])
            .json()
    };
    let with = |timeout| understood(lab.config().set("timeouts.tcpHalfClosed", timeout));
    assert_eq!(with("2m"), understood(lab.config()));
    assert_ne!(with("3m"), understood(lab.config()));
}
