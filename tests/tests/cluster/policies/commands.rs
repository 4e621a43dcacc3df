//! `outfall explain` agrees with real connections, and the commands for groups work through the API.

use std::{
    fs,
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
    os::unix::fs::symlink,
    time::Duration,
};

use outfall_tests::{
    Conversation, Finished, Process, Signal, TARGET_PORT,
    cluster::{Cluster, Partner, Pod, until, until_some},
    proxy::binary,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::scene::*;

/// Runs `kubectl outfall`. Its kubeconfig also has the context `team`, of an admin of `shop`.
struct Laptop<'a> {
    scene: &'a Scene<'a>,
    folder: TempDir,
}

impl<'a> Laptop<'a> {
    fn new(scene: &'a Scene) -> Self {
        let (cluster, folder) = (scene.cluster, TempDir::new().unwrap());
        symlink(binary(), folder.path().join("kubectl-outfall")).unwrap();
        cluster.kubectl("-n shop create serviceaccount team");
        cluster.kubectl(
            "-n shop create rolebinding team --clusterrole=admin --serviceaccount=shop:team",
        );
        let token = cluster.kubectl("-n shop create token team");
        let config = cluster.kubectl("config view --raw --flatten --output=json");
        let mut config: Value = config.parse().unwrap();
        let name = config["clusters"][0]["name"].clone();
        let context = json!({"cluster": name, "user": "team", "namespace": "shop"});
        let mut add = |list: &str, entry: Value| config[list].as_array_mut().unwrap().push(entry);
        add(
            "users",
            json!({"name": "team", "user": {"token": token.trim()}}),
        );
        add("contexts", json!({"name": "team", "context": context}));
        fs::write(folder.path().join("config"), config.to_string()).unwrap();
        Self { scene, folder }
    }

    fn start(&self, line: &str) -> Process {
        let script =
            format!("PATH=\"$LAPTOP:$PATH\" KUBECONFIG=\"$LAPTOP/config\" kubectl outfall {line}");
        let mut command = self.scene.cluster.shell(&script);
        command.env("LAPTOP", self.folder.path());
        Process::spawn(command)
    }

    fn run(&self, line: &str) -> Finished {
        let finished = self.start(line).wait_for(Duration::from_secs(240));
        if !line.ends_with("--json") {
            println!(
                "$ kubectl outfall {line}\n{}{}",
                finished.stderr, finished.stdout
            );
        }
        finished
    }

    /// Waits for a reason, since statuses lag, and returns the route.
    #[track_caller]
    fn explain(&self, pod: &Pod, destination: &str, reason: &str) -> Value {
        let namespace = pod.object["metadata"]["namespace"].as_str().unwrap();
        let line = format!("explain -n {namespace} {} {destination}", pod.name);
        let route = until_some(&format!("`{line}` says {reason}"), || {
            let route = self.run(&format!("{line} --json")).json()["routes"][0].take();
            if route["reason"] != reason {
                println!("not yet {reason}: {route}");
            }
            (route["reason"] == reason).then_some(route)
        });
        self.run(&line).success();
        route
    }

    /// Holds the explanation for one of the partner's addresses to what a connection does.
    #[track_caller]
    fn check(&self, pod: &Pod, host: &str, reason: &str) -> Value {
        let address = Partner::host(host)[0];
        let route = self.explain(pod, &format!("{address}:{PROBE_PORT}"), reason);
        let expected: Result<Value, ErrorKind> = match route["verdict"].as_str().unwrap() {
            "proxied" => Ok(route["sources"].clone()),
            "direct" => Ok(json!([pod.object["status"]["hostIP"]])),
            "refused" => Err(ErrorKind::ConnectionRefused),
            "waiting" => Err(ErrorKind::TimedOut),
            other => panic!("the verdict is {other}"),
        };
        until(&format!("{} gets {expected:?} at {host}", pod.name), || {
            let seen = self.scene.try_source(pod, address, Duration::from_secs(2));
            seen.map(|source| json!([source]))
                .map_err(|error| error.kind())
                == expected
        });
        route
    }
}

fn host(name: &str) -> String {
    format!("{}/32", Partner::host(name)[0])
}

