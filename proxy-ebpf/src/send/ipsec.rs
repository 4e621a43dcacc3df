//! Asks the IPsec policies about a tuple: see `proxy_common::ipsec`.

use proxy_common::{
    flow::{Slot, Tuple},
    ipsec::Verdict,
    maps::LOOPBACK,
};

use crate::{
    kernel::{self, Round},
    maps::{self, POLICIES},
};

/// `client` is the tuple on the wire of the client's packets.
#[inline(always)]
pub fn covers_flow(slot: &Slot, client: &Tuple, verdict: &mut Verdict) -> bool {
    // The kernel applies no policy on loopback.
    (slot.local.client_interface != LOOPBACK && covers(client, verdict))
        || covers(slot.flow.reply(), verdict)
}

/// `tuple` is that of the peer's packets.
#[inline(never)]
pub fn covers(tuple: &Tuple, verdict: &mut Verdict) -> bool {
    let Some(list) = maps::settings().map(|settings| settings.routing) else {
        return true;
    };
    *verdict = Verdict::default();
    let context = (list.first_policy.into(), tuple, &mut *verdict);
    kernel::repeat(list.policies.into(), context, consider);
    kernel::load(verdict).is_protected()
}

extern "C" fn consider(
    round: u32,
    (first, tuple, verdict): &mut (u32, &Tuple, &mut Verdict),
) -> Round {
    if let Some(policy) = POLICIES.get(*first + round) {
        verdict.consider(policy, tuple);
    }
    Round::Again
}
