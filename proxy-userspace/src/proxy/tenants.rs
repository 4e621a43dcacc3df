//! Holds a plan to the rules of a gateway that teams share, by the cluster's Pods as they are now.

use std::{
    collections::HashSet,
    net::IpAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::time::timeout;
use tracing::warn;

use crate::{
    datapath::Plan,
    k8s::pod_addresses::PodAddresses,
    model::{
        settings::Config,
        tenancy::{PodNetworks, Tenancy, Veto},
    },
};

/// How long the first config waits for the list of Pods.
const FIRST_LIST: Duration = Duration::from_secs(5);

/// It follows the Pods from the first config that needs them. Outside a cluster it holds `None`.
#[derive(Default)]
pub struct Tenants(OnceLock<Option<Arc<PodAddresses>>>);

impl Tenants {
    pub async fn prepare(&self, config: &Config) {
        if config.tenancy.is_none() || self.0.get().is_some() {
            return;
        }
        let pods = PodAddresses::follow_in_cluster()
            .inspect_err(|cause| warn!("cannot follow the Pods' addresses: {cause}"));
        if let Some(pods) = self.0.get_or_init(|| pods.ok())
            && timeout(FIRST_LIST, pods.listed()).await.is_err()
        {
            warn!("the Pods are not listed yet, so the config's own lists apply meanwhile");
        }
    }

    /// Grows whenever [`Self::restrict`] might give another result.
    pub fn changes(&self) -> u64 {
        self.pods().map_or(0, PodAddresses::changes)
    }

    /// `denied` has the addresses of the names in `deniedTargets`.
    pub fn restrict(&self, plan: &mut Plan, tenancy: &Tenancy, denied: &HashSet<IpAddr>) {
        let pods = self.pods().and_then(PodAddresses::networks);
        if let Some(pods) = &pods {
            admit_pods(plan, pods);
        }
        let pods = pods.unwrap_or_default();
        for planned in &mut plan.services {
            let judge = |address: &IpAddr| {
                let veto = match denied.contains(address) {
                    true => Veto::Denied,
                    false => (tenancy.judge(&planned.service.target, *address, &pods)).err()?,
                };
                Some(format!("{address} {veto}"))
            };
            // One address that may be no target discredits the whole answer.
            if let Some(cause) = planned.addresses.iter().flatten().find_map(judge) {
                planned.addresses = Err(cause);
            }
        }
    }

    fn pods(&self) -> Option<&PodAddresses> {
        self.0.get()?.as_deref()
    }
}

fn admit_pods(plan: &mut Plan, pods: &PodNetworks) {
    let services = || plan.services.iter().map(|planned| &planned.service);
    let rations = pods.rations(services());
    let lists = Vec::from_iter(services().map(|service| {
        let networks = &service.clients.as_ref()?.networks;
        let most = rations.get(service.namespace()).unwrap_or(&usize::MAX);
        let of_pods = pods.admitted_by(service).flatten().take(*most);
        Some(networks.iter().chain(of_pods).copied().collect())
    }));
    for (planned, list) in plan.services.iter_mut().zip(lists) {
        if list.is_some() {
            planned.service.allow_from = list;
        }
    }
    plan.known_clients.clone_from(&pods.all);
}
