//! Removes a data plane that no process owns.

use super::{
    Error, Ownership, hooks, hot_restart::OldDatapath, local_clients, network::Netlink, privileges,
    resets::Resets,
};

/// Detaches all that Outfall left in this network namespace, resets its connections, and names
/// the interfaces.
pub fn cleanup() -> Result<Vec<String>, Error> {
    privileges::require()?;
    let _ownership = Ownership::take(None)?;
    let mut netlink = Netlink::open()?;
    let found = OldDatapath::find(&mut netlink);
    let mut names = hooks::detach_all(&mut netlink)?;
    // The table stands still from here on, and the kernel answers a peer's packet with a RST.
    let reset = found.and_then(|old| match old {
        Some(old) => {
            let mut resets = Resets::new(old.tunnel()?);
            old.each_live_flow(|slot, backend| resets.send(slot, Some(backend)))
        }
        None => Ok(()),
    });
    // This command is also the way out for maps that this release cannot read.
    if let Err(error) = reset {
        tracing::warn!("open connections get no RST: {error}");
    }
    netlink.remove_gro_device()?;
    let far = local_clients::End::Far.name().to_owned();
    if local_clients::remove(&mut netlink)? && !names.contains(&far) {
        names.push(far);
    }
    Ok(names)
}
