//! A connection on a reused source port has its sequence numbers adjusted, and still recovers from loss.

use std::{
    net::{SocketAddr, TcpStream},
    thread,
};

use outfall_tests::{raw::sequence_numbers, *};

/// Sends `length` bytes each way, while each of the `hosts` loses one segment in 97.
pub fn transfer_both_ways(
    hosts: [&Host; 2],
    [near, far]: [&TcpStream; 2],
    length: usize,
    least_recoveries: u64,
) {
    for host in hosts {
        host.nft(
            "table inet lossy { chain input {
                type filter hook input priority filter
                meta l4proto tcp numgen inc mod 97 == 50 drop
            }; }",
        );
    }
    thread::scope(|scope| {
        for (seed, sender, receiver) in [(1, near, far), (2, far, near)] {
            scope.spawn(move || sender.send_seeded(seed, length).unwrap());
            scope.spawn(move || receiver.expect_seeded(seed, length).unwrap());
        }
    });

    for host in hosts {
        let name = host.name();
        // Blocks left in the other side's numbers would be discarded, and timers would recover
        // in their place. Linux discards some even with no proxy, so that count proves nothing.
        let recoveries = host.counter("TcpExtTCPSackRecovery");
        assert!(
            recoveries >= least_recoveries,
            "{name}: {recoveries} by SACK"
        );
        assert_eq!(host.counter("TcpInCsumErrors"), 0, "{name}");
    }
}

fn transfer_under_loss(client_ipv6: bool, target_ipv6: bool, length: usize) {
    let lab = Lab::wired(Wiring {
        dual_stack: true,
        offloads: false,
    });
    let address = |host: &Host, ipv6| {
        if ipv6 {
            host.address6()
        } else {
            host.address()
        }
    };
    let listener = lab.target.listen(TARGET_PORT);
    let service =
        Service::new("echo", address(&lab.target, target_ipv6)).tcp(LISTEN_PORT, TARGET_PORT);
    let proxy = lab.start_proxy(
        lab.config()
            .service(service)
            .set("limits.sourcePorts", "20000-20000"),
    );
    let front = SocketAddr::new(address(&proxy, client_ipv6), LISTEN_PORT);
    let connect = || {
        let (near, (far, _)) = (lab.client.connect(front), listener.accept());
        let offset = sequence_numbers(&far)[1].wrapping_sub(sequence_numbers(&near)[0]);
        (near, far, offset)
    };

    let (near, far, offset) = connect();
    assert_eq!(offset, 0, "a fresh port needs no adjustment");
    drop(far);
    near.expect_end().unwrap();
    drop(near);
    eventually("the target holds the port in TIME_WAIT", || {
        lab.target.peers_in_time_wait(TARGET_PORT).contains(&20_000)
    });
    let (near, far, offset) = connect();
    assert_ne!(offset, 0);

    let losses = length as u64 / 1500 / 97;
    transfer_both_ways(
        [&lab.client, &lab.target],
        [&near, &far],
        length,
        losses / 10,
    );
    drop(far);
    near.finish().unwrap();
    eventually_eq("no connection is active", 0, || proxy.active("echo"));
}

#[test]
fn an_adjusted_flow_carries_a_transfer_intact_under_loss() {
    transfer_under_loss(false, false, 3_000_000);
}

#[test]
fn an_adjusted_flow_carries_a_transfer_intact_under_loss_across_families() {
    transfer_under_loss(true, false, 3_000_000);
}

#[test]
#[ignore = "a long run"]
fn full_an_adjusted_flow_carries_fifty_megabytes_each_way_in_every_pairing() {
    for (client, target) in [(false, false), (false, true), (true, false), (true, true)] {
        transfer_under_loss(client, target, 50_000_000);
    }
}
