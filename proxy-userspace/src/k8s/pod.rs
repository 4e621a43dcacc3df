//! The proxy's own Pod: whether it is deleted, how long it has left, and its images.

use std::{
    sync::{Arc, Mutex, OnceLock, PoisonError},
    time::{Duration, Instant, SystemTime},
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Api, Client};
use tokio::{
    sync::{Notify, watch::Sender},
    time,
};
use tracing::info;

use super::{
    Facts,
    objects::Pod,
    watch::{ObjectEvent, Watch},
};
use crate::net::outage::Outage;

pub const LOSS: &str = "the Pod's deletion is not seen";
/// What a drain leaves of the grace period, for the report and the Event. It allows for its
/// resets by itself.
const MARGIN: Duration = Duration::from_secs(3);
const RECHECK_EVERY: Duration = Duration::from_secs(1);
/// How long a change of image explains why kubelet stops the container.
const IMAGE_IS_NEW: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct OwnPod {
    /// Set when the Pod is first seen. A later Pod of the same name is another one.
    pub uid: OnceLock<String>,
    /// Asks for the Pod to be read anew.
    pub recheck: Notify,
    pub images: Images,
}

/// Those of the Pod's spec as last seen, and when they were first seen to differ.
#[derive(Default)]
pub struct Images(Mutex<(Vec<String>, Option<Instant>)>);

impl Images {
    /// Takes note of `pod`'s.
    pub fn have_just_changed(&self, pod: &Pod) -> bool {
        let (known, changed) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = std::mem::replace(known, pod.images());
        if !earlier.is_empty() && earlier != *known {
            *changed = Some(Instant::now());
        }
        changed.is_some_and(|time| time.elapsed() < IMAGE_IS_NEW)
    }
}

pub async fn follow(client: Client, name: String, own: Arc<OwnPod>, facts: Sender<Facts>) {
    let mut watch = Watch::<Pod>::named(&client, Api::default_namespaced, &name, LOSS, None);
    let mut missing = Outage::of(format!("find Pod {name}"), LOSS);
    let mut next_recheck = time::Instant::now();
    loop {
        let recheck = async {
            time::sleep_until(next_recheck).await;
            own.recheck.notified().await;
        };
        let event = tokio::select! {
            event = watch.next_version() => event,
            () = recheck => {
                next_recheck = time::Instant::now() + RECHECK_EVERY;
                watch.relist();
                watch.next_version().await
            }
        };
        let (ObjectEvent::Read(pod) | ObjectEvent::Changed(pod)) = event else {
            continue;
        };
        if let Some(pod) = &pod {
            own.images.have_just_changed(pod);
        }
        let metadata = pod.map(|pod| pod.metadata);
        if let Some(metadata) = &metadata {
            own.uid
                .get_or_init(|| metadata.uid.clone().unwrap_or_default());
        }
        let Some(uid) = own.uid.get() else {
            missing.failed(&"there is no such Pod; check POD_NAME and POD_NAMESPACE");
            continue;
        };
        missing.worked();
        if let Some(left) = time_to_drain(metadata.as_ref(), uid, SystemTime::now()) {
            facts.send_modify(|facts| note_deletion(facts, left));
        }
    }
}

fn note_deletion(facts: &mut Facts, left: Duration) {
    let (end, earlier) = (Instant::now() + left, facts.drain_by);
    if earlier.is_none_or(|earlier| end + Duration::from_millis(500) < earlier) {
        let seconds = left.as_secs();
        info!("the Pod is deleted, which leaves a drain {seconds} s at most");
        (facts.pod_deleted, facts.drain_by) = (true, Some(end));
    }
}

/// How long a drain may still take, or `None` if the Pod with `uid` is not deleted.
fn time_to_drain(pod: Option<&ObjectMeta>, uid: &str, now: SystemTime) -> Option<Duration> {
    let Some(pod) = pod.filter(|pod| pod.uid.as_deref().unwrap_or_default() == uid) else {
        // It was deleted by force.
        return Some(Duration::ZERO);
    };
    // The timestamp is when the grace period ends, not when it began.
    let end = SystemTime::from(pod.deletion_timestamp.as_ref()?.0);
    let left = end.duration_since(now).unwrap_or_default();
    // The node's clock may lag the API server's, but no more than the whole period can be left.
    let grace = pod.deletion_grace_period_seconds.unwrap_or(i64::MAX);
    let left = left.min(Duration::from_secs(grace.unsigned_abs()));
    Some(left.saturating_sub(MARGIN))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_drain_gets_what_is_left_of_the_grace_period_less_the_margin() {
        let pod = json!({
            "uid": "a",
            "deletionTimestamp": "1970-01-01T00:01:40Z",
            "deletionGracePeriodSeconds": 30,
        });
        let pod = serde_json::from_value(pod).unwrap();
        let at = |seconds| {
            let now = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
            time_to_drain(Some(&pod), "a", now).unwrap().as_secs()
        };
        assert_eq!([70, 90, 98, 500].map(at), [27, 7, 0, 0]);
        assert_eq!(at(10), 27, "a lagging clock adds no time");
    }

    #[test]
    fn a_pod_that_is_gone_or_replaced_has_no_time_left() {
        let pod = serde_json::from_value(json!({"uid": "a"})).unwrap();
        let left = |pod, uid| time_to_drain(pod, uid, SystemTime::UNIX_EPOCH);
        assert_eq!(left(Some(&pod), "a"), None);
        assert_eq!(left(Some(&pod), "b"), Some(Duration::ZERO));
        assert_eq!(left(None, "a"), Some(Duration::ZERO));
    }

    #[test]
    fn the_end_of_a_drain_only_ever_comes_forward() {
        let mut facts = Facts::default();
        let [first, longer, shorter] = [60, 90, 5].map(|seconds| {
            note_deletion(&mut facts, Duration::from_secs(seconds));
            facts.drain_by.unwrap()
        });
        assert!(facts.pod_deleted && longer == first && shorter < first);
    }
}
