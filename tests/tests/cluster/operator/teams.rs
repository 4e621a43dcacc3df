//! A team that has only its namespace's role `admin` finds each fault by `kubectl describe`.

use std::{
    net::{SocketAddr, TcpStream},
    thread,
    time::Duration,
};

use outfall_tests::{
    Conversation, TARGET_PORT,
    cluster::{Cluster, Partner, Pod, resource, until, until_some},
    throughout,
};
use serde_json::{Value, json};

use crate::policies::scene::{self, GROUP, Scene, sleeper};

const AS_ALICE: &str = "--as=alice --namespace=shop";
const API: &str = "api.partner.example";
const CLOSED_PORT: u16 = 81;
const SILENT_PORT: u16 = 82;

struct Team<'a>(&'a Cluster);

impl Team<'_> {
    fn kubectl(&self, line: &str) -> String {
        self.0.kubectl(&format!("{AS_ALICE} {line}"))
    }

    fn may(&self, what: &str) -> bool {
        let asked = self.0.sh(&format!("kubectl {AS_ALICE} auth can-i {what}"));
        asked.stdout.trim() == "yes"
    }

    fn apply(&self, resources: &[Value]) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": resources});
        let line = format!("{AS_ALICE} apply --filename=-");
        self.0.feed("kubectl", &line, &list.to_string());
    }

    /// Waits until both a condition and an Event have this reason, and the Event these words.
    #[track_caller]
    fn is_told(&self, name: &str, reason: &str, words: &str, meanwhile: impl Fn()) -> String {
        let text = until_some(&format!("{name} tells of {reason}: {words}"), || {
            meanwhile();
            thread::sleep(Duration::from_secs(1));
            let text = self.kubectl(&format!("describe {name}"));
            let (status, events) = text.split_once("\nEvents:")?;
            let is_it = |line: &str| {
                ["Warning", reason, words]
                    .iter()
                    .all(|part| line.contains(part))
            };
            (status.contains(reason) && events.lines().any(is_it)).then_some(text)
        });
        println!("$ kubectl describe {name}\n{text}");
        text
    }
}

/// Tries once, and gives up as soon as an impatient client would.
fn dial(pod: &Pod, to: SocketAddr) {
    let _ = pod.run(|| TcpStream::connect_timeout(&to, Duration::from_millis(200)));
}

fn egress(name: &str, target: &str, port: u16, more: Value) -> Value {
    let mut spec = json!({"proxyGroup": "plain", "target": target, "ports": [{"port": port}]});
    (spec.as_object_mut().unwrap()).extend(more.as_object().unwrap().clone());
    resource("EgressService", &format!("shop/{name}"), spec)
}

fn admitting(namespace: &str) -> Value {
    let allow_from = json!([{"namespace": "shop"}, {"namespace": namespace}]);
    egress("orders", API, TARGET_PORT, json!({"allowFrom": allow_from}))
}

fn resources() -> [Value; 9] {
    let billing = json!([{"podSelector": {"matchLabels": {"app": "billing"}}}]);
    let wrapped = json!({"proxyGroup": GROUP, "allowFrom": billing});
    let policy = scene::policy(json!([{"cidr": Partner::NETWORKS[0]}]));
    let door = json!({"proxyGroup": "door", "service": "site", "ports": [{"port": 80}]});
    let site = json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "site"},
        "spec": {"selector": {"app": "none"}, "ports": [{"port": 80}]},
    });
    [
        egress("typo", "api.partnr.example", 443, json!({})),
        egress("dead", API, SILENT_PORT, json!({})),
        egress("closed", API, CLOSED_PORT, json!({})),
        egress("forbidden", "db.partner.example", 5432, json!({})),
        admitting("defualt"),
        egress("payments", API, TARGET_PORT, wrapped),
        resource("EgressPolicy", scene::POLICY, policy),
        resource("IngressService", "shop/site", door),
        site,
    ]
}

fn add_groups(scene: &Scene) {
    let denied = format!("{}/32", Partner::host("exact.partner")[0]);
    scene.patch("proxygroups", json!({"deniedTargets": [denied]}));
    let plain = json!({
        "replicas": 1, "drain": {"deadline": "5s"}, "deniedTargets": ["db.partner.example"],
    });
    let door = json!({
        "type": "ingress", "replicas": 1, "allowedNamespaces": ["shop"],
        "service": {"type": "NodePort"},
    });
    for (name, mut spec) in [("plain", plain), ("door", door)] {
        spec["proxyClass"] = json!(GROUP);
        scene.operator.apply("ProxyGroup", name, spec);
    }
    scene.operator.await_ready("ProxyGroup", "plain");
}

