//! Name servers that fall silent and return, and files that cannot be read.

use super::*;

const MANY: u16 = 400;

fn name(n: u16) -> String {
    format!("s{n}.example.test")
}

/// How many Services have this address and no other.
fn count_at(proxy: &Proxy, address: IpAddr) -> u16 {
    let status = proxy.status();
    let services = status["services"].as_array().unwrap().iter();
    services
        .filter(|service| service["addresses"] == json!([address]))
        .count() as u16
}

#[test]
fn a_silent_first_server_does_not_delay_each_name_and_is_first_again_when_it_returns() {
    let lab = Lab::new();
    let (spare, ttl) = (lab.add_target(), 3 * TTL);
    let [first, second] = [&lab.target, &spare].map(|host| NameServer::start(host, ttl));
    let [a, b, c] = [1, 2, 3].map(|n| IpAddr::from([192, 0, 2, n]));
    let set_all = |dns: &NameServer, to| (0..MANY).for_each(|n| dns.set(&name(n), &[to]));
    first.set_mode(Mode::Silent);
    set_all(&second, a);
    let servers = [&lab.target, &spare].map(|host| format!("nameserver {}\n", host.address()));
    first.write("resolv.conf", &servers.concat());
    let services = (0..MANY).map(|n| named(&name(n), PORT + n));
    let mut proxy = lab.add_proxy();

    // With the full wait for each name, either step would take 25 s. The limits leave room for a
    // busy machine.
    proxy.launch(first.launch(services.fold(Config::default(), Config::service)));
    eventually("it asks", || first.questions() > 0);
    within(6 * SLACK, "it is ready", || {
        proxy
            .try_get("/readyz")
            .filter(|answer| answer.status == 200)
    });
    assert_eq!(count_at(&proxy, a), MANY);
    set_all(&second, b);
    within(ttl + 3 * SLACK, "all names follow", || {
        (count_at(&proxy, b) == MANY).then_some(())
    });

    // Too slow for the head start of a silent server.
    set_all(&first, c);
    first.set_mode(Mode::Slow(Duration::from_millis(200)));
    eventually_eq("the first is believed", MANY, || count_at(&proxy, c));
}

#[test]
fn a_zone_on_which_the_first_server_is_silent_sends_no_other_name_to_the_second() {
    let lab = Lab::new();
    let spare = lab.add_target();
    let [first, second] = [&lab.target, &spare].map(|host| NameServer::start(host, TTL));
    first.set_mode(Mode::Slow(Duration::from_millis(200)));
    first.set_mode_in("broken.test", Mode::Silent);
    first.set(NAME, &[lab.target.address()]);
    second.set("db.broken.test", &[spare.address()]);
    let servers = [&lab.target, &spare].map(|host| format!("nameserver {}\n", host.address()));
    first.write("resolv.conf", &servers.concat());
    let config = Config::default().service(named(NAME, PORT));
    let proxy = lab.start_proxy(first.launch(config.service(named("db.broken.test", PORT + 1))));

    await_addresses(&proxy, "db.broken.test", &[spare.address()]);
    throughout(2 * SLACK, "the second's denial is not heard", || {
        status(&proxy, NAME)["state"] == "up"
    });
}

#[test]
fn a_hosts_file_that_cannot_be_read_for_a_while_is_not_taken_for_empty() {
    let lab = Lab::new();
    let dns = NameServer::start(&lab.target, TTL);
    let listed = [lab.target.address()];
    dns.write("hosts", &format!("{} {NAME}\n", listed[0]));
    let proxy = lab.start_proxy(dns.launch(Config::default().service(named(NAME, PORT))));

    proxy.process().without_descriptors(|| {
        eventually("a lookup fails", || {
            proxy.log().contains("last good addresses")
        });
    });

    assert!(proxy.log().contains("/etc/hosts"), "{}", proxy.log());
    eventually("it recovers", || proxy.log().contains("resolves again"));
    assert_eq!(
        (status(&proxy, NAME)["addresses"].take(), dns.questions()),
        (json!(listed), 0)
    );
}
