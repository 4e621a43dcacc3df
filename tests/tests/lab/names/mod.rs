//! Targets that are DNS names.

mod c_library;
mod servers;

use std::{
    fs,
    io::ErrorKind,
    net::{IpAddr, TcpStream},
    time::{Duration, Instant},
};

use outfall_tests::{
    dns::{Mode, NameServer},
    traffic::echo_datagram,
    *,
};
use serde_json::{Value, json};

const NAME: &str = "db.example.test";
const PORT: u16 = 10002;
const TTL: Duration = Duration::from_secs(1);
const SLACK: Duration = Duration::from_secs(2);

fn named(name: &str, port: u16) -> Service {
    Service::new(name, name)
        .tcp(port, TARGET_PORT)
        .udp(port, TARGET_PORT)
}

fn status(proxy: &Proxy, name: &str) -> Value {
    let status = proxy.status();
    let mut services = status["services"].as_array().unwrap().iter();
    services
        .find(|service| service["name"] == name)
        .unwrap()
        .clone()
}

#[track_caller]
fn await_addresses(proxy: &Proxy, name: &str, addresses: &[IpAddr]) {
    let read = || status(proxy, name)["addresses"].clone();
    eventually_eq(name, json!(addresses), read);
}

#[track_caller]
fn await_down(proxy: &Proxy, name: &str, cause: &str) {
    eventually(&format!("{name} is down: {cause}"), || {
        let detail = &status(proxy, name)["detail"];
        detail.as_str().is_some_and(|detail| detail.contains(cause))
    });
    let up = proxy.metric("outfall_service_up", &[("service", name)]);
    assert_eq!(up, Some(0.0));
}

#[track_caller]
fn converse(lab: &Lab, proxy: &Proxy, port: u16) -> TcpStream {
    let stream = lab.client.connect(proxy.at(port));
    stream.echo(1, 100).unwrap();
    stream
}

#[test]
fn a_name_is_followed_within_its_ttl_while_old_flows_and_a_busy_service_lose_nothing() {
    let lab = Lab::new();
    let (host_a, host_b) = (lab.add_target(), lab.add_target());
    let [_busy, a, b] = [&lab.target, &host_a, &host_b].map(|host| host.echo(TARGET_PORT));
    let dns = NameServer::start(&lab.target, TTL);
    let proxy = lab.start_proxy(dns.launch(lab.config().service(named(NAME, PORT))));
    let load = Load {
        per_second: Some(100),
        long: 2,
        ..Load::to(proxy.at(LISTEN_PORT))
    };
    let load = load.start(&lab.client);
    let change = |addresses: &[IpAddr]| {
        dns.set(NAME, addresses);
        let changed = Instant::now();
        match addresses {
            [] => await_down(&proxy, NAME, "has no address"),
            _ => await_addresses(&proxy, NAME, addresses),
        }
        assert!(changed.elapsed() < TTL + SLACK, "{:?}", changed.elapsed());
    };
    let attempt = || {
        lab.client
            .try_connect(proxy.at(PORT))
            .map(drop)
            .map_err(|error| error.kind())
    };

    await_down(&proxy, NAME, "does not exist");
    assert_eq!(attempt(), Err(ErrorKind::ConnectionRefused));
    change(&[host_a.address()]);
    let (old, old_udp) = (converse(&lab, &proxy, PORT), lab.client.udp(proxy.at(PORT)));
    echo_datagram(&old_udp, 1, 100).unwrap();
    change(&[]);
    assert_eq!(attempt(), Err(ErrorKind::ConnectionRefused));
    old.echo(2, 1000).unwrap();
    change(&[host_a.address()]);
    converse(&lab, &proxy, PORT);
    change(&[host_b.address()]);
    converse(&lab, &proxy, PORT);
    old.echo(3, 1000).unwrap();
    echo_datagram(&old_udp, 2, 100).unwrap();

    // A had two connections and the first datagram. B had the last connection and the second.
    assert_eq!((a.peers().len(), b.peers().len()), (3, 2));
    let stats = load.stop();
    assert!(stats.lost == 0 && stats.completed > 50, "{stats:?}");
}

