use std::{env, fs, path::PathBuf, process::Command};

use super::*;
use crate::operator::groups::samples::Sample;

/// The template in the chart's workload, for a release that is named like the group's objects.
fn of_the_chart(mut values: Value) -> Value {
    let tools = env::var_os("OUTFALL_TOOLS").map_or_else(
        || env::home_dir().unwrap().join(".cache/outfall/tools/bin"),
        PathBuf::from,
    );
    values["fullnameOverride"] = "group-shared".into();
    values["serviceAccount"] = json!({"name": "proxies"});
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, values.to_string()).unwrap();
    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/chart");
    let output = Command::new(tools.join("helm"))
        .args(["template", chart, "--show-only=templates/workload.yaml"])
        .arg(format!("--values={}", file.path().display()))
        .output()
        .expect("helm, which `cargo xtask setup` installs");
    assert!(output.status.success(), "{output:?}");
    let mut workload: Value = serde_saphyr::from_slice(&output.stdout).unwrap();
    workload["spec"]["template"].take()
}

/// Leaves out what must differ: the labels that select Pods, and the operator's own marks.
fn comparable(mut template: Value) -> Value {
    let is_own = |key: &str| {
        let prefixes = ["app.kubernetes.io/", "helm.sh/", "outfall.dev/"];
        prefixes.iter().any(|prefix| key.starts_with(prefix))
    };
    for path in [
        "/metadata/labels",
        "/metadata/annotations",
        "/spec/topologySpreadConstraints/0/labelSelector/matchLabels",
    ] {
        if let Some(Value::Object(map)) = template.pointer_mut(path) {
            map.retain(|key, _| !is_own(key));
        }
    }
    // Only a group has a key beside its config.
    let config = &mut template["spec"]["volumes"][0];
    if let Some(source) = config.pointer("/projected/sources/0") {
        *config = json!({"name": config["name"], "configMap": source["configMap"]});
    }
    // Only a Deployment has old and new Pods side by side.
    if let Some(Value::Object(spread)) = template.pointer_mut("/spec/topologySpreadConstraints/0") {
        spread.remove("matchLabelKeys");
    }
    let env = template["spec"]["containers"][0]["env"].as_array_mut();
    let env = env.unwrap();
    env.retain(|variable| variable["name"] != "OUTFALL_AWAIT_CONFIG_MAP");
    let by_label = env
        .iter()
        .position(|variable| variable["name"] == "OUTFALL_SERVING_LABEL");
    let by_label = by_label.map(|index| env.remove(index));
    let is_peers = |variable: &&mut Value| variable["name"] == "OUTFALL_PEER_SELECTOR";
    env.iter_mut().find(is_peers).unwrap()["value"].take();
    // The operator's roll passes over an unready Pod, so its DaemonSets shed by readiness.
    if by_label.is_some() {
        template["spec"]["containers"][0]["readinessProbe"]["httpGet"]["path"] = "/servingz".into();
    }
    template
}

#[track_caller]
fn assert_in_step(sample: Sample, values: Value) {
    let ours = comparable(sample.inputs().template().body);
    let charts = comparable(of_the_chart(values));
    assert!(ours == charts, "{ours:#}\nis not the chart's\n{charts:#}");
}

#[test]
fn the_default_pods_are_the_chart_s() {
    let group = |spec| Sample::new(spec, json!({}));
    assert_in_step(group(json!({})), json!({}));
    assert_in_step(
        group(json!({"perNode": true})),
        json!({"kind": "DaemonSet"}),
    );
    assert_in_step(
        group(json!({"perNode": true, "hostNetwork": true})),
        json!({"hostNetwork": true}),
    );
    let mut plain = Sample::new(
        json!({"perNode": true}),
        json!({"securityContext": {"privileged": true}}),
    );
    plain.settings.witnesses = None;
    let values = json!({"kind": "DaemonSet", "privileged": true, "witness": {"enabled": false}});
    assert_in_step(plain, values);
}

#[test]
fn the_largest_table_gets_the_chart_s_grace_period() {
    let sample = Sample::new(json!({}), json!({"flows": 1 << 24}));
    assert_in_step(sample, json!({"limits": {"flows": 1 << 24}}));
}

