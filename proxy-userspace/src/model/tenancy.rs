//! The rules of a gateway that several teams share: where targets may be, and which Pods connect.
//!
//! The operator and the proxies judge by the same functions. The operator knows the targets that
//! are written as addresses, and only a proxy knows what DNS tells it.

use std::{
    collections::HashMap,
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;

use super::{Target, settings::Service};

/// Where clouds hand out a machine's credentials. The link-local ones can be no target at all.
pub(super) const METADATA: [IpAddr; 9] = [
    // Alibaba Cloud, Azure and Oracle.
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V4(Ipv4Addr::new(192, 0, 0, 192)),
    // AWS and its Pod identity agent, Google, Oracle, Akamai and Scaleway.
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42)),
];

/// The most Pod networks that a proxy admits, over all Services. Each costs kernel memory.
pub const MAX_POD_RULES: usize = 100_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tenancy {
    pub denied_targets: Vec<TargetRule>,
    /// The cluster's own addresses, beside those of its Pods.
    pub cluster_networks: Networks,
    /// The targets that may be among those, or at a metadata address.
    pub internal_targets: Vec<TargetRule>,
    /// The ClusterIPs, if the proxies' packets do not pass a Service proxy.
    pub untranslated_networks: Networks,
}

/// An entry of a list of targets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TargetRule {
    Network(IpNet),
    /// In lower case, with no trailing dot.
    Name(String),
    /// `*.DOMAIN`: every name under the domain, and not the domain itself.
    Domain(String),
}

/// Why a target is refused. It prints as the end of a sentence about the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Veto {
    #[error("is outside allowedTargets")]
    NotAllowed,
    #[error("is among deniedTargets")]
    Denied,
    #[error("is a cloud's metadata address, and allowedTargets does not name it")]
    Metadata,
    #[error("is inside the cluster, and allowedTargets does not name it")]
    Internal,
    #[error("is a ClusterIP, which a proxy on the host's network cannot reach")]
    Untranslated,
}

/// The entries of a Service's `allowFrom`, where some of them are namespaces.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Clients {
    pub namespaces: Vec<String>,
    pub networks: Vec<IpNet>,
}

/// A set of addresses, as the fewest networks that make it up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Networks(Vec<IpNet>);

/// The addresses of a cluster's Pods at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodNetworks {
    pub by_namespace: HashMap<String, Networks>,
    pub all: Networks,
}

impl Tenancy {
    /// Judges one address of a target.
    pub fn judge(&self, target: &Target, address: IpAddr, pods: &PodNetworks) -> Result<(), Veto> {
        let is_named = |rule: &TargetRule| rule.names(target) || rule.contains(address);
        let is_exact = |rule: &TargetRule| *rule == TargetRule::Network(address.into());
        if self.denied_targets.iter().any(is_named) {
            Err(Veto::Denied)
        } else if METADATA.contains(&address) && !self.internal_targets.iter().any(is_exact) {
            Err(Veto::Metadata)
        } else if (self.cluster_networks.contains(address) || pods.all.contains(address))
            && !self.internal_targets.iter().any(is_named)
        {
            Err(Veto::Internal)
        } else if self.untranslated_networks.contains(address) {
            Err(Veto::Untranslated)
        } else {
            behind_nat64(address).map_or(Ok(()), |inner| self.judge(target, inner, pods))
        }
    }
}

/// The IPv4 address that one in the well-known prefix of RFC 6052 stands for.
fn behind_nat64(address: IpAddr) -> Option<IpAddr> {
    match address {
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Some(Ipv4Addr::from_bits(v6.to_bits() as u32).into())
        }
        _ => None,
    }
}

impl TargetRule {
    /// Whether the target is written as a name that this rule covers.
    pub fn names(&self, target: &Target) -> bool {
        let Target::Name(name) = target else {
            return false;
        };
        let name = name.trim_end_matches('.');
        match self {
            Self::Network(_) => false,
            Self::Name(own) => own == name,
            Self::Domain(domain) => name
                .strip_suffix(domain)
                .is_some_and(|rest| rest.ends_with('.')),
        }
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.network()
            .is_some_and(|network| network.contains(&address))
    }

    pub fn network(&self) -> Option<IpNet> {
        match self {
            Self::Network(network) => Some(*network),
            Self::Name(_) | Self::Domain(_) => None,
        }
    }
}

impl fmt::Display for TargetRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Network(network) => network.fmt(f),
            Self::Name(name) => f.write_str(name),
            Self::Domain(domain) => write!(f, "*.{domain}"),
        }
    }
}

impl Veto {
    /// The veto that a Service's cause for being down ends with.
    pub fn ending(cause: &str) -> Option<Self> {
        use Veto::*;
        let mut all = [NotAllowed, Denied, Metadata, Internal, Untranslated].into_iter();
        all.find(|veto| cause.ends_with(&veto.to_string()))
    }
}

