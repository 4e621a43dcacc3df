//! Sockets inside a namespace. Every call on them gives up after [`PATIENCE`].

use std::{
    fs::File,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket},
    os::fd::AsFd,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    time::Duration,
};

use nix::sys::socket::{setsockopt, sockopt::IpBindAddressNoPort};
use socket2::{Domain, SockRef, Socket, Type};

use super::Netns;
use crate::{PATIENCE, eventually, stretched, when_free};

impl Netns {
    /// A connection that must succeed.
    #[track_caller]
    pub fn connect(&self, to: SocketAddr) -> TcpStream {
        match self.try_connect(to) {
            Ok(stream) => stream,
            Err(error) => panic!("cannot connect to {to}: {error}"),
        }
    }

    pub fn try_connect(&self, to: SocketAddr) -> io::Result<TcpStream> {
        self.connect_from(anywhere(to), to)
    }

    /// Connects from an address, and from a port unless that is 0.
    pub fn connect_from(&self, from: SocketAddr, to: SocketAddr) -> io::Result<TcpStream> {
        self.run(|| dial(from, to, PATIENCE))
    }

    /// Sends a SYN and returns without waiting for the answer.
    pub fn begin_connect(&self, to: SocketAddr) -> TcpStream {
        let socket = self
            .run(|| Socket::new(Domain::for_address(to), Type::STREAM, None))
            .expect("open a socket");
        socket
            .set_nonblocking(true)
            .expect("make a socket non-blocking");
        if let Err(error) = socket.connect(&to.into()) {
            assert_eq!(
                error.raw_os_error(),
                Some(libc::EINPROGRESS),
                "{to}: {error}"
            );
        }
        socket
            .set_nonblocking(false)
            .expect("make a socket blocking");
        be_patient(&socket, PATIENCE).expect("set time-outs");
        socket.into()
    }

    /// A UDP socket connected to `to`.
    pub fn udp(&self, to: SocketAddr) -> UdpSocket {
        let socket = self.bind_udp(anywhere(to));
        socket
            .connect(to)
            .unwrap_or_else(|error| panic!("cannot reach {to}: {error}"));
        socket
    }

    /// Binds beside other sockets of this kind, as a server does that connects one to each peer.
    pub fn bind_shared_udp(&self, at: SocketAddr) -> UdpSocket {
        let bind = || {
            let socket = Socket::new(Domain::for_address(at), Type::DGRAM, None)?;
            socket.set_reuse_address(true)?;
            socket.bind(&at.into())?;
            be_patient(&socket, PATIENCE)?;
            io::Result::Ok(socket.into())
        };
        self.run(bind)
            .unwrap_or_else(|error| panic!("cannot bind {at}: {error}"))
    }

    pub fn bind_udp(&self, at: SocketAddr) -> UdpSocket {
        let socket = self
            .run(|| when_free(|| UdpSocket::bind(at)))
            .unwrap_or_else(|error| panic!("cannot bind {at}: {error}"));
        be_patient(&socket, PATIENCE).expect("set time-outs");
        socket
    }

    /// Waits until it is gone. A child that another thread has just forked may hold it for a moment.
    #[track_caller]
    pub fn close_udp(&self, socket: UdpSocket) {
        let metadata = File::from(OwnedFd::from(socket)).metadata();
        let inode = metadata.expect("a socket's inode").ino().to_string();
        eventually("the socket is gone", || {
            let tables = self.proc_net("udp") + &self.proc_net("udp6");
            !tables.split_whitespace().any(|word| word == inode)
        });
    }
}

pub(crate) fn anywhere(peer: SocketAddr) -> SocketAddr {
    match peer.ip() {
        IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

pub(crate) fn be_patient(socket: &impl AsFd, patience: Duration) -> io::Result<()> {
    let socket = SockRef::from(socket);
    socket.set_read_timeout(Some(stretched(patience)))?;
    socket.set_write_timeout(Some(stretched(patience)))
}

/// Connects in the calling thread's namespace.
pub(crate) fn dial(from: SocketAddr, to: SocketAddr, patience: Duration) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
    // Leaves the choice of port to `connect`, which may reuse one that is in TIME_WAIT.
    setsockopt(&socket, IpBindAddressNoPort, &true)?;
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    when_free(|| socket.bind(&from.into()))?;
    socket.connect_timeout(&to.into(), stretched(patience))?;
    be_patient(&socket, patience)?;
    Ok(socket.into())
}
