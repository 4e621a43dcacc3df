//! The source ports that a proxy uses when the config names none.

use std::net::UdpSocket;

use super::*;

#[test]
fn no_flow_is_given_the_port_of_an_overlay() {
    let lab = Lab::new();
    let target = lab.target.bind_udp(lab.target.at(TARGET_PORT));
    let mut proxy = lab.add_proxy();
    // That leaves under 8,000 ports, and the flows below take nearly all of them.
    proxy.set_sysctl("ipv4/ip_local_port_range", "9000 65535");
    proxy.start(lab.config());

    let source_port_of = |client_port| {
        let socket =
            outfall_tests::when_free(|| UdpSocket::bind(lab.client.at(client_port))).unwrap();
        socket.send_to(b"?", proxy.at(LISTEN_PORT)).unwrap();
        target.recv_from(&mut [0]).unwrap().1.port()
    };
    let mut ports = lab
        .client
        .run(|| Vec::from_iter((10_000..17_900).map(source_port_of)));

    ports.retain(|port| [4789, 6081, 8472].contains(port));
    assert_eq!(ports, [0; 0]);
}