#[test]
#[ignore = "a long run"]
fn full_a_namespaces_admin_tells_each_fault_from_describe_alone() {
    let cluster = Cluster::laid_out(scene::layout());
    let (scene, team) = (Scene::new(&cluster), Team(&cluster));
    let operator = &scene.operator;
    add_groups(&scene);
    scene.partner.nft(&format!(
        "add table inet silence
         add chain inet silence input {{ type filter hook input priority filter; }}
         add rule inet silence input tcp dport {SILENT_PORT} drop"
    ));
    cluster.kubectl("--namespace=shop create rolebinding alice --clusterrole=admin --user=alice");
    until("the role has grown", || team.may("create egressservices"));
    team.apply(&resources());
    assert!(team.may("patch egresspolicies"));
    assert!(!team.may("patch egresspolicies --subresource=status"));
    assert!(!team.may("list proxygroups"));
    let [billing, web] = scene.start([sleeper("billing", "billing", 0), sleeper("web", "web", 1)]);
    let front = |name: &str, port| {
        operator.await_ready("EgressService", name);
        operator.front(name, port)
    };
    let (dead, closed) = (
        front("shop/dead", SILENT_PORT),
        front("shop/closed", CLOSED_PORT),
    );
    let [orders, payments] = ["shop/orders", "shop/payments"].map(|name| front(name, TARGET_PORT));
    operator.await_ready("EgressPolicy", scene::POLICY);
    operator.await_ready("IngressService", "shop/site");
    let site = operator.get("IngressService", "shop/site").unwrap();
    let site = site["status"]["entrances"][0]["address"].as_str().unwrap();
    let (site, stranger) = (site.parse().unwrap(), cluster.client(0));
    scene.await_captured(&billing);
    let at = |name, port| SocketAddr::new(Partner::host(name)[0], port);
    let fail = || {
        for (pod, to) in [
            (&billing, dead),
            (&billing, closed),
            (&billing, at("api.partner", CLOSED_PORT)),
            (&billing, at("exact.partner", 443)),
            (&web, payments),
            (stranger, payments),
            (stranger, orders),
            (stranger, site),
        ] {
            dial(pod, to);
        }
    };

    let denied = at("exact.partner", 443).to_string();
    for (name, reason, words) in [
        (
            "egressservice/typo",
            "TargetUnreachable",
            "does not exist; check its spelling",
        ),
        (
            "egressservice/forbidden",
            "TargetNotAllowed",
            "is among deniedTargets",
        ),
        (
            "egressservice/closed",
            "ConnectionRefused",
            "refuses connections at port 81",
        ),
        (
            "egressservice/orders",
            "NamespaceNotFound",
            "does not exist: defualt",
        ),
        (
            "egressservice/orders",
            "ClientNotAllowed",
            "a Pod of namespace default",
        ),
        (
            "egressservice/payments",
            "ClientNotAllowed",
            "Pod web of this namespace",
        ),
        (
            "egressservice/payments",
            "ClientNotAllowed",
            "a Pod of namespace default",
        ),
        (
            "egresspolicy/partner",
            "ConnectionRefused",
            "a destination in spec.to",
        ),
        ("egresspolicy/partner", "TargetNotAllowed", &denied),
        (
            "ingressservice/site",
            "ConnectionRefused",
            "that it has a ready Pod",
        ),
        (
            "egressservice/dead",
            "NoAnswer",
            "does not answer at port 82",
        ),
    ] {
        let text = team.is_told(name, reason, words, fail);
        assert!(!text.contains(&stranger.name), "{text}");
    }
    let table = team.kubectl("get egressservices,egresspolicies,ingressservices");
    println!("$ kubectl get egressservices,egresspolicies,ingressservices\n{table}");
    let source = scene.addresses[0].to_string();
    let dialled = format!("payments.shop.svc:{TARGET_PORT}");
    for (name, cells) in [
        ("/payments ", [&dialled, &*source]),
        ("/partner ", ["ConnectionRefused", &source]),
        ("/dead ", ["NoAnswer", "proxy Pods or their nodes"]),
    ] {
        let row = table.lines().find(|row| row.contains(name)).unwrap();
        assert!(cells.iter().all(|cell| row.contains(cell)), "{row}");
    }

    let leader = operator.leader();
    let writes = operator.writes(&leader);
    throughout(
        Duration::from_secs(10),
        "lasting faults cost no write",
        || {
            fail();
            operator.writes(&leader) == writes
        },
    );

    let _opened = scene.partner.echo(CLOSED_PORT);
    team.apply(&[admitting("default")]);
    for name in ["closed", "orders"] {
        until(&format!("the warnings of {name} clear"), || {
            dial(&billing, closed);
            thread::sleep(Duration::from_millis(500));
            let mended = operator
                .get("EgressService", &format!("shop/{name}"))
                .unwrap();
            let is_clear = mended["status"]["conditions"].as_array().unwrap().len() == 1;
            is_clear
                && (team.kubectl(&format!("describe egressservice/{name}"))).contains("Cleared")
        });
    }

    let held = stranger.connect(orders);
    held.echo(1, 100).unwrap();
    let proxy = &operator.proxies("plain")[0].name;
    cluster.kubectl(&format!("delete pod/{proxy} --wait=false"));
    team.is_told(
        "egressservice/orders",
        "DrainCut",
        "cuts 1 open TCP connection",
        || (),
    );
    until("the connection is cut", || held.echo(2, 100).is_err());
    let bystander = operator.condition("EgressService", "shop/closed", "ConnectionsKept");
    assert_eq!(bystander, None);
}
