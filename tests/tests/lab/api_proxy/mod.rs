//! The API proxy, before an upstream that records.

mod audit;
mod callers;
mod config_map;
mod exit;
mod files;
mod limits;
mod reload;
mod rights;
mod streams;
mod unauthenticated;
mod upstream;

use outfall_tests::{
    Netns,
    api::{ApiProxy, Authority, Credential, HOLD, Recorder, Wire},
    eventually, eventually_eq, eventually_some,
};
use serde_json::{Value, json};

const OWN_TOKEN: &str = "the-proxys-secret";
const PODS: &str = "GET /api/v1/namespaces/a/pods";
const UPGRADE: [&str; 3] = ["Connection: Upgrade", "Upgrade: SPDY/3.1", HOLD];

struct Scene {
    netns: Netns,
    upstream: Recorder,
    proxy: ApiProxy,
    alice: Credential,
}

impl Scene {
    fn new(settings: Value) -> Self {
        Self::within(Netns::create(), settings)
    }

    fn within(netns: Netns, settings: Value) -> Self {
        let authority = Authority::new("cluster");
        let upstream = Recorder::start(&netns, &authority.server());
        let proxy = ApiProxy::start(
            &netns,
            (upstream.address, &authority.pem()),
            OWN_TOKEN,
            settings,
        );
        Self {
            alice: proxy.authority.user("alice", &["dev", "ops"]),
            netns,
            upstream,
            proxy,
        }
    }

    fn connect(&self) -> Wire {
        self.proxy.connect(Some(&self.alice))
    }

    /// Both ends of a request that has not been answered: the caller's and the upstream's.
    fn hold(&self, line: &str, headers: &[&str]) -> (Wire, Wire) {
        let mut caller = self.connect();
        caller.ask(line, headers).unwrap();
        (caller, self.upstream.held())
    }

    /// Both ends of `kubectl logs -f`, before its first line.
    fn log(&self) -> (Wire, Wire) {
        let (mut caller, mut server) = self.hold(&format!("{PODS}/b/log?follow=true"), &[HOLD]);
        server.send(
            "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nTransfer-Encoding: chunked\r\n\r\n",
        );
        assert_eq!(caller.head().unwrap().line, "HTTP/1.1 200 OK");
        (caller, server)
    }

    /// The audit lines that tell of an answer.
    fn answered(&self) -> Vec<Value> {
        let mut lines = self.proxy.audit();
        lines.retain(|line| line["stage"] != "RequestReceived");
        lines
    }

    /// These fields of such a line with this number, from 0.
    #[track_caller]
    fn audited<const N: usize>(&self, number: usize, fields: [&str; N]) -> Value {
        let line = eventually_some("it is audited", || self.answered().get(number).cloned());
        fields
            .map(|field| line[field].clone())
            .into_iter()
            .collect()
    }

    /// Both ends of a watch, before its first event.
    fn watch(&self) -> (Wire, Wire) {
        let (mut caller, mut server) = self.hold(&format!("{PODS}?watch=true"), &[HOLD]);
        server.send("HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\n");
        assert_eq!(caller.head().unwrap().line, "HTTP/1.1 200 OK");
        (caller, server)
    }

    /// Both ends of an upgraded connection.
    fn session(&self) -> (Wire, Wire) {
        let (mut caller, mut server) = self.hold("POST /api/v1/namespaces/a/pods/b/exec", &UPGRADE);
        server.send(
            "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n\r\n",
        );
        assert_eq!(caller.head().unwrap().all("upgrade"), ["SPDY/3.1"]);
        (caller, server)
    }
}

#[track_caller]
fn assert_talks((caller, server): &mut (Wire, Wire)) {
    caller.send("up\n");
    assert_eq!(server.line().unwrap(), "up");
    server.send("down\n");
    assert_eq!(caller.line().unwrap(), "down");
}
