//! Inputs for tests.

use serde_json::Value;

use super::template::Inputs;
use crate::operator::{
    api::{ProxyClassSpec, ProxyGroup},
    context::{Settings, Witnesses},
};

pub struct Sample {
    pub settings: Settings,
    group: ProxyGroup,
    class: ProxyClassSpec,
}

impl Sample {
    /// Takes the specs of the group `shared` and of its class.
    pub fn new(group: Value, class: Value) -> Self {
        let witnesses = Witnesses {
            daemon_set: "group-shared-witness".into(),
            marker_service: "group-shared-marker".into(),
        };
        Self {
            settings: Settings {
                image: concat!("localhost/outfall:", env!("CARGO_PKG_VERSION")).into(),
                image_pull_policy: "IfNotPresent".into(),
                service_account: "proxies".into(),
                impersonating_account: Some("impersonator".into()),
                priority_class: Some("group-shared.default".into()),
                witnesses: Some(witnesses),
                ..Settings::default()
            },
            group: ProxyGroup::new("shared", serde_json::from_value(group).unwrap()),
            class: serde_json::from_value(class).unwrap(),
        }
    }

    pub fn inputs(&self) -> Inputs<'_> {
        Inputs {
            settings: &self.settings,
            group: &self.group,
            class: &self.class,
        }
    }
}
