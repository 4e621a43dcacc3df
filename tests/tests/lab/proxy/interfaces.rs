//! Interfaces, addresses, routes and rules that are odd, but valid to the kernel.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use super::*;

/// Runs `ip` with its arguments in Latin-1.
#[track_caller]
fn ip_in_latin1(netns: &Netns, line: &str) {
    let bytes: Vec<u8> = line
        .chars()
        .map(|letter| letter.try_into().unwrap())
        .collect();
    let mut command = netns.command("ip");
    command.args(bytes.split(|byte| *byte == b' ').map(OsStr::from_bytes));
    Process::spawn(command).wait().success();
}

/// Starts a proxy, in a Pod and on a node, after `spoil` has been at the namespace.
fn serves_after(spoil: impl Fn(&Lab, &Proxy)) {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    for flags in [&[][..], &["--host-network"]] {
        let mut proxy = lab.add_proxy();
        spoil(&lab, &proxy);
        let before = proxy.exec("ip rule");
        proxy.start(Launch::new(lab.config()).flags(flags));
        hold(&lab, &proxy);
        assert_eq!(proxy.get("/healthz").status, 200);
        proxy.kill();
        proxy.cli(&["cleanup"]).success();
        assert_eq!(proxy.exec("ip rule"), before);
        assert!(lab.client.try_connect(proxy.at(LISTEN_PORT)).is_err());
    }
}

#[test]
fn an_alias_an_alternative_name_and_a_label_may_be_latin1() {
    serves_after(|_, proxy| {
        ip_in_latin1(proxy, "link set eth0 alias café");
        ip_in_latin1(proxy, "link property add dev eth0 altname réseau");
        ip_in_latin1(proxy, "address add 192.0.2.9/32 dev eth0 label eth0:é");
    });
}

#[test]
fn a_rule_may_name_an_interface_in_latin1() {
    serves_after(|_, proxy| ip_in_latin1(proxy, "rule add pref 0 iif café lookup local"));
}

#[test]
fn an_interface_may_have_hundreds_of_alternative_names() {
    serves_after(|_, proxy| {
        let add = |n| format!("link property add dev eth0 altname n{n:0>120}\n");
        proxy.ip(&String::from_iter((0..400).map(add)));
    });
}

#[test]
fn an_interface_whose_name_is_latin1_is_attached_to() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(lab.config());

    ip_in_latin1(&proxy, "link add café type veth peer name cafè");

    let expected = serde_json::json!(["caf\\xe8", "caf\\xe9", "eth0"]);
    eventually_eq("both ends have the programs", expected, || {
        let mut names = proxy.status()["dataplane"]["interfaces"].take();
        names.as_array_mut().unwrap().sort_by_key(Value::to_string);
        names
    });
    hold(&lab, &proxy);
    proxy.signal(Signal::SIGTERM);
    assert!(proxy.wait_for_exit().success());
}
