use std::time::Duration;

use super::{EXAMPLE, accepted, edited, refused};
use crate::{
    config::{hash, to_json},
    model::{Port, PortRange, Protocol, ServiceName, Target, settings::*},
};

fn port(number: u16) -> Port {
    Port::new(number).unwrap()
}

#[test]
fn every_key_reaches_its_setting() {
    let config = accepted(
        "version: v1
services:
- {name: a, target: 192.0.2.1, ports: [{protocol: UDP, listenPort: 1, targetPort: 2}],
   healthCheck: 'http://a:9/h?v', allowFrom: [10.0.0.0/8, 'fd00::1'], via: wg0, closeIdleAfter: 3s,
   maxConnections: 14, refuseAfter: 16s, allowedTargets: [192.0.2.0/24]}
drain: {deadline: 4s, quietPeriod: 5s, giveUpAfter: 6s, closeIdleAfter: 7s,
  witnesses: ['http://Node-A', 'http://[fd00::1]:15/']}
limits: {flows: 88, sourcePorts: 9-10}
timeouts: {tcpEstablished: 11s, tcpHandshake: 12s, tcpHalfClosed: 14s, udp: 13s}",
    );
    let seconds = Duration::from_secs;
    let expected = Config {
        services: vec![Service {
            name: ServiceName::new("a").unwrap(),
            target: Target::Address([192, 0, 2, 1].into()),
            ports: vec![PortMapping {
                protocol: Protocol::Udp,
                listen_port: port(1),
                target_port: port(2),
            }],
            health_check: "http://a:9/h?v".parse().ok(),
            allow_from: Some(
                ["10.0.0.0/8", "fd00::1/128"]
                    .map(|n| n.parse().unwrap())
                    .into(),
            ),
            target_service: None,
            clients: None,
            refuse_after: Some(seconds(16)),
            allowed_targets: Some(vec!["192.0.2.0/24".parse().unwrap()]),
            via: Some("wg0".into()),
            source_addresses: Vec::new(),
            max_connections: 14.try_into().ok(),
            close_idle_after: Some(seconds(3)),
        }],
        drain: DrainSettings {
            witnesses: ["http://node-a:9003/", "http://[fd00::1]:15/"]
                .map(|url| url.parse().unwrap())
                .into(),
            deadline: seconds(4),
            quiet_period: seconds(5),
            give_up_after: seconds(6),
            close_idle_after: Some(seconds(7)),
        },
        limits: Limits {
            flows: 88,
            source_ports: Some(PortRange {
                first: port(9),
                last: port(10),
            }),
        },
        floating: None,
        policies: None,
        tenancy: None,
        timeouts: Timeouts {
            tcp_established: seconds(11),
            tcp_handshake: seconds(12),
            tcp_half_closed: seconds(14),
            udp: seconds(13),
        },
    };
    assert_eq!(config, expected);
}

#[test]
fn what_is_left_out_takes_its_default() {
    assert_eq!(accepted("version: v1"), Config::default());
    assert_eq!(
        accepted("version: v1\nservices:\ndrain: {}\nlimits: ~"),
        Config::default()
    );
    let service =
        |ports| format!("version: v1\nservices: [{{name: a, target: b, ports: [{ports}]}}]");
    assert_eq!(
        accepted(service("{listenPort: 53}")),
        accepted(service("{protocol: TCP, listenPort: 53, targetPort: 53}"))
    );
}

#[test]
fn an_empty_allow_list_admits_nobody_and_null_anybody() {
    let allowed = |list| {
        accepted(edited("[10.89.0.0/16]", list))
            .services
            .remove(0)
            .allow_from
    };
    assert_eq!(allowed("[]"), Some(Vec::new()));
    assert_eq!(allowed("null"), None);
}

#[test]
fn other_spellings_read_as_the_clean_one() {
    let clean = accepted(EXAMPLE);
    for (old, new) in [
        ("version: v1", "---\nversion: \"V1\""),
        ("udp: 2m", "udp: 2m\n---\n"),
        ("udp: 2m", "udp: 120s\n...\n"),
        ("# Every", "# \u{c}\u{1b}\u{92}Every"),
        ("TCP", "tcp"),
        ("UDP", "' Udp '"),
        ("10001", "\"10001\""),
        ("10001", "10001.0"),
        ("10001", "!!str 10001"),
        ("10001", "!!int 10001"),
        ("10001", "!!float \"10001\""),
        ("10001", "!!null 10001"),
        ("10001", "!!seq 10001"),
        ("services:", "services: !!str"),
        ("262144", "262_144"),
        ("262144", "2.62144e+05"),
        ("5m", "4m60s"),
        ("5m", "5M"),
        ("5m", "5 minutes"),
        ("30s", "0.5m"),
        ("dns.corp.example.com", "DNS.Corp.example.com"),
        ("192.0.2.10", "::ffff:192.0.2.10"),
        ("http://orders-db.egress.svc", "HTTP://Orders-DB.egress.svc"),
        ("20000-29999", "20000 \u{2013} 29999"),
    ] {
        let config = accepted(edited(old, new));
        assert_eq!((&config, hash(&config)), (&clean, hash(&clean)), "{new}");
    }
}

#[test]
fn a_duration_reads_the_same_in_one_unit_or_several() {
    for text in ["90s", "1m30s", "1m 30s", "1.5m"] {
        let drain = accepted(edited("5m", text)).drain;
        assert_eq!(drain.deadline, Duration::from_secs(90), "{text}");
    }
}

