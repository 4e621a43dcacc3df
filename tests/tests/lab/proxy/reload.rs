//! Edits of the config under a running proxy.

use std::{fs, os::unix::fs::symlink, time::Instant};

use super::*;

fn reloads(proxy: &Proxy, result: &str) -> u64 {
    let metrics = proxy.metrics();
    metrics.count("outfall_config_reloads_total", &[("result", result)])
}

/// Rewrites the config, and waits until that is counted under `result`.
#[track_caller]
fn edit(proxy: &Proxy, config: impl ToString, result: &str) {
    let before = reloads(proxy, result);
    proxy.rewrite_config(config);
    eventually_eq(result, before + 1, || reloads(proxy, result));
}

#[test]
fn an_edit_moves_new_connections_within_two_seconds_and_leaves_open_ones() {
    let lab = Lab::new();
    let other = lab.add_target();
    let (first, second) = (lab.target.echo(TARGET_PORT), other.echo(TARGET_PORT));
    let proxy = lab.start_proxy(lab.config());
    let (held, hash) = (hold(&lab, &proxy), proxy.status()["config"]["hash"].take());

    let moved = lab
        .config()
        .set("services.0.target", other.address().to_string());
    let began = Instant::now();
    edit(&proxy, moved, "ok");
    assert!(began.elapsed() < Duration::from_secs(2));
    let _new = hold(&lab, &proxy);
    held.echo(2, 1000).unwrap();
    assert_eq!((first.peers().len(), second.peers().len()), (1, 1));
    assert_eq!(proxy.active("echo"), 2);
    assert_ne!(proxy.status()["config"]["hash"], hash);
}

#[test]
fn the_flows_of_a_removed_service_stay_counted_and_hold_a_drain() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(lab.config());
    let held = hold(&lab, &proxy);

    edit(
        &proxy,
        Config::default().set("drain.quietPeriod", "500ms"),
        "ok",
    );
    assert!(lab.client.try_connect(proxy.at(LISTEN_PORT)).is_err());
    held.echo(2, 1000).unwrap();
    assert_eq!(proxy.active("echo"), 1);
    assert_eq!(proxy.status()["services"][0]["state"], "removed");
    assert_eq!(proxy.metric("outfall_service_up", &[]), None);

    let hook = begin_drain(&proxy);
    throughout(LONG_ENOUGH, "it holds", || !hook.is_answered());
    held.finish().unwrap();
    assert_eq!(report(hook)["outcome"], "safe");
}

#[test]
fn a_bad_edit_keeps_the_last_good_config_and_is_logged_counted_and_shown() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(lab.config());
    let good = proxy.status()["config"].take();

    for (key, value, cause) in [
        ("drain.dedline", Value::from("1m"), "deadline"),
        (
            "services.0.ports.0.listenPort",
            HTTP_PORT.into(),
            "HTTP port",
        ),
    ] {
        edit(&proxy, lab.config().set(key, value), "error");
        let shown = proxy.status()["config"].take();
        assert_eq!(shown["hash"], good["hash"]);
        assert!(shown["error"].as_str().unwrap().contains(cause), "{shown}");
        eventually("it is logged", || proxy.log().contains(cause));
        assert_eq!(proxy.metric("outfall_config_stale", &[]), Some(1.0));
        assert_eq!(proxy.get("/readyz").status, 200);
        hold(&lab, &proxy);
    }

    edit(&proxy, lab.config(), "ok");
    assert_eq!(proxy.status()["config"], good);
}

#[test]
fn kubelets_symlink_swap_is_followed() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(Config::default());
    let beside = |name: &str| proxy.config_path().with_file_name(name);
    let link = |name: &str, to: &str| {
        symlink(to, beside("..tmp")).unwrap();
        fs::rename(beside("..tmp"), beside(name)).unwrap();
    };
    let publish = |version: &str, port: u16| {
        let config = lab.config().set("services.0.ports.0.listenPort", port);
        fs::create_dir(beside(version)).unwrap();
        fs::write(beside(version).join("config.yaml"), config.to_string()).unwrap();
        link("..data", version);
    };
    let forwards = |port| lab.client.try_connect(proxy.at(port)).is_ok();

    publish("..1", 11_001);
    link("config.yaml", "..data/config.yaml");
    eventually("the first version forwards", || forwards(11_001));
    publish("..2", 11_002);
    fs::remove_dir_all(beside("..1")).unwrap();
    eventually_eq("both are applied", 2, || reloads(&proxy, "ok"));
    assert_eq!([11_001, 11_002].map(forwards), [false, true]);
    assert_eq!(reloads(&proxy, "error"), 0);
}

#[test]
fn an_edit_of_the_table_size_is_reported_as_needing_a_restart() {
    let lab = Lab::new();
    let proxy = lab.start_proxy(lab.config().set("limits.flows", 1024));
    let notes = || proxy.status()["config"]["needsRestart"].take();
    assert_eq!(notes(), Value::Null);

    edit(&proxy, lab.config().set("limits.flows", 2048), "ok");
    assert!(
        notes()[0]
            .as_str()
            .unwrap()
            .contains("limits.flows is 2048")
    );
    assert_eq!(proxy.metric("outfall_flows_capacity", &[]), Some(1024.0));
}

#[test]
fn an_edit_that_could_not_be_read_for_lack_of_descriptors_applies_afterwards() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(Config::default());

    proxy.process().without_descriptors(|| {
        proxy.rewrite_config(lab.config());
        eventually("the read fails", || {
            proxy.log().contains("cannot read the file")
        });
    });

    eventually_eq("it is applied", 1, || reloads(&proxy, "ok"));
    hold(&lab, &proxy);
    assert_eq!(reloads(&proxy, "error"), 1);
    assert_eq!(proxy.status()["config"]["error"], Value::Null);
}

#[test]
fn a_lack_of_descriptors_takes_no_port_from_a_process_of_the_node() {
    let lab = Lab::new();
    let mut node = lab.add_proxy();
    let _server = node.echo(LISTEN_PORT);
    node.start(Launch::new(lab.config()).flags(&["--host-network"]));

    node.process().without_descriptors(|| {
        node.ip("link set eth0 mtu 1400");
        throughout(LONG_ENOUGH, "the process is reached", || {
            lab.client.try_connect(node.at(LISTEN_PORT)).is_ok()
        });
    });
}
