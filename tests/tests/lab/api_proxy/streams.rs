//! Bodies, watches and sessions.

use super::*;

#[test]
fn bodies_pass_whole_in_both_directions() {
    let scene = Scene::new(json!({}));
    let (mut wire, body) = (scene.connect(), "0123456789".repeat(300_000));
    wire.ask("POST /api/v1/pods", &["Content-Length: 3000000"])
        .unwrap();
    wire.send(&body);
    assert!(wire.response().unwrap().body == body);
    wire.ask("PUT /api/v1/pods/a", &["Transfer-Encoding: chunked"])
        .unwrap();
    for chunk in ["one", "two", ""] {
        wire.send_chunk(chunk);
    }
    assert_eq!(wire.response().unwrap().body, "onetwo");
}

#[test]
fn each_event_is_passed_on_before_the_next_and_a_hang_up_reaches_the_upstream() {
    let scene = Scene::new(json!({}));
    let (mut caller, mut server) = scene.watch();
    for event in ["{}\n", "{\"half\":", "1}\n"] {
        server.send_chunk(event);
        assert_eq!(caller.chunk().unwrap(), event);
    }
    drop(caller);
    assert!(server.ends());
    let active = || {
        scene
            .proxy
            .metrics()
            .count("outfall_api_requests_active", &[])
    };
    eventually_eq("nothing is in flight", 0, active);
}

#[test]
fn an_answer_that_breaks_off_does_not_look_complete() {
    let scene = Scene::new(json!({}));
    let (mut caller, server) = scene.watch();
    drop(server);
    assert!(caller.chunk().is_err());
    let (mut caller, server) = scene.hold(PODS, &[HOLD]);
    drop(server);
    assert_eq!(caller.response().unwrap().status, 502);

    let mut wire = scene.connect();
    drop(scene.upstream);
    eventually("the upstream is gone", || {
        let answer = wire.call(PODS, &[]);
        (answer.status, answer.header("retry-after")) == (503, Some("1"))
    });
}

#[test]
fn a_tunnel_opens_only_when_the_upstream_agrees() {
    let scene = Scene::new(json!({}));
    let mut session = scene.session();
    assert_eq!(scene.upstream.last().all("impersonate-user"), ["alice"]);
    assert_talks(&mut session);
    drop(session.0);
    assert!(session.1.ends());

    let (mut caller, mut server) = scene.hold(PODS, &UPGRADE);
    server.send("HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n");
    assert_eq!(caller.response().unwrap().status, 403);
    let answer = caller.call(PODS, &["Impersonate-User: root"]);
    assert!(answer.body.contains("takes no Impersonate"), "{answer:?}");
}
