//! Tells both ends of a flow that the proxy has ended it, or asks one whether it is still there.
//!
//! A peer takes a RST only at the very sequence number that it expects next (RFC 5961). That is
//! the end of what was sent to it, or, if its window is shut, what it last acknowledged; it gets
//! both. Should it stand in between, it answers with an ACK, which eBPF meets with an exact RST.
//!
//! What goes to the client of a wrapped flow is wrapped too.

use std::{
    collections::{HashMap, hash_map::Entry},
    io,
    net::{IpAddr, SocketAddr},
    num::NonZeroU32,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep};
use nix::{
    net::if_::if_nametoindex,
    sys::socket::{setsockopt, sockopt},
};
use proxy_common::{
    address::Protocol,
    flow::{Direction, Flow, Slot},
    maps::Backend,
    tunnel::Tunnel,
};
use socket2::{Domain, Socket, Type};

use super::{
    local_clients::End,
    routing::{self, Exits},
    tunnel::wrap,
};

/// The ends of a flow, by the direction in which each sends.
const CLIENT: usize = Direction::ORIGINAL.index();
const TARGET: usize = Direction::REPLY.index();
const TTL: u8 = 64;
/// Holds a burst of resets while a device or a neighbour is slow.
const SEND_BUFFER: usize = 8 << 20;
/// How long one RST waits for room in a queue, and how often it tries.
const PATIENCE: Duration = Duration::from_millis(50);
const RETRY_AFTER: Duration = Duration::from_micros(200);
/// A filter that drops packets looks like a full queue, so only this many RSTs wait in vain.
const MAX_VAIN_WAITS: u32 = 4;

/// Threads send one at a time. When two meet at a full queue, the kernel may drop the RST of one
/// and still report it as sent.
static SENDING: Mutex<()> = Mutex::new(());

/// A RST that cannot be sent holds up no other. Dropping the sender logs how many there were.
pub struct Resets {
    tunnel: Tunnel,
    /// Raw sockets, by interface and whether they are IPv4.
    sockets: HashMap<(u32, bool), Socket>,
    exits: Exits,
    vain_waits: u32,
    unsent: u64,
    last_error: Option<(SocketAddr, io::Error)>,
}

impl Drop for Resets {
    fn drop(&mut self) {
        if let Some((to, error)) = &self.last_error {
            let unsent = self.unsent;
            tracing::warn!(
                unsent,
                "cannot send every RST or keepalive, such as to {to}: {error}"
            );
        }
    }
}

impl Resets {
    pub fn new(tunnel: Tunnel) -> Self {
        Self {
            tunnel,
            sockets: HashMap::new(),
            exits: Exits::default(),
            vain_waits: 0,
            unsent: 0,
            last_error: None,
        }
    }

    /// The slot's `backend` tells which interface the target must be reached by.
    pub fn send(&mut self, slot: &Slot, backend: Option<&Backend>) {
        let (flow, tcp) = (&slot.flow, &slot.flow.tcp);
        if flow.protocol() == Protocol::TCP && !wrap::is_abandoned(flow) {
            let interface = self.exits.towards_client(slot, &self.tunnel);
            let numbers = [tcp.next[TARGET], tcp.acked[CLIENT]];
            self.reset(interface, flow, CLIENT, numbers);
        }
        self.send_to_target(slot, backend);
    }

    pub fn send_to_target(&mut self, Slot { flow, .. }: &Slot, backend: Option<&Backend>) {
        let via = backend.and_then(routing::via);
        if flow.protocol() == Protocol::TCP
            && let Some(interface) = self.exits.towards_target(flow.reply(), via)
        {
            let adjusted = |seq: u32| seq.wrapping_add(flow.seq_adjust.offsets.seq);
            let numbers = [flow.tcp.next[CLIENT], flow.tcp.acked[TARGET]].map(adjusted);
            self.reset(interface, flow, TARGET, numbers);
        }
    }

    /// Sends a keepalive to the end that packets of this direction go to. It repeats a number
    /// which that end has acknowledged, and so gets an ACK, or a RST if the connection is gone.
    pub fn probe(&mut self, slot: &Slot, backend: Option<&Backend>, towards: Direction) {
        let (flow, end) = (&slot.flow, towards.opposite().index());
        let offset = flow.seq_adjust.offsets.seq;
        let (interface, offset) = if towards == Direction::ORIGINAL {
            let via = backend.and_then(routing::via);
            (self.exits.towards_target(flow.reply(), via), offset)
        } else {
            (Some(self.exits.towards_client(slot, &self.tunnel)), 0)
        };
        let seq = flow.tcp.acked[end].wrapping_add(offset).wrapping_sub(1);
        let (ack, window) = (
            flow.tcp.acked[towards.index()],
            flow.tcp.window[towards.index()],
        );
        if let Some(interface) = interface {
            self.answer(interface, flow, end, [seq, ack], Some(window));
        }
    }

