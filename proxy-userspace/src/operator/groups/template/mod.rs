//! The Pod template of a group, as a function of the group, its class and the installation.
//! A test holds it to the chart's.

mod api_proxy;
mod memory;
#[cfg(test)]
mod tests;

use std::time::Duration;

use kube::ResourceExt;
use serde_json::{Value, json};

use self::memory::memory;
use super::key;
use crate::{
    model::{
        drain::RESET_COST,
        settings::{DrainSettings, Limits},
    },
    operator::{
        api::{GroupType, ProxyClassSpec, ProxyGroup, Raw},
        context::Settings,
        names::{self, CHECKS_PORT, CONFIG_KEY, CONTAINER, HTTP_PORT},
    },
};

/// The annotation with the digest of all in a template but an image that can change in place.
pub const REVISION: &str = "outfall.dev/revision";
pub const FLOWS: &str = "outfall/flows";
pub const CONFIG_VOLUME: &str = "outfall-config";
pub const CONFIG_FOLDER: &str = "/etc/outfall";
pub const CAPABILITIES: [&str; 3] = ["NET_ADMIN", "NET_RAW", "SYS_ADMIN"];
/// Variables, and the fields of the Pod that they hold.
pub const POD_FIELDS: [(&str, &str); 4] = [
    ("NODE_NAME", "spec.nodeName"),
    ("POD_IPS", "status.podIPs"),
    ("POD_NAME", "metadata.name"),
    ("POD_NAMESPACE", "metadata.namespace"),
];

const DEFAULT_HTTP_PORT: u16 = 9002;
const FIRST_CHECKS_PORT: u16 = 9006;
/// After a drain's deadline, for the handover's checks and the report.
const SHUTDOWN_SECONDS: u64 = 15;
/// The least that is left after the resets of a full table, which can outlast the deadline.
const AFTER_RESETS_SECONDS: u64 = 5;

/// All that a group's objects are made from.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub settings: &'a Settings,
    pub group: &'a ProxyGroup,
    pub class: &'a ProxyClassSpec,
}

/// What tells whether a Pod was made from a template.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Version {
    pub revision: String,
    pub image: String,
}

pub struct Template {
    pub body: Value,
    pub version: Version,
}

