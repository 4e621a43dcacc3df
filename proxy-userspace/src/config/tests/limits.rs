use super::{accepted, edited, refused};
use crate::config::{MAX_BYTES, to_json};

fn services(count: usize, ports_each: usize) -> String {
    let service = |n: usize| {
        let port = |p| format!("{{listenPort: {}}}", 1 + n * ports_each + p);
        let ports: Vec<_> = (0..ports_each).map(port).collect();
        format!(
            "- {{name: s{n}, target: db, ports: [{}]}}\n",
            ports.join(", ")
        )
    };
    "version: v1\nservices:\n".to_owned() + &(0..count).map(service).collect::<String>()
}

#[test]
fn the_most_services_and_ports_load_also_as_json() {
    for (count, ports_each) in [(4096, 4), (1, 16_384)] {
        let config = accepted(services(count, ports_each));
        assert_eq!(config.services.len(), count);
        assert_eq!(accepted(to_json(&config)), config);
    }
}

#[test]
fn one_service_or_port_more_is_refused() {
    assert!(refused(services(4097, 1)).contains("limit of 4096"));
    assert!(refused(services(5, 3277)).contains("limit of 16384 ports"));
}

#[test]
fn a_name_has_at_most_127_bytes() {
    accepted(edited("orders-db", &"x".repeat(127)));
    assert!(refused(edited("orders-db", &"\u{e9}".repeat(64))).contains("128 bytes"));
}

#[test]
fn max_connections_is_from_one_to_the_size_of_the_largest_table() {
    let with = |count| edited("maxConnections: 500", &format!("maxConnections: {count}"));
    for count in [1, 1 << 24] {
        let read = accepted(with(count)).services[1].max_connections;
        assert_eq!(read.map(|count| i64::from(count.get())), Some(count));
    }
    for count in [-1, 0, (1 << 24) + 1] {
        assert!(refused(with(count)).contains("from 1 to 16777216"));
    }
}

#[test]
fn a_file_has_at_most_4_mib() {
    let padded = |bytes: usize| "version: v1\n".to_owned() + &"#".repeat(bytes - 12);
    accepted(padded(MAX_BYTES));
    assert!(refused(padded(MAX_BYTES + 1)).contains("4 MiB"));
}

#[test]
fn nesting_ends_at_32_also_through_aliases() {
    let nest = |depth, core| format!("{}{core}{}", "[".repeat(depth), "]".repeat(depth));
    let file = |a, b| {
        format!(
            "version: v2\nv1: {{}}\na: &a {}\nb: {}",
            nest(a, "x"),
            nest(b, "*a")
        )
    };
    accepted(file(31, 0));
    for (a, b) in [(32, 0), (100_000, 0), (16, 16)] {
        assert!(refused(file(a, b)).contains("limit of 32"), "{a} and {b}");
    }
}

#[test]
fn aliases_cannot_multiply_without_bound() {
    let level = |n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
    let laughs = "a0: &a0 x\n".to_owned() + &(1..20).map(level).collect::<String>();
    assert!(refused(laughs).contains("aliases expanded"));
    let long = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(1000));
    assert!(refused(long).contains("aliases expanded"));
}

#[test]
fn a_file_has_at_most_65536_anchors() {
    let file = |count| "version: v2\nv1: {}\nx:\n".to_owned() + &"- &a\n".repeat(count);
    accepted(file(65_536));
    assert!(refused(file(65_537)).contains("limit of 65536 anchors"));
}

#[test]
fn a_huge_list_in_place_of_a_config_is_refused() {
    assert!(refused(format!("[{}]", "a,".repeat(300_000))).starts_with("f:1: found a list"));
}

#[test]
fn the_only_directive_is_the_yaml_version() {
    accepted("%YAML 1.2\n---\nversion: v1");
    assert!(refused("#\n%TAG ! x\n---\nversion: v1").starts_with("f:2: a `%` directive"));
}

fn witnessed(count: usize, witnesses: &[String]) -> String {
    let checked = services(count, 1).replace("db,", "db, healthCheck: 'http://a/',");
    format!("{checked}drain: {{witnesses: {witnesses:?}}}")
}

#[test]
fn witnesses_are_limited_by_themselves_and_with_the_services() {
    let urls = Vec::from_iter((0..65).map(|n| format!("http://w{n}")));
    assert_eq!(
        accepted(witnessed(16, &urls[..64])).drain.witnesses.len(),
        64
    );
    assert!(refused(witnessed(1, &urls)).contains("drain.witnesses: 65 witnesses are over"));
    assert!(refused(witnessed(17, &urls[..64])).contains("limit of 1024"));
}

#[test]
fn a_witness_is_a_bare_http_address_listed_once() {
    for (second, problem) in [
        ("http://W:9003/", "is listed twice"),
        ("http://v/probe", "has a path"),
        ("https://v", "does not begin with http://"),
    ] {
        let error = refused(witnessed(1, &["http://w".into(), second.into()]));
        assert!(
            error.contains("drain.witnesses[1]") && error.contains(problem),
            "{error}"
        );
    }
}
