//! Unchanged clients reach the partner from the group's address, and all else is as before.

use std::net::{IpAddr, SocketAddr};

use outfall_tests::{
    Conversation, Netns, Server, TARGET_PORT,
    cluster::{Cluster, Layout, Partner, Pod, until},
    traffic::echo_datagram,
};
use serde_json::json;

use super::{first_acts, scene::*};

/// Where `curl` appears to come from, in each family. It looks the name up each time.
fn curl(scene: &Scene, pod: &Pod, name: &str) -> Vec<IpAddr> {
    let script =
        format!("for family in 4 6; do curl -sS$family -m 30 https://{name}.example; done");
    let pages = scene.sh(pod, &script).success();
    pages.lines().map(|page| page.parse().unwrap()).collect()
}

fn real_clients_work_by_name(scene: &Scene, pod: &Pod) {
    assert_eq!(curl(scene, pod, "api.partner"), scene.addresses);

    // With both families to choose from, it takes IPv4. The second call is told to take the other.
    let script = format!(
        "database='host=db.partner.example user=postgres sslmode=verify-full connect_timeout=30'
         export PGSSLROOTCERT=/etc/ssl/certs/ca-certificates.crt
         psql \"$database\" -Atc 'select inet_client_addr()'
         psql \"$database hostaddr={}\" -Atc 'select inet_client_addr()'",
        Partner::host("db.partner")[1]
    );
    let [v4, v6] = scene.addresses[..] else {
        panic!("one family")
    };
    assert_eq!(scene.sh(pod, &script).success(), format!("{v4}\n{v6}\n"));

    let script = format!(
        "for family in 4 6; do
             echo hello | socat -t30 - UDP$family:api.partner.example:{TARGET_PORT},readbytes=6
             ping -$family -n -c1 -W30 api.partner.example >&2
         done"
    );
    assert_eq!(scene.sh(pod, &script).success(), "hello\nhello\n");
}

fn a_wildcard_and_an_alias_hold_from_the_first_connection(scene: &Scene, pod: &Pod, node: usize) {
    for name in ["eu.wild.partner", "alias.partner"] {
        assert_eq!(curl(scene, pod, name), scene.addresses, "{name}");
    }
    let direct = scene.cluster.node(node).addresses();
    for name in ["wild.partner", "open.partner"] {
        assert_eq!(curl(scene, pod, name), direct, "{name}");
    }
}

/// What a Pod talks to, other than by a policy.
struct Surroundings<'a> {
    scene: &'a Scene<'a>,
    pod: &'a Pod,
    neighbour: &'a Pod,
    cluster_ips: Vec<IpAddr>,
    at_pod: Server,
    at_neighbour: Server,
    at_node: Server,
}

impl<'a> Surroundings<'a> {
    /// The neighbour has the label `app: web`, and runs on the second node.
    fn new(scene: &'a Scene, pod: &'a Pod, neighbour: &'a Pod) -> Self {
        let ports = ["TCP", "UDP"].map(
            |protocol| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": TARGET_PORT}),
        );
        let spec = json!({"selector": {"app": "web"}, "ipFamilyPolicy": "RequireDualStack", "ports": ports});
        let services = "/api/v1/namespaces/shop/services";
        let service = json!({"metadata": {"name": "web"}, "spec": spec});
        scene.cluster.write("POST", services, &service);
        let mut service = scene.cluster.api(&format!("{services}/web")).unwrap();
        let around = Self {
            cluster_ips: serde_json::from_value(service["spec"]["clusterIPs"].take()).unwrap(),
            at_pod: pod.echo(TARGET_PORT),
            at_neighbour: neighbour.echo(TARGET_PORT),
            at_node: scene.cluster.node(1).netns().echo(TARGET_PORT),
            scene,
            pod,
            neighbour,
        };
        for address in &around.cluster_ips {
            until("the Service is routed", || {
                pod.reaches((*address, TARGET_PORT).into())
            });
        }
        around
    }

