//! Turns a config into a plan, by finding the addresses of its targets.
//!
//! This is all that the gateway knows of DNS. Lookups run elsewhere, and no call here waits for one
//! beyond [`FIRST_ANSWERS`].

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
    time::Duration,
};

use tokio::time::{self, Instant};

use super::{Pod, tenants::Tenants};
use crate::{
    datapath::{Plan, PlannedService, PlannedTunnel},
    model::{
        Port, ServiceName, Target,
        settings::{Config, check_target},
        symptoms::DownCause,
        tenancy::TargetRule,
    },
    net::dns::{Names, Purpose, Resolver, Unresolved},
};

/// How long a new config waits for its names. Applied sooner, it would refuse connections that
/// the config or the process before it still forwards.
const FIRST_ANSWERS: Duration = Duration::from_millis(400);
const FIRST_ANSWERS_POLL: Duration = Duration::from_millis(5);

pub struct Targets {
    names: Names,
    tenants: Tenants,
}

/// A plan, and the Services in it whose first lookup has not ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Resolved {
    pub plan: Plan,
    pub pending: BTreeSet<ServiceName>,
    /// The counts of changes to names and to Pods, and the Pod's own addresses, at the time.
    basis: (u64, u64, Vec<IpAddr>),
}

impl Targets {
    pub fn new(resolver: Resolver, tenants: Tenants) -> Self {
        Self {
            names: Names::new(resolver, Purpose::Targets),
            tenants,
        }
    }

    /// Starts to look up the config's new names, and gives them a moment.
    pub async fn prepare(&self, config: &Config) {
        self.tenants.prepare(config).await;
        let give_up = Instant::now() + FIRST_ANSWERS;
        let mut pending: Vec<_> = names(config).collect();
        pending.iter().for_each(|name| self.names.follow(name));
        loop {
            pending.retain(|name| self.names.get(name) == Err(Unresolved::Pending));
            if pending.is_empty() || Instant::now() >= give_up {
                return;
            }
            time::sleep(FIRST_ANSWERS_POLL).await;
        }
    }

    /// Forgets the names that `config` does not use.
    pub fn keep_only(&self, config: &Config) {
        self.names.keep_only(&names(config).collect());
    }

    /// Whether the same config might now give another plan. The cost does not grow with the names.
    pub fn is_outdated(&self, resolved: &Resolved, pod: &Pod) -> bool {
        resolved.basis != self.basis(pod.own_addresses())
    }

    fn basis(&self, own: Vec<IpAddr>) -> (u64, u64, Vec<IpAddr>) {
        (self.names.changes(), self.tenants.changes(), own)
    }

    /// The plan by the latest answers.
    pub fn resolve(&self, config: &Config, pod: &Pod) -> Resolved {
        self.resolve_beside(config, &pod.own_addresses(), pod.ports())
    }

    fn resolve_beside(
        &self,
        config: &Config,
        own: &[IpAddr],
        reserved_ports: Vec<Port>,
    ) -> Resolved {
        let basis = self.basis(own.into());
        let floating = config
            .floating
            .iter()
            .flat_map(|floating| &floating.addresses);
        let own = &Vec::from_iter(own.iter().chain(floating).copied());
        let (mut pending, mut unanswered) = (BTreeSet::new(), BTreeSet::new());
        let services = config.services.iter().map(|service| {
            let addresses = match &service.target {
                Target::Address(address) => usable_address(*address, own),
                Target::Name(name) => match self.names.get(name) {
                    Ok(found) => usable_addresses(&found, own),
                    Err(cause) => {
                        if cause == Unresolved::Pending {
                            pending.insert(service.name.clone());
                        }
                        if !matches!(cause, Unresolved::Denied { .. }) {
                            unanswered.insert(service.name.clone());
                        }
                        Err(cause.to_string())
                    }
                }
                .map_err(|cause| format!("{name}: {cause}")),
            };
            PlannedService {
                service: service.clone(),
                addresses,
            }
        });
        let denied = denied_names(config).flat_map(|name| self.names.get(name));
        let denied: HashSet<_> = denied
            .flatten()
            .map(|address| address.to_canonical())
            .collect();
        let tunnel = config.policies.clone().map(|policies| {
            // Any member may come to be the owner.
            let members = config
                .floating
                .iter()
                .flat_map(|floating| &floating.members);
            let others = own.iter().chain(members).chain(&denied).copied();
            let forbidden = self.tenants.forbidden(config.tenancy.as_ref(), others);
            PlannedTunnel {
                policies,
                forbidden,
            }
        });
        let mut plan = Plan {
            services: services.collect(),
            known_clients: Default::default(),
            limits: config.limits,
            timeouts: config.timeouts,
            floating: config.floating.clone(),
            tunnel,
            unanswered,
            reserved_ports,
        };
        (self.tenants).restrict(&mut plan, config.tenancy.as_ref(), &denied);
        Resolved {
            plan,
            pending,
            basis,
        }
    }
}

