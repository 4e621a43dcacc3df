//! Callers with no credential, in numbers.

use super::*;

/// Opens connections that say nothing, and sees that others are served and kept.
fn assert_served_amid(scene: &Scene, idle: usize) {
    let mut known = scene.connect();
    let token = ["Authorization: Bearer mine"];
    assert_eq!(known.call(PODS, &token).status, 200);
    let _idle = scene.netns.run(|| {
        let connect = |_| std::net::TcpStream::connect(scene.proxy.address).unwrap();
        Vec::from_iter((0..idle).map(connect))
    });
    assert_eq!(scene.connect().call(PODS, &token).status, 200);
    assert_eq!(known.call(PODS, &token).status, 200);
    assert_eq!(scene.proxy.get("/livez").status, 200);
}

#[test]
fn idle_unauthenticated_connections_are_evicted_at_the_limit_of_connections() {
    for mode in ["auth", "noauth"] {
        let limits = json!({"connections": 32, "clientTimeout": "1h"});
        assert_served_amid(&Scene::new(json!({"mode": mode, "limits": limits})), 100);
    }
}

#[test]
fn idle_unauthenticated_connections_are_evicted_at_the_limit_of_open_files() {
    let scene = Scene::new(json!({"limits": {"clientTimeout": "1h"}}));
    let process = scene.proxy.process.id();
    scene
        .netns
        .exec(&format!("prlimit --pid={process} --nofile=256:"));
    assert_served_amid(&scene, 300);
}

#[test]
fn anonymous_requests_leave_room_for_those_with_a_token() {
    let scene = Scene::new(json!({"mode": "noauth", "limits": {"requests": 8}}));
    let _held = [scene.watch(), scene.watch()];
    let mut wire = scene.connect();
    assert_eq!(wire.call(PODS, &[]).status, 429);
    assert_eq!(wire.call(PODS, &["Authorization: Bearer mine"]).status, 200);
}
