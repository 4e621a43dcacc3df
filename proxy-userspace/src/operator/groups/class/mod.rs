//! Whether a class fits a group, and leaves its drain whole. What Kubernetes itself would refuse
//! is left to the API server.

#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, net::IpAddr, ops::RangeInclusive, path::Path, sync::Arc};

use hyper::Uri;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    api_server::objects::{CONTAINER_PORT, PORT_NAME},
    template::{CAPABILITIES, CONFIG_FOLDER, CONFIG_VOLUME, FLOWS, Inputs, POD_FIELDS},
};
use crate::{
    model::floating::Floating,
    operator::{
        api::{GroupType, Raw},
        names::{self, CHECKS_PORT, CONTAINER, HTTP_PORT},
    },
};

const OWN_PREFIX: &str = "outfall.dev/";
/// Beside the group's own. With the first, a release of the chart would select these Pods.
const SELECTING_LABELS: [&str; 5] = [
    "app.kubernetes.io/instance",
    "apps.kubernetes.io/pod-index",
    "controller-revision-hash",
    "pod-template-generation",
    "statefulset.kubernetes.io/pod-name",
];
/// The flags of `outfall run` that have no part in a drain.
const FREE_FLAGS: [&str; 2] = ["OUTFALL_FLOW_LOG", "OUTFALL_INTERFACE"];
const TOKEN_OF: &str = "kubernetes.io/service-account.name";
const OWN_PATHS: [&str; 3] = [
    CONFIG_FOLDER,
    "/outfall",
    "/var/run/secrets/kubernetes.io/serviceaccount",
];
const LISTEN_PORTS: RangeInclusive<u64> = 10_000..=29_999;
const CONTROL_PLANE_PORTS: [u16; 3] = [2379, 2380, 6443];

/// Each fault names its key, its cause and its cure.
pub fn faults(inputs: Inputs) -> Vec<String> {
    let mut validator = Validator {
        inputs,
        faults: Vec::new(),
    };
    validator.metadata();
    validator.variables();
    validator.containers();
    validator.volumes();
    validator.placement();
    match inputs.group.spec.r#type {
        GroupType::Egress | GroupType::Ingress => validator.privileges(),
        GroupType::KubeApiserver => validator.without_data_plane(),
    }
    validator.faults
}

/// The faults of a class that would bring the impersonating account's token into other Pods. It
/// cannot name an account, so only a Secret with a long-lived token is left as a way.
pub fn token_leaks(inputs: Inputs, secrets: &[Arc<Secret>]) -> Vec<String> {
    let account = inputs.settings.impersonating_account.as_ref();
    let is_its_token = |secret: &&Arc<Secret>| {
        account.is_some() && secret.annotations().get(TOKEN_OF) == account && !inputs.impersonates()
    };
    let tokens = secrets
        .iter()
        .filter(is_its_token)
        .map(|secret| secret.name_any());
    // Wherever it stands: volumes, variables and containers each have their own ways to name one.
    let named = tokens.filter(|name| {
        json!(inputs.class)
            .to_string()
            .contains(&format!(":\"{name}\""))
    });
    named
        .map(|name| format!("Secret {name} holds the token that may impersonate; do not name it"))
        .collect()
}

struct Validator<'a> {
    inputs: Inputs<'a>,
    faults: Vec<String>,
}