#[test]
fn every_encoding_and_line_ending_reads_as_the_clean_one() {
    let clean = accepted(EXAMPLE);
    let json = to_json(&clean);
    for text in [
        EXAMPLE,
        &json,
        &json.replace("  ", "\t"),
        &json.replace([' ', '\n'], ""),
    ] {
        for (mark, ending) in [
            ("", "\n"),
            ("", "\r\n"),
            ("\u{feff}", "\r\n"),
            ("\u{feff}", "\r"),
        ] {
            let text = format!("{mark}{}", text.replace('\n', ending));
            assert_eq!(accepted(&text), clean);
            for order in [u16::to_le_bytes, u16::to_be_bytes] {
                let bytes: Vec<u8> = text.encode_utf16().flat_map(order).collect();
                match mark {
                    "" => assert!(refused(bytes).contains("UTF-16 with no byte order mark")),
                    _ => assert_eq!(accepted(bytes), clean),
                }
            }
        }
    }
}

#[test]
fn json_escapes_of_surrogate_pairs_are_read() {
    let json = to_json(&accepted(EXAMPLE)).replacen("orders-db", r"\ud83d\ude00\\ud83d\/", 1);
    assert_eq!(
        accepted(json).services[0].name.as_str(),
        "\u{1f600}\\ud83d/"
    );
}

#[test]
fn a_merged_key_yields_to_the_mappings_own() {
    let config = accepted(
        "version: v1
services:
- &first {name: a, target: db, via: wg0, ports: [{listenPort: 1}]}
- {name: b, <<: [{via: wg1}, *first], ports: [{listenPort: 2}]}",
    );
    let second = &config.services[1];
    assert_eq!(second.name.as_str(), "b");
    assert_eq!(second.target, Target::Name("db".into()));
    assert_eq!(second.via.as_deref(), Some("wg1"));
}

#[test]
fn a_merge_key_merges_however_it_is_written() {
    let clean = accepted("version: v1\ndrain: {deadline: 7s, quietPeriod: 3s}");
    for key in [
        "<<",
        "'<<'",
        "\"<<\"",
        r#""\u003c\u003c""#,
        "!!str <<",
        "!!merge <<",
        "&a '<<'",
    ] {
        for drain in [
            format!("# \u{e9}\n  {key}: {{deadline: 7s}}\n  quietPeriod: 3s"),
            format!("{{quietPeriod: 3s, {key}: [{{{key}: {{deadline: 7s}}}}]}}"),
        ] {
            assert_eq!(accepted(format!("version: v1\ndrain: {drain}")), clean);
        }
    }
    let json = r#"{"version":"v1","drain":{"<<":{"deadline":"7s"},"<<":{"quietPeriod":"3s"}}}"#;
    assert_eq!(accepted(json), clean);
}

#[test]
fn a_bad_merge_or_tag_is_refused_only_where_it_is_read() {
    for (value, problem) in [
        ("{<<: 5}", "merges only mappings"),
        ("{<<: }", "merges only mappings"),
        ("{'<<': [{}, 5]}", "merges only mappings"),
        ("{<<: *version}", "merges only mappings"),
        ("{<<: {<<: [5]}}", "merges only mappings"),
        ("!include {}", "`!tag`"),
        ("!seq {}", "`!tag`"),
        ("{deadline: !int soon}", "`!tag`"),
        ("{deadline: !time soon}", "`!tag`"),
        ("!!map 5", "found \"5\""),
        ("!!int [5]", "found a list"),
    ] {
        let newer = format!("version: &version v2\ndrain: {value}\nv1: {{}}");
        assert_eq!(accepted(newer), Config::default());
        let error = refused(format!("version: &version v1\ndrain: {value}"));
        assert!(
            error.starts_with("f:2: drain") && error.contains(problem),
            "{error}"
        );
    }
}

#[test]
fn under_an_unknown_version_only_the_v1_section_is_looked_at() {
    let section = EXAMPLE.replace('\n', "\n  ");
    let newer = "version: v2\nservices: 7\nservices: !new {a: 1, a: 2}\n404: x\nv1:\n  ";
    assert_eq!(accepted(format!("{newer}{section}")), accepted(EXAMPLE));
    let unversioned = section.replace("version: v1", "");
    assert_eq!(accepted(format!("{newer}{unversioned}")), accepted(EXAMPLE));
}

#[test]
fn a_change_of_meaning_changes_the_hash() {
    assert_ne!(
        hash(&accepted(edited("5432", "5433"))),
        hash(&accepted(EXAMPLE))
    );
}

#[test]
fn a_name_that_looks_like_a_number_stays_as_it_is_written() {
    for name in ["007", "1.10", "1e3", "0x1f", "yes", ".inf", "a !!int b"] {
        assert_eq!(
            accepted(edited("orders-db", name)).services[0]
                .name
                .as_str(),
            name
        );
    }
}

/// An operator compares its own hash with that of proxies of an older release.
#[test]
fn a_config_of_the_first_release_keeps_its_hash() {
    let config = accepted(
        "version: v1
services:
- {name: a, target: db, ports: [{listenPort: 1}], healthCheck: 'http://a/', allowFrom: [10.0.0.0/8],
   refuseAfter: 3s, allowedTargets: [], via: wg0, sourceAddress: 192.0.2.5, maxConnections: 9,
   closeIdleAfter: 90s}
- {name: b, target: 192.0.2.1, ports: [{listenPort: 2}]}
drain: {closeIdleAfter: 1h, witnesses: ['http://w']}
limits: {sourcePorts: 9-10}",
    );
    assert_eq!(
        hash(&config),
        "7e48356e0b001ff0a592aadae26066e69865ad39822b07d1e41bcaf469567dc1"
    );
}
