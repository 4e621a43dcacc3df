//! The alert rules, on made-up series. These need `promtool`, and neither root nor a cluster.

use std::{collections::BTreeSet, path::Path, process::Command};

use outfall_tests::Process;
use serde_json::{Value, json};

const ALERTS: &str = include_str!("../../../deploy/chart/files/alerts.yaml");
const DASHBOARD: &str = include_str!("../../../deploy/chart/files/dashboard.json");
const CASES: [&str; 5] = [
    "agents.test.yaml",
    "floating.test.yaml",
    "groups.test.yaml",
    "proxies.test.yaml",
    "traffic.test.yaml",
];
const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/monitoring");

fn items<'a>(object: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    object[key].as_array().expect("a list").iter()
}

fn alert_names() -> BTreeSet<String> {
    let file: Value = serde_saphyr::from_str(ALERTS).unwrap();
    let rules = items(&file, "groups").flat_map(|group| items(group, "rules"));
    let names = rules.map(|rule| rule["alert"].as_str().unwrap().to_owned());
    names.collect()
}

/// promtool compares all annotations. A cure is fixed text, which each case would only repeat.
#[test]
fn the_rules_pass_their_promtool_tests() {
    let mut file: Value = serde_saphyr::from_str(ALERTS).unwrap();
    for rule in file["groups"][0]["rules"].as_array_mut().unwrap() {
        rule["annotations"].as_object_mut().unwrap().remove("cure");
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("alerts.yaml"), file.to_string()).unwrap();
    for name in CASES {
        std::fs::copy(Path::new(HERE).join(name), folder.path().join(name)).unwrap();
    }
    let mut promtool = Command::new("promtool");
    promtool
        .current_dir(&folder)
        .args(["test", "rules"])
        .args(CASES);
    Process::spawn(promtool).wait().success();
}

#[test]
fn each_alert_has_a_case_that_fires_and_one_that_stays_quiet() {
    let (mut firing, mut quiet) = (BTreeSet::new(), BTreeSet::new());
    for name in CASES {
        let text = std::fs::read_to_string(Path::new(HERE).join(name)).unwrap();
        let file: Value = serde_saphyr::from_str(&text).unwrap();
        for case in items(&file, "tests").flat_map(|test| items(test, "alert_rule_test")) {
            let fires = items(case, "exp_alerts").next().is_some();
            let seen = if fires { &mut firing } else { &mut quiet };
            seen.insert(case["alertname"].as_str().unwrap().to_owned());
        }
    }
    assert_eq!(firing, alert_names());
    assert_eq!(quiet, alert_names());
}

/// The cluster lab fills the other panels from real proxies.
#[test]
fn each_panel_for_floating_addresses_draws_one_line_for_a_group() {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = items(&dashboard, "panels")
        .filter(|panel| panel["fieldConfig"]["defaults"]["noValue"] == "No floating addresses");
    let checks = Vec::from_iter(panels.map(|panel| {
        let query = (panel["targets"][0]["expr"].as_str().unwrap())
            .replace("$namespace", ".*")
            .replace("$release", ".*")
            .replace("$group", "g")
            .replace("$__rate_interval", "1m");
        let one = json!([{"labels": "{}", "value": 1}]);
        json!({"expr": format!("count({query})"), "eval_time": "10m", "exp_samples": one})
    }));
    assert_eq!(checks.len(), 6);

    let cases: Value = serde_saphyr::from_str(include_str!("floating.test.yaml")).unwrap();
    let series = &cases["tests"][0]["input_series"];
    let test = json!({"interval": "15s", "input_series": series, "promql_expr_test": checks});
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!({"tests": [test]}).to_string()).unwrap();
    let mut promtool = Command::new("promtool");
    promtool.args(["test", "rules"]).arg(file.path());
    Process::spawn(promtool).wait().success();
}

#[test]
fn each_alert_has_a_severity_and_says_in_sentences_what_is_wrong_and_what_to_do() {
    let file: Value = serde_saphyr::from_str(ALERTS).unwrap();
    for rule in items(&file["groups"][0], "rules") {
        let severity = rule["labels"]["severity"].as_str();
        assert!(matches!(severity, Some("warning" | "critical")), "{rule}");
        let [summary, description, cure] = ["summary", "description", "cure"]
            .map(|key| rule["annotations"][key].as_str().unwrap_or_default());
        assert!(
            [summary, description, cure]
                .iter()
                .all(|text| text.ends_with('.')),
            "{rule}"
        );
        // The manual's reference prints these two as they are.
        assert!(!summary.contains("{{") && !cure.contains("{{"), "{rule}");
    }
}
