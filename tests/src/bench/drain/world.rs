//! A real proxy in a simulated cluster.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::{
    api::ApiServer,
    objects::{self, NETWORK, PROXY, SUCCESSOR},
    server::{Server, answer},
    store::Store,
};
use crate::{Config, HTTP_PORT, Lab, Launch, Netns, Proxy, Service, eventually, http::Call};

const WITNESS_PORT: u16 = 9003;

/// What the simulated nodes do, and what they were asked.
#[derive(Default)]
pub struct Nodes {
    /// For each node, how long after its publication a marker is seen.
    pub lags: Vec<Duration>,
    /// When each marker was published, by the token that its port answered with.
    pub markers: HashMap<String, Instant>,
    /// The token that each node last confirmed.
    pub confirmed: HashMap<u32, String>,
    pub witness_calls: usize,
    pub probes: usize,
    /// The ClusterIPs no longer lead to the proxy.
    pub withdrawn: bool,
    /// The witnesses say that their nodes have IPVS.
    pub ipvs: bool,
}

pub struct World {
    pub proxy: Proxy,
    api: ApiServer,
    nodes: Arc<Mutex<Nodes>>,
    services: u32,
    _rest: ([Server; 2], Lab),
}

fn lock(nodes: &Mutex<Nodes>) -> MutexGuard<'_, Nodes> {
    nodes.lock().expect("no holder has panicked")
}

impl World {
    /// A node for each of `lags`, and a ready proxy on the first. `drain` is its config's section.
    pub fn new(lags: Vec<Duration>, services: u32, drain: Value) -> Self {
        Self::prepared(lags, services, drain, |_| ())
    }

    /// The same, with objects that `prepare` adds before the proxy starts.
    pub fn prepared(lags: Vec<Duration>, services: u32, drain: Value, prepare: fn(&Store)) -> Self {
        let lab = Lab::new();
        let (host, mut proxy) = (&lab.target, lab.add_proxy());
        host.ip(&format!("route add local {NETWORK} dev lo"));
        (lab.node()).ip(&format!("route add {NETWORK} via {}", host.address()));
        let count = lags.len() as u32;
        let nodes = Arc::new(Mutex::new(Nodes {
            lags,
            ..Nodes::default()
        }));
        let api = ApiServer::start(host, marker_reader(host, nodes.clone()));
        let servers = [
            witnesses(host, nodes.clone()),
            cluster_ips(host, &proxy, nodes.clone()),
        ];

        let store = &api.store;
        store.put("daemonsets", objects::daemon_set());
        store.put("pods", json!({"metadata": {"name": PROXY, "uid": "1"}}));
        store.put(
            "services",
            objects::service("marker", objects::cluster_ip(services)),
        );
        for n in 0..count {
            store.put("nodes", objects::node(n));
            store.put("pods", objects::witness(n));
        }
        let mut config = Config::default().set("drain", drain);
        for n in 0..services {
            let (name, address) = (service_name(n), objects::cluster_ip(n));
            let mut service = objects::service(&name, address);
            service["spec"]["selector"] = json!({"app": "proxy"});
            store.put("services", service);
            store.put(
                "endpointslices",
                objects::slice(&name, proxy.address(), true),
            );
            let entry = Service::new(&name, host.address()).tcp(10_000 + n as u16, 1);
            let url = format!("http://{address}:{HTTP_PORT}/healthz");
            config = config.service(entry.set("healthCheck", url));
        }
        prepare(store);
        let launch = (api.introduce(Launch::new(config)))
            .flags(&["--marker-service=marker", "--witness-daemon-set=witness"])
            .flags(&["--peer-selector=app=proxy"])
            .env("POD_NAME", PROXY)
            .env("NODE_NAME", &objects::node_name(0));
        proxy.start(launch);
        eventually("the proxy watches its Pod and its node", || {
            store.state().watched.len() >= 2
        });
        Self {
            proxy,
            api,
            nodes,
            services,
            _rest: (servers, lab),
        }
    }

    pub fn store(&self) -> &Store {
        &self.api.store
    }

    pub fn nodes(&self) -> MutexGuard<'_, Nodes> {
        lock(&self.nodes)
    }

    /// Begins a drain. The call is answered with its report.
    pub fn drain(&self) -> Call {
        self.proxy.request("POST", "/drain");
        self.proxy.begin("GET", "/preshutdown")
    }

    /// Lists the proxy in a Service's slice as ready, or as terminating.
    pub fn list(&self, service: u32, is_ready: bool) {
        let slice = objects::slice(&service_name(service), self.proxy.address(), is_ready);
        self.store().put("endpointslices", slice);
    }

    /// Withdraws the proxy from every Service.
    pub fn withdraw(&self) {
        self.nodes().withdrawn = true;
        (0..self.services).for_each(|service| self.list(service, false));
    }

    /// The names of the markers' slices.
    pub fn marker_slices(&self) -> Vec<String> {
        let mut names = self.store().names("endpointslices");
        names.retain(|name| name.starts_with("marker"));
        names
    }
}

fn service_name(n: u32) -> String {
    format!("service-{n}")
}

/// Dials a marker once for all nodes, so that only a token that its port gives is confirmed.
fn marker_reader(netns: &Netns, nodes: Arc<Mutex<Nodes>>) -> impl Fn(&Value) + use<> {
    let netns = netns.clone();
    move |slice| {
        let host = slice["endpoints"][0]["addresses"][0]
            .as_str()
            .expect("an address");
        let address = format!("{host}:{}", slice["ports"][0]["port"]);
        let address: SocketAddr = address.parse().expect("an address and a port");
        // A marker that is void by now has closed its port.
        if let Ok(response) = netns
            .call("GET", address, "/")
            .and_then(|request| request.try_response())
        {
            let token = response.header("outfall-marker").expect("a token");
            lock(&nodes).markers.insert(token.into(), Instant::now());
        }
    }
}

fn witnesses(netns: &Netns, nodes: Arc<Mutex<Nodes>>) -> Server {
    Server::start(netns, WITNESS_PORT, move |request, to| {
        let node = objects::node_at(to.local_addr()?.ip());
        let token = request.parameter("token").expect("a token");
        let mut nodes = lock(&nodes);
        nodes.witness_calls += 1;
        let lag = nodes.lags[node as usize];
        let seen = (nodes.markers.get(token)).is_some_and(|since| since.elapsed() >= lag);
        nodes.confirmed.extend(seen.then(|| (node, token.into())));
        let ipvs = nodes.ipvs;
        drop(nodes);
        let (node, kube_proxy) = (objects::node_name(node), json!({"state": "healthy"}));
        let reply = json!({"node": node, "seen": seen, "ipvs": ipvs, "kubeProxy": kube_proxy});
        answer(to, 200, "", &reply.to_string())
    })
}

fn cluster_ips(netns: &Netns, proxy: &Proxy, nodes: Arc<Mutex<Nodes>>) -> Server {
    let own = proxy.address().to_string();
    Server::start(netns, HTTP_PORT, move |_, to| {
        let mut nodes = lock(&nodes);
        nodes.probes += 1;
        let is_here = !nodes.withdrawn && fastrand::bool();
        drop(nodes);
        let pod = if is_here { &own } else { SUCCESSOR };
        answer(to, 200, &format!("Pod-IPv4: {pod}\r\n"), "")
    })
}
