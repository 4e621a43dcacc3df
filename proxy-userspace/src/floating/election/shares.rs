//! Which share of the source ports is this member's?
//!
//! Each member avoids the shares of those who rank above it, and above all of those who may forward.
//! So up to four members all differ, and of more, the owner and the standby do. A silent member
//! counts as it was last heard, since it may be forwarding behind a partition.

use std::{cmp::Reverse, net::IpAddr};

use super::{Advert, Election, State};
use crate::model::floating::Floating;

impl Election {
    pub(super) fn choose_share(&mut self) {
        let named = self
            .other_owner()
            .map(|(_, owner)| [owner.standby, owner.candidate]);
        let weight = |address: IpAddr, advert: &Advert| match advert.state {
            State::Owner => 1 << 24,
            State::Yielding => 1 << 16,
            State::Backup if named.is_some_and(|named| named.contains(&Some(address))) => 1 << 8,
            State::Backup => 1_u32,
        };
        let own = (weight(self.me, &self.own), Reverse(self.me));
        let mut loads = [0; Floating::PORT_SHARES as usize];
        for (address, peer) in &self.peers {
            let weight = weight(*address, &peer.advert);
            // A silent member cannot give way.
            if !peer.is_live || (weight, Reverse(*address)) > own {
                loads[usize::from(peer.advert.share % Floating::PORT_SHARES)] += weight;
            }
        }
        let load = |share: &u16| (loads[usize::from(*share)], *share != self.own.share);
        self.own.share = (0..Floating::PORT_SHARES).min_by_key(load).unwrap_or(0);
    }
}
