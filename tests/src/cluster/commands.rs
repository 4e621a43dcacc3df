//! Programs on the switch, and reads of the API.

use std::{
    ffi::OsStr,
    io::{Read, Write},
    net::SocketAddr,
    process::Command,
};

use serde_json::Value;

use super::{
    ApiAccess, CLUSTER_PATIENCE, Cluster, Pod, pod::container_statuses, tools, until_some,
};
use crate::{Finished, Process, Signal};

impl Cluster {
    /// A command on the switch, with the lab's tools on `PATH` and `KUBECONFIG` set. Give it to
    /// [`Cluster::run`], or to [`Process::spawn`] to leave it running.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        tools::command(self.switch(), self.directory(), program)
    }

    /// A command that runs a shell script. Whatever the script starts ends with it.
    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.command("unshare");
        command.args(["--pid", "--mount-proc", "--kill-child", "sh", "-c", script]);
        command
    }

    /// Runs a command to its end, good or bad.
    #[track_caller]
    pub fn run(&self, command: Command) -> Finished {
        Process::spawn(command).wait_for(CLUSTER_PATIENCE)
    }

    /// Runs a shell script to its end, good or bad.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Finished {
        self.run(self.shell(script))
    }

    /// Runs `kubectl` with arguments split at spaces. It must succeed; returns its output.
    #[track_caller]
    pub fn kubectl(&self, line: &str) -> String {
        self.feed("kubectl", line, "")
    }

    /// Runs `helm` with arguments split at spaces. It must succeed; returns its output.
    #[track_caller]
    pub fn helm(&self, line: &str) -> String {
        self.feed("helm", line, "")
    }

    /// Applies manifests, in YAML or JSON.
    #[track_caller]
    pub fn apply(&self, manifests: &str) {
        self.feed("kubectl", "apply --filename=-", manifests);
    }

    /// Runs a program that must succeed, with `input` as its standard input.
    #[track_caller]
    pub fn feed(&self, program: &str, line: &str, input: &str) -> String {
        let mut command = self.command(program);
        command.args(line.split_whitespace());
        tools::succeed(command, input)
    }

    /// Reads a path of the API, such as `/api/v1/nodes/n1`. `None` if there is no such object.
    /// It starts no process, so it is cheap enough to poll.
    #[track_caller]
    pub fn api(&self, path: &str) -> Option<Value> {
        self.site.control_plane.get(path)
    }

    /// Makes a request that must succeed, with no process whose start would count in its time.
    /// The body of a `PATCH` is a merge patch.
    #[track_caller]
    pub fn write(&self, method: &str, path: &str, body: &Value) {
        let kind = if method == "PATCH" {
            "merge-patch+json"
        } else {
            "json"
        };
        let (body, mut answer) = (body.to_string(), String::new());
        let request = format!(
            "{method} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/{kind}\r\n\
             Content-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let mut stream = self.switch().connect(self.api_access().plain);
        stream
            .write_all(request.as_bytes())
            .expect("send a request");
        stream.read_to_string(&mut answer).expect("read the answer");
        assert!(
            answer.starts_with("HTTP/1.0 2"),
            "{method} {path}: {answer}"
        );
    }

    pub fn api_access(&self) -> ApiAccess {
        self.site.control_plane.access()
    }

    /// Reads core objects of the scenario's namespace: `events`, `pods/NAME`.
    #[track_caller]
    pub fn get(&self, path: &str) -> Option<Value> {
        self.api(&format!("/api/v1/namespaces/{}/{path}", self.namespace()))
    }

    /// The items of a list in the scenario's namespace: `events`, `pods?labelSelector=a=b`.
    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        let list = self.get(path).expect("a kind that the API knows");
        list["items"].as_array().cloned().unwrap_or_default()
    }

    /// A port at a Service's ClusterIP.
    #[track_caller]
    pub fn service(&self, name: &str, port: u16) -> SocketAddr {
        let service = self.get(&format!("services/{name}"));
        let service = service.unwrap_or_else(|| panic!("there is no Service {name}"));
        let address = service["spec"]["clusterIP"].as_str().map(str::parse);
        SocketAddr::new(address.and_then(Result::ok).expect("a ClusterIP"), port)
    }

    /// The running Pods that a label selector picks, terminating ones too, in the order of nodes.
    pub fn pods(&self, selector: &str) -> Vec<Pod> {
        let objects = self.list(&format!("pods?labelSelector={selector}"));
        let found = objects
            .into_iter()
            .filter_map(|object| Pod::find(object, &self.site.nodes));
        let mut pods: Vec<_> = found.collect();
        pods.sort_by(|a, b| a.node.cmp(&b.node));
        pods
    }

    /// Signals the main process of a Pod's container, as it was when the Pod was looked up.
    #[track_caller]
    pub fn signal(&self, pod: &Pod, container: &str, signal: Signal) {
        let mut statuses = container_statuses(&pod.object);
        let status = statuses.find(|status| status["name"] == container);
        let id = status.and_then(|status| status["containerID"].as_str());
        let id = id.unwrap_or_else(|| panic!("{} does not run {container}", pod.name));
        let node = self.site.nodes.iter().find(|node| node.name() == pod.node);
        let line = format!(
            "ctr --namespace=k8s.io tasks kill --signal={signal} {}",
            id.trim_start_matches("containerd://")
        );
        tools::succeed(node.expect("the Pod's node").command(&line), "");
    }

    /// Waits until a Pod is ready. One of another namespace is named `NAMESPACE/NAME`.
    #[track_caller]
    pub fn pod(&self, name: &str) -> Pod {
        let (namespace, name) = name.split_once('/').unwrap_or((self.namespace(), name));
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
        until_some(&format!("the Pod {name} is ready"), || {
            Pod::find(self.api(&path)?, &self.site.nodes).filter(Pod::is_ready)
        })
    }
}
