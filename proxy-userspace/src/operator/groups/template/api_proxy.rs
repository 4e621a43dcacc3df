//! How the Pod of an API proxy differs from a gateway's.

use serde_json::{Value, json};

use super::{CONFIG_FOLDER, CONFIG_VOLUME, FLOWS, Inputs, merged};
use crate::operator::{
    api::{ApiMode, GroupType},
    groups::api_server::objects::{self, CONTAINER_PORT, PORT_NAME},
    names::CONFIG_KEY,
};

const USER: u32 = 65_532;

impl Inputs<'_> {
    pub fn impersonates(self) -> bool {
        let spec = &self.group.spec;
        spec.r#type == GroupType::KubeApiserver && spec.api_server().mode == ApiMode::Auth
    }

    pub(super) fn adapt_to_api_proxy(self, pod: &mut Value) {
        remove(&mut pod["metadata"]["annotations"], FLOWS);
        let spec = &mut pod["spec"];
        if self.impersonates() {
            spec["serviceAccountName"] = json!(self.settings.impersonating_account);
        }
        spec["volumes"][0] =
            json!({"name": CONFIG_VOLUME, "projected": objects::files(self.group)});

        let container = &mut spec["containers"][0];
        container["args"] = json!([
            "api-proxy",
            format!("--config={CONFIG_FOLDER}/{CONFIG_KEY}")
        ]);
        let https = json!({"name": PORT_NAME, "containerPort": CONTAINER_PORT});
        container["ports"] = json!([container["ports"][0], https]);
        // It drains on SIGTERM, and has nothing to hand over.
        remove(container, "lifecycle");
        container["resources"] = self.resources(48, 512);
        let unprivileged = json!({
            "runAsNonRoot": true,
            "runAsUser": USER,
            "runAsGroup": USER,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        });
        container["securityContext"] = merged(unprivileged, json!(self.class.security_context));
    }
}

fn remove(object: &mut Value, key: &str) {
    if let Some(fields) = object.as_object_mut() {
        fields.remove(key);
    }
}
