//! The metrics, the alerts and the dashboard, under a real Prometheus.

mod prometheus;

use std::{collections::BTreeSet, net::TcpStream};

use outfall_tests::{
    Conversation, HTTP_PORT, LISTEN_PORT, TARGET_PORT,
    cluster::{Cluster, Pod},
    eventually_eq, eventually_some,
};
use prometheus::{Prometheus, define_the_operators_kinds};
use serde_json::{Value, json};

const DASHBOARD: &str = include_str!("../../../../deploy/chart/files/dashboard.json");
/// The size of the flow table, and the number of source ports.
const ROOM: u16 = 64;
const CLOSED: u16 = LISTEN_PORT + 1;
const NOWHERE: u16 = LISTEN_PORT + 2;

#[test]
fn prometheus_scrapes_each_proxy_once_raises_the_alerts_and_fills_the_dashboard() {
    let cluster = Cluster::shared();
    let _server = cluster.target.echo(TARGET_PORT);
    define_the_operators_kinds(&cluster);
    cluster.install(&values(&cluster));
    let both = [
        Prometheus::from_the_manual(&cluster),
        Prometheus::from_the_chart(&cluster),
    ];
    let await_alerts = |expected: &[&str]| {
        let expected: BTreeSet<_> = expected
            .iter()
            .map(|alert| format!("Outfall{alert}"))
            .collect();
        for prometheus in &both {
            eventually_eq("the alerts", expected.clone(), || prometheus.alerts());
        }
    };

    let proxies = cluster.proxies();
    let mut names: Vec<_> = proxies.iter().map(|pod| pod.name.clone()).collect();
    names.sort();
    for prometheus in &both {
        let scraped = || prometheus.labels("outfall_build_info", "pod");
        eventually_eq("each Pod is scraped once", names.clone(), scraped);
        assert_eq!(prometheus.labels("up", "pod"), names);
    }
    await_alerts(&["TargetDown nowhere"]);

    // One failure of each kind, so it is the first of its series that has to be noticed.
    let (client, proxy) = (cluster.client(0), &proxies[0]);
    assert!(!client.reaches(proxy.at(CLOSED)));
    assert!(!client.reaches(proxy.at(NOWHERE)));
    let _held = nearly_fill(client, proxy);
    let lasting = [
        "TargetDown nowhere",
        "TargetNotAnswering closed",
        "TargetNotAnswering nowhere",
        "RefusingConnections nowhere",
    ];
    let table = format!("FlowTableNearlyFull {}", proxy.name);
    await_alerts(&[&lasting[..], &[&table, "SourcePortsNearlyUsedUp echo"]].concat());

    // The held connections keep the drain waiting until its deadline.
    cluster.kubectl(&format!("delete pod {} --wait=false", proxy.name));
    let scrape = eventually_some("a scrape shows the drain", || {
        let text = proxy.http("GET", proxy.at(HTTP_PORT), "/metrics").body;
        text.contains("outfall_drain_waiting{").then_some(text)
    });
    cluster.feed("promtool", "check metrics", &scrape);
    assert_eq!(cluster.await_exit(proxy, "proxy").outcome(), "deadline");
    let deadline = format!("DrainHitDeadline {}", proxy.name);
    await_alerts(&[&lasting[..], &[&deadline]].concat());

    for prometheus in &both {
        assert_every_rule_evaluates(prometheus);
        assert_the_dashboard_has_data(prometheus, cluster.namespace());
    }
}

/// A Service that works, one whose target refuses, and one whose target has no address.
fn values(cluster: &Cluster) -> Value {
    let service = |name, target: &str, port, listen_port| json!({"name": name, "target": target, "ports": [{"port": port, "listenPort": listen_port}]});
    let target = cluster.target.address().to_string();
    let on = json!({"enabled": true});
    json!({
        "services": [
            service("echo", &target, TARGET_PORT, LISTEN_PORT),
            service("closed", &target, TARGET_PORT + 1, CLOSED),
            service("nowhere", "nowhere.invalid", TARGET_PORT, NOWHERE),
        ],
        "drain": {"deadline": "6s", "quietPeriod": "1s", "giveUpAfter": "3s"},
        "limits": {"flows": ROOM, "sourcePorts": format!("20000-{}", 20_000 + ROOM - 1)},
        "monitoring": {"serviceMonitor": on, "prometheusRule": on, "dashboard": on},
    })
}

/// Past the alerts' thresholds, and short of the eighth that is kept for other Services.
fn nearly_fill(client: &Pod, proxy: &Pod) -> Vec<TcpStream> {
    let open = |seed: u16| {
        let stream = client.connect(proxy.at(LISTEN_PORT));
        stream.echo(seed.into(), 100).unwrap();
        stream
    };
    (0..ROOM * 85 / 100).map(open).collect()
}

fn assert_every_rule_evaluates(prometheus: &Prometheus) {
    let data = prometheus.api("rules");
    for rule in data["groups"][0]["rules"].as_array().expect("rules") {
        assert_eq!(rule["health"], "ok", "{rule}");
    }
}

/// Fills the variables in as Grafana would, with one Service chosen.
fn assert_the_dashboard_has_data(prometheus: &Prometheus, namespace: &str) {
    let choices = [
        ("namespace", namespace),
        ("release", "outfall"),
        ("service", "echo"),
    ];
    let fill = |query: &Value| {
        let query = query.as_str().unwrap().replace("$__rate_interval", "1m");
        choices.iter().fold(query, |query, (name, value)| {
            query.replace(&format!("${name}"), value)
        })
    };
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let variables = dashboard["templating"]["list"].as_array().unwrap();
    for (name, value) in choices {
        let variable = variables
            .iter()
            .find(|variable| variable["name"] == name)
            .unwrap();
        let query = fill(&variable["query"]);
        let selector = query.strip_prefix("label_values(").unwrap();
        let selector = selector.strip_suffix(&format!(", {name})")).unwrap();
        let offered = prometheus.labels(selector, name);
        assert!(
            offered.iter().any(|choice| choice == value),
            "{query}: {offered:?}"
        );
    }
    for panel in dashboard["panels"].as_array().unwrap() {
        // The chart's own proxies have none. The tests of the alerts give those panels their series.
        let is_floating = panel["fieldConfig"]["defaults"]["noValue"] == "No floating addresses";
        for target in panel["targets"].as_array().unwrap() {
            let query = fill(&target["expr"]);
            let points = prometheus.graph(&query);
            let has_data = points.iter().any(|point| point.is_finite());
            assert_eq!(has_data, !is_floating, "whether there is data: {query}");
        }
    }
}
