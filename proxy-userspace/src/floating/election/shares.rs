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
        // A member that is no longer listed may still forward, and this one may have yet to hear it.
        let in_use = self.other_owner().map(|(_, owner)| &owner.shares_in_use);
        for (share, address) in in_use.into_iter().flatten() {
            let is_heard = self.peers.get(address).is_some_and(|peer| peer.is_live);
            if *address != self.me && !is_heard {
                loads[usize::from(share % Floating::PORT_SHARES)] += 1 << 16;
            }
        }
        // If it must change, it takes a share that nobody has to give up.
        let is_taken = |share| self.live().any(|(_, advert)| advert.share == share);
        let load = |share: &u16| {
            let is_change = *share != self.own.share;
            (loads[usize::from(*share)], is_change, is_taken(*share))
        };
        self.own.share = (0..Floating::PORT_SHARES).min_by_key(load).unwrap_or(0);
    }
}
