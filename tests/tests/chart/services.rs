//! Services and their ports.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::helm::{entry, render};

/// Each Service's listen port, which its Service and the config must agree on.
fn listen_ports(entries: &[Value]) -> BTreeMap<String, u64> {
    let rendered = render(json!({"services": entries}));
    let config = rendered.config();
    let port_of = |service: &Value| {
        let name = service["name"].as_str().unwrap();
        let port = &service["ports"][0]["listenPort"];
        assert_eq!(
            &rendered.service(name)["spec"]["ports"][0]["targetPort"],
            port
        );
        (name.to_owned(), port.as_u64().unwrap())
    };
    let services = config["services"].as_array().unwrap();
    assert_eq!(services.len(), entries.len());
    services.iter().map(port_of).collect()
}

#[test]
fn listen_ports_stay_when_other_entries_come_go_and_move() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut entries: Vec<_> = (0..40)
        .map(|n| entry(&format!("s{n}"), random.u16(1..)))
        .collect();
    let all = listen_ports(&entries);
    assert!(all.values().all(|port| (10_000..30_000).contains(port)));
    for _ in 0..4 {
        random.shuffle(&mut entries);
        for (name, port) in listen_ports(&entries[..random.usize(1..40)]) {
            assert_eq!(port, all[&name], "{name}");
        }
    }
}

#[test]
fn a_listen_port_is_the_same_in_every_version_whatever_the_target() {
    let moved = json!({
        "name": "db", "target": "db.example.com", "ports": [{"port": 5432, "targetPort": 1}],
    });
    for entry in [entry("db", 5432), moved] {
        // 10000, and the first four bytes of the SHA-256 of "db:5432" modulo 20000.
        assert_eq!(listen_ports(&[entry])["db"], 13772);
    }
}

#[test]
fn of_two_that_derive_one_listen_port_neither_gets_it_in_either_order() {
    let mut entries = [entry("db", 5432), entry("db3949", 5432), entry("mail", 25)];
    let mail = listen_ports(&entries[2..])["mail"];
    for _ in 0..2 {
        let ports = listen_ports(&entries);
        assert_eq!(
            (ports["db"], ports["db3949"], ports["mail"]),
            (62842, 64832, mail)
        );
        entries.reverse();
    }
}

#[test]
fn tcp_and_udp_share_a_number() {
    let mut dns = entry("dns", 53);
    dns["ports"] = json!([
        {"port": 53, "listenPort": 1053},
        {"port": 53, "listenPort": 1053, "protocol": "udp"},
    ]);
    assert_eq!(
        render(json!({"services": [dns]})).service("dns")["spec"]["ports"],
        json!([
            {"name": "tcp-53", "protocol": "TCP", "port": 53, "targetPort": 1053},
            {"name": "udp-53", "protocol": "UDP", "port": 53, "targetPort": 1053},
            {"name": "health", "protocol": "TCP", "port": 9002, "targetPort": "outfall-checks"},
        ])
    );
}

#[test]
fn the_health_port_steps_aside_for_the_services_own() {
    let mut busy = entry("busy", 1);
    busy["ports"] = json!([{"port": 9003}, {"port": 9002}]);
    let rendered = render(json!({"services": [busy]}));
    assert_eq!(rendered.service("busy")["spec"]["ports"][2]["port"], 9004);
    assert_eq!(
        rendered.config()["services"][0]["healthCheck"],
        "http://busy.egress.svc:9004/healthz"
    );
}

#[test]
fn an_entry_overrides_the_options_of_all_services_for_itself_alone() {
    let mut six = entry("six", 80);
    six["service"] = json!({"ipFamilyPolicy": "SingleStack", "ipFamilies": ["IPv6"]});
    let rendered = render(json!({
        "services": [six, entry("both", 80)],
        "service": {"trafficDistribution": "PreferSameNode"},
    }));
    let options = |name| {
        let spec = &rendered.service(name)["spec"];
        json!([
            spec["ipFamilyPolicy"],
            spec["ipFamilies"],
            spec["trafficDistribution"]
        ])
    };
    assert_eq!(
        options("six"),
        json!(["SingleStack", ["IPv6"], "PreferSameNode"])
    );
    assert_eq!(
        options("both"),
        json!(["PreferDualStack", null, "PreferSameNode"])
    );
}

#[test]
fn a_users_labels_cannot_take_the_pods_out_of_a_service() {
    let labels = json!({"app.kubernetes.io/component": "mine", "team": "net"});
    let values = json!({"services": [entry("db", 1)], "podLabels": labels, "commonLabels": labels});
    let rendered = render(values);
    let labels = &rendered.pod()["metadata"]["labels"];
    let selector = &rendered.service("db")["spec"]["selector"];
    assert_eq!(labels["team"], "net");
    assert_eq!(selector["app.kubernetes.io/component"], "proxy");
    for (key, value) in selector.as_object().unwrap() {
        assert_eq!(&labels[key], value);
    }
}
