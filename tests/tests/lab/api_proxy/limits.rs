//! Callers that take too much, or too long.

use super::*;

#[test]
fn a_head_or_a_caller_past_its_limit_is_refused_at_once() {
    let scene =
        Scene::new(json!({"limits": {"headerBytes": 8192, "requests": 1, "connections": 2}}));
    let padding = |bytes| format!("Padding: {}", "x".repeat(bytes));
    let mut wire = scene.connect();
    assert_eq!(wire.call(PODS, &[&padding(7000)]).status, 200);
    assert_eq!(wire.call(PODS, &[&padding(9000)]).status, 431);
    drop(wire);
    let metrics = || scene.proxy.metrics();
    eventually_eq("none is open", 0, || {
        metrics().count("outfall_api_connections_active", &[])
    });

    let (_watch, mut second) = (scene.watch(), scene.connect());
    assert_eq!(second.call(PODS, &[]).status, 429);
    assert!(Wire::over(scene.netns.connect(scene.proxy.address)).ends());
    eventually_eq("it is counted", 1, || {
        metrics().count(
            "outfall_api_connections_refused_total",
            &[("reason", "limit")],
        )
    });
    assert_eq!(scene.proxy.get("/livez").status, 200);
}

#[test]
fn probes_are_answered_while_requests_get_no_processor_time() {
    let scene = Scene::new(json!({}));
    let (proxy, mut caller) = (&scene.proxy, scene.connect());
    assert_eq!(caller.call(PODS, &[]).status, 200);
    scene.audited(0, []);

    proxy.process.with_threads_stopped("requests", || {
        caller.ask(PODS, &[]).unwrap();
        for path in ["/livez", "/readyz", "/healthz"] {
            assert_eq!(proxy.get(path).status, 200, "{path}");
        }
        assert_eq!(scene.upstream.seen().len(), 1, "the request is held up");
    });

    assert_eq!(caller.response().unwrap().status, 200);
}

#[test]
fn slow_callers_are_cut_off_and_quiet_watches_and_sessions_are_not() {
    let scene = Scene::new(json!({"limits": {"clientTimeout": "2s", "idleTimeout": "3s"}}));
    let ((mut watcher, mut events), mut session) = (scene.watch(), scene.session());
    let mute = Wire::over(scene.netns.connect(scene.proxy.address));
    let [mut half_head, mut half_body, mut idle, mut half_second] =
        [(); 4].map(|()| scene.connect());
    half_head.send("GET / HTTP/1.1\r\nHost:");
    half_body
        .ask("POST /api/v1/pods", &["Content-Length: 9"])
        .unwrap();
    half_body.send("half");
    assert_eq!(
        [&mut idle, &mut half_second].map(|wire| wire.call(PODS, &[]).status),
        [200; 2]
    );
    half_second.send("GET / HT");

    assert_eq!(half_body.response().unwrap().status, 408);
    assert_eq!(
        [mute, half_head, idle, half_second].map(|mut wire| wire.ends()),
        [true; 4]
    );
    events.send_chunk("{}\n");
    assert_eq!(watcher.chunk().unwrap(), "{}\n");
    assert_talks(&mut session);
}

/// With no flags but END_STREAM and END_HEADERS on a request.
fn http2_frame(kind: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    let flags = if stream == 0 { 0 } else { 5 };
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

#[test]
fn an_http2_caller_that_opens_no_window_is_closed_and_its_answers_are_let_go() {
    const ANSWERS: u32 = 20;
    let scene = Scene::new(json!({"limits": {"idleTimeout": "2s"}}));
    let mut caller = scene.connect();
    caller.send("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
    caller.send_bytes(&http2_frame(4, 0, &[]));
    // GET, https and / from HPACK's static table, and two literals.
    let request = b"\x82\x87\x84\x01\x01a\x00\x04hold\x011";
    let servers = Vec::from_iter((0..ANSWERS).map(|number| {
        caller.send_bytes(&http2_frame(1, 2 * number + 1, request));
        let mut server = scene.upstream.held();
        std::thread::spawn(move || {
            server.send("HTTP/1.1 200 OK\r\nContent-Length: 100000000\r\n\r\n");
            while server.try_send(&"x".repeat(100_000)).is_ok() {}
        })
    }));
    // Its TCP goes on taking what HTTP/2's first window allows.
    std::thread::spawn(move || while caller.line().is_ok() || !caller.ends() {});
    eventually_eq("nothing is held", [0, 0], || {
        let metrics = scene.proxy.metrics();
        ["requests", "connections"]
            .map(|kind| metrics.count(&format!("outfall_api_{kind}_active"), &[]))
    });
    eventually("the API server is told", || {
        servers.iter().all(|server| server.is_finished())
    });
}
