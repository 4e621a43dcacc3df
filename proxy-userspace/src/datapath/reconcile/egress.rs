//! Whether the programs belong at the egress too.

use super::Reconciler;
use crate::datapath::{Error, hooks};

impl Reconciler {
    /// Loads the egress program, or else removes those of a predecessor that had the flag.
    pub(super) fn prepare_egress(&mut self) -> Result<(), Error> {
        if self.options.host_network {
            return self.hooks.iter_mut().try_for_each(|it| it.cover_egress());
        }
        for link in self.netlink.links()? {
            match hooks::detach_egress(&mut self.netlink, &link) {
                Err(error) if hooks::exists(&mut self.netlink, &link) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}
