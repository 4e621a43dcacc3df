//! A Service gets traffic only once every ready proxy of its group has programmed it, since any
//! other would refuse its share. This counts what the proxies report.

use super::{
    desired::DesiredConfig,
    limits,
    reports::{Poll, Proxy},
};
use crate::{
    model::{Port, ServiceName, status::ServiceState, symptoms::DownCause, tenancy::Veto},
    operator::api::NotReady,
};

/// Counts of proxies.
#[derive(Debug, Default)]
pub struct Readiness {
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
    cause: Option<DownCause>,
    awaiting_interface: usize,
}

impl Readiness {
    pub fn count(
        name: &ServiceName,
        listen_ports: &[Port],
        desired: &DesiredConfig,
        ready: &[&(Proxy, Poll)],
    ) -> Self {
        let mut readiness = Self {
            ready: ready.len(),
            ..Self::default()
        };
        for (_, poll) in ready {
            readiness.awaited += usize::from(*poll == Poll::Pending);
            let Some(report) = poll.report() else {
                continue;
            };
            let Some(reported) = report.services.get(name) else {
                continue;
            };
            let has_ports = listen_ports
                .iter()
                .all(|port| reported.ports.contains(&port.get()));
            if !has_ports
                || matches!(
                    reported.state,
                    ServiceState::Resolving | ServiceState::Removed
                )
            {
                continue;
            }
            let is_up = reported.state == ServiceState::Up;
            readiness.programmed += 1;
            readiness.serving += usize::from(is_up);
            readiness.current += usize::from(is_up && desired.is_current(name, &report.hash));
            readiness.veto = readiness.veto.or(reported.veto);
            // The same one, in whichever order they come.
            readiness.cause = readiness.cause.into_iter().chain(reported.cause).min();
            readiness.awaiting_interface +=
                usize::from(reported.state == ServiceState::AwaitingInterface);
        }
        readiness
    }

    /// Whether the ClusterIP Service may lead to the group's Pods. One that leads to another group
    /// stays with it until this one would do as well.
    pub fn may_route(&self, is_moving: bool) -> bool {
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
    pub fn fault(&self, group: &str) -> Option<NotReady> {
        let (reason, why) = if self.ready == 0 {
            (
                "NoProxies",
                format!("ProxyGroup {group} has no ready proxy; if that lasts, tell its owner"),
            )
        } else if let Some(veto) = self.veto {
            return Some(limits::refusal("an address of the target", veto, group));
        } else if self.awaiting_interface > 0 {
            (
                "InterfaceDown",
                format!(
                    "the interface of via has not come up in a proxy of ProxyGroup {group}; check spec.via, or tell the group's owner"
                ),
            )
        } else if self.serving < self.programmed {
            ("TargetUnreachable", why_down(self.cause, group))
        } else {
            return None;
        };
        Some(NotReady::new(reason, why))
    }
}

/// A proxy of an earlier release gives no cause.
fn why_down(cause: Option<DownCause>, group: &str) -> String {
    let (name, owner) = (
        "the name in spec.target",
        format!("the owner of ProxyGroup {group}"),
    );
    match cause {
        Some(DownCause::NoSuchName) => format!(
            "{name} does not resolve, since DNS says that it does not exist; check its spelling, \
             and write it in full, because the proxies do not search your namespace"
        ),
        Some(DownCause::NoAddress) => format!(
            "{name} does not resolve, since it has no A or AAAA record; name a host that has one"
        ),
        Some(DownCause::BadAddress) => format!(
            "{name} resolves to an address that can be no target, such as loopback or a proxy's \
             own; correct the name or its record"
        ),
        Some(DownCause::LookupFailed) => format!(
            "{name} does not resolve, since DNS fails or does not answer; check its spelling, and \
             if your own Pods can resolve it, tell {owner}"
        ),
        Some(DownCause::Other) | None => format!(
            "a proxy has no route or no source address for the target, or cannot use it; check \
             spec.target, spec.via and spec.sourceAddress, or ask {owner}"
        ),
    }
}
