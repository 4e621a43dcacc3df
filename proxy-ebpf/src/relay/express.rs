//! The usual packet, in a straight line: a plain Ethernet frame of a live flow that has its hint,
//! keeps its family and fits its next hop.
//!
//! The kernel's own work evicts the program from the caches between two packets, so a packet costs
//! by the length of its path. Here every offset is a constant, and addresses go straight from the
//! flow into the packet. Any other packet is turned down as it came, and takes the general way.

use core::mem::offset_of;

use proxy_common::{
    address::Protocol,
    checksum::Sum,
    flow::{Flow, Handle, Key, Side},
    reason::Reason,
    state::{Phase, State},
    tables::{Hop, LOOPBACK, Settings},
    tcp::{RST, SYN},
};

use super::{count, direction, track};
use crate::{
    flow::hints,
    kernel::{self, Skb},
    maps,
    packet::{
        ETHERNET_LEN,
        headers::{ETHERTYPE_V4, ETHERTYPE_V6, Ethernet, Ipv4, Ipv6, Tcp, Udp},
        ip::Ip,
        parse,
        rewrite::{self, shift},
        usual::Stamps,
    },
    work::{Step, Work},
};

/// Turns the packet down unless all of these hold.
macro_rules! require {
    ($($condition:expr),+) => {
        $(if !$condition {
            return None;
        })+
    };
}

/// A datagram is read through `tcp` too, as far as its eight bytes go.
#[repr(C)]
struct Headers<I> {
    ip: I,
    tcp: Tcp,
}

/// `None` if the packet is not a usual one. `work` must have the time.
#[inline(always)]
pub fn relay(skb: Skb, settings: &Settings, work: &mut Work) -> Option<Step> {
    require!(parse::is_for_this_host(skb));
    let (flow, rewritten) = match skb.ethertype() as u16 {
        ETHERTYPE_V4 => translate::<Ipv4>(skb, settings, work)?,
        ETHERTYPE_V6 => translate::<Ipv6>(skb, settings, work)?,
        _ => return None,
    };
    Some(rewritten.and_then(|()| send(skb, flow, work)))
}

#[inline(always)]
fn translate<I: Ip>(
    skb: Skb,
    settings: &Settings,
    work: &mut Work,
) -> Option<(&'static mut Flow, Step)> {
    let (link, headers) = skb.headers::<Ethernet, Headers<I>>()?;
    require!(headers.ip.is_plain());
    let (slot, side) = hints::peek(&Key {
        remote: headers.ip.source(),
        remote_port: headers.tcp.ports.source,
        local_port: headers.tcp.ports.destination,
        ..Key::default()
    })?;
    let flow = maps::flow(slot)?;
    // Read first. Should the slot change hands from here on, its generation will tell.
    let state = kernel::load(&flow.state);
    kernel::barrier();
    let (generation, path) = (state.generation(), maps::path(flow.path)?);
    (work.handle, work.service) = (
        Handle {
            slot,
            generation,
            side,
        },
        flow.service,
    );
    require!(
        state.phase() == Phase::OPEN || (state.is_live() && !state.has_any(State::LIMITED)),
        flow.protocol == headers.ip.protocol(),
        flow.family == I::FAMILY,
        path.family == I::FAMILY
    );
    let Headers { ip, tcp } = headers;
    let (is_tcp, ports) = (
        ip.protocol() == Protocol::TCP,
        [tcp.ports.source, tcp.ports.destination],
    );
    if side == Side::CLIENT {
        let hop = &path.hop;
        require!(
            ports[0] == flow.client_port && ports[1] == flow.listen_port,
            ip.is_between(&flow.client, &flow.local),
            skb.interface() == flow.client_interface,
            link.macs.reversed() == flow.client_macs,
            (hop.kind == Hop::CACHED && settings.vouches(work.now)) || hop.kind == Hop::DIRECT
        );
        (work.hop.interface, work.hop.mtu) = (hop.interface, hop.mtu);
    } else {
        require!(
            ports[0] == flow.target_port && ports[1] == flow.source_port,
            ip.is_between(&path.target, &path.source)
        );
        work.hop.interface = flow.client_interface;
        work.hop.mtu = direction::client_mtu(skb, flow, work);
    }
    measure(skb, ip, tcp, work)?;

    let mut fields = Sum::ZERO;
    if is_tcp && track::needs_options(&work.packet.segment, state) {
        let stamps = skb.header::<Stamps>(ETHERNET_LEN + size_of::<Headers<I>>() as u32)?;
        require!(
            usize::from(tcp.header_len >> 4) * 4 == size_of::<(Tcp, Stamps)>(),
            stamps.are_usual()
        );
        fields = track::shift_stamps(stamps, &mut flow.tcp, side, fields);
        if side == Side::CLIENT {
            fields = shift(&mut tcp.seq, flow.tcp.seq_shift, fields);
        } else {
            fields = shift(&mut tcp.ack, flow.tcp.seq_shift.wrapping_neg(), fields);
            work.packet.segment.ack = u32::from_be(tcp.ack);
        }
    }
    let addresses;
    if side == Side::CLIENT {
        link.macs = path.hop.macs;
        fields = rewrite::renumber(&mut tcp.ports, [flow.source_port, flow.target_port], fields);
        addresses = ip.readdress(skb, &path.source, &path.target);
    } else {
        link.macs = flow.client_macs;
        fields = rewrite::renumber(&mut tcp.ports, [flow.listen_port, flow.client_port], fields);
        addresses = ip.readdress(skb, &flow.local, &flow.client);
    }
    let (within, before) = match is_tcp {
        true => (offset_of!(Tcp, checksum), tcp.checksum),
        // Where a segment has the lower half of its sequence number.
        false => (
            offset_of!(Udp, checksum),
            (u32::from_be(tcp.seq) as u16).to_be(),
        ),
    };
    let offset = ETHERNET_LEN + I::FAMILY.header_len() + within as u32;
    Some((
        flow,
        rewrite::checksum(skb, (offset, before), is_tcp, addresses, fields),
    ))
}

/// `None` unless the lengths add up, the next hop takes the packet, and it is neither a SYN nor a
/// RST. It leaves in `work` what counting and tracking need.
#[inline(always)]
fn measure<I: Ip>(skb: Skb, ip: &I, tcp: &Tcp, work: &mut Work) -> Option<()> {
    let mut headers = I::FAMILY.header_len() + size_of::<Udp>() as u32;
    if ip.protocol() == Protocol::TCP {
        require!(tcp.flags & (SYN | RST) == 0, tcp.header_len >> 4 >= 5);
        headers = I::FAMILY.header_len() + u32::from(tcp.header_len >> 4) * 4;
        work.packet.segment = parse::segment(tcp);
    }
    let length = ip.length();
    let longest = match skb.segment_size() {
        0 => length,
        size => headers + size,
    };
    require!(
        headers <= length,
        ETHERNET_LEN + length <= skb.len(),
        longest <= work.hop.mtu,
        work.hop.interface > LOOPBACK
    );
    (work.packet.data, work.packet.segment.payload) = (ETHERNET_LEN + headers, length - headers);
    Some(())
}

#[inline(always)]
fn send(skb: Skb, flow: &mut Flow, work: &mut Work) -> Step {
    let (is_tcp, state) = (flow.protocol == Protocol::TCP, kernel::load(&flow.state));
    if state.generation() != work.handle.generation {
        return Err(Reason::Contention);
    }
    count(skb, flow, work);
    if is_tcp {
        track::follow(flow, work)?;
    } else {
        track::datagram(flow, work, state);
    }
    skb.redirect(work.hop.interface)
}
