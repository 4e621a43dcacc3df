//! The simulated cluster's addresses and objects. Nodes and Pods are padded to a likely size.

use std::net::{IpAddr, Ipv4Addr};

use serde_json::{Value, json};

pub const NAMESPACE: &str = "egress";
/// The name of the proxy's Pod.
pub const PROXY: &str = "proxy";
/// One host has all of these addresses: witnesses in the lower half, ClusterIPs in the upper.
pub const NETWORK: &str = "10.83.128.0/17";
const FIRST_WITNESS: u32 = Ipv4Addr::new(10, 83, 128, 1).to_bits();
const FIRST_CLUSTER_IP: u32 = Ipv4Addr::new(10, 83, 192, 1).to_bits();
/// The Pod that takes over. Nothing dials it.
pub const SUCCESSOR: &str = "10.82.255.1";

pub fn node_name(n: u32) -> String {
    format!("node-{n}")
}

pub fn node_at(witness: IpAddr) -> u32 {
    match witness {
        IpAddr::V4(address) => address.to_bits() - FIRST_WITNESS,
        IpAddr::V6(_) => unreachable!("the witnesses listen on IPv4"),
    }
}

pub fn cluster_ip(n: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(FIRST_CLUSTER_IP + n)
}

fn padding(entries: usize) -> Value {
    let entry = |n| json!({"names": [format!("{n:0>90}")], "sizeBytes": n});
    (0..entries).map(entry).collect()
}

fn ready() -> Value {
    json!([{"type": "Ready", "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}])
}

/// About 6 kB.
pub fn node(n: u32) -> Value {
    json!({
        "metadata": {"name": node_name(n), "labels": {"kubernetes.io/os": "linux"}},
        "status": {"conditions": ready(), "images": padding(50)},
    })
}

/// About 3 kB.
pub fn witness(n: u32) -> Value {
    let address = Ipv4Addr::from_bits(FIRST_WITNESS + n);
    json!({
        "metadata": {"name": format!("witness-{n}"), "managedFields": padding(24)},
        "spec": {"nodeName": node_name(n)},
        "status": {"phase": "Running", "conditions": ready(), "podIPs": [{"ip": address}]},
    })
}

pub fn daemon_set() -> Value {
    json!({
        "metadata": {"name": "witness"},
        "spec": {
            "selector": {"matchLabels": {"app": "witness"}},
            "template": {"spec": {"nodeSelector": {"kubernetes.io/os": "linux"}}},
        },
    })
}

pub fn service(name: &str, cluster_ip: Ipv4Addr) -> Value {
    json!({
        "metadata": {"name": name},
        "spec": {"clusterIPs": [cluster_ip], "ports": [{"name": "http"}]},
    })
}

/// The slice of a Service that has the proxy and its successor.
pub fn slice(service: &str, proxy: IpAddr, is_ready: bool) -> Value {
    let conditions = json!({"ready": is_ready, "serving": true, "terminating": !is_ready});
    json!({
        "metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "ports": [{"name": "http"}],
        "endpoints": [
            {"addresses": [proxy], "conditions": conditions},
            {"addresses": [SUCCESSOR], "conditions": {"ready": true}},
        ],
    })
}
