//! The dashboard's queries, with the variables filled in as Grafana would.

use serde_json::Value;

use super::prometheus::Prometheus;

const DASHBOARD: &str = include_str!("../../../../deploy/chart/files/dashboard.json");

/// The values chosen, by variable. The others stand at All.
pub struct Dashboard<'a>(pub &'a [(&'a str, &'a str)]);

impl Dashboard<'_> {
    fn fill(&self, query: &Value) -> String {
        let query = query.as_str().unwrap().replace("$__rate_interval", "1m");
        let all = ["namespace", "release", "group", "service"].map(|name| (name, ".*"));
        (self.0.iter().chain(&all)).fold(query, |query, (name, value)| {
            query.replace(&format!("${name}"), value)
        })
    }

    /// Each choice is on offer, and each panel in the `wanted` rows draws something.
    #[track_caller]
    pub fn assert_drawn(&self, prometheus: &Prometheus, wanted: impl Fn(&str) -> bool) {
        let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
        for (name, value) in self.0 {
            let mut variables = dashboard["templating"]["list"].as_array().unwrap().iter();
            let variable = variables.find(|variable| variable["name"] == *name);
            let query = self.fill(&variable.unwrap()["query"]);
            let selector = query.strip_prefix("label_values(").unwrap();
            let selector = selector.strip_suffix(&format!(", {name})")).unwrap();
            let offered = prometheus.ever(selector, name);
            assert!(offered.contains(*value), "{query}: {offered:?}");
        }
        let (mut is_wanted, mut drawn, mut empty) = (false, 0, Vec::new());
        for panel in dashboard["panels"].as_array().unwrap() {
            if panel["type"] == "row" {
                is_wanted = wanted(panel["title"].as_str().unwrap());
            }
            let targets = panel["targets"].as_array().into_iter().flatten();
            for target in targets.filter(|_| is_wanted) {
                let query = self.fill(&target["expr"]);
                match prometheus.graph(&query).into_iter().any(f64::is_finite) {
                    true => drawn += 1,
                    false => empty.push(query),
                }
            }
        }
        assert!(drawn > 0 && empty.is_empty(), "no data: {empty:#?}");
    }
}
