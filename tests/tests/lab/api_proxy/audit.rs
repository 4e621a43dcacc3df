//! What the audit log says, and a log that nobody reads.

use std::net::{Ipv4Addr, SocketAddr};

use outfall_tests::{Process, Signal, api::Caller, proxy::Metrics};

use super::*;
use crate::blocked_logs::Pipe;

fn at(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// A second proxy with the scene's config and these redirections, and a caller of it.
fn start(scene: &Scene, pipe: &Pipe, redirections: &str) -> (Process, Wire) {
    let config = scene.proxy.folder().join("config.yaml");
    let flags = format!("--listen {} --health-listen {}", at(8001), at(8002));
    let line = format!(
        "api-proxy --config {} {flags} {redirections}",
        config.display()
    );
    pipe.fill();
    let process = pipe.run(&scene.netns, &line);
    eventually("it listens", || scene.netns.try_connect(at(8002)).is_ok());
    let caller = Caller::new(&scene.proxy.authority.pem(), Some(&scene.alice));
    (process, caller.connect(&scene.netns, at(8001)))
}

#[test]
fn an_exit_that_leaves_lines_unwritten_says_how_many_and_fails() {
    let (scene, pipe) = (Scene::new(json!({"shutdownDelay": "0s"})), Pipe::new());
    let (proxy, mut wire) = start(&scene, &pipe, ">pipe");
    for _ in 0..3 {
        assert_eq!(wire.call(PODS, &[]).status, 200);
    }
    drop(wire);

    proxy.signal(Signal::SIGTERM);

    let end = proxy.wait();
    assert_eq!(end.status.code(), Some(1));
    assert!(
        end.stderr.contains("last 3 lines of the audit log"),
        "{end:?}"
    );
}

#[test]
fn a_proxy_whose_logs_are_stuck_turns_unready_but_lives_and_loses_no_line() {
    let (scene, pipe) = (Scene::new(json!({})), Pipe::new());
    let (_proxy, mut wire) = start(&scene, &pipe, ">pipe 2>&1");
    let get = |path| scene.netns.http("GET", at(8002), path);
    let checks = || ["/livez", "/readyz", "/servingz"].map(|path| get(path).status);
    assert_eq!(wire.call(PODS, &[]).status, 200);

    eventually_eq("it asks to be relieved", [200, 503, 503], checks);
    let backlog = || Metrics(get("/metrics").body).count("outfall_api_audit_backlog", &[]);
    assert_eq!(backlog(), 1);

    let mut log = String::new();
    eventually("the line is written", || {
        pipe.read_into(&mut log);
        log.contains(r#""user":"alice""#)
    });
    eventually_eq("it is ready", ([200; 3], 0), || (checks(), backlog()));
}

#[test]
fn a_request_that_the_deadline_cuts_has_its_line() {
    let scene = Scene::new(json!({"drain": {"deadline": "2s"}}));
    let (mut caller, _server) = scene.hold("DELETE /api/v1/nodes/a", &[HOLD]);
    scene.proxy.process.signal(Signal::SIGTERM);
    assert!(scene.proxy.process.wait().status.success());
    assert_eq!(scene.answered().len(), 1);
    assert_eq!(scene.audited(0, ["verb", "code"]), json!(["delete", 504]));
    assert_eq!(caller.response().unwrap().status, 504);
}

#[test]
fn asking_for_an_upgrade_hides_no_verb() {
    let scene = Scene::new(json!({}));
    for (number, protocol) in ["Upgrade: h2c", "Upgrade: websocket"].iter().enumerate() {
        let headers = ["Connection: Upgrade", protocol];
        scene.connect().call("DELETE /api/v1/nodes/a", &headers);
        assert_eq!(
            scene.audited(number, ["verb", "method"]),
            json!(["delete", "DELETE"])
        );
    }
    assert!(scene.upstream.seen()[0].all("upgrade").is_empty());
    let _session = scene.session();
    assert_eq!(
        scene.audited(2, ["verb", "method"]),
        json!(["connect", "POST"])
    );
}

#[test]
fn a_body_that_the_caller_breaks_is_not_blamed_on_the_api_server() {
    let scene = Scene::new(json!({}));
    let (mut caller, _server) = scene.hold("POST /api/v1/pods", &[HOLD, "Content-Length: 9"]);
    caller.send("half");
    drop(caller);
    assert_eq!(scene.audited(0, ["code"]), json!([499]));

    let chunked = [HOLD, "Transfer-Encoding: chunked"];
    let (mut caller, _server) = scene.hold("POST /api/v1/pods", &chunked);
    caller.send("no size\r\n");
    assert_eq!(scene.audited(1, ["code"]), json!([400]));
}

#[test]
fn a_sigkill_leaves_a_line_for_a_request_that_was_passed_on() {
    let scene = Scene::new(json!({}));
    let _read = scene.hold(PODS, &[HOLD]);
    eventually_eq("the slow read has a line", 1, || scene.proxy.audit().len());
    let _write = scene.hold("DELETE /api/v1/nodes/a", &[HOLD]);

    scene.proxy.process.signal(Signal::SIGKILL);

    scene.proxy.process.wait();
    let said = |line: &Value| json!([line["stage"], line["user"], line["verb"]]);
    assert_eq!(
        Vec::from_iter(scene.proxy.audit().iter().map(said)),
        ["list", "delete"].map(|verb| json!(["RequestReceived", "alice", verb]))
    );
}

#[test]
fn the_two_lines_of_a_write_share_an_id() {
    let scene = Scene::new(json!({}));
    scene.connect().call("DELETE /api/v1/nodes/a", &[]);
    let answered = scene.audited(0, ["id", "code"]);
    assert!(answered[0].is_string());
    assert_eq!(answered, json!([scene.proxy.audit()[0]["id"], 200]));
}

#[test]
fn a_write_is_not_passed_on_while_stdout_takes_no_line() {
    let (scene, pipe) = (Scene::new(json!({})), Pipe::new());
    let (_proxy, mut wire) = start(&scene, &pipe, ">pipe");
    wire.ask("DELETE /api/v1/nodes/a", &[]).unwrap();
    let answer = eventually_some("it answers", || wire.response().ok());
    assert_eq!((answer.status, scene.upstream.seen().len()), (503, 0));
}
