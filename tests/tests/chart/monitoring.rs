//! The monitors, the PrometheusRule and the dashboard.

use serde_json::{Value, json};

use crate::helm::{entry, render, template};

const ALERTS: &str = include_str!("../../../deploy/chart/files/alerts.yaml");
const DASHBOARD: &str = include_str!("../../../deploy/chart/files/dashboard.json");

fn with_every_part(monitoring: Value) -> Value {
    let on = json!({"enabled": true});
    json!({"operator": on, "agent": on, "monitoring": monitoring})
}

fn rules(options: Value) -> Vec<Value> {
    rules_of(with_every_part(json!({"prometheusRule": options})))
}

fn rules_of(values: Value) -> Vec<Value> {
    let rendered = render(values);
    let rules = &rendered.only("PrometheusRule")["spec"]["groups"][0]["rules"];
    rules.as_array().unwrap().clone()
}

#[test]
fn by_default_nothing_needs_the_operator() {
    let rendered = render(json!({"services": [entry("db", 5432)]}));
    let custom = |object: &Value| object["apiVersion"] == "monitoring.coreos.com/v1";
    assert!(!rendered.0.iter().any(custom));
    let names: Vec<_> = rendered
        .all("Service")
        .map(|service| &service["metadata"]["name"])
        .collect();
    assert_eq!(names, ["db", "outfall-marker"]);
}

#[test]
fn the_monitor_selects_one_service_which_keeps_terminating_pods() {
    let rendered = render(json!({
        "services": [entry("db", 5432), entry("mail", 25)],
        "monitoring": {"serviceMonitor": {"enabled": true, "labels": {"team": "net"}}},
    }));
    let monitor = rendered.only("ServiceMonitor");
    assert_eq!(monitor["metadata"]["labels"]["team"], "net");
    let wanted = monitor["spec"]["selector"]["matchLabels"]
        .as_object()
        .unwrap();
    for service in rendered.all("Service") {
        let labels = &service["metadata"]["labels"];
        let selected = wanted.iter().all(|(key, value)| &labels[key] == value);
        assert_eq!(selected, service == rendered.service("outfall-metrics"));
        assert_eq!(
            selected,
            service["spec"]["publishNotReadyAddresses"] == true
        );
    }
}

#[test]
fn the_rules_are_the_files_with_every_selector_narrowed_to_the_release() {
    let narrow = r#", namespace="egress", release="outfall""#;
    let matchers = ["", "-api-proxy", "-operator", "-agent", "-witness"]
        .map(|part| format!(r#"{{job="outfall{part}""#));
    let both = r#"{job=~"outfall|outfall-api-proxy""#.to_owned();
    let file = (matchers.iter().chain([&both])).fold(ALERTS.to_owned(), |text, job| {
        text.replace(job, &format!("{job}{narrow}"))
    });
    let file: Value = serde_saphyr::from_str(&file).unwrap();
    let rules = rules(json!({"enabled": true}));
    assert_eq!(json!(rules), file["groups"][0]["rules"]);
    for rule in rules {
        let query = rule["expr"].as_str().unwrap();
        let metrics = query.matches("outfall_").count() + query.matches("up{").count()
            - query.matches("_up{").count();
        assert_eq!(query.matches(narrow).count(), metrics, "{query}");
    }
}

#[test]
fn a_release_has_the_alerts_of_the_parts_that_it_runs() {
    let has = |mut values: Value| {
        values["monitoring"] = json!({"prometheusRule": {"enabled": true}});
        let rules = rules_of(values);
        [
            "MetricsMissing",
            "WitnessDown",
            "OperatorDown",
            "ApiRequestsFail",
            "AgentDown",
        ]
        .map(|name| {
            rules
                .iter()
                .any(|rule| rule["alert"] == format!("Outfall{name}"))
        })
    };
    assert_eq!(
        has(json!({"witness": null})),
        [true, false, false, false, false]
    );
    assert_eq!(
        has(json!({"operator": {"enabled": true}})),
        [true, true, true, true, false]
    );
}

#[test]
fn each_part_that_runs_has_a_monitor_of_its_own_pods_and_port() {
    let monitoring = json!({"serviceMonitor": {"enabled": true, "labels": {"team": "net"}}});
    let rendered = render(with_every_part(monitoring.clone()));
    assert_eq!(rendered.all("PodMonitor").count(), 4);
    assert!(
        (rendered.all("PodMonitor")).all(|monitor| monitor["metadata"]["labels"]["team"] == "net")
    );
    for (kind, name) in [
        ("Deployment", "outfall-operator"),
        ("DaemonSet", "outfall-agent"),
        ("DaemonSet", "outfall-witness"),
    ] {
        let [monitor, workload] =
            ["PodMonitor", kind].map(|kind| &rendered.named(kind, name)["spec"]);
        assert_eq!(monitor["selector"], workload["selector"]);
        let port = &workload["template"]["spec"]["containers"][0]["ports"][0];
        assert_eq!(monitor["podMetricsEndpoints"][0]["port"], port["name"]);
    }
    let alone = render(json!({"witness": {"enabled": false}, "monitoring": monitoring}));
    assert_eq!(alone.all("PodMonitor").count(), 0);
}

#[test]
fn an_alert_can_be_left_out() {
    let mut expected = rules(json!({"enabled": true}));
    let first = expected.remove(0);
    assert_eq!(
        rules(json!({"enabled": true, "without": [first["alert"]]})),
        expected
    );
}

#[test]
fn the_dashboard_is_the_file_under_the_sidecars_label() {
    let rendered = render(json!({"monitoring": {"dashboard": {"enabled": true}}}));
    let mut maps = rendered.all("ConfigMap");
    let map = maps.find(|map| map["metadata"]["labels"]["grafana_dashboard"] == "1");
    assert_eq!(map.unwrap()["data"]["outfall.json"], DASHBOARD);
}

#[test]
fn mistakes_are_refused_by_name() {
    for (monitoring, cause) in [
        (
            json!({"prometheusRule": {"enabled": true, "without": ["Typo"]}}),
            "\"Typo\" is not one of",
        ),
        (
            json!({"serviceMonitor": {"enabled": true}}),
            "the ServiceMonitor's own Service",
        ),
        (json!({"serviceMonitor": {"interval": "soon"}}), "interval"),
    ] {
        let services = [entry("outfall-metrics", 80)];
        let end = template(&json!({"services": services, "monitoring": monitoring}));
        assert!(
            !end.status.success() && end.stderr.contains(cause),
            "{end:?}"
        );
    }
}
