//! `--flow-log` tells of every flow, or counts what it could not tell.

use std::{
    fs::{self, File},
    io::Read,
    net::{Shutdown, SocketAddr},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use nix::{sys::stat::Mode, unistd::mkfifo};
use outfall_tests::*;
use serde_json::{Value, json};
use tempfile::TempDir;

fn to_stdout(config: Config) -> Launch {
    Launch::new(config).flags(&["--flow-log"])
}

fn to_file(config: Config, file: &Path) -> Launch {
    Launch::new(config).env("OUTFALL_FLOW_LOG", file.to_str().unwrap())
}

/// The whole lines of a text, each of which must be JSON.
fn parse(text: &str) -> Vec<Value> {
    let whole = text
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'));
    whole
        .map(|line| serde_json::from_str(line).expect(line))
        .collect()
}

/// Waits for a client's flow to close, and returns its two lines.
#[track_caller]
fn story(proxy: &Proxy, client: SocketAddr) -> [Value; 2] {
    let [open, close]: [Value; 2] = eventually_some("the flow has two lines", || {
        let mut lines = parse(&proxy.process().stdout());
        lines.retain(|line| line["client"] == client.to_string());
        lines.try_into().ok()
    });
    assert_eq!([&open["event"], &close["event"]], ["open", "close"]);
    [open, close]
}

#[track_caller]
fn ending(proxy: &Proxy, client: SocketAddr) -> Value {
    story(proxy, client)[1]["ending"].clone()
}

fn lost(proxy: &Proxy) -> usize {
    let lost = proxy.metric("outfall_flow_log_lost_total", &[]);
    lost.expect("the losses are shown") as usize
}

fn pipe() -> (TempDir, PathBuf) {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("flows");
    mkfifo(&path, Mode::S_IRWXU).unwrap();
    (directory, path)
}

fn reader(pipe: &Path) -> File {
    let mut options = File::options();
    options.read(true).custom_flags(libc::O_NONBLOCK);
    options.open(pipe).unwrap()
}

fn utc_now(lab: &Lab) -> String {
    lab.client.exec("date -u +%Y-%m-%dT%H:%M:%S").trim().into()
}

#[test]
fn a_connection_is_logged_with_its_time_and_the_address_that_the_target_saw() {
    let lab = Lab::new();
    let listener = lab.target.listen(TARGET_PORT);
    let proxy = lab.start_proxy(to_stdout(lab.config()));

    let before = utc_now(&lab);
    let client = lab.client.connect(proxy.at(LISTEN_PORT));
    let (target, seen) = listener.accept();
    client.shutdown(Shutdown::Write).unwrap();
    target.finish().unwrap();
    client.expect_end().unwrap();

    let from = client.local_addr().unwrap();
    let [open, close] = story(&proxy, from);
    let expected = json!({
        "time": open["time"], "event": "open", "service": "echo", "protocol": "TCP",
        "client": from, "listen": proxy.at(LISTEN_PORT),
        "source": seen, "target": lab.target.at(TARGET_PORT),
    });
    assert_eq!(open, expected);
    assert_eq!(close["source"], json!(seen));
    assert_eq!(close["ending"], "finished");
    let [opened, closed] = [&open, &close].map(|line| line["time"].as_str().unwrap());
    let times = [&before, opened, closed, &(utc_now(&lab) + ".999999Z")];
    assert!(times.is_sorted(), "{times:?}");
    assert_eq!(lost(&proxy), 0);
}

#[test]
fn a_udp_flow_expires_with_the_ip_bytes_of_each_direction() {
    let lab = Lab::new();
    let target = lab.target.bind_udp(lab.target.at(TARGET_PORT));
    let proxy = lab.start_proxy(to_stdout(lab.config().set("timeouts.udp", "2s")));

    let client = lab.client.udp(proxy.at(LISTEN_PORT));
    client.send(&[0; 100]).unwrap();
    let (_, seen) = target.recv_from(&mut [0; 100]).unwrap();
    target.send_to(&[0; 700], seen).unwrap();

    let [_, close] = story(&proxy, client.local_addr().unwrap());
    assert_eq!([&close["protocol"], &close["ending"]], ["UDP", "expired"]);
    assert_eq!(close["source"], json!(seen));
    assert_eq!(close["bytes"], json!({"toTarget": 128, "toClient": 728}));
    assert!(close["durationSeconds"].as_f64().unwrap() >= 1.9, "{close}");
}

#[test]
fn resets_refusals_and_unreachable_targets_are_told_apart() {
    let lab = Lab::new();
    let listener = lab.target.listen(TARGET_PORT);
    let closed = lab.service("closed").tcp(10_002, 7002);
    let barred = lab.service("barred").tcp(10_003, 7003);
    lab.target.nft(
        "add table ip barred
         add chain ip barred input { type filter hook input priority 0; }
         add rule ip barred input tcp dport 7003 reject with icmp type host-unreachable",
    );
    let proxy = lab.start_proxy(to_stdout(lab.config().service(closed).service(barred)));
    let open = || {
        let client = lab.client.connect(proxy.at(LISTEN_PORT));
        (client.local_addr().unwrap(), client, listener.accept().0)
    };

    let (from, client, _target) = open();
    client.reset();
    assert_eq!(ending(&proxy, from), "client_reset");

    let (from, _client, target) = open();
    target.reset();
    assert_eq!(ending(&proxy, from), "target_reset");

    for (port, expected) in [(10_002, "refused"), (10_003, "unreachable")] {
        let from = lab.client.at(port);
        lab.client.connect_from(from, proxy.at(port)).unwrap_err();
        assert_eq!(ending(&proxy, from), expected);
    }
}

#[test]
fn a_stalled_handshake_that_is_dropped_early_is_logged_as_displaced() {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(to_stdout(lab.config().set("limits.flows", 16)));

    let mut opener = raw::HalfOpener::new(&lab);
    eventually("a flow is displaced", || {
        opener.open(proxy.at(LISTEN_PORT));
        let log = proxy.process().stdout();
        log.contains(r#""ending":"displaced""#)
    });
}

#[test]
fn a_successor_logs_what_happened_before_it_and_the_flows_that_its_exit_cuts() {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let directory = TempDir::new().unwrap();
    let file = directory.path().join("flows");
    let launch = to_file(lab.config().set("drain.deadline", "1s"), &file);
    let mut proxy = lab.start_proxy(launch.clone().flags(&["--keep-dataplane"]));

    let tcp = lab.client.connect(proxy.at(LISTEN_PORT));
    tcp.echo(1, 100).unwrap();
    proxy.signal(Signal::SIGTERM);
    assert!(proxy.wait_for_exit().success());
    let udp = lab.client.udp(proxy.at(LISTEN_PORT));
    traffic::echo_datagram(&udp, 1, 100).unwrap();
    proxy.start(launch);
    proxy.signal(Signal::SIGTERM);
    assert!(proxy.wait_for_exit().success());

    let lines = parse(&fs::read_to_string(file).unwrap());
    let gist = |line: &Value| json!([line["protocol"], line["event"], line["ending"]]);
    let expected = json!([
        ["TCP", "open", null],
        ["UDP", "open", null],
        ["TCP", "close", "cut"],
        ["UDP", "close", "cut"],
    ]);
    assert_eq!(lines.iter().map(gist).collect::<Value>(), expected);
    assert_eq!(proxy.process().stdout(), "");
}

/// Makes connections that the target refuses. Each is two events.
pub fn knock(lab: &Lab, proxy: &Proxy, times: usize) {
    let front = proxy.at(LISTEN_PORT);
    lab.client.run(|| {
        for _ in 0..times {
            let error = std::net::TcpStream::connect_timeout(&front, stretched(PATIENCE));
            assert_eq!(
                error.unwrap_err().kind(),
                std::io::ErrorKind::ConnectionRefused
            );
        }
    });
}

#[test]
fn a_stalled_reader_or_process_stops_no_flow_and_every_line_is_written_or_counted() {
    let lab = Lab::new();
    let (_directory, path) = pipe();
    let mut reader = reader(&path);
    let proxy = lab.start_proxy(to_file(lab.config(), &path));

    // More than the ring holds, and then more than the queue does.
    proxy.signal(Signal::SIGSTOP);
    knock(&lab, &proxy, 4000);
    proxy.signal(Signal::SIGCONT);
    let in_the_ring = lost(&proxy);
    assert!(in_the_ring > 0);
    knock(&lab, &proxy, 6000);
    eventually("the queue overflows", || lost(&proxy) > in_the_ring);

    let mut text = Vec::new();
    eventually_eq("each event is accounted for", 20_000, || {
        // It ends with an error when the pipe is empty, and keeps what it has read.
        let _ = reader.read_to_end(&mut text);
        text.iter().filter(|byte| **byte == b'\n').count() + lost(&proxy)
    });
    assert!(parse(str::from_utf8(&text).unwrap()).len() > 16_000);
}

#[test]
fn a_stalled_reader_does_not_hold_up_the_exit() {
    let lab = Lab::new();
    let (_directory, path) = pipe();
    let _reader = reader(&path);
    let proxy = lab.start_proxy(to_file(lab.config().set("drain.deadline", "1s"), &path));
    knock(&lab, &proxy, 500);

    proxy.signal(Signal::SIGTERM);

    assert!(proxy.wait_for_exit().success());
    assert!(proxy.log().contains("the flow log's last lines"));
}

#[test]
fn a_reader_that_has_gone_costs_only_lines() {
    let lab = Lab::new();
    let (_directory, path) = pipe();
    let reader = reader(&path);
    let proxy = lab.start_proxy(to_file(lab.config(), &path));
    drop(reader);

    // Another scenario's child can hold the reader open for an instant, between fork and exec.
    eventually("lines are lost", || {
        knock(&lab, &proxy, 10);
        lost(&proxy) >= 100
    });
    assert_eq!(proxy.log().matches("cannot write the flow log").count(), 1);
}

#[test]
fn an_output_that_cannot_be_opened_is_refused_with_its_cause() {
    let lab = Lab::new();
    let (directory, unread) = pipe();
    let nowhere = directory.path().join("missing/flows");
    let mut proxy = lab.add_proxy();

    for (path, cause) in [(unread, "no reader"), (nowhere, "No such file")] {
        proxy.launch(to_file(lab.config(), &path));
        assert_eq!(proxy.wait_for_exit().code(), Some(2));
        assert!(proxy.log().contains("--flow-log") && proxy.log().contains(cause));
    }
}
