use super::*;
use crate::operator::groups::samples::Sample;

fn judged(group: &Value, class: &Value) -> String {
    faults(Sample::new(group.clone(), class.clone()).inputs()).join("\n")
}

fn tunnel(hook: Value) -> Value {
    json!({
        "name": "wg", "image": "wg", "lifecycle": {"preStop": hook},
        "securityContext": {"capabilities": {"add": ["NET_ADMIN"]}},
    })
}

fn hooked(port: u16) -> Value {
    json!({"extraContainers": [tunnel(json!({"httpGet": {"path": "/preshutdown", "port": port}}))]})
}

#[test]
fn a_class_that_leaves_the_drain_whole_has_no_fault() {
    let mut sidecar = tunnel(Value::Null);
    sidecar["restartPolicy"] = "Always".into();
    for class in [
        json!({}),
        hooked(9002),
        json!({"extraInitContainers": [sidecar]}),
        json!({"extraContainers": [{"name": "logs", "image": "logs"}]}),
        json!({"env": [{"name": "OUTFALL_FLOW_LOG", "value": "-"}], "labels": {"team": "a"}}),
        json!({"securityContext": {"privileged": true}}),
        json!({
            "extraVolumes": [{"name": "logs"}],
            "extraVolumeMounts": [{"name": "logs", "mountPath": "/outfall-logs"}],
        }),
    ] {
        assert_eq!(judged(&json!({}), &class), "", "{class}");
    }
}

#[test]
fn a_class_that_would_break_the_drain_is_refused_with_its_key_and_cause() {
    let with_port = |port| json!([{"name": "a", "image": "a", "ports": [port]}]);
    let mount = |name, path| json!([{"name": name, "mountPath": path}]);
    let cases = json!([
        ["extraContainers", [tunnel(Value::Null)], "restartPolicy: Always"],
        ["extraContainers", hooked(8080)["extraContainers"], "restartPolicy: Always"],
        ["extraContainers", [{"name": "proxy", "image": "a", "readinessProbe": {}}], "is taken"],
        ["extraInitContainers", [{"name": 7}], "needs a name"],
        ["extraContainers", with_port(json!({"name": "http"})), "health checks"],
        ["extraContainers", with_port(json!({"containerPort": 9002})), "httpPort"],
        ["extraContainers", with_port(json!({"containerPort": 15090})), "listen ports"],
        ["env", [{"name": "OUTFALL_KEEP_DATAPLANE"}], "OUTFALL_KEEP_DATAPLANE"],
        ["env", [{"name": "POD_NAME"}], "POD_NAME"],
        ["labels", {"app.kubernetes.io/component": "a"}, "selects"],
        ["labels", {"app.kubernetes.io/instance": "a"}, "selects"],
        ["annotations", {"outfall.dev/revision": "a"}, "rolls"],
        ["securityContext", {"runAsUser": 1000}, "root"],
        ["securityContext", {"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}}, "SYS_ADMIN"],
        ["securityContext", {"capabilities": {"drop": ["NET_RAW"]}}, "NET_RAW"],
        ["securityContext", {"capabilities": "none"}, "NET_ADMIN"],
        ["extraVolumes", [{"name": "outfall-config"}], "is taken"],
        ["extraVolumeMounts", mount("absent", "/a"), "no volume"],
        ["extraVolumeMounts", mount("outfall-config", "/etc/outfall/config.yaml"), "hide"],
    ]);
    for case in items(&cases) {
        let (key, cause) = (case[0].as_str().unwrap(), case[2].as_str().unwrap());
        let found = judged(&json!({}), &json!({key: case[1]}));
        let names_both = found.starts_with(&format!("{key}: ")) && found.contains(cause);
        assert!(names_both, "{case}: {found}");
    }
}

#[test]
fn a_class_can_fit_one_group_and_not_another() {
    let on_host = json!({"perNode": true, "hostNetwork": true});
    let api = json!({"type": "kube-apiserver"});
    for (group, class) in [
        (&api, json!({"flows": 1000})),
        (&api, json!({"securityContext": {"privileged": true}})),
        (&api, json!({"env": [{"name": "OUTFALL_FLOW_LOG"}]})),
        (&api, json!({"env": [{"name": "KUBERNETES_SERVICE_HOST"}]})),
        (&api, json!({"httpPort": 8443})),
        (&api, hooked(9002)),
        (&on_host, json!({"topologySpreadConstraints": [{}]})),
        (&on_host, json!({"httpPort": 6443})),
        (&on_host, hooked(9002)),
    ] {
        assert_eq!(judged(&json!({}), &class), "");
        assert_ne!(judged(group, &class), "", "{class}");
    }
}

#[test]
fn no_other_group_gets_the_impersonating_accounts_token_through_a_secret() {
    let secret = |name, account| {
        let metadata = json!({"name": name, "annotations": {TOKEN_OF: account}});
        Arc::new(serde_json::from_value(json!({"metadata": metadata})).unwrap())
    };
    let secrets = [secret("mighty", "impersonator"), secret("plain", "proxies")];
    let found = |group, class| token_leaks(Sample::new(group, class).inputs(), &secrets).len();
    for (name, count) in [("mighty", 1), ("plain", 0)] {
        let volume = json!({"extraVolumes": [{"secret": {"secretName": name}}]});
        let variables = json!({"extraContainers": [{"envFrom": [{"secretRef": {"name": name}}]}]});
        assert_eq!(found(json!({}), volume.clone()), count);
        assert_eq!(found(json!({}), variables), count);
        assert_eq!(found(json!({"type": "kube-apiserver"}), volume), 0);
    }
}

#[test]
fn floating_addresses_keep_their_port_and_their_webhook_through_a_drain() {
    let group = |url| {
        let announce = json!({"mode": "Webhook", "url": url});
        json!({"perNode": true, "hostNetwork": true, "addresses": ["192.0.2.50"], "announce": announce})
    };
    let (local, remote) = (
        group("http://[::1]:8080/"),
        group("http://cloud.test:8080/"),
    );
    let container = |port| json!([{"name": "a", "image": "a", "ports": [{"containerPort": port}]}]);
    let beside = json!({"extraContainers": container(8080)});
    assert!(judged(&local, &beside).contains("serves the group's announce.url"));
    assert_eq!(judged(&remote, &beside), "");
    assert_eq!(
        judged(&local, &json!({"extraInitContainers": container(8080)})),
        ""
    );
    for class in [
        json!({"httpPort": 9005}),
        json!({"extraContainers": container(9005)}),
    ] {
        assert!(judged(&local, &class).contains("heartbeats"), "{class}");
        assert_eq!(judged(&json!({}), &class), "");
    }
}
