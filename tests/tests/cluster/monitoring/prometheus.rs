//! A real Prometheus on the switch, set up from the plain files or from the chart's objects.

use std::{collections::BTreeSet, fs, net::SocketAddr, time::SystemTime};

use outfall_tests::{Netns, Process, cluster::Cluster};
use serde_json::{Value, json};

use super::jobs::{jobs, stored};

const CONFIG: &str = include_str!("../../../../deploy/chart/files/prometheus.yaml");
const ALERTS: &str = include_str!("../../../../deploy/chart/files/alerts.yaml");

pub struct Prometheus {
    process: Process,
    switch: Netns,
    address: SocketAddr,
    /// In seconds of Unix time.
    started: u64,
}

impl Prometheus {
    /// One with the plain files, and one with the release's monitors and PrometheusRule.
    pub fn both(cluster: &Cluster) -> [Self; 2] {
        let [config, rules] = [CONFIG, ALERTS].map(|file| serde_saphyr::from_str(file).unwrap());
        let of_monitors = json!({"rule_files": ["alerts.yaml"], "scrape_configs": jobs(cluster)});
        let of_release = stored(cluster, "prometheusrules")[0]["spec"].take();
        [
            Self::start(cluster, 9090, config, rules),
            Self::start(cluster, 9091, of_monitors, of_release),
        ]
    }

    /// Changes only the pace, the way to the API, and that other scenarios' Pods are left out.
    fn start(cluster: &Cluster, port: u16, mut config: Value, mut rules: Value) -> Self {
        config["global"]["evaluation_interval"] = json!("1s");
        for job in config["scrape_configs"].as_array_mut().unwrap() {
            job["scrape_interval"] = json!("1s");
            let discovery = &mut job["kubernetes_sd_configs"][0];
            discovery["kubeconfig_file"] = json!(cluster.directory().join("kubeconfig"));
            discovery["namespaces"]["names"] = json!([cluster.namespace()]);
        }
        let list = rules["groups"][0]["rules"].as_array_mut().unwrap();
        for wait in list.iter_mut().filter_map(|rule| rule.get_mut("for")) {
            *wait = json!("1s");
        }

        let directory = cluster.directory().join(format!("prometheus-{port}"));
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("prometheus.yml"), config.to_string()).unwrap();
        fs::write(directory.join("alerts.yaml"), rules.to_string()).unwrap();
        let address = SocketAddr::from(([127, 0, 0, 1], port));
        let mut command = cluster.command("prometheus");
        command.current_dir(directory).args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            &format!("--web.listen-address={address}"),
        ]);
        Self {
            process: Process::spawn(command),
            switch: cluster.switch().clone(),
            address,
            started: now(),
        }
    }

    /// The `data` of an answer of its API, which must be a success. Null while it starts.
    #[track_caller]
    pub fn api(&self, path: &str) -> Value {
        assert!(self.process.is_running(), "{}", self.process.stderr());
        let call = (self.switch).call("GET", self.address, &format!("/api/v1/{path}"));
        match call.and_then(|call| call.try_response()) {
            Ok(response) if response.status != 503 => {
                assert_eq!(response.status, 200, "{}", response.body);
                response.json()["data"].take()
            }
            _ => Value::Null,
        }
    }

    /// One label of each series that a query gives now, in order.
    #[track_caller]
    pub fn labels(&self, query: &str, label: &str) -> Vec<String> {
        let data = self.api(&format!("query?query={}", encode(query)));
        let series = data["result"].as_array().into_iter().flatten();
        let text = |series: &Value| series["metric"][label].as_str().unwrap_or("").to_owned();
        let mut values: Vec<_> = series.map(text).collect();
        values.sort();
        values
    }

    /// The values that a label has had in the series of a selector.
    #[track_caller]
    pub fn ever(&self, selector: &str, label: &str) -> BTreeSet<String> {
        BTreeSet::from_iter(self.labels(&format!("last_over_time({selector}[1h])"), label))
    }

    /// The names of its alerts, all of which must evaluate.
    #[track_caller]
    pub fn healthy_rules(&self) -> BTreeSet<String> {
        let data = self.api("rules");
        let rules = data["groups"][0]["rules"].as_array().expect("rules");
        assert!(rules.iter().all(|rule| rule["health"] == "ok"), "{data}");
        let name = |rule: &Value| rule["name"].as_str().unwrap().to_owned();
        rules.iter().map(name).collect()
    }

    /// The values that a graph of its whole life would draw.
    #[track_caller]
    pub fn graph(&self, query: &str) -> Vec<f64> {
        let (query, start, end) = (encode(query), self.started, now());
        let data = self.api(&format!(
            "query_range?query={query}&start={start}&end={end}&step=1"
        ));
        let series = data["result"].as_array().unwrap().iter();
        let points = series.flat_map(|series| series["values"].as_array().unwrap());
        points
            .map(|point| point[1].as_str().unwrap().parse().unwrap())
            .collect()
    }

    /// The alerts that are pending or firing, each with what it is about.
    pub fn alerts(&self) -> BTreeSet<String> {
        let data = self.api("alerts");
        let title = |alert: &Value| {
            let labels = ["alertname", "group", "kind", "node", "service", "pod"]
                .map(|key| alert["labels"][key].as_str());
            labels.into_iter().flatten().collect::<Vec<_>>().join(" ")
        };
        data["alerts"]
            .as_array()
            .into_iter()
            .flatten()
            .map(title)
            .collect()
    }
}

fn encode(text: &str) -> String {
    text.bytes().map(|byte| format!("%{byte:02X}")).collect()
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}
