//! Keeps the programs attached where they belong, and nowhere else.

use std::sync::Arc;

use super::{FloatingLinks, network::Network};
use crate::datapath::{
    Error, Options,
    hooks::{self, Hooks},
    network::{Link, Netlink},
};

/// Where the programs are attached, and what is wrong with that.
#[derive(Clone, Debug, Default)]
pub struct Attachment {
    pub interfaces: Vec<String>,
    pub fault: Option<String>,
    pub floating: Arc<FloatingLinks>,
}

pub struct Attachments {
    /// `None` once detached for good.
    hooks: Option<Hooks>,
    pub status: Attachment,
}

impl Attachments {
    pub fn new(hooks: Hooks) -> Self {
        Self {
            hooks: Some(hooks),
            status: Attachment::default(),
        }
    }

    /// A program that cannot load is fatal, while an interface that refuses one only fails the
    /// health check. Off the host's network, this removes any egress programs that were left here.
    pub fn load(&mut self, netlink: &mut Netlink, options: &Options) -> Result<(), Error> {
        self.hooks.iter_mut().try_for_each(Hooks::preload)?;
        if options.host_network {
            return self.hooks.iter_mut().try_for_each(Hooks::cover_egress);
        }
        for link in netlink.links()? {
            match hooks::detach_egress(netlink, &link) {
                Err(error) if hooks::exists(netlink, &link) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Attaches where the programs belong and are not first, and detaches elsewhere.
    pub fn ensure(&mut self, Network { netlink, links, .. }: &mut Network, options: &Options) {
        let Some(hooks) = &mut self.hooks else { return };
        let (wanted, others): (Vec<&Link>, Vec<&Link>) =
            links.iter().partition(|link| options.covers(link));
        let mut next = Attachment::default();
        for link in wanted {
            match hooks.ensure(netlink, link) {
                Ok(()) => next.interfaces.push(link.name.clone()),
                Err(error) if hooks::exists(netlink, link) => next.fault = Some(error.to_string()),
                Err(_) => {}
            }
        }
        if next.interfaces.is_empty() {
            next.fault
                .get_or_insert(match options.interfaces.as_slice() {
                    [] => "there is no interface but loopback".into(),
                    names => format!("no interface is named {}", names.join(", ")),
                });
        } else if !options.host_network || next.interfaces != self.status.interfaces {
            // Only now: the last attachment is what keeps the state alive. A node has too many
            // links to ask them all each time.
            for link in others {
                if let Err(error) = hooks::detach_ours(netlink, link) {
                    tracing::debug!("{error}");
                }
            }
        }
        if let Some(fault) = (next.fault.as_ref()).filter(|_| next.fault != self.status.fault) {
            tracing::error!("{fault}");
        }
        self.status = next;
    }

    pub fn detach(&mut self, netlink: &mut Netlink) -> Result<(), Error> {
        self.hooks = None;
        self.status = Attachment {
            fault: Some("the data plane is removed".into()),
            ..Attachment::default()
        };
        hooks::detach_all(netlink).map(drop)
    }
}
