//! Whether an object is the operator's, and whether it still is as the operator wants it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{FieldsV1, ManagedFieldsEntry, ObjectMeta};
use kube::{Resource, ResourceExt};
use serde_json::Value;

use crate::operator::names::{MANAGED_BY, MANAGER};

/// The annotation with the digest of the last apply, which shows when a field is no longer wanted.
pub const APPLIED: &str = "outfall.dev/applied";
/// What nobody else may add to. Labels and annotations are open to all.
const CONTENT: [&str; 3] = ["f:spec", "f:data", "f:binaryData"];

/// Either mark will do, so that the other comes back when it is removed.
pub fn is_ours(object: &impl Resource) -> bool {
    let manager = object.labels().get(MANAGED_BY);
    object.annotations().contains_key(APPLIED) || manager.is_some_and(|name| name == MANAGER)
}

/// Whether `live` has all that `desired` has. The API server's defaults add fields, and it
/// leaves out empty ones.
pub fn covers(live: &Value, desired: &Value) -> bool {
    match (live, desired) {
        (_, Value::Null) => true,
        (_, Value::Object(fields)) => fields
            .iter()
            .all(|(key, wanted)| covers(&live[key], wanted)),
        (Value::Array(have), Value::Array(want)) => {
            have.len() == want.len() && have.iter().zip(want).all(|(a, b)| covers(a, b))
        }
        (Value::Null, Value::Array(want)) => want.is_empty(),
        (Value::Null, _) => *desired == false || *desired == "" || *desired == 0,
        _ => live == desired,
    }
}

/// Drops the bulk of the metadata, and keeps the evidence of edits to what the operator applied.
pub fn slim(metadata: &mut ObjectMeta) {
    let annotations = metadata.annotations.as_ref();
    let applied = annotations.is_some_and(|annotations| annotations.contains_key(APPLIED));
    let entries = metadata.managed_fields.take().filter(|_| applied);
    let edits: Vec<_> = entries.into_iter().flatten().filter(is_edit).collect();
    metadata.managed_fields = (!edits.is_empty()).then_some(edits);
}

pub fn is_edited(object: &impl Resource) -> bool {
    object.managed_fields().iter().any(is_edit)
}

fn is_edit(entry: &ManagedFieldsEntry) -> bool {
    let has_content = |fields: &FieldsV1| CONTENT.iter().any(|key| fields.0.get(key).is_some());
    !is_apply(entry) && entry.fields_v1.as_ref().is_some_and(has_content)
}

fn is_apply(entry: &ManagedFieldsEntry) -> bool {
    entry.manager.as_deref() == Some(MANAGER) && entry.operation.as_deref() == Some("Apply")
}

/// Credits the operator with the content that others have written. An apply removes only what its
/// own manager wrote, so after this the next one undoes their additions too.
pub fn claim(entries: &[ManagedFieldsEntry]) -> Vec<ManagedFieldsEntry> {
    let (own, mut others): (Vec<_>, Vec<_>) = entries.iter().cloned().partition(is_apply);
    let own = own.into_iter().next().and_then(|entry| entry.fields_v1);
    let mut fields = own.map(|fields| fields.0).unwrap_or_default();
    let sets = others.iter_mut().flat_map(|entry| &mut entry.fields_v1);
    for set in sets.filter_map(|set| set.0.as_object_mut()) {
        for (key, content) in CONTENT.iter().filter_map(|key| set.remove_entry(*key)) {
            unite(&mut fields[key], content);
        }
    }
    others.push(ManagedFieldsEntry {
        manager: Some(MANAGER.into()),
        operation: Some("Apply".into()),
        api_version: entries.first().and_then(|entry| entry.api_version.clone()),
        fields_type: Some("FieldsV1".into()),
        fields_v1: Some(FieldsV1(fields)),
        ..Default::default()
    });
    others
}

fn unite(into: &mut Value, from: Value) {
    match (into, from) {
        (Value::Object(into), Value::Object(from)) => {
            for (key, value) in from {
                unite(into.entry(key).or_insert(Value::Null), value);
            }
        }
        (into, from) => *into = from,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn defaults_are_no_drift_but_a_changed_or_longer_list_is() {
        let desired = json!({"ports": [{"port": 80}], "off": false, "none": []});
        let live = |ports| json!({"ports": ports, "type": "ClusterIP"});
        let defaulted = json!([{"port": 80, "protocol": "TCP"}]);
        assert!(covers(&live(defaulted), &desired));
        for ports in [
            json!([{"port": 81}]),
            json!([{"port": 80}, {"port": 81}]),
            json!(null),
        ] {
            assert!(!covers(&live(ports), &desired));
        }
    }

    #[test]
    fn claiming_takes_others_content_and_leaves_them_their_labels() {
        let entries: Vec<ManagedFieldsEntry> = serde_json::from_value(json!([
            {"manager": MANAGER, "operation": "Apply", "fieldsV1": {"f:data": {"f:a": {}}}},
            {"manager": "kubectl", "operation": "Update",
             "fieldsV1": {"f:data": {"f:b": {}}, "f:metadata": {"f:labels": {}}}},
        ]))
        .unwrap();
        assert!(entries.iter().any(is_edit));
        let fields = claim(&entries)
            .into_iter()
            .map(|entry| entry.fields_v1.unwrap().0);
        let expected = [
            json!({"f:metadata": {"f:labels": {}}}),
            json!({"f:data": {"f:a": {}, "f:b": {}}}),
        ];
        assert_eq!(fields.collect::<Vec<_>>(), expected);
    }
}
