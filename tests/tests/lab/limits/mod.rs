//! Who gets a flow, who keeps it, and who is refused.

mod allow_from;
mod expiry;
mod max_connections;
mod overload;
mod window;

use std::{
    io::ErrorKind,
    net::{SocketAddr, TcpStream},
};

use outfall_tests::*;

/// Connections to an echo server, each seen to work.
#[track_caller]
fn hold(client: &Host, to: SocketAddr, count: u64) -> Vec<TcpStream> {
    let held: Vec<_> = (0..count).map(|_| client.connect(to)).collect();
    all_echo(&held);
    held
}

#[track_caller]
fn all_echo(streams: &[TcpStream]) {
    for (seed, stream) in (0..).zip(streams) {
        stream.echo(seed, 100).expect("a held connection works");
    }
}

#[track_caller]
fn finish_all(streams: Vec<TcpStream>) {
    for stream in streams {
        stream.finish().expect("a held connection ends in order");
    }
}

/// "At once" is in answer to the first SYN.
#[track_caller]
fn assert_refused_at_once(client: &Host, from: SocketAddr, to: SocketAddr) {
    let resent = || client.counter("TcpExtTCPSynRetrans");
    let before = resent();
    let refusal = client.connect_from(from, to).expect_err("a refusal");
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    assert_eq!(resent(), before, "the SYN was sent again");
}

fn drops(proxy: &Proxy, service: &str, reason: &str) -> u64 {
    let labels = [("service", service), ("reason", reason)];
    proxy.metric("outfall_drops_total", &labels).unwrap_or(0.0) as u64
}

/// Where the server's latest connection or datagram came from.
fn last_peer(server: &Server) -> SocketAddr {
    *server.peers().last().expect("a peer")
}
