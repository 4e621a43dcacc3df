//! The CNI plugin, called as a runtime calls it. A plain file stands for the network namespace.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::PathBuf,
    process::{Child, Stdio},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::outfall;

const RESULT: &str = r#"{"ips": [{"address": "10.0.0.7/24"}],  "cniVersion":"1.0.0", "new": 1.50}"#;

struct Node(TempDir);

impl Node {
    fn new() -> Self {
        let node = Self(tempfile::tempdir().unwrap());
        fs::create_dir(node.path("sandboxes")).unwrap();
        fs::write(node.path("netns"), "").unwrap();
        node
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn with_policies_in(self, namespace: &str) -> Self {
        fs::write(
            self.path("waiting.json"),
            json!({"only": [namespace]}).to_string(),
        )
        .unwrap();
        self
    }

    fn listen(&self) -> UnixListener {
        UnixListener::bind(self.path("agent.sock")).unwrap()
    }

    fn config(&self, changes: Value) -> String {
        let dir = self.0.path();
        let mut config = json!({
            "cniVersion": "1.0.0", "name": "pods", "type": "outfall",
            "stateDir": dir, "runDir": dir, "prevResult": "RESULT",
        });
        (config.as_object_mut().unwrap()).extend(changes.as_object().unwrap().clone());
        config.to_string().replace("\"RESULT\"", RESULT)
    }

    /// For the container `c1` of the Pod `shop/web`, unless `variables` say otherwise.
    fn start(&self, command: &str, config: &str, variables: &[(&str, &str)]) -> Child {
        let pod = "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web;K8S_POD_UID=u1";
        let mut plugin = outfall(&[])
            .envs([("CNI_COMMAND", command), ("CNI_ARGS", pod)])
            .envs([("CNI_CONTAINERID", "c1"), ("CNI_IFNAME", "eth0")])
            .env("CNI_NETNS", self.path("netns"))
            .envs(variables.iter().copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        plugin
            .stdin
            .take()
            .unwrap()
            .write_all(config.as_bytes())
            .unwrap();
        plugin
    }

    fn begin(&self, command: &str) -> Child {
        self.start(command, &self.config(json!({})), &[])
    }

    fn call(&self, command: &str, changes: Value, variables: &[(&str, &str)]) -> Outcome {
        outcome(self.start(command, &self.config(changes), variables))
    }

    fn records(&self) -> Vec<String> {
        let files = fs::read_dir(self.path("sandboxes")).unwrap();
        let mut names =
            Vec::from_iter(files.map(|file| file.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
    }
}

/// What it has printed, or its error's code and message.
type Outcome = Result<String, (u64, String)>;

fn outcome(plugin: Child) -> Outcome {
    let output = plugin.wait_with_output().unwrap();
    if output.status.success() {
        return Ok(String::from_utf8(output.stdout).unwrap());
    }
    let error: Value = serde_json::from_slice(&output.stdout).unwrap();
    Err((
        error["code"].as_u64().unwrap(),
        error["msg"].as_str().unwrap().into(),
    ))
}

fn accept(agent: &UnixListener) -> (UnixStream, Value) {
    let (stream, mut line) = (agent.accept().unwrap().0, String::new());
    BufReader::new(&stream).read_line(&mut line).unwrap();
    (stream, serde_json::from_str(&line).unwrap())
}

/// A plugin that need not wait may have gone.
fn reply(mut stream: UnixStream, reply: Value) {
    let _ = writeln!(stream, "{reply}");
}

#[test]
fn add_records_the_pod_waits_for_the_agents_word_and_passes_the_result_on_as_it_came() {
    let node = Node::new().with_policies_in("shop");
    let (agent, plugin) = (node.listen(), node.begin("ADD"));
    let (call, request) = accept(&agent);
    let pod = json!({"namespace": "shop", "name": "web", "uid": "u1"});
    assert_eq!(request, json!({"add": {"containerId": "c1", "pod": pod}}));
    assert_eq!(node.records(), ["c1.json"]);

    // The API is down, then the agent dies in the middle of a call, and then its successor answers.
    reply(call, json!({"later": "no API"}));
    drop(accept(&agent));
    reply(accept(&agent).0, json!("done"));
    assert_eq!(outcome(plugin).unwrap(), RESULT);
}

#[test]
fn with_no_agent_only_a_pod_of_a_namespace_with_policies_is_held_back() {
    let add = |node: &Node| node.call("ADD", json!({"waitSeconds": 0}), &[]);
    for free in [Node::new(), Node::new().with_policies_in("blog")] {
        assert_eq!(add(&free).unwrap(), RESULT);
        assert_eq!(free.records(), ["c1.json"]);
    }
    let (code, message) = add(&Node::new().with_policies_in("shop")).unwrap_err();
    assert_eq!(code, 11);
    assert!(
        message.starts_with("the agent does not answer"),
        "{message}"
    );
}

#[test]
fn an_agent_that_hangs_holds_back_no_other_pod() {
    let node = Node::new().with_policies_in("blog");
    let _deaf = node.listen();
    assert_eq!(outcome(node.begin("ADD")).unwrap(), RESULT);
}

#[test]
fn a_policy_that_arrives_during_the_call_makes_the_pod_wait_and_an_uninstall_frees_it() {
    let node = Node::new().with_policies_in("shop");
    let (agent, plugin) = (node.listen(), node.begin("ADD"));
    let (call, _) = accept(&agent);
    fs::remove_file(node.path("waiting.json")).unwrap();
    drop(call);
    assert_eq!(outcome(plugin).unwrap(), RESULT);

    let plugin = node.start("ADD", &node.config(json!({"waitSeconds": 0})), &[]);
    let (call, _) = accept(&agent);
    let _node = node.with_policies_in("shop");
    drop(call);
    assert_eq!(outcome(plugin).unwrap_err().0, 11);
}

#[test]
fn a_pod_that_cannot_be_captured_fails_add_and_check_with_the_cause() {
    let node = Node::new().with_policies_in("shop");
    let agent = node.listen();
    for command in ["ADD", "CHECK"] {
        let plugin = node.begin(command);
        reply(accept(&agent).0, json!({"failed": "no such device"}));
        assert_eq!(outcome(plugin), Err((11, "no such device".into())));
    }
    drop(agent);
    for command in ["CHECK", "STATUS"] {
        assert_eq!(outcome(node.begin(command)).unwrap(), "");
    }
}

#[test]
fn a_record_that_cannot_be_written_fails_only_a_pod_that_must_wait() {
    let node = Node::new();
    fs::remove_dir(node.path("sandboxes")).unwrap();
    assert_eq!(outcome(node.begin("ADD")).unwrap(), RESULT);
    assert!(!node.path("sandboxes").exists());
    let node = node.with_policies_in("shop");
    assert_eq!(outcome(node.begin("ADD")).unwrap_err().0, 5);
}

#[test]
fn del_removes_the_record_then_tells_the_agent_and_never_fails() {
    let node = Node::new();
    outcome(node.begin("ADD")).unwrap();
    let agent = node.listen();
    let plugin = node.start("DEL", &node.config(json!({})), &[("CNI_NETNS", "")]);
    let (call, request) = accept(&agent);
    assert_eq!(request, json!({"delete": {"netns": node.path("netns")}}));
    assert_eq!(node.records(), [""; 0]);
    reply(call, json!({"failed": "whatever"}));
    assert_eq!(outcome(plugin).unwrap(), "");

    drop(agent);
    assert_eq!(outcome(node.begin("DEL")).unwrap(), "");
    assert_eq!(
        outcome(node.start("DEL", "{", &[("CNI_CONTAINERID", "")])).unwrap(),
        ""
    );
}

#[test]
fn a_second_interface_and_a_container_that_is_no_pod_pass_through() {
    let node = Node::new();
    outcome(node.begin("ADD")).unwrap();
    let record = fs::read(node.path("sandboxes/c1.json")).unwrap();
    let node = node.with_policies_in("shop");
    let (second, hurry) = ([("CNI_IFNAME", "net1")], json!({"waitSeconds": 0}));
    assert_eq!(node.call("ADD", hurry.clone(), &second).unwrap(), RESULT);
    node.call("DEL", json!({}), &second).unwrap();
    let plain = [("CNI_CONTAINERID", "c2"), ("CNI_ARGS", "")];
    assert_eq!(node.call("ADD", hurry, &plain).unwrap(), RESULT);
    assert_eq!(node.records(), ["c1.json"]);
    assert_eq!(fs::read(node.path("sandboxes/c1.json")).unwrap(), record);
}

#[test]
fn gc_removes_only_the_records_of_its_network_that_the_runtime_does_not_list() {
    let node = Node::new();
    for (id, network) in [("c1", "pods"), ("c2", "pods"), ("c3", "other")] {
        node.call("ADD", json!({"name": network}), &[("CNI_CONTAINERID", id)])
            .unwrap();
    }
    node.call("GC", json!({"cniVersion": "1.1.0"}), &[])
        .unwrap();
    assert_eq!(node.records().len(), 3);
    let valid = json!([{"containerID": "c1", "ifname": "eth0"}]);
    let config = json!({"cniVersion": "1.1.0", "cni.dev/valid-attachments": valid});
    assert_eq!(node.call("GC", config, &[]).unwrap(), "");
    assert_eq!(node.records(), ["c1.json", "c3.json"]);
}

#[test]
fn every_version_that_it_names_works() {
    let node = Node::new();
    let answer = outcome(node.start("VERSION", r#"{"cniVersion": "0.4.0"}"#, &[])).unwrap();
    let versions = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
    let expected = json!({"cniVersion": "0.4.0", "supportedVersions": versions});
    assert_eq!(serde_json::from_str::<Value>(&answer).unwrap(), expected);
    for version in versions {
        assert_eq!(
            node.call("ADD", json!({"cniVersion": version}), &[])
                .unwrap(),
            RESULT
        );
    }
}

#[test]
fn a_bad_call_gets_the_specifications_code_and_names_its_cause() {
    let node = Node::new();
    let set = |variable: &str, value: &str| node.call("ADD", json!({}), &[(variable, value)]);
    for (result, code, cause) in [
        (
            node.call("ADD", json!({"cniVersion": "0.2.0"}), &[]),
            1,
            "0.2.0",
        ),
        (set("CNI_COMMAND", "PUT"), 4, "PUT"),
        (set("CNI_CONTAINERID", "../waiting"), 4, "CNI_CONTAINERID"),
        (set("CNI_IFNAME", ""), 4, "CNI_IFNAME"),
        (
            set("CNI_NETNS", node.path("none").to_str().unwrap()),
            4,
            "CNI_NETNS",
        ),
        (outcome(node.start("ADD", "{", &[])), 6, "EOF"),
        (
            outcome(node.start("ADD", r#"{"type": "outfall"}"#, &[])),
            7,
            "stateDir",
        ),
        (
            node.call("ADD", json!({"prevResult": null}), &[]),
            7,
            "prevResult",
        ),
    ] {
        let error = result.unwrap_err();
        assert!(error.0 == code && error.1.contains(cause), "{error:?}");
    }
    assert_eq!(node.records(), [""; 0]);
}
