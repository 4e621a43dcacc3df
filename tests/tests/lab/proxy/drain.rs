//! What holds a drain, and how it ends.

use std::{
    io::{Read, Write},
    time::Instant,
};

use outfall_tests::traffic::echo_datagram;

use super::*;

const PROMPTLY: Duration = Duration::from_secs(1);
const QUIET_PERIOD: Duration = Duration::from_millis(500);

/// For scenarios that must not end `idle` however slow the machine is.
fn patient(lab: &Lab) -> Config {
    lab.config().set("drain.giveUpAfter", "1m")
}

#[test]
fn a_drain_holds_while_the_balancer_lists_the_proxy() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let [old, new] = lab.start_proxies(lab.config());
    let hook = begin_drain(&old);

    // Longer than giveUpAfter: with a successor in sight there is no giving up.
    throughout(Duration::from_secs(4), "it holds", || !hook.is_answered());
    await_only(&old, "routed");
    hold(&lab, &old).finish().unwrap();

    lab.balancer.route(&[&new]);
    let withdrawn = Instant::now();
    assert_eq!(report(hook)["outcome"], "safe");
    let took = withdrawn.elapsed();
    assert!(took < QUIET_PERIOD + PROMPTLY, "{took:?}");
    let safe = [("outcome", "safe")];
    assert_eq!(old.metric("outfall_drains_total", &safe), Some(1.0));
}

#[test]
fn a_drain_holds_while_one_connection_is_open_and_ends_promptly_after_it() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let [old, new] = lab.start_proxies(lab.config());
    let held = hold(&lab, &old);
    lab.balancer.route(&[&new]);

    let hook = begin_drain(&old);
    await_only(&old, "connections");
    throughout(LONG_ENOUGH, "it holds", || !hook.is_answered());
    held.echo(2, 100_000).unwrap();

    held.finish().unwrap();
    let closed = Instant::now();
    assert_eq!(report(hook)["outcome"], "safe");
    assert!(closed.elapsed() < PROMPTLY, "{:?}", closed.elapsed());
}

#[test]
fn a_drain_holds_while_a_late_node_still_sends_new_connections() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let [old, new] = lab.start_proxies(patient(&lab).set("drain.quietPeriod", "1s"));
    lab.balancer.route(&[&old]);
    lab.balancer.route_for(Scope::Proxies, &[&new]);

    let hook = begin_drain(&old);
    throughout(2 * LONG_ENOUGH, "it holds", || {
        lab.client.connect(lab.front()).finish().unwrap();
        !hook.is_answered()
    });
    lab.balancer.route(&[&new]);
    assert_eq!(report(hook)["outcome"], "safe");
}

#[test]
fn a_busy_udp_flow_holds_a_drain_and_is_shed_to_the_successor() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let [old, new] = lab.start_proxies(patient(&lab));
    let socket = lab.client.udp(old.at(LISTEN_PORT));
    echo_datagram(&socket, 1, 100).unwrap();
    lab.balancer.route(&[&new]);

    let hook = begin_drain(&old);
    eventually("the proxy asks for the flow to be moved", || {
        echo_datagram(&socket, 1, 100).unwrap();
        old.get("/servingz/udp").status == 503
    });
    assert!(!hook.is_answered());
    assert_eq!(report(hook)["outcome"], "safe");
}

#[track_caller]
fn assert_idle(hook: Call) {
    let report = report(hook);
    assert_eq!(report["outcome"], "idle", "{report}");
    assert_eq!(report["open"][0]["service"], "echo", "{report}");
}

#[test]
fn the_last_replica_keeps_serving_and_ends_idle() {
    let lab = Lab::new();
    let [only] = lab.start_proxies(lab.config());
    let hook = begin_drain(&only);
    throughout(LONG_ENOUGH, "it serves", || {
        only.get("/servingz").status == 200
    });
    assert_idle(hook);
}

#[test]
fn all_replicas_at_once_end_idle() {
    let lab = Lab::new();
    let proxies: [_; 3] = lab.start_proxies(lab.config());
    for hook in proxies.each_ref().map(begin_drain) {
        assert_idle(hook);
    }
}

