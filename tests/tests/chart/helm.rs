//! Renders the chart, and finds objects in the result.

use std::{env, path::PathBuf, process::Command};

use outfall_tests::{Finished, Process, proxy::binary};
use serde_json::{Value, json};

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/chart");

/// Runs `helm` on `values`.
#[track_caller]
pub fn helm(arguments: &[&str], values: &Value) -> Finished {
    let tools = env::var_os("OUTFALL_TOOLS").map_or_else(
        || env::home_dir().unwrap().join(".cache/outfall/tools/bin"),
        PathBuf::from,
    );
    let mut command = Command::new(tools.join("helm"));
    command.args(arguments).arg("--values=-");
    Process::spawn_with_input(command, &values.to_string()).wait()
}

#[track_caller]
pub fn template(values: &Value) -> Finished {
    helm(&["template", "outfall", CHART, "-n", "egress"], values)
}

/// A Service with one TCP port.
pub fn entry(name: &str, port: u16) -> Value {
    json!({"name": name, "target": "192.0.2.10", "ports": [{"port": port}]})
}

/// The objects of one render.
pub struct Rendered(pub Vec<Value>);

#[track_caller]
pub fn render(values: Value) -> Rendered {
    Rendered::parse(template(&values))
}

impl Rendered {
    #[track_caller]
    pub fn parse(output: Finished) -> Self {
        Self(serde_saphyr::from_multiple(&output.success()).expect("helm prints YAML"))
    }

    pub fn all(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(move |object| object["kind"] == kind)
    }

    #[track_caller]
    pub fn only(&self, kind: &str) -> &Value {
        let found: Vec<_> = self.all(kind).collect();
        assert_eq!(found.len(), 1, "objects of kind {kind}");
        found[0]
    }

    #[track_caller]
    pub fn named(&self, kind: &str, name: &str) -> &Value {
        let found = self
            .all(kind)
            .find(|object| object["metadata"]["name"] == name);
        found.unwrap_or_else(|| panic!("there is no {kind} {name}"))
    }

    #[track_caller]
    pub fn service(&self, name: &str) -> &Value {
        self.named("Service", name)
    }

    #[track_caller]
    pub fn pod(&self) -> &Value {
        let workload = self
            .all("DaemonSet")
            .chain(self.all("Deployment"))
            .find(|object| object["metadata"]["labels"]["app.kubernetes.io/component"] == "proxy");
        &workload.expect("a workload is rendered")["spec"]["template"]
    }

    #[track_caller]
    pub fn proxy(&self) -> &Value {
        &self.pod()["spec"]["containers"][0]
    }

    /// The config as `outfall check-config` understands it.
    #[track_caller]
    pub fn config(&self) -> Value {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = self.only("ConfigMap")["data"]["config.yaml"].as_str();
        std::fs::write(&file, text.expect("the ConfigMap has config.yaml")).unwrap();
        let mut command = Command::new(binary());
        command.args(["check-config", "--json"]).arg(file.path());
        Process::spawn(command).wait().json()
    }
}
