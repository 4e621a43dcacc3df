//! The Pod's own addresses, and their changes.

use super::*;

#[test]
fn a_target_that_is_the_pods_own_address_takes_only_its_service_down_while_it_is() {
    let lab = Lab::new();
    let other = lab.add_target();
    let _targets = [&lab.target, &other].map(|host| host.echo(TARGET_PORT));
    let mut proxy = lab.add_proxy();
    let own = Service::new("own", other.address()).tcp(11_000, TARGET_PORT);
    let config = lab.config().service(own);
    let change =
        |proxy: &Proxy, verb| proxy.ip(&format!("address {verb} {}/32 dev lo", other.address()));
    let forwards = |proxy: &Proxy, port| lab.client.try_connect(proxy.at(port)).is_ok();
    let is_down = |proxy: &Proxy| {
        let own = proxy.status()["services"][1].take();
        own["state"] == "down" && own["detail"].to_string().contains("own address")
    };

    change(&proxy, "add");
    proxy.start(&config);
    assert!(is_down(&proxy) && !forwards(&proxy, 11_000));
    hold(&lab, &proxy);

    proxy.rewrite_config(config.service(lab.service("third").tcp(11_001, TARGET_PORT)));
    eventually("the edit applies", || forwards(&proxy, 11_001));
    assert!(is_down(&proxy));

    change(&proxy, "delete");
    eventually("it is up", || forwards(&proxy, 11_000));
    change(&proxy, "add");
    eventually("it is down again", || is_down(&proxy));
}

#[test]
fn answers_follow_the_interfaces_address_and_a_drain_still_knows_its_own() {
    let lab = Lab::new();
    let [old] = lab.start_proxies(lab.config().set("drain.giveUpAfter", "1m"));
    let new = lab.start_proxy(lab.config());
    let signed = || old.get("/healthz").header("Pod-IPv4").map(str::to_owned);
    assert_eq!(signed(), Some(old.address().to_string()));

    // The balancer still reaches it, at an address that has moved to loopback.
    let (first, router) = (old.address(), old.link().gateways()[0]);
    old.ip(&format!(
        "address flush dev eth0 scope global
         address add 192.0.2.77/32 dev eth0
         address add {first}/32 dev lo
         route replace default via {router} dev eth0 onlink src {first}"
    ));
    eventually_eq("the header follows", Some("192.0.2.77".into()), signed);
    assert_eq!(old.status()["podIps"], serde_json::json!(["192.0.2.77"]));

    let hook = begin_drain(&old);
    await_only(&old, "routed");
    throughout(LONG_ENOUGH, "it holds", || !hook.is_answered());
    lab.balancer.route(&[&new]);
    assert_eq!(report(hook)["outcome"], "safe");
}
