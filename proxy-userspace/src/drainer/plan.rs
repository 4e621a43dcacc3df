//! What a drain needs to know of a config.

use hyper::Uri;

use crate::{
    drain::{Check, Subject},
    evidence::Prober,
    model::{
        Port,
        settings::{Config, DrainSettings},
    },
};

#[derive(Clone, Debug)]
pub struct Plan {
    pub settings: DrainSettings,
    /// Their families are filled in as the URLs resolve.
    pub subjects: Vec<Subject>,
    /// The ports whose connections a data plane takes.
    pub listen_ports: Vec<Port>,
}

impl From<&Config> for Plan {
    fn from(config: &Config) -> Self {
        let subjects = config.services.iter().map(|service| Subject {
            name: service.name.clone(),
            check: service.health_check.clone().map(Check::unresolved),
            close_idle_after: service.close_idle_after,
        });
        let ports = config.services.iter().flat_map(|service| &service.ports);
        Self {
            settings: config.drain.clone(),
            subjects: subjects.collect(),
            listen_ports: ports.map(|it| it.listen_port).collect(),
        }
    }
}

impl Plan {
    /// All that a drain dials.
    pub(super) fn urls(&self) -> impl Iterator<Item = &Uri> {
        let checks = self.subjects.iter().flat_map(|it| &it.check);
        (checks.map(|it| &it.url)).chain(self.settings.witnesses.iter())
    }

    /// With the families that their health URLs have by now.
    pub(super) fn resolved(&self, prober: &Prober) -> Vec<Subject> {
        let mut subjects = self.subjects.clone();
        for check in subjects.iter_mut().flat_map(|it| &mut it.check) {
            check.families = prober.families(&check.url);
        }
        subjects
    }

    pub(super) fn warn_of_unchecked(&self) {
        let mut unchecked = self.subjects.iter().filter(|it| it.check.is_none());
        if let Some(first) = unchecked.next() {
            tracing::warn!(
                service = %first.name,
                others = unchecked.count(),
                "no healthCheck: the drain cannot tell whether new connections are still routed here"
            );
        }
    }
}
