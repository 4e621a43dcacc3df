//! The state of the custom resources. Each scrape reads it from the caches, so a resource has one
//! series whatever its history, and none once it is deleted.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Resource, ResourceExt};
use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::operator::{
    Context,
    api::{Condition, ProxyGroup},
};

/// The reason of a resource whose latest edit has no verdict yet.
const PENDING: &str = "Pending";

type Gauges<const N: usize> = Family<[(&'static str, String); N], Gauge>;

#[derive(Default)]
pub struct Resources {
    ready: Gauges<5>,
    proxies: Gauges<2>,
}

impl Resources {
    pub fn read(context: &Context) -> Self {
        let all = Self::default();
        for group in context.groups.all() {
            all.add_group(&group);
        }
        for service in context.egress_services.all() {
            let conditions = (service.status.as_ref()).map(|status| &status.common.conditions[..]);
            all.add(&*service, &service.spec.proxy_group, conditions);
        }
        for service in context.ingress_services.all() {
            let conditions = (service.status.as_ref()).map(|status| &status.common.conditions[..]);
            all.add(&*service, &service.spec.proxy_group, conditions);
        }
        for policy in context.policies.all() {
            let conditions = policy.status.as_ref().map(|status| &status.conditions[..]);
            all.add(&*policy, &policy.spec.proxy_group, conditions);
        }
        for policy in context.cluster_policies.all() {
            let conditions = policy.status.as_ref().map(|status| &status.conditions[..]);
            all.add(&*policy, &policy.spec.common.proxy_group, conditions);
        }
        all
    }

    pub fn add_group(&self, group: &ProxyGroup) {
        let (name, status) = (group.name_any(), group.status.as_ref());
        self.add(group, &name, status.map(|status| &status.conditions[..]));
        let Some(status) = status else { return };
        for (state, count) in [
            ("desired", status.desired_replicas),
            ("ready", status.ready_replicas),
            ("updated", status.updated_replicas),
            ("configured", status.configured_replicas),
        ] {
            let labels = [("group", name.clone()), ("state", state.to_owned())];
            self.proxies.get_or_create(&labels).set(count.into());
        }
    }

    fn add<K: Resource<DynamicType = ()>>(
        &self,
        resource: &K,
        group: &str,
        conditions: Option<&[Condition]>,
    ) {
        let (is_ready, reason) = verdict(resource.meta(), conditions.unwrap_or_default());
        let labels = [
            ("kind", K::kind(&()).into_owned()),
            // Prometheus gives `namespace` to the operator's own.
            (
                "resource_namespace",
                resource.namespace().unwrap_or_default(),
            ),
            ("name", resource.name_any()),
            ("group", group.to_owned()),
            ("reason", reason.to_owned()),
        ];
        self.ready.get_or_create(&labels).set(is_ready.into());
    }

    pub fn register(self, registry: &mut Registry) {
        let help = "1 if a group, Service or policy is Ready, and otherwise 0. The reason is that \
        condition's, or Pending until the latest edit is judged. Only the leader has it";
        registry.register("resource_ready", help, self.ready);
        let help = "A group's proxies that are desired, ready, updated and configured. Only the leader \
        has it";
        registry.register("group_proxies", help, self.proxies);
    }
}

fn verdict<'a>(metadata: &ObjectMeta, conditions: &'a [Condition]) -> (bool, &'a str) {
    Condition::find(conditions, Condition::READY)
        .filter(|ready| Some(ready.observed_generation) == metadata.generation)
        .map_or((false, PENDING), |ready| (ready.holds(), &ready.reason))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::Timestamp;

    use super::*;

    #[test]
    fn only_a_ready_condition_of_the_latest_edit_counts() {
        let metadata = ObjectMeta {
            generation: Some(2),
            ..ObjectMeta::default()
        };
        for (kind, holds, generation, expected) in [
            ("Ready", true, 2, (true, "Because")),
            ("Ready", false, 2, (false, "Because")),
            ("Ready", true, 1, (false, PENDING)),
            ("Accepted", true, 2, (false, PENDING)),
        ] {
            let condition = Condition::new(kind, holds, "Because", "");
            let conditions =
                Condition::stamped([condition], &[], Some(generation), Timestamp::UNIX_EPOCH);
            assert_eq!(verdict(&metadata, &conditions), expected);
        }
    }
}
