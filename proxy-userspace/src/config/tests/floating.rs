use std::time::Duration;

use super::{accepted, refused};
use crate::{
    config::{hash, to_json, to_lines},
    model::floating::Announce,
};

const FILE: &str = "\
version: v1
floating:
  addresses: [192.0.2.50, \"2001:db8::50\"]
  members:
  - 192.0.2.11
  - 192.0.2.12
  keyFile: key
  # more
services:
- name: db
  target: 198.51.100.1
  allowFrom: [10.0.0.0/8]
  ports: [{listenPort: 5432}]
";

#[track_caller]
fn edited(old: &str, new: &str) -> String {
    assert!(FILE.contains(old), "the file has no {old:?}");
    FILE.replacen(old, new, 1)
}

#[test]
fn the_defaults_are_filled_in_and_writing_them_changes_no_hash() {
    let config = accepted(FILE);
    let floating = config.floating.as_ref().unwrap();
    assert_eq!(
        (floating.port.get(), floating.interval, &floating.announce),
        (9005, Duration::from_millis(100), &Announce::L2)
    );
    let written = "port: 9005\n  interval: 100ms\n  announce: {mode: l2}";
    assert_eq!(hash(&accepted(edited("# more", written))), hash(&config));
}

#[test]
fn a_config_without_the_block_has_no_trace_of_it_in_its_canonical_form() {
    assert!(!to_json(&accepted("version: v1")).contains("floating"));
}

#[test]
fn each_mode_is_read_in_any_case_and_loads_again_from_its_canonical_form() {
    let webhook = |url: &str| Announce::Webhook {
        url: url.parse().unwrap(),
    };
    for (text, expected) in [
        ("{}", Announce::L2),
        ("{mode: ROUTE, table: 100}", Announce::Route { table: 100 }),
        (
            "{mode: Route, table: 4294967295}",
            Announce::Route { table: u32::MAX },
        ),
        (
            "{mode: webhook, url: 'http://[::1]:9006'}",
            webhook("http://[::1]:9006/"),
        ),
        (
            "{mode: Webhook, url: 'HTTPS://Cloud.test/a?b=C'}",
            webhook("https://cloud.test/a?b=C"),
        ),
    ] {
        let config = accepted(edited("# more", &format!("announce: {text}")));
        assert_eq!(config.floating.as_ref().unwrap().announce, expected);
        assert_eq!(accepted(to_json(&config)), config);
        assert_eq!(accepted(to_lines(&config)), config);
    }
}

#[test]
fn no_members_a_floating_source_and_one_run_of_ports_are_enough() {
    accepted(edited("\n  - 192.0.2.11\n  - 192.0.2.12", " []"));
    accepted(format!("{FILE}  sourceAddress: 192.0.2.50"));
    accepted(format!("{FILE}limits: {{sourcePorts: 65532-65535}}"));
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let both = "[192.0.2.50, \"2001:db8::50\"]";
    let many = Vec::from_iter((1..=65).map(|host| format!("10.0.0.{host}")));
    let many = format!("[{}]", many.join(", "));
    #[rustfmt::skip]
    let cases = [
        (both, "", "2: floating.addresses: a required value"),
        (both, "[]", "3: floating.addresses: the list is empty"),
        (both, &many, "3: floating.addresses: 65 addresses are over"),
        (both, "[192.0.2.50, 192.0.2.50]", "3: floating.addresses[1]: 192.0.2.50 is listed twice"),
        (both, "[127.0.0.1]", "3: floating.addresses[0]: \"127.0.0.1\" is a loopback"),
        (both, "[224.0.0.18]", "3: floating.addresses[0]: \"224.0.0.18\" is a multicast"),
        (both, "['fe80::1']", "3: floating.addresses[0]: \"fe80::1\" is a link-local"),
        (both, "[192.0.2.50/24]", "3: floating.addresses[0]: \"192.0.2.50/24\" has a prefix"),
        (both, "['2001:db8::50']", "11: services[0].target: there is no floating IPv4"),
        ("\n  - 192.0.2.11\n  - 192.0.2.12", "", "2: floating.members: a required value"),
        ("192.0.2.12", "192.0.2.11", "6: floating.members[1]: 192.0.2.11 is listed twice"),
        ("192.0.2.12", "192.0.2.50", "6: floating.members[1]: 192.0.2.50 is also a floating"),
        ("192.0.2.12", "2001:db8::12", "6: floating.members[1]: 2001:db8::12 is not of the family"),
        ("192.0.2.12", "node-2", "6: floating.members[1]: \"node-2\" is not an IP address"),
        ("keyFile: key", "", "2: floating.keyFile: a required value"),
        ("keyFile: key", "keyFile: ''", "7: floating.keyFile: this is not a path"),
        ("# more", "interval: 19ms", "8: floating.interval: \"19ms\" is out of range; write a time from 20ms to 10s"),
        ("# more", "interval: 11s", "8: floating.interval: \"11s\" is out of range"),
        ("# more", "port: 5432", "13: services[0].ports[0].listenPort: port 5432 is floating.port"),
        ("# more", "announce: {mode: BGP}", "8: floating.announce.mode: \"BGP\" is not a way"),
        ("# more", "announce: {mode: Route}", "8: floating.announce.table: a required value"),
        ("# more", "announce: {mode: Webhook}", "8: floating.announce.url: a required value"),
        ("# more", "announce: {table: 100}", "8: floating.announce.table: this key has no meaning in mode L2"),
        ("# more", "announce: {mode: Route, table: 9, url: a}", "8: floating.announce.url: this key has no meaning"),
        ("# more", "announce: {mode: Route, table: 0}", "8: floating.announce.table: \"0\" is out of range"),
        ("# more", "announce: {mode: Route, table: 254}", "8: floating.announce.table: table 254 is reserved"),
        ("198.51.100.1", "192.0.2.50", "11: services[0].target: 192.0.2.50 is a floating address"),
        ("allowFrom: [10.0.0.0/8]", "", "10: services[0].allowFrom: "),
        ("5432}]", "5432}]\n  sourceAddress: 192.0.2.11", "14: services[0].sourceAddress: 192.0.2.11 is not a floating"),
        ("5432}]", "5432}]\nlimits: {sourcePorts: 20001-20006}", "14: limits.sourcePorts: 20001-20006 has too few"),
        ("5432}]", "5432}]\nlimits: {sourcePorts: 5432-5435}", "14: limits.sourcePorts: 5432-5435 has too few"),
    ];
    let wrong = cases.iter().filter_map(|(old, new, start)| {
        let error = refused(edited(old, new));
        (!error.starts_with(&format!("f:{start}"))).then_some(error)
    });
    assert_eq!(Vec::from_iter(wrong), [""; 0]);
}

#[test]
fn a_bad_webhook_url_is_never_quoted() {
    for url in [
        "https://me:secret@cloud.test/",
        "https://me:secret/x@cloud.test/",
        "ftp://cloud.test/?token=secret",
        "http://cloud.test:0/?token=secret",
    ] {
        let announce = format!("announce: {{mode: Webhook, url: '{url}'}}");
        let error = refused(edited("# more", &announce));
        assert!(error.starts_with("f:8: floating.announce.url: the URL"));
        assert!(!error.contains("secret"), "{error}");
    }
}
