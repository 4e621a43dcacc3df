use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

use super::*;
use crate::agent::{
    view::{
        Table,
        tests::{policy, table},
    },
    waiting::Waiting,
};

fn shop() -> View {
    let mut view = View::with_group();
    view.put_namespace("shop", json!({"tier": "gold"}));
    view.put_namespace("blog", json!({}));
    view.put_pod("shop", "billing", json!({"app": "billing"}));
    view.put_pod("shop", "web", json!({"app": "web"}));
    view.put_pod("blog", "twin", json!({"app": "billing"}));
    view
}

#[test]
fn a_policy_selects_in_its_own_namespace_and_a_cluster_policy_by_the_namespaces_labels() {
    let mut view = shop();
    assert_eq!(summary(&plan_of(&view)), "");
    view.put_policy(policy(Some("shop"), 1, json!({"app": "billing"})));
    assert_eq!(summary(&plan_of(&view)), "billing: 1");
    view.put_policy(policy(None, 2, json!({})));
    assert_eq!(summary(&plan_of(&view)), "billing: 2 1, web: 2");
    view.put_namespace("blog", json!({"tier": "gold"}));
    assert_eq!(summary(&plan_of(&view)), "billing: 2 1, twin: 2, web: 2");
}

#[test]
fn a_policy_with_no_way_to_a_proxy_still_captures() {
    let after = |change: &dyn Fn(&mut View, &mut serde_json::Value)| {
        let (mut view, mut object) = (shop(), policy(Some("blog"), 1, json!({})));
        change(&mut view, &mut object);
        view.put_policy(object);
        summary(&plan_of(&view))
    };
    assert_eq!(after(&|_, _| {}), "twin: 1");
    assert_eq!(after(&|_, new| new["status"] = json!(null)), "twin: wait");
    assert_eq!(
        after(&|_, refused| refused["status"]["number"] = json!(null)),
        "twin: refuse"
    );
    assert_eq!(
        after(&|view, _| view.resources.keys = Table::default()),
        "twin: wait"
    );
    assert_eq!(
        after(&|view, _| view.resources.groups = Table::default()),
        "twin: wait"
    );
}

#[test]
fn a_policy_that_cannot_be_read_refuses_what_it_may_mean_and_stops_no_other() {
    let newer = json!([{"key": "app", "operator": "Matches", "values": ["b.*"]}]);
    let selector = json!({"matchLabels": {"app": "billing"}, "matchExpressions": newer});
    let sctp = json!([{"cidr": "203.0.113.0/24", "ports": [{"protocol": "SCTP", "port": 1}]}]);
    for (path, value, expected) in [
        ("/status/number", json!("one"), "billing: refuse, web: 2"),
        ("/spec/to", sctp, "billing: refuse, web: 2"),
        ("/spec/podSelector", selector, "billing: refuse, web: 2"),
        (
            "/spec/podSelector",
            json!("app=billing"),
            "billing: refuse, web: refuse 2",
        ),
        (
            "/spec/namespaceSelector",
            json!(7),
            "billing: refuse, twin: refuse, web: 2",
        ),
        ("/spec", json!([]), "web: 2"),
    ] {
        let (mut view, mut object) = (shop(), policy(None, 1, json!({"app": "billing"})));
        *object.pointer_mut(path).unwrap() = value;
        view.put_policy(object);
        view.put_policy(policy(Some("shop"), 2, json!({"app": "web"})));
        assert_eq!(summary(&plan_of(&view)), expected, "{path}");
        assert!(
            view.resources
                .cluster_policies
                .get("", "p1")
                .unwrap()
                .is_unreadable
        );
    }
}

#[test]
fn pods_on_the_hosts_network_and_outfalls_own_are_left_out_but_not_one_that_copies_the_label() {
    let mut view = View::with_group();
    let label = json!({"app.kubernetes.io/name": "outfall"});
    for namespace in ["outfall", "shop"] {
        view.put_namespace(namespace, json!({"tier": "gold"}));
    }
    view.put_pod("outfall", "proxy", label.clone());
    view.put_pod("shop", "copy", label);
    let metadata = json!({"namespace": "shop", "name": "host", "uid": "host"});
    view.put_pod_object(json!({"metadata": metadata, "spec": {"hostNetwork": true}}));
    view.put_policy(policy(None, 1, json!({})));
    assert_eq!(summary(&plan_of(&view)), "copy: 1");
}

