//! Watches, logs and sessions whose caller loses its rights.

use std::time::{Duration, SystemTime};

use outfall_tests::throughout;

use super::*;

/// Opens one of each, sees them go on, and sees them end after `revoke`.
fn assert_ended_by(scene: &Scene, revoke: impl FnOnce()) {
    let (mut watch, mut log, mut session) = (scene.watch(), scene.log(), scene.session());
    assert_talks(&mut session);
    revoke();
    assert_eq!(watch.0.chunk().expect("the watch ends in good order"), "");
    assert!(log.0.ends() && session.0.ends());
    assert!(watch.1.ends() && log.1.ends() && session.1.ends());
}

#[test]
fn they_end_with_their_certificate() {
    let mut scene = Scene::new(json!({}));
    let soon = SystemTime::now() + Duration::from_secs(6);
    scene.alice = scene.proxy.authority.user_until("alice", soon);
    assert_ended_by(&scene, || {});
}

#[test]
fn they_end_with_their_ca() {
    let scene = Scene::new(json!({}));
    let other = Authority::new("other").pem();
    assert_ended_by(&scene, || scene.proxy.store("clients.crt", &other));
}

#[test]
fn they_end_when_their_ca_expires_and_new_callers_are_told_why() {
    let mut scene = Scene::new(json!({}));
    let expiring = Authority::until("expiring", SystemTime::now() + Duration::from_secs(8));
    let other = scene.alice.clone();
    scene.alice = expiring.user("alice", &[]);
    let both = expiring.pem() + &scene.proxy.authority.pem();
    scene.proxy.store("clients.crt", &both);
    eventually("the CA is trusted", || {
        scene.connect().call(PODS, &[]).status == 200
    });

    assert_ended_by(&scene, || {});

    let answer = scene.connect().call(PODS, &[]);
    assert_eq!(answer.status, 401);
    assert!(answer.body.contains("its CA has expired"), "{answer:?}");
    assert_eq!(
        scene.proxy.connect(Some(&other)).call(PODS, &[]).status,
        200
    );
}

#[test]
fn they_end_with_a_grant() {
    let scene = Scene::new(json!({"grants": [{"users": ["alice"], "addGroups": ["admins"]}]}));
    let mut config = scene.proxy.config.clone();
    config["grants"] = Value::Null;
    assert_ended_by(&scene, || {
        scene.proxy.store("config.yaml", &config.to_string())
    });
}

#[test]
fn they_outlast_another_ca_another_grant_and_a_new_token() {
    let scene = Scene::new(json!({}));
    let (proxy, mut session) = (&scene.proxy, scene.session());
    let mut config = proxy.config.clone();
    config["grants"] = json!([{"users": ["alice"], "addGroups": ["admins"]}]);
    proxy.store(
        "clients.crt",
        &(Authority::new("next").pem() + &proxy.authority.pem()),
    );
    proxy.store("config.yaml", &config.to_string());
    proxy.store("token", "rotated");
    eventually("all is taken up", || {
        proxy
            .process
            .stderr()
            .contains("reloaded upstream.tokenFile")
    });
    throughout(Duration::from_millis(1500), "the session goes on", || {
        assert_talks(&mut session);
        true
    });
}
