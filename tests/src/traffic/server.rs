//! The far ends of connections.

use std::{
    collections::HashMap,
    io::{self, Read},
    net::{Ipv6Addr, Shutdown, SocketAddr, TcpStream},
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
};

use socket2::{Domain, SockRef, Socket, Type};

use super::Conversation;
use crate::{Netns, PATIENCE, net::be_patient};

/// What a [`Server`] does with each TCP connection before it closes it.
#[derive(Clone, Copy, Debug)]
pub enum Behaviour {
    /// Sends back all it gets, until the client closes.
    Echo,
    /// Sends back this many bytes, and so is the first to close.
    EchoOnly(usize),
    /// Sends a seeded stream.
    Source { seed: u64, length: usize },
    /// Verifies a seeded stream. A wrong one is answered with a RST.
    Sink { seed: u64, length: usize },
    /// Sends this text once it has read something: a canned HTTP server.
    Reply(&'static str),
}

impl Behaviour {
    fn act(self, mut stream: &TcpStream) -> io::Result<()> {
        match self {
            Self::Echo => io::copy(&mut { stream }, &mut stream).map(drop),
            Self::EchoOnly(length) => {
                io::copy(&mut stream.take(length as u64), &mut stream).map(drop)
            }
            Self::Source { seed, length } => stream.send_seeded(seed, length),
            Self::Sink { seed, length } => stream
                .expect_seeded(seed, length)
                .and_then(|()| stream.expect_end()),
            Self::Reply(text) => {
                let _request = stream.read(&mut [0; 4096])?;
                io::copy(&mut text.as_bytes(), &mut stream).map(drop)
            }
        }
    }
}

/// A listening TCP port, for scenarios that hold both ends of a connection.
pub struct Listener(Socket);

/// Serves TCP by a [`Behaviour`], and echoes UDP, on one port. Dropping it stops it.
pub struct Server {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    tcp: Listener,
    udp: std::net::UdpSocket,
    stopping: AtomicBool,
    peers: Mutex<Vec<SocketAddr>>,
    open: Mutex<HashMap<u64, Arc<TcpStream>>>,
}

impl Netns {
    /// Listens on a TCP port, in both families.
    pub fn listen(&self, port: u16) -> Listener {
        let socket = self.bind_both_families(Type::STREAM, port);
        socket.listen(4096).expect("listen");
        Listener(socket)
    }

    /// Starts an echo server.
    #[must_use = "dropping a server stops it"]
    pub fn echo(&self, port: u16) -> Server {
        self.serve(port, Behaviour::Echo)
    }

    #[must_use = "dropping a server stops it"]
    pub fn serve(&self, port: u16, behaviour: Behaviour) -> Server {
        let shared = Arc::new(Shared {
            tcp: self.listen(port),
            udp: self.bind_both_families(Type::DGRAM, port).into(),
            stopping: AtomicBool::new(false),
            peers: Mutex::default(),
            open: Mutex::default(),
        });
        let (tcp, udp) = (shared.clone(), shared.clone());
        let threads = vec![
            thread::spawn(move || tcp.serve_tcp(behaviour)),
            thread::spawn(move || udp.echo_udp()),
        ];
        Server { shared, threads }
    }

    fn bind_both_families(&self, kind: Type, port: u16) -> Socket {
        let bind = || {
            let socket = Socket::new(Domain::IPV6, kind, None)?;
            socket.set_only_v6(false)?;
            socket.set_reuse_address(true)?;
            crate::when_free(|| {
                socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())
            })?;
            be_patient(&socket, PATIENCE)?;
            io::Result::Ok(socket)
        };
        self.run(bind)
            .unwrap_or_else(|error| panic!("cannot bind port {port}: {error}"))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener {
    /// The next connection, which must come, and its peer.
    #[track_caller]
    pub fn accept(&self) -> (TcpStream, SocketAddr) {
        self.try_accept().expect("a connection arrives")
    }

    fn try_accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (socket, peer) = self.0.accept()?;
        socket.set_tcp_nodelay(true)?;
        Ok((
            socket.into(),
            canonical(peer.as_socket().expect("an IP peer")),
        ))
    }
}

fn canonical(address: SocketAddr) -> SocketAddr {
    (address.ip().to_canonical(), address.port()).into()
}

impl Shared {
    fn running(&self) -> bool {
        !self.stopping.load(Ordering::SeqCst)
    }

    fn serve_tcp(self: Arc<Self>, behaviour: Behaviour) {
        for id in (0..).take_while(|_| self.running()) {
            let Ok((stream, peer)) = self.tcp.try_accept() else {
                continue;
            };
            // A connection may stay idle for as long as its scenario likes.
            let _ = stream.set_read_timeout(None);
            let stream = Arc::new(stream);
            self.peers.lock().unwrap().push(peer);
            self.open.lock().unwrap().insert(id, stream.clone());
            let shared = self.clone();
            thread::spawn(move || {
                let outcome = behaviour.act(&stream);
                shared.open.lock().unwrap().remove(&id);
                if let (Err(_), Some(stream)) = (outcome, Arc::into_inner(stream)) {
                    stream.reset();
                }
            });
        }
    }

    fn echo_udp(&self) {
        let mut buffer = vec![0; 1 << 16];
        while self.running() {
            // Unlike std, socket2 accepts the answer with no address that a shutdown gives.
            if SockRef::from(&self.udp).peek_sender().is_ok()
                && self.running()
                && let Ok((length, peer)) = self.udp.recv_from(&mut buffer)
            {
                self.peers.lock().unwrap().push(canonical(peer));
                let _ = self.udp.send_to(&buffer[..length], peer);
            }
        }
    }
}

impl Server {
    /// Where each connection and datagram so far came from.
    pub fn peers(&self) -> Vec<SocketAddr> {
        self.shared.peers.lock().unwrap().clone()
    }

    /// The TCP connections that it has not closed yet.
    pub fn open_connections(&self) -> usize {
        self.shared.open.lock().unwrap().len()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::SeqCst);
        // A shutdown wakes whichever thread waits on the socket.
        let _ = self.shared.tcp.0.shutdown(Shutdown::Both);
        let _ = SockRef::from(&self.shared.udp).shutdown(Shutdown::Both);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
        for stream in self.shared.open.lock().unwrap().values() {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}
