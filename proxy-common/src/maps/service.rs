//! A Service, as the programs see it: frontends that clients dial, backends that flows go to, and
//! the rules of `allowFrom`.

use bytemuck::{Pod, Zeroable};

use crate::{
    address::{Address, Family, Port, Protocol},
    flow::Tuple,
    next_hop::Route,
    time::Span,
};

/// Three times the config's limit: an edit adds before it removes, and a removed Service keeps its
/// id while it has flows.
pub const MAX_SERVICES: u32 = 3 * 4096;
/// Twice the config's limit, since an edit adds before it removes.
pub const MAX_FRONTENDS: u32 = 32_768;
/// The backends that take new flows. Past that, each Service uses fewer of its own.
pub const MAX_BACKENDS_IN_USE: usize = 1 << 15;
/// About twice as many, since a backend keeps its id while it has flows.
pub const MAX_BACKENDS: u32 = u16::MAX as u32;
/// Four times the values that a config may have: an edit adds before it removes, and may be cut short.
pub const MAX_ALLOW_RULES: u32 = 1 << 22;
/// The backends of one Service that clients of one family are spread over.
pub const MAX_TARGETS: usize = 32;

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct ServiceId(pub u16);

impl ServiceId {
    /// No Service has it. In `ALLOWED` it lists the addresses that some Pod is known to have.
    pub const KNOWN: Self = Self(u16::MAX);
    /// No Service has it. In `ALLOWED` it lists the destinations that no policy may reach.
    pub const FORBIDDEN: Self = Self(u16::MAX - 1);
}

/// An entry of `NAMES`. Only the next process reads it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Name {
    pub len: u8,
    pub bytes: [u8; 127],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct FrontendKey {
    pub port: Port,
    /// Zero for a policy, whose number stands in `port`.
    pub protocol: Protocol,
    pub zero: u8,
}

impl FrontendKey {
    /// Of the frontend that a packet with this tuple is sent to.
    #[inline(always)]
    pub const fn of(tuple: &Tuple) -> Self {
        Self::listening(tuple.destination_port, tuple.protocol)
    }

    #[inline(always)]
    pub const fn listening(port: Port, protocol: Protocol) -> Self {
        Self {
            port,
            protocol,
            zero: 0,
        }
    }

    /// Only a wrapped packet leads there, since no protocol that is forwarded has the number zero.
    #[inline(always)]
    pub const fn of_policy(number: u16) -> Self {
        Self::listening(Port::new(number), Protocol(0))
    }
}

/// A listen port or a policy. It has all that a new flow needs to know, in one entry so that an edit is atomic.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Frontend {
    pub service: ServiceId,
    /// Zero for a policy, whose flows keep their destination.
    pub target_port: Port,
    /// Zero for no limit.
    pub max_connections: u32,
    /// Non-zero if a client, or for a policy a destination, needs an entry in `ALLOWED`.
    pub restricted: u16,
    /// The backends that take new flows. It goes by the client's family, as the next two do.
    pub backend_count: [u8; 2],
    /// The backends after those, which have stopped answering and keep the flows that they have.
    pub ejected_count: [u8; 2],
    pub backends: [[BackendId; MAX_TARGETS]; 2],
    /// The Service's ports of this protocol.
    pub ports: u16,
    /// How long a client with no entry in `ALLOWED` is ignored before it is refused.
    pub refuse_after: Span,
    /// What other Services compete for: see [`crate::quota`].
    pub shares: u32,
}

impl Frontend {
    pub const SHARES_TABLE: u32 = 1;
    pub const SHARES_PORTS: u32 = 2;

    #[inline(always)]
    pub const fn is_policy(&self) -> bool {
        self.target_port.0 == 0
    }

    /// The backends for the clients of a family, with those that are ejected.
    pub fn all_backends(&self, family: usize) -> &[BackendId] {
        let count = self.backend_count[family] + self.ejected_count[family];
        &self.backends[family][..count.into()]
    }

    /// Whether this many established flows are too many.
    #[inline(always)]
    pub const fn refuses(&self, established: u64) -> bool {
        // The count can dip below zero while one CPU ends a flow that another has just opened.
        self.max_connections != 0 && established as i64 > self.max_connections as i64
    }
}

/// An index of `BACKENDS`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct BackendId(pub u16);

/// One address of a target, and the way there. Only `route` changes while any slot refers to it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Backend {
    /// The DNAT address.
    pub target: Address,
    /// The SNAT address.
    pub source: Address,
    /// The SNAT address for the clients of floating addresses. Zero if there are none.
    pub floating: Address,
    /// Zero in an unused entry.
    pub family: Family,
    pub zero: [u8; 5],
    pub route: Route,
    /// The name of the only interface that it may use, padded with zeros.
    pub via: [u8; 16],
}

impl Backend {
    /// Whether it is a policy's, with the unspecified address of its family for a target. Its flows
    /// have their routes in `CLIENT_ROUTES`, under [`Slot::target_route`](crate::flow::Slot::target_route).
    #[inline(always)]
    pub const fn is_open(&self) -> bool {
        self.target.is_unspecified()
    }

    /// `None` if such a client may not use it. A reply to a floating address reaches only the
    /// owner, so it is no source for a client that dialled one member.
    #[inline(always)]
    pub fn source_for(&self, is_floating: bool) -> Option<&Address> {
        if is_floating {
            (self.floating != Address::default()).then_some(&self.floating)
        } else {
            (self.floating != self.source).then_some(&self.source)
        }
    }
}

/// A key of `ALLOWED`, after its prefix length.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct AllowKey {
    pub service: ServiceId,
    pub family: Family,
    pub zero: u8,
    pub client: Address,
}

impl AllowKey {
    /// The bits before the address.
    pub const FIXED_BITS: u32 = 32;
}
