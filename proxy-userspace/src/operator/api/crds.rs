//! The CustomResourceDefinitions: the derived schemas, with columns and the rules for names.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceColumnDefinition, CustomResourceDefinition, ValidationRule,
};
use kube::{CustomResourceExt, ResourceExt};

use super::{
    ClusterEgressPolicy, EgressPolicy, EgressService, IngressService, ProxyClass, ProxyGroup,
};

const HEADER: &str = "# Written by `outfall operator crds`. Edit the Rust types, not this file.\n";

/// A name, a type, a path, and whether only `-o wide` shows it.
type Column = (&'static str, &'static str, &'static str, bool);

#[rustfmt::skip]
const READINESS: [Column; 3] = [
    ("Ready", "string", r#".status.conditions[?(@.type=="Ready")].status"#, false),
    ("Reason", "string", r#".status.conditions[?(@.type=="Ready")].reason"#, false),
    ("Message", "string", r#".status.conditions[?(@.type=="Ready")].message"#, true),
];
#[rustfmt::skip]
const WARNING: Column = ("Warning", "string", r#".status.conditions[?(@.type!="Ready")].reason"#, false);
const ADDRESS: Column = ("Address", "string", ".status.address", false);
const SOURCE: Column = ("Source", "string", ".status.source", false);
const AGE: Column = ("Age", "date", ".metadata.creationTimestamp", false);
const GROUP: [Column; 7] = [
    ("Type", "string", ".spec.type", false),
    ("Class", "string", ".spec.proxyClass", false),
    ("Desired", "integer", ".status.desiredReplicas", false),
    ("Serving", "integer", ".status.readyReplicas", false),
    ("Up-to-date", "integer", ".status.updatedReplicas", false),
    ("URL", "string", ".status.url", false),
    ("Addresses", "string", ".status.sourceAddresses", true),
];
const FLOATING: [Column; 2] = [
    ("Floating", "string", ".status.addresses[0].address", false),
    ("Owner", "string", ".status.addresses[0].node", false),
];
const CLASS: [Column; 1] = [("Image", "string", ".spec.image", false)];
const SERVICE: [Column; 3] = [
    ("Group", "string", ".spec.proxyGroup", false),
    ("Target", "string", ".spec.target", false),
    ("Proxies", "integer", ".status.proxies", false),
];
const INGRESS: [Column; 4] = [
    ("Group", "string", ".spec.proxyGroup", false),
    ("Service", "string", ".spec.service", false),
    ("Address", "string", ".status.entrances[0].address", false),
    ("Proxies", "integer", ".status.proxies", false),
];
const POLICY: [Column; 3] = [
    ("Group", "string", ".spec.proxyGroup", false),
    ("Pods", "integer", ".status.pods", false),
    ("Overlapped", "string", OVERLAPPED, true),
];
const OVERLAPPED: &str = r#".status.conditions[?(@.type=="Overlapped")].status"#;

/// All definitions, as YAML documents.
pub fn manifest() -> anyhow::Result<String> {
    let label = name_rule(
        "[a-z0-9]",
        "the name becomes a label, so it has at most 63 characters and no dot",
    );
    let service_name = name_rule(
        "[a-z]",
        "the name becomes a Service's, so it has at most 63 characters, no dot, and a letter first",
    );
    let definitions = [
        complete::<ProxyGroup>(&[&GROUP, &READINESS, &FLOATING], Some(label.clone())),
        complete::<ProxyClass>(&[&CLASS], None),
        complete::<EgressService>(
            &[&SERVICE, &READINESS, &[WARNING, ADDRESS, SOURCE]],
            Some(service_name),
        ),
        complete::<IngressService>(&[&INGRESS, &READINESS, &[WARNING]], Some(label)),
        complete::<EgressPolicy>(&[&POLICY, &READINESS, &[WARNING, SOURCE]], None),
        complete::<ClusterEgressPolicy>(&[&POLICY, &READINESS, &[WARNING, SOURCE]], None),
    ];
    let mut text = HEADER.to_owned();
    for definition in definitions {
        text += "---\n";
        text += &serde_saphyr::to_string(&definition)?;
    }
    Ok(text)
}

fn name_rule(first: &str, message: &str) -> ValidationRule {
    ValidationRule {
        rule: format!("self.metadata.name.matches('^{first}[-a-z0-9]{{0,62}}$')"),
        message: Some(message.to_owned()),
        ..Default::default()
    }
}

fn complete<K: CustomResourceExt>(
    columns: &[&[Column]],
    rule: Option<ValidationRule>,
) -> CustomResourceDefinition {
    let column = |(name, kind, path, wide): Column| CustomResourceColumnDefinition {
        name: name.to_owned(),
        type_: kind.to_owned(),
        json_path: path.to_owned(),
        priority: wide.then_some(1),
        ..Default::default()
    };
    let mut definition = K::crd();
    // Deleting a definition deletes its objects, and with them the traffic.
    let annotations = definition.annotations_mut();
    annotations.insert("helm.sh/resource-policy".into(), "keep".into());
    for version in &mut definition.spec.versions {
        let columns = columns.concat().into_iter().chain([AGE]);
        version.additional_printer_columns = Some(columns.map(column).collect());
        let schema = version.schema.as_mut();
        if let Some(root) = schema.and_then(|schema| schema.open_api_v3_schema.as_mut()) {
            root.x_kubernetes_validations = rule.clone().map(|rule| vec![rule]);
        }
    }
    definition
}
