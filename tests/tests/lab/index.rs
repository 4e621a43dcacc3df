//! The flow index, in full tables, where buckets overflow, and with two CPUs at one key.

use std::{
    collections::BTreeSet,
    hint,
    net::{SocketAddr, UdpSocket},
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use outfall_tests::{traffic::echo_datagram, *};

const FLOWS: u32 = 1024;

fn config(lab: &Lab) -> Config {
    lab.config().set("limits.flows", FLOWS)
}

fn start(lab: &Lab) -> Proxy {
    let proxy = lab.start_proxy(config(lab));
    // This resolves the neighbours, whose queues a burst would overflow.
    echo_datagram(&lab.client.udp(proxy.at(LISTEN_PORT)), 0, 8).unwrap();
    expire_all(lab, &proxy);
    proxy
}

/// A UDP flow that was closed by hand would keep its slot for late replies.
fn expire_all(lab: &Lab, proxy: &Proxy) {
    let reload = |config: Config| {
        let reloads = || proxy.metrics().count("outfall_config_reloads_total", &[]);
        let earlier = reloads();
        proxy.rewrite_config(config);
        eventually("the edit is applied", || reloads() > earlier);
    };
    reload(config(lab).set("timeouts.udp", "10ms"));
    eventually_eq("every flow has expired", 0, || live(proxy));
    reload(config(lab));
}

/// One for each slot, on ports that no other round uses.
fn sockets(lab: &Lab, proxy: &Proxy, round: u16) -> Vec<UdpSocket> {
    let socket = |number| {
        let port = 2000 + round * FLOWS as u16 + number;
        let socket = lab.client.bind_udp(lab.client.at(port));
        socket.connect(proxy.at(LISTEN_PORT)).unwrap();
        socket
    };
    (0..FLOWS as u16).map(socket).collect()
}

fn live(proxy: &Proxy) -> u64 {
    proxy.metrics().count("outfall_flows", &[])
}

fn overflowed(proxy: &Proxy) -> u32 {
    raw::count_keys(proxy, FLOWS / 8 + 1024, 8) as u32
}

#[test]
fn each_flow_of_a_full_table_is_found_and_frees_its_bucket_entries() {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let proxy = start(&lab);
    for round in 0..6 {
        let sockets = sockets(&lab, &proxy, round);
        for (seed, socket) in (0..).zip(sockets.iter().chain(&sockets)) {
            echo_datagram(socket, seed, 8).unwrap();
        }
        assert_eq!(live(&proxy), u64::from(FLOWS));
        // About one key in fifty. Were bucket entries not freed, it would soon be all.
        let overflowed = overflowed(&proxy);
        assert!(
            (1..FLOWS / 8).contains(&overflowed),
            "{overflowed} have overflowed"
        );
        expire_all(&lab, &proxy);
    }
    assert_eq!(proxy.metrics().count("outfall_drops_total", &[]), 0);
}

#[test]
fn the_control_program_tells_the_keys_of_a_flow_from_others() {
    let lab = Lab::new();
    let server = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(lab.config());
    let socket = lab.client.udp(proxy.at(LISTEN_PORT));
    echo_datagram(&socket, 0, 8).unwrap();
    let control = raw::Control::of(&proxy);
    let knows = |from, to| match (from, to) {
        (SocketAddr::V4(from), SocketAddr::V4(to)) => control.knows_datagram(from, to),
        _ => unreachable!("the lab has only IPv4"),
    };

    assert!(knows(socket.local_addr().unwrap(), proxy.at(LISTEN_PORT)));
    assert!(knows(lab.target.at(TARGET_PORT), server.peers()[0]));
    assert!(!knows(lab.target.at(TARGET_PORT + 1), server.peers()[0]));
}

#[test]
fn two_cpus_that_open_one_flow_at_once_open_it_once() {
    let lab = Lab::new();
    let server = lab.target.echo(TARGET_PORT);
    let proxy = start(&lab);
    for round in 0..6 {
        // The loser of a race holds a second slot for a moment.
        let sockets = &sockets(&lab, &proxy, round)[1..];
        let (earlier, arrived) = (server.peers().len(), AtomicUsize::new(0));
        let race = || {
            for (number, socket) in (1..).zip(sockets) {
                arrived.fetch_add(1, Ordering::SeqCst);
                // A sleep would wake the two far apart.
                for spins in 1_u32.. {
                    match arrived.load(Ordering::SeqCst) >= 2 * number {
                        true => break,
                        false if spins % 1024 == 0 => thread::yield_now(),
                        false => hint::spin_loop(),
                    }
                }
                // A failure shows below, and must not leave the other thread waiting.
                let _ = socket.send(&[0]).and_then(|_| socket.recv(&mut [0]));
            }
        };
        thread::scope(|scope| {
            [scope.spawn(race), scope.spawn(race)].map(|racer| racer.join().unwrap())
        });

        let peers = BTreeSet::from_iter(server.peers().split_off(earlier));
        let count = sockets.len();
        assert_eq!((peers.len(), live(&proxy)), (count, count as u64));
        expire_all(&lab, &proxy);
    }
}