impl Networks {
    pub fn contains(&self, address: IpAddr) -> bool {
        let after = self.0.partition_point(|own| own.network() <= address);
        after > 0 && self.0[after - 1].contains(&address)
    }

    pub fn covers(&self, network: &IpNet) -> bool {
        let after = (self.0).partition_point(|own| own.network() <= network.network());
        after > 0 && self.0[after - 1].contains(network)
    }

    pub fn overlaps(&self, network: &IpNet) -> bool {
        let after = (self.0).partition_point(|own| own.network() <= network.broadcast());
        after > 0 && self.0[after - 1].broadcast() >= network.network()
    }

    /// The addresses that are not in `holes`.
    pub fn without(&self, holes: &Self) -> Self {
        let (mut left, mut kept) = (self.0.clone(), Vec::new());
        while let Some(network) = left.pop() {
            if !holes.overlaps(&network) {
                kept.push(network);
            } else if !holes.0.iter().any(|hole| hole.contains(&network)) {
                let halves = network.subnets(network.prefix_len() + 1);
                left.extend(halves.into_iter().flatten());
            }
        }
        kept.into_iter().collect()
    }

    /// In ascending order.
    pub fn as_slice(&self) -> &[IpNet] {
        &self.0
    }
}

impl<T: Into<IpNet>> FromIterator<T> for Networks {
    fn from_iter<I: IntoIterator<Item = T>>(networks: I) -> Self {
        Self(IpNet::aggregate(
            &networks.into_iter().map(T::into).collect(),
        ))
    }
}

impl PodNetworks {
    pub fn of_namespace(&self, namespace: &str) -> &[IpNet] {
        (self.by_namespace.get(namespace)).map_or(&[], Networks::as_slice)
    }

    /// Those of the namespaces that a Service admits.
    pub fn admitted_by(&self, service: &Service) -> impl Iterator<Item = &[IpNet]> {
        let namespaces = service
            .clients
            .iter()
            .flat_map(|clients| &clients.namespaces);
        namespaces.map(|name| self.of_namespace(name))
    }

    pub fn count_for(&self, service: &Service) -> usize {
        self.admitted_by(service).map(<[_]>::len).sum()
    }

    /// Shares [`MAX_POD_RULES`] among the namespaces that own these Services, so that none loses
    /// a rule to one that has more. Returns those that want more than their share, each with the
    /// number of rules that one of its Services may have.
    pub fn rule_caps<'a>(
        &self,
        services: impl IntoIterator<Item = &'a Service>,
    ) -> HashMap<&'a str, usize> {
        let mut demands: HashMap<&str, Vec<usize>> = HashMap::new();
        for service in services {
            let of_owner = demands.entry(service.namespace()).or_default();
            of_owner.push(self.count_for(service));
        }
        let totals = demands
            .values()
            .map(|demands| demands.iter().sum())
            .collect();
        let Some(share) = fair_share(totals, MAX_POD_RULES) else {
            return HashMap::new();
        };
        let rule_caps = demands.into_iter();
        rule_caps
            .filter_map(|(owner, demands)| Some((owner, fair_share(demands, share)?)))
            .collect()
    }
}

/// The highest cap under which the demands add up to at most `room`. `None` if they need no cap.
fn fair_share(mut demands: Vec<usize>, mut room: usize) -> Option<usize> {
    demands.sort_unstable();
    for (met, demand) in demands.iter().enumerate() {
        let share = room / (demands.len() - met);
        if *demand > share {
            return Some(share);
        }
        room -= demand;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_of_networks_answers_as_a_search_of_its_list_would() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut network = || {
            let (host, bits) = (random.u8(..), random.u8(..5));
            let network = match random.bool() {
                true => IpNet::new([10, 0, 0, host].into(), 32 - bits),
                false => IpNet::new(Ipv6Addr::from_bits(host.into()).into(), 128 - bits),
            };
            network.unwrap().trunc()
        };
        for _ in 0..2_000 {
            let list = Vec::from_iter((0..20).map(|_| network()));
            let (set, other) = (Networks::from_iter(list.clone()), network());
            let contains = list.iter().any(|network| network.contains(&other.addr()));
            let overlaps = contains || list.iter().any(|network| other.contains(network));
            assert_eq!(set.contains(other.addr()), contains, "{list:?} {other}");
            let covers = set.as_slice().iter().any(|own| own.contains(&other));
            assert_eq!(set.covers(&other), covers, "{list:?} {other}");
            assert_eq!(set.overlaps(&other), overlaps, "{list:?} {other}");
        }
    }

    #[test]
    fn only_the_largest_demands_are_capped() {
        assert_eq!(fair_share(vec![5, 3, 2], 10), None);
        assert_eq!(fair_share(vec![900, 2, 70], 10), Some(4));
    }
}
