//! `outfall wait` against the real components.

use std::{fs, path::Path};

use outfall_tests::{
    Finished, Netns, Process,
    cluster::{BOX_IMAGE, CLUSTER_PATIENCE, Cluster, PROXY_SELECTOR, RELEASE, until, until_some},
    proxy::binary,
};
use serde_json::{Value, json};

/// A file named after its edition exists for as long as it runs.
const SLOW_TO_STOP: &str =
    "trap 'sleep 2; rm $EDITION; exit' TERM; touch $EDITION; sleep 86400 & wait";

/// Starts `outfall wait` in a namespace, with arguments split at spaces.
fn wait_in(netns: &Netns, cluster: &Cluster, line: &str) -> Process {
    let mut command = netns.command(binary());
    command.current_dir(cluster.directory()).env_clear();
    command.env("KUBECONFIG", "kubeconfig");
    command.arg("wait").args(line.split_whitespace());
    Process::spawn(command)
}

fn end(wait: &Process) -> Finished {
    wait.wait_for(CLUSTER_PATIENCE)
}

/// Each check as "STAGE COMPONENT URL".
#[track_caller]
fn passed(wait: &Process) -> Vec<String> {
    let line = |check: &Value| {
        assert_eq!(check["state"], "passed");
        format!("{} {} {}", check["stage"], check["component"], check["url"]).replace('"', "")
    };
    let report = end(wait).json();
    report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .map(line)
        .collect()
}

#[track_caller]
fn await_pending(wait: &Process, cause: &str) {
    until(&format!("the wait says {cause:?}"), || {
        assert!(wait.is_running(), "{}{}", wait.stdout(), wait.stderr());
        wait.stderr().contains(cause)
    });
}

/// Has kubeadm write manifests for the lab's control plane, and gives the command that reads them.
fn control_plane(cluster: &Cluster, node: &Path) -> String {
    let bound = json!({"extraArgs": [{"name": "bind-address", "value": "10.88.0.1"}]});
    let version = "kubeadm.k8s.io/v1beta4";
    let init = json!({
        "apiVersion": version,
        "kind": "InitConfiguration",
        "localAPIEndpoint": {"advertiseAddress": "10.88.0.1"},
        "nodeRegistration": {"name": "n1", "criSocket": "unix:///none"},
    });
    let settings = json!({
        "apiVersion": version,
        "kind": "ClusterConfiguration",
        "kubernetesVersion": cluster.feed("kubeadm", "version --output=short", "").trim(),
        "apiServer": bound,
        "controllerManager": bound,
        "scheduler": bound,
    });
    let root = cluster.directory();
    fs::write(
        root.join("kubeadm.yaml"),
        format!("{init}\n---\n{settings}"),
    )
    .unwrap();
    // In a root of its own it writes nothing to the machine's /etc.
    fs::create_dir_all(root.join("proc/net")).unwrap();
    let routes = cluster.host(0).0.proc_net("route");
    fs::write(root.join("proc/net/route"), routes).unwrap();
    let mut kubeadm = cluster.host(0).0.command("kubeadm");
    kubeadm.env_clear().envs(
        cluster
            .command("")
            .get_envs()
            .filter_map(|(k, v)| Some((k, v?))),
    );
    kubeadm
        .args("init phase control-plane all --config=/kubeadm.yaml --rootfs".split(' '))
        .arg(root);
    cluster.run(kubeadm).success();
    let kubelet = node.join("kubelet.json");
    format!(
        "control-plane --json --manifests=etc/kubernetes/manifests --kubelet-config={}",
        kubelet.display()
    )
}

#[test]
fn wait_passes_on_a_real_node_and_control_plane() {
    let cluster = Cluster::shared();
    let (node, files) = cluster.host(0);
    let kubelet = "1 kubelet http://127.0.0.1:10248/healthz";
    let line = format!(
        "node --json --kubelet-config={}/kubelet.json",
        files.display()
    );
    assert_eq!(
        passed(&wait_in(node, &cluster, &line)),
        [kubelet, "2 kube-proxy http://127.0.0.1:10256/livez"]
    );
    // The control: a Pod's namespace has no kubelet.
    let elsewhere = wait_in(cluster.client(0), &cluster, &line);
    await_pending(&elsewhere, "10248/healthz: cannot connect");

    let line = control_plane(&cluster, files);
    let expected = [
        kubelet,
        "2 kube-apiserver https://10.88.0.1:6443/livez",
        "2 kube-controller-manager https://10.88.0.1:10257/healthz",
        "2 kube-scheduler https://10.88.0.1:10259/livez",
    ];
    let verified = format!("{line} --ca-file=../pki/apiserver.crt");
    assert_eq!(passed(&wait_in(node, &cluster, &verified)), expected);
}

