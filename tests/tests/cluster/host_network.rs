//! Proxies on the host's network, beside kube-proxy, masquerade and strict `rp_filter`.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use outfall_tests::{
    Conversation, HTTP_PORT, Listener, TARGET_PORT,
    cluster::{Cluster, Mode, Node, PROXY_SELECTOR, RELEASE, SERVICE, until},
    eventually_eq,
    proxy::Metrics,
    traffic::echo_datagram,
};
use serde_json::json;

/// Flows have this source port and the next, so that every clash can be forced.
const SOURCE_PORT: u16 = 20_000;
/// The target has a port from here on for each case, so that no two cases share a tuple.
const FIRST_CASE: u16 = 7100;
const CASES: u16 = 8;

fn install(cluster: &Cluster) {
    let mut values = cluster.values();
    let ports = values["services"][0]["ports"].as_array_mut().unwrap();
    let cases = FIRST_CASE..FIRST_CASE + CASES;
    ports.extend(cases.map(|port| json!({"port": port, "targetPort": port})));
    values["services"][0]["allowFrom"] = json!(["10.88.0.0/15"]);
    values["hostNetwork"] = json!(true);
    values["drain"] = json!({"quietPeriod": "500ms", "giveUpAfter": "1s"});
    values["timeouts"] = json!({"udp": "2s"});
    values["limits"] = json!({"sourcePorts": format!("{SOURCE_PORT}-{}", SOURCE_PORT + 1)});
    cluster.install(&values);
}

/// From the ClusterIP, each client must reach the proxy of either node, by TCP and by UDP.
fn all_clients_are_served(cluster: &Cluster) {
    let server = cluster.target.echo(TARGET_PORT);
    let nodes = [0, 1].map(|node| cluster.node(node));
    for (index, node) in nodes.iter().enumerate() {
        for client in [&**cluster.client(index), node.netns()] {
            let by_tcp = || {
                let stream = client.connect(cluster.front());
                stream.echo(1, 200_000).unwrap();
                stream.finish().unwrap();
            };
            let by_udp = || {
                echo_datagram(&client.udp(cluster.front()), 2, 1000).unwrap();
                nodes.into_iter().for_each(await_no_udp_flow);
            };
            for exchange in [&by_tcp as &dyn Fn(), &by_udp] {
                let earlier = server.peers().len();
                until("both proxies have served the client", || {
                    exchange();
                    let peers = &server.peers()[earlier..];
                    let has_served =
                        |node: &&Node| peers.iter().any(|peer| peer.ip() == node.address());
                    nodes.iter().all(has_served)
                });
            }
        }
    }
}

/// A UDP flow holds one of the two source ports until it expires, also if it is closed by hand.
fn await_no_udp_flow(node: &Node) {
    let proxy = (node.address(), HTTP_PORT).into();
    eventually_eq("UDP flows", 0, || {
        let metrics = Metrics(node.netns().http("GET", proxy, "/metrics").body);
        metrics.count("outfall_connections_active", &[("protocol", "udp")])
    });
}

/// Both ends of a connection, and the source that the target sees.
struct Connection(TcpStream, TcpStream, SocketAddr);

impl Connection {
    fn accepted(client: TcpStream, listener: &Listener) -> Self {
        let (server, source) = listener.accept();
        Self(client, server, source)
    }
}

/// Each carries bytes of its own both ways, and gets no others.
fn all_work(connections: &[&Connection]) {
    for (seed, Connection(client, server, _)) in (0..).zip(connections.iter().chain(connections)) {
        for (from, to) in [(client, server), (server, client)] {
            from.send_seeded(seed, 20_000).unwrap();
            to.expect_seeded(seed, 20_000).unwrap();
        }
    }
}

/// A Pod and a process of node 0 dial the target directly, from the ports that its flows use.
fn clashes_are_settled(cluster: &Cluster) {
    let node = cluster.node(0);
    let service = cluster.get(&format!("services/{SERVICE}")).unwrap();
    let listen_port = |port: u16| {
        let mut ports = service["spec"]["ports"].as_array().unwrap().iter();
        let entry = ports.find(|entry| entry["port"] == port).unwrap();
        u16::try_from(entry["targetPort"].as_u64().unwrap()).unwrap()
    };
    let dialers = [&**cluster.client(0), node.netns()];
    for case in 0..CASES {
        let (port, [direct_from_node, client_is_remote, direct_is_first]) =
            (FIRST_CASE + case, [1, 2, 4].map(|bit| case & bit != 0));
        println!("host: {direct_from_node}, remote: {client_is_remote}, first: {direct_is_first}");
        let listener = cluster.target.listen(port);
        let client = cluster.client(client_is_remote.into());
        let front = (node.address(), listen_port(port)).into();
        let flow = || Connection::accepted(client.connect(front), &listener);
        let direct = |source: u16| {
            let (from, to) = ((Ipv4Addr::UNSPECIFIED, source), cluster.target.at(port));
            let stream = dialers[usize::from(direct_from_node)].connect_from(from.into(), to);
            Connection::accepted(stream.unwrap(), &listener)
        };

        let (flow, direct) = if direct_is_first {
            let (direct, flow) = (direct(SOURCE_PORT), flow());
            assert_eq!(direct.2.port(), SOURCE_PORT, "masquerade keeps a free port");
            assert!(client.try_connect(front).is_err(), "no port is left");
            (flow, direct)
        } else {
            let flow = flow();
            let direct = direct(flow.2.port());
            (flow, direct)
        };

        assert_eq!([flow.2.ip(), direct.2.ip()], [node.address(); 2]);
        assert_ne!(flow.2.port(), direct.2.port());
        all_work(&[&flow, &direct]);
        for Connection(client, ..) in [flow, direct] {
            client.reset();
        }
    }
}

fn serve_and_leave(mode: Mode) {
    let cluster = Cluster::exclusive(mode);
    let nodes = [0, 1].map(|node| cluster.node(node).netns());
    let before = nodes.map(|node| {
        node.set_sysctl("ipv4/conf/all/rp_filter", "1");
        node.set_sysctl("ipv4/conf/default/rp_filter", "1");
        node.network_state()
    });

    install(&cluster);
    assert_ne!(nodes[0].network_state(), before[0]);
    all_clients_are_served(&cluster);
    clashes_are_settled(&cluster);

    cluster.helm(&format!("uninstall {RELEASE}"));
    until("no proxy is left", || {
        let pods = format!("pods?labelSelector={PROXY_SELECTOR}");
        cluster.list(&pods).is_empty()
    });
    // The witnesses' own links go a little later.
    for (node, before) in nodes.iter().zip(before) {
        eventually_eq("the node is as it was", before, || node.network_state());
    }
}

#[test]
#[ignore = "a long run"]
fn full_all_clients_are_served_and_the_nodes_are_left_as_they_were_in_nftables_mode() {
    serve_and_leave(Mode::Nftables);
}

#[test]
#[ignore = "a long run"]
fn full_all_clients_are_served_and_the_nodes_are_left_as_they_were_in_iptables_mode() {
    serve_and_leave(Mode::Iptables);
}
