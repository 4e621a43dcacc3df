use super::{EXAMPLE, edited, refused};

/// Each case: the text to replace in the example, its replacement, and how the error begins and
/// what else it says.
#[track_caller]
fn check(cases: &[(&str, &str, &str, &str)]) {
    for (old, new, place, words) in cases {
        let error = refused(edited(old, new));
        assert!(
            error.starts_with(place) && error.contains(words),
            "{new:?} gave {error}"
        );
    }
}

/// The same, for several replacements of one value.
#[track_caller]
fn check_value(old: &str, place: &str, cases: &[(&str, &str)]) {
    for (new, words) in cases {
        check(&[(old, new, place, words)]);
    }
}

#[test]
fn an_unknown_key_suggests_the_nearest() {
    check(&[
        (
            "listenPort",
            "listen_port",
            "f:8: services[0].ports[0].listen_port:",
            "`listenPort`?",
        ),
        (
            "healthCheck",
            "helthcheck",
            "f:11: services[0].helthcheck:",
            "`healthCheck`?",
        ),
        ("version: v1", "Version: v1", "f:2: Version:", "`version`?"),
        (
            "  udp",
            "  zzz",
            "f:36: timeouts.zzz:",
            "tcpEstablished, tcpHandshake, tcpHalfClosed, udp",
        ),
        (
            "targetPort: 53}",
            "targetPort:53}",
            "f:18:",
            "space after the colon",
        ),
    ]);
}

#[test]
fn a_clash_names_both_lines() {
    check(&[
        (
            "name: office-dns",
            "name: orders-db",
            "f:15: services[1].name:",
            "line 4",
        ),
        (
            "TCP, listenPort: 10053",
            "TCP, listenPort: 10001",
            "f:19: services[1].ports[1].listenPort:",
            "\"orders-db\" on line 8",
        ),
        (
            "via: wg0",
            "via: wg0\n    via: wg1",
            "f:22: services[1].via: duplicate",
            "line 21",
        ),
        ("limits:", "drain:", "f:29: drain: duplicate", "line 23"),
    ]);
}

#[test]
fn a_version_must_be_known_and_stand_alone() {
    check(&[
        ("version: v1", "", "f:3: version:", "`version: v1`"),
        (
            "version: v1",
            "version: v2",
            "f:2: version:",
            "\"v2\" is unknown",
        ),
        ("version: v1", "version: v1\nv1: {}", "f:3: v1:", "beside"),
        (
            "version: v1",
            "version: v2\nv1: {version: v3}",
            "f:3: v1.version:",
            "another",
        ),
        (
            "version: v1",
            "version: v2\nv1: {drain: 1}",
            "f:3: v1.drain:",
            "found \"1\"; write `key: value` pairs",
        ),
        (
            "version: v1",
            "apiVersion: v1",
            "f:2: apiVersion:",
            "manifest",
        ),
    ]);
}

#[test]
fn a_target_must_be_another_host() {
    check_value(
        "192.0.2.10",
        "f:5: services[0].target:",
        &[
            ("127.0.0.2", "loopback"),
            ("::1", "loopback"),
            ("::ffff:127.0.0.1", "loopback"),
            ("LocalHost.", "loopback"),
            ("169.254.1.1", "link-local"),
            ("fe80::1", "link-local"),
            ("224.0.0.1", "multicast"),
            ("ff02::1", "multicast"),
            ("255.255.255.255", "broadcast"),
            ("0.0.0.0", "unspecified"),
            ("'::'", "unspecified"),
            ("192.0.2.010", "leading zeros"),
            ("192.0.2", "neither"),
            ("a..b", "neither"),
            ("db:5432", "targetPort"),
            ("tcp://db", "URL"),
            ("b\u{fc}ro.example", "xn--"),
            ("[a, b]", "a list"),
            ("!env DB", "tag"),
        ],
    );
}