#[test]
#[ignore = "a full run"]
fn full_wait_changed_from_ends_only_when_kubelet_has_replaced_the_static_pod() {
    let cluster = Cluster::shared();
    let (node, files) = cluster.host(0);
    let line = control_plane(&cluster, files);
    let (namespace, manifest) = (
        cluster.namespace(),
        files.join("manifests/kube-scheduler.json"),
    );
    let write = |edition: &str| {
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "kube-scheduler", "namespace": namespace},
            "spec": {
                "volumes": [{"name": "signs", "hostPath": {"path": cluster.directory()}}],
                "containers": [{
                    "name": "box",
                    "image": BOX_IMAGE,
                    "command": ["sh", "-c", SLOW_TO_STOP],
                    "workingDir": "/signs",
                    "env": [{"name": "EDITION", "value": edition}],
                    "volumeMounts": [{"name": "signs", "mountPath": "/signs"}],
                }],
            },
        });
        fs::write(files.join("draft"), pod.to_string()).unwrap();
        fs::rename(files.join("draft"), &manifest).unwrap();
    };
    let hash = || {
        let mirror = cluster.get("pods/kube-scheduler-n1")?;
        let hash = &mirror["metadata"]["annotations"]["kubernetes.io/config.hash"];
        hash.as_str().map(String::from)
    };
    let first_runs = || cluster.directory().join("first").exists();
    write("first");
    until("the static Pod runs", first_runs);
    let old = until_some("the static Pod has its mirror", hash);
    let line = format!("{line} --node-name=n1 --namespace={namespace} --changed-from");
    let named = wait_in(node, &cluster, &format!("{line} kube-scheduler={old}"));
    let unnamed = wait_in(node, &cluster, &format!("{line} {old}"));
    await_pending(&named, &format!("its config hash is still {old}"));
    await_pending(&unnamed, &format!("its config hash is still {old}"));
    await_pending(&unnamed, "kube-apiserver-n1: there is no such Pod");
    write("second");
    assert_eq!(passed(&named).len(), 5);
    assert!(!first_runs(), "the old process outlived the wait");
    assert_ne!(hash().expect("the new mirror Pod"), old);
    fs::remove_file(manifest).unwrap();
}

#[test]
#[ignore = "a full run"]
fn full_wait_config_follows_the_proxies_of_a_selector_through_an_upgrade() {
    let cluster = Cluster::shared();
    let mut values = cluster.values();
    values["httpPort"] = json!(9102);
    cluster.install(&values);
    let config_map = cluster.get(&format!("configmaps/{RELEASE}")).unwrap();
    let mut config: Value =
        serde_saphyr::from_str(config_map["data"]["config.yaml"].as_str().unwrap()).unwrap();
    for document in [&mut config, &mut values] {
        document["timeouts"]["udp"] = json!("77s");
    }
    fs::write(cluster.directory().join("next.json"), config.to_string()).unwrap();

    let wait = |flags: &str| {
        wait_in(
            cluster.switch(),
            &cluster,
            &format!("config next.json {flags}"),
        )
    };
    let relayed = wait(&format!("--selector={PROXY_SELECTOR}"));
    let direct = wait(&format!("--selector={PROXY_SELECTOR} --via=pod"));
    for proxy in cluster.proxies() {
        await_pending(
            &relayed,
            &format!("{}:9102/proxy/status: it has config", proxy.name),
        );
        await_pending(
            &direct,
            &format!("{}/status: it has config", proxy.at(9102)),
        );
    }
    await_pending(&direct, "waiting for 2 of 2");
    cluster.upgrade(&values);
    end(&relayed).success();
    end(&direct).success();

    // From a Pod, with only a service account and the mounted ConfigMap.
    let spec = &cluster.proxies()[0].object["spec"];
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "waiter"},
        "spec": {
            "restartPolicy": "Never",
            "serviceAccountName": spec["serviceAccountName"],
            "volumes": [{"name": "config", "configMap": {"name": RELEASE}}],
            "containers": [{
                "name": "wait",
                "image": spec["containers"][0]["image"],
                "args": ["wait", "config", "/config/config.yaml", "--selector", PROXY_SELECTOR],
                "volumeMounts": [{"name": "config", "mountPath": "/config"}],
            }],
        },
    });
    cluster.apply(&pod.to_string());
    let phase = until_some("the Pod's wait ends", || {
        let phase = cluster.get("pods/waiter")?["status"]["phase"].take();
        (phase == "Succeeded" || phase == "Failed").then_some(phase)
    });
    assert_eq!(phase, "Succeeded");

    let garbled = end(&wait("--selector=a=b=c"));
    assert!(garbled.stderr.contains("error: gave up"), "{garbled:?}");
}
