//! The usual packet, in a straight line: a plain Ethernet frame of a live flow that keeps its family
//! and fits its next hop.
//!
//! The kernel's own work evicts the program from the caches between two packets, so a packet costs
//! by the length of its path. Here every offset is a constant, and addresses go straight from the
//! flow into the packet. Any other packet is turned down as it came, and takes the general way.

use proxy_common::{
    address::Protocol,
    checksum::Sum,
    flow::{Flow, Handle, Side},
    next_hop::Hop,
    reason::Reason,
    state::{Phase, State},
    tables::{LOOPBACK, Path, Settings},
    tcp::{ACK, RST, SYN},
};

use super::{count, track};
use crate::{
    flow::index,
    kernel::{self, Skb},
    maps, next_hop,
    packet::{
        ETHERNET_LEN,
        headers::{ETHERTYPE_V4, ETHERTYPE_V6, Ipv4, Ipv6, Tcp, Udp},
        ip::Ip,
        parse,
        plain::Plain,
        rewrite::{renumber, shift},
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

/// `None` if the packet is not a usual one. A bare SYN is one only once it has been `admitted`.
/// `work` must have the time.
#[inline(never)]
pub fn relay(skb: Skb, settings: &Settings, work: &mut Work, admitted: bool) -> Option<Step> {
    require!(parse::is_untagged_for_this_host(skb));
    let (flow, rewritten) = match skb.ethertype() as u16 {
        ETHERTYPE_V4 => translate::<Ipv4>(skb, settings, work, admitted)?,
        ETHERTYPE_V6 => translate::<Ipv6>(skb, settings, work, admitted)?,
        _ => return None,
    };
    Some(rewritten.and_then(|()| send(skb, flow, work)))
}

#[inline(always)]
fn translate<I: Ip>(
    skb: Skb,
    settings: &Settings,
    work: &mut Work,
    admitted: bool,
) -> Option<(&'static mut Flow, Step)> {
    let mut frame = Plain::<I>::of(skb)?;
    let is_tcp = frame.is_tcp();
    require!(!is_tcp || frame.tcp.flags & (ACK | RST) == ACK || admitted);
    let (flow, side) = guess(&frame, &mut work.handle)?;
    // Read first. Should the slot change hands from here on, its generation will tell.
    let state = kernel::load(&flow.state);
    kernel::barrier();
    (work.handle.generation, work.handle.side) = (state.generation(), side);
    work.service = flow.service;
    let path = maps::path(flow.path)?;
    require!(
        state.phase() == Phase::OPEN || (state.is_live() && !state.has_any(State::LIMITED)),
        flow.protocol == frame.ip.protocol(),
        flow.family == I::FAMILY,
        path.family == I::FAMILY
    );
    let hop = route(skb, &frame, (flow, path), settings, work)?;
    measure(skb, &frame, work)?;

    let is_unfinished = is_tcp && work.packet.segment.payload == 0 && frame.is_unfinished();
    let mut fields = Sum::ZERO;
    if is_tcp && track::needs_options(&work.packet.segment, state) {
        require!(!(work.packet.segment.has(SYN) && state.has_any(State::ANSWERED)));
        fields = edit_segment(&mut frame, flow, work)?;
    }
    frame.set_macs(hop.macs);
    let addresses;
    if side == Side::CLIENT {
        fields = renumber(
            &mut frame.tcp.ports,
            [flow.source_port, flow.target_port],
            fields,
        );
        addresses = frame.ip.readdress(skb, &path.source, &path.target);
    } else {
        fields = renumber(
            &mut frame.tcp.ports,
            [flow.listen_port, flow.client_port],
            fields,
        );
        addresses = frame.ip.readdress(skb, &flow.local, &flow.client);
    }
    if !is_unfinished {
        return Some((flow, frame.patch_checksum(addresses, fields)));
    }
    frame.tcp.checksum = !addresses.plus(frame.tcp.checksum.into()).field();
    Some((flow, Ok(())))
}

/// The flow that the packet most likely belongs to, whose slot it leaves in `last`. Packets come in
/// trains and get answers, so the slot that this CPU used last is tried before the index.
#[inline(always)]
fn guess<I: Ip>(frame: &Plain<I>, last: &mut Handle) -> Option<(&'static mut Flow, Side)> {
    if let Some(flow) = maps::flow(last.slot) {
        if frame.has_ports([flow.client_port, flow.listen_port]) {
            return Some((flow, Side::CLIENT));
        }
        if frame.has_ports([flow.target_port, flow.source_port]) {
            return Some((flow, Side::TARGET));
        }
    }
    let seat = index::guess(&frame.key())?;
    last.slot = seat.slot();
    Some((maps::flow(seat.slot())?, seat.side()))
}

/// `None` unless the packet is the flow's, and comes and goes by a known way. It leaves the next
/// hop's interface and MTU in `work`.
#[inline(always)]
fn route<I: Ip>(
    skb: Skb,
    frame: &Plain<I>,
    (flow, path): (&Flow, &Path),
    settings: &Settings,
    work: &mut Work,
) -> Option<&'static Hop> {
    if work.handle.side == Side::CLIENT {
        require!(
            frame.has_ports([flow.client_port, flow.listen_port]),
            frame.ip.is_between(&flow.client, &flow.local),
            skb.interface() == flow.client_interface
        );
    } else {
        require!(
            frame.has_ports([flow.target_port, flow.source_port]),
            frame.ip.is_between(&path.target, &path.source)
        );
    }
    let hop = next_hop::cached(flow, work.handle.side.other(), settings)?;
    require!((hop.kind == Hop::CACHED && settings.vouches(work.now)) || hop.kind == Hop::DIRECT);
    (work.hop.interface, work.hop.mtu) = (hop.interface, hop.mtu);
    Some(hop)
}

/// `None` unless the lengths add up and the next hop takes the packet. It leaves in `work` what
/// counting and tracking need.
#[inline(always)]
fn measure<I: Ip>(skb: Skb, frame: &Plain<I>, work: &mut Work) -> Option<()> {
    let mut headers = I::FAMILY.header_len() + size_of::<Udp>() as u32;
    if frame.is_tcp() {
        require!(frame.tcp_len() >= size_of::<Tcp>() as u32);
        headers = I::FAMILY.header_len() + frame.tcp_len();
        work.packet.segment = parse::segment(frame.tcp);
    }
    let length = frame.ip.length();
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

/// Clamps a SYN's segment size, shifts the timestamps and sequence numbers, and returns the change
/// to the checksum. `None`, with nothing changed, if the options are not the usual ones.
#[inline(always)]
fn edit_segment<I: Ip>(frame: &mut Plain<I>, flow: &mut Flow, work: &mut Work) -> Option<Sum> {
    let (stamps, change) = if frame.tcp.flags & SYN == 0 {
        (frame.stamps()?, Sum::ZERO)
    } else {
        let largest = track::largest_segment(flow, work)?;
        let syn = frame.syn()?;
        work.packet.segment.scale = syn.scale;
        let change = syn.clamp(largest);
        (&mut syn.stamps, change)
    };
    let change = track::shift_stamps(stamps, &mut flow.tcp, work.handle.side, change);
    if work.handle.side == Side::CLIENT {
        return Some(shift(&mut frame.tcp.seq, flow.tcp.seq_shift, change));
    }
    let change = shift(
        &mut frame.tcp.ack,
        flow.tcp.seq_shift.wrapping_neg(),
        change,
    );
    work.packet.segment.ack = u32::from_be(frame.tcp.ack);
    Some(change)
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
