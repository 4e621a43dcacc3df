use super::*;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// A Pod of image `a`, whose container `first` has run and been ready since second 0.
fn pod(edit: impl FnOnce(&mut Value)) -> Pod {
    let zero = at(0).to_string();
    let condition = |kind| json!({"type": kind, "status": "True", "lastTransitionTime": zero});
    let mut pod = json!({
        "metadata": {"name": "group-g-1", "annotations": {REVISION: "1"}},
        "spec": {"containers": [{"name": "proxy", "image": "a"}]},
        "status": {
            "conditions": [condition("Ready"), condition("ContainersReady")],
            "containerStatuses": [{
                "name": "proxy", "image": "a", "imageID": "", "containerID": "first",
                "ready": true, "restartCount": 0, "state": {"running": {"startedAt": zero}},
            }],
        },
    });
    edit(&mut pod);
    serde_json::from_value(pod).unwrap()
}

fn unready(pod: &mut Value) {
    for index in 0..2 {
        pod["status"]["conditions"][index]["status"] = "False".into();
    }
}

/// As the patch to `image` leaves it at second 100.
fn upgraded(image: &str, then: impl FnOnce(&mut Value)) -> Pod {
    let patch = upgrade(&pod(|_| ()), image, at(100));
    pod(|pod| {
        pod["metadata"]["annotations"][REPLACES] =
            patch["metadata"]["annotations"][REPLACES].clone();
        pod["spec"] = patch["spec"].clone();
        then(pod);
    })
}

fn version(revision: &str, image: &str) -> Version {
    Version {
        revision: revision.into(),
        image: image.into(),
    }
}

#[test]
fn an_upgraded_pod_serves_only_once_another_container_has_been_ready_for_a_while() {
    let unnoticed = upgraded("b", |_| ());
    assert_eq!(health(&unnoticed, true, at(101)), Health::Restarting);
    assert_eq!(health(&unnoticed, true, at(999)), Health::Restarting);
    let restarted = upgraded("b", |pod| {
        let status = &mut pod["status"]["containerStatuses"][0];
        status["containerID"] = "second".into();
        status["state"]["running"]["startedAt"] = at(102).to_string().into();
    });
    assert_eq!(health(&restarted, true, at(103)), Health::Settling);
    assert_eq!(health(&restarted, true, at(110)), Health::Serving);
}

#[test]
fn a_change_that_kubelet_never_saw_does_not_hold_a_roll_for_ever() {
    let undone = upgraded("a", |_| ());
    assert_eq!(health(&undone, true, at(101)), Health::Restarting);
    assert_eq!(health(&undone, true, at(140)), Health::Serving);
}

#[test]
fn an_image_that_cannot_be_pulled_fails_at_once_and_a_silent_start_in_time() {
    let waiting = |reason: &str| {
        upgraded("b", |pod| {
            unready(pod);
            pod["status"]["containerStatuses"][0]["state"] = json!({"waiting": {"reason": reason}});
        })
    };
    let cause = Health::Failing("container proxy: ErrImagePull".into());
    assert_eq!(health(&waiting("ErrImagePull"), false, at(101)), cause);
    let slow = waiting("ContainerCreating");
    assert_eq!(health(&slow, false, at(200)), Health::Starting);
    assert!(matches!(health(&slow, false, at(300)), Health::Failing(_)));
}

#[test]
fn a_cordoned_and_a_dead_node_are_told_from_a_failure() {
    assert_eq!(health(&pod(unready), true, at(3)), Health::Starting);
    assert_eq!(health(&pod(unready), true, at(300)), Health::Shedding);
    let silent = pod(|pod| pod["status"]["conditions"][0]["status"] = "False".into());
    assert_eq!(health(&silent, false, at(300)), Health::Lost);
}

#[test]
fn an_image_that_a_webhook_rewrites_is_asked_for_once() {
    let (before, wanted) = (pod(|_| ()), version("1", "b"));
    assert_eq!(drift(&before, &version("2", "a")), Drift::Template);
    assert_eq!(admission(&before, &upgraded("b", |_| ()), "b"), None);

    let after = upgraded("mirror/b", |_| ());
    assert_eq!(drift(&after, &wanted), Drift::Image);
    let patch = admission(&before, &after, "b").unwrap();
    let mark = patch["metadata"]["annotations"][ADMITTED].clone();
    let noted = upgraded("mirror/b", |pod| {
        pod["metadata"]["annotations"][ADMITTED] = mark
    });
    assert_eq!(drift(&noted, &wanted), Drift::None);
    assert_eq!(drift(&noted, &version("1", "c")), Drift::Image);
}

#[test]
fn a_pod_that_only_has_the_group_s_labels_is_no_member() {
    let group = ProxyGroup::new("g", serde_json::from_value(json!({})).unwrap());
    let ordinal = |pod| {
        read(&pod, &group, &version("1", "a"), true, Duty::None, at(9)).map(|member| member.ordinal)
    };
    assert_eq!(ordinal(pod(|_| ())), Some(Some(1)));
    let copy = pod(|pod| pod["metadata"]["name"] = "group-g-1-debug".into());
    assert_eq!(ordinal(copy), None);
}