#[test]
fn a_health_url_that_hangs_refuses_or_lacks_the_header_ends_idle() {
    let lab = Lab::new();
    let (never_answers, drops, refuses, anonymous) = (81, 82, 83, 84);
    let _accepting = lab.target.listen(never_answers);
    lab.target.silence(drops);
    let reply = Behaviour::Reply("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
    let _server = lab.target.serve(anonymous, reply);

    let proxies = [never_answers, drops, refuses, anonymous].map(|port| {
        let url = format!("http://{}/healthz", lab.target.at(port));
        lab.start_proxy(lab.config().set("services.0.healthCheck", url))
    });
    for hook in proxies.each_ref().map(begin_drain) {
        assert_idle(hook);
    }
}

#[test]
fn a_cancel_answers_the_waiting_and_goes_back_to_serving() {
    let lab = Lab::new();
    let [old, new] = lab.start_proxies(patient(&lab));
    assert_eq!(old.request("DELETE", "/drain").status, 409);
    let hook = begin_drain(&old);
    eventually_eq("it hands over", 503, || old.get("/servingz").status);
    assert_eq!(old.get("/healthz").header("Outfall-Draining"), Some("true"));

    assert_eq!(old.request("DELETE", "/drain").status, 200);
    assert_eq!(report(hook)["outcome"], "cancelled");
    for path in ["/readyz", "/servingz", "/healthz"] {
        let answer = old.get(path);
        assert_eq!(
            (answer.status, answer.header("Outfall-Draining")),
            (200, None)
        );
    }
    assert_eq!(old.metric("outfall_draining", &[]), Some(0.0));

    lab.balancer.route(&[&new]);
    assert_eq!(report(begin_drain(&old))["outcome"], "safe");
}

#[test]
fn close_idle_after_resets_idle_connections_once_routing_has_left_and_spares_busy_ones() {
    let lab = Lab::new();
    let target = lab.target.listen(TARGET_PORT);
    let [old, new] = lab.start_proxies(patient(&lab).set("drain.closeIdleAfter", "1s"));
    let pair = || (lab.client.connect(old.at(LISTEN_PORT)), target.accept().0);
    let (idle, busy) = (pair(), pair());
    let talk = || {
        busy.0.send_seeded(1, 10).unwrap();
        busy.1.expect_seeded(1, 10).unwrap();
    };

    let hook = begin_drain(&old);
    throughout(LONG_ENOUGH, "nothing is reset while routed", || {
        talk();
        !was_reset(&idle.0)
    });
    lab.balancer.route(&[&new]);
    for end in [&idle.0, &idle.1] {
        eventually("the idle connection is reset", || {
            talk();
            was_reset(end)
        });
    }
    throughout(LONG_ENOUGH, "the busy one holds the drain", || {
        talk();
        !hook.is_answered()
    });

    let report = report(hook);
    assert_eq!(report["outcome"], "safe");
    assert_eq!(report["closedIdle"], 2);
}

#[test]
fn another_listen_port_changes_nothing_about_the_drain() {
    let lab = Lab::new();
    let config = patient(&lab).set("services.0.healthCheck", lab.balancer.health_url(8123));
    let [old, new] = lab.start_proxies(Launch::new(config).listen(8123));
    assert!(lab.client.try_connect(old.at(HTTP_PORT)).is_err());

    let hook = old.spawn_cli(&["drain", "--json"]);
    await_only(&old, "routed");
    throughout(LONG_ENOUGH, "it holds", || hook.is_running());
    lab.balancer.route(&[&new]);
    assert_eq!(hook.wait().json()["outcome"], "safe");
}

#[test]
fn a_caller_that_hangs_up_cancels_nothing_and_a_second_joins_the_same_drain() {
    let lab = Lab::new();
    let [old, new] = lab.start_proxies(patient(&lab));
    drop(begin_drain(&old));
    throughout(LONG_ENOUGH, "it drains", || {
        old.get("/readyz").status == 503
    });

    let second = lab.node().call("GET", old.http_address(), "/preshutdown");
    lab.balancer.route(&[&new]);
    let report = report(second.unwrap());
    assert_eq!(report["outcome"], "safe");
    assert_eq!(report["dryRun"], false);
    assert!(report["durationSeconds"].as_f64().unwrap() > LONG_ENOUGH.as_secs_f64());
    assert_eq!(old.metric("outfall_drains_total", &[]), Some(1.0));
}

#[test]
fn open_probe_and_scrape_connections_hold_no_drain() {
    let lab = Lab::new();
    let [old, new] = lab.start_proxies(patient(&lab));
    lab.balancer.route(&[&new]);
    let kept_alive = ["/healthz", "/metrics"].map(|path| {
        let mut stream = lab.client.connect(old.http_address());
        write!(stream, "GET {path} HTTP/1.1\r\nHost: proxy\r\n\r\n").unwrap();
        stream.read_exact(&mut [0; 12]).unwrap();
        stream
    });

    assert_eq!(report(begin_drain(&old))["outcome"], "safe");
    assert_eq!(old.metric("outfall_connections_total", &[]), Some(0.0));
    let established = old.exec("ss -Htn state established");
    for stream in kept_alive {
        let client = format!(":{}", stream.local_addr().unwrap().port());
        assert!(established.contains(&client), "{established}");
    }
}

#[test]
fn a_workload_that_calls_preshutdown_only_observes() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let [old, new] = lab.start_proxies(patient(&lab).set("drain.closeIdleAfter", "100ms"));
    let held = hold(&lab, &old);
    lab.balancer.route(&[&new]);

    let call = lab.client.call("GET", old.http_address(), "/preshutdown");
    let call = call.unwrap();
    throughout(LONG_ENOUGH, "nothing changes", || {
        old.get("/readyz").status == 200 && !call.is_answered() && !was_reset(&held)
    });
    held.finish().unwrap();
    let report = report(call);
    assert_eq!(report["outcome"], "safe");
    assert_eq!(report["dryRun"], true);
    assert_eq!(old.metric("outfall_drains_total", &[]), Some(0.0));
}
