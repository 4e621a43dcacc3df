//! Keeps the programs first at the hooks of each interface, in a way that outlives the process.
//!
//! A program is ours if its name says so. A new one goes in ahead before the old comes out, so
//! no packet ever finds the hook empty.

pub mod clsact;
mod egress;
mod tcx;

use std::{
    collections::{BTreeMap, HashMap},
    os::fd::AsFd,
    sync::LazyLock,
};

use aya::programs::ProgramFd;
pub use egress::detach_egress;

use super::{
    error::{Doing, Error},
    kernel::{Framing, Hook, Object, PROGRAM_PREFIX, syscall},
    network::{Link, Netlink},
};

/// Linux has TCX from 6.6 on. Before that, filters hang on a clsact qdisc.
pub static HAS_TCX: LazyLock<bool> = LazyLock::new(syscall::has_tcx);

/// Something at one of an interface's hooks.
pub struct Filter {
    pub name: String,
    /// `None` for a filter that is not eBPF.
    program: Option<u32>,
    hook: Hook,
    place: Option<clsact::Place>,
    /// The minor of a clsact filter's class id, or zero.
    class: u16,
}

impl Filter {
    pub fn is_ours(&self) -> bool {
        self.program.is_some() && self.name.starts_with(PROGRAM_PREFIX)
    }
}

/// The filters at an interface's ingress, in the order in which they run.
pub fn list(netlink: &mut Netlink, link: &Link) -> Result<Vec<Filter>, Error> {
    list_at(netlink, link, Hook::Ingress)
}

fn list_at(netlink: &mut Netlink, link: &Link, hook: Hook) -> Result<Vec<Filter>, Error> {
    let listed = if *HAS_TCX {
        tcx::list(link, hook)
    } else {
        clsact::list(netlink, link, hook)
    };
    listed.doing(&format!("list the filters of {}", link.name))
}

fn list_both(netlink: &mut Netlink, link: &Link) -> Result<Vec<Filter>, Error> {
    let mut filters = list(netlink, link)?;
    filters.extend(list_at(netlink, link, Hook::Egress)?);
    Ok(filters)
}

fn detach(netlink: &mut Netlink, link: &Link, filter: &Filter) -> Result<(), Error> {
    let detached = match filter.place {
        Some(place) => clsact::detach(netlink, link, filter.hook, place),
        None => tcx::detach(link, filter),
    };
    detached.doing(&format!("detach from {}", link.name))
}

/// Takes our programs off a link. True if there were any.
pub fn detach_ours(netlink: &mut Netlink, link: &Link) -> Result<bool, Error> {
    let ours: Vec<Filter> = list_both(netlink, link)?
        .into_iter()
        .filter(Filter::is_ours)
        .collect();
    ours.iter()
        .try_for_each(|filter| detach(netlink, link, filter))?;
    Ok(!ours.is_empty())
}

/// Takes our programs off every link, and names those that had one.
pub fn detach_all(netlink: &mut Netlink) -> Result<Vec<String>, Error> {
    let mut names = Vec::new();
    for link in netlink.links()? {
        match detach_ours(netlink, &link) {
            Ok(true) => names.push(link.name),
            Err(error) if exists(netlink, &link) => return Err(error),
            Ok(false) | Err(_) => {}
        }
    }
    Ok(names)
}

/// The programs that earlier processes left attached, by id, each with its links.
pub fn left_behind(netlink: &mut Netlink) -> Result<BTreeMap<u32, Vec<Link>>, Error> {
    let mut programs: BTreeMap<u32, Vec<Link>> = BTreeMap::new();
    for link in netlink.links()? {
        let filters = match list_both(netlink, &link) {
            Err(_) if !exists(netlink, &link) => continue,
            listed => listed?,
        };
        let ours = filters.iter().filter(|filter| filter.is_ours());
        for id in ours.filter_map(|filter| filter.program) {
            programs.entry(id).or_default().push(link.clone());
        }
    }
    Ok(programs)
}

/// Takes one program off a link.
pub fn detach_program(netlink: &mut Netlink, link: &Link, id: u32) -> Result<(), Error> {
    let filters = list_both(netlink, link)?;
    let mut matching = filters.iter().filter(|filter| filter.program == Some(id));
    matching.try_for_each(|filter| detach(netlink, link, filter))
}

/// False only if the link is known to have gone, which explains any error about it.
pub fn exists(netlink: &mut Netlink, link: &Link) -> bool {
    netlink.links().map_or(true, |links| {
        links
            .iter()
            .any(|other| other.index == link.index && other.name == link.name)
    })
}

/// This process's programs, each loaded when an interface first needs it.
pub struct Hooks {
    object: Object,
    newest: HashMap<(Hook, Framing), (u32, ProgramFd)>,
    covers_egress: bool,
    /// Every copy that this process has loaded.
    loaded: Vec<u32>,
}

impl Hooks {
    pub fn new(object: Object) -> Self {
        Self {
            object,
            newest: HashMap::new(),
            covers_egress: false,
            loaded: Vec::new(),
        }
    }

    pub fn object(&mut self) -> &mut Object {
        &mut self.object
    }

    /// Loads the program that nearly every interface needs.
    pub fn preload(&mut self) -> Result<(), Error> {
        self.program_not_in(Hook::Ingress, Framing::Ethernet, &[])
            .map(drop)
    }

    /// Makes one of our programs the link's first filter, and the only one of ours.
    pub fn ensure(&mut self, netlink: &mut Netlink, link: &Link) -> Result<(), Error> {
        let older = self.lead(netlink, link)?;
        older
            .iter()
            .try_for_each(|filter| detach(netlink, link, filter))
    }

    /// Makes one of our programs the link's first filter, and returns our others, which stay.
    pub fn lead(&mut self, netlink: &mut Netlink, link: &Link) -> Result<Vec<Filter>, Error> {
        let before = list(netlink, link)?;
        let leads = self.leads(&before);
        if !leads {
            let program = self.program_not_in(Hook::Ingress, link.framing, &before)?;
            let attached = if *HAS_TCX {
                tcx::attach_first(link, Hook::Ingress, program.as_fd())
            } else {
                clsact::attach_first(netlink, link, Hook::Ingress, program.as_fd(), &before)
            };
            attached.doing(&format!("attach to {}", link.name))?;
            tracing::info!(interface = link.name, "attached");
        }
        let older = before.into_iter().skip(leads.into());
        let older = older.filter(Filter::is_ours);
        Ok(older.chain(self.lead_egress(netlink, link)?).collect())
    }

    fn leads(&self, filters: &[Filter]) -> bool {
        let first = filters.first().and_then(|first| first.program);
        first.is_some_and(|id| self.loaded.contains(&id))
    }

    /// TCX takes a program only once, so getting ahead of a newcomer needs another copy.
    fn program_not_in(
        &mut self,
        hook: Hook,
        framing: Framing,
        filters: &[Filter],
    ) -> Result<&ProgramFd, Error> {
        let is_attached = |id: u32| filters.iter().any(|filter| filter.program == Some(id));
        if self
            .newest
            .get(&(hook, framing))
            .is_none_or(|(id, _)| *HAS_TCX && is_attached(*id))
        {
            let (id, program) = match hook {
                Hook::Ingress => self.object.load_forwarder(framing)?,
                Hook::Egress => self.object.load_egress(framing)?,
            };
            self.loaded.push(id);
            self.newest.insert((hook, framing), (id, program));
        }
        Ok(&self.newest[&(hook, framing)].1)
    }
}
