//! ICMP echo, by the kernel's ping sockets.

use std::{
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
};

use socket2::{Domain, Protocol, Socket, Type};

use super::seeded::{compare, seeded_bytes};
use crate::{Netns, PATIENCE, net::be_patient};

const HEADER: usize = 8;

impl Netns {
    /// Sends one echo request with this much payload, and verifies the reply.
    pub fn ping(&self, to: IpAddr, length: usize) -> io::Result<()> {
        let group = nix::unistd::getegid();
        self.set_sysctl("ipv4/ping_group_range", &format!("{group} {group}"));
        let (domain, protocol, echo_request) = match to {
            IpAddr::V4(_) => (Domain::IPV4, Protocol::ICMPV4, 8),
            IpAddr::V6(_) => (Domain::IPV6, Protocol::ICMPV6, 128),
        };
        let socket = self.run(|| Socket::new(domain, Type::DGRAM, Some(protocol)))?;
        be_patient(&socket, PATIENCE)?;
        let socket = UdpSocket::from(socket);

        // The kernel fills in the identifier and the checksum.
        let mut request = vec![echo_request, 0, 0, 0, 0, 0, 0, 1];
        request.extend(seeded_bytes(1, length));
        socket.send_to(&request, SocketAddr::new(to, 0))?;
        let mut reply = vec![0; request.len() + 1];
        let received = socket.recv(&mut reply)?;
        compare(&reply[HEADER..received], &request[HEADER..])
    }
}
