//! Half of a handshake, and a look inside a whole one.

use std::{
    io,
    net::{IpAddr, SocketAddr, TcpStream},
    os::fd::AsRawFd,
};

use socket2::{Domain, Protocol, Socket, Type};

use super::{Packet, SYN, Segment};
use crate::{Host, Lab};

/// The window in a [`HalfOpener`]'s SYNs, by which a target's firewall can tell them.
pub const HALF_OPEN_WINDOW: u16 = 4321;

/// A client of the lab that sends IPv4 SYNs and hears no answer.
pub struct HalfOpener {
    host: Host,
    socket: Socket,
    sent: u16,
}

impl HalfOpener {
    const FIRST_PORT: u16 = 1024;

    pub fn new(lab: &Lab) -> Self {
        let host = lab.add_client();
        let address = host.address();
        // The node's connection tracking has limits of its own, which are not under test.
        lab.node().nft(&format!(
            "table ip half_open {{ chain early {{
                type filter hook prerouting priority raw
                ip saddr {address} notrack
                ip daddr {address} drop
            }}; }}"
        ));
        let raw = Some(Protocol::from(libc::IPPROTO_RAW));
        let socket = host.run(|| Socket::new(Domain::IPV4, Type::RAW, raw));
        Self {
            socket: socket.expect("open a raw socket"),
            host,
            sent: 0,
        }
    }

    pub fn address(&self) -> IpAddr {
        self.host.address()
    }

    /// Sends one SYN, from a port that it has not used before.
    pub fn open(&mut self, to: SocketAddr) {
        let port = Self::FIRST_PORT.checked_add(self.sent);
        let from = self.host.at(port.expect("a port is left"));
        let syn = Segment {
            window: HALF_OPEN_WINDOW,
            ..Segment::new(SYN, fastrand::Rng::with_seed(self.sent.into()).u32(..), 0)
        };
        let packet = Packet::tcp(from, to, &syn, &[]).bytes();
        self.socket
            .send_to(&packet, &to.into())
            .expect("send a SYN");
        self.sent += 1;
    }
}

/// The next sequence numbers that a connection will send and expects to receive.
pub fn sequence_numbers(stream: &TcpStream) -> [u32; 2] {
    const RECEIVE_QUEUE: i32 = 1;
    const SEND_QUEUE: i32 = 2;
    const OFF_WITHOUT_PROBE: i32 = -1;
    let socket = stream.as_raw_fd();
    let check = |status| assert_eq!(status, 0, "TCP_REPAIR: {}", io::Error::last_os_error());
    let set = |option, value: i32| {
        // SAFETY: the kernel reads the four bytes of `value`.
        check(unsafe {
            libc::setsockopt(socket, libc::SOL_TCP, option, (&raw const value).cast(), 4)
        });
    };
    set(libc::TCP_REPAIR, 1);
    let numbers = [SEND_QUEUE, RECEIVE_QUEUE].map(|queue| {
        set(libc::TCP_REPAIR_QUEUE, queue);
        let (mut number, mut length) = (0_u32, 4);
        let value = (&raw mut number).cast();
        // SAFETY: the kernel writes at most `length` bytes to `number`.
        check(unsafe {
            libc::getsockopt(
                socket,
                libc::SOL_TCP,
                libc::TCP_QUEUE_SEQ,
                value,
                &mut length,
            )
        });
        number
    });
    set(libc::TCP_REPAIR, OFF_WITHOUT_PROBE);
    numbers
}
