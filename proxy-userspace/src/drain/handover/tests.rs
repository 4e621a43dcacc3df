use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

use super::verdict::{self, Doubt, Verdict};

/// The objects of a healthy Pod on the host's network, with the values at some paths replaced.
struct World(Value);

fn world(changes: &[(&str, Value)]) -> World {
    let mut world = json!({
        "pod": {
            "metadata": {"ownerReferences": [owner("DaemonSet")]},
            "spec": {"restartPolicy": "Always"},
        },
        "node": {
            "metadata": {"name": "n1", "labels": {"zone": "a", "cores": "8"}},
            "status": {"conditions": [condition("Ready")]},
        },
        "set": {"metadata": {"uid": "u"}, "spec": {"template": {"spec": {"hostNetwork": true}}}},
        "namespace": {},
    });
    for (path, value) in changes {
        let path = path.replace("template", "set.spec.template.spec");
        *path
            .split('.')
            .fold(&mut world, |object, key| &mut object[key]) = value.clone();
    }
    World(world)
}

fn owner(kind: &str) -> Value {
    json!({"kind": kind, "name": "outfall", "uid": "u", "controller": true})
}

fn condition(kind: &str) -> Value {
    json!({"type": kind, "status": "True"})
}

fn disruption(reason: &str) -> (&'static str, Value) {
    let condition = json!({"type": "DisruptionTarget", "status": "True", "reason": reason});
    ("pod.status.conditions", json!([condition]))
}

fn pressure() -> (&'static str, Value) {
    let conditions = json!([condition("Ready"), condition("DiskPressure")]);
    ("node.status.conditions", conditions)
}

fn shutdown() -> (&'static str, Value) {
    let conditions = json!([{"type": "Ready", "status": "False"}]);
    ("node.status.conditions", conditions)
}

fn taint(key: &str, effect: &str) -> (&'static str, Value) {
    let taint = json!({"key": key, "value": "v", "effect": effect});
    ("node.spec.taints", json!([taint]))
}

impl World {
    fn get<T: DeserializeOwned>(&self, name: &str) -> T {
        from_value(self.0[name].clone()).unwrap()
    }

    fn living(&self, has_new_image: bool) -> Result<Verdict, Doubt> {
        verdict::of_a_living_pod(&self.get("pod"), has_new_image, Ok(self.get("node")))
    }

    fn deleted(&self) -> Result<Verdict, Doubt> {
        let (pod, node) = (self.get("pod"), self.get("node"));
        verdict::of_a_deleted_pod(&pod, &node, &self.get("set"), &self.get("namespace"))
    }
}

#[test]
fn a_living_pod_keeps_its_datapath_unless_more_than_the_container_may_go() {
    assert_eq!(world(&[]).living(false), Ok(Verdict::Restart));
    assert_eq!(world(&[]).living(true), Ok(Verdict::NewImage));
    for (change, word) in [
        (disruption("PreemptionByScheduler"), "Preemption"),
        (shutdown(), "shutting down"),
        (("pod.spec.restartPolicy", json!("Never")), "may end"),
        (("pod.spec.activeDeadlineSeconds", json!(9)), "may end"),
        (
            ("pod.metadata.ownerReferences", json!([owner("Node")])),
            "static",
        ),
    ] {
        let world = world(&[change]);
        for has_new_image in [false, true] {
            assert!(world.living(has_new_image).unwrap_err().contains(word));
        }
    }
}

#[test]
fn only_a_new_image_explains_a_stop_on_a_node_that_is_pressed_or_cannot_be_read() {
    let world = world(&[pressure()]);
    assert!(world.living(false).unwrap_err().contains("DiskPressure"));
    assert_eq!(world.living(true), Ok(Verdict::NewImage));
    let unread = |new| verdict::of_a_living_pod(&world.get("pod"), new, Err("403".into()));
    assert_eq!(unread(false), Err("403".into()));
    assert_eq!(unread(true), Ok(Verdict::NewImage));
}

#[test]
fn a_deleted_pod_hands_over_only_if_another_will_come_to_its_node() {
    for change in [
        disruption("EvictionByEvictionAPI"),
        taint("node.kubernetes.io/unschedulable", "NoSchedule"),
        taint("busy", "PreferNoSchedule"),
        ("template.nodeSelector", json!({"zone": "a"})),
    ] {
        assert_eq!(world(&[change]).deleted(), Ok(Verdict::Replacement));
    }
    let now = || json!("2026-01-01T00:00:00Z");
    for (change, word) in [
        (("set.metadata.deletionTimestamp", now()), "DaemonSet is"),
        (("set.metadata.uid", json!("reinstalled")), "DaemonSet is"),
        (("namespace.metadata.deletionTimestamp", now()), "namespace"),
        (("node.metadata.deletionTimestamp", now()), "removed"),
        (("template.hostNetwork", json!(false)), "host's network"),
        (("template.nodeSelector", json!({"zone": "b"})), "selects"),
        (("template.nodeName", json!("n2")), "selects"),
        (taint("gpu", "NoSchedule"), "tolerate"),
        (disruption("PreemptionByScheduler"), "Preemption"),
        (shutdown(), "shutting down"),
        (pressure(), "DiskPressure"),
    ] {
        let doubt = world(&[change]).deleted().unwrap_err();
        assert!(doubt.contains(word), "{word}: {doubt}");
    }
}

#[test]
fn affinity_needs_one_term_whose_requirements_all_hold() {
    let selects = |terms: Value| {
        let path = "template.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution";
        let change = (path, json!({"nodeSelectorTerms": terms}));
        world(&[change]).deleted().is_ok()
    };
    let need = |key, operator, value| json!({"key": key, "operator": operator, "values": [value]});
    for (operator, holds, fails) in [
        ("In", ("zone", "a"), ("rack", "a")),
        ("NotIn", ("rack", "a"), ("zone", "a")),
        ("Exists", ("zone", ""), ("rack", "")),
        ("DoesNotExist", ("rack", ""), ("zone", "")),
        ("Gt", ("cores", "7"), ("cores", "8")),
        ("Lt", ("cores", "10"), ("zone", "10")),
    ] {
        let [holds, fails] = [holds, fails].map(|(key, value)| need(key, operator, value));
        let either = json!([{"matchExpressions": [fails]}, {"matchExpressions": [holds]}]);
        assert!(selects(either), "{operator}");
        assert!(!selects(json!([{"matchExpressions": [holds, fails]}])));
    }
    let named = |name| selects(json!([{"matchFields": [need("metadata.name", "In", name)]}]));
    assert!(named("n1") && !named("n2") && !selects(json!([{}])));
}

#[test]
fn a_toleration_must_match_in_key_value_and_effect_and_never_run_out() {
    for (toleration, expected) in [
        (json!({"operator": "Exists"}), true),
        (json!({"key": "gpu", "value": "v"}), true),
        (json!({"key": "gpu", "value": "w"}), false),
        (json!({"key": "tpu", "operator": "Exists"}), false),
        (json!({"operator": "Exists", "effect": "NoSchedule"}), false),
        (json!({"operator": "Exists", "tolerationSeconds": 9}), false),
    ] {
        let tolerations = ("template.tolerations", json!([toleration]));
        let verdict = world(&[taint("gpu", "NoExecute"), tolerations]).deleted();
        assert_eq!(verdict.is_ok(), expected, "{toleration}");
    }
}