#[test]
fn the_last_good_answer_outlives_an_outage_and_a_restart_but_not_a_denial() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let dns = NameServer::start(&lab.target, TTL);
    dns.set(NAME, &[lab.target.address()]);
    let launch = dns.launch(Config::default().service(named(NAME, PORT)));
    let mut proxy = lab.start_proxy(launch.clone());

    for (count, mode) in (1..).zip([Mode::Failing, Mode::Silent]) {
        let serves_until = |line: &str| {
            eventually(line, || {
                converse(&lab, &proxy, PORT).finish().unwrap();
                proxy.log().matches(line).count() >= count
            });
        };
        dns.set_mode(mode);
        serves_until("keeping the last good addresses");
        throughout(TTL, "it serves", || {
            converse(&lab, &proxy, PORT).finish().is_ok()
        });
        dns.set_mode(Mode::Answering);
        serves_until("resolves again");
    }
    dns.set_mode(Mode::Failing);
    proxy.kill();
    proxy.start(launch);
    converse(&lab, &proxy, PORT);

    dns.remove(NAME);
    dns.set_mode(Mode::Answering);
    await_down(&proxy, NAME, "does not exist");
}

#[test]
fn every_address_of_both_families_is_used_and_a_long_ttl_is_respected() {
    let lab = Lab::wired(Wiring {
        dual_stack: true,
        ..Wiring::default()
    });
    let hosts = [(); 4].map(|()| lab.add_target());
    let servers = hosts.each_ref().map(|host| host.echo(TARGET_PORT));
    let dns = NameServer::start(&lab.target, Duration::from_secs(600));
    let [a, b, c, d] = &hosts;
    dns.set(
        NAME,
        &[a.address(), b.address(), c.address6(), d.address6()],
    );
    let proxy = lab.start_proxy(dns.launch(Config::default().service(named(NAME, PORT))));

    for (front, servers) in [proxy.address(), proxy.address6()]
        .into_iter()
        .zip(servers.chunks(2))
    {
        let stats = Load {
            count: 60,
            ..Load::to((front, PORT).into())
        }
        .run(&lab.client);
        assert_eq!(stats.completed, 60, "{stats:?}");
        let shares = [0, 1].map(|n| servers[n].peers().len());
        assert!(
            !shares.contains(&0) && shares[0] + shares[1] == 60,
            "{shares:?}"
        );
    }
    let asked = dns.questions();
    throughout(SLACK, "nothing is asked", || dns.questions() == asked);
}

#[test]
fn a_name_that_leads_where_no_target_may_be_is_down_for_the_proxy_and_the_doctor() {
    let lab = Lab::new();
    let (dns, mut proxy) = (NameServer::start(&lab.target, TTL), lab.add_proxy());
    let cases = [
        ("local.test", [127, 0, 0, 1].into(), "loopback"),
        ("link.test", "fe80::1".parse().unwrap(), "link-local"),
        ("group.test", [239, 1, 2, 3].into(), "multicast"),
        ("own.test", proxy.address(), "own address"),
    ];
    let mut config = lab.config();
    for (port, (name, address, _)) in (PORT..).zip(cases) {
        dns.set(name, &[lab.target.address(), address]);
        config = config.service(named(name, port));
    }
    proxy.start(dns.launch(config));

    let mut doctor = proxy.command("unshare");
    let script = r#"mount --bind "$0" /etc && exec "$1" doctor --config "$2""#;
    doctor.args(["--mount", "sh", "-c", script]).arg(dns.etc());
    doctor.arg(proxy::binary()).arg(proxy.config_path());
    let findings = Process::spawn(doctor).wait().stdout;
    for (name, _, cause) in cases {
        await_down(&proxy, name, cause);
        let mut lines = findings.lines();
        assert!(
            lines.any(|line| line.contains(name) && line.contains(cause)),
            "{findings}"
        );
    }
    assert_eq!(status(&proxy, "echo")["state"], "up");
}

#[test]
fn the_search_list_the_hosts_file_long_answers_and_dropped_aaaa_questions_all_work() {
    let lab = Lab::new();
    let (dns, good) = (NameServer::start(&lab.target, TTL), [lab.target.address()]);
    let other = [lab.client.address()];
    // Too many for a datagram.
    let many: Vec<IpAddr> = (2..32).map(|n| [10, 83, 200, n].into()).collect();
    let long = format!("{}.test", "x".repeat(60));
    dns.set(&long, &many);
    dns.set("db.prod.svc.cluster.test", &good);
    dns.set("db.prod", &other);
    dns.set("listed.test", &other);
    dns.write("hosts", &format!("{} listed.test\n", good[0]));
    let names = [
        ("db.prod", &good[..]),
        ("listed.test", &good),
        (&long, &many),
    ];
    let services = (PORT..)
        .zip(names)
        .map(|(port, (name, _))| named(name, port));
    let config = services.fold(Config::default(), Config::service);

    for mode in [Mode::Answering, Mode::DeafToIpv6] {
        dns.set_mode(mode);
        let proxy = lab.start_proxy(dns.launch(&config));
        for (name, addresses) in names {
            await_addresses(&proxy, name, addresses);
        }
    }
}