fn policies_are_explained(laptop: &Laptop, [billing, web, far, on_host]: [&Pod; 4]) {
    let scene = laptop.scene;
    let roles = scene.operator.await_in_sync();
    let route = laptop.check(billing, "api.partner", "Policy");
    assert_eq!(route["resource"], "EgressPolicy shop/partner");
    assert_eq!(route["proxies"][0]["pod"], scene.proxy(roles.owner).name);
    assert_eq!(route["standby"]["pod"], scene.proxy(roles.standby).name);
    laptop.check(billing, "db.partner", "TargetNotAllowed");
    laptop.check(billing, "edge.cdn", "PolicyRefused");
    laptop.check(billing, "wild.partner", "OtherPort");
    laptop.check(billing, "open.partner", "OtherDestination");
    laptop.check(web, "api.partner", "NotSelected");
    laptop.check(far, "api.partner", "NoAgent");
    laptop.check(on_host, "api.partner", "HostNetwork");

    let address = Partner::host("exact.partner")[0];
    let by_name = format!("exact.partner.example:443 --resolve={address}");
    let route = laptop.explain(billing, &by_name, "Policy");
    let page = scene.sh(billing, "curl -sS -m 30 https://exact.partner.example");
    assert_eq!(route["sources"], json!([page.success().trim()]));

    // The same entry for all addresses takes the partner's, and leaves a Pod's.
    let mut everything = policy(json!([{"cidr": "0.0.0.0/0"}]));
    everything["podSelector"] = json!({"matchLabels": {"app": "web"}});
    everything["namespaceSelector"] = json!({});
    scene
        .operator
        .apply("ClusterEgressPolicy", "all", everything);
    let route = laptop.check(web, "open.partner", "Policy");
    assert_eq!(route["resource"], "ClusterEgressPolicy all");
    let server = billing.echo(TARGET_PORT);
    laptop.explain(web, &billing.at(TARGET_PORT).to_string(), "Exempt");
    web.connect(billing.at(TARGET_PORT)).echo(1, 10).unwrap();
    assert_eq!(server.peers().last().unwrap().ip(), web.address());

    let line = format!("explain billing {by_name} --context=team");
    laptop.run(&line).success();
    let told = laptop.run(&format!("{line} --json")).json();
    assert_eq!(told["routes"][0]["resource"], "EgressPolicy shop/partner");
    assert_eq!(told["routes"][0]["sources"], json!(scene.addresses));
    assert!(told["notSeen"].to_string().contains("an agent"), "{told}");
}

fn services_are_explained(laptop: &Laptop, [billing, web, far]: [&Pod; 3]) {
    let (scene, operator) = (laptop.scene, &laptop.scene.operator);
    let server = scene.cluster.target.echo(TARGET_PORT);
    let mut spec = operator.echo_spec(GROUP);
    spec["allowFrom"] = json!([{"podSelector": {"matchLabels": {"app": "billing"}}}]);
    operator.apply("EgressService", "shop/orders", spec.clone());
    spec["target"] = json!("nowhere.partner.example");
    operator.apply("EgressService", "shop/lost", spec);
    operator.await_ready("EgressService", "shop/orders");
    let front = operator.front("shop/orders", TARGET_PORT);
    until("the Pod is admitted", || billing.reaches(front));

    for destination in [format!("orders:{TARGET_PORT}"), front.to_string()] {
        let route = laptop.explain(billing, &destination, "Service");
        billing.connect(front).echo(1, 10).unwrap();
        let seen: IpAddr = server.peers().last().unwrap().ip();
        assert_eq!(route["sources"], json!([seen]));
    }
    let name = format!("orders.shop.svc:{TARGET_PORT}");
    for pod in [web, far, scene.cluster.client(0)] {
        laptop.explain(pod, &name, "ClientNotAllowed");
        assert!(!pod.reaches(front), "{}", pod.name);
    }
    laptop.explain(billing, "orders:1", "NoSuchPort");
    assert!(!billing.reaches(SocketAddr::new(front.ip(), 1)));
    laptop.explain(billing, &format!("lost:{TARGET_PORT}"), "ServiceDown");
    assert!(!billing.reaches(operator.front("shop/lost", TARGET_PORT)));
    laptop.explain(billing, "kubernetes.default:443", "Exempt");
    laptop.explain(billing, "odrers:1", "NoSuchService");

    let as_team = laptop.run(&format!("explain web {name} --context=team"));
    assert!(as_team.success().contains("Verdict: refused"));
}