    /// The source that each far end sees.
    fn observe(&self) -> Vec<(&'static str, IpAddr)> {
        let Self { scene, pod, .. } = self;
        let mut seen = Vec::new();
        let mut talk = |what, from: &Netns, to: &[IpAddr], server: &Server| {
            for address in to {
                println!("{what}, at {address}");
                let at = SocketAddr::new(*address, TARGET_PORT);
                from.connect(at).echo(1, 100_000).unwrap();
                seen.push((what, server.peers().last().unwrap().ip()));
                echo_datagram(&from.udp(at), 1, 100).unwrap();
                seen.push((what, server.peers().last().unwrap().ip()));
            }
        };
        talk(
            "to a Pod",
            pod,
            &self.neighbour.addresses(),
            &self.at_neighbour,
        );
        talk("to a ClusterIP", pod, &self.cluster_ips, &self.at_neighbour);
        talk(
            "to a node",
            pod,
            &scene.cluster.node(1).addresses(),
            &self.at_node,
        );
        talk("from a Pod", self.neighbour, &pod.addresses(), &self.at_pod);
        talk(
            "from outside",
            &scene.cluster.target,
            &pod.addresses(),
            &self.at_pod,
        );
        for address in pod.addresses() {
            scene.cluster.target.ping(address, 100).unwrap();
        }
        let excepted = scene.sources(pod, "open.partner").into_iter();
        seen.extend(excepted.map(|source| ("to an exception", source)));
        let unselected = scene.sources(self.neighbour, "wild.partner").into_iter();
        seen.extend(unselected.map(|source| ("of another Pod", source)));
        let by_name = "curl -sSk -m 30 https://kubernetes.default.svc/livez";
        assert_eq!(scene.sh(pod, by_name).success(), "ok");
        seen
    }
}

#[test]
fn chosen_pods_reach_the_partner_from_the_groups_address_and_all_else_is_as_before() {
    let cluster = Cluster::laid_out(Layout {
        dual_stack: true,
        ..layout()
    });
    let scene = Scene::new(&cluster);
    let _database = scene.partner.serve_postgres();
    let [older, web] = scene.start([
        with_tools(sleeper("older", "billing", 0)),
        with_tools(sleeper("web", "web", 1)),
    ]);
    let surroundings = Surroundings::new(&scene, &older, &web);
    let before = surroundings.observe();

    let [spare_v4, spare_v6] = Partner::host("spare.partner");
    scene.set_policy(json!([
        {"host": "api.partner.example"},
        {"host": "db.partner.example", "ports": [{"port": 5432}]},
        {"host": "*.wild.partner.example"},
        {"host": "alias.partner.example"},
        {"cidr": format!("{spare_v4}/32")},
        {"cidr": format!("{spare_v6}/128")},
    ]));
    scene.await_captured(&older);
    let [newer] = scene.start([with_tools(sleeper("newer", "billing", 1))]);
    // One of the two is on the owner's node.
    for (node, pod) in [&older, &newer].into_iter().enumerate() {
        real_clients_work_by_name(&scene, pod);
        a_wildcard_and_an_alias_hold_from_the_first_connection(&scene, pod, node);
    }
    assert_eq!(surroundings.observe(), before);

    let held = older.connect((Partner::host("exact.partner")[0], TARGET_PORT).into());
    scene.set_policy(json!([
        {"cidr": "0.0.0.0/0", "except": [Partner::UPPER_HALVES[0]]},
        {"cidr": "::/0", "except": [Partner::UPPER_HALVES[1]]},
    ]));
    scene.await_sources(&older, "exact.partner", &scene.addresses);
    scene.await_sources(&newer, "exact.partner", &scene.addresses);
    held.echo(1, 1000).expect("it is older than the policy");
    real_clients_work_by_name(&scene, &older);
    assert_eq!(surroundings.observe(), before);
    first_acts::succeed(&scene, 0..5);

    for name in ["api.partner", "db.partner", "*.wild.partner", "edge.cdn"] {
        scene.assert_no_leak(name);
    }
}
