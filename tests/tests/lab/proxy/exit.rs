//! Signals, the deadline, and what a proxy leaves behind.

use std::{
    fs,
    io::{self, Write},
    thread,
};

use tempfile::NamedTempFile;

use super::*;

/// Waits for a clean exit, and reads the report in the last line of the log.
#[track_caller]
fn last_report(proxy: &Proxy) -> Value {
    assert!(proxy.wait_for_exit().success());
    let log = proxy.log();
    let line = log.lines().last().expect("a log");
    let (_, json) = line.split_once("drain report: ").expect("a report");
    serde_json::from_str(json).unwrap()
}

fn with_message_in(config: Config, file: &NamedTempFile) -> Launch {
    Launch::new(config).flags(&["--termination-log", file.path().to_str().unwrap()])
}

#[test]
fn readyz_fails_from_the_first_instant_of_sigterm_while_all_else_goes_on() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let message = NamedTempFile::new().unwrap();
    let [old, new] = lab.start_proxies(with_message_in(lab.config(), &message));
    let held = hold(&lab, &old);

    old.signal(Signal::SIGTERM);
    assert_eq!(old.get("/readyz").status, 503);
    throughout(LONG_ENOUGH, "it goes on", || {
        held.echo(2, 1000).unwrap();
        hold(&lab, &old).finish().unwrap();
        let statuses = ["/readyz", "/livez", "/healthz"].map(|path| old.get(path).status);
        statuses == [503, 200, 200] && old.metric("outfall_draining", &[]) == Some(1.0)
    });
    assert_eq!(old.request("DELETE", "/drain").status, 409);

    let waiting = old.begin("GET", "/preshutdown");
    lab.balancer.route(&[&new]);
    held.finish().unwrap();
    let logged = last_report(&old);
    assert_eq!(logged["outcome"], "safe");
    assert_eq!(report(waiting), logged);
    let message: Value = serde_json::from_slice(&fs::read(&message).unwrap()).unwrap();
    assert_eq!(message, logged);
    assert!(lab.client.try_connect(old.at(LISTEN_PORT)).is_err());
}

#[test]
fn at_the_deadline_both_ends_are_reset_whether_idle_in_transfer_or_at_a_zero_window() {
    let lab = Lab::new();
    let target = lab.target.listen(TARGET_PORT);
    let [proxy] = lab.start_proxies(lab.config().set("drain.deadline", "2s"));
    let pair = || (lab.client.connect(lab.front()), target.accept().0);
    let (idle, upload, download, stuck_up, stuck_down) = (pair(), pair(), pair(), pair(), pair());
    for (host, mut sender) in [(&lab.client, &stuck_up.0), (&lab.target, &stuck_down.1)] {
        sender.set_nonblocking(true).unwrap();
        // The receiver may grow its buffer and take all that was written, so writing goes on.
        eventually("a window is shut", || {
            while sender.write(&[0; 65_536]).is_ok() {}
            // Timer 4 is the one that probes a shut window.
            host.proc_net("tcp").contains(" 04:") || host.proc_net("tcp6").contains(" 04:")
        });
    }

    thread::scope(|scope| {
        let transfers = [(&upload.0, &upload.1), (&download.1, &download.0)];
        let transfers = transfers.map(|(sender, mut receiver)| {
            let sending = scope.spawn(move || sender.send_seeded(1, 1 << 33));
            let receiving = scope.spawn(move || io::copy(&mut receiver, &mut io::sink()).map(drop));
            [sending, receiving]
        });

        proxy.signal(Signal::SIGTERM);
        let report = last_report(&proxy);
        // Nothing may arrive later on, such as the kernel's answer to a retransmission.
        proxy.unplug();
        assert_eq!(report["outcome"], "deadline");
        let open = report["open"].as_array().unwrap();
        let names_flows =
            |wait: &Value| wait["service"] == "echo" && wait["reason"] == "connections";
        assert!(open.iter().any(names_flows), "{report}");

        for (name, ends) in [("idle", &idle), ("up", &stuck_up), ("down", &stuck_down)] {
            let reset = [&ends.0, &ends.1].map(was_reset);
            assert_eq!(reset, [true, true], "client and target of {name}");
        }
        for end in transfers.into_iter().flatten() {
            let error = end.join().unwrap().unwrap_err();
            let by_reset = [ErrorKind::ConnectionReset, ErrorKind::BrokenPipe];
            assert!(by_reset.contains(&error.kind()), "{error}");
        }
    });
}

