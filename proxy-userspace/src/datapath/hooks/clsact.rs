//! Attachments as filters of a clsact qdisc. The qdisc is never removed: nothing shows who made it.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
};

use super::Filter;
use crate::datapath::{
    kernel::{Hook, PROGRAM_PREFIX},
    network::{Link, Netlink},
};

/// Priority 1, for all protocols. Among eBPF filters of one priority the newest runs first.
const FIRST: u32 = 1 << 16 | (libc::ETH_P_ALL as u16).to_be() as u32;

/// Other tools add or replace "their" filter by a low handle, mostly 1, which the kernel would
/// otherwise give to ours.
const HANDLE_MAJOR: u16 = 0x0fa1;

/// Of the agent's filter in a Pod. Its name lacks [`PROGRAM_PREFIX`], or a gateway in that Pod would
/// take it for its predecessor's.
const CLASSIFIED: (Place, &str) = (
    Place(
        FIRST,
        TcHandle {
            major: HANDLE_MAJOR + 1,
            minor: 1,
        },
    ),
    "outfall-agent",
);

/// Priority and protocol, and the handle.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place(u32, TcHandle);

/// A filter that tells its program a number, so that one program can serve many interfaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Classified {
    pub program: u32,
    pub class: u16,
}

fn parent(hook: Hook) -> TcHandle {
    TcHandle {
        major: 0xffff,
        minor: match hook {
            Hook::Ingress => TcHandle::MIN_INGRESS,
            Hook::Egress => TcHandle::MIN_EGRESS,
        },
    }
}

/// The older `ingress` qdisc takes clsact's place, and takes any filter for one at the ingress.
fn lacks(netlink: &mut Netlink, link: &Link, hook: Hook) -> io::Result<bool> {
    if hook == Hook::Ingress {
        return Ok(false);
    }
    let qdiscs = netlink.dump(&Message::GetQueueDiscipline(TcMessage::default()))?;
    let plain = TcAttribute::Kind("ingress".into());
    Ok(qdiscs.iter().any(|reply| {
        matches!(reply, Message::NewQueueDiscipline(qdisc)
            if qdisc.header.index == link.index.cast_signed() && qdisc.attributes.contains(&plain))
    }))
}

fn message(link: &Link, parent: TcHandle, Place(info, handle): Place) -> TcMessage {
    let mut message = TcMessage::with_index(link.index.cast_signed());
    (
        message.header.parent,
        message.header.info,
        message.header.handle,
    ) = (parent, info, handle);
    message
}

pub fn list(netlink: &mut Netlink, link: &Link, hook: Hook) -> io::Result<Vec<Filter>> {
    let request =
        Message::GetTrafficFilter(message(link, parent(hook), Place(0, TcHandle::UNSPEC)));
    let filters = netlink
        .dump(&request)?
        .into_iter()
        .filter_map(|reply| match reply {
            Message::NewTrafficFilter(entry) if is_at_hook(&entry) => Some(filter(entry, hook)),
            _ => None,
        });
    let filters: Vec<Filter> = filters.collect();
    if !filters.is_empty() && lacks(netlink, link, hook)? {
        return Ok(Vec::new());
    }
    Ok(filters)
}

/// Each priority also has an entry with no handle, which is no filter. Packets start at chain 0,
/// though the kernel lists older chains before it.
fn is_at_hook(entry: &TcMessage) -> bool {
    let is_other_chain = |it: &TcAttribute| matches!(it, TcAttribute::Chain(1..));
    entry.header.handle != TcHandle::UNSPEC && !entry.attributes.iter().any(is_other_chain)
}

fn free_handle(present: &[Filter]) -> TcHandle {
    let taken = || present.iter().filter_map(|filter| filter.place);
    let mut handles = (1..=u16::MAX).map(|minor| TcHandle {
        major: HANDLE_MAJOR,
        minor,
    });
    let free = handles.find(|handle| taken().all(|place| place.1 != *handle));
    free.unwrap_or(TcHandle::UNSPEC)
}

