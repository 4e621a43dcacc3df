//! Why a packet was not forwarded.

/// The result of a step on a packet's way: go on, or stop for a reason.
pub type Step = Result<(), Reason>;

macro_rules! reasons {
    ($($(#[$doc:meta])* $name:ident = $number:literal $(, $label:literal)?;)*) => {
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason {
            $($(#[$doc])* $name = $number,)*
        }

        impl Reason {
            /// The reasons that `outfall_drops_total` counts, with their labels.
            pub const LABELS: &[(Self, &str)] = &[$($((Self::$name, $label),)?)*];
            /// The length of [`Counters::drops`](crate::maps::Counters::drops).
            pub const CAPACITY: usize = 32;
        }

        const _: () = { $(assert!($number < Reason::CAPACITY, "raise Reason::CAPACITY");)* };
    };
}

// A number is an index of counters that outlive the process, so it is never changed or reused.
reasons! {
    /// Someone else's packet, which goes on untouched.
    NotOurs = 0;
    /// A mid-stream segment for a listen port.
    NoFlow = 1, "no_flow";
    /// A packet of a flow that the proxy has ended.
    FlowEnded = 2, "flow_ended";
    TableFull = 3, "table_full";
    PortsExhausted = 4, "ports_exhausted";
    /// The target has no address or no route.
    NoRoute = 5, "no_route";
    NotAllowed = 6, "not_allowed";
    MaxConnections = 7, "max_connections";
    /// The proxy is resetting its last flows.
    Exiting = 8, "exiting";
    TtlExceeded = 9, "ttl_exceeded";
    TooBig = 10, "too_big";
    /// A fragment that cannot be matched to its datagram, or cannot be translated.
    Fragment = 11, "fragment";
    Malformed = 12, "malformed";
    /// Another CPU changed the flow at the same instant.
    Contention = 13, "contention";
    /// The kernel refused an edit of the packet or the table, for lack of memory as a rule.
    Kernel = 14, "kernel";
    /// The client is not allowed, but may be by the time that it asks again.
    Deferred = 15, "deferred";
    /// An IPsec policy protects or blocks it.
    IpsecPolicy = 16, "ipsec_policy";
    /// A fragment whose copy waits for its first.
    Held = 17;
    /// It is for a floating address that another member serves, or none.
    NotOwner = 18, "not_owner";
    /// It has no flow here, but may have one on the member that the addresses are moving from.
    Moving = 19, "moving";
    /// A wrapped packet whose seal no agent made, or that repeats an old one from another source.
    BadSeal = 20, "bad_seal";
    /// A wrapped packet whose seal is too old, or from the future.
    ClockSkew = 21, "clock_skew";
    /// A wrapped packet for a policy or listen port that this proxy does not have, or not yet.
    NoPolicy = 22;
    /// A policy's flow to a destination outside the group's limits.
    Forbidden = 23, "forbidden";
    /// An agent's word that a flow is over, which has been acted on.
    Closed = 24;
    /// A wrapped packet's primer, which has done its work on the Pod's node.
    Primer = 25;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_explains_each_label() {
        let page = include_str!("../../docs/forwarding.md");
        let (_, table) = page.split_once("## Drop reasons").unwrap();
        for (_, label) in Reason::LABELS {
            let is_row = |line: &str| line.starts_with('|') && line.contains(&format!("`{label}`"));
            assert!(
                table.lines().any(is_row),
                "docs/forwarding.md lacks `{label}`"
            );
        }
    }
}
