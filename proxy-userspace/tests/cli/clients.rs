use std::sync::{Mutex, mpsc};

use serde_json::{Value, json};

use crate::{closed_pipe, closed_port, exits, outfall, stand_in::StandIn};

fn no_nodes() -> Value {
    let none = json!({"count": 0, "names": []});
    json!({"confirmed": none, "awaited": none, "unconfirmed": none})
}

fn report(outcome: &str) -> Value {
    json!({
        "outcome": outcome, "dryRun": false, "durationSeconds": 1.5, "open": [], "omitted": 0,
        "nodes": no_nodes(), "witnessCalls": 0, "probes": 0, "closedIdle": 0,
    })
}

pub fn status() -> Value {
    let both = json!({"toTarget": 1500, "toClient": 7});
    json!({
        "version": "1.0", "uptimeSeconds": 61.0, "podIps": ["192.0.2.1"], "ready": true,
        "config": {"hash": "abc", "error": "f:3: unknown key"},
        "dataplane": {"interfaces": ["eth0"], "flows": null, "capacity": 16},
        "services": [{
            "name": "db", "state": "down", "detail": "no route", "target": "db.example",
            "ports": [{"protocol": "TCP", "listenPort": 1, "targetPort": 2}],
            "active": {"tcp": 3, "udp": 4}, "opened": {"tcp": 5, "udp": 6},
            "packets": both, "bytes": both, "drops": 8, "connectFailures": 9,
        }],
        "drain": {"draining": false},
    })
}

/// The text with each run of white space made one space.
fn words(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn status_shows_the_counts_and_every_trouble() {
    let gateway = StandIn::always(200, status());
    let text = words(&exits(0, &mut gateway.outfall(&["status"])).0);
    for part in [
        "db down 1->2/TCP db.example 3 4 11 9 8 1.5 kB 7 B",
        "db: no route",
        "f:3: unknown key",
        "unknown of 16 flows",
    ] {
        assert!(text.contains(part), "{part} in {text}");
    }
    let (json, _) = exits(0, &mut gateway.outfall(&["status", "--json"]));
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), status());
}

#[test]
fn a_watch_ends_when_its_reader_has_gone() {
    let gateway = StandIn::always(200, status());
    exits(
        0,
        gateway
            .outfall(&["status", "--watch"])
            .stdout(closed_pipe()),
    );
}

#[test]
fn the_hook_finds_the_gateway_by_its_listen_variable() {
    let gateway = StandIn::always(200, report("safe"));
    let listen = format!("[::]:{}", gateway.address.port());
    exits(0, outfall(&["drain"]).env("OUTFALL_LISTEN", listen));
    assert!(gateway.requests().contains(&"POST /drain?wait".to_owned()));
}

#[test]
fn a_drain_succeeds_only_when_safe_or_idle() {
    for (outcome, status) in [("safe", 0), ("idle", 0), ("deadline", 1), ("cancelled", 1)] {
        let gateway = StandIn::always(200, report(outcome));
        let (stdout, _) = exits(status, &mut gateway.outfall(&["drain"]));
        assert!(
            stdout.starts_with(&format!("{outcome} after 1.5s")),
            "{stdout}"
        );
    }
}

#[test]
fn a_dry_run_shows_each_wait_once_and_only_reads() {
    let (polled, polls) = mpsc::channel();
    let polls = Mutex::new(polls);
    let gateway = StandIn::new(move |request| {
        if request == "GET /preshutdown?observe" {
            polls.lock().unwrap().iter().nth(2);
            return (200, report("safe"));
        }
        polled.send(()).unwrap();
        let wait = json!({"service": "db", "reason": "connections", "detail": "3 are open"});
        let progress = json!({"elapsedSeconds": 1, "remainingSeconds": 9, "waiting": [wait], "nodes": no_nodes()});
        (200, json!({"draining": false, "dryRun": progress}))
    });
    let (stdout, stderr) = exits(0, &mut gateway.outfall(&["drain", "--dry-run", "--json"]));
    assert_eq!(
        serde_json::from_str::<Value>(&stdout).unwrap()["outcome"],
        "safe"
    );
    assert_eq!(
        stderr.matches("db: connections: 3 are open").count(),
        1,
        "{stderr}"
    );
    assert!(
        gateway
            .requests()
            .iter()
            .all(|request| request.starts_with("GET"))
    );
}

#[test]
fn a_refusal_exits_1_with_the_gateways_reason() {
    let gateway = StandIn::always(409, json!({"error": "no drain to cancel"}));
    let (_, stderr) = exits(1, &mut gateway.outfall(&["drain", "--cancel"]));
    assert!(stderr.contains("no drain to cancel"), "{stderr}");
    assert_eq!(gateway.requests(), ["DELETE /drain"]);
}

