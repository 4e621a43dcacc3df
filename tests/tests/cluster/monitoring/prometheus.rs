//! A real Prometheus on the switch, set up in either of the manual's two ways.

use std::{collections::BTreeSet, fs, net::SocketAddr, time::SystemTime};

use outfall_tests::{Netns, Process, cluster::Cluster};
use serde_json::{Value, json};

const MANUAL: &str = include_str!("../../../../docs/guides/monitoring.md");
const ALERTS: &str = include_str!("../../../../deploy/chart/files/alerts.yaml");
const OPERATOR: &str = "monitoring.coreos.com";

pub struct Prometheus {
    process: Process,
    switch: Netns,
    address: SocketAddr,
}

impl Prometheus {
    /// With the manual's config and the plain rule file.
    pub fn from_the_manual(cluster: &Cluster) -> Self {
        let mut blocks = MANUAL.split("```yaml\n");
        let block = blocks.find(|block| block.starts_with("rule_files:"));
        let (config, _) = block.unwrap().split_once("```").unwrap();
        Self::start(
            cluster,
            9090,
            serde_saphyr::from_str(config).unwrap(),
            ALERTS,
        )
    }

    /// With the release's ServiceMonitor and PrometheusRule. The lab has no operator, so this
    /// writes the job that one would: first its own target labels, then the monitor's relabelings.
    pub fn from_the_chart(cluster: &Cluster) -> Self {
        let spec = |kinds| {
            let namespace = cluster.namespace();
            let path = format!("/apis/{OPERATOR}/v1/namespaces/{namespace}/{kinds}/outfall");
            cluster.api(&path).expect("the chart made it")["spec"].take()
        };
        let monitor = spec("servicemonitors");
        let endpoint = &monitor["endpoints"][0];
        let source = |name: &str| [format!("__meta_kubernetes_{name}").replace(['.', '/'], "_")];
        let keep = |name: &str, value| json!({"action": "keep", "source_labels": source(name), "regex": value});

        let mut steps = vec![keep("endpoint_port_name", &endpoint["port"])];
        for (label, value) in monitor["selector"]["matchLabels"].as_object().unwrap() {
            steps.push(keep(&format!("service_label_{label}"), value));
        }
        for (label, name) in [
            ("namespace", "namespace"),
            ("service", "service_name"),
            ("job", "service_name"),
            ("pod", "pod_name"),
            ("container", "pod_container_name"),
        ] {
            steps.push(json!({"target_label": label, "source_labels": source(name)}));
        }
        let own = (endpoint["relabelings"].to_string())
            .replace("targetLabel", "target_label")
            .replace("sourceLabels", "source_labels");
        steps.extend(serde_json::from_str::<Vec<Value>>(&own).unwrap());

        let config = json!({"rule_files": ["alerts.yaml"], "scrape_configs": [{
            "job_name": "serviceMonitor",
            "kubernetes_sd_configs": [{"role": "endpoints"}],
            "relabel_configs": steps,
        }]});
        Self::start(cluster, 9091, config, &spec("prometheusrules").to_string())
    }

    /// Changes only the pace, the way to the API, and that other scenarios' Pods are left out.
    fn start(cluster: &Cluster, port: u16, mut config: Value, rules: &str) -> Self {
        config["global"]["evaluation_interval"] = json!("1s");
        let job = &mut config["scrape_configs"][0];
        job["scrape_interval"] = json!("1s");
        let discovery = &mut job["kubernetes_sd_configs"][0];
        discovery["kubeconfig_file"] = json!(cluster.directory().join("kubeconfig"));
        discovery["namespaces"]["names"] = json!([cluster.namespace()]);

        let directory = cluster.directory().join(format!("prometheus-{port}"));
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("prometheus.yml"), config.to_string()).unwrap();
        fs::write(directory.join("alerts.yaml"), rules).unwrap();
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

    /// The values that a graph of the last two minutes would draw.
    #[track_caller]
    pub fn graph(&self, query: &str) -> Vec<f64> {
        let end = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let (query, start) = (encode(query), end - 120);
        let data = self.api(&format!(
            "query_range?query={query}&start={start}&end={end}&step=1"
        ));
        let series = data["result"].as_array().unwrap().iter();
        let points = series.flat_map(|series| series["values"].as_array().unwrap());
        points
            .map(|point| point[1].as_str().unwrap().parse().unwrap())
            .collect()
    }

    /// The alerts that are pending or firing, each with the Service or Pod that it is about.
    pub fn alerts(&self) -> BTreeSet<String> {
        let data = self.api("alerts");
        let title = |alert: &Value| {
            let labels = ["alertname", "service", "pod"].map(|key| alert["labels"][key].as_str());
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

/// Lets the API store the operator's two kinds, with any content.
pub fn define_the_operators_kinds(cluster: &Cluster) {
    let definitions = ["ServiceMonitor", "PrometheusRule"].map(|kind| {
        let plural = format!("{}s", kind.to_lowercase());
        let anything = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{OPERATOR}")},
            "spec": {
                "group": OPERATOR,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": anything}}],
            },
        })
    });
    let list = json!({"apiVersion": "v1", "kind": "List", "items": definitions});
    cluster.apply(&list.to_string());
    cluster.feed(
        "kubectl",
        "wait --for=condition=Established --filename=-",
        &list.to_string(),
    );
}