#[test]
fn a_wrapped_service_holds_for_every_pod_at_its_cluster_ip_and_at_its_endpoint() {
    let mut view = shop();
    let allow_from = json!([{"namespace": "shop", "podSelector": {"matchLabels": {"app": "web"}}}]);
    view.put_service(allow_from.clone(), false);
    assert_eq!(summary(&plan_of(&view)), "");

    view.put_service(allow_from, true);
    let plan = plan_of(&view);
    assert_eq!(
        summary(&plan),
        "billing:, twin:, web: admitted=true admitted=true"
    );
    let entry = |cidr: &str, port: u16| {
        let service = json!({"gateway": "shared", "listenPort": 10001, "isAdmitted": false});
        json!({
            "to": {"network": {"cidr": cidr, "except": []}}, "ports": [["TCP", port]],
            "scope": "service", "created": 0, "action": {"service": service},
        })
    };
    let expected = json!([entry("10.96.0.9/32", 5432), entry("192.0.2.50/32", 10001)]);
    assert_eq!(json!(plan.shared), expected);
}

#[test]
fn the_clusters_own_addresses_are_exempt() {
    let mut view = shop();
    let networks = &mut view.networks;
    networks.nodes = table("n1", vec!["10.244.1.0/24".parse().unwrap()]);
    networks.api_servers = table("kubernetes", vec![[198, 51, 100, 1].into()]);
    networks.cluster_ips = table("a", vec![[10, 96, 0, 1].into(), [10, 96, 0, 200].into()]);
    networks.dns_service = table("dns", vec![[10, 96, 0, 10].into()]);
    networks.dns_endpoints = table("dns", vec![[10, 244, 1, 2].into()]);
    let mut planner = Planner::new(Settings {
        cluster_cidrs: vec!["fd00::/64".parse().unwrap()],
        dns_servers: vec![[169, 254, 20, 10].into()],
        ..Settings::default()
    });
    let plan = planner.plan(&view, &[]);
    let exempt = [
        "10.96.0.0/24",
        "10.244.1.0/24",
        "192.0.2.50/32",
        "198.51.100.1/32",
        "fd00::/64",
    ];
    assert_eq!(json!(plan.exempt), json!(exempt));
    assert_eq!(
        json!(plan.dns_servers),
        json!(["10.96.0.10", "10.244.1.2", "169.254.20.10"])
    );

    view.networks.service_cidrs = table("", vec!["10.96.0.0/12".parse().unwrap()]);
    assert_eq!(
        planner.plan(&view, &[]).exempt[0].to_string(),
        "10.96.0.0/12"
    );
}

#[test]
fn pods_that_the_same_policies_select_share_their_entries_also_with_the_next_plan() {
    let (mut view, mut planner) = (shop(), planner());
    view.put_policy(policy(Some("shop"), 1, json!({})));
    let first = planner.plan(&view, &Members::default().join(&view, &sandboxes(&view)));
    view.put_pod("shop", "new", json!({}));
    let second = planner.plan(&view, &Members::default().join(&view, &sandboxes(&view)));
    for pod in ["billing", "new", "web"] {
        assert!(Arc::ptr_eq(
            &first.pods["web"].entries,
            &second.pods[pod].entries
        ));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn after_any_changes_the_plan_is_a_fresh_planners_and_each_selected_pod_would_have_waited(
        changes in prop::collection::vec((0..6u8, "[abc]", 1..4u16, "[xy]"), 1..30),
    ) {
        let (mut view, mut planner, mut members) = (View::with_group(), planner(), Members::default());
        for (kind, namespace, number, value) in changes {
            let labels = json!({"app": value});
            match kind {
                0 => drop(view.put_policy(policy(Some(&namespace), number, labels))),
                1 => drop(view.put_policy(policy(None, number, labels))),
                2 => view.put_namespace(&namespace, json!({"tier": (["tin", "gold"][number as usize % 2])})),
                3 => view.put_service(json!([{"namespace": namespace}]), number > 1),
                _ => view.put_pod(&namespace, &format!("{namespace}{number}"), labels),
            }
            let members = members.join(&view, &sandboxes(&view));
            let plan = planner.plan(&view, &members);
            prop_assert_eq!(&plan, &plan_of(&view));
            let waiting = Waiting::of(&view.resources, &view.namespaces);
            for member in &members {
                let has_entries = plan.pods.get(&member.uid).is_some_and(|pod| !pod.entries.is_empty());
                prop_assert_eq!(has_entries, planner.is_selected(&member.identity));
                prop_assert!(!has_entries || waiting.includes(&member.identity.namespace));
            }
        }
    }
}
