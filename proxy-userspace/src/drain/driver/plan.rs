//! What a drain needs to know of a config.

use hyper::Uri;

use crate::{
    drain::{HealthCheck, Prober, ServicePlan},
    model::{
        Port,
        settings::{Config, DrainSettings},
    },
};

#[derive(Clone, Debug)]
pub struct Plan {
    pub settings: DrainSettings,
    /// Their families are filled in as the URLs resolve.
    pub services: Vec<ServicePlan>,
    /// The ports whose connections a datapath takes.
    pub listen_ports: Vec<Port>,
}

impl From<&Config> for Plan {
    fn from(config: &Config) -> Self {
        let services = config.services.iter().map(|service| ServicePlan {
            name: service.name.clone(),
            check: service.health_check.clone().map(HealthCheck::unresolved),
            close_idle_after: service.close_idle_after,
        });
        let ports = config.services.iter().flat_map(|service| &service.ports);
        Self {
            settings: config.drain.clone(),
            services: services.collect(),
            listen_ports: ports.map(|port| port.listen_port).collect(),
        }
    }
}

impl Plan {
    /// All that a drain dials.
    pub(super) fn urls(&self) -> impl Iterator<Item = &Uri> {
        let checks = self.services.iter().flat_map(|service| &service.check);
        (checks.map(|check| &check.url)).chain(self.settings.witnesses.iter())
    }

    /// With the families that their health URLs have by now.
    pub(super) fn resolved(&self, prober: &Prober) -> Vec<ServicePlan> {
        let mut services = self.services.clone();
        for check in services.iter_mut().flat_map(|service| &mut service.check) {
            check.families = prober.families(&check.url);
        }
        services
    }

    pub(super) fn warn_of_unchecked(&self) {
        let mut unchecked = self
            .services
            .iter()
            .filter(|service| service.check.is_none());
        if let Some(first) = unchecked.next() {
            tracing::warn!(
                service = %first.name,
                others = unchecked.count(),
                "no healthCheck: the drain cannot tell whether new connections are still routed here"
            );
        }
    }
}
