//! An API server that is silent, or says a lot.

use std::{
    net::TcpListener,
    time::{Duration, SystemTime},
};

use outfall_tests::{api::Caller, within};

use super::*;

#[test]
fn an_answer_with_hundreds_of_warnings_passes_whole() {
    let scene = Scene::new(json!({}));
    let (mut caller, mut server) = scene.hold("POST /api/v1/pods", &[HOLD]);
    let warnings = "Warning: 299 - \"unknown field\"\r\n".repeat(400);
    server.send(&format!(
        "HTTP/1.1 201 Created\r\n{warnings}Content-Length: 0\r\n\r\n"
    ));
    let head = caller.head().unwrap();
    assert_eq!(
        (&*head.line, head.all("warning").len()),
        ("HTTP/1.1 201 Created", 400)
    );
}

#[test]
fn a_server_whose_ca_has_expired_is_sent_nothing() {
    let yesterday = SystemTime::now() - Duration::from_secs(86_400);
    let (netns, expired) = (Netns::create(), Authority::until("cluster", yesterday));
    let upstream = Recorder::start(&netns, &expired.server());
    let trusted = (upstream.address, &*expired.pem());
    let proxy = ApiProxy::start(&netns, trusted, "", json!({"mode": "noauth"}));
    let answer = proxy.connect(None).call(PODS, &[]);
    assert!(answer.body.contains("its CA has expired"), "{answer:?}");
    assert_eq!((answer.status, upstream.seen().len()), (503, 0));
}

#[test]
fn a_server_that_never_answers_the_hello_gives_503() {
    let netns = Netns::create();
    let mute = netns.run(|| TcpListener::bind("127.0.0.1:0")).unwrap();
    let upstream = (
        mute.local_addr().unwrap(),
        &*Authority::new("cluster").pem(),
    );
    let proxy = ApiProxy::start(&netns, upstream, "", json!({"mode": "noauth"}));
    let mut wire = Caller::new(&proxy.authority.pem(), None).connect(&netns, proxy.address);
    wire.ask(PODS, &[]).unwrap();
    let answer = within(Duration::from_secs(20), "it answers", || {
        wire.response().ok()
    });
    assert_eq!(
        (answer.status, answer.header("retry-after")),
        (503, Some("1"))
    );
}

#[test]
#[ignore = "a long run"]
fn full_a_pooled_connection_that_is_dropped_in_silence_is_replaced_and_a_slow_session_is_not() {
    let scene = Scene::new(json!({}));
    let (mut sender, mut reader) = scene.session();
    let line = "x".repeat(30_000_000);
    let sending = std::thread::spawn(move || {
        sender.send(&format!("{line}\n"));
        sender
    });
    let port = scene.upstream.address.port();
    let sockets = || scene.netns.exec(&format!("ss -Htn dport = :{port}"));
    let local = |line: &str| line.split_whitespace().nth(3).unwrap().to_owned();
    let of_session = local(&sockets());
    let mut wire = scene.connect();
    assert_eq!(wire.call(PODS, &[]).status, 200);
    let pooled = sockets()
        .lines()
        .map(local)
        .find(|address| *address != of_session)
        .unwrap();
    let pooled = pooled.rsplit(':').next().unwrap();
    scene.netns.nft(&format!(
        "table inet hole {{ chain in {{ type filter hook input priority 0; tcp sport {pooled} drop; tcp dport {pooled} drop; }}; }}"
    ));

    wire.ask(PODS, &[]).unwrap();
    let answer = within(Duration::from_secs(45), "it answers", || {
        wire.response().ok()
    });
    assert_eq!(answer.status, 200);
    outfall_tests::throughout(Duration::from_secs(5), "the session waits", || {
        !sending.is_finished()
    });
    assert_eq!(reader.line().unwrap().len(), 30_000_000);
}
