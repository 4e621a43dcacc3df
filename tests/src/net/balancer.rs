//! A stand-in for a ClusterIP.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
};

use super::{Host, Node, Role};

/// An address at which each new connection, to any port, goes to a random backend at the same
/// port. Open connections stay with their backend. With no backend, connections are refused.
///
/// It changes only when told to, so a scenario decides how late that is.
pub struct Balancer {
    node: Arc<Node>,
    number: u8,
    /// The last entry that matches a connection decides.
    routes: Mutex<Vec<(Scope, Vec<IpAddr>)>>,
}

/// The connections that a list of backends is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    All,
    /// Those from clients: what a workload's node does.
    Clients,
    /// Those from proxies: what their probes see.
    Proxies,
    Port(u16),
    Ipv4,
    Ipv6,
}

impl Scope {
    /// nftables matches, one for each family.
    fn matches(self) -> [String; 2] {
        let both = |text: &str| [text.to_owned(), text.to_owned()];
        match self {
            Self::All => both(""),
            Self::Clients => Role::Client.matches("saddr"),
            Self::Proxies => Role::Proxy.matches("saddr"),
            Self::Port(port) => both(&format!("meta l4proto {{ tcp, udp }} th dport {port}")),
            Self::Ipv4 => both("meta nfproto ipv4"),
            Self::Ipv6 => both("meta nfproto ipv6"),
        }
    }

    fn covers(self, address: IpAddr) -> bool {
        self != if address.is_ipv4() {
            Self::Ipv6
        } else {
            Self::Ipv4
        }
    }
}

impl Balancer {
    pub(crate) fn new(node: &Arc<Node>) -> Self {
        Self {
            node: node.clone(),
            number: node.next_number(),
            routes: Mutex::default(),
        }
    }

    fn addresses(&self) -> [IpAddr; 2] {
        Role::ClusterIp.addresses(0, self.number)
    }

    /// A port at its IPv4 address.
    pub fn at(&self, port: u16) -> SocketAddr {
        (self.addresses()[0], port).into()
    }

    /// A port at its IPv6 address.
    pub fn at6(&self, port: u16) -> SocketAddr {
        (self.addresses()[1], port).into()
    }

    /// The `healthCheck` for proxies that serve HTTP on `port`.
    pub fn health_url(&self, port: u16) -> String {
        format!("http://{}/healthz", self.at(port))
    }

    /// Sends all new connections to `backends`.
    pub fn route(&self, backends: &[&Host]) {
        self.route_for(Scope::All, backends);
    }

    /// Sends new connections of one scope to `backends`, and leaves the others as they are.
    pub fn route_for(&self, scope: Scope, backends: &[&Host]) {
        let of = |host: &&Host| {
            let v6 = self.node.wiring.dual_stack.then(|| host.address6());
            [host.address()].into_iter().chain(v6)
        };
        let mut routes = self.routes.lock().unwrap();
        routes.retain(|(older, _)| scope != Scope::All && *older != scope);
        routes.push((scope, backends.iter().flat_map(of).collect()));

        let chain = format!("inet node balancer{}", self.number);
        let mut script = format!(
            "add chain {chain} {{ type nat hook prerouting priority -100; }}\nflush chain {chain}\n"
        );
        for (scope, backends) in routes.iter().rev() {
            for (own, condition) in self.node.in_use(self.addresses()).zip(scope.matches()) {
                if scope.covers(own) {
                    script += &format!("add rule {chain} {condition} {}\n", rule(own, backends));
                }
            }
        }
        self.node.netns.nft(&script);
    }
}

fn rule(own: IpAddr, backends: &[IpAddr]) -> String {
    let family = if own.is_ipv4() { "ip" } else { "ip6" };
    let choices: Vec<_> = backends
        .iter()
        .filter(|backend| backend.is_ipv4() == own.is_ipv4())
        .enumerate()
        .map(|(n, backend)| format!("{n} : {backend}"))
        .collect();
    match choices.len() {
        0 => format!("{family} daddr {own} accept"),
        count => format!(
            "{family} daddr {own} dnat {family} to numgen random mod {count} map {{ {} }}",
            choices.join(", ")
        ),
    }
}
