//! What a group's owner allows, and whether a team's Service keeps to it.

use std::net::IpAddr;

use ipnet::IpNet;

use super::request::{Group, kind_of};
use crate::{
    model::{
        Target,
        settings::Service,
        tenancy::{PodNetworks, TargetRule, Veto},
    },
    operator::api::{Grant, GroupType, NotReady},
};

/// Whether an entry of `allowedTargets` names addresses of the cluster that it covers. A network
/// such as 10.0.0.0/8 is meant for what surrounds the cluster, and a name outside the cluster's
/// domain can be pointed anywhere by whoever owns it.
pub fn names_the_inside(rule: &TargetRule, cluster_domain: &str) -> bool {
    match rule {
        TargetRule::Network(IpNet::V4(network)) => network.prefix_len() >= 12,
        TargetRule::Network(IpNet::V6(network)) => network.prefix_len() >= 48,
        TargetRule::Name(name) | TargetRule::Domain(name) => {
            let ends_in = |domain| format!(".{name}").ends_with(&format!(".{domain}"));
            ends_in("svc") || ends_in(cluster_domain)
        }
    }
}

/// What a team reads when a target is refused. `subject` begins the sentence.
pub fn refusal(subject: impl std::fmt::Display, veto: Veto, group: &str) -> NotReady {
    let (reason, cure) = match veto {
        Veto::Untranslated => (
            "TargetUnreachable",
            format!("ProxyGroup {group} has hostNetwork, so use another group"),
        ),
        Veto::Denied => (
            "TargetNotAllowed",
            format!("the owner of ProxyGroup {group} can take it off spec.deniedTargets"),
        ),
        Veto::NotAllowed | Veto::Metadata | Veto::Internal => (
            "TargetNotAllowed",
            format!("the owner of ProxyGroup {group} can add it to spec.allowedTargets"),
        ),
    };
    NotReady::new(reason, format!("{subject} {veto}; {cure}"))
}

impl Group {
    /// Holds an entry to this group's limits, or says why the group does not take it.
    pub fn admit(&self, mut service: Service, pods: &PodNetworks) -> Result<Service, NotReady> {
        self.check_fit(&service)?;
        self.check_namespace(service.namespace())?;
        self.check_grants(
            service.namespace(),
            service.via.as_ref(),
            &service.source_addresses,
        )?;
        self.check_floating(&service)?;
        service.allowed_targets = self.allowed_networks(&service.target);
        let target = &service.target;
        (self.check_target(&service, pods)).map_err(|veto| refusal(target, veto, &self.name))?;
        if matches!(target, Target::Address(address) if self.addresses.contains(address)) {
            let why = format!(
                "{target} is the address of a proxy of ProxyGroup {}",
                self.name
            );
            return Err(NotReady::new("TargetNotAllowed", why));
        }
        let caps = [service.max_connections, self.max_connections];
        service.max_connections = caps.into_iter().flatten().min();
        Ok(service)
    }

    fn check_fit(&self, service: &Service) -> Result<(), NotReady> {
        let (group, kind) = (&self.name, kind_of(service.name.as_str()));
        let why = if self.kind != kind {
            let (has, needs) = (self.kind.as_str(), kind.as_str());
            format!("ProxyGroup {group} is of type {has}, not {needs}")
        } else if kind == GroupType::Ingress && service.allow_from.is_some() && !self.sees_clients {
            format!(
                "allowFrom would see only the nodes' addresses, since ProxyGroup {group} lacks \
                 service.externalTrafficPolicy: Local"
            )
        } else {
            return Ok(());
        };
        Err(NotReady::new("GroupUnfit", why))
    }

    pub fn check_namespace(&self, namespace: &str) -> Result<(), NotReady> {
        let group = &self.name;
        let why = match &self.allowed_namespaces {
            Some(allowed) if !allowed.iter().any(|name| name == namespace) => format!(
                "namespace {namespace} is not in the allowedNamespaces of ProxyGroup {group}"
            ),
            None if self.kind == GroupType::Ingress => format!(
                "ProxyGroup {group} publishes nothing until its owner sets spec.allowedNamespaces"
            ),
            _ => return Ok(()),
        };
        Err(NotReady::new("NamespaceNotAllowed", why))
    }

