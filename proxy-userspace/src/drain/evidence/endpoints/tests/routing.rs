use std::net::IpAddr;

use serde_json::{Value, json};

use super::read;
use crate::{
    drain::{
        decision::{
            HealthCheck,
            cluster_view::{EndpointState, WatchRequest},
        },
        evidence::endpoints::{
            matching::ServiceInfo,
            routing::{Claim, Routing},
            withdrawal::{Policy, Slice},
        },
    },
    k8s::watch::Event,
    model::{
        Family::{V4, V6},
        ServiceName,
    },
};

const OWN: [&str; 2] = ["10.0.0.1", "fd00::1"];

fn pod_ips() -> Vec<IpAddr> {
    OWN.iter().map(|ip| ip.parse().unwrap()).collect()
}

fn slice(service: &str, family: &str, port: &str, endpoints: Value) -> Slice {
    let object = json!({
        "metadata": {"labels": {"kubernetes.io/service-name": service}},
        "addressType": family,
        "ports": [{"name": port}],
        "endpoints": endpoints,
    });
    Slice::of(&read(object), &pod_ips(), "here")
}

/// This Pod terminates, beside another.
fn handover(service: &str, successor_is_ready: bool) -> Option<Slice> {
    let endpoints = json!([
        {"addresses": [OWN[0]], "conditions": {"ready": false, "terminating": true}},
        {"addresses": ["10.0.0.2"], "conditions": {"ready": successor_is_ready}},
    ]);
    Some(slice(service, "IPv4", "a", endpoints))
}

fn info(key: &str, value: Value) -> Option<ServiceInfo> {
    let mut spec = json!({"clusterIPs": ["10.96.0.1"], "selector": {"a": "b"}});
    spec[key] = value;
    Some(ServiceInfo::of(&read(json!({"spec": spec}))))
}

/// The Service `db` has withdrawn this Pod.
fn withdrawn() -> Routing {
    let mut routing = Routing::new("egress", "marker");
    let marker = info("clusterIPs", json!(["10.96.0.9"]));
    routing.on_service(Event::Changed("marker".into(), marker), None);
    routing.on_service(Event::Changed("db".into(), info("", json!(0))), None);
    routing.on_slice(Event::Changed("db-1".into(), handover("db", true)), None);
    routing
}

fn assess(routing: &Routing, hosts: &[&str]) -> (Vec<EndpointState>, Option<Claim>) {
    let entry = |host: &&str| {
        let url = format!("http://{host}:9002/healthz").parse().unwrap();
        let families = Vec::new();
        (
            ServiceName::new(host).unwrap(),
            HealthCheck { url, families },
        )
    };
    let (endpoint_states, claim) = routing.assess(&WatchRequest {
        pod_ips: pod_ips(),
        services: hosts.iter().map(entry).collect(),
        marker: None,
    });
    (endpoint_states.into_values().collect(), claim)
}

#[test]
fn a_url_is_matched_by_name_or_cluster_ip_within_the_namespace() {
    let routing = withdrawn();
    let endpoint_state = |host| assess(&routing, &[host]).0.remove(0);
    for host in [
        "db",
        "DB.egress",
        "db.egress.svc",
        "db.egress.svc.cluster.local.",
        "10.96.0.1",
    ] {
        assert_eq!(endpoint_state(host), EndpointState::Withdrawn, "{host}");
    }
    for host in [
        "db.",
        "db.other.svc",
        "db.egress.com",
        "db.egress.svc.clusterset.local",
        "10.96.0.2",
    ] {
        assert!(
            matches!(endpoint_state(host), EndpointState::Unmatched(_)),
            "{host}"
        );
    }
}

#[test]
fn no_marker_speaks_for_a_service_whose_slices_do_not_tell_its_routing() {
    for (key, value, cause) in [
        ("clusterIPs", json!(["None"]), "no ClusterIP"),
        (
            "clusterIPs",
            json!(["10.96.0.1", "fd96::1"]),
            "marker Service has no IPv6",
        ),
        ("selector", json!({}), "no selector"),
        (
            "externalTrafficPolicy",
            json!("Local"),
            "externalTrafficPolicy",
        ),
    ] {
        let mut routing = withdrawn();
        routing.on_service(Event::Changed("db".into(), info(key, value)), None);
        let (endpoint_states, claim) = assess(&routing, &["db"]);
        assert!(
            matches!(&endpoint_states[0], EndpointState::Unmatched(why) if why.contains(cause)),
            "{endpoint_states:?}"
        );
        assert_eq!(claim, None);
    }
}

#[test]
fn a_marker_is_due_once_every_matched_service_is_withdrawn() {
    let mut routing = withdrawn();
    routing.on_service(Event::Changed("mq".into(), info("", json!(0))), None);
    assert_eq!(assess(&routing, &["db", "mq", "unknown"]).1, None);
    routing.on_slice(Event::Changed("mq-1".into(), handover("mq", true)), None);
    let claim = assess(&routing, &["db", "mq", "unknown"]).1.unwrap();
    assert_eq!((claim.covers.len(), claim.families), (2, [V4].into()));
}

