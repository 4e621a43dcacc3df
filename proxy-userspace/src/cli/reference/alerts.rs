//! Every alert, from the chart's rule file.

use serde_json::Value;

use super::{code, literal, read, sentence, table};

const INTRODUCTION: &str = "# Alerts

These are the rules in [`alerts.yaml`](../../deploy/chart/files/alerts.yaml). An alert fires once its condition has held
for the time in the column `for`. [Monitoring](../guides/monitoring.md) says how to install them, and what a scrape cannot see.
";

pub fn page() -> String {
    let file: Value =
        serde_saphyr::from_str(&read("deploy/chart/files/alerts.yaml")).expect("YAML");
    let groups = file["groups"].as_array().expect("groups of rules");
    let rules = groups.iter().filter_map(|group| group["rules"].as_array());
    let alerts = rules.flatten().filter(|rule| rule["alert"].is_string());
    let head = ["alert", "severity", "for", "meaning", "what to do"];
    INTRODUCTION.to_owned() + &table(head, &Vec::from_iter(alerts.map(row)))
}

fn row(rule: &Value) -> [String; 5] {
    let name = literal(&rule["alert"]);
    let annotation = |key: &str| {
        let text = rule["annotations"][key].as_str();
        sentence(text.unwrap_or_else(|| panic!("{name} has no {key}")))
    };
    [
        code(&name),
        literal(&rule["labels"]["severity"]),
        rule["for"].as_str().unwrap_or_default().into(),
        annotation("summary"),
        annotation("cure"),
    ]
}
