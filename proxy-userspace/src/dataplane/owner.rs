//! One process at a time owns a network namespace's data plane.
//!
//! The lock is an abstract Unix socket: it belongs to the namespace, needs no file, and goes
//! with the process however that ends.

use std::{
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use socket2::{Domain, SockAddr, Socket, Type};

use super::error::{Doing, Error};

const NAME: &str = "outfall/dataplane";

pub struct Ownership {
    _lock: UnixListener,
}

impl Ownership {
    pub fn take() -> Result<Self, Error> {
        let action = "lock this network namespace";
        match UnixListener::bind_addr(&SocketAddr::from_abstract_name(NAME).doing(action)?) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(Error::Owned(owner())),
            bound => Ok(Self {
                _lock: bound.doing(action)?,
            }),
        }
    }
}

fn owner() -> String {
    let pid = || -> io::Result<i32> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        socket.connect(&SockAddr::unix(format!("\0{NAME}"))?)?;
        Ok(getsockopt(&socket, PeerCredentials)?.pid())
    };
    match pid() {
        Ok(0) => "a process in another container".to_owned(),
        Ok(pid) => format!("process {pid}"),
        Err(error) => format!("which one is unknown: {error}"),
    }
}
