//! Groups of replicas under load.

use outfall_tests::throughout;

use super::*;

#[test]
#[ignore = "a long run"]
fn full_a_class_change_a_deleted_proxy_and_scaling_lose_no_connection() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let scene = Scene::new(&cluster, json!({}));
    let operator = &scene.operator;
    let load = scene.load();
    scene.change_class(&load);
    finish(load).assert_nothing_lost();

    operator.stop();
    let (load, doomed) = (scene.load(), &scene.proxies()[0]);
    cluster.kubectl(&format!("delete pod {} --wait=false", doomed.name));
    scene.release_once_a_drain_is_held(&load);
    until("it is replaced without the operator", || {
        let pods = operator.proxies(MAIN);
        pods.len() == 2 && pods.iter().all(Pod::is_ready)
    });
    operator.start();
    finish(load).assert_nothing_lost();

    let (load, before) = (scene.load(), containers(&scene.proxies()));
    cluster.kubectl("scale proxygroup/main --replicas=3");
    scene.settle("there are three", 3, |_| true);
    assert_eq!(containers(&scene.proxies())[..2], before);
    cluster.kubectl("scale proxygroup/main --replicas=1");
    scene.release_once_a_drain_is_held(&load);
    scene.settle("there is one", 1, |_| true);
    assert_eq!(containers(&scene.proxies()), before[..1]);
    finish(load).assert_nothing_lost();
    assert_eq!(scene.outcomes(), ["safe"; 5]);

    let scale = cluster.api("/apis/outfall.dev/v1alpha1/proxygroups/main/scale");
    let scale = &scale.unwrap()["status"];
    assert_eq!(scale["replicas"], 1);
    assert_eq!(cluster.pods(scale["selector"].as_str().unwrap()).len(), 1);
}

#[test]
#[ignore = "a long run"]
fn full_a_bad_image_stops_at_one_pod_and_a_good_one_goes_in_place_under_held_connections() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let scene = Scene::new(&cluster, json!({}));
    let (operator, before) = (&scene.operator, scene.proxies());
    let load = scene.load();

    operator.apply(
        "ProxyClass",
        MAIN,
        json!({"image": "localhost/absent:1", "imagePullPolicy": "IfNotPresent"}),
    );
    let why = operator.await_reason("ProxyGroup", MAIN, "Stalled");
    assert!(
        why.contains("group-main-1") && why.contains("Image"),
        "{why}"
    );
    throughout(Duration::from_secs(10), "the other is untouched", || {
        let other = &operator.proxies(MAIN)[..1];
        containers(other) == containers(&before[..1])
            && image_of(&other[0].object) == image_of(&before[0].object)
    });

    let image = cluster.second_tag(&before[0]);
    operator.apply("ProxyClass", MAIN, json!({"image": image}));
    scene.settle("both run the new image", 2, |pod| {
        *image_of(pod) == image && pod["status"]["containerStatuses"][0]["restartCount"] == 1
    });
    finish(load).assert_nothing_lost();
    assert_eq!(scene.outcomes(), ["handover"; 2]);
}

#[test]
#[ignore = "a long run"]
fn full_a_group_of_one_loses_no_connection_to_an_image_a_class_or_a_deleted_pod() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let scene = Scene::new(&cluster, json!({"replicas": 1}));
    let image = cluster.second_tag(&scene.proxies()[0]);
    let load = scene.load();
    scene
        .operator
        .apply("ProxyClass", MAIN, json!({"image": image}));
    scene.settle("it runs the new image", 1, |pod| {
        *image_of(pod) == image && pod["status"]["containerStatuses"][0]["restartCount"] == 1
    });
    scene.change_class(&load);
    finish(load).assert_nothing_lost();

    let load = scene.load();
    cluster.kubectl("delete pod group-main-0 --wait=false");
    scene.release_once_a_drain_is_held(&load);
    until("it has gone", || scene.outcomes().len() >= 5);
    until("so has its stand-in", || scene.outcomes().len() >= 6);
    scene.settle("it is back", 1, is_green);
    finish(load).assert_nothing_lost();
    assert_eq!(scene.outcomes()[0], "handover");
    assert_eq!(scene.outcomes()[1..], ["safe"; 5]);
}

#[test]
#[ignore = "a control"]
fn full_a_roll_with_no_time_to_drain_or_with_no_extra_replica_loses_connections() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let scene = Scene::new(
        &cluster,
        json!({"replicas": 1, "drain": {"deadline": "1s"}}),
    );
    let (operator, load) = (&scene.operator, scene.load());
    operator.apply("ProxyClass", MAIN, json!({"labels": {"colour": "green"}}));
    scene.settle("the Pod is green", 1, is_green);
    assert!(finish(load).transfers.lost >= 1);

    operator.stop();
    let (load, pod) = (scene.load(), &scene.proxies()[0]);
    let image = cluster.second_tag(pod);
    cluster.kubectl(&format!("set image pod/{} proxy={image}", pod.name));
    until("the new container is ready", || {
        let pod = cluster.pod(&pod.name);
        pod.object["status"]["containerStatuses"][0]["restartCount"] == 1
    });
    assert!(finish(load).short_lost() > 0);
}

#[test]
#[ignore = "a long run"]
fn full_under_an_old_cilium_a_new_image_takes_new_pods() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    // Only its name and tag are read, so it selects no node.
    let labels = json!({"app": "cilium"});
    let agent = json!({"name": "cilium-agent", "image": "localhost/cilium:v1.17.9"});
    let daemon_set = json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": "cilium", "namespace": "kube-system"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {
                "metadata": {"labels": labels},
                "spec": {"nodeSelector": labels, "containers": [agent]},
            },
        },
    });
    cluster.apply(&daemon_set.to_string());
    let scene = Scene::new(&cluster, json!({}));
    let image = cluster.second_tag(&scene.proxies()[0]);
    (scene.operator).apply("ProxyClass", MAIN, json!({"image": image}));
    scene.settle("both run the new image", 2, |pod| *image_of(pod) == image);
    assert_eq!(scene.outcomes(), ["safe"; 2]);
}
