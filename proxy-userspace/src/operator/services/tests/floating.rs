//! Groups with floating addresses.

use std::net::IpAddr;

use super::{
    super::{
        floating::{MEMBER_LINGER, Ownership},
        runs, slices,
    },
    *,
};
use crate::model::floating::{Announce, Floating};

const FIRST: &str = "10.88.0.50";
const SECOND: &str = "10.88.0.51";

fn ips(texts: &[&str]) -> Vec<IpAddr> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

fn node(number: u8) -> IpAddr {
    [10, 88, 1, number].into()
}

/// The answer of a proxy of this release, with this as its `floating`.
fn says(floating: Value) -> Poll {
    Poll::Answered(Arc::new(Report {
        has_checks_port: true,
        floating: serde_json::from_value(floating).unwrap(),
        ..Report::default()
    }))
}

impl Rig {
    /// Makes or edits a group on the host's network, with a dual-stack Pod on each of these nodes.
    pub(super) fn floating(
        &mut self,
        name: &str,
        mut spec: Value,
        nodes: impl IntoIterator<Item = u8>,
    ) {
        spec["hostNetwork"] = true.into();
        self.group(name, spec);
        (self.snapshot.proxies).retain(|(proxy, _)| proxy.group != name);
        for number in nodes {
            let (group, address) = (name.to_owned(), (node(number), 9002).into());
            let proxy = Proxy {
                group,
                address,
                ..proxy()
            };
            self.snapshot.proxies.push((proxy, says(json!({}))));
            let own = [
                node(number),
                [0xfd00, 0, 0, 0, 0, 0, 0, u16::from(number)].into(),
            ];
            self.snapshot
                .groups
                .get_mut(name)
                .unwrap()
                .addresses
                .extend(own);
        }
    }

    fn block(&self, group: &str) -> Floating {
        self.config(group).floating.expect("a floating block")
    }

    /// Where the first resource's ClusterIP Service should lead.
    fn endpoints(&self) -> Option<Vec<IpAddr>> {
        let (snapshot, request) = (&self.snapshot, &self.snapshot.declared[0].request);
        let group = &snapshot.groups[&request.group];
        let route = snapshot.routes.get(&request.cluster_service);
        let endpoints = Ownership::of(group, snapshot).endpoints(group, route);
        endpoints.map(<[_]>::to_vec)
    }
}

#[test]
fn addresses_enter_the_config_once_every_proxy_can_read_them_and_then_stay() {
    let mut rig = Rig::new();
    let old = Poll::Answered(Arc::default());
    for (second, reason) in [
        (Poll::Pending, Some("Progressing")),
        (old.clone(), Some("ImageTooOld")),
        (says(json!({})), None),
        (Poll::Pending, None),
        (old, None),
    ] {
        rig.floating("one", json!({"addresses": [FIRST]}), [1, 2]);
        rig.snapshot.proxies[1].1 = second;
        rig.reconcile(NOW);
        assert_eq!(rig.withheld.get("one").map(|why| why.reason), reason);
        assert_eq!(rig.config("one").floating.is_some(), reason.is_none());
    }
    assert_eq!(rig.block("one").members, [node(1), node(2)]);
}

#[test]
fn a_service_leaves_the_pods_only_once_the_owner_has_announced_and_all_have_the_addresses() {
    let mut rig = Rig::new();
    rig.floating("one", json!({"addresses": [FIRST]}), [1, 2]);
    rig.declare("a/db", json!({}));
    rig.reconcile(NOW);
    assert_eq!(rig.endpoints(), None);

    rig.route();
    let member = |role, announced| {
        says(json!({"addresses": [FIRST], "role": role, "owner": node(1), "announced": announced}))
    };
    for (first, second, endpoints) in [
        (member("owner", false), member("standby", false), vec![]),
        (member("owner", true), says(json!({})), vec![]),
        (
            member("owner", true),
            member("standby", true),
            ips(&[FIRST]),
        ),
    ] {
        (rig.snapshot.proxies[0].1, rig.snapshot.proxies[1].1) = (first, second);
        rig.reconcile(NOW);
        assert_eq!(rig.endpoints(), Some(endpoints));
        assert!(rig.config("one").services[0].health_check.is_some());
    }

    rig.route_to(&Endpoints::Floating(ips(&[FIRST])));
    rig.snapshot.proxies[0].1 = Poll::Unanswered;
    rig.reconcile(NOW);
    assert_eq!(rig.endpoints(), Some(ips(&[FIRST])));
    assert_eq!(rig.config("one").services[0].health_check, None);
}

#[test]
fn an_address_leaves_the_config_only_a_while_after_the_last_route_and_is_announced_until_then() {
    let mut rig = Rig::new();
    let spec = |address| json!({"addresses": [address], "announce": {"mode": "Route", "table": 7}});
    rig.floating("one", spec(FIRST), [1]);
    rig.declare("a/db", json!({}));
    rig.reconcile(NOW);
    rig.route_to(&Endpoints::Floating(ips(&[FIRST])));

    rig.floating("one", spec(SECOND), [1]);
    rig.reconcile(LINGER * 9);
    assert_eq!(rig.block("one").addresses, ips(&[SECOND, FIRST]));
    rig.route_to(&Endpoints::Floating(ips(&[SECOND])));
    rig.reconcile(LINGER);
    assert_eq!(rig.block("one").addresses, ips(&[SECOND]));

    rig.floating("one", json!({}), [1]);
    rig.reconcile(LINGER * 9);
    assert_eq!(rig.endpoints(), Some(vec![]));
    rig.route();
    rig.planner = Planner::default();
    rig.reconcile(NOW);
    rig.reconcile(LINGER / 2);
    assert_eq!(rig.block("one").announce, Announce::Route { table: 7 });
    rig.reconcile(LINGER / 2);
    assert_eq!(rig.config("one").floating, None);
}

