//! Every field of the custom resources, from their schemas.

use serde_json::Value;

use super::{code, literal, sentence, table, type_of};
use crate::operator::api;

const INTRODUCTION: &str = "# Resources

These are the fields of the operator's resources, all in `outfall.dev/v1alpha1`. `kubectl explain` shows the same
text. A field with no description means what the field of that name means in a Pod or a Service.

[Groups](groups.md), [Policies](policies.md), [EgressServices](egress-services.md) and [IngressServices](ingress-services.md)
describe how they behave, and [Conditions](conditions.md) what their status can say.
";

pub fn page() -> String {
    let manifest = api::manifest().expect("the CRDs");
    let definitions: Vec<Value> = serde_saphyr::from_multiple(&manifest).expect("YAML");
    let mut page = INTRODUCTION.to_owned();
    for spec in definitions.iter().map(|definition| &definition["spec"]) {
        let schema = &spec["versions"][0]["schema"]["openAPIV3Schema"];
        let scope = match spec["scope"].as_str() {
            Some("Cluster") => "the whole cluster",
            _ => "a namespace",
        };
        let (kind, about) = (literal(&spec["names"]["kind"]), description(schema));
        page += &format!("\n## {kind}\n\n{about} It belongs to {scope}.\n");
        for part in ["spec", "status"] {
            let mut rows = Vec::new();
            add_fields(&schema["properties"][part], "", &mut rows);
            let title = format!("under `{part}`");
            page += &table([&title, "type", "default", "meaning"], &rows);
        }
    }
    page
}

fn description(schema: &Value) -> String {
    sentence(schema["description"].as_str().unwrap_or_default())
}

/// The insides of conditions and label selectors are Kubernetes' own.
fn is_standard(name: &str, schema: &Value) -> bool {
    name == "conditions" || schema["properties"]["matchLabels"].is_object()
}

fn add_fields(parent: &Value, prefix: &str, rows: &mut Vec<[String; 4]>) {
    for (name, schema) in parent["properties"].as_object().into_iter().flatten() {
        let mut required = parent["required"].as_array().into_iter().flatten();
        let default = match schema.get("default") {
            Some(value) => code(&literal(value)),
            None if required.any(|key| key == name) => "required".into(),
            None => String::new(),
        };
        let path = format!("{prefix}{name}");
        rows.push([code(&path), type_of(schema), default, description(schema)]);
        if !is_standard(name, schema) {
            add_fields(schema, &format!("{path}."), rows);
            add_fields(&schema["items"], &format!("{path}[]."), rows);
        }
    }
}