#[test]
fn a_second_signal_ends_the_wait_as_a_deadline_would() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let [proxy] = lab.start_proxies(lab.config());
    let held = hold(&lab, &proxy);
    let hook = begin_drain(&proxy);

    proxy.signal(Signal::SIGINT);
    throughout(LONG_ENOUGH, "the first only drains", || proxy.is_running());
    proxy.signal(Signal::SIGTERM);
    assert_eq!(last_report(&proxy)["outcome"], "deadline");
    assert_eq!(report(hook)["outcome"], "deadline");
    assert!(was_reset(&held));
}

#[test]
fn sigterm_after_a_finished_drain_waits_only_for_live_flows() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let [old, new] = lab.start_proxies(lab.config());
    lab.balancer.route(&[&new]);
    assert_eq!(report(begin_drain(&old))["outcome"], "safe");

    lab.balancer.route(&[&old, &new]);
    let straggler = hold(&lab, &old);
    old.signal(Signal::SIGTERM);
    throughout(LONG_ENOUGH, "it waits", || old.is_running());
    straggler.finish().unwrap();
    assert_eq!(last_report(&old)["outcome"], "safe");
}

#[test]
fn a_proxy_with_no_service_is_safe_at_once_and_makes_no_termination_log() {
    let lab = Lab::new();
    let proxy = lab.start_proxy(Launch::new(Config::default()).flags(&["--termination-log", "t"]));
    proxy.signal(Signal::SIGTERM);
    assert_eq!(last_report(&proxy)["outcome"], "safe");
    assert!(!proxy.config_path().with_file_name("t").exists());
}

#[test]
fn a_report_on_many_services_still_fits_what_kubelet_reads() {
    let lab = Lab::new();
    let service = |n: u16| lab.service(&format!("{n:0>100}")).tcp(11_000 + n, 1);
    let config = (0..200).map(service).fold(lab.config(), Config::service);
    let message = NamedTempFile::new().unwrap();
    let [proxy] = lab.start_proxies(with_message_in(
        config.set("drain.deadline", "1s"),
        &message,
    ));
    let hook = begin_drain(&proxy);
    proxy.signal(Signal::SIGTERM);
    assert!(proxy.wait_for_exit().success());

    let message = fs::read_to_string(&message).unwrap();
    for (text, limit) in [(message, 4096), (hook.response().body, 10_240)] {
        assert!(text.len() <= limit, "{} bytes", text.len());
        let report: Value = serde_json::from_str(&text).unwrap();
        assert!(report["omitted"].as_u64() > Some(100), "{report}");
    }
}

#[test]
fn keep_dataplane_exits_at_once_and_a_successor_carries_on() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let mut proxy = lab.start_proxy(Launch::new(lab.config()).env("OUTFALL_KEEP_DATAPLANE", "1"));
    let held = hold(&lab, &proxy);
    let hook = begin_drain(&proxy);

    proxy.signal(Signal::SIGTERM);
    assert!(proxy.wait_for_exit().success());
    assert_eq!(hook.response().status, 503);
    held.echo(2, 1000).unwrap();
    let _opened_meanwhile = hold(&lab, &proxy);

    proxy.start(lab.config());
    assert_eq!(proxy.active("echo"), 2);
    held.echo(3, 1000).unwrap();
}

#[test]
fn with_no_api_the_hook_drains_and_a_successor_inherits_none_of_that() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let mut proxy = lab.start_proxy(lab.config());
    let held = hold(&lab, &proxy);
    let hook = proxy.spawn_cli(&["drain", "--hook"]);
    eventually("the drain has begun", || proxy.get("/readyz").status == 503);

    proxy.kill();
    assert!(!hook.wait().status.success());
    proxy.start(lab.config());

    for route in ["/readyz", "/servingz"] {
        assert_eq!(proxy.get(route).status, 200);
    }
    assert_eq!(proxy.status()["drain"]["draining"], false);
    held.echo(2, 1000).unwrap();
    hold(&lab, &proxy);
}
