//! Ethernet frames, sent and heard on one interface.

use std::{
    io::Write,
    os::fd::{AsFd, AsRawFd},
    time::Duration,
};

use nix::{
    errno::Errno,
    ifaddrs::getifaddrs,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{LinkAddr, bind, recvfrom, setsockopt, sockopt::RcvBufForce},
};
use socket2::{Domain, Protocol, Socket, Type};

use crate::Netns;

pub type Mac = [u8; 6];

/// An Ethernet frame that carries an IP packet.
#[derive(Clone, Debug)]
pub struct Frame {
    pub to: Mac,
    pub from: Mac,
    /// The 802.1Q priority and VLAN id to send. The kernel takes it off a frame that is heard.
    pub tag: Option<u16>,
    pub packet: Vec<u8>,
}

/// A packet socket. The interface's own stack still gets all that the tap hears.
pub struct Tap {
    socket: Socket,
    interface: LinkAddr,
}

const IPV4: [u8; 2] = [0x08, 0x00];
const IPV6: [u8; 2] = [0x86, 0xdd];
const TAGGED: [u8; 2] = [0x81, 0x00];

impl Netns {
    pub fn tap(&self, interface: &str) -> Tap {
        let every_protocol = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
        let socket = self
            .run(|| Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol)))
            .expect("open a packet socket");
        let interface = self.link_address(interface);
        bind(socket.as_raw_fd(), &interface).expect("bind a packet socket");
        setsockopt(&socket, RcvBufForce, &(4 << 20)).expect("enlarge a socket's buffer");
        socket.set_nonblocking(true).expect("set a flag");
        Tap { socket, interface }
    }

    pub fn mac(&self, interface: &str) -> Mac {
        self.link_address(interface).addr().expect("a MAC address")
    }

    fn link_address(&self, interface: &str) -> LinkAddr {
        let found = self.run(|| {
            getifaddrs()
                .expect("list the interfaces")
                .filter(|entry| entry.interface_name == interface)
                .find_map(|entry| entry.address?.as_link_addr().copied())
        });
        found.unwrap_or_else(|| panic!("there is no interface {interface}"))
    }
}

impl Tap {
    /// The socket itself, which does not block.
    pub(crate) fn into_socket(self) -> Socket {
        self.socket
    }

    #[track_caller]
    pub fn send(&self, frame: &Frame) {
        let mut bytes = [frame.to, frame.from].concat();
        if let Some(tag) = frame.tag {
            bytes.extend([TAGGED, tag.to_be_bytes()].as_flattened());
        }
        let version = frame.packet[0] >> 4;
        bytes.extend(if version == 6 { IPV6 } else { IPV4 });
        bytes.extend(&frame.packet);
        (&self.socket).write_all(&bytes).expect("send a frame");
    }

    /// The IP frames that have arrived since the last call.
    pub fn heard(&self) -> Vec<Frame> {
        let (mut frames, mut buffer) = (Vec::new(), vec![0; 1 << 17]);
        loop {
            let (length, origin) = match recvfrom::<LinkAddr>(self.socket.as_raw_fd(), &mut buffer)
            {
                Ok((length, origin)) => (length, origin.expect("a frame's origin")),
                Err(Errno::EAGAIN) => return frames,
                Err(error) => panic!("cannot read a frame: {error}"),
            };
            // Until it was bound, the socket heard every interface.
            let arrived = origin.pkttype() != libc::PACKET_OUTGOING
                && origin.ifindex() == self.interface.ifindex();
            if arrived && [IPV4, IPV6].contains(&[buffer[12], buffer[13]]) {
                frames.push(Frame {
                    to: buffer[..6].try_into().expect("six bytes"),
                    from: buffer[6..12].try_into().expect("six bytes"),
                    tag: None,
                    packet: buffer[14..length].to_vec(),
                });
            }
        }
    }

    /// Returns when one of the taps has something to read, or after `limit`.
    pub fn await_any<'a>(taps: impl IntoIterator<Item = &'a Self>, limit: Duration) {
        let readable = |tap: &'a Self| PollFd::new(tap.socket.as_fd(), PollFlags::POLLIN);
        let mut sockets: Vec<_> = taps.into_iter().map(readable).collect();
        let limit = PollTimeout::try_from(limit).expect("a short time");
        match poll(&mut sockets, limit) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => panic!("cannot wait for a frame: {error}"),
        }
    }
}
