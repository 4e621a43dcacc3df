//! Policies as the programs know them: a frontend with an open backend for each family, and rules
//! that list destinations where a Service's list clients.

use std::collections::{HashMap, HashSet};

use proxy_common::{
    address::Family,
    maps::{Frontend, FrontendKey, ServiceId},
};

use crate::datapath::{Plan, kernel::AllowRule, services::Placement};

/// What the tunnel adds to `FRONTENDS` and `ALLOWED`.
#[derive(Default)]
pub struct Entries {
    pub frontends: HashMap<FrontendKey, Frontend>,
    pub rules: HashSet<AllowRule>,
}

impl Entries {
    /// `placements` are in the order of the plan's policies.
    pub fn of(plan: &Plan, placements: &[Placement]) -> Self {
        let mut entries = Self::default();
        let Some(tunnel) = &plan.tunnel else {
            return entries;
        };
        let forbidden = tunnel.forbidden.as_slice().iter();
        (entries.rules).extend(forbidden.map(|network| (ServiceId::FORBIDDEN, *network)));
        // Any other Service or policy may lead to the same destination.
        let has_rivals = plan.names().count() > 1;
        for (policy, placement) in tunnel.policies.iter().zip(placements) {
            let Some(id) = placement.id else { continue };
            let mut frontend = Frontend {
                service: id,
                restricted: policy.allowed_targets.is_some().into(),
                ports: 1,
                shares: u32::from(has_rivals) * (Frontend::SHARES_TABLE | Frontend::SHARES_PORTS),
                ..Frontend::default()
            };
            for (source, backend) in &placement.targets {
                let family = Family::of(*source).index();
                (frontend.backends[family][0], frontend.backend_count[family]) = (*backend, 1);
            }
            (entries.frontends).insert(FrontendKey::of_policy(policy.number.get()), frontend);
            let allowed = policy.allowed_targets.iter().flatten();
            (entries.rules).extend(allowed.map(|network| (id, network.trunc())));
        }
        entries
    }
}

#[cfg(test)]
mod tests {
    use proxy_common::maps::BackendId;

    use super::*;
    use crate::{
        datapath::PlannedTunnel,
        model::{ServiceName, settings::Policy, traffic::Condition},
    };

    #[test]
    fn a_policy_has_no_backend_in_a_family_without_a_source_and_an_empty_list_restricts() {
        let network = |text: &str| text.parse::<ipnet::IpNet>().unwrap();
        let lists = [None, Some(vec![]), Some(vec![network("203.0.113.0/24")])];
        let policies = (1..)
            .zip(lists)
            .map(|(number, allowed_targets): (u16, _)| Policy {
                name: ServiceName::new(&number.to_string()).unwrap(),
                number: number.try_into().unwrap(),
                allowed_targets,
                source_addresses: Vec::new(),
            });
        let plan = Plan {
            tunnel: Some(PlannedTunnel {
                policies: policies.collect(),
                forbidden: [network("10.0.0.0/8")].into_iter().collect(),
            }),
            ..Plan::default()
        };
        let placements = [11, 12, 13].map(|id| Placement {
            id: Some(ServiceId(id)),
            condition: Condition::Up,
            targets: vec![("2001:db8::50".parse().unwrap(), BackendId(5))],
            unusable: Vec::new(),
            yielded: Vec::new(),
        });
        let Entries { frontends, rules } = Entries::of(&plan, &placements);
        let frontends = [1, 2, 3].map(|number| frontends[&FrontendKey::of_policy(number)]);
        assert_eq!(frontends.map(|frontend| frontend.restricted), [0, 1, 1]);
        assert_eq!(
            [0, 1].map(|at| frontends[0].all_backends(at)),
            [&[][..], &[BackendId(5)]]
        );
        let expected = [
            (ServiceId::FORBIDDEN, network("10.0.0.0/8")),
            (ServiceId(13), network("203.0.113.0/24")),
        ];
        assert_eq!(rules, expected.into());
    }
}
