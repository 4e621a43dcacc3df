//! On the host's network, flows share their source address with the node's own sockets and with
//! the Pods that it masquerades. Flows have one source port here, or two, so every clash is forced.

mod clashes;
mod connection;
mod icmp;
mod lifetime;
mod release;
mod sources;

use std::net::{IpAddr, SocketAddr};

use connection::{Connection, Kind};
use outfall_tests::*;

/// Flows have the ports from this one on.
const PORT: u16 = 20_000;

/// Who dials the target directly.
#[derive(Clone, Copy, Debug)]
enum Who {
    Pod,
    Host,
}

/// One host connection and one flow. Each case has a target port to itself, so its tuples are its own.
#[derive(Clone, Copy, Debug)]
struct Case {
    number: u16,
    who: Who,
    kind: Kind,
    v6: bool,
}

impl Case {
    fn all() -> impl Iterator<Item = Self> {
        (0..8).map(|number| Self {
            number,
            who: [Who::Pod, Who::Host][usize::from(number & 1)],
            kind: [Kind::Tcp, Kind::Udp][usize::from(number >> 1 & 1)],
            v6: number >= 4,
        })
    }

    fn of_pods() -> impl Iterator<Item = Self> {
        Self::all().filter(|case| matches!(case.who, Who::Pod))
    }

    fn address(self, host: &Host) -> IpAddr {
        if self.v6 {
            host.address6()
        } else {
            host.address()
        }
    }
}

/// A node that runs the proxy, and masquerades a Pod.
struct Site {
    lab: Lab,
    node: Proxy,
    pod: Host,
    /// The IPv4 and the IPv6 address that the target sees.
    sources: [IpAddr; 2],
}

impl Site {
    fn new() -> Self {
        Self::with_offloads(true)
    }

    fn with_offloads(offloads: bool) -> Self {
        let lab = Lab::wired(Wiring {
            offloads,
            dual_stack: true,
        });
        let node = lab.add_proxy();
        let pod = node.add_host_behind();
        // Masquerade keeps a Pod's port if conntrack finds it free.
        node.nft(&format!(
            r#"table inet cni {{
                chain out {{
                    type nat hook postrouting priority srcnat;
                    iifname "{}" masquerade
                }}
            }}"#,
            pod.name()
        ));
        let sources = [node.address(), node.address6()];
        Self {
            lab,
            node,
            pod,
            sources,
        }
    }

    /// A Service for each case, with `ports` source ports.
    fn config(&self, ports: u16) -> Config {
        let range = format!("{PORT}-{}", PORT + ports - 1);
        let config = Config::default().set("limits.sourcePorts", range);
        Case::all().fold(config, |config, case| {
            let (listen, target) = (LISTEN_PORT + case.number, self.target(case));
            let service = Service::new(&format!("case{}", case.number), target.ip());
            config.service(
                service
                    .tcp(listen, target.port())
                    .udp(listen, target.port()),
            )
        })
    }

    fn start(&mut self, config: Config) {
        self.node
            .start(Launch::new(config).flags(&["--host-network"]));
    }

    fn target(&self, case: Case) -> SocketAddr {
        (case.address(&self.lab.target), TARGET_PORT + case.number).into()
    }

    fn source(&self, case: Case) -> IpAddr {
        self.sources[usize::from(case.v6)]
    }

    fn front(&self, case: Case) -> SocketAddr {
        (case.address(&self.node), LISTEN_PORT + case.number).into()
    }

    /// A connection through the proxy.
    fn flow(&self, case: Case) -> Connection {
        let from = (case.address(&self.lab.client), 0).into();
        self.connection(case, &self.lab.client, from, self.front(case))
    }

    /// A connection straight to the target, from `port`.
    fn direct(&self, case: Case, port: u16) -> Connection {
        let (host, address) = self.home(case);
        self.connection(case, host, (address, port).into(), self.target(case))
    }

    fn home(&self, case: Case) -> (&Host, IpAddr) {
        match case.who {
            Who::Pod => (&self.pod, case.address(&self.pod)),
            Who::Host => (&self.node, self.source(case)),
        }
    }

    fn connection(&self, case: Case, host: &Host, from: SocketAddr, to: SocketAddr) -> Connection {
        let at = (&self.lab.target, self.target(case));
        let connection = Connection::open(case.kind, (host, from), to, at)
            .unwrap_or_else(|error| panic!("{case:?}: {from} cannot reach {to}: {error}"));
        assert_eq!(connection.seen_as.ip(), self.source(case), "{case:?}");
        connection
    }
}

/// Each carries bytes of its own both ways, twice in turn, and gets no others.
#[track_caller]
fn all_work(case: Case, connections: &[&Connection]) {
    for (seed, connection) in (0..).zip(connections.iter().chain(connections)) {
        if let Err(error) = connection.exchange(seed) {
            panic!("{case:?}, seen as {}: {error}", connection.seen_as);
        }
    }
    assert!(
        connections.iter().all(|connection| connection.is_silent()),
        "{case:?}"
    );
}