#[test]
fn an_ambiguous_or_impossible_value_is_refused() {
    check_value(
        "10001",
        "f:8: services[0].ports[0].listenPort:",
        &[
            ("0", "1 to 65535"),
            ("65536", "out of range"),
            ("0443", "octal"),
            ("10.000", "thousands"),
            ("80.5", "whole"),
            ("inf", "whole"),
        ],
    );
    check_value(
        "udp: 2m",
        "f:36: timeouts.udp:",
        &[
            ("udp: 120", "no unit"),
            ("udp: 0s", "zero"),
            ("udp: 31d", "30 days"),
            ("udp: -1s", "not a duration"),
            ("udp: 18446744073709551615s 1000ms", "30 days"),
        ],
    );
    check_value(
        "262144",
        "f:30: limits.flows:",
        &[("15", "16 to"), ("16777217", "16777216")],
    );
    check_value(
        "20000-29999",
        "f:31: limits.sourcePorts:",
        &[("9-8", "lower first"), ("10001", "listen port")],
    );
    check_value(
        "198.51.100.7",
        "f:13: services[0].sourceAddress:",
        &[
            ("", "no value"),
            ("[]", "one of each family"),
            ("[10.0.0.1, 10.0.0.2]", "one of each family"),
            ("10.0.0.0/8", "not an IP address"),
            ("127.0.0.1", "loopback"),
            ("fd00::1", "family of the target"),
        ],
    );
    check_value(
        "wg0",
        "f:21: services[1].via:",
        &[
            ("", "no value"),
            ("a/b", "interface"),
            ("sixteen-letters-", "15"),
        ],
    );
    check_value(
        "[10.89.0.0/16]",
        "f:12: services[0].allowFrom",
        &[
            ("", "no value"),
            ("10.89.0.0/16", "write a list"),
            ("[10.89.0.1/16]", "10.89.0.0/16"),
            ("[10.0.0.0/33]", "not a network"),
        ],
    );
    check_value(
        "http://orders-db.egress.svc:9002",
        "f:11: services[0].healthCheck:",
        &[
            ("https://db", "http://"),
            ("http://db:99999", "port"),
            ("http://u:p@db", "credentials"),
        ],
    );
}

#[test]
fn broken_text_is_explained() {
    check(&[
        ("  - name: orders", "\t- name: orders", "f:4:", "tab"),
        ("version: v1", "version:\u{a0}v1", "f:2:", "no-break space"),
        ("version: v1", "```yaml\nversion: v1", "f:2:", "fence"),
        ("limits:", "---\nlimits:", "f:30:", "second YAML document"),
        ("limits:", "\0limits:", "f:29:", "NUL"),
        ("[10.89.0.0/16]", "&a [*a]", "f:12:", "own anchor"),
    ]);
    assert!(refused("# nothing\n").contains("empty"));
    let latin1 = [EXAMPLE.as_bytes(), b"# caf\xe9"].concat();
    let line = EXAMPLE.lines().count() + 1;
    assert!(refused(latin1).starts_with(&format!("f:{line}: this line is not UTF-8")));
}

#[test]
fn an_error_is_one_short_line_whatever_the_value() {
    let error = refused(edited(
        "TCP",
        &format!("\"\\e[31m\\n{}\"", "x".repeat(9000)),
    ));
    assert!(
        error.len() < 200 && !error.contains(char::is_control),
        "{error}"
    );
}

#[test]
fn a_restriction_with_no_value_is_refused_however_it_is_written() {
    for rest in [
        "allowFrom: ",
        "allowFrom",
        "allowFrom: &a ",
        "<<: {via: }",
        "via: !env ",
    ] {
        let service = format!("{{name: a, target: b, ports: [{{listenPort: 1}}], {rest}}}");
        let error = refused(format!("version: v1\nservices: [{service}]"));
        assert!(
            error.contains("no value") || error.contains("`!tag`"),
            "{error}"
        );
    }
    let place = "f:12: services[0].allowFrom: the key has no value";
    check_value("[10.89.0.0/16]", place, &[("&a", ""), ("# none yet", "")]);
}

#[test]
fn an_error_names_the_list_or_the_item_that_it_is_about() {
    let head = "version: v1\nservices:\n";
    let first = "- <<: &shared {via: wg0}\n  name: a\n  target: b\n  ports:\n  - listenPort: 1\n";
    for (services, place) in [
        (
            "- target: b".to_owned(),
            "f:3: services[0].name: a required",
        ),
        (
            format!("{first}  - targetPort: 2"),
            "f:8: services[0].ports[1].listenPort: a required",
        ),
        (
            format!("{first}- <<: *shared\n  name: c"),
            "f:8: services[1].target: a required",
        ),
        ("- name: a\n".repeat(4097), "f:2: services: 4097"),
        (
            "drain:\n- deadline: 1s".to_owned(),
            "f:3: drain: found a list",
        ),
        ("  name: a".to_owned(), "f:2: services: found a mapping"),
    ] {
        let error = refused(format!("{head}{services}"));
        assert!(error.starts_with(place), "{error}");
    }
}
