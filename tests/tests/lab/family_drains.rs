//! Each address family is drained by itself.

use std::{collections::BTreeSet, time::Duration};

use outfall_tests::{
    dns::{Mode, NameServer},
    traffic::echo_datagram,
    *,
};
use serde_json::Value;

const TTL: Duration = Duration::from_secs(1);
/// Two of the lab's quiet periods: a drain that were free to end would have ended.
const LONG_ENOUGH: Duration = Duration::from_secs(1);

fn dual_stack() -> Lab {
    Lab::wired(Wiring {
        dual_stack: true,
        ..Wiring::default()
    })
}

const HEALTH_URL: &str = "http://echo.egress.svc:9002/healthz";

/// Two proxies for which [`HEALTH_URL`] names both addresses of the balancer, as in a cluster.
fn start(lab: &Lab, config: Config) -> (NameServer, [Proxy; 2]) {
    let dns = NameServer::start(&lab.target, TTL);
    let cluster_ips = [lab.balancer.at(0).ip(), lab.balancer.at6(0).ip()];
    dns.set("echo.egress.svc.cluster.test", &cluster_ips);
    let config = config.set("drain.giveUpAfter", "1m");
    let proxies = lab.start_proxies(dns.launch(config.set("services.0.healthCheck", HEALTH_URL)));
    (dns, proxies)
}

/// The reason and one more field of each thing that the drain waits for.
fn waits(proxy: &Proxy, field: &str) -> BTreeSet<String> {
    let status = proxy.status();
    let waiting = status["drain"]["progress"]["waiting"].as_array();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let describe = |entry: &Value| format!("{} {}", text(&entry[field]), text(&entry["reason"]));
    waiting.into_iter().flatten().map(describe).collect()
}

#[test]
fn every_pairing_of_families_holds_a_drain_until_its_flows_end() {
    let lab = dual_stack();
    let _target = lab.target.echo(TARGET_PORT);
    let pick = |host: &Host, family| match family {
        4 => host.address(),
        _ => host.address6(),
    };
    let pairings = [(4, 4), (4, 6), (6, 4), (6, 6)].map(|(client, target)| {
        (
            format!("{client}to{target}"),
            client,
            target,
            11_000 + 10 * client + target,
        )
    });
    let mut config = lab.config();
    for (name, _, target, port) in &pairings {
        let service = Service::new(name, pick(&lab.target, *target)).set("healthCheck", HEALTH_URL);
        config = config.service(service.tcp(*port, TARGET_PORT).udp(*port, TARGET_PORT));
    }
    let (_dns, [old, new]) = start(&lab, config);
    let fronts = pairings
        .each_ref()
        .map(|pairing| (pick(&old, pairing.1), pairing.3).into());
    let streams = fronts.map(|front| lab.client.connect(front));
    let sockets = fronts.map(|front| lab.client.udp(front));
    let all = BTreeSet::from(pairings.map(|pairing| pairing.0 + " connections"));
    lab.balancer.route(&[&new]);

    let hook = old.begin("POST", "/drain?wait");
    eventually_eq("TCP holds it", all.clone(), || waits(&old, "service"));
    let chatter = || {
        sockets
            .iter()
            .for_each(|socket| echo_datagram(socket, 1, 100).unwrap())
    };
    for stream in streams {
        stream.echo(1, 100_000).unwrap();
        chatter();
        stream.finish().unwrap();
    }
    throughout(LONG_ENOUGH, "UDP holds it", || {
        chatter();
        !hook.is_answered()
    });
    eventually_eq("each UDP flow holds it", all, || {
        chatter();
        waits(&old, "service")
    });
    assert_eq!(hook.response().json()["outcome"], "safe");
}

#[test]
fn one_family_that_is_still_routed_holds_the_drain_also_without_dns() {
    let lab = dual_stack();
    let (dns, [old, new]) = start(&lab, lab.config());
    let hook = old.begin("POST", "/drain?wait");
    for (routed, withdrawn, wait) in [
        (Scope::Ipv4, Scope::Ipv6, "IPv4 routed"),
        (Scope::Ipv6, Scope::Ipv4, "IPv6 routed"),
    ] {
        lab.balancer.route_for(routed, &[&old, &new]);
        lab.balancer.route_for(withdrawn, &[&new]);
        eventually_eq("it waits", [wait.into()].into(), || waits(&old, "family"));
        dns.set_mode(Mode::Failing);
        throughout(LONG_ENOUGH, "it holds", || !hook.is_answered());
    }
    lab.balancer.route(&[&new]);
    assert_eq!(hook.response().json()["outcome"], "safe");
}
