//! The commands that go through the Kubernetes API, against a stand-in for it, and what all share.

use std::{fs, os::unix::fs::symlink, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{exits, outfall, stand_in::StandIn};

const GROUP: &str = "/apis/outfall.dev/v1alpha1/proxygroups/shared";

struct Api {
    server: StandIn,
    folder: TempDir,
}

impl Api {
    /// It forbids each path that it has no object for.
    fn new(objects: Vec<(&'static str, Value)>) -> Self {
        let server = StandIn::new(move |request| {
            let path = request.split([' ', '?']).nth(1).unwrap();
            let forbidden = json!({"status": "Failure", "code": 403, "message": "forbidden"});
            let found = objects.iter().find(|(own, _)| *own == path);
            found.map_or((403, forbidden), |(_, object)| (200, object.clone()))
        });
        let config = json!({
            "clusters": [{"name": "a", "cluster": {"server": format!("http://{}", server.address)}}],
            "contexts": [
                {"name": "usual", "context": {"cluster": "a"}},
                {"name": "team", "context": {"cluster": "a", "namespace": "shop"}},
            ],
            "current-context": "usual",
        });
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("kube"), config.to_string()).unwrap();
        Self { server, folder }
    }

    fn outfall(&self, line: &str) -> Command {
        let mut command = outfall(&Vec::from_iter(line.split(' ')));
        command.env("KUBECONFIG", self.folder.path().join("kube"));
        command
    }
}

fn items(items: impl IntoIterator<Item = Value>) -> Value {
    json!({"metadata": {}, "items": Vec::from_iter(items)})
}

fn team() -> Api {
    let pod = json!({
        "metadata": {"namespace": "shop", "name": "web"},
        "spec": {"nodeName": "n1", "containers": []},
    });
    let policy = json!({
        "metadata": {"namespace": "shop", "name": "partner", "generation": 1},
        "spec": {"proxyGroup": "shared", "podSelector": {}, "to": [{"host": "api.partner.example"}]},
        "status": {"observedGeneration": 1, "number": 1},
    });
    let policies = "/apis/outfall.dev/v1alpha1/namespaces/shop/egresspolicies";
    Api::new(vec![
        ("/api/v1/namespaces/shop/pods/web", pod),
        (policies, items([policy])),
    ])
}

#[test]
fn explain_says_what_a_teams_rights_allow_and_names_the_rest() {
    let api = team();
    let line = "explain pod/web api.partner.example:443 --resolve=203.0.113.10";
    let (text, _) = exits(0, &mut api.outfall(&format!("{line} --context=team")));
    for part in [
        "Verdict: proxied, as far as can be seen",
        "EgressPolicy shop/partner",
        "Not seen:\n  ProxyGroups\n  ClusterEgressPolicies",
    ] {
        assert!(text.contains(part), "{text}");
    }
    let (json, _) = exits(0, &mut api.outfall(&format!("{line} -n shop --json")));
    let route = &json.parse::<Value>().unwrap()["routes"][0];
    assert_eq!([&route["verdict"], &route["group"]], ["proxied", "shared"]);

    let (text, _) = exits(0, &mut api.outfall("explain web pg.db.svc:5432 -n shop"));
    assert!(text.contains("may not read Service db/pg"), "{text}");
    let requests = api.server.requests();
    let is_harmless = |line: &String| line.starts_with("GET") && !line.contains("secrets");
    assert!(requests.iter().all(is_harmless), "{requests:?}");
}

#[test]
fn a_mistake_is_named_before_any_request() {
    let api = team();
    for (line, words) in [
        ("explain web 192.0.2.1", "write it as in"),
        ("explain web 192.0.2.1:0", "from 1 to 65535"),
        ("explain shop/web 192.0.2.1:1", "--namespace"),
        ("explain web 192.0.2.1:1 --protocol=sctp", "tcp or udp"),
        ("explain web 192.0.2.1:1 --resolve=192.0.2.2", "for a name"),
        ("explain web 192.0.2.1:1 --context=none", "no context"),
        ("restart group ../pods", "lower-case"),
        ("flows --context=team", "--group"),
        ("flows --group=shared --close", "--all"),
        ("completions csh", "bash"),
    ] {
        let (_, said) = exits(2, &mut api.outfall(line));
        assert!(said.contains(words), "{line}: {said}");
    }
    assert_eq!(api.server.requests(), [""; 0]);
}

/// A group with one old Pod, to which the caller may not forward.
fn group() -> Api {
    let group = json!({
        "metadata": {"name": "shared", "annotations": {"outfall.dev/restarted-at": "now"}},
        "spec": {}, "status": {"namespace": "outfall", "desiredReplicas": 1},
    });
    let proxy = json!({"name": "proxy", "ports": [{"name": "http", "containerPort": 9002}]});
    let pod = json!({
        "metadata": {"name": "p"}, "spec": {"nodeName": "n1", "containers": [proxy]},
        "status": {"podIP": "192.0.2.1", "conditions": [{"type": "Ready", "status": "True"}]},
    });
    Api::new(vec![
        (GROUP, group),
        ("/api/v1/namespaces/outfall/pods", items([pod])),
        (
            "/api/v1/namespaces/outfall/pods/p:9002/proxy/status",
            crate::clients::status(),
        ),
    ])
}

#[test]
fn without_the_right_to_forward_status_does_with_less_and_flows_fail() {
    let api = group();
    let (text, _) = exits(0, &mut api.outfall("status --group shared"));
    let why = "may not use pods/portforward in the namespace outfall";
    assert!(text.contains("db: down") && text.contains(why), "{text}");
    let (text, said) = exits(1, &mut api.outfall("flows --group shared"));
    assert!(text.contains(why), "{text}");
    assert!(said.contains("1 of 1 Pods did not answer"), "{said}");
}

#[test]
fn a_restart_that_does_not_end_in_time_fails_under_the_plugins_name() {
    let api = group();
    let link = api.folder.path().join("kubectl-outfall");
    symlink(env!("CARGO_BIN_EXE_outfall"), &link).unwrap();
    let plugin = |line: &str| {
        let mut command = Command::new(&link);
        let config = api.folder.path().join("kube");
        command.env_clear().env("KUBECONFIG", config);
        command.args(line.split(' '));
        command
    };
    let (_, said) = exits(1, &mut plugin("restart group shared --timeout=3s"));
    assert!(said.contains("0 of 1 Pods are new"), "{said}");
    assert!(said.contains("`kubectl outfall status --group"), "{said}");
    let is_patch = |line: &&String| line.starts_with(&format!("PATCH {GROUP}"));
    assert_eq!(api.server.requests().iter().filter(is_patch).count(), 1);

    for command in ["explain", "wait", "restart group"] {
        let (help, _) = exits(0, &mut plugin(&format!("{command} --help")));
        let usage = format!("Usage: kubectl outfall {command} ");
        assert!(help.contains(&usage), "{help}");
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let (script, _) = exits(0, &mut outfall(&["completions", "bash"]));
    let complete = "COMP_WORDS=(outfall expl); COMP_CWORD=1; _outfall outfall expl outfall
        echo $COMPREPLY
        COMP_WORDS=(outfall flows --gr); COMP_CWORD=2; _outfall outfall --gr flows
        echo $COMPREPLY";
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, script + complete).unwrap();
    let (words, _) = exits(0, Command::new("bash").arg(file.path()));
    assert_eq!(words, "explain\n--group\n");
}

#[test]
fn with_json_logs_each_line_of_a_warning_or_an_error_is_an_object() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let service = json!({"name": "a\"b", "target": "192.0.2.1", "ports": [{"listenPort": 1}]});
    let config = json!({"version": "v1", "services": [service]});
    fs::write(&file, config.to_string()).unwrap();
    let mut check = outfall(&["check-config", file.path().to_str().unwrap()]);
    let (_, warning) = exits(0, check.env("OUTFALL_LOG_FORMAT", "json"));
    let run = ["run", "--config=/nonexistent", "--log-format=json"];
    let (_, error) = exits(2, &mut outfall(&run));
    for (text, level, words) in [(warning, "WARN", "a\"b"), (error, "ERROR", "/nonexistent")] {
        let lines = Vec::from_iter(text.lines().map(|line| line.parse::<Value>().unwrap()));
        let last = lines.last().unwrap();
        assert!(last["level"] == level && last["timestamp"].is_string());
        assert!(last["message"].as_str().unwrap().contains(words), "{text}");
    }
}
