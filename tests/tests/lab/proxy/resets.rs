//! The last resets: their order, their number, and the time that they get.

use std::{
    io::Read,
    net::{IpAddr, SocketAddr},
    thread,
    time::Instant,
};

use outfall_tests::raw::{ACK, Ingress, Packet, SYN, Segment, Verdict};
use socket2::{Domain, Protocol, Socket, Type};

use super::{
    eviction::{Fixture, kill_at},
    *,
};

/// Each leads to a port of the target, which has source ports of its own.
const CROWD_PORTS: u16 = 32;
const FIRST_CROWD_PORT: u16 = 12_000;

/// The lab's config, and a Service that can fill the default table.
pub fn roomy(lab: &Lab) -> Config {
    let ports = FIRST_CROWD_PORT..FIRST_CROWD_PORT + CROWD_PORTS;
    let crowd = ports.fold(lab.service("crowd"), |crowd, port| crowd.tcp(port, port));
    lab.config().service(crowd)
}

/// Idle connections that exist only in the proxy's table, between hosts that count their RSTs.
struct Crowd {
    client: Host,
    connections: u32,
}

impl Crowd {
    fn open(lab: &Lab, proxy: &Proxy, connections: u32) -> Self {
        let client = lab.add_client();
        let (address, ports) = (client.address(), u32::from(CROWD_PORTS));
        // The node's connection tracking has seen no handshake.
        lab.node().nft(&format!(
            "table ip crowd {{ chain early {{
                type filter hook prerouting priority raw; ip daddr {address} notrack
            }}; }}"
        ));
        let ingress = Ingress::of(lab, proxy);
        let pass = |from, to, segment| {
            let packet = Packet::tcp(from, to, &segment, &[]).bytes();
            let (verdict, packet) = ingress.run_here(false, &packet);
            assert_eq!(verdict, Verdict::Redirect, "from {from} to {to}");
            packet
        };
        proxy.run(|| {
            for n in 0..connections {
                let port = FIRST_CROWD_PORT + (n % ports) as u16;
                let (from, front) = (client.at(1024 + (n / ports) as u16), proxy.at(port));
                let source = sender(&pass(from, front, Segment::new(SYN, 0, 0)));
                pass(lab.target.at(port), source, Segment::new(SYN | ACK, 0, 1));
                pass(from, front, Segment::new(ACK, 1, 1));
            }
        });
        assert_eq!(proxy.active("crowd"), u64::from(connections));
        let last = FIRST_CROWD_PORT + CROWD_PORTS - 1;
        for (host, end) in [(&client, "sport"), (&lab.target, "dport")] {
            host.nft(&format!(
                "table ip crowd {{ counter resets {{}}; chain input {{
                    type filter hook input priority 0
                    tcp {end} {FIRST_CROWD_PORT}-{last} tcp flags rst counter name resets
                }}; }}"
            ));
        }
        Self {
            client,
            connections,
        }
    }

    #[track_caller]
    fn assert_reset(&self, lab: &Lab) {
        let resets = [&self.client, &lab.target].map(|host| {
            let counter = host.exec("nft --json list counter ip crowd resets");
            let counter: Value = serde_json::from_str(&counter).unwrap();
            counter["nftables"][1]["counter"]["packets"].as_u64()
        });
        assert_eq!(
            resets,
            [Some(self.connections.into()); 2],
            "at the client and the target"
        );
    }
}

/// Of a TCP segment in an IPv4 packet with no options.
fn sender(packet: &[u8]) -> SocketAddr {
    let address: [u8; 4] = packet[12..16].try_into().unwrap();
    let port = u16::from_be_bytes([packet[20], packet[21]]);
    (IpAddr::from(address), port).into()
}

fn reach_the_deadline(proxy: &Proxy) {
    proxy.signal(Signal::SIGINT);
    proxy.signal(Signal::SIGTERM);
    assert!(proxy.wait_for_exit().success());
}

