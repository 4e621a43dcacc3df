//! The near end of one call. Nothing here blocks.

use std::{
    io::{Read, Write},
    net::IpAddr,
};

use socket2::{Domain, Socket, Type};

use super::*;

/// Each call has a port of its own, so that the proxy never takes it for an earlier one.
const FIRST_PORT: u16 = 10_000;

pub struct Client {
    call: Call,
    tag: Tag,
    socket: Option<Socket>,
    has_asked: bool,
    outcome: Outcome,
}

impl Client {
    /// The calling thread must be in the client's namespace.
    pub fn begin(from: IpAddr, to: SocketAddr, number: usize, call: &Call) -> Self {
        let kind = match call.protocol {
            Protocol::Tcp => Type::STREAM,
            Protocol::Udp => Type::DGRAM,
        };
        let socket = Socket::new(Domain::IPV4, kind.nonblocking(), None).unwrap();
        let from = SocketAddr::new(from, FIRST_PORT + u16::try_from(number).unwrap());
        socket.bind(&from.into()).unwrap();
        if let Err(error) = socket.connect(&to.into()) {
            assert_eq!(error.raw_os_error(), Some(libc::EINPROGRESS), "{error}");
        }
        let mut client = Self {
            call: *call,
            tag: tag(number),
            socket: Some(socket),
            has_asked: false,
            outcome: Outcome::Unanswered,
        };
        client.step();
        client
    }

    pub fn is_done(&self) -> bool {
        self.outcome != Outcome::Unanswered
    }

    pub fn step(&mut self) {
        let (Some(mut socket), false) = (self.socket.as_ref(), self.is_done()) else {
            return;
        };
        self.outcome = Outcome::of(self.tag, |reply| {
            if !self.has_asked {
                socket.write_all(&self.tag)?;
                self.has_asked = true;
            }
            socket.read(reply)
        });
        // A UDP socket stays open, for whatever else may come.
        if self.is_done() && self.call.protocol == Protocol::Tcp {
            let stream = TcpStream::from(self.socket.take().unwrap());
            if self.call.ending == Ending::ClientResets {
                stream.reset();
            }
        }
    }

    /// A datagram after the answer is another's.
    pub fn outcome(self) -> Outcome {
        match self
            .socket
            .map(|mut socket| Outcome::of(self.tag, |reply| socket.read(reply)))
        {
            Some(Outcome::Misdelivered) => Outcome::Misdelivered,
            _ => self.outcome,
        }
    }
}
