//! Blocking rtnetlink requests.

use std::{io, net::IpAddr};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_EXCL, NLM_F_REQUEST,
    NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

use super::decode::decode;
use crate::datapath::error::{Doing, Error};

pub(super) const HEADER_LEN: usize = 16;
/// A datagram has 32 kB, or else one link, with up to 64 kB of alternative names.
const BUFFER_LEN: usize = 1 << 17;

pub struct Netlink {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Netlink {
    pub fn open() -> Result<Self, Error> {
        let mut socket = Socket::new(NETLINK_ROUTE).doing("open a netlink socket")?;
        socket.bind_auto().doing("bind a netlink socket")?;
        Ok(Self {
            socket,
            sequence: 0,
            buffer: Vec::with_capacity(BUFFER_LEN),
        })
    }

    /// Lists a table, and again if it changed meanwhile.
    pub fn dump(&mut self, message: &Message) -> io::Result<Vec<Message>> {
        for _ in 0..8 {
            if let (replies, false) = self.exchange(message.clone(), NLM_F_DUMP)? {
                return Ok(replies);
            }
        }
        Err(io::Error::other(
            "the table kept changing while it was read",
        ))
    }

    pub fn request(&mut self, message: Message, flags: u16) -> io::Result<Vec<Message>> {
        Ok(self.exchange(message, flags | NLM_F_ACK)?.0)
    }

    /// Adds something unless it is there, in which case the kernel announces no change.
    pub fn create(&mut self, message: Message) -> io::Result<()> {
        match self.request(message, NLM_F_CREATE | NLM_F_EXCL) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => Ok(()),
        }
    }

    /// The replies, and whether a change interrupted them.
    fn exchange(&mut self, message: Message, flags: u16) -> io::Result<(Vec<Message>, bool)> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | flags;
        request.header.sequence_number = self.sequence;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.socket.send(&bytes, 0)?;

        let (mut replies, mut interrupted) = (Vec::new(), false);
        loop {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                received => received?,
            };
            for frame in frames(&self.buffer) {
                let reply = decode(frame).map_err(io::Error::other)?;
                if reply.header.sequence_number != self.sequence {
                    continue;
                }
                interrupted |= reply.header.flags & NLM_F_DUMP_INTR != 0;
                match reply.payload {
                    NetlinkPayload::InnerMessage(inner) => replies.push(inner),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    _ => return Ok((replies, interrupted)),
                }
            }
        }
    }
}

/// The messages of one datagram.
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = u32::from_ne_bytes(*bytes.first_chunk()?) as usize;
        let frame = bytes.get(..len).filter(|frame| frame.len() >= HEADER_LEN)?;
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some(frame)
    })
}

pub fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() {
        AddressFamily::Inet
    } else {
        AddressFamily::Inet6
    }
}