#[test]
fn the_longest_silent_connections_are_reset_first() {
    let lab = Lab::new();
    let target = lab.target.listen(TARGET_PORT);
    let [proxy] = lab.start_proxies(lab.config());
    let open = |_| (lab.client.connect(lab.front()), target.accept());
    let mut connections: Vec<_> = (0..8).map(open).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut connections);
    for (client, (server, _)) in &connections {
        // An ACK that is delayed would count as the connection's last packet.
        socket2::SockRef::from(server)
            .set_tcp_quickack(true)
            .unwrap();
        client.send_seeded(1, 1).unwrap();
        (&*server).read_exact(&mut [0]).unwrap();
        thread::sleep(Duration::from_millis(50));
    }
    let capture = || Socket::new(Domain::IPV4, Type::RAW.nonblocking(), Some(Protocol::TCP));
    let mut capture = lab.target.run(capture).unwrap();

    reach_the_deadline(&proxy);

    let (mut order, mut packet) = (Vec::new(), [0; 100]);
    while capture.read(&mut packet).is_ok() {
        order.push(sender(&packet).port());
    }
    order.dedup();
    let by_silence = connections.iter().map(|(_, (_, source))| source.port());
    assert_eq!(order, Vec::from_iter(by_silence));
}

#[test]
fn a_link_that_is_slower_than_the_resets_loses_none() {
    let lab = Lab::new();
    let [proxy] = lab.start_proxies(roomy(&lab));
    let crowd = Crowd::open(&lab, &proxy, 1000);
    proxy.exec("tc qdisc add dev eth0 root tbf rate 1mbit burst 2k limit 4k");
    reach_the_deadline(&proxy);
    crowd.assert_reset(&lab);
}

#[test]
fn a_filter_that_drops_the_resets_to_one_peer_holds_up_no_others() {
    let lab = Lab::new();
    let target = lab.target.listen(TARGET_PORT);
    let [proxy] = lab.start_proxies(roomy(&lab));
    let crowd = Crowd::open(&lab, &proxy, 2000);
    let ends = [lab.client.connect(lab.front()), target.accept().0];
    let unreachable = crowd.client.address();
    proxy.nft(&format!(
        "table netdev wall {{ chain out {{
            type filter hook egress device eth0 priority 0; ip daddr {unreachable} drop
        }}; }}"
    ));
    reach_the_deadline(&proxy);
    assert_eq!(ends.each_ref().map(was_reset), [true, true]);
    assert!(proxy.log().contains("cannot send every RST"));
}

#[test]
fn cleanup_resets_both_ends_of_what_a_killed_proxy_left() {
    let lab = Lab::new();
    let target = lab.target.listen(TARGET_PORT);
    let [proxy] = lab.start_proxies(lab.config());
    let ends = [lab.client.connect(lab.front()), target.accept().0];
    proxy.kill();
    proxy.cli(&["cleanup"]).success();
    assert_eq!(ends.each_ref().map(was_reset), [true, true]);
}

#[test]
fn the_deadline_comes_forward_by_the_time_that_the_resets_take() {
    let lab = Lab::new();
    let [proxy] = lab.start_proxies(roomy(&lab));
    let crowd = Crowd::open(&lab, &proxy, 20_000);
    let _hook = begin_drain(&proxy);
    eventually("the drain has less than its minute", || {
        let progress = &proxy.status()["drain"]["progress"];
        let seconds = |key| progress[key].as_f64().unwrap();
        seconds("elapsedSeconds") + seconds("remainingSeconds") < 59.7
    });
    reach_the_deadline(&proxy);
    crowd.assert_reset(&lab);
}

#[test]
#[ignore = "a long run"]
fn full_serial_a_full_table_is_reset_within_a_deleted_pods_grace_period() {
    let fixture = Fixture::new(&[]);
    let crowd = Crowd::open(&fixture.lab, &fixture.proxy, 229_000);
    let end = Instant::now() + Duration::from_secs(15);
    fixture.delete_pod(15);
    report(fixture.proxy.begin("POST", "/drain?hook"));

    let signalled = Instant::now();
    fixture.proxy.signal(Signal::SIGTERM);
    kill_at(&fixture.proxy, end);
    println!("from SIGTERM to the end: {:.2?}", signalled.elapsed());
    crowd.assert_reset(&fixture.lab);
}

#[test]
#[ignore = "a long run"]
fn full_serial_a_node_that_shuts_down_leaves_a_full_table_its_whole_grace_period_for_resets() {
    let fixture = Fixture::new(&[]);
    let crowd = Crowd::open(&fixture.lab, &fixture.proxy, 229_000);
    fixture.set_node("False", "False");
    let end = Instant::now() + Duration::from_secs(20);
    let hook = fixture.proxy.begin("POST", "/drain?hook");
    assert_eq!(report(hook)["outcome"], "deadline");

    fixture.proxy.signal(Signal::SIGTERM);
    kill_at(&fixture.proxy, end);
    crowd.assert_reset(&fixture.lab);
}