#[test]
fn a_marker_is_void_once_a_withdrawal_is_undone_or_may_have_been() {
    let claim = assess(&withdrawn(), &["db"]).1.unwrap();
    let survives = |event| withdrawn().on_slice(event, Some(&claim));
    let change = |name: &str, slice| survives(Event::Changed(name.into(), slice));
    assert!(change("db-2", handover("db", false)));
    assert!(change("mq-1", handover("mq", false)));
    assert!(!change("db-1", handover("db", false)));
    assert!(!change("db-1", handover("mq", true)));
    assert!(!change("db-1", None));
    assert!(!survives(Event::Ended));
    assert!(!survives(Event::Listed(Default::default())));

    let local = info("internalTrafficPolicy", json!("Local"));
    let survives = |name: &str| {
        withdrawn().on_service(Event::Changed(name.into(), local.clone()), Some(&claim))
    };
    assert_eq!(["db", "marker", "mq"].map(survives), [false, false, true]);
}

#[test]
fn each_family_must_be_withdrawn_and_an_empty_slice_is_no_successor() {
    let (families, local) = (vec![V4, V6], false);
    let check = |endpoints| {
        let slices = [
            handover("db", true).unwrap(),
            slice("db", "IPv6", "a", endpoints),
        ];
        let families = families.clone();
        Policy { families, local }.check(slices.iter()).is_ok()
    };
    assert!(check(json!([{"addresses": ["fd00::2"]}])));
    assert!(!check(
        json!([{"addresses": ["fd00::2"]}, {"addresses": ["fd00:0::1"]}])
    ));
    assert!(!check(Value::Null));
}

/// An endpoint of a drawn Service. The Pod with the number 1 is this one.
struct Drawn {
    pod: u8,
    port: &'static str,
    node: &'static str,
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

/// The Pods that the kube-proxy of `node` routes a port to.
fn routed(all: &[Drawn], port: &str, node: &str, local: bool) -> Vec<u8> {
    let choose = |fit: fn(&&Drawn) -> bool| -> Vec<_> {
        let usable =
            (all.iter()).filter(|drawn| drawn.port == port && (!local || drawn.node == node));
        usable.filter(fit).map(|drawn| drawn.pod).collect()
    };
    match choose(|drawn| drawn.ready != Some(false)) {
        ready if !ready.is_empty() => ready,
        _ => choose(|drawn| drawn.serving != Some(false) && drawn.terminating == Some(true)),
    }
}

#[test]
fn a_pod_is_withdrawn_just_when_no_node_routes_to_it_and_another_is_ready() {
    let mut random = fastrand::Rng::with_seed(6);
    let mut passed = 0;
    for round in 0..3000 {
        let local = random.bool();
        let draw = |_| {
            let mut flag = || [None, Some(true), Some(false), Some(false)][random.usize(..4)];
            let (ready, serving, terminating) = (flag(), flag(), flag().map(|set| !set));
            let (pod, port) = (random.u8(1..4), ["a", "b"][random.usize(..2)]);
            let node = if pod < 3 { "here" } else { "there" };
            Drawn {
                pod,
                port,
                node,
                ready,
                serving,
                terminating,
            }
        };
        let all: Vec<_> = (0..round % 6).map(draw).collect();
        let slices: Vec<_> = (all.iter())
            .map(|drawn| {
                let endpoint = json!({
                    "addresses": [format!("10.0.0.{}", drawn.pod)],
                    "nodeName": drawn.node,
                    "conditions": {"ready": drawn.ready, "serving": drawn.serving, "terminating": drawn.terminating},
                });
                slice("db", "IPv4", drawn.port, json!([endpoint]))
            })
            .collect();
        let reaches = |node| {
            ["a", "b"]
                .iter()
                .any(|port| routed(&all, port, node, local).contains(&1))
        };
        let takes_over = |drawn: &Drawn| {
            drawn.pod != 1 && drawn.ready != Some(false) && (!local || drawn.node == "here")
        };
        let expected = !reaches("here") && !reaches("there") && all.iter().any(takes_over);
        let families = vec![V4];
        assert_eq!(
            Policy { families, local }.check(slices.iter()).is_ok(),
            expected,
            "round {round}"
        );
        passed += usize::from(expected);
    }
    assert!((300..2700).contains(&passed), "{passed}");
}

#[test]
fn a_service_that_leads_to_the_same_pods_from_outside_must_withdraw_this_one_too() {
    let mut routing = withdrawn();
    let before = assess(&routing, &["db"]).1.unwrap();
    assert!(!before.has_external_service);
    let outer = Event::Changed("outer".into(), info("type", json!("LoadBalancer")));
    assert!(!routing.on_service(outer, Some(&before)));
    routing.on_slice(
        Event::Changed("outer-1".into(), handover("outer", false)),
        None,
    );
    assert_eq!(assess(&routing, &["db"]).1, None);

    routing.on_slice(
        Event::Changed("outer-1".into(), handover("outer", true)),
        None,
    );
    let claim = assess(&routing, &["db"]).1.unwrap();
    assert!(claim.has_external_service);
    let back = Event::Changed("outer-1".into(), handover("outer", false));
    assert!(!routing.on_slice(back, Some(&claim)));
}
