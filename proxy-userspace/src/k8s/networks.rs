//! What the API shows of the cluster's own networks: those of its nodes and its Services.

use std::{collections::HashMap, net::IpAddr, time::Duration};

use ipnet::IpNet;
use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{
    Api, Client, Resource,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde::Deserialize;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::addresses;
use crate::{model::tenancy::Networks, net::outage::Outage};

/// ServiceCIDRs hardly ever change, and an older API server has none to watch.
const POLL: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(2);
const TIME_LIMIT: Duration = Duration::from_secs(15);

/// Where the API shows no range for some ClusterIPs, the smallest network around them stands for
/// it. Such a range has at most 20 bits, so addresses that are further apart are of two ranges.
pub fn service_ranges(shown: &[IpNet], cluster_ips: impl Iterator<Item = IpAddr>) -> Networks {
    let mut inferred: HashMap<IpNet, IpNet> = HashMap::new();
    for address in cluster_ips.filter(|address| !shown.iter().any(|range| range.contains(address)))
    {
        let host = IpNet::from(address);
        let widest = IpNet::new_assert(address, host.prefix_len() - 20).trunc();
        let range = inferred.entry(widest).or_insert(host);
        while !range.contains(&address) {
            *range = range.supernet().unwrap_or(widest);
        }
    }
    shown.iter().chain(inferred.values()).copied().collect()
}

pub async fn list_service_cidrs(client: Client) -> kube::Result<Vec<IpNet>> {
    let kind = GroupVersionKind::gvk("networking.k8s.io", "v1", "ServiceCIDR");
    let api = Api::<DynamicObject>::all_with(client, &ApiResource::from_gvk(&kind));
    let objects = match api.list(&Default::default()).await {
        // Kubernetes serves them from 1.33 on.
        Err(kube::Error::Api(status)) if status.code == 404 => Vec::new(),
        listed => listed?.items,
    };
    let lists = objects.iter().map(|object| &object.data["spec"]["cidrs"]);
    let texts = lists.filter_map(|list| list.as_array()).flatten();
    Ok((texts.filter_map(|text| text.as_str()?.parse().ok())).collect())
}

/// Sends each list, and runs until it is dropped.
pub async fn poll_service_cidrs(client: Client, sender: watch::Sender<Vec<IpNet>>) {
    let mut outage = Outage::of("list the ServiceCIDRs".into(), "the last list stands");
    loop {
        let listed = match timeout(TIME_LIMIT, list_service_cidrs(client.clone())).await {
            Ok(listed) => listed.map_err(|cause| cause.to_string()),
            Err(_) => Err("the API server does not answer".into()),
        };
        match listed {
            Ok(cidrs) => {
                sender.send_replace(cidrs);
                outage.worked();
                sleep(POLL).await;
            }
            Err(cause) => {
                outage.failed(&cause);
                sleep(RETRY).await;
            }
        }
    }
}

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Node)]
pub struct NodeAddresses {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

impl NodeAddresses {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        addresses::parse(self.status.addresses.iter().map(|entry| &entry.address))
    }

    pub fn pod_ranges(&self) -> impl Iterator<Item = IpNet> {
        (self.spec.pod_cidrs.iter()).filter_map(|text| text.parse().ok())
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Spec {
    #[serde(default, rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Status {
    #[serde(default)]
    addresses: Vec<Address>,
}

#[derive(Clone, Debug, Deserialize)]
struct Address {
    address: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cluster_ips_with_no_range_shown_get_the_smallest_networks_around_them() {
        let texts = ["10.96.0.1", "10.96.3.9", "172.20.0.1", "fd00::1", "fd00::f"];
        let shown = ["172.20.0.0/16".parse().unwrap()];
        let ranges = service_ranges(&shown, texts.iter().map(|text| text.parse().unwrap()));
        let ranges = Vec::from_iter(ranges.as_slice().iter().map(IpNet::to_string));
        assert_eq!(ranges, ["10.96.0.0/22", "172.20.0.0/16", "fd00::/124"]);
    }
}
