//! A label selector, with the limits that Kubernetes' own type leaves out of a schema.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Selector {
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 32, "additionalProperties" = {"type": "string", "maxLength": 63}))]
    pub match_labels: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Requirement {
    #[schemars(length(min = 1, max = 317))]
    pub key: String,
    pub operator: Operator,
    /// In and NotIn need some, and the other operators take none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 63)))]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Selector {
    /// An empty selector matches all.
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        let holds = |requirement: &Requirement| {
            let value = labels.get(&requirement.key);
            let is_listed = || value.is_some_and(|value| requirement.values.contains(value));
            match requirement.operator {
                Operator::In => is_listed(),
                Operator::NotIn => !is_listed(),
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        };
        (self.match_labels.iter()).all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(holds)
    }

    /// The error begins with the field, as in `matchExpressions[0]: `.
    pub fn check(&self) -> Result<(), String> {
        for (n, requirement) in self.match_expressions.iter().enumerate() {
            let operator = requirement.operator;
            let why = match (operator, requirement.values.is_empty()) {
                (Operator::In | Operator::NotIn, true) => "needs values",
                (Operator::Exists | Operator::DoesNotExist, false) => "takes no values",
                _ => continue,
            };
            return Err(format!("matchExpressions[{n}]: {operator:?} {why}"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
    use kube::core::SelectorExt;
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_selector_matches_what_that_of_kube_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut matched = 0;
        for _ in 0..2_000 {
            let operator = ["In", "NotIn", "Exists", "DoesNotExist"][random.usize(..4)];
            let (count, exact) = (random.usize(..4), random.usize(..2));
            let mut word = || random.char('a'..='c').to_string();
            let labels = BTreeMap::from_iter((0..count).map(|_| (word(), word())));
            let written = json!({
                "matchLabels": BTreeMap::from_iter((0..exact).map(|_| (word(), word()))),
                "matchExpressions": [{"key": word(), "operator": operator, "values": [word()]}],
            });
            let theirs: LabelSelector = from_value(written.clone()).unwrap();
            let theirs = kube::core::Selector::try_from(theirs).unwrap();
            let ours: Selector = from_value(written).unwrap();
            assert_eq!(ours.matches(&labels), theirs.matches(&labels), "{ours:?}");
            matched += usize::from(ours.matches(&labels));
        }
        assert!((200..1_800).contains(&matched), "{matched}");
    }
}
