//! What real networks do to packets, for each pairing of a client's family and a target's.

mod changes;
mod errors;
mod families;
mod fragments;
mod headers;
mod mtu;
mod offloads;
mod tunnels;

use std::{
    net::{IpAddr, SocketAddr, TcpStream, UdpSocket},
    time::Duration,
};

use outfall_tests::{
    net::{Link, PacketCounter},
    traffic::{echo_datagram, expect_datagram, seeded_bytes},
    *,
};

const TEN_MEGABYTES: usize = 10_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Family {
    V4,
    V6,
}

use Family::{V4, V6};

impl Family {
    fn pick(self, addresses: &[IpAddr]) -> IpAddr {
        addresses[self as usize]
    }

    /// The name and the listen port of the Service whose target has this family.
    fn service(self) -> (&'static str, u16) {
        [("four", LISTEN_PORT), ("six", LISTEN_PORT + 1)][self as usize]
    }

    /// How many ICMP errors a host has had, by their counter's name in each family.
    fn icmp_in(self, host: &Host, names: [&str; 2]) -> u64 {
        let group = self as usize;
        host.counter(&format!("{}{}", ["IcmpIn", "Icmp6In"][group], names[group]))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Side {
    Client,
    Target,
}

const SIDES: [Side; 2] = [Side::Client, Side::Target];

impl Side {
    /// Of a client's thing and a target's, this side's first.
    fn first<T>(self, [client, target]: [T; 2]) -> [T; 2] {
        match self {
            Self::Client => [client, target],
            Self::Target => [target, client],
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Pairing {
    client: Family,
    target: Family,
}

/// Each is printed as it is taken, so that a failure's output ends with its case.
fn pairings() -> impl Iterator<Item = Pairing> {
    [(V4, V4), (V6, V6), (V4, V6), (V6, V4)]
        .into_iter()
        .map(|(client, target)| Pairing { client, target })
        .inspect(|pairing| println!("{pairing:?}"))
}

impl Pairing {
    fn front(self, proxy: &Proxy) -> SocketAddr {
        (self.client.pick(proxy.addresses()), self.target.service().1).into()
    }

    fn family(self, side: Side) -> Family {
        side.first([self.client, self.target])[0]
    }

    /// The client's and the target's socket of a new UDP flow, each connected.
    fn udp_ends(self, client: &Host, proxy: &Proxy, target: &Host) -> [UdpSocket; 2] {
        let far =
            target.bind_shared_udp((self.target.pick(target.addresses()), TARGET_PORT).into());
        let near = client.udp(self.front(proxy));
        near.send(&[]).unwrap();
        far.connect(far.recv_from(&mut []).unwrap().1).unwrap();
        deliver(&far, &near, 1);
        [near, far]
    }
}

fn deliver(from: &UdpSocket, to: &UdpSocket, length: usize) {
    from.send(&seeded_bytes(length as u64, length)).unwrap();
    expect_datagram(to, length as u64, length)
        .unwrap_or_else(|error| panic!("{length} bytes from {from:?}: {error}"));
}

fn dual_stack(offloads: bool) -> Lab {
    println!("offloads: {offloads}");
    Lab::wired(Wiring {
        offloads,
        dual_stack: true,
    })
}

/// A Service for each of a target's families.
fn services(target: &Host) -> Config {
    [V4, V6].iter().fold(Config::default(), |config, family| {
        let (name, port) = family.service();
        let service = Service::new(name, family.pick(target.addresses()));
        config.service(service.tcp(port, TARGET_PORT).udp(port, TARGET_PORT))
    })
}

/// A proxy, not yet started, that has clients on `eth0` and reaches `target` by `eth1`.
fn two_legged_proxy(lab: &Lab, target: &Host) -> (Proxy, Link) {
    let proxy = lab.add_proxy();
    let outer = proxy.add_link("eth1");
    outer.route(target.addresses(), outer.addresses());
    (proxy, outer)
}

fn total(proxy: &Proxy, metric: &str, labels: &[(&str, &str)]) -> u64 {
    proxy.metric(metric, labels).unwrap_or_default() as u64
}

fn drops(proxy: &Proxy, reason: &str) -> u64 {
    total(proxy, "outfall_drops_total", &[("reason", reason)])
}

#[track_caller]
fn assert_no_drops(proxy: &Proxy) {
    let scrape = proxy.metrics();
    let dropped = |line: &&str| line.starts_with("outfall_drops_total") && !line.ends_with(" 0");
    let dropped: Vec<_> = scrape.0.lines().filter(dropped).collect();
    assert!(dropped.is_empty(), "{dropped:?}");
}

/// No kernel on the way has seen a bad checksum or a bad header.
#[track_caller]
fn assert_undamaged(hosts: &[&Netns]) {
    for (index, host) in hosts.iter().enumerate() {
        for errors in [
            "IpInHdrErrors",
            "Ip6InHdrErrors",
            "IpExtInCsumErrors",
            "IcmpInCsumErrors",
            "Icmp6InCsumErrors",
            "TcpInCsumErrors",
            "UdpInCsumErrors",
            "Udp6InCsumErrors",
        ] {
            assert_eq!(host.counter(errors), 0, "{errors} at host {index}");
        }
    }
}

#[track_caller]
fn assert_lab_undamaged(lab: &Lab) {
    assert_undamaged(&[&lab.client, lab.node(), &lab.target]);
}

/// Counts what the node gets over `link` for the lab's target.
fn count_to_target(lab: &Lab, link: &Link) -> PacketCounter {
    let (link, target) = (link.name(), &lab.target);
    lab.node().count_packets(&[
        format!("iifname {link} ip daddr {}", target.address()),
        format!("iifname {link} ip6 daddr {}", target.address6()),
    ])
}

/// A TCP connection and a UDP flow to an echo server, kept through some change.
struct Held {
    stream: TcpStream,
    socket: UdpSocket,
}

impl Held {
    fn in_all_pairings(lab: &Lab, proxy: &Proxy) -> Vec<Self> {
        let open = |pairing: Pairing| {
            let held = Self {
                stream: lab.client.connect(pairing.front(proxy)),
                socket: lab.client.udp(pairing.front(proxy)),
            };
            let brief = Some(Duration::from_millis(100));
            held.socket.set_read_timeout(brief).unwrap();
            held.works();
            held
        };
        pairings().map(open).collect()
    }

    /// Datagrams may be lost while a change takes effect. All are alike, so a late one does no harm.
    #[track_caller]
    fn works(&self) {
        eventually("a datagram comes back", || {
            echo_datagram(&self.socket, 1, 100).is_ok()
        });
        self.stream.echo(1, 50_000).unwrap();
    }
}

/// Waits until new connections of every pairing reach the echo server from one of `sources`.
#[track_caller]
fn await_source(lab: &Lab, proxy: &Proxy, server: &Server, sources: &[IpAddr]) {
    for pairing in pairings() {
        let expected = Some(pairing.target.pick(sources));
        eventually_eq("the source of a new connection", expected, || {
            let stream = lab.client.try_connect(pairing.front(proxy)).ok()?;
            stream.echo(1, 1).ok()?;
            server.peers().last().map(SocketAddr::ip)
        });
    }
}

/// So that one pairing does not profit from what the one before has learnt.
fn forget_path_mtus(hosts: &[&Netns]) {
    for host in hosts {
        host.exec("ip -4 route flush cache");
        host.exec("ip -6 route flush cache");
    }
}
