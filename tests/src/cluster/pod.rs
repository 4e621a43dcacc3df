//! A running Pod, and the way into its network namespace.

use std::{
    fs,
    net::{IpAddr, SocketAddr, TcpStream},
    ops::Deref,
    time::Duration,
};

use serde_json::Value;

use super::Node;
use crate::Netns;

/// A Pod as it was when it was looked up. All of [`Netns`] works on it.
#[derive(Clone)]
pub struct Pod {
    pub name: String,
    /// As in `n1`.
    pub node: String,
    /// The API's object.
    pub object: Value,
    address: IpAddr,
    netns: Netns,
}

impl Pod {
    /// `None` unless it runs, on a node that is on.
    pub(super) fn find(object: Value, nodes: &[Node]) -> Option<Self> {
        if object["status"]["phase"] != "Running" {
            return None;
        }
        let address = object["status"]["podIP"].as_str()?.parse().ok()?;
        let node = nodes
            .iter()
            .find(|node| object["spec"]["nodeName"] == node.name())?;
        Some(Self {
            name: object["metadata"]["name"].as_str()?.to_owned(),
            node: node.name().to_owned(),
            netns: node.netns_with(address)?,
            address,
            object,
        })
    }

    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// One for each of the cluster's families.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let entries = self.object["status"]["podIPs"].as_array().into_iter();
        let parse = |entry: &Value| entry["ip"].as_str()?.parse().ok();
        entries.flatten().filter_map(parse).collect()
    }

    /// A port at its address.
    pub fn at(&self, port: u16) -> SocketAddr {
        (self.address, port).into()
    }

    pub fn is_ready(&self) -> bool {
        let conditions = self.object["status"]["conditions"].as_array();
        let mut conditions = conditions.into_iter().flatten();
        conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
    }

    pub fn is_terminating(&self) -> bool {
        self.object["metadata"]["deletionTimestamp"].is_string()
    }

    /// The id of the one process of this name in its network namespace.
    #[track_caller]
    pub fn process(&self, name: &str) -> i32 {
        *self.processes(name).first().expect("the Pod's process")
    }

    /// On the host's network there may be several.
    pub fn processes(&self, name: &str) -> Vec<i32> {
        let netns = self.run(|| fs::read_link("/proc/thread-self/ns/net").expect("its namespace"));
        let entries = fs::read_dir("/proc").expect("list the processes").flatten();
        let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let is_it = |id: &i32| {
            fs::read_link(format!("/proc/{id}/ns/net")).is_ok_and(|link| link == netns)
                && fs::read_to_string(format!("/proc/{id}/comm"))
                    .is_ok_and(|comm| comm.trim_end() == name)
        };
        ids.filter(is_it).collect()
    }

    /// Whether a connection from it is accepted at the first try.
    pub fn reaches(&self, to: SocketAddr) -> bool {
        self.run(|| TcpStream::connect_timeout(&to, Duration::from_millis(500)).is_ok())
    }
}

/// The statuses of all of a Pod's containers, native sidecars included.
pub(super) fn container_statuses(pod: &Value) -> impl Iterator<Item = &Value> {
    let lists = ["initContainerStatuses", "containerStatuses"].into_iter();
    lists
        .filter_map(|key| pod["status"][key].as_array())
        .flatten()
}

impl Deref for Pod {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.netns
    }
}
