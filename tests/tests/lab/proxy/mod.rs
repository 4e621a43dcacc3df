//! The proxy as kubelet, Prometheus and an operator meet it.

mod addresses;
mod callers;
mod commands;
mod drain;
mod eviction;
mod exit;
mod interfaces;
mod owner;
mod reload;
mod resets;
mod routes;
mod source_ports;
mod start;

use std::{io::ErrorKind, net::TcpStream, time::Duration};

use outfall_tests::{http::Call, *};
use serde_json::Value;

/// Three of the lab's quiet periods: a drain that were free to end would have ended.
const LONG_ENOUGH: Duration = Duration::from_millis(1500);

/// A connection straight to `proxy`, proven to reach the echo server.
#[track_caller]
fn hold(lab: &Lab, proxy: &Proxy) -> TcpStream {
    let stream = lab.client.connect(proxy.at(LISTEN_PORT));
    stream.echo(1, 100).expect("an echo");
    stream
}

/// Begins a drain as the `exec` hook does.
#[track_caller]
fn begin_drain(proxy: &Proxy) -> Call {
    let hook = proxy.begin("POST", "/drain?wait");
    eventually("the drain has begun", || proxy.get("/readyz").status == 503);
    hook
}

#[track_caller]
fn report(hook: Call) -> Value {
    let response = hook.response();
    assert_eq!(response.status, 200, "{response:?}");
    response.json()
}

/// Waits until `reason` is all that the drain waits for.
#[track_caller]
fn await_only(proxy: &Proxy, reason: &str) {
    eventually(&format!("the drain waits only for {reason}"), || {
        let metrics = proxy.metrics();
        let waits = |labels| metrics.get("outfall_drain_waiting", labels);
        let for_reason = [("reason", reason)];
        waits(&for_reason).is_some() && waits(&for_reason) == waits(&[])
    });
}

/// Whether a RST has come. It is told once.
fn was_reset(stream: &TcpStream) -> bool {
    let error = stream.take_error().expect("read a socket's error");
    error.is_some_and(|error| error.kind() == ErrorKind::ConnectionReset)
}
