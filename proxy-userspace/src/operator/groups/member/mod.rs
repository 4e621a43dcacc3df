//! What a Pod means to a roll, and the marks that an upgrade in place leaves on it.

#[cfg(test)]
mod tests;

use k8s_openapi::{
    api::core::v1::{ContainerStatus, Pod, PodCondition},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    roll::{Drift, Duty, Health, Member},
    template::{REVISION, Version},
};
use crate::operator::{api::ProxyGroup, names, proxies};

/// The container that an upgrade ends, and when it began. A status cannot be asked for its image
/// instead, since the runtime reports any one of an image's names.
const REPLACES: &str = "outfall.dev/replaces";
/// The image that was asked for, and what an admission webhook made of it.
const ADMITTED: &str = "outfall.dev/admitted-image";

/// Seconds for which a Pod is ready before it counts as serving.
const SETTLING: i64 = 5;
/// Seconds after which kubelet has surely seen a change, or probed a container.
const NOTICED: i64 = 30;
/// Seconds after which a start counts as failed, though it may yet succeed.
const PATIENCE: i64 = 120;
/// The reasons to wait that are no trouble.
const UNDER_WAY: [&str; 2] = ["ContainerCreating", "PodInitializing"];

/// `None` unless the group's workload made it. `works` is whether its gateway says it is ready.
pub fn read(
    pod: &Pod,
    group: &ProxyGroup,
    wanted: &Version,
    works: bool,
    duty: Duty,
    now: Timestamp,
) -> Option<Member> {
    let (name, workload) = (pod.name_any(), names::of_group(&group.name_any()));
    let suffix = name.strip_prefix(&workload)?.strip_prefix('-')?;
    let is_daemon = pod.labels().contains_key("pod-template-generation");
    let ordinal = match (group.spec.per_node, is_daemon) {
        (true, true) => None,
        (false, false) => Some(suffix.parse().ok()?),
        _ => return None,
    };
    Some(Member {
        name,
        ordinal,
        drift: drift(pod, wanted),
        health: health(pod, works, now),
        duty,
    })
}

/// The patch that gives the proxy another image.
pub fn upgrade(pod: &Pod, image: &str, now: Timestamp) -> Value {
    let replaces = container_id(pod).map(|id| format!("{id} {now:.0}"));
    json!({
        "metadata": {
            "resourceVersion": pod.resource_version(),
            "annotations": {REPLACES: replaces, ADMITTED: null},
        },
        "spec": {"containers": [{"name": names::CONTAINER, "image": image}]},
    })
}

/// The patch to follow an upgrade whose image was rewritten, as for a registry's mirror.
/// Without it the upgrade would be tried for ever.
pub fn admission(before: &Pod, after: &Pod, image: &str) -> Option<Value> {
    let admitted = image_of(after).filter(|actual| *actual != image)?;
    let mut annotations = json!({ADMITTED: format!("{image} {admitted}")});
    if image_of(before) == Some(admitted) {
        annotations[REPLACES] = Value::Null;
    }
    Some(json!({"metadata": {"annotations": annotations}}))
}

/// The id of the proxy's latest container.
pub fn container_id(pod: &Pod) -> Option<&str> {
    proxy(pod)?.container_id.as_deref()
}

pub fn is_running(pod: &Pod) -> bool {
    running_since(pod).is_some() && !is_lost(pod)
}

fn drift(pod: &Pod, wanted: &Version) -> Drift {
    let image = image_of(pod).unwrap_or_default();
    if pod.annotations().get(REVISION) != Some(&wanted.revision) {
        Drift::Template
    } else if image == wanted.image || marked(pod, ADMITTED) == Some((&wanted.image, image)) {
        Drift::None
    } else {
        Drift::Image
    }
}

fn health(pod: &Pod, works: bool, now: Timestamp) -> Health {
    let age = |since: Option<Timestamp>| since.map_or(0, |time| now.as_second() - time.as_second());
    if is_lost(pod) {
        return Health::Lost;
    }
    if pod.metadata.deletion_timestamp.is_some() {
        return Health::Leaving;
    }
    let upgrade = marked(pod, REPLACES);
    let upgraded = upgrade.and_then(|mark| mark.1.parse().ok());
    let running = running_since(pod);
    if running.is_some() && upgrade.is_some_and(|mark| Some(mark.0) == container_id(pod)) {
        // A change that is undone before kubelet sees it restarts nothing.
        let runs = proxy(pod).map(|status| status.image.as_str());
        if age(upgraded) < NOTICED || runs != image_of(pod) {
            return Health::Restarting;
        }
    }
    let changed = condition(pod, "Ready").and_then(|ready| time(&ready.last_transition_time));
    if proxies::is_ready(pod) {
        return match age(changed.max(running)) >= SETTLING {
            true => Health::Serving,
            false => Health::Settling,
        };
    }
    let others_ready =
        containers(pod).all(|container| container.ready || container.name == names::CONTAINER);
    if works && others_ready && age(changed.max(running)) >= NOTICED {
        return Health::Shedding;
    }
    let since = time(&pod.metadata.creation_timestamp).max(changed);
    match trouble(pod) {
        Some(cause) => Health::Failing(cause),
        None if age(since.max(upgraded)) < PATIENCE => Health::Starting,
        None => Health::Failing(format!("no probe has passed in {PATIENCE} s; see its log")),
    }
}

/// When a node falls silent, the control plane turns this one condition and leaves the rest.
fn is_lost(pod: &Pod) -> bool {
    let is =
        |kind, status| condition(pod, kind).is_some_and(|condition| condition.status == status);
    is("Ready", "False") && is("ContainersReady", "True")
}

fn trouble(pod: &Pod) -> Option<String> {
    let said = |reason: &Option<String>, message: &Option<String>| {
        let words: Vec<_> = reason.iter().chain(message).map(String::as_str).collect();
        words.join(": ")
    };
    if let Some(scheduled) =
        condition(pod, "PodScheduled").filter(|scheduled| scheduled.status == "False")
    {
        return Some(said(&scheduled.reason, &scheduled.message));
    }
    containers(pod).find_map(|container| {
        let waiting = container.state.as_ref()?.waiting.as_ref()?;
        let cause = said(&waiting.reason, &waiting.message);
        let is_trouble = !UNDER_WAY.contains(&waiting.reason.as_deref()?);
        is_trouble.then(|| format!("container {}: {cause}", container.name))
    })
}

fn marked<'a>(pod: &'a Pod, annotation: &str) -> Option<(&'a str, &'a str)> {
    pod.annotations().get(annotation)?.split_once(' ')
}

fn image_of(pod: &Pod) -> Option<&str> {
    let mut containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let proxy = containers.find(|container| container.name == names::CONTAINER)?;
    proxy.image.as_deref()
}

fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    (pod.status.iter())
        .flat_map(|status| [&status.init_container_statuses, &status.container_statuses])
        .flatten()
        .flatten()
}

fn proxy(pod: &Pod) -> Option<&ContainerStatus> {
    containers(pod).find(|container| container.name == names::CONTAINER)
}

fn running_since(pod: &Pod) -> Option<Timestamp> {
    time(&proxy(pod)?.state.as_ref()?.running.as_ref()?.started_at)
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|condition| condition.type_ == kind)
}

fn time(time: &Option<Time>) -> Option<Timestamp> {
    time.as_ref().map(|time| time.0)
}
