mod plans;
mod sandboxes;
mod waiting;

use std::sync::Arc;

use super::{
    members::Members,
    plan::{Planner, Settings},
    sandbox::{Sandboxes, tests::sandbox},
    view::View,
};
use crate::model::capture::{Action, Plan};

fn planner() -> Planner {
    Planner::new(Settings {
        own_namespace: "outfall".into(),
        ..Settings::default()
    })
}

/// One for each Pod.
fn sandboxes(view: &View) -> Sandboxes {
    let pods = view.pods.iter();
    let each = pods.map(|(key, pod)| sandbox(&key.namespace, &key.name, &pod.uid));
    each.map(|sandbox| (sandbox.pod.name.clone(), Arc::new(sandbox)))
        .collect()
}

fn plan_of(view: &View) -> Plan {
    planner().plan(view, &Members::default().join(view, &sandboxes(view)))
}

/// As in `a: 1 2, b: wait`.
fn summary(plan: &Plan) -> String {
    let word = |action: &Action| match action {
        Action::Policy { number, .. } => format!(" {number}"),
        Action::Service { is_admitted, .. } => format!(" admitted={is_admitted}"),
        Action::Refuse => " refuse".into(),
        Action::Wait => " wait".into(),
    };
    let pods = plan.pods.iter().map(|(uid, pod)| {
        let words = String::from_iter(pod.entries.iter().map(|entry| word(&entry.action)));
        format!("{uid}:{words}")
    });
    Vec::from_iter(pods).join(", ")
}
