//! What members ignore, and how their key is replaced.

use std::{io::Write, net::UdpSocket};

use outfall_tests::raw::Tap;
use ring::{hkdf, hmac};
use serde_json::Value;

use super::*;

const OTHER_KEY: &str = "another-key-which-is-long-enough-as-well";
const TAG_BYTES: usize = 32;

/// What signs heartbeats. It is part of the protocol, and so the same in every release.
fn heartbeat_key(secret: &str) -> hmac::Key {
    let master = hkdf::Salt::new(hkdf::HKDF_SHA256, b"outfall floating").extract(secret.as_bytes());
    master
        .expand(&[b"heartbeat"], hmac::HMAC_SHA256)
        .unwrap()
        .into()
}

fn signed(secret: &str, body: &[u8]) -> Vec<u8> {
    [hmac::sign(&heartbeat_key(secret), body).as_ref(), body].concat()
}

/// The next heartbeat from `sender` that a member's tap hears.
#[track_caller]
fn overhear(tap: &Tap, sender: &Host) -> Vec<u8> {
    let sender = sender.mac("eth0");
    eventually_some("a heartbeat arrives", || {
        let frames = tap.heard();
        let mut frames = frames.iter().filter(|frame| frame.from == sender);
        frames.find_map(|frame| {
            match etherparse::SlicedPacket::from_ip(&frame.packet)
                .ok()?
                .transport?
            {
                etherparse::TransportSlice::Udp(udp)
                    if udp.destination_port() == HEARTBEAT_PORT =>
                {
                    Some(udp.payload().to_vec())
                }
                _ => None,
            }
        })
    })
}

fn rejected(member: &Proxy, reason: &str) -> u64 {
    let metrics = member.metrics();
    metrics.count("outfall_floating_rejected_total", &[("reason", reason)])
}

/// Repeats a datagram until the receiver counts one for this reason.
#[track_caller]
fn await_rejection(socket: &UdpSocket, datagram: &[u8], receiver: &Proxy, reason: &str) {
    let before = rejected(receiver, reason);
    eventually(&format!("it is rejected as {reason}"), || {
        socket.send(datagram).unwrap();
        rejected(receiver, reason) > before
    });
}

/// What a false message might change.
fn standing(group: &Group) -> Vec<[Value; 4]> {
    let of =
        |member| ["role", "owner", "epoch", "moves"].map(|key| group.status(member)[key].take());
    (0..2).map(of).collect()
}

#[test]
fn wrong_keys_strangers_replays_and_malformed_messages_are_counted_and_change_nothing() {
    let mut group = Group::new(3);
    let config = group.config();
    let taps = [0, 1].map(|member| group.members[member].tap("eth0"));
    for member in &mut group.members[..2] {
        member.launch(&config);
    }
    let Roles { owner, standby } = group.settled();
    let (crowd, before) = (small_crowd(&group), standing(&group));

    let key_file = json!(group.write_keys("other", &[OTHER_KEY]));
    let stranger = group.lab.add_to_segment();
    for (from, to) in [(owner, standby), (standby, owner)] {
        let (sender, receiver) = (&group.members[from], &group.members[to]);
        // The first that it sent knows of no owner.
        let old = overhear(&taps[to], sender);
        let mut newer: Value = serde_json::from_slice(&old[TAG_BYTES..]).unwrap();
        (newer["version"], newer["oldest"]) = (1000.into(), 1000.into());
        let (port, newer) = (receiver.at(HEARTBEAT_PORT), newer.to_string());
        let socket = sender.udp(port);
        for (datagram, reason) in [
            (old.clone(), "replay"),
            (signed(OTHER_KEY, &old[TAG_BYTES..]), "key"),
            (old[..old.len() - 1].to_vec(), "key"),
            (b"short".to_vec(), "malformed"),
            (signed(KEY, &old[TAG_BYTES..old.len() - 1]), "malformed"),
            (signed(KEY, newer.as_bytes()), "version"),
        ] {
            await_rejection(&socket, &datagram, receiver, reason);
        }
        await_rejection(&stranger.udp(port), &old, receiver, "stranger");
    }
    for (host, reason) in [(&stranger, "stranger"), (&group.members[2], "key")] {
        let known = rejected(&group.members[owner], reason);
        let mut stream = host.connect(group.members[owner].at(HEARTBEAT_PORT));
        // The member may have hung up already.
        let _ = stream.write_all(b"this is no TLS handshake");
        eventually(&format!("a connection is rejected as {reason}"), || {
            rejected(&group.members[owner], reason) > known
        });
    }

    let known = rejected(&group.members[owner], "key");
    group.members[2].start(config.set("floating.keyFile", key_file));
    eventually(
        "a member with another key has had time to elect itself",
        || {
            assert_ne!(group.status(2)["role"], "owner");
            rejected(&group.members[owner], "key") > known + 8
        },
    );

    assert_eq!(standing(&group), before);
    assert_survives(&group, crowd);
}

#[test]
fn the_key_is_replaced_in_three_steps_one_member_at_a_time() {
    let mut group = Group::new(2);
    let files = ["first", "second"];
    for (member, file) in files.into_iter().enumerate() {
        let path = json!(group.write_keys(file, &[KEY]));
        let config = group.config().set("floating.keyFile", path);
        group.members[member].launch(config);
    }
    let Roles { owner, standby } = group.settled();
    let (crowd, before) = (small_crowd(&group), standing(&group));

    for lines in [&[KEY, OTHER_KEY][..], &[OTHER_KEY, KEY], &[OTHER_KEY]] {
        for (changed, other) in [(0, 1), (1, 0)] {
            group.write_keys(files[changed], lines);
            let (changed, other) = (&group.members[changed], &group.members[other]);
            let socket = other.udp(changed.at(HEARTBEAT_PORT));
            // A member reads a message only once it has accepted its key.
            match lines {
                [KEY, _] => {
                    await_rejection(&socket, &signed(OTHER_KEY, b"?"), changed, "malformed")
                }
                [_] => await_rejection(&socket, &signed(KEY, b"?"), changed, "key"),
                _ => {
                    let tap = other.tap("eth0");
                    eventually("it signs with the new key", || {
                        let heartbeat = overhear(&tap, changed);
                        heartbeat == signed(OTHER_KEY, &heartbeat[TAG_BYTES..])
                    });
                }
            }
        }
    }
    assert_eq!(standing(&group), before);

    // Replication has to begin anew.
    group.members[standby].kill();
    let config = group.config().set(
        "floating.keyFile",
        json!(group.write_keys("new", &[OTHER_KEY])),
    );
    group.members[standby].launch(config);
    group.settled();
    move_to(&group, owner, standby);
    assert_survives(&group, crowd);
}
