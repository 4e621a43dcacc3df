//! Edits of the config, and files that rotate.

use outfall_tests::{Process, api::Caller, proxy::binary};

use super::*;

#[test]
fn a_file_with_two_versions_serves_and_a_bad_edit_keeps_the_last_good_one() {
    let scene = Scene::new(json!({}));
    let (proxy, mut wire) = (&scene.proxy, scene.connect());
    let mut groups = || {
        assert_eq!(wire.call(PODS, &[]).status, 200);
        scene.upstream.last().all("impersonate-group").join(" ")
    };
    let mut config = proxy.config.clone();
    config["grants"] = json!([{"users": ["alice"], "addGroups": ["granted"]}]);
    proxy.store(
        "config.yaml",
        &format!("version: v2\nmode: [newer]\nv1: {config}\n"),
    );
    eventually("the grant applies", || groups() == "dev ops granted");

    let error = || proxy.get("/status").json()["config"]["error"].to_string();
    proxy.store("config.yaml", "version: v1\nmod: noauth\n");
    eventually("the edit is refused", || {
        error().contains("config.yaml:2: mod: unknown key")
    });
    assert_eq!(groups(), "dev ops granted");

    (config["grants"], config["clientCAFile"]) = (Value::Null, "late.crt".into());
    proxy.store("config.yaml", &config.to_string());
    eventually("its file is missed", || {
        error().contains("clientCAFile: cannot read")
    });
    assert_eq!(groups(), "dev ops granted");
    assert_eq!(
        proxy
            .metrics()
            .count("outfall_config_reloads_total", &[("result", "error")]),
        2
    );
    proxy.store("late.crt", &proxy.authority.pem());
    eventually("the edit applies after all", || {
        groups() == "dev ops" && error() == "null"
    });
}

#[test]
fn the_token_and_both_certificates_rotate_and_a_bad_file_holds_up_no_other() {
    let scene = Scene::new(json!({}));
    let (proxy, mut wire, mut session) = (&scene.proxy, scene.connect(), scene.session());
    let next = Authority::new("next");
    let (server, bob) = (next.server(), next.user("bob", &[]));
    proxy.store("tls.crt", &server.certificate);
    proxy.store("token", "rotated\n");
    eventually("the new token is sent", || {
        assert_eq!(scene.connect().call(PODS, &[]).status, 200);
        scene.upstream.last().all("authorization") == ["Bearer rotated"]
    });
    let error = || proxy.get("/status").json()["config"]["error"].to_string();
    eventually("the odd pair is reported", || {
        error().contains("not the certificate's")
    });

    assert_eq!(wire.call(PODS, &[]).status, 200);
    assert_talks(&mut session);
    proxy.store("tls.key", &server.key);
    proxy.store("clients.crt", &next.pem());
    eventually("the new pair and the new CA serve", || {
        let wire = Caller::new(&next.pem(), Some(&bob)).try_connect(&scene.netns, proxy.address);
        wire.is_ok_and(|mut wire| wire.call(PODS, &[]).status == 200)
    });
    assert_eq!(wire.call(PODS, &[]).status, 401);
    assert!(session.0.ends());
}

#[test]
fn a_file_that_cannot_be_used_stops_the_start_and_is_named() {
    let scene = Scene::new(json!({}));
    scene.proxy.store("clients.crt", "nonsense");
    let mut command = scene.netns.command(binary());
    command
        .args(["api-proxy", "--config=config.yaml"])
        .current_dir(scene.proxy.folder());
    let end = Process::spawn(command).wait();
    assert_eq!(end.status.code(), Some(2));
    assert!(
        end.stderr
            .contains("clientCAFile: clients.crt: there is no certificate"),
        "{end:?}"
    );
}

#[test]
fn a_grant_and_a_token_that_change_while_descriptors_are_lacking_are_taken_up_afterwards() {
    let scene = Scene::new(json!({"grants": [{"users": ["alice"], "addGroups": ["granted"]}]}));
    let proxy = &scene.proxy;
    let sent = || {
        assert_eq!(scene.connect().call(PODS, &[]).status, 200);
        let request = scene.upstream.last();
        ["impersonate-group", "authorization"].map(|name| request.all(name).join(" "))
    };
    assert_eq!(sent()[0], "dev ops granted");

    proxy.process.without_descriptors(|| {
        let mut config = proxy.config.clone();
        config["grants"] = Value::Null;
        proxy.store("config.yaml", &config.to_string());
        proxy.store("token", "rotated");
        eventually("both reads fail", || {
            let log = proxy.process.stderr();
            log.contains("last good config") && log.contains("tokenFile: cannot read")
        });
    });

    eventually("both apply", || sent() == ["dev ops", "Bearer rotated"]);
}
