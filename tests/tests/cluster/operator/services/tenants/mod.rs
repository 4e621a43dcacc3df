//! Two teams that share a group. The first has the namespace `default`, and the second `rival`.

use std::net::{IpAddr, Ipv4Addr};

use outfall_tests::{
    Process,
    cluster::{BOX_IMAGE, until_some},
    eventually,
};

use super::*;
use crate::operator::postgres::{self, Bench};

const ORDERS: &str = "default/orders";
const OWN: &str = "rival/own";
const IDLE: &str = "trap 'exit 0' TERM; sleep 600 & wait";

struct Rival<'a> {
    cluster: &'a Cluster,
    operator: &'a Operator<'a>,
}

impl<'a> Rival<'a> {
    /// Makes its namespace, and the Pod `shell`.
    fn new(cluster: &'a Cluster, operator: &'a Operator<'a>) -> Self {
        cluster.kubectl("create namespace rival");
        until("the namespace admits Pods", || {
            let account = "/api/v1/namespaces/rival/serviceaccounts/default";
            cluster.api(account).is_some()
        });
        let rival = Self { cluster, operator };
        rival.start_pod("rival/shell", json!({}));
        rival
    }

    /// Starts a Pod on the first node, with `changes` to its container. Returns its address.
    fn start_pod(&self, key: &str, mut container: Value) -> IpAddr {
        let (namespace, name) = key.split_once('/').unwrap();
        (container["name"], container["image"]) = ("box".into(), BOX_IMAGE.into());
        let pod = json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name},
            "spec": {"nodeName": "n1", "containers": [container]},
        });
        self.cluster.apply(&pod.to_string());
        until_some("the Pod runs", || {
            let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
            let status = self.cluster.api(&path)?["status"].take();
            let address = status["podIP"].as_str()?.parse().ok();
            address.filter(|_| status["phase"] == "Running")
        })
    }

    /// What a script prints in a Pod, errors included.
    fn run(&self, key: &str, script: &str) -> String {
        let (namespace, name) = key.split_once('/').unwrap();
        let line = format!("--namespace={namespace} exec -i {name} -- sh");
        (self.cluster).feed("kubectl", &line, &format!("{{ {script}; }} 2>&1; true"))
    }

    /// How many of `tries` connections from the Pod `shell` are echoed.
    fn echoes(&self, front: SocketAddr, tries: usize) -> usize {
        let dial = dial(front);
        let script = format!("for n in $(seq {tries}); do {dial}; done");
        self.run("rival/shell", &script).matches("hello").count()
    }

    /// Declares a Service, and returns the message of the reason that it must get.
    #[track_caller]
    fn is_told(&self, name: &str, changes: Value, reason: &str) -> String {
        let name = format!("rival/{name}");
        declare(self.operator, &name, changes);
        let message = until_some(&format!("{name} says {reason}"), || {
            let ready = self.operator.condition(KIND, &name, "Ready")?;
            assert_ne!(ready["status"], "True", "{name} is served");
            (ready["reason"] == reason).then(|| ready["message"].to_string())
        });
        println!("{name}: {reason}: {message}");
        message
    }

    fn cannot_reach_into_the_cluster(&self, orders: SocketAddr) {
        let victim = self.cluster.client(1);
        let server = victim.echo(TARGET_PORT);
        let inside = [
            victim.address().to_string(),
            orders.ip().to_string(),
            self.cluster.node(0).address().to_string(),
            // The API server, and the installation's clusterCIDRs.
            "10.88.0.1".into(),
            "203.0.113.9".into(),
            // The operator refuses it, so it is in no config and no packet can go there.
            "fd00:ec2::254".into(),
        ];
        for (n, target) in inside.iter().enumerate() {
            let name = format!("inside-{n}");
            let message = self.is_told(&name, json!({"target": target}), "TargetNotAllowed");
            assert!(message.contains("spec.allowedTargets"));
            assert_eq!(team_service(self.cluster, &format!("rival/{name}")), None);
        }

        let by_name = json!({"target": "orders.default.svc.cluster.local"});
        self.is_told("theirs", by_name, "TargetNotAllowed");
        // A name that leads outside at first, and then to the other team's Pod.
        access::point_name_at(self.cluster, self.cluster.target.address());
        let turncoat = json!({"target": "db.default.svc.cluster.local"});
        let front = serve(self.operator, "rival/turncoat", turncoat);
        assert_eq!(self.echoes(front, 4), 4);
        access::point_name_at(self.cluster, victim.address());
        until("no proxy serves it", || {
            self.operator.get(KIND, "rival/turncoat").unwrap()["status"]["proxies"] == 0
        });
        (self.operator).await_reason(KIND, "rival/turncoat", "TargetNotAllowed");
        assert_eq!((self.echoes(front, 4), server.peers()), (0, vec![]));
    }

    fn needs_a_grant_for_via_and_source_address(&self) {
        // Only one of the two proxies has this address.
        let address = self.operator.proxies(GROUP)[0].address();
        let (tunnel, source) = (json!({"via": "wg0"}), json!({"sourceAddress": address}));
        for (name, changes) in [("tunnel", &tunnel), ("source", &source)] {
            let message = self.is_told(name, changes.clone(), "NotGranted");
            assert!(message.contains("spec.grants"));
        }
        let grant = json!({"namespaces": ["rival"], "via": ["wg0"], "sourceAddresses": [address]});
        (self.operator).apply("ProxyGroup", GROUP, json!({"grants": [grant]}));
        self.is_told("tunnel", tunnel, "InterfaceDown");
        let front = serve(self.operator, "rival/source", source);
        assert_eq!(self.echoes(front, 36), 36);
        let resource = self.operator.get(KIND, "rival/source").unwrap();
        assert_eq!(resource["status"]["proxies"], 1);
        (self.cluster).kubectl("--namespace=rival delete egressservice source");
    }

    fn publishes_nothing_unasked(&self) {
        let mut door = json!({"type": "ingress", "replicas": 0});
        let mut web = json!({"proxyGroup": "door", "service": "web"});
        for (object, field) in [
            (
                resource("ProxyGroup", "door", door.clone()),
                "allowedNamespaces",
            ),
            (
                resource("IngressService", "rival/web", web.clone()),
                "ports is required",
            ),
        ] {
            let mut kubectl = self.cluster.command("kubectl");
            kubectl.args(["apply", "--filename=-"]);
            let refusal = Process::spawn_with_input(kubectl, &object.to_string()).wait();
            assert!(refusal.stderr.contains(field), "{}", refusal.stderr);
        }
        let ranges = json!(["192.0.2.0/24"]);
        door["allowedNamespaces"] = json!(["default"]);
        door["service"] = json!({"loadBalancerSourceRanges": ranges});
        web["ports"] = json!([{"port": 80}]);
        (self.cluster).kubectl("--namespace=rival create service clusterip web --tcp=80");
        self.operator.apply("ProxyGroup", "door", door);
        self.operator.apply("IngressService", "rival/web", web);
        (self.operator).await_reason("IngressService", "rival/web", "NamespaceNotAllowed");
        until("the balancer has its source ranges", || {
            let service = self.cluster.get("services/group-door-external");
            service.is_some_and(|service| service["spec"]["loadBalancerSourceRanges"] == ranges)
        });
    }

    fn connects_before_the_api_shows_its_pod(&self, own: SocketAddr, orders: SocketAddr) {
        let slow = json!({
            "command": ["sh", "-c", format!("{}; echo done; {IDLE}", dial(own))],
            "lifecycle": {"postStart": {"exec": {"command": ["sleep", "8"]}}},
        });
        self.start_pod("rival/slow", slow);
        let log = || self.cluster.kubectl("--namespace=rival logs slow");
        until("its connection ends", || log().contains("done"));
        assert_eq!(log().trim(), "hello\ndone");
        // A Pod that is known to be a stranger does not wait for that minute.
        let outcome = self.run("rival/shell", &dial(orders).replace("nc", "timeout 30 nc"));
        assert!(outcome.contains("refused"), "{outcome}");
    }

    fn is_told_why_the_hosts_network_carries_nothing(&self, orders: SocketAddr) {
        let targets = [self.cluster.target.address(), orders.ip()];
        let nodes = json!({"perNode": true, "hostNetwork": true, "allowedTargets": targets});
        self.operator.apply("ProxyGroup", "nodes", nodes);
        self.operator.await_ready("ProxyGroup", "nodes");
        let message = self.is_told("host", json!({"proxyGroup": "nodes"}), "ClientsMasqueraded");
        assert!(message.contains("spec.allowFrom"));
        let cured =
            json!({"proxyGroup": "nodes", "allowFrom": ["10.88.0.0/24", {"namespace": "rival"}]});
        assert_eq!(
            self.echoes(serve(self.operator, "rival/host", cured), 36),
            36
        );
        let cluster_ip = json!({"proxyGroup": "nodes", "target": orders.ip()});
        let message = self.is_told("cluster-ip", cluster_ip, "TargetUnreachable");
        assert!(message.contains("hostNetwork"));
    }
}

