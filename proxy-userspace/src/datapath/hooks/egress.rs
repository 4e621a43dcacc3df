//! The program that sees what others send, which only the host's network needs.

use std::os::fd::AsFd;

use super::{Filter, HAS_TCX, Hook, Hooks, clsact, detach, list_at, tcx};
use crate::datapath::{
    error::{Doing, Error},
    kernel::Framing,
    network::{Link, Netlink},
};

impl Hooks {
    /// From now on, each link gets a program at its egress too.
    pub fn cover_egress(&mut self) -> Result<(), Error> {
        self.covers_egress = true;
        self.program_not_in(Hook::Egress, Framing::Ethernet, &[])
            .map(drop)
    }

    /// Makes our program the first at the link's egress, if it belongs there. Returns our others.
    pub(super) fn lead_egress(
        &mut self,
        netlink: &mut Netlink,
        link: &Link,
    ) -> Result<Vec<Filter>, Error> {
        if !self.covers_egress {
            return Ok(Vec::new());
        }
        let before = list_at(netlink, link, Hook::Egress)?;
        let leads = self.leads(&before);
        if !leads {
            let program = self.program_not_in(Hook::Egress, link.framing, &before)?;
            let attached = if *HAS_TCX {
                tcx::attach_first(link, Hook::Egress, program.as_fd())
            } else {
                clsact::attach_first(netlink, link, Hook::Egress, program.as_fd(), &before)
            };
            attached.doing(&format!("attach to the egress of {}", link.name))?;
        }
        let older = before.into_iter().skip(leads.into());
        Ok(older.filter(Filter::is_ours).collect())
    }
}

/// Takes our programs off a link's egress.
pub fn detach_egress(netlink: &mut Netlink, link: &Link) -> Result<(), Error> {
    let filters = list_at(netlink, link, Hook::Egress)?;
    let mut ours = filters.iter().filter(|filter| filter.is_ours());
    ours.try_for_each(|filter| detach(netlink, link, filter))
}
