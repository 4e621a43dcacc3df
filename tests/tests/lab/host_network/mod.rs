//! A proxy on a node's own network.
//!
//! ```text
//! remote client ── router ── eth0 node ── pod
//!        target ──┘               └ its own processes
//! ```

mod clients;
mod ports;
mod repair;

use std::net::{SocketAddr, TcpStream};

use outfall_tests::{
    Config, Conversation, Host, LISTEN_PORT, Lab, Launch, Netns, Proxy, Server, Service,
    TARGET_PORT, Wiring, eventually, eventually_eq, traffic::echo_datagram,
};

const FAR_END: &str = "outfall-hook";

/// The node has strict `rp_filter`, and translates the lab's ClusterIP as kube-proxy does.
struct Site {
    server: Server,
    pod: Host,
    node: Proxy,
    lab: Lab,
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
        lab.balancer.route(&[&node]);
        node.set_sysctl("ipv4/conf/all/rp_filter", "1");
        node.set_sysctl("ipv4/conf/default/rp_filter", "1");
        let (front, front6) = (lab.balancer.at(1).ip(), lab.balancer.at6(1).ip());
        let services = format!(
            "ip daddr {front} dnat ip to {}; ip6 daddr {front6} dnat ip6 to {}",
            node.address(),
            node.address6()
        );
        node.nft(&format!(
            "table inet kube {{
                chain pods {{ type nat hook prerouting priority -100; {services}; }}
                chain processes {{ type nat hook output priority -100; {services}; }}
                chain firewall {{ type filter hook forward priority 0; ct state invalid drop; }}
            }}"
        ));
        Self {
            server: lab.target.echo(TARGET_PORT),
            pod,
            node,
            lab,
        }
    }

    fn started() -> Self {
        let mut site = Self::new();
        site.start(site.config());
        site
    }

    fn start(&mut self, config: Config) {
        self.node.start(on_host(config));
    }

    /// With no `healthCheck`, so that a drain ends as soon as the flows do.
    fn config(&self) -> Config {
        let echo = self.service("echo").tcp(LISTEN_PORT, TARGET_PORT);
        let config = Config::default().service(echo.udp(LISTEN_PORT, TARGET_PORT));
        config.set("drain.quietPeriod", "100ms")
    }

    fn service(&self, name: &str) -> Service {
        Service::new(name, self.lab.target.address())
    }

    /// Each kind of client with the ClusterIP of each family.
    fn routes(&self, port: u16) -> Vec<(String, &Netns, SocketAddr)> {
        let clients: [(&str, &Netns); 3] = [
            ("a remote client", &self.lab.client),
            ("a Pod", &self.pod),
            ("a process", &self.node),
        ];
        let fronts = [self.lab.balancer.at(port), self.lab.balancer.at6(port)];
        let routes = clients.into_iter().flat_map(|(kind, client)| {
            fronts.map(|front| (format!("{kind} to {front}"), client, front))
        });
        routes.collect()
    }

    #[track_caller]
    fn connect_all(&self, port: u16) -> Vec<TcpStream> {
        let connect = |(route, client, front): (String, &Netns, SocketAddr)| {
            let stream = client.try_connect(front).expect(&route);
            stream.echo(1, 100).expect(&route);
            stream
        };
        self.routes(port).into_iter().map(connect).collect()
    }

    /// A stream and a datagram from each client.
    #[track_caller]
    fn assert_all_are_served(&self) {
        for (route, client, front) in self.routes(LISTEN_PORT) {
            let stream = client.try_connect(front).expect(&route);
            stream.echo(1, 300_000).expect(&route);
            stream.finish().expect(&route);
            echo_datagram(&client.udp(front), 2, 1000).expect(&route);
        }
    }

    /// IPv4 and IPv6 rules that match a port.
    fn port_rules(&self) -> usize {
        let rules = self.node.exec("ip -4 rule") + &self.node.exec("ip -6 rule");
        rules.matches("dport").count()
    }
}

fn on_host(config: Config) -> Launch {
    Launch::new(config).flags(&["--host-network"])
}

#[track_caller]
fn assert_all_echo(streams: &[TcpStream]) {
    for stream in streams {
        stream
            .echo(3, 5000)
            .unwrap_or_else(|error| panic!("{stream:?}: {error}"));
    }
}