fn dial(to: SocketAddr) -> String {
    format!("echo hello | nc {} {}", to.ip(), to.port())
}

#[test]
#[ignore = "a long run"]
fn full_a_second_team_cannot_harm_the_first_whose_pgbench_sees_no_error_through_a_roll() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let database = cluster.outside(Ipv4Addr::new(192, 0, 2, 10));
    let _servers = (postgres::serve(&database), cluster.target.echo(TARGET_PORT));
    let mut values = Operator::values();
    values["clusterCIDRs"] = json!(["203.0.113.0/24"]);
    let operator = Operator::install_with(&cluster, &values);
    operator.apply("ProxyGroup", GROUP, json!({}));
    let rival = Rival::new(&cluster, &operator);
    let orders = json!({"target": database.address(), "ports": [{"port": postgres::PORT}]});
    declare(&operator, ORDERS, orders);
    operator.await_ready("ProxyGroup", GROUP);
    let own = serve(&operator, OWN, json!({}));
    operator.await_ready(KIND, ORDERS);
    let orders = operator.front(ORDERS, postgres::PORT);
    let bench = Bench::start(cluster.client(0), orders);

    rival.cannot_reach_into_the_cluster(orders);
    rival.needs_a_grant_for_via_and_source_address();
    rival.publishes_nothing_unasked();
    rival.connects_before_the_api_shows_its_pod(own, orders);
    rival.is_told_why_the_hosts_network_carries_nothing(orders);

    // The Service with an interface that no proxy has is still in the config.
    operator.apply(
        "ProxyClass",
        "green",
        json!({"labels": {"colour": "green"}}),
    );
    let patch = json!({"spec": {"proxyClass": "green"}});
    cluster.kubectl(&format!(
        "patch proxygroup/{GROUP} --type=merge --patch={patch}"
    ));
    let exits = operator.await_green(GROUP);
    bench.assert_no_error();
    assert_eq!(
        Vec::from_iter(exits.iter().map(|exit| exit.outcome())),
        ["safe"; 2]
    );
    operator.await_reason(KIND, "rival/tunnel", "InterfaceDown");
}

