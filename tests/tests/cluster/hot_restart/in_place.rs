//! A Pod's image changes, and only its container is replaced.

use std::time::Instant;

use outfall_tests::{
    Conversation, HTTP_PORT, Process, TARGET_PORT,
    cluster::{Carried, Pod, until},
};

use super::*;

/// Returns once the new container is ready.
fn set_image(cluster: &Cluster, pod: &Pod, image: &str) -> Exit {
    let start = Instant::now();
    cluster.kubectl(&format!("set image pod/{} proxy={image}", pod.name));
    until("the new container is ready", || {
        let pod = cluster.get(&format!("pods/{}", pod.name)).unwrap();
        let status = &pod["status"]["containerStatuses"][0];
        status["restartCount"] == 1 && status["ready"] == true
    });
    assert_eq!(cluster.pod(&pod.name).address(), pod.address());
    println!("{} was ready after {:.1?}", pod.name, start.elapsed());
    cluster.await_exit(pod, "proxy")
}

fn upgrade_each_in_turn(cluster: &Cluster, mut settings: Value) -> (Vec<Exit>, Carried) {
    let _server = cluster.target.echo(TARGET_PORT);
    settings["witness"] = json!({"enabled": false});
    cluster.install(&values(cluster, settings));
    let proxies = cluster.proxies();
    let image = cluster.second_tag(&proxies[0]);
    let workload = HELD_THROUGHOUT.start(cluster);
    let exits = proxies.iter().map(|pod| set_image(cluster, pod, &image));
    let (exits, carried) = (exits.collect(), workload.finish());
    println!("{carried:?}");
    (exits, carried)
}

fn upgrade_losing_nothing(settings: Value) {
    let cluster = Cluster::shared();
    let (exits, carried) = upgrade_each_in_turn(&cluster, settings);
    carried.assert_nothing_lost();
    assert_handed_over(&cluster, &exits, "container");
}

#[test]
fn a_new_image_on_each_pod_in_turn_cuts_and_refuses_no_connection() {
    upgrade_losing_nothing(json!({}));
}

#[test]
#[ignore = "a long run"]
fn full_a_new_image_needs_neither_the_exec_hook_nor_the_right_to_read_nodes() {
    upgrade_losing_nothing(json!({"preStop": "httpGet", "rbac": {"nodes": false}}));
}

#[test]
#[ignore = "a control"]
fn full_a_new_image_cuts_connections_when_the_api_cannot_be_read() {
    let (exits, carried) = upgrade_each_in_turn(&Cluster::shared(), without_handover(json!({})));
    assert!(exits.iter().all(|exit| exit.outcome() == "deadline"));
    assert!(carried.transfers.lost >= 2, "{carried:?}");
}

#[test]
#[ignore = "a long run"]
fn full_a_person_s_drain_does_drain_and_the_next_container_inherits_none_of_it() {
    let cluster = Cluster::shared();
    let _server = cluster.target.echo(TARGET_PORT);
    cluster.install(&cluster.values());
    let workload = HELD_THROUGHOUT.start(&cluster);
    let proxy = &cluster.proxies()[0];
    let readyz = || proxy.http("GET", proxy.at(HTTP_PORT), "/readyz").status;
    let has_marker = || {
        let slices = "endpointslices -o name -l kubernetes.io/service-name=outfall-marker";
        !cluster.kubectl(&format!("get {slices}")).trim().is_empty()
    };

    let answer = cluster.kubectl(&format!("exec {} -- outfall drain --hook", proxy.name));
    assert!(answer.starts_with("handover: "), "{answer}");
    assert_eq!(readyz(), 200, "the hook alone changes nothing");

    let script = format!("kubectl exec {} -- outfall drain", proxy.name);
    let _person = Process::spawn(cluster.shell(&script));
    until("the drain withdraws the Pod", has_marker);
    assert_eq!(readyz(), 503);

    let exit = set_image(&cluster, proxy, &cluster.second_tag(proxy));
    assert_eq!(exit.outcome(), "handover");
    assert_eq!(readyz(), 200);
    assert!(!has_marker());
    let direct = cluster.client(1).connect(proxy.at(listen_port(&cluster)));
    direct.echo(1, 1000).expect("it takes new connections");
    workload.finish().assert_nothing_lost();
}

fn listen_port(cluster: &Cluster) -> u16 {
    let service = cluster.get("services/echo").unwrap();
    serde_json::from_value(service["spec"]["ports"][0]["targetPort"].clone()).unwrap()
}
