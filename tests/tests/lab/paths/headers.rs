//! IPv4 options and IPv6 extension headers end at the proxy, and what they carry goes on.

use outfall_tests::traffic::{SocketOption, Tunable};
use socket2::{Domain, Socket, Type};

use super::*;

/// Each with its family, and the nftables match that finds it.
const HEADERS: [(SocketOption, Family, &str); 3] = [
    (SocketOption::RecordRoute, V4, "ip hdrlength > 5"),
    (SocketOption::HopByHop, V6, "exthdr hbh exists"),
    (SocketOption::DestinationOptions, V6, "exthdr dst exists"),
];

/// The option is set first, so that the SYN has it too.
fn connect_with(option: SocketOption, client: &Host, to: SocketAddr) -> TcpStream {
    let socket = client.run(|| Socket::new(Domain::for_address(to), Type::STREAM, None));
    let socket = socket.unwrap();
    socket.set(option);
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_write_timeout(Some(PATIENCE)).unwrap();
    socket.connect_timeout(&to.into(), PATIENCE).unwrap();
    socket.into()
}

fn headers_are_consumed(offloads: bool) {
    let lab = dual_stack(offloads);
    let proxy = lab.start_proxy(services(&lab.target));
    let listener = lab.target.listen(TARGET_PORT);

    for (option, family, present) in HEADERS {
        // Multicast listener reports (protocol 58) have a hop-by-hop header too.
        let from = |host: &str| {
            let seen = format!("iifname {host} meta l4proto != 58 {present}");
            lab.node().count_packets(&[seen])
        };
        let passed_on = from(proxy.name());
        for (side, host) in SIDES.into_iter().zip([&lab.client, &lab.target]) {
            let sent = from(host.name());
            if side == Side::Target {
                // Linux leaves room for an IPv6 header only if a connection has it from the start.
                listener.set(option);
            }
            for pairing in pairings().filter(|pairing| pairing.family(side) == family) {
                println!("{option:?} from the {side:?}");
                let near = match side {
                    Side::Client => connect_with(option, host, pairing.front(&proxy)),
                    Side::Target => lab.client.connect(pairing.front(&proxy)),
                };
                let [from, to] = side.first([near, listener.accept().0]);
                from.set(option);
                for seed in 0..5 {
                    from.send_seeded(seed, 30_000).unwrap();
                    to.expect_seeded(seed, 30_000).unwrap();
                }

                let [from, to] = side.first(pairing.udp_ends(&lab.client, &proxy, &lab.target));
                from.set(option);
                for length in [0, 1, 1_400] {
                    deliver(&from, &to, length);
                }
                // Destination options come after a fragment header, inside the datagram.
                if option != SocketOption::DestinationOptions {
                    deliver(&from, &to, 4_000);
                }
            }
            assert!(sent.packets() > 0, "{option:?} was never sent");
        }
        assert_eq!(passed_on.packets(), 0, "{option:?} was passed on");
    }

    assert_lab_undamaged(&lab);
    assert_no_drops(&proxy);
}

#[test]
fn options_and_extension_headers_are_consumed_with_offloads() {
    headers_are_consumed(true);
}

#[test]
fn options_and_extension_headers_are_consumed_without_offloads() {
    headers_are_consumed(false);
}