    pub fn check_grants(
        &self,
        namespace: &str,
        via: Option<&String>,
        sources: &[IpAddr],
    ) -> Result<(), NotReady> {
        let is_ours = |grant: &&Grant| grant.namespaces.iter().any(|name| name == namespace);
        let grants = || self.grants.iter().filter(is_ours);
        let has_via = |via: &&String| grants().any(|grant| grant.via.contains(via));
        let has_source = |source: &&IpAddr| {
            let mut given = grants().flat_map(|grant| &grant.source_addresses);
            given.any(|text| text.parse() == Ok(**source))
        };
        let via = via.filter(|via| !has_via(via));
        let source = sources.iter().find(|source| !has_source(source));
        let (what, field) = match (via, source) {
            (Some(via), _) => (format!("via {via}"), "via"),
            (None, Some(source)) => (format!("sourceAddress {source}"), "sourceAddresses"),
            (None, None) => return Ok(()),
        };
        let why = format!(
            "ProxyGroup {} does not grant {what} to namespace {namespace}; its owner can add an \
             entry with these `namespaces` and `{field}` to spec.grants",
            self.name
        );
        Err(NotReady::new("NotGranted", why))
    }

    /// The floating addresses in its config.
    pub fn configured_addresses(&self) -> &[IpAddr] {
        (self.base.floating.as_ref()).map_or(&[], |block| &block.addresses)
    }

    /// Whether its config takes wrapped packets.
    pub fn has_tunnel(&self) -> bool {
        self.base.policies.is_some()
    }

    /// The floating addresses that flows may leave from.
    fn usable_addresses(&self) -> &[IpAddr] {
        match &self.floating_addresses[..] {
            [] => self.configured_addresses(),
            wanted => wanted,
        }
    }

    /// For a group with floating addresses.
    pub fn check_sources(&self, sources: &[IpAddr]) -> Result<(), NotReady> {
        let (group, floating) = (&self.name, self.usable_addresses());
        let Some(source) = sources.iter().find(|source| !floating.contains(source)) else {
            return Ok(());
        };
        let why = format!("sourceAddress {source} is not in spec.addresses of ProxyGroup {group}");
        Err(NotReady::new("GroupUnfit", why))
    }

    /// For each of these faults, a gateway with floating addresses would refuse the whole config.
    pub fn check_floating(&self, service: &Service) -> Result<(), NotReady> {
        let (group, configured) = (&self.name, self.configured_addresses());
        let floating = self.usable_addresses();
        if floating.is_empty() {
            return Ok(());
        }
        self.check_sources(&service.source_addresses)?;
        let Target::Address(target) = service.target else {
            return Ok(());
        };
        if configured.contains(&target) {
            let why = format!("{target} is a floating address of ProxyGroup {group}");
            Err(NotReady::new("TargetNotAllowed", why))
        } else if floating
            .iter()
            .all(|address| address.is_ipv4() != target.is_ipv4())
        {
            let why =
                format!("spec.addresses of ProxyGroup {group} has none of the family of {target}");
            Err(NotReady::new("GroupUnfit", why))
        } else {
            Ok(())
        }
    }

    /// The networks that the target must lie in. A name that is allowed may lead anywhere.
    fn allowed_networks(&self, target: &Target) -> Option<Vec<IpNet>> {
        let rules = self.allowed_targets.as_ref()?;
        let networks = rules.iter().filter_map(TargetRule::network);
        (!rules.iter().any(|rule| rule.names(target))).then(|| networks.collect())
    }

    /// The proxies judge each answer to a name.
    fn check_target(&self, service: &Service, pods: &PodNetworks) -> Result<(), Veto> {
        let (target, tenancy) = (&service.target, self.base.tenancy.as_ref());
        let mut denied = tenancy.iter().flat_map(|tenancy| &tenancy.denied_targets);
        match *target {
            Target::Address(address) if !service.allows_target(address) => Err(Veto::NotAllowed),
            Target::Address(address) => {
                tenancy.map_or(Ok(()), |tenancy| tenancy.judge(target, address, pods))
            }
            Target::Name(_) if denied.any(|rule| rule.names(target)) => Err(Veto::Denied),
            Target::Name(_) if service.allowed_targets == Some(Vec::new()) => Err(Veto::NotAllowed),
            Target::Name(_) => Ok(()),
        }
    }
}
