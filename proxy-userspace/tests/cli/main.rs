//! The real binary, in the commands that need no privilege.

mod check_config;
mod clients;
mod cluster;
mod plugin;
mod stand_in;
mod wait;

use std::{
    net::SocketAddr,
    process::{Command, Output},
};

use socket2::{Domain, Socket, Type};

fn outfall(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_outfall"));
    command.env_clear().args(args);
    command
}

/// Runs the command, checks its exit status, and gives its stdout and stderr.
#[track_caller]
fn exits(status: i32, command: &mut Command) -> (String, String) {
    let Output {
        status: actual,
        stdout,
        stderr,
    } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(actual.code(), Some(status), "{command:?}\n{stdout}{stderr}");
    (stdout, stderr)
}

/// A port of 127.0.0.1 that refuses connections. The socket keeps other tests' servers off it.
fn closed_port() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    let any_port = SocketAddr::from(([127, 0, 0, 1], 0));
    socket.bind(&any_port.into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

/// A pipe whose reader has gone.
fn closed_pipe() -> std::io::PipeWriter {
    std::io::pipe().unwrap().1
}
