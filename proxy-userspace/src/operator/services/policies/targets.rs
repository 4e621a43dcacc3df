//! Holds a policy's `to` to its group's limits, and works out what the proxies hold its flows to.
//!
//! A CIDR that merely contains the cluster's networks or denied ones is accepted. The agents capture
//! none of the first, and the proxies refuse both.

use ipnet::IpNet;

use super::request::Wish;
use crate::{
    model::{
        Target,
        capture::To,
        settings::check_target,
        tenancy::{Networks, PodNetworks, TargetRule, Veto},
    },
    operator::{
        api::NotReady,
        services::{limits::refusal, request::Group},
    },
};

pub struct Limits<'a> {
    group: &'a Group,
    /// The networks among its `allowedTargets`, if it has such a list.
    allowed: Option<Networks>,
    denied: Networks,
    /// Those, and the cluster's own.
    unreachable: Networks,
}

impl<'a> Limits<'a> {
    pub fn of(group: &'a Group) -> Self {
        let networks = |rules: &[TargetRule]| {
            Networks::from_iter(rules.iter().filter_map(TargetRule::network))
        };
        let tenancy = group.base.tenancy.clone().unwrap_or_default();
        let denied = networks(&tenancy.denied_targets);
        let both = [denied.as_slice(), tenancy.cluster_networks.as_slice()].concat();
        Self {
            group,
            allowed: group.allowed_targets.as_deref().map(networks),
            unreachable: both.into_iter().collect(),
            denied,
        }
    }

    /// `None` allows any. The proxies see no names, so they allow a host all that the group does.
    pub fn allowed_targets(&self, wish: &Wish) -> Result<Option<Vec<IpNet>>, NotReady> {
        let (mut by_name, mut by_network) = (None, None);
        for (n, (to, networks)) in wish.to.iter().enumerate() {
            let subject = || format!("to[{n}]: {}", rule(to));
            match to {
                To::Network { .. } => self.check_networks(networks, subject)?,
                To::Name(_) | To::Domain(_) => match self.is_allowed_by_name(to) {
                    Ok(true) => by_name = by_name.or(Some(to)),
                    Ok(false) => by_network = by_network.or(Some(to)),
                    Err(veto) => return Err(refusal(subject(), veto, &self.group.name)),
                },
            }
        }
        match (by_name, by_network) {
            (Some(free), Some(held)) => {
                let (group, free, held) = (&self.group.name, rule(free), rule(held));
                let why = format!(
                    "ProxyGroup {group} allows {free} at any address, and {held} only within the \
                     networks of its allowedTargets; give each a policy of its own"
                );
                Err(NotReady::new("TargetNotAllowed", why))
            }
            (Some(_), None) => Ok(None),
            (None, Some(_)) => Ok(self.allowed.as_ref().map(|all| all.as_slice().to_vec())),
            (None, None) => {
                let networks = wish.to.iter().flat_map(|(_, networks)| networks);
                let networks = Networks::from_iter(networks.copied());
                self.check_families(&networks, wish)?;
                Ok(Some(networks.as_slice().to_vec()))
            }
        }
    }

    /// Takes what its exceptions leave of one CIDR.
    fn check_networks(
        &self,
        parts: &[IpNet],
        subject: impl Fn() -> String,
    ) -> Result<(), NotReady> {
        let refuse = |veto| Err(refusal(subject(), veto, &self.group.name));
        let lies_in = |set: &Networks| parts.iter().all(|part| set.covers(part));
        let ends = parts
            .iter()
            .flat_map(|part| [part.network(), part.broadcast()]);
        let mut faults = ends.map(check_target);
        if let Some(Err(fault)) = faults.next()
            && faults.all(|other| other == Err(fault))
        {
            let why = format!("{} is {fault}, which no proxy forwards to", subject());
            return Err(NotReady::new("Invalid", why));
        }
        if lies_in(&self.denied) {
            return refuse(Veto::Denied);
        } else if lies_in(&self.unreachable) {
            let cure = "reach it directly, or through an EgressService";
            let why = format!(
                "{} is inside the cluster, where no policy holds; {cure}",
                subject()
            );
            return Err(NotReady::new("TargetNotAllowed", why));
        } else if !self.allowed.iter().all(lies_in) {
            return refuse(Veto::NotAllowed);
        }
        match (parts, &self.group.base.tenancy) {
            ([one], Some(tenancy)) if *one == one.addr().into() => {
                let (target, pods) = (Target::Address(one.addr()), PodNetworks::default());
                tenancy.judge(&target, one.addr(), &pods).or_else(refuse)
            }
            _ => Ok(()),
        }
    }

