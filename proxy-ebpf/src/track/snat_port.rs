//! Chooses a new flow's source port, and claims it by inserting the reply tuple into the index.
//!
//! A port is in use only towards one target address and port. The ports stand in one shuffled list,
//! which `datapath/source_ports.rs` makes. The search has two stages:
//! 1. It tries the next few after the Service's cursor, which are those longest out of use.
//! 2. It goes through the list in groups, skips those that a bitmap marks as full, and may drop a
//!    flow early for its port.

use proxy_common::{
    address::{Address, Port},
    floating::PORT_SHARES,
    flow::{Direction, Ending, Flow, Handle, Phase, Slot, State},
    maps::{Backend, Frontend, PORTS_PER_BLOCK, ServiceId},
    nat::TimeWait,
    quota::{PortPool, PortQuota},
    reason::{Reason, Step},
    time::{Span, Tick},
};

use crate::{
    host::connections as host,
    kernel::{self, Round, Skb},
    maps::{self, Lookup, PORT_BITMAPS, SOURCE_PORTS},
    packet::Packet,
    table::{index, lifecycle, port_bitmap, slots},
};

/// The attempts of the first stage.
const IN_TURN: u32 = 8;
/// A prime above any count of ports. Services start this far apart, in case they share a target.
const STRIDE: u32 = 112_061;
/// A flow closed more recently may have its last ACK still on the way, behind our SYN.
const SETTLED: Span = Span(2);

/// A SYN that a target in TIME_WAIT has rejected gets the same port again, which the client's RST
/// has cleared. The next in turn would most likely be in TIME_WAIT too.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Retry {
    port: Port,
    group: u16,
}

impl Retry {
    pub const NONE: Self = Self {
        port: Port(0),
        group: 0,
    };

    /// For the flow that replaces this one.
    #[inline(always)]
    pub fn after(slot: &Slot, state: State) -> Self {
        if !state.has_any(State::CHALLENGED) || state.has_any(State::ANSWERED | State::SEQ_ADJUSTED)
        {
            return Self::NONE;
        }
        Self {
            port: slot.flow.reply().destination_port,
            group: slot.local.notes.port_group(),
        }
    }
}

#[repr(C)]
pub struct PortSearch {
    pub retry: Retry,
    /// The SNAT address.
    pub source: Address,
    /// The DNAT target, or for a policy the packet's own destination.
    pub target: Address,
    pub target_port: Port,
    /// For a floating address, this member's share: it is added to each port of the list.
    share: u16,
    is_floating: u16,
    now: Tick,
    /// The new flow's reply direction.
    handle: Handle,
    pool: PortPool,
    quota: PortQuota,
    /// The group of the port that is being tried, and in the second stage how far into it that is.
    group: u32,
    within: u32,
    /// Of the port's last flow.
    time_wait: TimeWait,
    has_time_wait: u8,
    is_retry: u8,
    is_found: u8,
    fence: u32,
}

impl PortSearch {
    /// For a Service that holds `held` ports in each pool. Returns how many more it may take in
    /// turn, or fails at once if the pool is known to have none for it.
    #[inline(always)]
    pub fn prepare(
        &mut self,
        packet: &Packet,
        frontend: &Frontend,
        backend: &Backend,
        held: u32,
    ) -> Result<u32, Reason> {
        let ports = maps::settings().ok_or(Reason::Kernel)?.source_ports;
        let protocol = packet.tuple.protocol;
        self.quota = PortQuota::new(ports, held, frontend.shares & Frontend::SHARES_PORTS != 0);
        self.is_floating = packet.is_floating.into();
        self.source = *(backend.source_for(self.is_floating != 0)).ok_or(Reason::NoRoute)?;
        self.share = self.is_floating * maps::lease().map_or(0, |lease| lease.share as u16);
        (self.target, self.target_port) = (backend.target, frontend.target_port);
        if frontend.is_policy() {
            if backend.family != packet.tuple.family {
                return Err(Reason::NoRoute);
            }
            (self.target, self.target_port) =
                (packet.tuple.destination, packet.tuple.destination_port);
        }
        self.pool = PortPool::new(&self.source, &self.target, self.target_port, protocol);
        if let Some(bitmap) = port_bitmap::find(&self.pool) {
            if self.is_floating != 0 {
                port_bitmap::review_after_pause(bitmap, packet.now);
            }
            port_bitmap::review(bitmap, self.quota.groups, packet.now);
            if port_bitmap::first_open(bitmap) >= self.quota.groups {
                return Err(Reason::PortsExhausted);
            }
        }
        Ok(self.quota.in_turn.saturating_sub(held))
    }

    /// The rejected SYN may have been another member's, with a port of that one's share.
    #[inline(always)]
    fn may_retry(&self) -> bool {
        let port = self.retry.port.get();
        port != 0 && (self.is_floating == 0 || port % PORT_SHARES == self.share)
    }

    /// Moves the flow's numbers past those of the port's last connection.
    #[inline(always)]
    pub fn adjust(&self, flow: &mut Flow, packet: &Packet) {
        if self.has_time_wait != 0 && packet.is_tcp() {
            let (seq, stamp) = (packet.segment.seq, packet.options.stamp);
            flow.seq_adjust.offsets = self.time_wait.offsets_for(seq, stamp, kernel::random());
        }
    }

    /// An adjustment by nothing marks a retry. If the target ignores RSTs, the next one moves on.
    #[inline(always)]
    pub fn has_adjusted(&self, packet: &Packet) -> bool {
        packet.is_tcp() && self.has_time_wait | self.is_retry != 0
    }
}

