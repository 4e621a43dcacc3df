//! Who gets through, and as whom.

use std::time::{Duration, SystemTime};

use outfall_tests::Process;

use super::*;

#[test]
fn a_caller_is_impersonated_and_none_of_its_credentials_goes_on() {
    let scene = Scene::new(json!({"grants": [{"groups": ["ops"], "addGroups": ["on-call"]}]}));
    let headers = [
        "Authorization: Bearer callers-secret",
        "Proxy-Authorization: Basic callers-secret",
        "Sec-WebSocket-Protocol: v5.channel.k8s.io, base64url.bearer.authorization.k8s.io.callers-secret",
        "X-Remote-User: callers-secret",
        "X-Forwarded-For: callers-secret",
        "Connection: Impersonate-User, Impersonate-Group",
    ];
    let line = "GET https://other.invalid/api/v1/pods?token=callers-secret";
    assert_eq!(scene.connect().call(line, &headers).status, 200);

    let seen = scene.upstream.last();
    assert_eq!(seen.line, "GET /api/v1/pods?token=callers-secret HTTP/1.1");
    assert_eq!(seen.all("authorization"), [format!("Bearer {OWN_TOKEN}")]);
    assert_eq!(seen.all("impersonate-user"), ["alice"]);
    assert_eq!(seen.all("impersonate-group"), ["dev", "ops", "on-call"]);
    assert_eq!(seen.all("sec-websocket-protocol"), ["v5.channel.k8s.io"]);
    assert!(
        !format!("{:?}", seen.headers).contains("callers-secret"),
        "{seen:?}"
    );

    eventually_eq("it is audited", 1, || scene.answered().len());
    let line = &scene.answered()[0];
    let said = json!([line["user"], line["verb"], line["path"], line["code"]]);
    assert_eq!(said, json!(["alice", "list", "/api/v1/pods", 200]));
    let process = &scene.proxy.process;
    assert!(!(process.stdout() + &process.stderr()).contains("secret"));
    let labels = [("verb", "list"), ("code", "200")];
    assert_eq!(
        scene
            .proxy
            .metrics()
            .count("outfall_api_requests_total", &labels),
        1
    );
}

#[test]
fn a_caller_with_no_good_identity_is_told_why_and_never_reaches_the_upstream() {
    let scene = Scene::new(json!({"allowSystem": ["system:monitoring"]}));
    let (ours, yesterday) = (
        &scene.proxy.authority,
        SystemTime::now() - Duration::from_secs(86_400),
    );
    let refusals = [
        (None, 401, "no client certificate"),
        (Some(ours.user_until("alice", yesterday)), 401, "expired"),
        (
            Some(Authority::new("other").user("alice", &[])),
            401,
            "not from a CA",
        ),
        (
            Some(Authority::new("front").user("alice", &[])),
            401,
            "not from a CA",
        ),
        (
            Some(ours.user("alice", &["dev", "system:masters"])),
            403,
            "allowSystem",
        ),
        (Some(ours.user("system:node:n1", &[])), 403, "allowSystem"),
        (
            Some(ours.user("a\r\nImpersonate-Group: b", &[])),
            401,
            "line break",
        ),
        (Some(ours.user("alice", &["a\nb"])), 401, "line break"),
        (
            Some(ours.user("alice", &[" system:masters"])),
            401,
            "white space",
        ),
        (Some(ours.user("", &["dev"])), 401, "empty"),
    ];
    for (credential, status, words) in &refusals {
        let mut wire = scene.proxy.connect(credential.as_ref());
        let answer = wire.call(PODS, &["Authorization: Bearer any"]);
        assert_eq!(answer.status, *status, "{answer:?}");
        assert!(
            answer.json()["message"].as_str().unwrap().contains(words),
            "{answer:?}"
        );
        assert!(wire.ends());
    }
    for header in [
        "Impersonate-User: root",
        "impersonate-extra-x: y",
        "IMPERSONATE-UID: 0",
    ] {
        let answer = scene.connect().call(PODS, &[header]);
        assert!(
            answer.status == 403 && answer.body.contains("--as"),
            "{answer:?}"
        );
    }
    assert_eq!(scene.connect().call("CONNECT 127.0.0.1:9", &[]).status, 400);
    assert_eq!(scene.upstream.seen().len(), 0);
    eventually_eq("each is audited", refusals.len() + 4, || {
        scene.answered().len()
    });

    let listed = ours.user("zoë", &["system:monitoring"]);
    assert_eq!(
        scene.proxy.connect(Some(&listed)).call(PODS, &[]).status,
        200
    );
    assert_eq!(scene.upstream.last().all("impersonate-user"), ["zoë"]);
}

#[test]
fn a_certificate_that_expires_ends_its_connections_rights_too() {
    let scene = Scene::new(json!({}));
    let soon = SystemTime::now() + Duration::from_secs(4);
    let mut wire = scene
        .proxy
        .connect(Some(&scene.proxy.authority.user_until("alice", soon)));
    assert_eq!(wire.call(PODS, &[]).status, 200);
    eventually("it is refused", || wire.call(PODS, &[]).status == 401);
}

#[test]
fn a_certificate_of_version_one_gets_its_cure() {
    let scene = Scene::new(json!({}));
    let script = "set -e
        echo '[req]' > plain.cnf
        key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        openssl req -x509 $key -subj /CN=ca -keyout ca.key -out clients.crt
        openssl req -config plain.cnf $key -subj /CN=old -keyout old.key -out old.csr
        v1=$(openssl req -help 2>&1 | grep -o -e -x509v1 || echo -x509)
        openssl req -config plain.cnf $v1 -in old.csr -CA clients.crt -CAkey ca.key -out old.crt
        printf 'GET / HTTP/1.1\\r\\nHost: a\\r\\n\\r\\n' |
            openssl s_client -quiet -cert old.crt -key old.key -connect $0";
    let mut command = scene.netns.command("sh");
    command.current_dir(scene.proxy.folder());
    command.args(["-c", script, &scene.proxy.address.to_string()]);
    let answer = Process::spawn(command).wait();
    assert!(answer.stdout.contains("X.509 version 3"), "{answer:?}");
}

#[test]
fn in_noauth_the_callers_headers_pass_and_the_proxy_adds_no_credential() {
    let scene = Scene::new(json!({"mode": "noauth"}));
    let mut wire = scene.connect();
    wire.call(
        PODS,
        &[
            "Authorization: Bearer callers-secret",
            "Impersonate-User: bob",
        ],
    );
    wire.call(PODS, &[]);
    let seen = scene.upstream.seen();
    assert_eq!(seen[0].all("authorization"), ["Bearer callers-secret"]);
    assert_eq!(seen[0].all("impersonate-user"), ["bob"]);
    let names = Vec::from_iter(seen[1].headers.iter().map(|header| header.0.as_str()));
    assert_eq!(names, ["x-forwarded-for", "host"]);
    eventually_eq("both are audited", 2, || scene.answered().len());
    assert!(!scene.proxy.process.stdout().contains("secret"));
}