fn a_group_is_seen_and_restarted(laptop: &Laptop, billing: &Pod) {
    let scene = laptop.scene;
    let target = SocketAddr::new(Partner::host("api.partner")[0], TARGET_PORT);
    let held = billing.connect(target);
    let status = laptop.run("status --group shared").success();
    assert!(status.contains("standby, in sync"), "{status}");
    let says_why = |line: &str| line.starts_with("shop/lost: ") && line.contains("nowhere.partner");
    assert!(status.lines().any(says_why), "{status}");
    let flows = laptop.run("flows --group shared").success();
    assert!(flows.contains("shop/billing") && flows.contains(&target.to_string()));
    let refused = laptop.run("flows --group shared --refused").success();
    assert!(refused.contains("shop/web"), "{refused}");
    for line in ["flows --group shared", "restart group shared"] {
        let as_team = laptop.run(&format!("{line} --context=team"));
        assert_eq!((as_team.status.code(), &*as_team.stdout), (Some(1), ""));
    }

    let before = scene.operator.proxies(GROUP);
    laptop.run("restart group shared").success();
    let after = scene.operator.proxies(GROUP);
    assert_eq!(after.len(), 2);
    assert!((after.iter()).all(|new| before.iter().all(|old| old.name != new.name)));
    held.echo(1, 1000).expect("it outlives the restart");
    laptop.run("flows --group shared --close --all").success();
    assert!(held.echo(1, 1000).is_err());

    let logs = [
        (&after[0], "proxy"),
        (&scene.agents()[0], "agent"),
        (&scene.operator.leader(), "operator"),
    ];
    for (pod, container) in logs {
        let log = scene.cluster.log(pod, container);
        println!("{}", log.lines().next().unwrap());
        assert!(
            log.lines().all(|line| line.parse::<Value>().is_ok()),
            "{log}"
        );
    }

    // Both at once, before the liveness probe ends the hang.
    let standby = scene.proxy(scene.operator.await_in_sync().standby);
    scene.cluster.signal(&standby, "proxy", Signal::SIGSTOP);
    let runs = ["status", "flows"].map(|verb| laptop.start(&format!("{verb} --group shared")));
    for (run, of_the_other) in runs.into_iter().zip(["owns", " flow"]) {
        let text = run.wait_for(Duration::from_secs(60)).success();
        println!("{text}");
        assert!(text.contains("unreachable") && text.contains(of_the_other));
    }
}

fn a_drain_says_what_it_waits_for(laptop: &Laptop, pod: &Pod) {
    let (cluster, operator) = (laptop.scene.cluster, &laptop.scene.operator);
    let _server = cluster.target.echo(TARGET_PORT);
    operator.await_ready("ProxyGroup", "plain");
    operator.await_ready("EgressService", "shop/echo");
    let front = operator.front("shop/echo", TARGET_PORT);
    until("the Service is routed", || pod.reaches(front));
    let route = laptop.explain(pod, &format!("echo:{TARGET_PORT}"), "Service");
    let proxies = operator.proxies("plain");
    let mut addresses = Vec::from_iter(proxies.iter().map(Pod::address));
    addresses.sort();
    assert_eq!(route["sources"], json!(addresses));

    let held = pod.connect(front);
    laptop.run("restart group plain --no-wait").success();
    until("the drain names the Service that holds it", || {
        let text = laptop.run("status --group plain").success();
        let waits = text.split_once(": drain: waiting for");
        waits.is_some_and(|(_, waits)| waits.contains("\n  shop/echo"))
    });
    held.echo(1, 1000).unwrap();
}

#[test]
#[ignore = "a long run"]
fn full_explain_agrees_with_real_connections_and_groups_are_managed_through_the_api() {
    let cluster = Cluster::laid_out(layout());
    let mut values = values();
    values["logFormat"] = json!("json");
    values["agent"]["nodeSelector"] = json!({"kubernetes.io/hostname": "n1"});
    let scene = Scene::with_values(&cluster, &values);
    let (laptop, operator) = (Laptop::new(&scene), &scene.operator);
    scene.patch(
        "proxygroups",
        json!({"deniedTargets": [host("db.partner")]}),
    );
    scene.set_policy(json!([
        {"cidr": "203.0.113.8/29"},
        {"cidr": host("wild.partner"), "ports": [{"port": 443}]},
        {"host": "exact.partner.example", "ports": [{"port": 443}]},
    ]));
    let mut orphan = policy(json!([{"cidr": host("edge.cdn")}]));
    orphan["proxyGroup"] = json!("missing");
    operator.apply("EgressPolicy", "shop/orphan", orphan);
    let mut on_host = sleeper("on-host", "billing", 0);
    on_host["spec"]["hostNetwork"] = json!(true);
    let [billing, web, far, on_host] = scene.start([
        with_tools(sleeper("billing", "billing", 0)),
        sleeper("web", "web", 0),
        sleeper("far", "billing", 1),
        on_host,
    ]);

    policies_are_explained(&laptop, [&billing, &web, &far, &on_host]);
    services_are_explained(&laptop, [&billing, &web, &far]);
    operator.apply("ProxyGroup", "plain", json!({"proxyClass": GROUP}));
    let mut echo = operator.echo_spec("plain");
    echo["allowFrom"] = json!([{"namespace": "shop"}]);
    operator.apply("EgressService", "shop/echo", echo);
    a_group_is_seen_and_restarted(&laptop, &billing);
    a_drain_says_what_it_waits_for(&laptop, &billing);

    operator.stop();
    let late = policy(json!([{"cidr": host("open.partner")}]));
    operator.apply("EgressPolicy", "shop/late", late);
    laptop.check(&billing, "open.partner", "NotReady");
}
