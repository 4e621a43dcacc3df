//! What is deleted or edited by hand, and what a deletion leaves behind.

use super::*;

#[test]
#[ignore = "a full run"]
fn full_owned_objects_come_back_with_the_same_ports_and_a_deletion_leaves_nothing() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let _server = cluster.target.echo(TARGET_PORT);
    let operator = Operator::install(&cluster);
    let proxies = add_group(&operator, GROUP, 1);
    serve(&operator, ECHO, json!({}));
    let cluster_service = cluster_services(&cluster)[0]["metadata"]["name"]
        .as_str()
        .unwrap()
        .to_owned();
    let owned = || {
        let config = cluster
            .get(&format!("configmaps/group-{GROUP}"))
            .unwrap_or_default();
        let cluster_service = cluster
            .get(&format!("services/{cluster_service}"))
            .unwrap_or_default();
        let front = team_service(&cluster, ECHO).unwrap_or_default();
        let spec = &cluster_service["spec"];
        json!([
            config["data"],
            spec["ports"],
            spec["selector"],
            spec["sessionAffinity"],
            front["spec"]
        ])
    };
    let (before, ports, record) = (
        owned(),
        listen_ports(&operator, ECHO),
        port_record(&cluster),
    );
    let assert_mended = |harm: &str| {
        until(&format!("all is back after {harm}"), || {
            owned() == before
                && record
                    .lines()
                    .all(|line| port_record(&cluster).contains(line))
        });
        assert_eq!(listen_ports(&operator, ECHO), ports);
    };

    let patch = |object: &str, patch: Value| format!("patch {object} --patch={patch}");
    let ports_by_hand =
        json!([{"name": "more", "port": 1}, {"port": TARGET_PORT, "targetPort": 20_000}]);
    let harms = [
        patch(
            &format!("service/{cluster_service}"),
            json!({"spec": {"ports": ports_by_hand, "sessionAffinity": "ClientIP"}}),
        ),
        patch(
            &format!("service/{cluster_service}"),
            json!({"spec": {"selector": {"outfall.dev/group": "none"}}}),
        ),
        patch(
            "service/echo --namespace=default",
            json!({"spec": {"externalName": "elsewhere.test"}}),
        ),
        patch(
            &format!("configmap/group-{GROUP}"),
            json!({"data": {"config.yaml": "nonsense"}}),
        ),
        patch(
            "configmap/outfall-ports",
            json!({"data": {"ports": "nonsense"}}),
        ),
        "delete service/echo --namespace=default".into(),
        format!("delete service/{cluster_service}"),
        format!("delete configmap/group-{GROUP}"),
        "delete configmap/outfall-ports".into(),
    ];
    for harm in &harms {
        cluster.kubectl(harm);
        assert_mended(harm);
    }
    // With all these gone at once, only the resource's status still knows the ports.
    operator.stop();
    harms[5..]
        .iter()
        .for_each(|harm| drop(cluster.kubectl(harm)));
    operator.start();
    assert_mended("all deletions at once");
    operator.await_ready(KIND, ECHO);
    assert_carries(&cluster, operator.front(ECHO, TARGET_PORT));

    cluster.kubectl("create namespace team");
    serve(&operator, "team/db", json!({}));
    let released = listen_ports(&operator, "team/db");
    operator.stop();
    cluster.kubectl("delete namespace team --timeout=120s");
    operator.start();
    until("the proxy has let go", || programmed(&proxies[0]) == [ECHO]);
    serve(&operator, "default/next", json!({}));
    assert!(
        listen_ports(&operator, "default/next")
            .iter()
            .all(|port| !released.contains(port))
    );

    cluster.kubectl("delete egressservices --all --all-namespaces");
    until("no object, map entry or port is left", || {
        cluster_services(&cluster).is_empty()
            && team_service(&cluster, ECHO).is_none()
            && programmed(&proxies[0]).is_empty()
            && port_record(&cluster).is_empty()
    });
    assert!(is_refused(cluster.client(0), proxies[0].at(ports[0])));
}
