//! A hot restart: what a process does with the maps and programs that the previous one left.
//!
//! Maps of this layout and size are adopted as they are. Any others are copied into new ones.
//!
//! - `layout`: the description that is stored with the maps, and conversions by it
//! - `layout_3`: what that layout needs besides
//! - `old`: finds and reads the old maps
//! - `migration`: the steps, in an order that leaves one working datapath wherever the process dies
//! - `flows`: the copy of the flow table, while packets change it
//! - `index`: the new table's index, which is made afresh

mod flows;
mod index;
mod layout;
mod layout_3;
mod migration;
mod old;

pub use old::OldDatapath;
use tracing::{info, warn};

use super::{
    Error,
    hooks::Hooks,
    kernel::{Object, Size},
    network::Netlink,
};

/// Gives hooks for the maps that forward from now on.
pub fn take_over(netlink: &mut Netlink, wanted: Size) -> Result<Hooks, Error> {
    let Some(old) = OldDatapath::find(netlink)? else {
        return Ok(Hooks::new(create(wanted)?));
    };
    let is_ours = old.layout == layout::ours();
    let mut size = wanted;
    // A table that would be over half full leaves too little room for what arrives meanwhile.
    if size.flows < old.capacity()? && old.count_live()? > size.flows / 2 {
        size.flows = old.capacity()?;
        warn!(
            "the table stays at {} flows: its live ones would fill over half of {}",
            size.flows, wanted.flows
        );
    }
    if !(is_ours && old.has_size(size)) {
        match migrate(netlink, &old, size) {
            Ok(hooks) => return Ok(hooks),
            Err(cause) if is_ours => warn!("the table keeps its size: {cause}"),
            Err(cause) => return Err(Error::Unreadable(cause.to_string())),
        }
    }
    info!(
        capacity = old.capacity()?,
        "adopted the data plane that was here"
    );
    Ok(Hooks::new(Object::adopt(&old.maps)?))
}

fn create(size: Size) -> Result<Object, Error> {
    let object = Object::create(size)?;
    index::salt(object.maps(), size.flows)?;
    layout::ours().store(object.maps())?;
    Ok(object)
}

fn migrate(netlink: &mut Netlink, old: &OldDatapath, size: Size) -> Result<Hooks, Error> {
    let mut hooks = Hooks::new(create(size)?);
    if size.host_network {
        hooks.cover_egress()?;
    }
    let result = migration::run(netlink, old, &mut hooks, size);
    if result.is_err() {
        // This takes the dormant programs off again.
        OldDatapath::find(netlink)?;
    }
    result.map(|()| hooks)
}
