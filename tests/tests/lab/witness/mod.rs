//! `outfall witness` by itself, among stand-ins on the loopback of one namespace.

mod stand_in;

use std::{fs, net::SocketAddr, time::Instant};

use outfall_tests::{
    Netns, Process, Signal, eventually, eventually_eq,
    http::Response,
    proxy::{Metrics, binary},
};
use serde_json::{Value, json};
use stand_in::{StandIn, mute};

const WITNESS: &str = "127.0.0.1:9003";
const MARKER: &str = "--marker=http://127.0.0.1:7000";

fn at(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

struct Witness {
    process: Process,
    host: Netns,
}

impl Witness {
    fn spawn(host: &Netns, flags: &[&str]) -> Process {
        let mut command = host.command(binary());
        command
            .env_clear()
            .args(["witness", "--node-name=n7"])
            .args(flags);
        Process::spawn(command)
    }

    fn start(host: &Netns, flags: &[&str]) -> Self {
        let process = Self::spawn(host, flags);
        eventually("the witness listens", || {
            assert!(process.is_running(), "{}", process.stderr());
            host.try_connect(at(WITNESS)).is_ok()
        });
        let host = host.clone();
        Self { process, host }
    }

    fn get(&self, path: &str) -> Response {
        self.host.http("GET", at(WITNESS), path)
    }

    fn ask(&self, token: usize) -> Value {
        self.get(&marker_path(token, "IPv4")).json()
    }
}

fn marker_path(token: usize, family: &str) -> String {
    format!("/marker?token={token:032x}&family={family}")
}

fn marker(token: usize) -> String {
    format!("200 OK\r\nOutfall-Marker: {token:032x}")
}

#[test]
fn a_token_is_seen_only_once_a_dial_has_met_it() {
    let host = Netns::create();
    let witness = Witness::start(&host, &[MARKER]);
    let reply = witness.ask(2);
    assert_eq!(
        [&reply["node"], &reply["seen"]],
        [&json!("n7"), &json!(false)]
    );
    assert!(reply["error"].is_string(), "{reply}");

    let others = StandIn::new(&host, "127.0.0.1:7000", |_, _| marker(1));
    eventually_eq("dials work", Value::Null, || witness.ask(2)["error"].take());
    assert_eq!(witness.ask(2)["seen"], false);
    drop(others);

    // Concurrent drains share the Service.
    let _crowd = StandIn::new(&host, "127.0.0.1:7000", |_, count| marker(2 + count % 20));
    for token in 2..22 {
        eventually("the token is seen", || witness.ask(token)["seen"] == true);
    }
    let dials = || {
        Metrics(witness.get("/metrics").body)
            .count("outfall_witness_dials_total", &[("kind", "marker")])
    };
    let before = dials();
    assert!(before > 20);
    assert!((1..22).all(|token| witness.ask(token)["seen"] == true));
    assert_eq!(dials(), before, "a known token needs no dial");
    assert_eq!(witness.get(&marker_path(2, "IPv6")).status, 503);

    let metrics = witness.get("/metrics").body;
    assert!(
        metrics.contains(r#"outfall_witness_answers_total{result="refused"} 1"#),
        "{metrics}"
    );
    witness.process.signal(Signal::SIGTERM);
    witness.process.wait().success();
}

#[test]
fn a_marker_is_seen_over_ipv6() {
    let host = Netns::create();
    let _marker = StandIn::new(&host, "[::1]:7000", |_, _| marker(1));
    let witness = Witness::start(&host, &["--marker=http://[::1]:7000"]);
    let path = marker_path(1, "IPv6");
    eventually("the token is seen", || {
        host.http("GET", at("[::1]:9003"), &path).json()["seen"] == true
    });
    assert_eq!(witness.get(&marker_path(1, "IPv4")).status, 503);
}

#[test]
fn a_marker_with_no_address_gives_no_evidence_and_no_readiness() {
    let witness = Witness::start(&Netns::create(), &["--marker=http://marker.invalid"]);
    let paths = [
        &marker_path(1, "IPv4"),
        "/readyz",
        "/livez",
        "/probe?service=db",
    ];
    assert_eq!(
        paths.map(|path| witness.get(path).status),
        [503, 503, 200, 404]
    );
    assert!(witness.get("/readyz").body.contains("marker.invalid"));
}

#[test]
fn hung_dials_and_silent_callers_keep_nobody_from_an_answer() {
    let host = Netns::create();
    let _hung = mute(&host, "127.0.0.1:7000");
    let witness = Witness::start(&host, &[MARKER, "--kube-proxy=http://127.0.0.1:7000"]);
    let _silent: Vec<_> = (0..400).map(|_| host.connect(at(WITNESS))).collect();
    assert_eq!(witness.get("/livez").status, 200);
    let reply = witness.ask(1);
    assert_eq!(reply["seen"], false);
    assert_eq!(reply["error"], "no answer from 127.0.0.1:7000");
    eventually_eq("a hung kube-proxy shows", json!("unhealthy"), || {
        witness.ask(1)["kubeProxy"]["state"].take()
    });
}

#[test]
fn many_requests_cause_few_dials_and_still_get_answers() {
    let host = Netns::create();
    let endpoint = StandIn::new(&host, "127.0.0.1:7000", |_, _| marker(1));
    let witness = Witness::start(&host, &[MARKER]);
    let start = Instant::now();
    for _ in 0..3 {
        let call = |token| host.call("GET", at(WITNESS), &marker_path(token, "IPv4"));
        let calls: Vec<_> = (2..100).map(|token| call(token).unwrap()).collect();
        assert_eq!(witness.get("/livez").status, 200);
        for call in calls {
            assert_eq!(call.response().json()["seen"], false);
        }
    }
    eventually("the real token is seen", || witness.ask(1)["seen"] == true);
    let dials = endpoint.paths().len() as f64;
    assert!(
        dials <= 20.0 + 200.0 * start.elapsed().as_secs_f64(),
        "{dials}"
    );
}

#[test]
fn it_probes_the_services_of_its_own_config_and_nothing_else() {
    let host = Netns::create();
    let head = "503 No\r\nPod-IPv4: 192.0.2.7\r\nOutfall-Draining: true";
    let proxy = StandIn::new(&host, "127.0.0.1:7000", |_, _| head.into());
    let bystander = StandIn::new(&host, "127.0.0.1:7001", |_, _| "200 OK".into());
    let config = tempfile::NamedTempFile::new().unwrap();
    let name_it = |name| {
        let service = json!({
            "name": name, "target": "192.0.2.10", "ports": [{"listenPort": 1, "targetPort": 1}],
            "healthCheck": "http://127.0.0.1:7000/healthz",
        });
        fs::write(
            &config,
            json!({"version": "v1", "services": [service]}).to_string(),
        )
        .unwrap();
    };
    name_it("db");
    let witness = Witness::start(&host, &["--config", config.path().to_str().unwrap()]);

    for (path, status) in [
        ("/probe?service=127.0.0.1:7001", 404),
        ("/probe?service=http://127.0.0.1:7001/", 404),
        ("/probe?service=db&url=http://127.0.0.1:7001/", 400),
        (&marker_path(1, "IPv4"), 404),
    ] {
        assert_eq!(witness.get(path).status, status, "{path}");
    }
    let answer = |query| witness.get(&format!("/probe?{query}")).json()["answer"].take();
    assert!(answer("service=db&family=IPv6")["error"].is_string());
    assert_eq!((proxy.paths(), bystander.paths()), (vec![], vec![]));
    let answered_by = json!({"pod": "192.0.2.7", "draining": true});
    eventually_eq("the Pod is named", answered_by.clone(), || {
        answer("service=db")
    });
    assert_eq!(proxy.paths()[0], "/healthz");

    name_it("mail");
    eventually_eq("the edit applies", answered_by, || answer("service=mail"));
    assert_eq!(witness.get("/probe?service=db").status, 404);
}

#[test]
fn kube_proxy_is_checked_by_livez_and_by_healthz_only_where_that_is_missing() {
    let host = Netns::create();
    let _marker = StandIn::new(&host, "127.0.0.1:7000", |_, _| marker(1));
    let witness = Witness::start(&host, &[MARKER, "--kube-proxy=127.0.0.1"]);
    let shows = |state: &str, detail: &str| {
        eventually(&format!("{state}: {detail}"), || {
            let health = &witness.ask(1)["kubeProxy"];
            health["state"] == state && health["detail"].as_str().unwrap().contains(detail)
        });
    };
    shows("absent", "refused");
    for (livez, healthz, state, detail) in [
        (200, 503, "healthy", "/livez answers 200"),
        (503, 200, "unhealthy", "/livez answers 503"),
        (404, 503, "unhealthy", "/healthz answers 503"),
        (404, 200, "healthy", "/healthz answers 200"),
    ] {
        let head =
            move |path: &str, _| format!("{} X", if path == "/livez" { livez } else { healthz });
        let kube_proxy = StandIn::new(&host, "127.0.0.1:10256", head);
        shows(state, detail);
        assert_eq!(witness.ask(2)["seen"], false, "health clears nothing");
        assert!(livez == 404 || kube_proxy.paths().iter().all(|path| path == "/livez"));
    }
    shows("unhealthy", "refused");
}

#[test]
fn a_witness_that_cannot_work_says_why_and_exits() {
    let host = Netns::create();
    let _taken = mute(&host, WITNESS);
    for (flags, status, cause) in [
        (&[][..], 2, "--marker"),
        (&["--marker=marker:9003"], 2, "http://HOST"),
        (&["--config=/nonexistent.yaml"], 2, "/nonexistent.yaml"),
        (&[MARKER], 1, "cannot listen on [::]:9003"),
    ] {
        let end = Witness::spawn(&host, flags).wait();
        assert!(
            end.status.code() == Some(status) && end.stderr.contains(cause),
            "{end:?}"
        );
    }
}