fn filter(entry: TcMessage, hook: Hook) -> Filter {
    let place = Some(Place(entry.header.info, entry.header.handle));
    let mut filter = Filter {
        name: String::new(),
        program: None,
        hook,
        place,
        class: 0,
    };
    for attribute in entry.attributes {
        match attribute {
            TcAttribute::Kind(kind) => filter.name = kind,
            TcAttribute::Options(options) => {
                for option in options {
                    match option {
                        TcOption::Bpf(TcFilterBpfOption::ProgName(name)) => filter.name = name,
                        TcOption::Bpf(TcFilterBpfOption::ProgId(id)) => filter.program = Some(id),
                        TcOption::Bpf(TcFilterBpfOption::ClassId(id)) => filter.class = id.minor,
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
    filter
}

pub fn attach_first(
    netlink: &mut Netlink,
    link: &Link,
    hook: Hook,
    program: BorrowedFd<'_>,
    present: &[Filter],
) -> io::Result<()> {
    let name = format!("{PROGRAM_PREFIX}{hook:?}").to_lowercase();
    let filter = bpf_filter(
        link,
        hook,
        Place(FIRST, free_handle(present)),
        program,
        &name,
        0,
    );
    add_qdisc(netlink, link, hook)?;
    add_filter(netlink, filter, NLM_F_EXCL, present)
}

pub fn find_classified(
    netlink: &mut Netlink,
    link: &Link,
    hook: Hook,
) -> io::Result<Option<Classified>> {
    let mut filters = list(netlink, link, hook)?.into_iter();
    let ours = filters.find(|filter| filter.place == Some(CLASSIFIED.0));
    Ok(ours.and_then(|Filter { program, class, .. }| {
        program.map(|program| Classified { program, class })
    }))
}

/// Adds the filter, or replaces it at one stroke.
pub fn put_classified(
    netlink: &mut Netlink,
    link: &Link,
    hook: Hook,
    program: BorrowedFd<'_>,
    class: u16,
) -> io::Result<()> {
    let filter = bpf_filter(link, hook, CLASSIFIED.0, program, CLASSIFIED.1, class);
    add_qdisc(netlink, link, hook)?;
    let present = list(netlink, link, hook)?;
    add_filter(netlink, filter, NLM_F_REPLACE, &present)
}

pub fn remove_classified(netlink: &mut Netlink, link: &Link, hook: Hook) -> io::Result<()> {
    detach(netlink, link, hook, CLASSIFIED.0)
}

fn add_qdisc(netlink: &mut Netlink, link: &Link, hook: Hook) -> io::Result<()> {
    let mut qdisc = message(
        link,
        TcHandle::CLSACT,
        Place(
            0,
            TcHandle {
                major: 0xffff,
                minor: 0,
            },
        ),
    );
    qdisc.attributes.push(TcAttribute::Kind("clsact".into()));
    match netlink.request(
        Message::NewQueueDiscipline(qdisc),
        NLM_F_CREATE | NLM_F_EXCL,
    ) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    if lacks(netlink, link, hook)? {
        return Err(io::Error::other(
            "its `ingress` qdisc has no egress hook; replace that with `clsact`",
        ));
    }
    Ok(())
}

/// A class of zero is none.
fn bpf_filter(
    link: &Link,
    hook: Hook,
    place: Place,
    program: BorrowedFd<'_>,
    name: &str,
    class: u16,
) -> TcMessage {
    let options = [
        TcFilterBpfOption::ProgFd(program.as_raw_fd().cast_unsigned()),
        TcFilterBpfOption::ProgName(name.to_owned()),
        TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        TcFilterBpfOption::ClassId(u32::from(class).into()),
    ];
    let mut filter = message(link, parent(hook), place);
    filter.attributes.push(TcAttribute::Kind("bpf".into()));
    filter
        .attributes
        .push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
    filter
}

fn add_filter(
    netlink: &mut Netlink,
    filter: TcMessage,
    flags: u16,
    present: &[Filter],
) -> io::Result<()> {
    match (
        netlink.request(Message::NewTrafficFilter(filter), NLM_F_CREATE | flags),
        present.first(),
    ) {
        (Err(error), Some(other)) if error.kind() == io::ErrorKind::InvalidInput => {
            Err(io::Error::other(format!(
                "the filter `{}` holds priority 1 and would run first; give it a higher number",
                other.name
            )))
        }
        (result, _) => result.map(drop),
    }
}

pub fn detach(netlink: &mut Netlink, link: &Link, hook: Hook, place: Place) -> io::Result<()> {
    let mut filter = message(link, parent(hook), place);
    filter.attributes.push(TcAttribute::Kind("bpf".into()));
    netlink
        .request(Message::DelTrafficFilter(filter), 0)
        .map(drop)
}
