//! `Webhook`: a cloud's network, which takes its time to move an address, and until then drops
//! what any other machine sends from it.

use std::{
    io::{BufRead, BufReader, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::Instant,
};

use serde_json::Value;
use socket2::SockRef;

use super::*;

/// The router, as a cloud's API drives it.
struct Fabric {
    router: Netns,
    /// Each member's addresses and MAC.
    machines: Vec<(Vec<IpAddr>, String)>,
    api: TcpListener,
    delay: Mutex<Duration>,
    /// Each request, and how many packets had been dropped when its delay was over.
    served: Mutex<Vec<(Value, u64)>>,
}

/// Dropping it ends the API.
struct Cloud(Arc<Fabric>);

impl Cloud {
    fn start(group: &Group) -> Self {
        let (router, [ipv4, ipv6]) = (group.lab.node(), group.addresses);
        router.nft(&format!(
            "table inet fabric {{
                set holder4 {{ type ether_addr; }}
                set holder6 {{ type ether_addr; }}
                counter spoofed {{ }}
                chain check {{
                    type filter hook prerouting priority raw
                    iifname {BRIDGE} ip saddr {ipv4} ether saddr != @holder4 counter name spoofed drop
                    iifname {BRIDGE} ip6 saddr {ipv6} ether saddr != @holder6 counter name spoofed drop
                }}
            }}"
        ));
        let machine = |member: &Proxy| (member.addresses().to_vec(), mac_of(member));
        let fabric = Arc::new(Fabric {
            router: router.clone(),
            machines: group.members.iter().map(machine).collect(),
            api: router.run(|| TcpListener::bind((GATEWAYS[0], 0))).unwrap(),
            delay: Mutex::default(),
            served: Mutex::default(),
        });
        let serving = fabric.clone();
        thread::spawn(move || {
            for stream in serving.api.incoming().map_while(Result::ok) {
                let fabric = serving.clone();
                thread::spawn(move || fabric.serve(stream));
            }
        });
        Self(fabric)
    }
}

impl Drop for Cloud {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.0.api).shutdown(Shutdown::Both);
    }
}

impl Fabric {
    fn serve(&self, mut stream: TcpStream) {
        let mut reader = BufReader::new(&stream);
        let lines = (&mut reader).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        assert!(head[0].starts_with("POST /move "), "{head:?}");
        let mut bodies = serde_json::Deserializer::from_reader(reader).into_iter();
        let request: Value = bodies.next().unwrap().unwrap();

        let delay = *self.delay.lock().unwrap();
        thread::sleep(delay);
        let dropped = self.dropped();
        let field = |key: &str| request[key].as_str().unwrap().parse().unwrap();
        self.assign(field("address"), field("member"));
        self.served.lock().unwrap().push((request, dropped));
        stream
            .write_all(b"HTTP/1.1 204 No Content\r\n\r\n")
            .unwrap();
    }

    /// The route and the check cannot change as one, so both machines may send in between.
    fn assign(&self, address: IpAddr, member: IpAddr) {
        let mut machines = self.machines.iter();
        let (own, mac) = machines.find(|(own, _)| own.contains(&member)).unwrap();
        let (set, next_hop) = match address {
            IpAddr::V4(_) => ("inet fabric holder4", own[0]),
            IpAddr::V6(_) => ("inet fabric holder6", own[1]),
        };
        let allow = format!("add element {set} {{ {mac} }}");
        self.router.nft(&allow);
        self.router
            .ip(&format!("route replace {address} via {next_hop}"));
        self.router.nft(&format!("flush set {set}\n{allow}"));
    }

    fn dropped(&self) -> u64 {
        let listing = self.router.exec("nft list counter inet fabric spoofed");
        let mut words = listing
            .split_whitespace()
            .skip_while(|word| *word != "packets");
        words.nth(1).unwrap().parse().unwrap()
    }
}

fn drain_behind_a_fabric_that_takes(delay: Duration) -> Duration {
    let mut group = Group::new(2);
    group.addresses = OFF_SEGMENT;
    let cloud = Cloud::start(&group);
    let fabric = &cloud.0;
    let url = format!("http://{}/move", fabric.api.local_addr().unwrap());
    let config = group
        .config()
        .set("floating.announce", json!({"mode": "Webhook", "url": url}));
    let Roles { owner, standby } = group.start_all(Launch::new(config).flags(&["--host-network"]));
    let (old, new) = (&group.members[owner], &group.members[standby]);
    let crowd = Crowd {
        per_second: 20,
        ..Crowd::to(group.fronts())
    };
    let clients: [&Netns; 3] = [&group.lab.client, old, new];
    let crowds = clients.map(|client| crowd.clone().start(client));
    *fabric.delay.lock().unwrap() = delay;
    let first_epoch = fabric.served.lock().unwrap().split_off(0)[0].0["epoch"].as_u64();

    let began = Instant::now();
    let report = old.cli(&["drain", "--json"]).json();
    assert!(
        began.elapsed() >= delay && report["outcome"] == "safe",
        "{report}"
    );
    old.signal(Signal::SIGTERM);
    assert!(old.wait_for_exit().success());

    let served = fabric.served.lock().unwrap().clone();
    assert_eq!(served.len(), 2, "{served:?}");
    for (request, _) in &served {
        assert_eq!(request["member"], json!(new.address()));
        assert!(request["epoch"].as_u64() > first_epoch, "{request}");
    }
    let dropped = served.iter().map(|(_, dropped)| *dropped).min();
    assert_eq!(dropped, Some(0), "the successor sent too early");
    let stalls = crowds.map(|crowd| {
        let census = crowd.stop();
        println!("{census}");
        census.assert_none_lost();
        census.longest_stall()
    });
    group.assert_target_saw_only_the_floating_addresses();

    let (address, before) = (group.addresses[0], fabric.dropped());
    old.ip(&format!("address add {address} dev lo"));
    let socket = old.bind_udp((address, 0).into());
    socket
        .send_to(b"late", group.lab.target.at(TARGET_PORT))
        .unwrap();
    eventually("the fabric does check sources", || {
        fabric.dropped() > before
    });
    stalls.into_iter().max().unwrap()
}

#[test]
fn a_drain_waits_for_the_fabric_and_loses_nothing() {
    drain_behind_a_fabric_that_takes(Duration::from_secs(2));
}

#[test]
#[ignore = "a long run"]
fn full_serial_a_fabric_that_takes_fifteen_seconds_stalls_no_connection_for_that_long() {
    let longest_stall = drain_behind_a_fabric_that_takes(Duration::from_secs(15));
    assert!(longest_stall < Duration::from_secs(2));
}
