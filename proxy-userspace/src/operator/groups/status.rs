//! A group's status, as a function of what a reconcile has found.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::ResourceExt;

use super::{
    api_server::Access,
    floating,
    reports::Reports,
    roll::{Drift, Health, Member, Step},
};
use crate::operator::{
    api::{Condition, NotReady, ProxyGroup, ProxyGroupStatus},
    external, names, proxies,
};

pub struct Observed<'a> {
    /// An error leaves the workload and its Pods as they are.
    pub outcome: Result<Step, NotReady>,
    pub desired: u32,
    pub pods: &'a [Arc<Pod>],
    pub members: &'a [Member],
    pub reports: &'a Reports,
    /// Of a group of type `kube-apiserver`.
    pub access: Option<Access>,
    /// Why its `spec.addresses` are not in its config.
    pub withheld: Option<NotReady>,
}

impl Observed<'_> {
    pub fn status(&self, group: &ProxyGroup, namespace: &str, now: Timestamp) -> ProxyGroupStatus {
        let count = |wanted: &dyn Fn(&Pod) -> bool| {
            let pods = self.pods.iter().filter(|pod| wanted(pod));
            let staying = pods.filter(|pod| pod.metadata.deletion_timestamp.is_none());
            staying.count() as i32
        };
        let is_updated = |member: &&Member| {
            member.drift == Drift::None
                && !matches!(member.health, Health::Leaving | Health::Restarting)
        };
        let ready_replicas = count(&proxies::is_ready);
        let before = group
            .status
            .as_ref()
            .map_or(&[][..], |status| &status.conditions);
        let generation = group.metadata.generation;
        let conditions = self.conditions(group, ready_replicas);
        let access = self.access.clone().unwrap_or_default();
        let configured = self.reports.floating_addresses();
        ProxyGroupStatus {
            observed_generation: generation,
            conditions: Condition::stamped(conditions, before, generation, now),
            namespace: Some(namespace.to_owned()),
            selector: Some(names::selector_text(&group.name_any())),
            desired_replicas: self.desired as i32,
            replicas: count(&|_| true),
            ready_replicas,
            updated_replicas: self.members.iter().filter(is_updated).count() as i32,
            config_hash: self
                .reports
                .config
                .as_ref()
                .map(|config| config.hash.clone()),
            configured_replicas: count(&|pod| self.reports.has_config(pod)),
            addresses: floating::addresses(configured, &self.reports.floating, self.pods),
            source_addresses: self.source_addresses(),
            url: access.url,
            ca_bundle: access.ca_bundle,
            server_name: access.server_name,
        }
    }

    fn conditions(&self, group: &ProxyGroup, ready: i32) -> [Condition; 3] {
        let serving = format!("{ready} of {} proxies are ready", self.desired);
        let unaddressed = self.access.as_ref().filter(|access| access.url.is_none());
        let unaddressed = unaddressed.map(|_| {
            (
                "AwaitingAddress",
                external::no_address_message(&group.name_any()),
            )
        });
        let (said, words) = (&self.reports.floating, |why: NotReady| {
            (why.reason, why.message)
        });
        let outage = floating::outage(self.reports.floating_addresses(), said);
        let lack = (self.withheld.clone())
            .or_else(|| floating::shortfall(&group.spec.floating_addresses(), said, ready))
            .or_else(|| group.spec.lack());
        // With no proxy ready, what holds the Pods back is the cause to name.
        let (reason, message) = (outage.filter(|_| ready > 0).map(words))
            .or_else(|| self.shortfall(ready))
            .or(unaddressed)
            .or(lack.map(words))
            .unwrap_or(("Ready", serving.clone()));
        [
            Condition::new(Condition::READY, reason == "Ready", reason, message),
            match &self.outcome {
                Ok(_) => Condition::new("Accepted", true, "Accepted", ""),
                Err(why) => Condition::new("Accepted", false, why.reason, &why.message),
            },
            match ready {
                0 => Condition::new("Available", false, "NoProxyReady", serving),
                _ => Condition::new("Available", true, "Serving", serving),
            },
        ]
    }

    fn shortfall(&self, ready: i32) -> Option<(&'static str, String)> {
        let find =
            |wanted: &dyn Fn(&Member) -> bool| self.members.iter().find(|member| wanted(member));
        Some(match &self.outcome {
            Err(not_ready) => (not_ready.reason, not_ready.message.clone()),
            Ok(Step::Stalled(why)) => ("Stalled", why.clone()),
            Ok(Step::Wait(why)) => ("Progressing", why.clone()),
            Ok(Step::Upgrade(pod)) => ("Progressing", format!("Pod {pod} gets its new image")),
            Ok(Step::Replace(pod)) => ("Progressing", format!("Pod {pod} is draining")),
            Ok(Step::Done) if ready == 0 => ("NoProxyReady", "no proxy is ready".into()),
            Ok(Step::Done) => match find(&|member| member.health == Health::Lost) {
                Some(Member { name, .. }) => {
                    ("Stalled", format!("the node of Pod {name} does not report"))
                }
                None => {
                    let name = &find(&|member| !member.is_within(self.desired))?.name;
                    ("Progressing", format!("Pod {name} has yet to go"))
                }
            },
        })
    }

    /// A draining Pod's are among them, since its connections still leave from there.
    fn source_addresses(&self) -> Vec<String> {
        if let floating @ [_, ..] = self.reports.floating_addresses() {
            return floating.iter().map(IpAddr::to_string).collect();
        }
        let addresses: BTreeSet<IpAddr> = (self.pods.iter())
            .filter_map(|pod| pod.status.as_ref())
            .filter(|status| !matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")))
            .flat_map(|status| status.pod_ips.iter().flatten())
            .filter_map(|entry| entry.ip.parse().ok())
            .collect();
        addresses.iter().map(IpAddr::to_string).collect()
    }
}
