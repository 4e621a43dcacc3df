//! A group's part: which proxy takes the connection, from which address it leaves, and what the
//! proxies refuse.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{
    Proxy, Reason, Route,
    facts::{Facts, Proxies, node_of},
    why_not_ready,
};
use crate::{
    config,
    datapath::Attempt,
    k8s::addresses,
    model::{
        Family, Target,
        floating::Role,
        forbidden,
        settings::{Config, check_target, first_of_each_family},
        status::{ServiceStatus, Status},
        tenancy::{TargetRule, Tenancy, Veto},
    },
    operator::{
        api::{AnyPolicy, FloatingAddress, ProxyGroup, ProxyGroupStatus},
        proxies,
    },
};

pub struct Carrier<'a> {
    name: &'a str,
    facts: &'a Facts,
    group: Option<&'a ProxyGroup>,
    proxies: Option<&'a Proxies>,
}

impl<'a> Carrier<'a> {
    pub fn of(facts: &'a Facts, name: &'a str) -> Self {
        Self {
            name,
            facts,
            group: facts.group(name),
            proxies: facts.proxies.get(name),
        }
    }

    /// `applies` says why the Pod wraps the flow.
    pub fn carry_policy(
        &self,
        applies: String,
        policy: AnyPolicy<'_>,
        number: u16,
        attempt: Attempt<'_>,
    ) -> Route {
        let (name, shown) = (
            self.name,
            policy.status.and_then(|status| status.source.as_ref()),
        );
        let sources = self.sources(&policy.spec.source_address, shown);
        let knows_sources = !sources.is_empty();
        let sources = of_family(&sources, attempt.address.as_slice());
        let conditions = policy.status.map_or(&[][..], |status| &status.conditions);
        let (reason, cause) = if let Some(address) = attempt.address
            && sources.is_empty()
            && knows_sources
        {
            let cause = format!("it has no {} source address", Family::of(address));
            (Reason::NoSourceAddress, cause)
        } else if let Some(veto) = self.veto(number, attempt) {
            let cause = format!("ProxyGroup {name} refuses the address, which {veto}");
            (Reason::TargetNotAllowed, cause)
        } else if let Some(("NoProxies", cause)) = why_not_ready(conditions) {
            (Reason::NoProxies, cause.to_owned())
        } else if self.has_no_owner() {
            let cause = format!("no proxy of ProxyGroup {name} owns its addresses");
            (Reason::NoProxies, cause)
        } else {
            return self.carry(Route::new(Reason::Policy, applies), sources);
        };
        Route::new(reason, format!("{applies}, but {cause}"))
    }

    /// Names the proxies of a route that they carry.
    pub fn carry(&self, mut route: Route, sources: Vec<IpAddr>) -> Route {
        route.sources = sources;
        if self.floating().is_empty() {
            let is_ready =
                |pod: &&Pod| proxies::is_ready(pod) && pod.metadata.deletion_timestamp.is_none();
            let pods = self.pods().map(|(pod, _)| pod);
            route.proxies = pods.filter(is_ready).map(proxy).collect();
            return route;
        }
        // The group's status names only the owner's node, and may lag.
        let on_node = |node: &String| {
            let pod = self.pods().find(|(pod, _)| node_of(pod) == Some(node));
            Proxy {
                pod: pod.map(|(pod, _)| pod.name_any()),
                node: Some(node.clone()),
            }
        };
        let listed = || self.floating()[0].node.as_ref().map(on_node);
        let owner = self.in_role(Role::Owner).map(|(pod, _)| proxy(pod));
        route.proxies = Vec::from_iter(owner.or_else(listed));
        if let Some((pod, status)) = self.in_role(Role::Standby) {
            route.standby = Some(proxy(pod));
            if status.floating.iter().any(|floating| !floating.in_sync) {
                let note = "the standby does not have all of the owner's flows yet";
                route.notes.push(note.into());
            }
        }
        route
    }

    /// The addresses that targets may see, given a resource's `sourceAddress` and `status.source`.
    pub fn sources(&self, chosen: &Option<String>, shown: Option<&String>) -> Vec<IpAddr> {
        let floating = self.floating().iter().map(|floating| &floating.address);
        let floating = Vec::from_iter(addresses::parse(floating));
        let own = self.status().into_iter();
        match chosen {
            Some(_) => addresses::parse(chosen).collect(),
            None if self.group.is_none() => {
                let texts = shown.into_iter().flat_map(|list| list.split(','));
                texts.flat_map(|text| text.trim().parse()).collect()
            }
            None if !floating.is_empty() => first_of_each_family(&floating).collect(),
            None => addresses::parse(own.flat_map(|status| &status.source_addresses)).collect(),
        }
    }

