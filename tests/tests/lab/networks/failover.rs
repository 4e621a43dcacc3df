//! New connections avoid an address that does not answer or cannot be used, until it recovers.

use std::{io::ErrorKind, net::TcpStream, thread};

use super::{flows::TRANSIT, named::Named, *};

in_both_families!(
    a_silent_address_is_avoided_until_it_answers,
    an_address_that_a_router_reports_unreachable_is_avoided_until_it_answers,
    an_address_without_a_route_is_avoided_until_it_has_one,
    an_address_under_an_ipsec_policy_is_avoided_until_that_is_removed,
    the_only_address_is_tried_however_long_it_is_silent,
    addresses_that_are_all_silent_are_still_tried,
);

/// The longest that an address may be silent before new connections avoid it.
const A_FEW_SECONDS: Duration = Duration::from_secs(8);

/// Callers that go on repeating their SYNs when they get no answer.
struct Callers<'a> {
    site: &'a Site,
    waiting: Vec<TcpStream>,
}

impl<'a> Callers<'a> {
    fn new(site: &'a Site) -> Self {
        let waiting = Vec::new();
        Self { site, waiting }
    }

    /// Begins connections, and tells how many are not established before a SYN would be repeated.
    fn failures(&mut self, count: usize) -> usize {
        let (client, frontend) = (&self.site.lab.client, self.site.frontend(LISTEN_PORT));
        let mut attempts: Vec<_> = (0..count).map(|_| client.begin_connect(frontend)).collect();
        thread::sleep(stretched(TRANSIT));
        attempts.retain(|attempt| attempt.peer_addr().is_err());
        let failures = attempts.len();
        self.waiting.extend(attempts);
        failures
    }
}

/// The `up` and `down` samples of `outfall_target_addresses`.
fn address_counts(site: &Site) -> [Option<f64>; 2] {
    let scrape = site.proxy.metrics();
    ["up", "down"].map(|state| {
        let labels = [("service", "first"), ("state", state)];
        scrape.get("outfall_target_addresses", &labels)
    })
}

fn unsilence(host: &Host) {
    host.nft("delete table inet silence");
}

/// The second of two addresses fails and recovers. Returns the reason that the status gave.
fn is_avoided(family: Family, fail: impl FnOnce(&Site), recover: impl FnOnce(&Site)) -> String {
    let named = Named::start(family, 2);
    let (site, mut callers) = (&named.site, Callers::new(&named.site));
    let await_both_in_use = |callers: &mut Callers| {
        let before = named.served();
        eventually("both addresses get connections", || {
            callers.failures(8) == 0 && (0..2).all(|n| named.served()[n] > before[n] + 8)
        });
    };
    await_both_in_use(&mut callers);

    fail(site);
    within(A_FEW_SECONDS, "new connections avoid the address", || {
        (callers.failures(24) == 0).then_some(())
    });
    // A caller may be used to find out whether the address is back.
    let failures: usize = (0..8).map(|_| callers.failures(12)).sum();
    assert!(failures <= 2, "{failures} of 96 connections failed");

    eventually_eq("up and down", [Some(1.0); 2], || address_counts(site));
    let status = site.status();
    assert_eq!(status["state"], "up");
    let down = status["downAddresses"].as_array().expect("downAddresses");
    assert_eq!(down.len(), 1, "{status}");
    assert_eq!(down[0]["address"], site.second_address().to_string());
    let reason = down[0]["reason"].as_str().expect("a reason").to_owned();
    assert!(!reason.is_empty());

    // Their repeated SYNs would pass for new connections.
    callers.waiting.clear();
    recover(site);
    await_both_in_use(&mut callers);
    eventually_eq("up and down", [Some(2.0), Some(0.0)], || {
        address_counts(site)
    });
    assert_eq!(site.status().get("downAddresses"), None);
    reason
}

fn a_silent_address_is_avoided_until_it_answers(family: Family) {
    is_avoided(
        family,
        |site| site.second.silence(TARGET_PORT),
        |site| unsilence(&site.second),
    );
}

fn an_address_that_a_router_reports_unreachable_is_avoided_until_it_answers(family: Family) {
    let route = |site: &Site, verb| {
        let to = site.second_address();
        let command = format!("route {verb} unreachable {to}");
        site.lab.node().ip(&command);
    };
    is_avoided(family, |site| route(site, "add"), |site| route(site, "del"));
}

fn an_address_without_a_route_is_avoided_until_it_has_one(family: Family) {
    let route = |site: &Site, kind, via: &str| {
        let to = site.second_address();
        site.proxy.ip(&format!("route replace {kind} {to} {via}"));
    };
    is_avoided(
        family,
        |site| route(site, "unreachable", ""),
        |site| route(site, "unicast", &site.hop(Target).via()),
    );
}

fn an_address_under_an_ipsec_policy_is_avoided_until_that_is_removed(family: Family) {
    let reason = is_avoided(
        family,
        |site| {
            let to = site.second_address();
            let policy = format!("xfrm policy add dst {to} dir out action block");
            site.proxy.ip(&policy);
        },
        |site| drop(site.proxy.ip("xfrm policy flush")),
    );
    assert!(reason.contains("IPsec"), "{reason}");
}

/// Every address goes silent. No caller is refused, and all get through once the targets answer.
fn is_still_tried(family: Family, addresses: usize) {
    let named = Named::start(family, addresses);
    let (site, mut callers) = (&named.site, Callers::new(&named.site));
    let hosts = [&site.lab.target, &site.second];
    hosts.iter().for_each(|host| host.silence(TARGET_PORT));

    throughout(A_FEW_SECONDS, "no connection is established", || {
        callers.failures(4) == 4
    });
    let errors = callers.waiting.iter().map(|caller| caller.take_error());
    let errors: Vec<ErrorKind> = errors.filter_map(|e| Some(e.unwrap()?.kind())).collect();
    assert_eq!(errors, []);

    callers.waiting.clear();
    hosts.into_iter().for_each(unsilence);
    assert_eq!(callers.failures(16), 0);
}

fn the_only_address_is_tried_however_long_it_is_silent(family: Family) {
    is_still_tried(family, 1);
}

fn addresses_that_are_all_silent_are_still_tried(family: Family) {
    is_still_tried(family, 2);
}