#[test]
fn a_member_outlasts_its_pod_for_a_while_and_the_limit_drops_neither_owner_nor_standby() {
    let mut rig = Rig::new();
    let mut members = |later, nodes: Vec<u8>, said: Value| {
        rig.floating("one", json!({"addresses": [FIRST]}), nodes);
        if let Some((_, poll)) = rig.snapshot.proxies.first_mut() {
            *poll = says(said);
        }
        rig.reconcile(later);
        rig.block("one").members
    };
    let all = members(NOW, vec![201, 202, 203], json!({}));
    assert_eq!(members(MEMBER_LINGER / 2, vec![201, 202], json!({})), all);
    assert_eq!(
        members(MEMBER_LINGER / 2, vec![201, 202], json!({})),
        all[..2]
    );

    let on_duty = json!({"owner": node(201), "standby": node(202)});
    let full = members(NOW, Vec::from_iter(101..=200), on_duty.clone());
    assert_eq!(
        (full.len(), &full[62..]),
        (Floating::MAX_MEMBERS, &all[..2])
    );
    assert_eq!(members(NOW, Vec::from_iter(1..=200), on_duty), full);
}

#[test]
fn a_group_that_asks_for_a_taken_address_is_told_and_keeps_what_it_has() {
    let mut rig = Rig::new();
    rig.floating("two", json!({"addresses": [FIRST]}), [2]);
    rig.floating("one", json!({"addresses": [SECOND]}), [1]);
    rig.floating("rival", json!({"addresses": [SECOND]}), [3]);
    rig.reconcile(NOW);
    assert_eq!(rig.withheld["rival"].reason, "AddressTaken");
    assert_eq!(rig.config("rival").floating, None);
    for (address, cause) in [
        (FIRST, "ProxyGroup two"),
        ("10.88.0.11", "a node"),
        ("10.0.0.1", "a Pod"),
        ("10.96.3.3", "ClusterIPs"),
    ] {
        rig.floating("one", json!({"addresses": [address]}), [1]);
        rig.reconcile(LINGER * 9);
        assert!(rig.withheld["one"].message.contains(cause), "{cause}");
        assert_eq!(rig.block("one").addresses, ips(&[SECOND]));
        assert_eq!(rig.block("two").addresses, ips(&[FIRST]));
    }
}

#[test]
fn a_source_must_be_granted_and_floating_and_a_target_must_suit_the_addresses() {
    let mut rig = Rig::new();
    let grant = json!({"namespaces": ["a"], "sourceAddresses": [SECOND, node(1)]});
    let targets = ["192.0.2.0/24", "10.88.0.0/24", "2001:db8::/64"];
    let spec = json!({"addresses": [FIRST, SECOND], "grants": [grant], "allowedTargets": targets});
    rig.floating("one", spec, [1]);
    rig.group("two", json!({}));
    let cases = [
        (json!({"sourceAddress": SECOND}), ""),
        (json!({"sourceAddress": FIRST}), "NotGranted"),
        (json!({"sourceAddress": node(1)}), "GroupUnfit"),
        (json!({"target": FIRST}), "TargetNotAllowed"),
        (json!({"target": "2001:db8::1"}), "GroupUnfit"),
        (
            json!({"target": FIRST, "proxyGroup": "two"}),
            "TargetNotAllowed",
        ),
    ];
    for (number, (changes, _)) in cases.iter().enumerate() {
        rig.declare(&format!("a/s{number}"), changes.clone());
    }
    assert_eq!(rig.reconcile(NOW), cases.map(|case| case.1));
    assert_eq!(rig.config("one").services.len(), 1);
}

#[test]
fn the_target_of_reserved_ports_suits_the_addresses_too() {
    for (floating, target) in [
        (ips(&[]), "192.0.2.1"),
        (ips(&["192.0.2.1"]), "192.0.2.2"),
        (ips(&["fd00::50"]), "2001:db8::1"),
    ] {
        assert_eq!(runs::unused_target(&floating).to_string(), target);
    }
}

#[test]
fn a_floating_service_has_no_selector_and_a_slice_for_each_family() {
    let mut rig = Rig::new();
    rig.declare("a/db", json!({}));
    rig.reconcile(NOW);
    let single = rig.route_to(&Endpoints::Floating(ips(&[FIRST])));
    assert_eq!(single["spec"]["ipFamilies"], json!(["IPv4"]));

    let dual = rig.route_to(&Endpoints::Floating(ips(&[FIRST, "fd00::50", SECOND])));
    assert_eq!(dual["spec"]["selector"], Value::Null);
    assert_eq!(dual["spec"]["ipFamilyPolicy"], "PreferDualStack");
    let service = serde_json::from_value(dual).unwrap();
    let endpoint = |address| json!({"addresses": [address], "conditions": {"ready": true}});
    let [v4, v6] = slices::FAMILIES.map(|family| slices::slice(&service, family));
    assert_eq!(v4["endpoints"], json!([endpoint(FIRST), endpoint(SECOND)]));
    assert_eq!(v6["endpoints"], json!([endpoint("fd00::50")]));
    let port = json!({"name": "tcp-80", "protocol": "TCP", "port": 10_000});
    assert_eq!(v6["ports"], json!([port]));
}
