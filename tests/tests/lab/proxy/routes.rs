//! What the routes say, and to whom.

use std::net::{Ipv6Addr, SocketAddr};

use super::*;

#[test]
fn every_answer_names_the_pod_in_both_families() {
    let lab = Lab::wired(Wiring {
        dual_stack: true,
        ..Wiring::default()
    });
    let proxy = lab.start_proxy(lab.config());
    let (v4, v6) = (proxy.address().to_string(), proxy.address6().to_string());
    for at in [proxy.http_address(), (proxy.address6(), HTTP_PORT).into()] {
        for (method, path, status) in [
            ("GET", "/healthz", 200),
            ("HEAD", "/livez", 200),
            ("GET", "/metrics", 200),
            ("GET", "/flows?limit=many", 400),
            ("POST", "/drain", 403),
            ("GET", "/nothing", 404),
            ("PUT", "/readyz", 405),
        ] {
            let answer = lab.client.http(method, at, path);
            assert_eq!(answer.status, status, "{method} {path}");
            assert_eq!(answer.header("Pod-IPv4"), Some(&*v4));
            assert_eq!(answer.header("Pod-IPv6"), Some(&*v6));
        }
    }
    let loopback = SocketAddr::from((Ipv6Addr::LOCALHOST, HTTP_PORT));
    assert_eq!(proxy.http("POST", loopback, "/drain").status, 202);
}

#[test]
fn checks_can_be_listed_excluded_and_asked_one_by_one() {
    let lab = Lab::new();
    let proxy = lab.start_proxy(lab.config());
    assert_eq!(proxy.get("/readyz").body, "ok");
    assert!(proxy.get("/readyz?verbose").body.contains("[+]drain ok"));

    proxy.request("POST", "/drain");
    assert!(proxy.get("/readyz").body.contains("[-]drain failed"));
    let paths = ["?exclude=drain", "/dataplane", "/drain", "/other"];
    let statuses = paths.map(|rest| proxy.get(&format!("/readyz{rest}")).status);
    assert_eq!(statuses, [200, 200, 503, 404]);
}

#[test]
fn only_loopback_may_change_anything() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(lab.config());
    let held = hold(&lab, &proxy);
    let remote = |method, path| lab.client.http(method, proxy.http_address(), path).status;

    assert_eq!(remote("POST", "/drain"), 403);
    assert_eq!(remote("DELETE", "/flows?service=echo"), 403);
    assert_eq!(proxy.request("DELETE", "/flows").status, 400);
    assert_eq!(proxy.get("/readyz").status, 200);
    held.echo(2, 100).unwrap();

    assert_eq!(proxy.request("POST", "/drain").status, 202);
    assert_eq!(remote("DELETE", "/drain"), 403);
    assert_eq!(proxy.get("/readyz").status, 503);
}

#[test]
fn only_loopback_learns_of_targets_and_clients_even_from_errors() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let unrouted = Service::new("lost", "192.0.2.77").tcp(11_000, 1);
    let config = lab.config().service(unrouted);
    let proxy = lab.start_proxy(&config);
    let held = hold(&lab, &proxy);
    proxy.ip("route add unreachable 192.0.2.77");
    proxy.rewrite_config(config.set("services.1.target", "192.0.2.88:80"));
    eventually("both troubles show", || {
        let status = proxy.status();
        status["config"]["error"].is_string() && status["services"][1]["state"] == "down"
    });
    proxy.request("POST", "/drain");

    let paths = ["/status", "/flows", "/drain", "/metrics", "/readyz?verbose"];
    let remote = |path| lab.client.http("GET", proxy.http_address(), path);
    let to_anyone = paths.map(|path| remote(path).body).concat();
    let to_loopback = paths.map(|path| proxy.get(path).body).concat();
    let ends =
        [lab.target.address(), held.local_addr().unwrap().ip()].map(|address| address.to_string());
    for secret in [&*ends[0], &*ends[1], "192.0.2.77", "192.0.2.88"] {
        assert!(to_loopback.contains(secret), "{secret}: {to_loopback}");
        assert!(!to_anyone.contains(secret), "{secret}: {to_anyone}");
    }
    assert_eq!(remote("/flows").json()["total"], 1);
    assert_eq!(remote("/flows?client=10.0.0.0/8").status, 403);
}

#[test]
fn a_scrape_has_every_metric_and_escapes_names() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let barred = lab.service("barred").tcp(11_000, 1);
    let config = (lab.config().set("services.0.name", r#"a"b\c"#))
        .service(barred.set("allowFrom", vec!["192.0.2.0/24"]))
        .service(lab.service("closed").tcp(11_001, 1));
    let proxy = lab.start_proxy(config);
    let _held = hold(&lab, &proxy);
    let _turned_away = lab.client.begin_connect(proxy.at(11_000));
    assert!(lab.client.try_connect(proxy.at(11_001)).is_err());
    proxy.request("POST", "/drain");
    eventually("the drain has counted", || {
        let open = [("reason", "connections")];
        proxy.metric("outfall_drain_waiting", &open).is_some()
    });

    let metrics = proxy.metrics();
    let odd = ("service", r#"a\"b\\c"#);
    let refused = [("service", "closed"), ("reason", "refused")];
    for (name, labels, value) in [
        ("connections_active", &[odd, ("protocol", "tcp")][..], 1),
        ("connections_total", &[odd], 1),
        ("flows_expired_total", &[odd], 0),
        ("connect_failures_total", &refused, 1),
        ("service_up", &[odd], 1),
        ("flows", &[], 1),
        ("flows_capacity", &[], 262_144),
        ("draining", &[], 1),
        ("drain_waiting", &[odd, ("reason", "connections")], 1),
        ("drains_total", &[("outcome", "deadline")], 0),
        ("config_reloads_total", &[], 0),
        ("build_info", &[("version", env!("CARGO_PKG_VERSION"))], 1),
    ] {
        let found = metrics.count(&format!("outfall_{name}"), labels);
        assert_eq!(found, value, "{name}");
    }
    for (name, labels) in [
        ("packets_total", &[odd, ("direction", "to_target")][..]),
        ("bytes_total", &[odd, ("direction", "to_client")]),
        ("drops_total", &[("service", "barred")]),
        ("drain_duration_seconds", &[]),
    ] {
        let found = metrics.get(&format!("outfall_{name}"), labels);
        assert!(found > Some(0.0), "{name}");
    }
    let ports = metrics.get("outfall_source_ports_used_ratio", &[odd]);
    assert!(ports.is_some_and(|ratio| (0.0..0.01).contains(&ratio)));
    assert!(metrics.0.contains("# TYPE outfall_drops_total counter\n"));
}
