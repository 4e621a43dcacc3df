//! A lab, ready for proxies.

use std::{net::SocketAddr, sync::Arc};

use crate::{
    Balancer, Config, Host, Launch, Netns, Proxy, Service, Wiring,
    net::{Node, Role},
};

/// Where [`Lab::config`]'s Service listens, for TCP and UDP.
pub const LISTEN_PORT: u16 = 10001;
/// The target's port behind [`LISTEN_PORT`].
pub const TARGET_PORT: u16 = 7000;
/// Where a proxy serves HTTP by default.
pub const HTTP_PORT: u16 = 9002;

/// A node with one client, one target and one ClusterIP. More of each can be added.
pub struct Lab {
    /// It has two addresses.
    pub client: Host,
    /// Nothing listens there until a scenario calls [`Netns::serve`] or [`Netns::listen`].
    pub target: Host,
    pub balancer: Balancer,
    node: Arc<Node>,
}

impl Default for Lab {
    fn default() -> Self {
        Self::new()
    }
}

impl Lab {
    pub fn new() -> Self {
        Self::wired(Wiring::default())
    }

    pub fn wired(wiring: Wiring) -> Self {
        crate::process::prepare_process();
        let node = Arc::new(Node::new(wiring));
        Self {
            client: client(&node),
            target: Host::new(&node, Role::Target, 1),
            balancer: Balancer::new(&node),
            node,
        }
    }

    /// The router's namespace.
    pub fn node(&self) -> &Netns {
        &self.node.netns
    }

    pub fn add_client(&self) -> Host {
        client(&self.node)
    }

    pub fn add_target(&self) -> Host {
        Host::new(&self.node, Role::Target, 1)
    }

    pub fn add_balancer(&self) -> Balancer {
        Balancer::new(&self.node)
    }

    /// A proxy's Pod with nothing running in it yet.
    pub fn add_proxy(&self) -> Proxy {
        Proxy::new(Host::new(&self.node, Role::Proxy, 1))
    }

    /// A new proxy, ready but not listed in the balancer.
    #[track_caller]
    pub fn start_proxy(&self, launch: impl Into<Launch>) -> Proxy {
        let mut proxy = self.add_proxy();
        proxy.start(launch);
        proxy
    }

    /// New proxies, ready, that become the balancer's backends.
    pub fn start_proxies<const N: usize>(&self, launch: impl Into<Launch>) -> [Proxy; N] {
        let launch = launch.into();
        let proxies = [(); N].map(|()| self.start_proxy(launch.clone()));
        self.balancer
            .route(&proxies.each_ref().map(|proxy| &**proxy));
        proxies
    }

    /// Where clients reach [`Lab::config`]'s Service through the balancer.
    pub fn front(&self) -> SocketAddr {
        self.balancer.at(LISTEN_PORT)
    }

    /// A Service with no ports yet, for the lab's target and behind its balancer.
    pub fn service(&self, name: &str) -> Service {
        Service::new(name, self.target.address())
            .set("healthCheck", self.balancer.health_url(HTTP_PORT))
    }

    /// One Service, `echo`, from [`LISTEN_PORT`] to [`TARGET_PORT`], and a brisk drain: a
    /// quiet period of 500 ms, giving up after 3 s, and a deadline of a minute.
    pub fn config(&self) -> Config {
        let echo = self.service("echo");
        Config::default()
            .service(
                echo.tcp(LISTEN_PORT, TARGET_PORT)
                    .udp(LISTEN_PORT, TARGET_PORT),
            )
            .set("drain.quietPeriod", "500ms")
            .set("drain.giveUpAfter", "3s")
            .set("drain.deadline", "1m")
    }
}

fn client(node: &Arc<Node>) -> Host {
    let host = Host::new(node, Role::Client, 2);
    // A load opens more connections in a minute than a client has ports.
    host.set_sysctl("ipv4/tcp_tw_reuse", "1");
    host
}
