//! The metrics, the alerts and the dashboard, under a real Prometheus.

mod dashboard;
mod faults;
mod jobs;
mod prometheus;
mod watch;

use std::{collections::BTreeSet, net::TcpStream};

use outfall_tests::{
    Conversation, HTTP_PORT, LISTEN_PORT, TARGET_PORT,
    cluster::{Cluster, Partner, Pod},
    eventually_eq, eventually_some,
};
use serde_json::{Value, json};

use self::{
    dashboard::Dashboard, jobs::define_the_operators_kinds, prometheus::Prometheus, watch::Watch,
};
use crate::policies::scene::{self, Scene, sleeper};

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
    let both = Prometheus::both(&cluster);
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
        assert_eq!(prometheus.labels(r#"up{job="outfall"}"#, "pod"), names);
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

    let choices = [
        ("namespace", cluster.namespace()),
        ("release", "outfall"),
        ("service", "echo"),
    ];
    for prometheus in &both {
        assert!(prometheus.healthy_rules().contains("OutfallTargetDown"));
        Dashboard(&choices).assert_drawn(prometheus, |row| row == "Proxies");
    }
}

#[test]
#[ignore = "a long run"]
fn full_every_part_is_scraped_and_every_alert_fires_from_a_real_fault() {
    let cluster = Cluster::laid_out(scene::layout());
    let _server = cluster.target.echo(TARGET_PORT);
    let scene = install_every_part(&cluster);
    let [captured, spare] =
        scene.start([sleeper("billing", "billing", 1), sleeper("web", "web", 0)]);
    scene.await_captured(&captured);
    scene.operator.await_in_sync();
    let mut watch = Watch::start(&cluster);
    for prometheus in &watch.both {
        assert_all_is_scraped_and_well(&cluster, prometheus);
    }

    faults::resources_and_groups_fail(&scene, &mut watch);
    cluster.kubectl("delete --namespace=shop egressservice/orphan ingressservice/orphan egresspolicy/orphan clusteregresspolicy/orphan proxygroup/blocked");
    for prometheus in &watch.both {
        let query = r#"{job="outfall-operator", group=~"missing|blocked"}"#;
        eventually_eq(
            "series go with their resources",
            Vec::<String>::new(),
            || prometheus.labels(query, "group"),
        );
    }
    faults::traffic_and_nodes_fail(&scene, &mut watch, &captured, &spare);
    faults::members_lose_each_other(&scene, &mut watch);
    faults::the_operator_and_the_agents_fail(&scene, &mut watch, &captured);

    watch.assert_every_alert_has_fired();
    for prometheus in &watch.both {
        Dashboard(&[("namespace", cluster.namespace())]).assert_drawn(prometheus, |_| true);
        let choices = [("group", "shared"), ("service", "shop/policy/partner")];
        Dashboard(&choices).assert_drawn(prometheus, |row| row == "Floating addresses");
    }
    // Only the chart's monitors know the release of a group's Pods.
    Dashboard(&[("release", "outfall")]).assert_drawn(&watch.both[1], |_| true);
}

/// The chart's own proxies, the witnesses, the operator, the agents and a group of each type.
fn install_every_part(cluster: &Cluster) -> Scene<'_> {
    define_the_operators_kinds(cluster);
    faults::forbid_the_group_blocked(cluster);
    let mut values = values(cluster);
    for part in ["operator", "agent"] {
        values[part] = scene::values()[part].take();
    }
    (values["kind"], values["drain"]["deadline"]) = (json!("DaemonSet"), json!("15s"));
    let scene = Scene::with_values(cluster, &values);

    let (operator, host) = (&scene.operator, "kubernetes.io/hostname");
    let apart = json!([{"topologyKey": host, "labelSelector": {"matchLabels": {"outfall.dev/group": "door"}}}]);
    let affinity =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}});
    let class = json!({"flows": 16_384, "nodeSelector": {host: "n1"}, "affinity": affinity});
    operator.apply("ProxyClass", "door", class);
    let door = json!({
        "type": "ingress", "replicas": 1, "proxyClass": "door",
        "service": {"type": "NodePort"}, "allowedNamespaces": ["shop"],
    });
    operator.apply("ProxyGroup", "door", door);
    operator.apply("ProxyGroup", "api", faults::api_group(json!({})));
    scene.set_policy(json!([{"cidr": Partner::NETWORKS[0]}]));
    for group in ["door", "api"] {
        operator.await_ready("ProxyGroup", group);
    }
    scene
}

fn assert_all_is_scraped_and_well(cluster: &Cluster, prometheus: &Prometheus) {
    for (labels, selector, count) in [
        (r#"job="outfall", group="""#, faults::OWN_PROXIES, 2),
        (
            r#"job="outfall", group="shared""#,
            "outfall.dev/group=shared",
            2,
        ),
        (
            r#"job="outfall", group="door""#,
            "outfall.dev/group=door",
            1,
        ),
        (
            r#"job="outfall-api-proxy", group="api""#,
            "outfall.dev/group=api",
            1,
        ),
        (
            r#"job="outfall-operator""#,
            "app.kubernetes.io/component=operator",
            1,
        ),
        (
            r#"job="outfall-agent""#,
            "app.kubernetes.io/component=agent",
            2,
        ),
        (
            r#"job="outfall-witness""#,
            "app.kubernetes.io/component=witness",
            2,
        ),
    ] {
        let mut names = Vec::from_iter(cluster.pods(selector).into_iter().map(|pod| pod.name));
        names.sort();
        assert_eq!(names.len(), count, "{selector}");
        let query = format!("up{{{labels}}} == 1");
        eventually_eq(&query, names, || prometheus.labels(&query, "pod"));
    }
    assert_eq!(prometheus.labels("up", "pod").len(), 11);
    let ready = ["api", "door", "partner", "shared"].map(str::to_owned);
    eventually_eq("the ready resources", ready.to_vec(), || {
        prometheus.labels("outfall_resource_ready == 1", "name")
    });
    let only = BTreeSet::from(["OutfallTargetDown nowhere".to_owned()]);
    eventually_eq("the alerts", only, || prometheus.alerts());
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
