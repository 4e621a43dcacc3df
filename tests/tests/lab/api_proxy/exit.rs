//! From SIGTERM to the exit.

use std::{
    io::Write,
    net::TcpListener,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use outfall_tests::{Signal, throughout};

use super::*;

const A_WHILE: Duration = Duration::from_secs(2);

#[track_caller]
fn outcome(scene: &Scene) -> Value {
    let end = scene.proxy.process.wait();
    let (_, report) = end.stderr.split_once("drain report: ").expect("a report");
    assert!(end.status.success());
    serde_json::from_str::<Value>(report).unwrap()["outcome"].take()
}

/// A health URL that answers as the Pod that is in the cell, until that is dropped.
fn service(netns: &Netns) -> (String, Arc<Mutex<&'static str>>) {
    let listener = netns.run(|| TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}/healthz", listener.local_addr().unwrap());
    let pod = Arc::new(Mutex::new("192.0.2.1"));
    let cell = Arc::downgrade(&pod);
    listener.set_nonblocking(true).unwrap();
    thread::spawn(move || {
        while let Some(pod) = cell.upgrade() {
            let Ok((mut socket, _)) = listener.accept() else {
                thread::sleep(Duration::from_millis(2));
                continue;
            };
            let _ = Wire::over(socket.try_clone().unwrap()).head();
            let pod = *pod.lock().unwrap();
            let _ = socket.write_all(
                format!("HTTP/1.1 200 OK\r\nPod-IPv4: {pod}\r\nContent-Length: 0\r\n\r\n")
                    .as_bytes(),
            );
        }
    });
    (url, pod)
}

#[test]
fn it_serves_while_it_is_routed_and_then_ends_watches_and_waits_for_the_rest() {
    let netns = Netns::create();
    let (url, pod) = service(&netns);
    let scene = Scene::within(
        netns,
        json!({"healthCheck": url, "drain": {"quietPeriod": "500ms"}}),
    );
    let ((mut watcher, mut events), mut session) = (scene.watch(), scene.session());
    let ((mut asker, mut answerer), mut idle) = (scene.hold(PODS, &[HOLD]), scene.connect());
    assert_eq!(idle.call(PODS, &[]).header("connection"), None);

    scene.proxy.process.signal(Signal::SIGTERM);
    eventually_eq("it is unready", 503, || scene.proxy.get("/readyz").status);
    assert_eq!(
        scene.proxy.get("/healthz").header("outfall-draining"),
        Some("true")
    );
    throughout(A_WHILE, "all is served", || {
        events.send_chunk("{}\n");
        watcher.chunk().unwrap() == "{}\n"
            && scene.connect().call(PODS, &[]).header("connection") == Some("close")
    });
    assert_eq!(scene.proxy.get("/servingz").status, 200);

    events.send_chunk("{\"half\":");
    assert_eq!(watcher.chunk().unwrap(), "{\"half\":");
    *pod.lock().unwrap() = "192.0.2.2";
    assert!(idle.ends());
    events.send_chunk("1}\n{\"next\":");
    assert_eq!([(); 2].map(|()| watcher.chunk().unwrap()), ["1}\n", ""]);

    answerer.send("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nlate");
    assert_eq!(asker.response().unwrap().body, "late");
    throughout(A_WHILE, "the session holds it", || {
        scene.proxy.process.is_running()
    });
    assert_talks(&mut session);
    drop(session);
    assert_eq!(outcome(&scene), "safe");
}

#[test]
fn with_no_health_check_it_serves_for_its_delay() {
    let scene = Scene::new(json!({"shutdownDelay": "6s"}));
    let (mut watcher, _events) = scene.watch();
    scene.proxy.process.signal(Signal::SIGTERM);
    eventually_eq("it is unready", 503, || scene.proxy.get("/readyz").status);
    throughout(A_WHILE, "it serves", || {
        scene.connect().call(PODS, &[]).status == 200
    });
    assert_eq!(watcher.chunk().unwrap(), "");
    assert_eq!(outcome(&scene), "safe");
    assert_eq!(scene.answered().len(), scene.upstream.seen().len());
}

#[test]
fn the_deadline_or_a_second_signal_cuts_a_session_and_still_ends_a_watch_cleanly() {
    for (deadline, signals) in [("2s", 1), ("1h", 2)] {
        let netns = Netns::create();
        let (url, _pod) = service(&netns);
        let scene = Scene::within(
            netns,
            json!({"healthCheck": url, "drain": {"deadline": deadline}}),
        );
        let ((mut watcher, _events), mut session) = (scene.watch(), scene.session());
        for _ in 0..signals {
            scene.proxy.process.signal(Signal::SIGTERM);
            eventually("it is heard", || {
                scene.proxy.process.stderr().contains("draining")
            });
        }
        assert_eq!(outcome(&scene), "deadline");
        assert_eq!(watcher.chunk().unwrap(), "");
        assert!(session.0.ends());
    }
}

#[test]
fn a_followed_log_ends_after_its_line_and_holds_no_drain() {
    let scene = Scene::new(json!({"shutdownDelay": "0s", "drain": {"deadline": "1h"}}));
    let [(mut quiet, _silence), (mut unfinished, mut dots)] = [scene.log(), scene.log()];
    dots.send_chunk("working...");
    assert_eq!(unfinished.chunk().unwrap(), "working...");
    scene.proxy.process.signal(Signal::SIGTERM);
    assert_eq!(
        [&mut quiet, &mut unfinished].map(|log| log.chunk().unwrap()),
        [""; 2]
    );
    assert_eq!(outcome(&scene), "safe");
}
