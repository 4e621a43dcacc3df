//! What a group's ready proxies say of one Service, and whether they may get its traffic.

use super::{
    book::Book,
    policy,
    reports::{Proxy, Word},
    request::Request,
};
use crate::{
    model::{Port, status::ServiceState, tenancy::Veto},
    operator::api::Obstacle,
};

/// Counts of proxies.
#[derive(Debug, Default)]
pub struct Census {
    ready: usize,
    /// Those that have yet to be heard for the first time.
    pub awaited: usize,
    /// They listen on all its ports, and either forward or refuse.
    programmed: usize,
    /// Of those, the ones that forward.
    pub serving: usize,
    /// Of those, the ones with its latest revision.
    current: usize,
    /// Why one of them refuses the target.
    veto: Option<Veto>,
    awaiting_interface: usize,
}

impl Census {
    pub fn take(
        request: &Request,
        listen_ports: &[Port],
        book: &Book,
        ready: &[&(Proxy, Word)],
    ) -> Self {
        let mut census = Self {
            ready: ready.len(),
            ..Self::default()
        };
        for (_, word) in ready {
            census.awaited += usize::from(*word == Word::Awaited);
            let Some(report) = word.report() else {
                continue;
            };
            let Some(sight) = report.services.get(&request.key) else {
                continue;
            };
            let has_ports = listen_ports
                .iter()
                .all(|it| sight.ports.contains(&it.get()));
            if !has_ports || matches!(sight.state, ServiceState::Resolving | ServiceState::Removed)
            {
                continue;
            }
            let is_up = sight.state == ServiceState::Up;
            census.programmed += 1;
            census.serving += usize::from(is_up);
            census.current += usize::from(is_up && book.is_current(&request.key, &report.hash));
            census.veto = census.veto.or(sight.veto);
            census.awaiting_interface +=
                usize::from(sight.state == ServiceState::AwaitingInterface);
        }
        census
    }

    /// Whether the backing Service may lead to the group's Pods. One that leads to another group
    /// stays with it until this one would do as well.
    pub fn is_open(&self, is_moving: bool) -> bool {
        if is_moving {
            self.is_current()
        } else {
            self.ready > 0 && self.programmed == self.ready
        }
    }

    /// Whether all of them forward by its latest revision.
    pub fn is_current(&self) -> bool {
        self.ready > 0 && self.current == self.ready
    }

    /// What makes connections fail, beyond proxies that have yet to catch up.
    pub fn fault(&self, group: &str) -> Option<Obstacle> {
        let (reason, why) = if self.ready == 0 {
            (
                "NoProxies",
                format!("ProxyGroup {group} has no ready proxy"),
            )
        } else if let Some(veto) = self.veto {
            return Some(policy::refusal("an address of the target", veto, group));
        } else if self.awaiting_interface > 0 {
            (
                "InterfaceDown",
                format!("the interface of via has not come up in a proxy of ProxyGroup {group}"),
            )
        } else if self.serving < self.programmed {
            let why = "the target does not resolve or has no route, or sourceAddress is missing";
            (
                "TargetUnreachable",
                format!(
                    "on a proxy of ProxyGroup {group} {why}; `outfall status` in its Pod tells which"
                ),
            )
        } else {
            return None;
        };
        Some(Obstacle::new(reason, why))
    }
}
