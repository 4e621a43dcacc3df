//! `outfall wait` against servers that the tests start on loopback.

mod api;
mod files;
mod secure;
mod urls;

use std::{
    net::{SocketAddr, TcpListener},
    process::Command,
};

use serde_json::{Value, json};

use crate::{exits, outfall, stand_in::StandIn};

/// For a wait that must fail: long enough for an answer on a busy machine.
const SHORT: &str = "--timeout=2s";

/// `outfall wait` at a quick pace, with arguments split at spaces.
fn wait(line: &str) -> Command {
    let mut command = outfall(&["wait", "--interval=20ms"]);
    command.args(line.split_whitespace());
    command
}

/// The closing report of a wait that fails, without the progress before it.
#[track_caller]
fn failure(command: &mut Command) -> String {
    let (_, stderr) = exits(1, command);
    stderr[stderr.rfind("error: ").expect(&stderr)..].to_owned()
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

/// The kernel accepts its connections, and nothing ever answers them.
fn silent() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

fn healthy() -> StandIn {
    StandIn::always(200, json!("ok"))
}