#[test]
fn a_port_with_no_gateway_exits_1_and_is_named() {
    let (_held, closed) = closed_port();
    let stranger = StandIn::always(200, json!("hello"));
    for address in [closed, stranger.address] {
        let address = address.to_string();
        let (_, stderr) = exits(1, &mut outfall(&["drain", "--address", &address]));
        assert!(stderr.contains(&address), "{stderr}");
    }
}

#[test]
fn flows_passes_its_filters_on_and_says_what_it_left_out() {
    let flow = json!({
        "service": "a&b", "protocol": "TCP", "state": "half-closed", "client": "10.0.0.1:1",
        "listen": "10.0.0.2:2", "source": "10.0.0.2:3", "target": "10.0.0.4:4", "ageSeconds": 90,
        "silentSeconds": 1, "idleSeconds": 2, "bytes": {"toTarget": 5, "toClient": 6},
    });
    let gateway = StandIn::always(200, json!({"flows": [flow], "total": 4}));
    let args = ["flows", "--service=a&b", "--client=10.0.0.1", "--limit=1"];
    let text = words(&exits(0, &mut gateway.outfall(&args)).0);
    let end =
        "a&b TCP half-closed 10.0.0.1:1 10.0.0.2:3 10.0.0.4:4 1m30s 2.0s 5 B 6 B 4 flows, 1 listed";
    assert!(text.ends_with(end), "{text}");
    assert_eq!(
        gateway.requests(),
        ["GET /flows?service=a%26b&client=10.0.0.1%2F32&limit=1"]
    );
}

#[test]
fn closing_flows_needs_a_filter_or_all() {
    let gateway = StandIn::always(200, json!({"flows": [], "total": 2}));
    exits(2, &mut gateway.outfall(&["flows", "--close"]));
    exits(2, &mut gateway.outfall(&["flows", "--close", "--service="]));
    exits(
        2,
        &mut gateway.outfall(&["flows", "--close", "--all", "--service=db"]),
    );
    assert_eq!(gateway.requests(), [""; 0]);
    let (stdout, _) = exits(0, &mut gateway.outfall(&["flows", "--close", "--all"]));
    assert!(stdout.starts_with("4 flows closed"), "{stdout}");
    let closed =
        ["0.0.0.0%2F0", "%3A%3A%2F0"].map(|net| format!("DELETE /flows?client={net}&limit=1000"));
    assert_eq!(gateway.requests(), closed);
}

fn floating() -> Value {
    json!({
        "addresses": ["192.0.2.50", "2001:db8::50"], "member": "192.0.2.11", "role": "standby",
        "owner": "192.0.2.12", "standby": "192.0.2.11", "inSync": true, "announced": true,
        "epoch": 7, "flows": 3, "replicationLagSeconds": 0.0025, "moves": {"election": 1},
        "rejected": {"key": 4, "replay": 0}, "problem": "the key file is gone",
    })
}

#[test]
fn status_shows_the_owner_and_the_standby_of_floating_addresses() {
    let mut status = status();
    status["floating"] = floating();
    let text = words(&exits(0, &mut StandIn::always(200, status).outfall(&["status"])).0);
    let expected = "Floating: 192.0.2.50, 2001:db8::50 this proxy: 192.0.2.11, standby, with 3 flows \
                    owner: 192.0.2.12 standby: 192.0.2.11, in sync, lag 2.5ms rejected: 4 (key) \
                    problem: the key file is gone Drain:";
    assert!(text.contains(expected), "{text}");
}

#[test]
fn a_move_names_the_new_owner() {
    let gateway = StandIn::always(200, floating());
    let (text, _) = exits(0, &mut gateway.outfall(&["move"]));
    assert_eq!(text, "192.0.2.12 now owns 192.0.2.50, 2001:db8::50\n");
    let (json, _) = exits(
        0,
        &mut gateway.outfall(&["move", "--json", "--to=192.0.2.12"]),
    );
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), floating());
    assert_eq!(
        gateway.requests(),
        ["POST /move", "POST /move?to=192.0.2.12"]
    );
}

#[test]
fn a_refused_move_exits_1_and_one_to_a_name_exits_2() {
    let gateway = StandIn::always(409, json!({"error": "no other member can take over"}));
    let (_, stderr) = exits(2, &mut gateway.outfall(&["move", "--to=node-2"]));
    assert!(stderr.contains("as floating.members does"), "{stderr}");
    let (_, stderr) = exits(1, &mut gateway.outfall(&["move"]));
    assert!(stderr.contains("no other member can take over"), "{stderr}");
}

#[test]
fn a_drain_says_how_many_flows_moved() {
    let mut report = report("safe");
    report["movedFlows"] = json!(12);
    let (text, _) = exits(0, &mut StandIn::always(200, report).outfall(&["drain"]));
    assert!(text.contains("\n  moved 12 flows"), "{text}");
}