    /// Whether a host may lead anywhere. If not, it may lead into the allowed networks.
    fn is_allowed_by_name(&self, host: &To) -> Result<bool, Veto> {
        let covers = |rule: &TargetRule| match (rule, host) {
            (TargetRule::Domain(own), To::Domain(domain)) if own == domain => true,
            (TargetRule::Domain(_), To::Domain(name)) | (_, To::Name(name)) => {
                rule.names(&Target::Name(name.clone()))
            }
            _ => false,
        };
        let tenancy = self.group.base.tenancy.iter();
        if tenancy.flat_map(|rules| &rules.denied_targets).any(covers) {
            return Err(Veto::Denied);
        }
        let rules = self.group.allowed_targets.as_ref();
        match &self.allowed {
            _ if rules.is_none_or(|rules| rules.iter().any(covers)) => Ok(true),
            Some(allowed) if !allowed.as_slice().is_empty() => Ok(false),
            _ => Err(Veto::NotAllowed),
        }
    }

    /// A policy may also list a family that has no source, so that it cannot leak there.
    fn check_families(&self, networks: &Networks, wish: &Wish) -> Result<(), NotReady> {
        let (sources, field) = match wish.source_address.as_slice() {
            [] => (&self.group.floating_addresses[..], "spec.addresses"),
            chosen => (chosen, "sourceAddress"),
        };
        let has_source = |network: &IpNet| {
            (sources.iter()).any(|source| source.is_ipv4() == network.addr().is_ipv4())
        };
        if networks.as_slice().iter().any(has_source) {
            return Ok(());
        }
        let why = format!(
            "{field} gives it no address of ProxyGroup {} of the family of its CIDRs",
            self.group.name
        );
        Err(NotReady::new("GroupUnfit", why))
    }
}

/// It prints as the resource has it, but for the exceptions.
pub fn rule(to: &To) -> TargetRule {
    match to {
        To::Network { cidr, .. } => TargetRule::Network(*cidr),
        To::Name(name) => TargetRule::Name(name.clone()),
        To::Domain(domain) => TargetRule::Domain(domain.clone()),
    }
}

/// The fewest networks that make up what the `holes` leave of one, in ascending order.
pub fn without(network: IpNet, holes: &[IpNet]) -> Vec<IpNet> {
    let (mut left, mut open) = (Vec::new(), vec![network]);
    while let Some(part) = open.pop() {
        if holes.iter().any(|hole| hole.contains(&part)) {
            continue;
        } else if holes.iter().any(|hole| part.contains(hole)) {
            let half = |end| IpNet::new_assert(end, part.prefix_len() + 1).trunc();
            open.extend([part.broadcast(), part.network()].map(half));
        } else {
            left.push(part);
        }
    }
    left
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    #[test]
    fn what_the_holes_leave_has_each_other_address_once() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut network = |bits| {
            let address = IpAddr::from([10, 0, 0, random.u8(..)]);
            IpNet::new_assert(address, 32 - random.u8(..bits)).trunc()
        };
        for _ in 0..200 {
            let (whole, holes) = (network(9), [network(7), network(5), network(3)]);
            let left = without(whole, &holes);
            assert_eq!(left, IpNet::aggregate(&left));
            for address in (0..=255).map(|host| IpAddr::from([10, 0, 0, host])) {
                let has = |network: &&IpNet| network.contains(&address);
                let is_left = has(&&whole) && holes.iter().find(has).is_none();
                assert_eq!(left.iter().filter(has).count(), usize::from(is_left));
            }
        }
    }
}
