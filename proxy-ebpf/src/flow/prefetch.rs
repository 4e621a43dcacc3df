//! A new flow needs three places that no cache holds: the buckets of its two keys, and its slot.
//! Read together, they take as long as one. A wrong guess at them does no harm.

use proxy_common::{
    flow::Key,
    index::Bucket,
    tables::{Listener, Settings},
};

use super::{index, ports};
use crate::{kernel, maps};

/// For the flow that a packet with this key would open.
#[inline(never)]
pub fn places(client: &Key, listener: &Listener, settings: &Settings) {
    let target = target_bucket(client, listener, settings);
    let (Some(target), Some(own)) = (target, index::bucket(client)) else {
        return;
    };
    let slot = maps::cursors().and_then(|cursors| maps::flow(cursors.fresh));
    kernel::load(&own.head);
    kernel::load(&target.head);
    if let Some(slot) = slot {
        kernel::load(&slot.state);
        kernel::load(&slot.created);
    }
}

#[inline(always)]
fn target_bucket(
    client: &Key,
    listener: &Listener,
    settings: &Settings,
) -> Option<&'static Bucket> {
    let path = maps::path(listener.paths[client.family.index()][0])?;
    let cursor = maps::tally(listener.service)?.port_cursor;
    let position = ports::in_turn(listener.service, cursor).checked_rem(settings.source_ports)?;
    index::bucket(&Key {
        remote: path.target,
        local: path.source.digest(),
        remote_port: listener.target_port,
        local_port: maps::source_port(position)?,
        protocol: client.protocol,
        family: path.family,
        zero: 0,
    })
}