#[test]
#[ignore = "a full run"]
fn full_a_missing_resolv_conf_troubles_only_names_and_a_second_server_is_only_a_fallback() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let spare = lab.add_target();
    let [first, second] = [&lab.target, &spare].map(|host| NameServer::start(host, TTL));
    first.set(NAME, &[lab.target.address()]);
    second.set(NAME, &[spare.address()]);
    fs::remove_file(first.etc().join("resolv.conf")).unwrap();
    let proxy = lab.start_proxy(first.launch(lab.config().service(named(NAME, PORT))));
    await_down(&proxy, NAME, "/etc/resolv.conf");
    converse(&lab, &proxy, LISTEN_PORT);

    first.write(
        "resolv.conf",
        &(first.resolv_conf() + &second.resolv_conf()),
    );
    await_addresses(&proxy, NAME, &[lab.target.address()]);
    assert_eq!(second.questions(), 0);
    first.set_mode(Mode::Failing);
    await_addresses(&proxy, NAME, &[spare.address()]);
}

#[test]
#[ignore = "a full run"]
fn full_serial_4096_names_cost_two_questions_for_each_ttl_and_one_change_among_them_is_followed() {
    let lab = Lab::new();
    let (ttl, moved) = (Duration::from_secs(20), lab.add_target());
    let dns = NameServer::start(&lab.target, ttl);
    let services = (0..4096).map(|n| {
        let name = format!("s{n}.example.test");
        dns.set(&name, &[lab.target.address()]);
        json!({"name": name, "target": name, "ports": [{"listenPort": PORT + n}]})
    });
    let config = Config::default().set("services", Vec::from_iter(services));
    let mut proxy = lab.add_proxy();
    proxy.launch(dns.launch(config));
    // Unoptimized, the 32,768 first questions take longer than the lab's patience.
    within(5 * PATIENCE, "it is ready", || {
        proxy
            .try_get("/readyz")
            .filter(|answer| answer.status == 200)
    });
    eventually_eq("all are up", Some(4096.0), || {
        proxy.metric("outfall_service_up", &[])
    });

    let server = moved.listen(PORT);
    let asked = dns.questions();
    dns.set("s0.example.test", &[moved.address()]);
    within(ttl + SLACK, "the change is followed", || {
        lab.client.try_connect(proxy.at(PORT)).ok()
    });
    server.accept();
    // Walking the search list would take eight.
    within(ttl, "all are renewed", || {
        (dns.questions() >= asked + 2 * 4096).then_some(())
    });
    throughout(SLACK, "no more is asked", || {
        dns.questions() < asked + 3 * 4096
    });
}

#[test]
fn a_name_that_moves_outside_allowed_targets_takes_its_service_down() {
    let lab = Lab::new();
    let forbidden = lab.add_target();
    let [_allowed, outside] = [&lab.target, &forbidden].map(|host| host.echo(TARGET_PORT));
    let dns = NameServer::start(&lab.target, TTL);
    dns.set(NAME, &[lab.target.address()]);
    let service = named(NAME, PORT).set("allowedTargets", json!([lab.target.address()]));
    let proxy = lab.start_proxy(dns.launch(Config::default().service(service)));
    converse(&lab, &proxy, PORT);

    dns.set(NAME, &[lab.target.address(), forbidden.address()]);

    await_down(&proxy, NAME, "outside allowedTargets");
    assert!(
        lab.client
            .connect_from(lab.client.at(0), proxy.at(PORT))
            .is_err()
    );
    assert!(outside.peers().is_empty());
    let seen = lab
        .client
        .http("GET", proxy.http_address(), "/status")
        .json();
    assert_eq!(
        seen["services"][0]["detail"],
        "the target is outside allowedTargets"
    );
}
