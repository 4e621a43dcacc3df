//! The namespace's IPsec policies. A redirect skips the kernel's encryption and its checks, so
//! traffic that a policy protects or blocks is refused.

use bytemuck::{Pod, Zeroable};

use crate::{
    address::{Address, Family, Port, Protocol},
    flow::Tuple,
};

/// `POLICIES` has room for two lists, so that one is written while the other is in force.
pub const MAX_POLICIES: u32 = 1024;

/// One end of a selector.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Selector {
    pub address: Address,
    pub mask: Address,
    pub port: Port,
    pub port_mask: Port,
}

impl Selector {
    #[inline(always)]
    fn covers(&self, address: &Address, port: Port) -> bool {
        let differs = |at: usize| (address.0[at] ^ self.address.0[at]) & self.mask.0[at];
        let port = (port.0 ^ self.port.0) & self.port_mask.0;
        differs(0) | differs(1) | differs(2) | differs(3) | u32::from(port) == 0
    }
}

/// A policy as the proxy sees it, whichever way it applies. They are listed by precedence.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Policy {
    pub peer: Selector,
    pub local: Selector,
    /// Zero for any, as is `family`.
    pub protocol: Protocol,
    pub family: Family,
    /// A bit for each of `in`, `out` and `fwd`.
    pub directions: u8,
    /// Non-zero unless it lets traffic pass in clear.
    pub protects: u8,
}

/// What the policies so far say of one tuple. In each direction the first that matches decides.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Verdict {
    decided: u8,
    protected: u8,
}

impl Verdict {
    /// `tuple` is that of the peer's packets.
    #[inline(always)]
    pub fn consider(&mut self, policy: &Policy, tuple: &Tuple) {
        if policy.directions & !self.decided != 0
            && (policy.family == tuple.family || policy.family == Family::default())
            && (policy.protocol == tuple.protocol || policy.protocol.0 == 0)
            && policy.peer.covers(&tuple.source, tuple.source_port)
            && policy
                .local
                .covers(&tuple.destination, tuple.destination_port)
        {
            self.decided |= policy.directions;
            self.protected |= policy.protects;
        }
    }

    #[inline(always)]
    pub const fn is_protected(self) -> bool {
        self.protected != 0
    }
}

#[cfg(test)]
mod tests {
    use core::net::IpAddr;

    use super::*;

    fn to(network: [u8; 4], mask: [u8; 4], directions: u8, protects: u8) -> Policy {
        let address = |octets| Address::from(IpAddr::from(octets));
        let peer = Selector {
            address: address(network),
            mask: address(mask),
            ..Selector::default()
        };
        Policy {
            peer,
            directions,
            protects,
            ..Policy::default()
        }
    }

    fn protects(policies: &[Policy], peer: [u8; 4]) -> bool {
        let tuple = Tuple {
            source: IpAddr::from(peer).into(),
            ..Tuple::default()
        };
        let mut verdict = Verdict::default();
        for policy in policies {
            verdict.consider(policy, &tuple);
        }
        verdict.is_protected()
    }

    #[test]
    fn an_earlier_policy_exempts_a_peer_in_its_own_direction_only() {
        let bypass = to([10, 0, 0, 1], [255; 4], 1, 0);
        let network = |directions| to([10, 0, 0, 0], [255, 0, 0, 0], directions, 1);
        assert!(!protects(&[bypass, network(1)], [10, 0, 0, 1]));
        assert!(protects(&[bypass, network(1)], [10, 0, 0, 2]));
        assert!(protects(&[bypass, network(2)], [10, 0, 0, 1]));
        assert!(!protects(&[bypass, network(1)], [11, 0, 0, 1]));
    }
}
