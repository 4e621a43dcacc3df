//! A start whose mounted file is older than its ConfigMap.

use std::net::{Ipv4Addr, SocketAddr};

use outfall_tests::{Process, Signal, api::Caller, proxy::binary};

use super::*;

/// Runs `outfall` in the scene's folder, with the service account of a Pod whose API server is the
/// scene's upstream. The account and the Pod's `/dev/shm` are in a mount namespace of its own.
fn in_pod(scene: &Scene, line: &str) -> Process {
    let script = r#"set -e
        mount -t tmpfs none /var/run
        mkdir -p shm
        mount --bind shm /dev/shm
        account=/var/run/secrets/kubernetes.io/serviceaccount
        mkdir -p $account
        cp upstream.crt $account/ca.crt
        cp token $account
        printf a > $account/namespace
        exec "$0" "$@""#;
    let mut command = scene.netns.command("unshare");
    command.args(["--mount", "sh", "-c", script]).arg(binary());
    command
        .args(line.split(' '))
        .current_dir(scene.proxy.folder());
    command.env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
    command.env(
        "KUBERNETES_SERVICE_PORT",
        scene.upstream.address.port().to_string(),
    );
    Process::spawn(command)
}

fn store(scene: &Scene, config: &Value) {
    let map = json!({"metadata": {"name": "c"}, "data": {"config.yaml": config.to_string()}});
    let list = json!({"metadata": {"resourceVersion": "1"}, "items": [map]});
    scene.upstream.answer("/configmaps", &list.to_string());
}

#[test]
fn an_api_proxy_waits_out_an_outage_and_takes_no_grant_from_the_file() {
    let scene = Scene::new(json!({"grants": [{"users": ["alice"], "addGroups": ["admins"]}]}));
    let [api, health] = [8001, 8002].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    let flags = format!("--config-map=c --listen={api} --health-listen={health}");
    let _proxy = in_pod(&scene, &format!("api-proxy --config=config.yaml {flags}"));
    eventually("it has asked twice", || scene.upstream.seen().len() >= 2);
    let checks = ["/livez", "/readyz"].map(|path| scene.netns.http("GET", health, path).status);
    assert_eq!(checks, [200, 503]);
    assert!(scene.netns.try_connect(api).is_err());

    let mut config = scene.proxy.config.clone();
    config["grants"] = Value::Null;
    store(&scene, &config);
    let caller = Caller::new(&scene.proxy.authority.pem(), Some(&scene.alice));
    let mut wire = eventually_some("it serves", || caller.try_connect(&scene.netns, api).ok());
    assert_eq!(wire.call(PODS, &[]).status, 200);
    let sent = scene
        .upstream
        .seen()
        .into_iter()
        .find(|request| request.line.starts_with(PODS));
    assert_eq!(sent.unwrap().all("impersonate-group"), ["dev", "ops"]);
}

#[test]
fn a_gateway_that_awaits_its_config_map_never_starts_from_the_file() {
    let scene = Scene::new(json!({}));
    scene
        .proxy
        .store("gateway.yaml", "version: v1\nservices: []");
    let clash = outfall_tests::Service::new("db", "192.0.2.9").tcp(9002, 5432);
    let stored = outfall_tests::Config::default().service(clash).to_string();
    store(&scene, &serde_saphyr::from_str(&stored).unwrap());
    let end = in_pod(
        &scene,
        "run --config=gateway.yaml --config-map=c --await-config-map",
    )
    .wait();
    assert!(
        !end.status.success() && end.stderr.contains("9002"),
        "{end:?}"
    );
}

#[test]
fn a_gateway_that_restarts_in_an_outage_keeps_the_newer_of_what_it_applied_and_the_file() {
    let scene = Scene::new(json!({}));
    let config = |name: &str| {
        let service = json!({"name": name, "target": "192.0.2.9", "ports": [{"listenPort": 1}]});
        json!({"version": "v1", "services": [service]})
    };
    let mount = |name| scene.proxy.store("gateway.yaml", &config(name).to_string());
    let http = SocketAddr::from((Ipv4Addr::LOCALHOST, 9002));
    let serving = || scene.netns.http("GET", http, "/status").json()["services"][0]["name"].take();
    let start = || {
        let gateway = in_pod(&scene, "run --config=gateway.yaml --config-map=c");
        eventually("it listens", || scene.netns.try_connect(http).is_ok());
        gateway
    };
    let restart = |gateway: Process| {
        gateway.signal(Signal::SIGKILL);
        gateway.wait();
        start()
    };
    mount("removed");
    store(&scene, &config("applied"));
    let gateway = start();
    assert_eq!(serving(), "applied");

    scene
        .upstream
        .answer("/configmaps", "the API server is away");
    let gateway = restart(gateway);
    assert_eq!(serving(), "applied");

    mount("applied");
    let copies = || std::fs::read_dir(scene.proxy.folder().join("shm")).unwrap();
    eventually("the file has caught up", || copies().count() == 0);
    gateway.signal(Signal::SIGSTOP);
    mount("newer");
    let _gateway = restart(gateway);
    assert_eq!(serving(), "newer");
}
