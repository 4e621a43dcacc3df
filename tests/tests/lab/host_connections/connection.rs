//! A connection of either protocol, with both of its ends in hand.

use std::{
    io,
    net::{SocketAddr, TcpStream, UdpSocket},
    thread,
};

use outfall_tests::{
    traffic::{expect_datagram, seeded_bytes},
    *,
};
use socket2::SockRef;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Tcp,
    Udp,
}

/// The end that dialled, and the target's.
pub enum Ends {
    Tcp(TcpStream, TcpStream),
    Udp(UdpSocket, UdpSocket),
}

pub struct Connection {
    pub ends: Ends,
    /// Where the target saw it come from.
    pub seen_as: SocketAddr,
}

impl Connection {
    /// Dials `to`, and takes the call `at` the target.
    pub fn open(
        kind: Kind,
        (host, from): (&Host, SocketAddr),
        to: SocketAddr,
        (target, at): (&Host, SocketAddr),
    ) -> io::Result<Self> {
        if kind == Kind::Tcp {
            // A listener of before may live on for a moment, in a child that was just forked.
            let listener = eventually_some("the port is free", || listen(target, at).ok());
            let near = host.connect_from(from, to)?;
            let (far, seen_as) = listener.accept()?;
            let ends = Ends::Tcp(near, far);
            return Ok(Self { ends, seen_as });
        }
        let (near, far) = (host.bind_shared_udp(from), target.bind_shared_udp(at));
        near.connect(to)?;
        near.send(b"hello")?;
        let (_, seen_as) = far.recv_from(&mut [0; 8])?;
        far.connect(seen_as)?;
        far.send(&seeded_bytes(0, 8))?;
        expect_datagram(&near, 0, 8)?;
        let ends = Ends::Udp(near, far);
        Ok(Self { ends, seen_as })
    }

    /// Sends enough each way for GSO, or for fragments, and verifies it.
    pub fn exchange(&self, seed: u64) -> io::Result<()> {
        match &self.ends {
            Ends::Tcp(near, far) => [(near, far), (far, near)]
                .iter()
                .try_for_each(|(from, to)| {
                    thread::scope(|scope| {
                        scope.spawn(|| from.send_seeded(seed, 100_000));
                        to.expect_seeded(seed, 100_000)
                    })
                }),
            Ends::Udp(near, far) => [(near, far), (far, near)]
                .iter()
                .try_for_each(|(from, to)| {
                    [100, 3000].into_iter().try_for_each(|length| {
                        from.send(&seeded_bytes(seed, length))?;
                        expect_datagram(to, seed, length)
                    })
                }),
        }
    }

    /// Whether neither end has anything to read, nor an error.
    pub fn is_silent(&self) -> bool {
        let ends = match &self.ends {
            Ends::Tcp(near, far) => [SockRef::from(near), SockRef::from(far)],
            Ends::Udp(near, far) => [SockRef::from(near), SockRef::from(far)],
        };
        ends.iter().all(|end| {
            let mut byte = [std::mem::MaybeUninit::uninit()];
            end.recv_with_flags(&mut byte, libc::MSG_DONTWAIT | libc::MSG_PEEK)
                .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        })
    }

    #[track_caller]
    pub fn streams(self) -> (TcpStream, TcpStream) {
        match self.ends {
            Ends::Tcp(near, far) => (near, far),
            Ends::Udp(..) => panic!("not a TCP connection"),
        }
    }

    #[track_caller]
    pub fn sockets(self) -> (UdpSocket, UdpSocket) {
        match self.ends {
            Ends::Udp(near, far) => (near, far),
            Ends::Tcp(..) => panic!("not a UDP connection"),
        }
    }
}

fn listen(host: &Host, at: SocketAddr) -> io::Result<std::net::TcpListener> {
    let listener = host.run(|| outfall_tests::when_free(|| std::net::TcpListener::bind(at)))?;
    SockRef::from(&listener).set_read_timeout(Some(stretched(PATIENCE)))?;
    SockRef::from(&listener).set_write_timeout(Some(stretched(PATIENCE)))?;
    Ok(listener)
}