impl Validator<'_> {
    fn refuse(&mut self, key: &str, why: impl AsRef<str>) {
        self.faults.push(format!("{key}: {}", why.as_ref()));
    }

    fn metadata(&mut self) {
        let (class, own) = (self.inputs.class, names::labels(""));
        for key in class.labels.keys() {
            let selects = own.contains_key(key) || SELECTING_LABELS.contains(&key.as_str());
            if selects || key.starts_with(OWN_PREFIX) {
                self.refuse("labels", format!("{key} selects the Pods; remove it"));
            }
        }
        for key in class.annotations.keys() {
            if key == FLOWS || key.starts_with(OWN_PREFIX) {
                self.refuse("annotations", format!("{key} steers rolls; remove it"));
            }
        }
    }

    fn variables(&mut self) {
        for name in self
            .inputs
            .class
            .env
            .iter()
            .map(|variable| text(variable, "name"))
        {
            let is_flag = name.starts_with("OUTFALL_")
                && !FREE_FLAGS.contains(&name)
                && name != "OUTFALL_LOG";
            if is_flag || POD_FIELDS.iter().any(|field| field.0 == name) {
                self.refuse("env", format!("the drain depends on {name}; remove it"));
            }
        }
    }

    fn containers(&mut self) {
        let class = self.inputs.class;
        let mut taken = BTreeSet::from([CONTAINER]);
        for (key, list) in [
            ("extraInitContainers", &class.extra_init_containers),
            ("extraContainers", &class.extra_containers),
        ] {
            for container in list {
                let name = text(container, "name");
                if name.is_empty() || text(container, "image").is_empty() {
                    self.refuse(key, "each needs a name and an image");
                } else if !taken.insert(name) {
                    self.refuse(key, format!("the name {name} is taken; choose another"));
                }
                self.ports(key, name, &json!(container)["ports"]);
            }
        }
        for container in class
            .extra_containers
            .iter()
            .map(|container| json!(container))
        {
            let job = if is_tunnel(&container) {
                "may change the Pod's network"
            } else if self.is_webhook(&container) {
                "serves the group's announce.url"
            } else {
                continue;
            };
            if !self.awaits_the_drain(&container) {
                let name = container["name"].as_str().unwrap_or_default();
                let why = format!(
                    "{name} {job}, and would be stopped as the drain begins; move it to \
                     extraInitContainers, with restartPolicy: Always"
                );
                self.refuse("extraContainers", why);
            }
        }
    }

    fn ports(&mut self, key: &str, container: &str, ports: &Value) {
        for port in items(ports) {
            let number = port["containerPort"].as_u64().unwrap_or_default();
            let clash = if port["name"] == HTTP_PORT || port["name"] == CHECKS_PORT {
                "has the name of the proxy's, which health checks go by"
            } else if number == u64::from(self.inputs.http_port()) {
                "is the proxy's httpPort"
            } else if self.inputs.group.spec.r#type == GroupType::KubeApiserver {
                if number != u64::from(CONTAINER_PORT) && port["name"] != PORT_NAME {
                    continue;
                }
                "has the number or the name of the one that serves the API"
            } else if self.is_members_port(number) {
                "is the one of the heartbeats"
            } else if LISTEN_PORTS.contains(&number) {
                "lies among the listen ports, 10000-29999"
            } else {
                continue;
            };
            let why = format!("port {number} of {container} {clash}; choose another");
            self.refuse(key, why);
        }
    }

    fn is_members_port(&self, number: u64) -> bool {
        !self.inputs.group.spec.addresses.is_empty() && number == u64::from(Floating::DEFAULT_PORT)
    }

    /// Whether it declares the port of a webhook that is on loopback.
    fn is_webhook(&self, container: &Value) -> bool {
        let announce = self.inputs.group.spec.announce.as_ref();
        let url = announce.and_then(|announce| announce.url.as_ref()?.parse::<Uri>().ok());
        url.is_some_and(|url| {
            let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
            let is_local =
                host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
            let number = url.port_u16().unwrap_or(80);
            is_local && items(&container["ports"]).any(|port| port["containerPort"] == number)
        })
    }

    /// Whether its hook holds its SIGTERM back. What a command does cannot be told.
    fn awaits_the_drain(&self, container: &Value) -> bool {
        let hook = &container["lifecycle"]["preStop"];
        let get = &hook["httpGet"];
        let path = get["path"].as_str().and_then(|path| path.split('?').next());
        // On the host's network, kubelet knows no address of its own for a Pod.
        let arrives = !self.inputs.group.spec.host_network || get["host"].is_string();
        let asks = path == Some("/preshutdown")
            && get["port"] == self.inputs.http_port()
            && self.inputs.group.spec.r#type != GroupType::KubeApiserver;
        hook["exec"].is_object() || (asks && arrives)
    }

    fn volumes(&mut self) {
        let class = self.inputs.class;
        let mut taken = BTreeSet::from([CONFIG_VOLUME]);
        for name in class
            .extra_volumes
            .iter()
            .map(|volume| text(volume, "name"))
        {
            if !taken.insert(name) {
                let why = format!("the name {name} is taken; choose another");
                self.refuse("extraVolumes", why);
            }
        }
        for mount in &class.extra_volume_mounts {
            let (name, path) = (text(mount, "name"), text(mount, "mountPath"));
            let place = Path::new("/").join(path);
            let why = if !taken.contains(name) {
                format!("there is no volume {name:?}; add it to extraVolumes")
            } else if place.parent().is_none() || OWN_PATHS.iter().any(|own| place.starts_with(own))
            {
                format!("{path:?} would hide the proxy's own files; choose another mountPath")
            } else {
                continue;
            };
            self.refuse("extraVolumeMounts", why);
        }
    }

    fn placement(&mut self) {
        let (class, group) = (self.inputs.class, &self.inputs.group.spec);
        if group.per_node && !class.topology_spread_constraints.is_empty() {
            let why = "a group with perNode has nothing to spread; use another class";
            self.refuse("topologySpreadConstraints", why);
        }
        if group.host_network && CONTROL_PLANE_PORTS.contains(&self.inputs.http_port()) {
            let why = "on the host's network it is the control plane's; choose another";
            self.refuse("httpPort", why);
        }
        if self.is_members_port(self.inputs.http_port().into()) {
            self.refuse(
                "httpPort",
                "it is the port of the heartbeats; choose another",
            );
        }
    }

    fn privileges(&mut self) {
        let context = self.inputs.security_context();
        if context["runAsUser"] != 0 || context["runAsNonRoot"] != false {
            let why = "only root gets added capabilities; remove runAsUser and runAsNonRoot";
            self.refuse("securityContext", why);
        }
        for lacking in CAPABILITIES
            .iter()
            .filter(|capability| !grants(&context, capability))
        {
            let why = format!("the proxy needs the capability {lacking}; keep it in `add`");
            self.refuse("securityContext", why);
        }
    }

    fn without_data_plane(&mut self) {
        let class = self.inputs.class;
        let context = json!(class.security_context);
        let why = "a group of type kube-apiserver has no data plane to use this; use another class";
        if class.flows.is_some() {
            self.refuse("flows", why);
        }
        if CAPABILITIES
            .iter()
            .any(|capability| grants(&context, capability))
        {
            self.refuse("securityContext", why);
        }
        for name in class.env.iter().map(|variable| text(variable, "name")) {
            if FREE_FLAGS.contains(&name) {
                self.refuse("env", format!("{name}: {why}"));
            } else if name.starts_with("KUBERNETES_SERVICE_") {
                self.refuse(
                    "env",
                    format!("{name} would send tokens elsewhere; remove it"),
                );
            }
        }
        if self.inputs.http_port() == CONTAINER_PORT {
            self.refuse("httpPort", "the API is served there; choose another");
        }
    }
}

/// A container cannot make an interface or a route without this capability.
fn is_tunnel(container: &Value) -> bool {
    grants(&container["securityContext"], "NET_ADMIN")
}

/// Runtimes apply `ALL` first, and then let a drop by name win.
fn grants(context: &Value, capability: &str) -> bool {
    let lists = |key: &str, wanted: &str| {
        let mut names = items(&context["capabilities"][key]).filter_map(Value::as_str);
        names.any(|name| name.eq_ignore_ascii_case(wanted))
    };
    let added = lists("add", capability) || (lists("add", "ALL") && !lists("drop", "ALL"));
    context["privileged"] == true || (added && !lists("drop", capability))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text<'a>(part: &'a Raw, key: &str) -> &'a str {
    part.0.get(key).and_then(Value::as_str).unwrap_or_default()
}
