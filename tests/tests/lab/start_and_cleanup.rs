//! A start that cannot work says why, and an end leaves nothing behind.

use std::io::ErrorKind;

use outfall_tests::*;

const MISSPELT: &str = "\
version: v1
services:
  - name: db
    target: 10.83.2.2
    ports:
      - {listenPort: 10001, targetPrt: 7000}
";

#[test]
fn a_bad_config_exits_with_2_and_names_file_line_key_and_cure() {
    let lab = Lab::new();
    let mut proxy = lab.add_proxy();
    proxy.launch(MISSPELT);
    let path = proxy.config_path().display().to_string();

    for end in [proxy.process().wait(), proxy.cli(&["check-config", &path])] {
        assert_eq!(end.status.code(), Some(2), "{end:?}");
        for part in [&format!("{path}:6"), "targetPrt", "targetPort"] {
            assert!(end.stderr.contains(part), "no {part:?} in {end:?}");
        }
    }
    assert!(proxy.tc_attachments("eth0").is_empty());
}

#[test]
fn a_run_without_privilege_names_the_missing_capability() {
    let lab = Lab::new();
    let mut proxy = lab.add_proxy();

    proxy.launch(Launch::new(lab.config()).unprivileged());

    assert_eq!(proxy.wait_for_exit().code(), Some(1));
    assert!(proxy.log().contains("CAP_NET_ADMIN"));
}

/// Attaches a classic BPF filter that matches nothing to each of eth0's clsact hooks.
fn attach_foreign_filters(host: &Host) {
    host.exec("tc qdisc replace dev eth0 clsact");
    for hook in ["ingress", "egress"] {
        let mut tc = host.command("tc");
        tc.args([
            "filter",
            "add",
            "dev",
            "eth0",
            hook,
            "pref",
            "7",
            "bpf",
            "bytecode",
            "1,6 0 0 0",
        ]);
        Process::spawn(tc).wait().success();
    }
}

fn only_foreign_filters_remain_after(end: impl Fn(&Proxy)) {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let mut proxy = lab.add_proxy();
    attach_foreign_filters(&proxy);
    let foreign = proxy.tc_attachments("eth0");
    assert_eq!(foreign.len(), 2, "{foreign:?}");

    proxy.start(lab.config());
    let front = proxy.at(LISTEN_PORT);
    assert_eq!(
        Load {
            count: 10,
            ..Load::to(front)
        }
        .run(&lab.client)
        .completed,
        10
    );
    assert!(proxy.tc_attachments("eth0").len() > foreign.len());
    end(&proxy);

    assert_eq!(proxy.tc_attachments("eth0"), foreign);
    assert!(proxy.tc_attachments("lo").is_empty());
    let refusal = lab.client.try_connect(front).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    proxy.start(lab.config());
    assert_eq!(
        proxy.metrics().count("outfall_connections_total", &[]),
        0,
        "no state is left"
    );
}

#[test]
fn a_clean_exit_removes_ours_and_leaves_a_foreign_filter() {
    only_foreign_filters_remain_after(|proxy| {
        proxy.signal(Signal::SIGTERM);
        assert!(proxy.wait_for_exit().success());
    });
}

#[test]
fn cleanup_after_a_kill_removes_ours_and_leaves_a_foreign_filter() {
    only_foreign_filters_remain_after(|proxy| {
        proxy.kill();
        proxy.cli(&["cleanup"]).success();
        // With nothing left to remove it succeeds as well.
        proxy.cli(&["cleanup"]).success();
    });
}