#[test]
#[ignore = "a long run"]
fn full_with_no_operator_a_new_pod_is_admitted_and_a_reused_address_is_not() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let _server = cluster.target.echo(TARGET_PORT);
    let operator = Operator::install(&cluster);
    add_group(&operator, GROUP, 1);
    let rival = Rival::new(&cluster, &operator);
    let address = rival.start_pod("default/old", json!({}));
    let front = serve(&operator, ECHO, json!({}));
    let dial = dial(front);
    assert_eq!(rival.run("default/old", &dial).trim(), "hello");

    operator.stop();
    cluster.kubectl("--namespace=default delete pod old");
    cluster.node(0).give_next(address);
    assert_eq!(rival.start_pod("rival/next", json!({})), address);
    eventually("the address is refused", || {
        rival.run("rival/next", &dial).contains("refused")
    });
    rival.start_pod("default/new", json!({}));
    assert_eq!(rival.run("default/new", &dial).trim(), "hello");
}

#[test]
#[ignore = "a long run"]
fn full_where_all_traffic_to_services_is_masqueraded_ready_says_so() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let _server = cluster.target.echo(TARGET_PORT);
    for node in [0, 1].map(|index| cluster.node(index)) {
        // What kube-proxy does under --masquerade-all.
        (node.netns()).nft("add rule ip lab leaving ct status dnat masquerade");
    }
    let operator = Operator::install(&cluster);
    add_group(&operator, GROUP, 1);
    let rival = Rival::new(&cluster, &operator);
    rival.is_told("own", json!({}), "ClientsMasqueraded");
    // A node masquerades to its own address, or on a Pod's link to its range's first.
    let nodes = json!({"allowFrom": ["10.88.0.0/24", "10.89.1.1", "10.89.2.1"]});
    assert_eq!(rival.echoes(serve(&operator, OWN, nodes), 4), 4);
}
