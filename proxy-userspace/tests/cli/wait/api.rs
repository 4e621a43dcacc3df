//! `config --selector`, in the cases that a real API server does not give on demand.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;

use super::*;

/// A folder with a config, and a kubeconfig that leads to `server`.
fn files(server: SocketAddr) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let kubeconfig = json!({
        "clusters": [{"name": "a", "cluster": {"server": format!("http://{server}")}}],
        "users": [{"name": "a", "user": {}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "current-context": "a",
    });
    fs::write(folder.path().join("kube"), kubeconfig.to_string()).unwrap();
    fs::write(folder.path().join("config"), "version: v1\nservices: []").unwrap();
    folder
}

fn selector(folder: &TempDir, flags: &str) -> Command {
    let mut command = wait(&format!("config config --kubeconfig=kube -l a=b {flags}"));
    command.current_dir(folder);
    command
}

#[test]
fn every_page_of_pods_is_read_and_those_that_are_over_do_not_count() {
    let status = json!({
        "version": "0.0.1", "ready": true, "drain": {"draining": false},
        "config": {"hash": "0ld", "error": "line 3"},
    });
    let (stale, (_held, mute)) = (StandIn::always(200, status), silent());
    let pod = |name: &str, phase: &str, at: SocketAddr| {
        json!({
            "metadata": {"name": name, "uid": name},
            "spec": {"initContainers": [{"args": ["run", "--config=c", format!("--listen={at}")]}]},
            "status": {"phase": phase, "podIP": (phase != "Pending").then_some(at.ip())},
        })
    };
    let mut leaving = pod("leaving", "Running", mute);
    leaving["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
    let first = [
        pod("hung", "Running", mute),
        pod("evicted", "Failed", mute),
        leaving,
    ];
    let second = [
        pod("new", "Pending", mute),
        pod("stale", "Running", stale.address),
    ];
    let api = StandIn::new(move |request| match request.contains("continue=more") {
        false => (
            200,
            json!({"metadata": {"continue": "more"}, "items": first}),
        ),
        true => (200, json!({"metadata": {}, "items": second})),
    });
    let report = failure(&mut selector(
        &files(api.address),
        &format!("--via=pod {SHORT}"),
    ));
    let lines: Vec<_> = report.lines().skip(2).collect();
    assert_eq!(lines.len(), 3, "{report}");
    assert_has(
        lines[0],
        &format!("Pod hung at http://{mute}/status: no answer"),
    );
    assert_has(lines[1], "it has no address yet");
    assert_has(lines[2], "it has config 0ld, not ");
    assert_has(
        lines[2],
        "0.0.1, may hash otherwise; it refused an edit: line 3",
    );
}

#[test]
fn a_selector_that_picks_nothing_is_not_done() {
    let api = StandIn::always(200, json!({"metadata": {}, "items": []}));
    let report = failure(&mut selector(&files(api.address), SHORT));
    assert_has(&report, "the selector picks no Pod");
}

#[test]
fn a_silent_api_server_cannot_hold_the_wait_and_a_dry_run_leaves_it_alone() {
    let (listener, mute) = silent();
    let folder = files(mute);
    exits(0, &mut selector(&folder, "--dry-run"));
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());

    let mut command = selector(&folder, &format!("{SHORT} --request-timeout=100ms"));
    let report = failure(command.env("HTTPS_PROXY", mute.to_string()));
    assert_has(&report, "labelSelector=a=b: no answer within 100ms");
}

#[test]
fn no_request_is_sent_until_retry_after_has_passed() {
    let (listener, address) = silent();
    let server = thread::spawn(move || {
        let answers = ["429 \r\nRetry-After: 1", "429 \r\nRetry-After: 60"];
        let times = answers.map(|head| {
            let (mut stream, _) = listener.accept().unwrap();
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            lines.take_while(|line| !line.is_empty()).for_each(drop);
            let answered = Instant::now();
            write!(stream, "HTTP/1.1 {head}\r\nConnection: close\r\n\r\n").unwrap();
            answered
        });
        (times[1] - times[0], listener)
    });
    let report = failure(&mut selector(&files(address), "--timeout=5s"));
    assert_has(&report, "has asked for a pause");
    let (pause, listener) = server.join().unwrap();
    assert!(pause >= Duration::from_secs(1), "{pause:?}");
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}
