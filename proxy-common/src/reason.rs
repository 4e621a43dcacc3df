//! Why a packet was not forwarded.

/// The numbers index [`Tally::drops`](crate::tables::Tally::drops), and so are part of the layout.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// Someone else's packet. It goes on untouched and is not counted.
    NotOurs,
    /// A mid-stream segment for a listen port.
    NoFlow,
    /// A packet of a flow that the proxy has ended.
    FlowEnded,
    TableFull,
    PortsExhausted,
    /// The target has no address or no route.
    NoRoute,
    NotAllowed,
    MaxConnections,
    /// The proxy is resetting its last flows.
    Exiting,
    TtlExceeded,
    TooBig,
    /// A fragment that cannot be matched to its datagram, or cannot be translated.
    Fragment,
    Malformed,
    /// Another CPU changed the flow at the same instant.
    Contention,
    /// The kernel refused an edit of the packet or the table, for lack of memory as a rule.
    Kernel,
    /// The client is not allowed, but may be by the time that it asks again.
    Deferred,
    /// An IPsec policy protects or blocks it.
    IpsecPolicy,
    /// A fragment that waits for its first. It is not counted.
    Held,
}

impl Reason {
    /// The counted reasons and their metric labels.
    pub const LABELS: [(Self, &'static str); 16] = [
        (Self::NoFlow, "no_flow"),
        (Self::FlowEnded, "flow_ended"),
        (Self::TableFull, "table_full"),
        (Self::PortsExhausted, "ports_exhausted"),
        (Self::NoRoute, "no_route"),
        (Self::NotAllowed, "not_allowed"),
        (Self::MaxConnections, "max_connections"),
        (Self::Exiting, "exiting"),
        (Self::TtlExceeded, "ttl_exceeded"),
        (Self::TooBig, "too_big"),
        (Self::Fragment, "fragment"),
        (Self::Malformed, "malformed"),
        (Self::Contention, "contention"),
        (Self::Kernel, "kernel"),
        (Self::Deferred, "deferred"),
        (Self::IpsecPolicy, "ipsec_policy"),
    ];

    /// The counters that each Service has for them.
    pub const ROOM: usize = 32;
}

const _: () = assert!(Reason::LABELS.len() < Reason::ROOM);
