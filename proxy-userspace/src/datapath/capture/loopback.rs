//! Hands a packet to a Pod. One to its own address goes over its loopback, where no program runs.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use socket2::{Domain, Socket, Type};

pub struct Loopback {
    ipv4: Socket,
    /// A kernel may lack IPv6.
    ipv6: Option<Socket>,
}

impl Loopback {
    /// In the namespace of the calling thread.
    pub fn open() -> io::Result<Self> {
        let kind = Type::from(libc::SOCK_RAW).nonblocking();
        let open = |domain| Socket::new(domain, kind, Some(libc::IPPROTO_RAW.into()));
        let ipv6 = match open(Domain::IPV6) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => None,
            opened => Some(opened?),
        };
        let ipv4 = open(Domain::IPV4)?;
        Ok(Self { ipv4, ipv6 })
    }

    /// `to` must be an address of the Pod, or the packet leaves it.
    pub fn send(&self, to: IpAddr, packet: &[u8]) -> io::Result<()> {
        let socket = match to {
            IpAddr::V4(_) => &self.ipv4,
            IpAddr::V6(_) => self.ipv6.as_ref().ok_or(io::ErrorKind::Unsupported)?,
        };
        (socket.send_to(packet, &SocketAddr::new(to, 0).into())).map(drop)
    }
}
