use std::{
    io::{BufRead, BufReader, Read},
    process::Stdio,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::*;

#[test]
fn a_stage_runs_side_by_side_and_the_next_starts_when_it_has_passed() {
    // `/a` passes only once `/b` has been asked twice, which one check after the other never does.
    let asked = AtomicUsize::new(0);
    let server = StandIn::new(move |request| {
        let before = asked.fetch_add(usize::from(request == "GET /b"), Ordering::SeqCst);
        (if before >= 2 { 204 } else { 503 }, json!(""))
    });
    let at = format!("http://{}", server.address);
    let line = format!("{at}/a {at}/b --then {at}/c --json last={at}/d?x=1");
    let report: Value = serde_json::from_str(&exits(0, &mut wait(&line)).0).unwrap();

    let mut requests = server.requests();
    let mut later = requests.split_off(requests.len() - 2);
    later.sort();
    assert_eq!(later, ["GET /c", "GET /d?x=1"]);
    assert!(
        requests
            .iter()
            .all(|request| request == "GET /a" || request == "GET /b")
    );
    assert_eq!(report["outcome"], "ready");
    let last = &report["checks"][3];
    assert_eq!(
        json!([last["stage"], last["component"]]),
        json!([2, "last"])
    );
}

#[test]
fn a_failure_lists_each_failed_check_with_its_last_real_error() {
    // Its second request is still open when the time runs out.
    let asked = AtomicUsize::new(0);
    let sick = StandIn::new(move |_| {
        while asked.fetch_add(1, Ordering::SeqCst) > 0 {
            thread::park();
        }
        (500, json!("no disk"))
    });
    let (good, later, (_held, mute)) = (healthy(), healthy(), silent());
    let [sick, good, next] = [&sick, &good, &later].map(|server| server.address);
    let report = failure(&mut wait(&format!(
        "{SHORT} --request-timeout=1h db=http://{sick} http://{good} mute=http://{mute}
         --then next=http://{next}"
    )));
    assert_has(&report, "error: timed out after");
    let expected = [
        format!(r#"  db at http://{sick}/: status 500 Internal Server Error: "no disk""#),
        format!("  mute at http://{mute}/: no answer yet"),
        "1 check not started: next".into(),
    ];
    assert_eq!(report.lines().skip(1).collect::<Vec<_>>(), expected);
    assert_eq!(later.requests(), [""; 0]);
}

#[test]
fn a_request_that_hangs_is_tried_again_and_a_signal_ends_the_wait_with_a_report() {
    let (listener, mute) = silent();
    let mut command = wait(&format!("--request-timeout=300ms mute=http://{mute}"));
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let _connections = [listener.accept(), listener.accept()];
    let mut stderr = BufReader::new(child.stderr.take().unwrap());
    let mut text = String::new();
    stderr.read_line(&mut text).unwrap();
    assert_has(
        &text,
        &format!("waiting for mute at http://{mute}/: no answer"),
    );

    kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGTERM).unwrap();
    stderr.read_to_string(&mut text).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert_has(&text, "error: interrupted");
    assert!(text.ends_with("/: no answer within 300ms\n"), "{text}");
}

#[test]
fn a_dry_run_prints_the_plan_and_dials_nothing() {
    let (listener, at) = silent();
    let mut command = wait(&format!("--dry-run http://{at} --then b=http://b.test/x"));
    let (plan, _) = exits(0, command.env("HTTP_PROXY", format!("me:secret@{at}")));
    let expected = format!(
        "stage 1\n  127.0.0.1 at http://{at}/: until it answers 2xx\n\
         stage 2\n  b at http://b.test/x: until it answers 2xx, through the proxy {at}\n"
    );
    assert_eq!(plan, expected);
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
fn bad_input_is_refused_at_once_with_its_cause() {
    let many = "http://a.test ".repeat(501);
    for (line, cause) in [
        ("", "required"),
        ("a.test", "write it as in http://"),
        ("ftp://a.test", "write it as in http://"),
        ("http://a.test:99999", "write it as in http://"),
        ("http://me:pw@a.test", "credentials"),
        ("http://a.test --then", "a value is required"),
        ("http://a.test --timeout=0s", "above zero"),
        (
            "https://a.test --ca-file=/dev/null",
            "/dev/null: there is no certificate",
        ),
        ("https://a.test --ca-file=/dev/zero", "over 4 MiB"),
        (&many, "limit of 500"),
        ("node --kubelet-config=/absent", "/absent: No such file"),
        (
            "control-plane --manifests=/absent",
            "no kube-apiserver.yaml",
        ),
        ("control-plane --changed-from=", "kubernetes.io/config.hash"),
        ("control-plane --changed-from=../x=1", "a name has only"),
        ("config /absent", "cannot read the file"),
        (
            "config /absent --address=a --selector=b",
            "cannot be used with",
        ),
    ] {
        assert_has(&exits(2, &mut wait(&format!("--dry-run {line}"))).1, cause);
    }
}

#[test]
fn node_asks_kubelet_and_then_kube_proxy_at_healthz_only_if_it_has_no_livez() {
    let config = tempfile::NamedTempFile::new().unwrap();
    let node = |server: &StandIn, port: u16, flags: &str| {
        let settings = format!("kind: KubeletConfiguration\nhealthzPort: {port}");
        std::fs::write(&config, settings).unwrap();
        let (path, at) = (config.path().display(), server.address);
        wait(&format!(
            "node --kubelet-config={path} --kube-proxy=http://{at} {flags}"
        ))
    };
    let livez = |code| {
        StandIn::new(move |request| (if request == "GET /livez" { code } else { 200 }, json!(0)))
    };

    let old = livez(404);
    exits(0, &mut node(&old, old.address.port(), ""));
    assert_eq!(
        old.requests(),
        ["GET /healthz", "GET /livez", "GET /healthz"]
    );

    let stale = livez(503);
    assert_has(&failure(&mut node(&stale, 0, SHORT)), "/livez: status 503");
    assert!(
        stale
            .requests()
            .iter()
            .all(|request| request == "GET /livez")
    );

    let (report, _) = exits(0, &mut node(&healthy(), 0, ""));
    assert_has(&report, "kubelet: skipped, since its healthzPort is 0");
}