    /// What the proxies that would carry a Service say of it.
    pub fn reports(&self, service: &str) -> Vec<&'a ServiceStatus> {
        let statuses = match self.in_role(Role::Owner) {
            Some((_, owner)) => vec![owner],
            None => self.pods().filter_map(|(_, said)| said.as_ref()).collect(),
        };
        let services = statuses.into_iter().flat_map(|status| &status.services);
        (services.filter(|report| report.name.as_str() == service)).collect()
    }

    /// Why the proxies refuse a policy's destination, as the end of a sentence about it.
    fn veto(&self, number: u16, attempt: Attempt<'_>) -> Option<String> {
        let (address, tenancy, pods) = (attempt.address?, self.tenancy(), &self.facts.pod_networks);
        let floating = self.config().and_then(|config| config.floating.as_ref());
        let members = floating.into_iter().flat_map(|floating| &floating.members);
        // The proxies look these names up, and refuse their addresses.
        let is_denied =
            |name: &str| (tenancy.denied_targets).contains(&TargetRule::Name(name.into()));
        if attempt.name.is_some_and(is_denied) {
            return Some(Veto::Denied.to_string());
        }
        if forbidden::destinations(&tenancy, pods, members.copied()).contains(address) {
            let judged = tenancy.judge(&Target::Address(address), address, pods);
            return Some(match (judged, check_target(address)) {
                (Err(veto), _) => veto.to_string(),
                (_, Err(fault)) => format!("is {fault}"),
                _ => "is a proxy's own".into(),
            });
        }
        let mut policies = self.config()?.policies().iter();
        let policy = policies.find(|policy| policy.number.get() == number)?;
        let mut allowed = policy.allowed_targets.as_ref()?.iter();
        (!allowed.any(|network| network.contains(&address))).then(|| Veto::NotAllowed.to_string())
    }

    /// That of the proxies' config, or else the part of it that the group's spec shows.
    fn tenancy(&self) -> Tenancy {
        let rules = |texts: &[String]| {
            Vec::from_iter(texts.iter().filter_map(|text| config::target_rule(text)))
        };
        let of_spec = |group: &ProxyGroup| Tenancy {
            denied_targets: rules(&group.spec.denied_targets),
            internal_targets: rules(group.spec.allowed_targets.as_deref().unwrap_or_default()),
            ..Tenancy::default()
        };
        let configured = self.config().and_then(|config| config.tenancy.clone());
        (configured.or_else(|| self.group.map(of_spec))).unwrap_or_default()
    }

    fn has_no_owner(&self) -> bool {
        let is_unowned = |floating: &FloatingAddress| floating.node.is_none();
        self.floating().iter().any(is_unowned) && self.in_role(Role::Owner).is_none()
    }

    fn in_role(&self, role: Role) -> Option<(&'a Pod, &'a Status)> {
        let mut answered = (self.pods()).filter_map(|(pod, status)| Some((pod, status.as_ref()?)));
        answered.find(|(_, status)| status.floating.iter().any(|own| own.role == role))
    }

    fn pods(&self) -> impl Iterator<Item = &'a (Pod, Option<Status>)> + use<'a> {
        self.proxies.into_iter().flat_map(|proxies| &proxies.pods)
    }

    fn config(&self) -> Option<&'a Config> {
        self.proxies?.config.as_ref()
    }

    fn status(&self) -> Option<&'a ProxyGroupStatus> {
        self.group?.status.as_ref()
    }

    fn floating(&self) -> &'a [FloatingAddress] {
        self.status().map_or(&[], |status| &status.addresses)
    }
}

/// The sources that can reach one of the targets. With no target known, that is all of them.
pub fn of_family(sources: &[IpAddr], targets: &[IpAddr]) -> Vec<IpAddr> {
    let fits = |source: &IpAddr| {
        targets.is_empty() || (targets.iter()).any(|target| target.is_ipv4() == source.is_ipv4())
    };
    sources.iter().copied().filter(fits).collect()
}

fn proxy(pod: &Pod) -> Proxy {
    Proxy {
        pod: Some(pod.name_any()),
        node: node_of(pod).map(str::to_owned),
    }
}
