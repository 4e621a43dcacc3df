use super::{accepted, refused};
use crate::{
    config::{hash, to_json, to_lines},
    model::{
        ServiceName,
        settings::{Config, Policy},
        tenancy::Tenancy,
    },
};

const FLOATING: &str = "floating: {addresses: [192.0.2.50, 192.0.2.51], members: [], keyFile: key}";
const FILE: &str = "\
version: v1
floating: {addresses: [192.0.2.50, 192.0.2.51], members: [], keyFile: key}
services:
- {name: db, target: 198.51.100.1, allowFrom: [], ports: [{listenPort: 9008, protocol: TCP}]}
policies:
- {name: any, number: 1}
- name: partner
  number: 65535
  allowedTargets: [203.0.113.0/24]
  sourceAddress: 192.0.2.51
";

#[test]
fn a_policy_is_read_and_loads_again_from_each_canonical_form() {
    let mut config = accepted(FILE);
    let partner = Policy {
        name: ServiceName::new("partner").unwrap(),
        number: 65535.try_into().unwrap(),
        allowed_targets: Some(vec!["203.0.113.0/24".parse().unwrap()]),
        source_addresses: vec![[192, 0, 2, 51].into()],
    };
    assert_eq!(config.policies()[0].allowed_targets, None);
    assert_eq!(config.policies()[1], partner);
    for tenancy in [None, Some(Tenancy::default())] {
        for policies in [Some(vec![partner.clone()]), Some(Vec::new()), None] {
            (config.tenancy, config.policies) = (tenancy.clone(), policies);
            assert_eq!(accepted(to_json(&config)), config);
            assert_eq!(accepted(to_lines(&config)), config);
        }
    }
}

#[test]
fn a_chosen_source_leaves_the_other_family_without_one() {
    let config = accepted(FILE.replace("192.0.2.51]", "192.0.2.51, '2001:db8::50']"));
    let floating = &config.floating.as_ref().unwrap().addresses;
    let sources = |at: usize| Vec::from_iter(config.policies()[at].sources(floating));
    assert_eq!(sources(0), [floating[0], floating[2]]);
    assert_eq!(sources(1), [floating[1]]);
}

#[test]
fn an_empty_list_differs_from_no_key_which_leaves_no_trace() {
    let with = |key: &str| accepted(format!("version: v1\n{FLOATING}\n{key}"));
    assert!(!to_json(&with("")).contains("policies"));
    assert_ne!(hash(&with("policies: []")), hash(&with("")));
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let many = (2..=Config::MAX_POLICIES).map(|n| format!("- {{name: p{n}, number: {n}}}\n"));
    let many = format!("policies:\n{}", String::from_iter(many));
    #[rustfmt::skip]
    let cases = [
        (FLOATING, "", "5: policies: Pods send their wrapped packets to a floating address"),
        ("keyFile: key", "keyFile: key, port: 9008", "4: services[0].ports[0].listenPort: port 9008 is floating.port"),
        ("policies:\n", &many, "5: policies: 4097 policies are over the limit of 4096"),
        ("name: any, ", "", "6: policies[0].name: a required value"),
        (", number: 1", "", "6: policies[0].number: a required value"),
        ("number: 1", "number: 0", "6: policies[0].number: \"0\" is out of range"),
        ("65535", "1", "8: policies[1].number: the policy on line 6 also has the number 1"),
        ("partner", "any", "7: policies[1].name: the policy on line 6 is also named"),
        ("partner", "db", "7: policies[1].name: the Service on line 4 is also named"),
        (" [203.0.113.0/24]", "", "9: policies[1].allowedTargets: the key has no value"),
        ("Address: 192.0.2.51", "Address: 192.0.2.9", "10: policies[1].sourceAddress: 192.0.2.9 is not a floating"),
        ("TCP", "UDP", "4: services[0].ports[0].listenPort: with `policies`, UDP port 9008"),
    ];
    let wrong = cases.iter().filter_map(|(old, new, start)| {
        let error = refused(FILE.replacen(old, new, 1));
        (!error.starts_with(&format!("f:{start}"))).then_some(error)
    });
    assert_eq!(Vec::from_iter(wrong), [""; 0]);
}

#[test]
fn neither_the_members_nor_the_source_ports_can_have_the_tunnels_port() {
    let members = FLOATING.replace("key}", "key, port: 9008}");
    let sources = format!("{FLOATING}\nlimits: {{sourcePorts: 9008-9011}}");
    for (rest, words) in [(members, "which is floating.port"), (sources, "too few")] {
        accepted(format!("version: v1\n{rest}"));
        let error = refused(format!("version: v1\n{rest}\npolicies: []"));
        assert!(error.contains(words), "{error}");
    }
}
