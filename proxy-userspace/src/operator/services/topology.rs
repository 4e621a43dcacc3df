//! The cluster's own addresses, but for those of its Pods, which each proxy follows itself.

use ipnet::IpNet;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Api, runtime::watcher};
use tokio::{sync::watch, task::JoinSet};

use crate::{
    k8s::{
        addresses::parse as addresses,
        networks::{NodeAddresses, poll_service_cidrs, service_ranges},
    },
    model::tenancy::Networks,
    operator::{Context, cache::Cache},
};

#[derive(Clone, Debug, Default)]
pub struct Topology {
    pub nodes: Networks,
    pub cluster_ips: Networks,
    /// Those two, the nodes' Pod ranges, the API servers, and what the installation adds.
    pub all: Networks,
}

/// What a [`Topology`] is read from.
pub struct Sources {
    nodes: Cache<NodeAddresses>,
    api_servers: Cache<EndpointSlice>,
    service_cidrs: watch::Receiver<Vec<IpNet>>,
    _poll: JoinSet<()>,
}

impl Sources {
    /// Returns once each has been read.
    pub async fn start(context: &Context) -> Self {
        let kube = &context.kube;
        let (sender, mut service_cidrs) = watch::channel(Vec::new());
        let _poll = JoinSet::from_iter([poll_service_cidrs(kube.client.clone(), sender)]);
        let slices = Api::namespaced(kube.client.clone(), "default");
        let only = watcher::Config::default().fields("metadata.name=kubernetes");
        let (nodes, api_servers, _) = tokio::join!(
            Cache::everywhere(kube),
            Cache::start(kube, slices, only),
            service_cidrs.changed(),
        );
        Self {
            nodes,
            api_servers,
            service_cidrs,
            _poll,
        }
    }

    pub fn read(&self, context: &Context) -> Topology {
        let (nodes, services) = (self.nodes.all(), context.services.all());
        let specs = services.iter().flat_map(|service| &service.spec);
        let cluster_ips = addresses(specs.flat_map(|spec| spec.cluster_ips.iter().flatten()));
        let cluster_ips = service_ranges(&self.service_cidrs.borrow(), cluster_ips);
        let slices = self.api_servers.all();
        let endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
        let api_servers = addresses(endpoints.flat_map(|endpoint| &endpoint.addresses));
        let pod_ranges = nodes.iter().flat_map(|node| node.pod_ranges());
        let nodes: Networks = nodes.iter().flat_map(|node| node.addresses()).collect();
        let lists = [
            nodes.as_slice(),
            cluster_ips.as_slice(),
            &context.settings.cluster_cidrs,
        ];
        let others = pod_ranges.chain(api_servers.map(IpNet::from));
        Topology {
            all: lists.concat().into_iter().chain(others).collect(),
            nodes,
            cluster_ips,
        }
    }
}
