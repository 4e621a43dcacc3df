//! The listening socket.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
};

use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

const BACKLOG: i32 = 1024;

/// Listens on `address`. `[::]` takes both families, or IPv4 alone on a kernel without IPv6.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    bind_with(address, open)
}

fn bind_with(
    address: SocketAddr,
    open: impl Fn(SocketAddr) -> io::Result<TcpListener>,
) -> io::Result<TcpListener> {
    let no_ipv6 = |error: &io::Error| {
        matches!(
            error.raw_os_error(),
            Some(libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL)
        )
    };
    match open(address) {
        Err(error) if address.is_ipv6() && address.ip().is_unspecified() && no_ipv6(&error) => {
            open((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        result => result,
    }
}

fn open(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        // The default comes from a sysctl.
        socket.set_only_v6(false)?;
    }
    // A successor binds while its predecessor's connections are in TIME_WAIT.
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn without_ipv6(address: SocketAddr) -> io::Result<TcpListener> {
        match address {
            SocketAddr::V6(_) => Err(io::Error::from_raw_os_error(libc::EAFNOSUPPORT)),
            SocketAddr::V4(_) => open((Ipv4Addr::LOCALHOST, address.port()).into()),
        }
    }

    #[tokio::test]
    async fn without_ipv6_only_the_wildcard_falls_back_to_ipv4() {
        let listener = bind_with("[::]:0".parse().unwrap(), without_ipv6).unwrap();
        assert!(listener.local_addr().unwrap().is_ipv4());
        assert!(bind_with("[::1]:0".parse().unwrap(), without_ipv6).is_err());
    }
}