    /// Keeps the masquerade in front of a wrapped flow's Pod from forgetting the way back.
    pub fn keep_alive(&mut self, slot: &Slot) {
        let interface = self.exits.towards_client(slot, &self.tunnel);
        let packet = wrap::keepalive(&slot.flow, &self.tunnel);
        self.deliver(interface, peer(&slot.flow), packet);
    }

    fn reset(&mut self, interface: u32, flow: &Flow, end: usize, numbers: [u32; 2]) {
        for seq in &numbers[..if numbers[0] == numbers[1] { 1 } else { 2 }] {
            self.answer(interface, flow, end, [*seq, flow.tcp.next[end]], None);
        }
    }

    /// Answers one end of the flow: with an ACK if there is a `window`, else a RST.
    fn answer(
        &mut self,
        interface: u32,
        flow: &Flow,
        end: usize,
        [seq, ack]: [u32; 2],
        window: Option<u16>,
    ) {
        let (from, to) = (flow.tuples[end].receiver(), flow.tuples[end].sender());
        let packet = segment(from, to, seq, ack, window);
        if end == CLIENT && flow.is_wrapped() {
            let wrapped = packet.and_then(|inner| wrap::around(&inner, flow, &self.tunnel));
            self.deliver(interface, peer(flow), wrapped);
        } else {
            self.deliver(interface, to, packet);
        }
    }

    fn deliver(&mut self, interface: u32, to: SocketAddr, packet: io::Result<Vec<u8>>) {
        if let Err(error) = packet.and_then(|packet| self.transmit(interface, to, &packet)) {
            self.unsent += 1;
            self.last_error = Some((to, error));
        }
    }

    /// Resets come faster than a slow link takes them, and an idle peer never asks for another.
    fn transmit(&mut self, interface: u32, to: SocketAddr, packet: &[u8]) -> io::Result<()> {
        let socket = match self.sockets.entry((interface, to.is_ipv4())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(open(interface, to)?),
        };
        let (address, began) = (SocketAddr::new(to.ip(), 0).into(), Instant::now());
        loop {
            let sent = {
                let _turn = super::lock(&SENDING);
                socket.send_to(packet, &address)
            };
            let Err(error) = sent else {
                return Ok(());
            };
            let is_full = matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::EAGAIN));
            if !is_full || self.vain_waits == MAX_VAIN_WAITS {
                return Err(error);
            }
            if began.elapsed() > PATIENCE {
                self.vain_waits += 1;
                return Err(error);
            }
            thread::sleep(RETRY_AFTER);
        }
    }
}

fn peer(flow: &Flow) -> SocketAddr {
    flow.peer.address.with_port(flow.peer.port)
}

fn open(interface: u32, to: SocketAddr) -> io::Result<Socket> {
    let kind = Type::from(libc::SOCK_RAW).nonblocking();
    let socket = Socket::new(
        Domain::for_address(to),
        kind,
        Some(libc::IPPROTO_RAW.into()),
    )?;
    // A client behind the pair is reached by the routes, on which conntrack undoes the translation.
    if if_nametoindex(End::Far.name()) != Ok(interface) {
        // Despite its name this sets `SO_BINDTOIFINDEX`, which serves both families.
        socket.bind_device_by_index_v4(NonZeroU32::new(interface))?;
    }
    // Refused in a user namespace, where the default has to do.
    let _ = setsockopt(&socket, sockopt::SndBufForce, &SEND_BUFFER);
    // Without this, a packet that the device's queue has no room for counts as sent.
    match to {
        SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?,
        SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?,
    }
    Ok(socket)
}

pub fn ip_header(from: IpAddr, to: IpAddr) -> io::Result<PacketBuilderStep<IpHeaders>> {
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            Ok(PacketBuilder::ipv4(from.octets(), to.octets(), TTL))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            Ok(PacketBuilder::ipv6(from.octets(), to.octets(), TTL))
        }
        _ => Err(io::Error::other("its addresses are of two families")),
    }
}

/// An ACK if there is a `window`, else a RST.
pub fn segment(
    from: SocketAddr,
    to: SocketAddr,
    seq: u32,
    ack: u32,
    window: Option<u16>,
) -> io::Result<Vec<u8>> {
    let ip = ip_header(from.ip(), to.ip())?;
    let mut packet = Vec::new();
    let tcp = ip.tcp(from.port(), to.port(), seq, window.unwrap_or(0));
    let tcp = if window.is_some() { tcp } else { tcp.rst() };
    (tcp.ack(ack).write(&mut packet, &[])).map_err(io::Error::other)?;
    Ok(packet)
}
