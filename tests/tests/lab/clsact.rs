//! Sharing an interface's qdisc with other tools. These tell most on a kernel without TCX.

use std::time::Duration;

use outfall_tests::*;

/// Adds or replaces an ingress filter that lets each packet go on to the next.
fn bystander(host: &Host, verb: &str, place: &str) {
    let mut tc = host.command("tc");
    tc.args(["filter", verb, "dev", "eth0", "ingress"]);
    tc.args(place.split(' '));
    tc.args(["bpf", "bytecode", "1,6 0 0 0"]);
    Process::spawn(tc).wait().success();
}

fn forwards(lab: &Lab, proxy: &Proxy) {
    let _server = lab.target.echo(TARGET_PORT);
    let stream = lab.client.connect(proxy.at(LISTEN_PORT));
    stream.echo(1, 1000).unwrap();
}

#[test]
fn a_tool_that_replaces_its_own_filter_by_handle_leaves_ours() {
    let lab = Lab::new();
    let proxy = lab.start_proxy(lab.config());
    proxy.kill();

    proxy.exec("tc qdisc replace dev eth0 clsact");
    bystander(&proxy, "replace", "pref 1 handle 1");

    forwards(&lab, &proxy);
}

#[test]
fn a_filter_of_another_chain_is_not_taken_to_be_ahead() {
    let lab = Lab::new();
    let mut proxy = lab.add_proxy();
    proxy.exec("tc qdisc add dev eth0 clsact");
    bystander(&proxy, "add", "chain 5 pref 1");

    proxy.start(lab.config());

    forwards(&lab, &proxy);
    throughout(Duration::from_secs(2), "it attached once", || {
        proxy.log().matches("attached").count() == 1
    });
}

#[test]
fn a_plain_ingress_qdisc_with_a_filter_that_has_actions_serves_as_well() {
    let lab = Lab::new();
    let mut proxy = lab.add_proxy();
    proxy.exec("tc qdisc add dev eth0 ingress");
    proxy.exec("tc filter add dev eth0 ingress pref 9 u32 match ip dport 9 0xffff action mirred egress mirror dev lo");

    proxy.start(lab.config());

    forwards(&lab, &proxy);
}
