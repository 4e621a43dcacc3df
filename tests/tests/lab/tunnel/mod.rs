//! Transparent egress: Pods whose flows are wrapped for a floating group.

mod carrying;
mod clashes;
mod downloads;
mod limits;
mod moves;
mod names;
mod plans;
mod seals;
mod sizes;

use std::{
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use outfall_tests::{
    floating::Crowd,
    net::PacketCounter,
    traffic::{echo_datagram, expect_datagram, seeded_bytes},
    tunnel::*,
    *,
};
use serde_json::{Value, json};

/// Counts what reaches the target from the Pod's address or its node's.
fn count_leaks(rig: &Rig) -> PacketCounter {
    let sources = rig.pod.addresses().iter().chain(rig.node().addresses());
    let from = |address: &IpAddr| match address {
        IpAddr::V4(_) => format!("ip saddr {address}"),
        IpAddr::V6(_) => format!("ip6 saddr {address}"),
    };
    rig.target()
        .count_packets(&Vec::from_iter(sources.map(from)))
}

/// The address that the target sees a new connection of `pod` come from.
#[track_caller]
fn seen_as(rig: &Rig, pod: &Netns, to: SocketAddr) -> IpAddr {
    let listener = rig.target().listen(to.port());
    let _near = pod.connect(to);
    listener.accept().1.ip().to_canonical()
}

#[track_caller]
fn assert_refused(pod: &Netns, to: SocketAddr) {
    let by_tcp = pod.try_connect(to).unwrap_err();
    let by_udp = echo_datagram(&pod.udp(to), 1, 100).unwrap_err();
    assert_eq!(
        [by_tcp.kind(), by_udp.kind()],
        [ErrorKind::ConnectionRefused; 2],
        "{to}"
    );
}

fn flows(rig: &Rig) -> Vec<Value> {
    let listing = rig.group.members[rig.group.owner()]
        .cli(&["flows", "--json"])
        .json();
    listing["flows"].as_array().unwrap().clone()
}