/// The claimed slot must be filled in but for its port, and the search be prepared.
#[inline(always)]
pub fn claim(
    skb: Skb,
    slot: &mut Slot,
    handle: &Handle,
    now: Tick,
    search: &mut PortSearch,
) -> Step {
    let ports = maps::settings().ok_or(Reason::Kernel)?.source_ports;
    (search.handle, search.now) = (handle.in_direction(Direction::REPLY), now);
    (search.is_found, search.within) = (0, 0);
    // A review by another CPU may have the second stage meet some ports twice.
    kernel::repeat(
        IN_TURN + 2 * ports,
        (skb, &mut slot.flow, &mut *search),
        attempt,
    );
    if kernel::load(&search.is_found) == 0 {
        return Err(Reason::PortsExhausted);
    }
    slot.local.notes.set_port_group(search.group as u16);
    Ok(())
}

extern "C" fn attempt(
    round: u32,
    (skb, flow, search): &mut (Skb, &mut Flow, &mut PortSearch),
) -> Round {
    let is_scarce = round >= IN_TURN;
    let position = if is_scarce {
        next_in_open_group(search)
    } else {
        next_in_turn(search, flow.service)
    };
    let Some(listed) = port_at(position) else {
        return Round::Done;
    };
    let mut port = Port::new(listed.get() | search.share);
    search.is_retry = (round == 0 && search.may_retry()).into();
    if search.is_retry != 0 {
        (port, search.group) = (search.retry.port, search.retry.group.into());
    }
    flow.tuples[Direction::REPLY.index()].destination_port = port;
    let reply = flow.reply();

    if (host::is_enabled() && host::holds(reply, search.now, is_scarce))
        || !vacate(flow, search, is_scarce)
        || (search.is_floating == 0 && kernel::is_own_connection(*skb, reply))
        || index::insert(reply, &search.handle).is_err()
    {
        return Round::Again;
    }
    if host::is_enabled() && host::has_raced_for(reply, &mut search.fence) {
        index::remove(reply, &search.handle);
        return Round::Again;
    }
    // The rest of the group has not been searched.
    if search.within != 0
        && let Some(bitmap) = PORT_BITMAPS.lookup(&search.pool)
    {
        port_bitmap::mark_open(bitmap, search.group);
    }
    search.is_found = 1;
    Round::Done
}

/// Past the end of the list of ports.
const NO_POSITION: u32 = u32::MAX;

#[inline(always)]
fn port_at(position: u32) -> Option<Port> {
    let block = SOURCE_PORTS.get(position / PORTS_PER_BLOCK as u32)?;
    Some(block[kernel::opaque(position as usize) % PORTS_PER_BLOCK])
}

/// The first stage's next position in the list.
#[inline(always)]
fn next_in_turn(search: &mut PortSearch, service: ServiceId) -> u32 {
    let Some(counters) = maps::counters(service) else {
        return NO_POSITION;
    };
    let turn = kernel::add(&mut counters.port_cursor, 1) as u32;
    let position = turn.wrapping_add(u32::from(service.0) * STRIDE) % search.quota.in_turn.max(1);
    search.group = position / search.quota.group_size.max(1);
    position
}

/// The second stage's, until every group that the Service may use is full.
#[inline(never)]
fn next_in_open_group(search: &mut PortSearch) -> u32 {
    let Some(settings) = maps::settings() else {
        return NO_POSITION;
    };
    if search.within == 0 {
        let Some(bitmap) = port_bitmap::find_or_add(&search.pool) else {
            return NO_POSITION;
        };
        search.group = port_bitmap::first_open(bitmap);
        if search.group >= search.quota.groups {
            return NO_POSITION;
        }
        port_bitmap::mark_full(bitmap, search.group);
    }
    let position = search.group * search.quota.group_size + search.within;
    search.within += 1;
    if search.within >= search.quota.group_size || position + 1 >= settings.source_ports {
        search.within = 0;
    }
    position
}

/// Whether no other flow has the new one's reply tuple, or that flow could be moved out.
#[inline(always)]
fn vacate(new: &Flow, search: &mut PortSearch, is_scarce: bool) -> bool {
    search.has_time_wait = 0;
    let Some((slot, holder)) = index::find(new.reply()) else {
        return true;
    };
    if holder.direction != Direction::REPLY {
        return false;
    }
    if is_scarce {
        slots::drop_early(slot, holder.slot, new.service, search.now);
    }
    let (state, old) = (kernel::load(&slot.flow.state), &mut slot.flow);
    let may_wait = !is_scarce && search.is_retry == 0;
    if state.phase() != Phase::CLOSED
        || (may_wait && search.now.since(old.last_seen) < SETTLED)
        || (lifecycle::holds_port(old, search.now) && !is_own_port(new, old, search))
    {
        return false;
    }
    search.has_time_wait = (state.ending() == Ending::FINISHED).into();
    search.time_wait = TimeWait::of(old);
    // Both tuples: a late packet from the old client must not reach the new connection.
    lifecycle::unindex(old, &holder, State::INDEXED)
}

/// A [`Retry`] need not wait for the port that its rejected SYN holds, since no other client has had it.
#[inline(never)]
fn is_own_port(new: &Flow, old: &Flow, search: &PortSearch) -> bool {
    search.is_retry != 0 && new.original() == old.original()
}
