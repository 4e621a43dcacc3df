//! ICMP errors about a remapped host connection's packets.

use std::{io::ErrorKind, net::UdpSocket};

use super::*;

/// Closes one end. The other must hear of it by ICMP.
fn hears_of_the_close(case: Case, closing: UdpSocket, other: &UdpSocket) {
    // Unlike a close, this takes effect though a forked child holds the socket.
    let mut nowhere = closing.peer_addr().unwrap();
    nowhere.set_port(9);
    closing.connect(nowhere).unwrap();
    other.send(b"anyone?").unwrap();
    let error = other.recv(&mut [0; 8]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused, "{case:?}");
}

#[test]
fn errors_reach_a_remapped_host_connection_and_its_target_and_not_the_flow() {
    for host_closes in [false, true] {
        let mut site = Site::with_offloads(false);
        site.start(site.config(1));
        for case in Case::all().filter(|case| case.kind == Kind::Udp) {
            let flow = site.flow(case);
            let (direct, target) = site.direct(case, PORT).sockets();

            if host_closes {
                hears_of_the_close(case, direct, &target);
            } else {
                hears_of_the_close(case, target, &direct);
            }

            all_work(case, &[&flow]);
        }
    }
}
