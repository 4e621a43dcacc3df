//! [`Server`](crate::Server) has a thread for each connection, which is too much for thousands.
//! This one echoes TCP and UDP on one thread.

use std::{
    collections::{BTreeSet, HashMap},
    io::{self, ErrorKind, Read, Write},
    net::{IpAddr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use mio::{
    Events, Interest, Poll, Token,
    net::{TcpListener, TcpStream, UdpSocket},
};
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use socket2::SockRef;

use crate::Netns;

const LISTENER: Token = Token(0);
const DATAGRAMS: Token = Token(1);

/// Dropping it stops it.
pub struct EchoServer(Arc<Mutex<Seen>>);

#[derive(Default)]
struct Seen {
    sources: BTreeSet<IpAddr>,
    udp_peers: BTreeSet<SocketAddr>,
}

struct Connection {
    stream: TcpStream,
    unsent: Vec<u8>,
}

impl EchoServer {
    /// Listens in both families.
    pub fn start(host: &Netns, port: u16) -> Self {
        let (listener, datagrams) = host.run(|| bind(port)).expect("bind the echo port");
        let seen = Arc::default();
        let shared = Arc::downgrade(&seen);
        host.spawn(move || serve(listener, datagrams, &shared).expect("the echo server"));
        Self(seen)
    }

    /// The addresses that connections and datagrams have come from.
    pub fn sources(&self) -> BTreeSet<IpAddr> {
        self.0.lock().unwrap().sources.clone()
    }

    /// A UDP flow that keeps its source port is one of these.
    pub fn udp_peers(&self) -> BTreeSet<SocketAddr> {
        self.0.lock().unwrap().udp_peers.clone()
    }
}

fn bind(port: u16) -> io::Result<(TcpListener, UdpSocket)> {
    let everywhere = (Ipv6Addr::UNSPECIFIED, port).into();
    let (listener, datagrams) = (TcpListener::bind(everywhere)?, UdpSocket::bind(everywhere)?);
    // What arrives while this thread gets no processor must not look like a loss on the way.
    SockRef::from(&listener).listen(4096)?;
    setsockopt(&datagrams, RcvBufForce, &(16 << 20))?;
    Ok((listener, datagrams))
}

fn serve(
    mut listener: TcpListener,
    mut datagrams: UdpSocket,
    seen: &Weak<Mutex<Seen>>,
) -> io::Result<()> {
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(1024));
    let registry = poll.registry().try_clone()?;
    registry.register(&mut listener, LISTENER, Interest::READABLE)?;
    registry.register(&mut datagrams, DATAGRAMS, Interest::READABLE)?;
    let (mut connections, mut last_token) = (HashMap::new(), DATAGRAMS);
    let mut buffer = vec![0; 1 << 16];

    while let Some(seen) = seen.upgrade() {
        wait(&mut poll, &mut events, Duration::from_millis(100))?;
        for event in &events {
            match event.token() {
                LISTENER => {
                    while let Ok((mut stream, peer)) = listener.accept() {
                        let source = peer.ip().to_canonical();
                        seen.lock().unwrap().sources.insert(source);
                        last_token.0 += 1;
                        stream.set_nodelay(true)?;
                        let both = Interest::READABLE | Interest::WRITABLE;
                        registry.register(&mut stream, last_token, both)?;
                        let unsent = Vec::new();
                        connections.insert(last_token, Connection { stream, unsent });
                    }
                }
                DATAGRAMS => {
                    while let Ok((length, peer)) = datagrams.recv_from(&mut buffer) {
                        let mut seen = seen.lock().unwrap();
                        seen.sources.insert(peer.ip().to_canonical());
                        seen.udp_peers.insert(peer);
                        // The client counts a missing answer.
                        let _ = datagrams.send_to(&buffer[..length], peer);
                    }
                }
                token => {
                    if let Some(connection) = connections.get_mut(&token)
                        && !connection.echo(&mut buffer).is_err_and(would_block)
                    {
                        connections.remove(&token);
                    }
                }
            }
        }
    }
    Ok(())
}

impl Connection {
    /// Goes on until the client has closed, or the socket would block.
    fn echo(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        loop {
            while !self.unsent.is_empty() {
                let sent = self.stream.write(&self.unsent)?;
                self.unsent.drain(..sent);
            }
            match self.stream.read(buffer)? {
                0 => return Ok(()),
                length => self.unsent.extend_from_slice(&buffer[..length]),
            }
        }
    }
}

fn would_block(error: io::Error) -> bool {
    error.kind() == ErrorKind::WouldBlock
}

/// A signal only ends the wait early.
pub(super) fn wait(poll: &mut Poll, events: &mut Events, limit: Duration) -> io::Result<()> {
    match poll.poll(events, Some(limit)) {
        Err(error) if error.kind() == ErrorKind::Interrupted => Ok(()),
        outcome => outcome,
    }
}