/// The DNS names that the config needs. Namespaces take turns, so that the slow names of one do
/// not delay the first lookups of the others.
fn names(config: &Config) -> impl Iterator<Item = &str> {
    let mut permits: HashMap<&str, usize> = HashMap::new();
    let mut names = Vec::new();
    for service in &config.services {
        if let Target::Name(name) = &service.target {
            let turn = permits.entry(service.namespace()).or_default();
            names.push((*turn, name.as_str()));
            *turn += 1;
        }
    }
    names.sort_by_key(|(turn, _)| *turn);
    denied_names(config).chain(names.into_iter().map(|(_, name)| name))
}

/// Their addresses are denied with them, or an alias or the bare address would get past the rule.
fn denied_names(config: &Config) -> impl Iterator<Item = &str> {
    let rules = config
        .tenancy
        .iter()
        .flat_map(|tenancy| &tenancy.denied_targets);
    rules.filter_map(|rule| match rule {
        TargetRule::Name(name) => Some(name.as_str()),
        TargetRule::Network(_) | TargetRule::Domain(_) => None,
    })
}

/// Reads the cause that [`Targets::resolve`] or the data plane has given.
pub fn down_cause(text: &str) -> DownCause {
    let ttl = Duration::ZERO;
    let denied = |exists| Unresolved::Denied { exists, ttl }.to_string();
    let known = [
        (denied(false), DownCause::NoSuchName),
        (denied(true), DownCause::NoAddress),
        (
            Unresolved::Failed(String::new()).to_string(),
            DownCause::LookupFailed,
        ),
        ("it resolves to ".into(), DownCause::BadAddress),
    ];
    let found = known.into_iter().find(|(words, _)| text.contains(words));
    found.map_or(DownCause::Other, |(_, cause)| cause)
}

/// A target that the config gives as an address. Which are the Pod's own differs between nodes.
pub fn usable_address(address: IpAddr, own: &[IpAddr]) -> Result<Vec<IpAddr>, String> {
    if own.contains(&address) {
        return Err(format!("{address} is this Pod's own address"));
    }
    Ok(vec![address])
}