#[test]
fn each_setting_of_a_class_does_what_the_chart_s_value_does() {
    let same = json!({
        "httpPort": 9102,
        "imagePullSecrets": [{"name": "registry"}],
        "resources": {"requests": {"cpu": 1}},
        "nodeSelector": {"pool": "egress"},
        "affinity": {"podAntiAffinity": {}},
        "tolerations": [{"operator": "Exists"}],
        "topologySpreadConstraints": [{"maxSkew": 2}],
        "priorityClassName": "high",
        "runtimeClassName": "runc",
        "securityContext": {"seLinuxOptions": {"type": "spc_t"}},
        "podSecurityContext": {"fsGroup": 7},
        "extraInitContainers": [{"name": "tunnel", "restartPolicy": "Always"}],
        "extraContainers": [{"name": "logs"}],
        "extraVolumes": [{"name": "scratch", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
    });
    let env = json!([{"name": "RUST_LOG", "value": "debug"}]);
    let class = json!({
        "image": "example.com/outfall:2", "imagePullPolicy": "Always", "flows": 1000,
        "labels": {"a": "b"}, "annotations": {"c": "d"}, "env": env, "metrics": {"public": true},
    });
    let values = json!({
        "image": {"repository": "example.com/outfall", "tag": "2", "pullPolicy": "Always"},
        "limits": {"flows": 1000}, "drain": {"deadline": "1m30.5s"}, "kind": "Deployment",
        "podLabels": {"a": "b"}, "podAnnotations": {"c": "d"}, "extraEnv": env,
        "monitoring": {"public": true},
    });
    let group = json!({"drain": {"deadline": "1m30.5s"}});
    let sample = Sample::new(group, merged(same.clone(), class));
    assert_in_step(sample, merged(same, values));
}

#[test]
fn the_checks_step_aside_for_the_ports_of_a_class() {
    let logs = json!({"name": "logs", "ports": [{"containerPort": 9007}]});
    let class = json!({"httpPort": 9006, "extraContainers": [logs]});
    let pod = Sample::new(json!({}), class).inputs().template().body;
    assert_eq!(
        pod["spec"]["containers"][0]["ports"][1]["containerPort"],
        9008
    );
}

#[test]
fn only_what_a_running_pod_cannot_change_makes_a_new_revision() {
    let revision = |group, class| {
        Sample::new(group, class)
            .inputs()
            .template()
            .version
            .revision
    };
    let first = revision(json!({}), json!({}));
    let group = json!({"replicas": 7, "allowedNamespaces": [], "drain": {"quietPeriod": "1s"}});
    let class = json!({"image": "another", "metrics": {"enabled": true}});
    assert_eq!(revision(group, class), first);
    assert_ne!(revision(json!({}), json!({"flows": 16})), first);
    let longer = json!({"drain": {"deadline": "1h"}});
    assert_ne!(revision(longer, json!({})), first);
}

#[test]
fn floating_addresses_take_no_new_pod_since_the_key_is_there_beforehand() {
    let mut group = json!({"perNode": true, "hostNetwork": true});
    let plain = Sample::new(group.clone(), json!({})).inputs().template();
    group["addresses"] = json!(["192.0.2.50"]);
    let floating = Sample::new(group, json!({})).inputs().template();
    assert_eq!(floating.version, plain.version);
    let secret = &plain.body["spec"]["volumes"][0]["projected"]["sources"][1]["secret"];
    assert_eq!(secret["name"], "group-shared-key");
    let file = secret["items"][0]["path"].as_str().unwrap();
    assert_eq!(format!("{CONFIG_FOLDER}/{file}"), names::KEY_FILE);
}

#[test]
fn only_an_api_group_in_mode_auth_runs_as_the_account_that_may_impersonate() {
    let api = |mode| json!({"type": "kube-apiserver", "kubeAPIServer": {"mode": mode}});
    for (group, account) in [
        (api("auth"), "impersonator"),
        (json!({"type": "kube-apiserver"}), "impersonator"),
        (api("noauth"), "proxies"),
        (json!({"type": "ingress"}), "proxies"),
        (json!({"kubeAPIServer": {"mode": "auth"}}), "proxies"),
    ] {
        let class = json!({"serviceAccountName": "impersonator"});
        let template = Sample::new(group.clone(), class).inputs().template();
        assert_eq!(
            template.body["spec"]["serviceAccountName"], account,
            "{group}"
        );
    }
}

#[test]
fn an_api_proxy_and_a_local_ingress_get_a_new_image_only_with_a_new_pod() {
    let local = json!({"type": "ingress", "service": {"externalTrafficPolicy": "Local"}});
    for group in [json!({"type": "kube-apiserver"}), local] {
        let revision = |class| {
            Sample::new(group.clone(), class)
                .inputs()
                .template()
                .version
                .revision
        };
        assert_ne!(revision(json!({})), revision(json!({"image": "another"})));
    }
}

#[test]
fn each_restart_is_a_new_revision_and_no_other_annotation_of_the_group_is() {
    let sample = Sample::new(json!({}), json!({}));
    let revision = |key: &str, value: &str| {
        let mut group = sample.inputs().group.clone();
        group.annotations_mut().insert(key.into(), value.into());
        let inputs = Inputs {
            group: &group,
            ..sample.inputs()
        };
        inputs.template().version.revision
    };
    let plain = sample.inputs().template().version.revision;
    assert_eq!(revision("team", "a"), plain);
    let [first, second] = ["1", "2"].map(|stamp| revision(names::RESTARTED_AT, stamp));
    assert!(first != plain && first != second);
}
