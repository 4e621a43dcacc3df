//! Floating addresses: one source for the target, and connections that outlive their proxy.
//!
//! The short scenarios have a long heartbeat interval and wait for conditions. Bounds on time are
//! left to those named `full_serial_`.

mod addresses;
mod bgp;
mod cards;
mod crashes;
mod crowd;
mod keys;
mod local_clients;
mod moves;
mod port_reuse;
mod reloads;
mod trials;
mod two_owners;
mod versions;
mod webhook;

use std::{net::IpAddr, time::Duration};

use outfall_tests::{floating::*, traffic::echo_datagram, *};
use serde_json::json;

/// A few connections and UDP flows to every front.
#[track_caller]
fn small_crowd(group: &Group) -> RunningCrowd {
    Crowd::to(group.fronts()).start(&group.lab.client)
}

/// Runs `outfall move` on one member, which must make `to` the owner.
#[track_caller]
fn move_to(group: &Group, asked: usize, to: usize) {
    let address = group.members[to].address().to_string();
    let command = ["move", "--to", &address];
    group.members[asked].cli(&command).success();
    assert_eq!(group.owner(), to);
}

/// A new connection and a new UDP flow to every front.
#[track_caller]
fn assert_serves(group: &Group, client: &Netns) {
    for front in group.fronts() {
        let exchange = || {
            let stream = client.try_connect(front)?;
            stream.echo(1, 200_000)?;
            stream.finish()?;
            echo_datagram(&client.udp(front), 2, 1000)
        };
        if let Err(error) = exchange() {
            panic!("{front}: {error}");
        }
    }
}

/// Ends a crowd that must have lost nothing, after which the owner counts no connection.
#[track_caller]
fn assert_survives(group: &Group, crowd: RunningCrowd) {
    crowd.stop().assert_none_lost();
    group.assert_target_saw_only_the_floating_addresses();
    eventually_eq("the owner counts no connection", 0, || {
        group.active(group.owner())
    });
}

/// Makes the router a box that ignores announcements, and sends an address's packets to `member`.
fn pin(group: &Group, address: IpAddr, member: usize) {
    let mac = mac_of(&group.members[member]);
    let entry = format!("neighbour replace {address} lladdr {mac} dev {BRIDGE} nud permanent");
    group.lab.node().ip(&entry);
}

/// Has the router ask again who has each address, as when its cache expires.
fn forget_neighbours(group: &Group) {
    let flush = format!("neighbour flush dev {BRIDGE} nud all");
    group.lab.node().ip(&flush);
}

fn mac_of(host: &Host) -> String {
    host.mac("eth0").map(|byte| format!("{byte:02x}")).join(":")
}