/// A name's addresses as targets. One that may not be a target discredits the whole answer.
pub fn usable_addresses(found: &[IpAddr], own: &[IpAddr]) -> Result<Vec<IpAddr>, String> {
    let addresses: BTreeSet<_> = found.iter().map(IpAddr::to_canonical).collect();
    let check = |address| match check_target(address) {
        Err(why) => Err(format!("it resolves to {address}, which is {why}")),
        Ok(()) if own.contains(&address) => Err(format!(
            "it resolves to {address}, which is this Pod's own address"
        )),
        Ok(()) => Ok(address),
    };
    addresses.into_iter().map(check).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::tenancy::Veto;

    fn config(targets: &[&str]) -> Config {
        let service = |(n, target): (usize, &&str)| {
            let ports = format!("[{{listenPort: {}, targetPort: 1}}]", 10_000 + n);
            format!("{{name: {target}, target: {target}, ports: {ports}}}")
        };
        let services: Vec<_> = targets.iter().enumerate().map(service).collect();
        let text = format!("{{version: v1, services: [{}]}}", services.join(", "));
        crate::config::parse("test", text.as_bytes()).unwrap()
    }

    #[tokio::test]
    async fn no_policy_reaches_the_proxies_themselves_or_a_metadata_address() {
        let floating = "{addresses: [192.0.2.50], members: [192.0.2.12], keyFile: key}";
        let text = format!("{{version: v1, floating: {floating}, policies: []}}");
        let config = crate::config::parse("test", text.as_bytes()).unwrap();
        let etc = tempfile::tempdir().unwrap();
        let targets = Targets::new(Resolver::with_files_in(etc.path()), Tenants::default());
        let plan = (targets.resolve_beside(&config, &[[192, 0, 2, 1].into()], Vec::new())).plan;
        let forbidden = plan.tunnel.unwrap().forbidden;
        for address in [
            "192.0.2.1",
            "192.0.2.12",
            "192.0.2.50",
            "169.254.169.254",
            "fd00:ec2::254",
        ] {
            assert!(forbidden.contains(address.parse().unwrap()), "{address}");
        }
        assert!(!forbidden.contains([192, 0, 2, 2].into()));
    }

    #[tokio::test]
    async fn a_name_that_fails_or_points_where_no_target_may_be_troubles_only_its_own_service() {
        let at = |last: u8| IpAddr::from([192, 0, 2, last]);
        let etc = tempfile::tempdir().unwrap();
        let hosts = "192.0.2.9 good mixed\n192.0.2.2 good\n::ffff:192.0.2.9 good\n192.0.2.1 own
            127.0.0.1 local\n::ffff:127.0.0.1 mixed\nfe80::1 link\n224.0.0.1 group";
        std::fs::write(etc.path().join("hosts"), hosts).unwrap();
        let targets = Targets::new(Resolver::with_files_in(etc.path()), Tenants::default());
        let config = config(&["good", "own", "local", "mixed", "link", "group", "missing"]);
        let resolve = || targets.resolve_beside(&config, &[at(1)], Vec::new());
        assert_eq!(resolve().pending.len(), 7);
        while !resolve().pending.is_empty() {
            targets.prepare(&config).await;
        }

        let plan = resolve().plan;
        assert_eq!(plan.services[0].addresses, Ok(vec![at(2), at(9)]));
        let causes = [
            "own address",
            "loopback",
            "loopback",
            "link-local",
            "multicast",
            "resolv.conf",
        ];
        for (service, cause) in plan.services[1..].iter().zip(causes) {
            let error = service.addresses.as_ref().unwrap_err();
            assert!(error.contains(cause), "{error}");
            let kind = match cause {
                "resolv.conf" => DownCause::LookupFailed,
                _ => DownCause::BadAddress,
            };
            assert_eq!(down_cause(error), kind);
        }
    }

    #[tokio::test]
    async fn on_a_shared_gateway_every_answer_is_judged() {
        let etc = tempfile::tempdir().unwrap();
        let hosts = "192.0.2.9 good mixed\n10.89.1.5 mixed pod named\nfd00:ec2::254 cloud
            64:ff9b::10.89.1.5 nat64\n192.0.2.7 secret alias\n192.0.2.8 a.corp\n10.96.0.7 front";
        std::fs::write(etc.path().join("hosts"), hosts).unwrap();
        let targets = Targets::new(Resolver::with_files_in(etc.path()), Tenants::default());
        let cases = [
            ("good", None),
            ("named", None),
            ("mixed", Some(Veto::Internal)),
            ("pod", Some(Veto::Internal)),
            ("nat64", Some(Veto::Internal)),
            ("cloud", Some(Veto::Metadata)),
            ("alias", Some(Veto::Denied)),
            ("192.0.2.7", Some(Veto::Denied)),
            ("a.corp", Some(Veto::Denied)),
            ("front", Some(Veto::Untranslated)),
        ];
        let text = format!(
            "{{version: v1.1, clusterNetworks: [10.89.0.0/16], deniedTargets: [secret, '*.corp'], \
             internalTargets: [named, cloud], untranslatedNetworks: [10.96.0.0/12], v1: {}}}",
            crate::config::to_json(&config(&cases.map(|case| case.0))).replace('\n', "")
        );
        let config = crate::config::parse("test", text.as_bytes()).unwrap();
        while names(&config).any(|name| targets.names.get(name).is_err()) {
            targets.prepare(&config).await;
        }

        let plan = targets.resolve_beside(&config, &[], Vec::new()).plan;
        for (service, (name, veto)) in plan.services.iter().zip(cases) {
            let verdict = service
                .addresses
                .as_ref()
                .err()
                .map(|cause| Veto::ending(cause));
            assert_eq!(verdict, veto.map(Some), "{name}");
        }
    }
}