impl Inputs<'_> {
    pub fn template(self) -> Template {
        let mut body = self.pod();
        let image = self.class.image.as_ref().unwrap_or(&self.settings.image);
        if self.group.spec.r#type == GroupType::KubeApiserver {
            self.adapt_to_api_proxy(&mut body);
        }
        if !self.upgrades_in_place() {
            body["spec"]["containers"][0]["image"] = json!(image);
        }
        let revision = format!("{:.16}", names::digest(body.to_string()));
        body["metadata"]["annotations"][REVISION] = json!(revision);
        body["spec"]["containers"][0]["image"] = json!(image);
        let image = image.clone();
        let version = Version { revision, image };
        Template { body, version }
    }

    /// An API proxy's sessions are in its process. Under a `Local` policy, a node whose Pod is
    /// unready drops what the balancer still sends, while one whose Pod terminates does not.
    fn upgrades_in_place(self) -> bool {
        self.group.spec.r#type != GroupType::KubeApiserver && !self.group.spec.is_local()
    }

    pub fn flows(self) -> u32 {
        self.class.flows.unwrap_or(Limits::default().flows)
    }

    pub fn http_port(self) -> u16 {
        self.class.http_port.unwrap_or(DEFAULT_HTTP_PORT)
    }

    /// The first that nothing else in the Pod declares.
    fn checks_port(self) -> u16 {
        let containers =
            (self.class.extra_init_containers.iter()).chain(&self.class.extra_containers);
        let ports =
            containers.filter_map(|container| json!(container)["ports"].as_array().cloned());
        let ports = Vec::from_iter(ports.flatten());
        let is_free = |&port: &u16| {
            port != self.http_port()
                && ports
                    .iter()
                    .all(|declared| declared["containerPort"] != port)
        };
        (FIRST_CHECKS_PORT..=u16::MAX)
            .find(is_free)
            .unwrap_or(FIRST_CHECKS_PORT)
    }

    /// One that cannot be read is refused with the group's config, for which the Pods wait.
    pub fn deadline(self) -> Duration {
        let drain = self.group.spec.drain.as_ref();
        let given =
            drain.and_then(|drain| humantime::parse_duration(drain.deadline.as_ref()?).ok());
        given.unwrap_or(DrainSettings::default().deadline)
    }

    fn pod(self) -> Value {
        let (class, spec, name) = (self.class, &self.group.spec, self.group.name_any());
        let mut labels = class.labels.clone();
        labels.extend(names::labels(&name));
        // A table's size is fixed when it is made, so a new size needs new Pods.
        let annotations = json!({
            FLOWS: self.flows().to_string(),
            "kubectl.kubernetes.io/default-container": CONTAINER,
        });
        let config = match spec.host_network {
            true => json!({"name": CONFIG_VOLUME, "projected": key::files(self.group)}),
            false => json!({"name": CONFIG_VOLUME, "configMap": {"name": names::of_group(&name)}}),
        };
        let seconds = |time: Duration| time.as_secs_f64().ceil() as u64;
        let grace = (seconds(self.deadline()) + SHUTDOWN_SECONDS)
            .max(seconds(RESET_COST * self.flows()) + AFTER_RESETS_SECONDS);
        let linux = json!({"kubernetes.io/os": "linux"});
        let pod = json!({
            "serviceAccountName": self.settings.service_account,
            "terminationGracePeriodSeconds": grace,
            // Links would make OUTFALL_* variables of a Service whose name begins with "outfall".
            "enableServiceLinks": false,
            "hostNetwork": spec.host_network.then_some(true),
            "dnsPolicy": if spec.host_network { "ClusterFirstWithHostNet" } else { "ClusterFirst" },
            "imagePullSecrets": self.pull_secrets(),
            "nodeSelector": merged(linux, json!(class.node_selector)),
            "affinity": class.affinity,
            "tolerations": class.tolerations,
            "topologySpreadConstraints": self.spread(),
            "priorityClassName": class.priority_class_name.as_ref().or(self.settings.priority_class.as_ref()),
            "runtimeClassName": class.runtime_class_name,
            "securityContext": class.pod_security_context,
            "initContainers": class.extra_init_containers,
            "containers": listed([self.gateway()], &class.extra_containers),
            "volumes": listed([config], &class.extra_volumes),
        });
        let mut annotations = merged(annotations, json!(class.annotations));
        if let Some(stamp) = self.group.annotations().get(names::RESTARTED_AT) {
            annotations[names::RESTARTED_AT] = json!(stamp);
        }
        json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": pruned(pod)})
    }

    fn pull_secrets(self) -> Value {
        if !self.class.image_pull_secrets.is_empty() {
            return json!(self.class.image_pull_secrets);
        }
        let names = self.settings.image_pull_secrets.iter();
        names.map(|name| json!({"name": name})).collect()
    }

    fn spread(self) -> Value {
        if self.group.spec.per_node || !self.class.topology_spread_constraints.is_empty() {
            return json!(self.class.topology_spread_constraints);
        }
        json!([{
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": names::selector(&self.group.name_any())},
        }])
    }

    /// The proxy's container in a group that has a data plane, without its image.
    fn gateway(self) -> Value {
        let probe = |path: &str, period: u32, failures: u32| {
            json!({
                "httpGet": {"path": path, "port": HTTP_PORT},
                "periodSeconds": period,
                "timeoutSeconds": 3,
                "failureThreshold": failures,
            })
        };
        // Forwarding outlives a hung process, so killing it soon costs nothing.
        let fatal = |probe| merged(probe, json!({"terminationGracePeriodSeconds": 3}));
        let config = json!({"name": CONFIG_VOLUME, "mountPath": CONFIG_FOLDER, "readOnly": true});
        let policy = self.class.image_pull_policy.as_ref();
        let (request, limit) = memory(self.flows());
        // A StatefulSet's Pod can ignore a cordon, since it is evicted and drains before its node goes.
        let serving = match self.group.spec.per_node {
            true => "/servingz",
            false => "/servingz?exclude=cordon",
        };
        json!({
            "name": CONTAINER,
            "imagePullPolicy": policy.unwrap_or(&self.settings.image_pull_policy),
            "args": ["run", format!("--config={CONFIG_FOLDER}/{CONFIG_KEY}")],
            "env": listed(self.variables(), &self.class.env),
            "ports": [
                {"name": HTTP_PORT, "containerPort": self.http_port()},
                {"name": CHECKS_PORT, "containerPort": self.checks_port()},
            ],
            "lifecycle": {"preStop": {"exec": {"command": ["/outfall", "drain", "--hook"]}}},
            "startupProbe": fatal(probe("/livez", 1, 120)),
            "livenessProbe": fatal(probe("/livez", 5, 3)),
            "readinessProbe": probe(serving, 2, 2),
            "resources": self.resources(request, limit),
            "securityContext": self.security_context(),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": listed([config], &self.class.extra_volume_mounts),
        })
    }

    fn variables(self) -> Vec<Value> {
        let name = self.group.name_any();
        let is_gateway = self.group.spec.r#type != GroupType::KubeApiserver;
        let listen = if is_gateway {
            "LISTEN"
        } else {
            "HEALTH_LISTEN"
        };
        let mut own = vec![(listen, format!("[::]:{}", self.http_port()))];
        own.extend(is_gateway.then(|| ("CHECKS_LISTEN", format!("[::]:{}", self.checks_port()))));
        if self.group.spec.host_network {
            own.push(("HOST_NETWORK", "true".into()));
        }
        own.push(("CONFIG_MAP", names::of_group(&name)));
        own.extend(is_gateway.then(|| ("AWAIT_CONFIG_MAP", "true".into())));
        own.push(("PEER_SELECTOR", names::selector_text(&name)));
        own.extend((self.settings.json_logs).then(|| ("LOG_FORMAT", "json".into())));
        if let Some(witnesses) = &self.settings.witnesses {
            own.push(("MARKER_SERVICE", witnesses.marker_service.clone()));
            own.push(("WITNESS_DAEMON_SET", witnesses.daemon_set.clone()));
        }
        let field =
            |(name, path)| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let flag = |(name, value)| json!({"name": format!("OUTFALL_{name}"), "value": value});
        let is_public = self
            .class
            .metrics
            .as_ref()
            .is_some_and(|metrics| metrics.public);
        let key = (is_gateway && !is_public).then_some(("OUTFALL_STATUS_KEY", "metadata.uid"));
        let fields = POD_FIELDS.into_iter().chain(key).map(field);
        fields.chain(own.into_iter().map(flag)).collect()
    }

    /// The class's, with this memory in MiB unless it names any.
    fn resources(self, request: u64, limit: u64) -> Value {
        let given = json!(self.class.resources);
        let has = |resource| {
            !(given["requests"][resource].is_null() && given["limits"][resource].is_null())
        };
        let mut derived = json!({});
        if !has("cpu") {
            derived["requests"]["cpu"] = "50m".into();
        }
        if !has("memory") {
            derived["requests"]["memory"] = format!("{request}Mi").into();
            derived["limits"]["memory"] = format!("{limit}Mi").into();
        }
        merged(derived, given)
    }

    /// Root, because Kubernetes gives added capabilities to no other user.
    pub fn security_context(self) -> Value {
        let given = json!(self.class.security_context);
        let mut own =
            json!({"runAsUser": 0, "runAsNonRoot": false, "readOnlyRootFilesystem": true});
        if given["privileged"] != true {
            own["capabilities"] = json!({"drop": ["ALL"], "add": CAPABILITIES});
            own["seccompProfile"] = json!({"type": "RuntimeDefault"});
        }
        merged(own, given)
    }
}

fn listed(own: impl IntoIterator<Item = Value>, extra: &[Raw]) -> Value {
    let extra = extra.iter().map(|part| json!(part));
    own.into_iter().chain(extra).collect()
}

/// Objects are merged key by key, and a list is replaced whole.
fn merged(base: Value, over: Value) -> Value {
    match (base, over) {
        (Value::Object(mut base), Value::Object(over)) => {
            for (key, value) in over {
                let place = base.entry(key).or_insert(Value::Null);
                *place = merged(place.take(), value);
            }
            base.into()
        }
        (base, Value::Null) => base,
        (_, over) => over,
    }
}

/// Drops what is unset, so that a later release's new setting changes no revision.
fn pruned(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| ![Value::Null, json!([]), json!({})].contains(value));
    }
    object
}
